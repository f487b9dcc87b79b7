"""Signals, clocks, and saving beside the training."""

import re
import signal
import subprocess
import time

import pytest
from harness import (
    QUICK,
    WITHOUT_AVX512,
    WITHOUT_BF16,
    Output,
    done_steps,
    outcome,
    read_until,
    start,
    train,
    with_faults,
)

ENDLESS = f"{QUICK} -k constant -x 1e6 -v 0 -o run"


def assert_resumes_exactly():
    (step,) = done_steps("run")
    train(f"-o run -y 1 -x {step + 2} --max-minutes 0", "cpu")
    train(f"{ENDLESS} -x {step + 2} -o unbroken", "cpu")
    assert outcome("run") == outcome("unbroken")


def hear_hangups():
    signal.signal(signal.SIGHUP, signal.SIG_DFL)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_signal_saves_and_exits(number):
    with start(ENDLESS, "cpu-checked", preexec_fn=hear_hangups) as run:
        read_until(run.stdout, "step    2/")
        run.send_signal(number)
        assert f"stopped: signal {number.value}" in run.communicate()[1]
    assert run.returncode == 128 + number
    assert_resumes_exactly()


def test_a_closed_pipe_saves_and_exits():
    with start(ENDLESS, stderr=subprocess.STDOUT) as run:
        read_until(run.stdout, "step    2/")
        run.stdout.close()
    assert run.returncode == 128 + signal.SIGPIPE
    assert_resumes_exactly()


@pytest.mark.parametrize(("flags", "words", "step"), [("-d 128e6", "| output", 0), ("-s 2 -g 1e9", "generating:", 2)])
def test_a_long_step_or_sample_is_abandoned(flags, words, step):
    with start(f"{ENDLESS} {flags}") as run:
        assert any(words.encode() in line for line in run.stdout.buffer)
        run.terminate()
        run.stdout.buffer.read()
    assert (run.returncode, done_steps("run")) == (143, [step])


def test_a_second_signal_exits_at_once():
    train(f"{ENDLESS} -x 2", "cpu")
    with start("-o run -y 1 -x 1e6", env=with_faults(write_ms=60_000), stderr=subprocess.STDOUT) as run:
        read_until(run.stdout, "step    3/")
        run.terminate()
        read_until(run.stdout, "saving 0%")
        run.terminate()
        assert run.wait(30) == 143
    assert done_steps("run") == [2]
    assert_resumes_exactly()


def test_sigusr1_saves_and_goes_on():
    with start(ENDLESS, stderr=subprocess.STDOUT) as run:
        read_until(run.stdout, "step    2/")
        run.send_signal(signal.SIGUSR1)
        read_until(run.stdout, "saved step")
        read_until(run.stdout, "| loss")
        run.kill()
    assert_resumes_exactly()


@pytest.mark.parametrize(
    ("build", "cpu"), [("cpu", {}), ("cpu", WITHOUT_AVX512), ("cpu-bf16", {}), ("cpu-bf16", WITHOUT_BF16)]
)
def test_a_signal_inside_a_product_damages_nothing(build, cpu):
    # Without a folder there is nothing to save, so the signals keep arriving while the threads multiply.
    flags = f"{QUICK} -x 200 -v 0"
    with start(flags, build, cpu, stderr=subprocess.DEVNULL) as run:
        read_until(run.stdout, "step    1/")
        while run.poll() is None:
            run.send_signal(signal.SIGUSR1)
            time.sleep(1e-4)
        losses = Output(run.stdout.read()).losses
    assert run.returncode == 0
    assert losses == train(flags, build, env=cpu).losses[1:]


def test_max_minutes_always_makes_progress():
    run = train(f"{ENDLESS} --max-minutes 1e-9")
    assert "stopped: --max-minutes" in run.err
    assert done_steps("run") == [1]
    assert_resumes_exactly()


def test_save_minutes():
    train(f"{QUICK} -o often --save-minutes 1e-9")
    train(f"{QUICK} -o seldom --save-minutes 1000")
    assert (done_steps("often"), done_steps("seldom")) == ([0, 1, 2, 3], [3])


@pytest.mark.parametrize(("flags", "in_background"), [("", True), ("--host-memory 1e-6", False)])
def test_training_goes_on_while_a_save_is_written(flags, in_background):
    with start(f"{ENDLESS} -n 5 {flags}", env=with_faults(write_ms=60_000), stderr=subprocess.STDOUT) as run:
        # The write never ends, so the next save that falls due waits for it.
        read_until(run.stdout, "step   10/" if in_background else "saving 0%")
        time.sleep(0.2)
        run.kill()
        assert "| loss" not in run.stdout.read()


def test_each_save_prints_its_duration():
    err = train(f"{QUICK} -n 1 -o run").err
    assert re.findall(r"saved step (\d) in \d+\.\d\d s", err) == ["1", "2", "3"]
