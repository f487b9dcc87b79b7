"""Kills, failing disks and damaged files: none may cost a run."""

import itertools
import os
import random
import re
import resource
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from harness import QUICK, TINY, done_steps, flip_bit, outcome, refused, start, train, with_faults

MODEL, STATE = "model_00000003.bin", "state_00000003_00000.bin"


def finish(flags, env):
    with start(flags, env=env, stdout=subprocess.DEVNULL) as run:
        return run.stderr.read(), run.wait()


def test_a_hundred_kills_at_random_moments():
    flags = f"{QUICK} -x 40 -v 5 -n 2 -nk 2 -y 1"
    table_lines = train(f"{flags} -o unbroken", "cpu").out.count("\n| ")
    rng = random.Random(1)
    kills = mid_write = 0
    while kills < 100 or mid_write < 10:
        shutil.rmtree("run", ignore_errors=True)
        while 40 not in done_steps("run"):
            # Slow writes widen the window. Counting lines first keeps the moments spread out on any machine.
            with start(f"{flags} -o run", env=with_faults(write_ms=2), stderr=subprocess.STDOUT) as run:
                list(itertools.islice(run.stdout, rng.randrange(table_lines + 14)))
                time.sleep(rng.uniform(0, 0.01))
                run.kill()
            assert run.returncode in (0, -9)
            kills += run.returncode == -9
            mid_write += any(Path("run").glob("*.bin.partial"))
        train(f"{flags} -o run", "cpu")
        assert outcome("run") == outcome("unbroken")
        assert done_steps("run") == [38, 40]


def test_the_order_of_a_save():
    err = train(f"{QUICK} -x 1 -o run", "cpu", env=with_faults(trace=1)).err
    calls = [
        call
        for call, _ in itertools.groupby(re.findall(r"^io: (?!direct)(.*)", err.replace("_0000000", ""), re.MULTILINE))
    ]
    assert calls == [
        *("fsync DONE1.partial", "fsync run"),
        *("write model1.bin.partial", "fsync model1.bin.partial", "rename model1.bin", "fsync run"),
        *("write state1_00000.bin.partial", "fsync state1_00000.bin.partial", "rename state1_00000.bin", "fsync run"),
        *("fsync main.log", "fsync metrics.jsonl"),
        *("write DONE1.partial", "fsync DONE1.partial", "rename DONE1", "fsync run"),
    ]


@pytest.mark.parametrize("kill", [0, 1], ids=["fails", "dies"])
def test_a_fault_at_every_write_fsync_rename_and_unlink(kill):
    flags = f"{QUICK} -n 1 -nk 1 -y 1"
    train(f"{flags} -o unbroken", "cpu")
    for call in itertools.count(1):
        shutil.rmtree("run", ignore_errors=True)
        err, status = finish(f"{flags} -o run", with_faults(at=call, kill=kill))
        if "injected" not in err:
            break
        if not kill:
            last_save_failed = "saved step 3" not in err
            assert status == last_save_failed, err
            assert "No space left" in err
        assert done_steps("run") or "saved step" not in err
        assert "passing over the checkpoint" not in train(f"{flags} -o run", "cpu").err
        assert outcome("run") == outcome("unbroken"), err
        set_aside = {"damaged_1", "main.log.dropped", "metrics.jsonl.dropped"}
        assert {*os.listdir("run")} - set_aside == {*os.listdir("unbroken")}, err
    assert call > 50


def test_a_full_disk_keeps_old_checkpoints_and_training_goes_on():
    train(f"{QUICK} -x 2 -n 1 -nk 1 -o run", "cpu")
    kept = Path("run/model_00000002.bin").read_bytes()
    run = train("-o run -y 1 -x 5", "cpu", status=1, env=with_faults(**{"from": 1}))
    assert len(run.losses) == 3
    assert run.err.count("was not saved; earlier checkpoints are kept") == 2
    assert "error: cannot" in run.err
    assert done_steps("run") == [2]
    assert Path("run/model_00000002.bin").read_bytes() == kept


def damages(path):
    size = Path(path).stat().st_size
    rng = random.Random(1)
    for offset in [0, 4, 8, 16, 20, 24, 500, 1024, size - 300, size - 1, *(rng.randrange(size) for _ in range(3))]:
        yield lambda copy, offset=offset: flip_bit(copy, offset)
    for length in (0, 1000, size // 2, size - 1, size + 1):
        yield lambda copy, length=length: os.truncate(copy, length)
    yield os.unlink


@pytest.mark.parametrize("name", [MODEL, STATE])
def test_damage_anywhere_is_named_kept_and_passed_over(name):
    train(f"{QUICK} -n 2 -o unbroken", "cpu")
    for damage in damages(f"unbroken/{name}"):
        shutil.rmtree("run", ignore_errors=True)
        shutil.copytree("unbroken", "run")
        damage(f"run/{name}")
        assert name in train("inspect run", "cpu", status=1).out
        run = train("-o run -y 1")
        assert re.search(f"passing over the checkpoint of step 3: .*{name}", run.err)
        assert outcome("run") == outcome("unbroken")
        assert Path("run/damaged_1/DONE_00000003").exists()


@pytest.mark.parametrize("build", ["cpu-checked", "emulated-bf16"])
def test_damage_found_while_loading_falls_back_to_the_older_settings(build):
    train(f"{QUICK} -b 1 -x 2 -v 0 -o run", build)
    train("-o run -y 1 -x 3 -l 0.001", build)
    flip_bit(f"run/{STATE}", 1_000_000)
    damaged = Path(f"run/{STATE}").read_bytes()
    assert train("-o run -y 1 -x 4", build).rates == [0.003, 0.003]
    assert Path(f"run/damaged_1/{STATE}").read_bytes() == damaged


@pytest.mark.parametrize("loss", [lambda: flip_bit(f"run/{STATE}", 2000), lambda: os.unlink("run/DONE_00000003")])
def test_no_good_checkpoint_is_an_error_never_a_fresh_start(loss):
    train(f"{QUICK} -o run")
    loss()
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    refused(f"{QUICK} -x 5 -o run -y 1", "'run' has no good checkpoint")
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


def test_a_checkpoint_without_its_done_file_is_passed_over():
    train(f"{QUICK} -n 1 -o run")
    os.unlink("run/DONE_00000003")
    run = train("-o run -y 1")
    assert "passing over step 3" in run.err
    assert len(run.losses) == 1
    assert Path("run/damaged_1", MODEL).read_bytes() == Path("run", MODEL).read_bytes()


def test_files_of_two_runs_do_not_pass_as_one_checkpoint():
    train(f"{QUICK} -o run")
    train(f"{QUICK} -l 0.001 -o other")
    shutil.copy(f"other/{MODEL}", "run")
    refused("-o run -y 1 -x 4", "no good checkpoint")


def test_a_truncated_state_of_llmcs():
    shutil.copytree(TINY / "llmc_run", "run")
    os.truncate("run/state_00000015_00000.bin", 1548820 - 1)
    refused(f"{QUICK} -x 30 -o run -y 1", "no good checkpoint")


def test_a_model_whose_state_could_not_be_saved_is_never_a_leftover():
    def room_for_the_model_only():
        resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, 600_000))

    train(f"{QUICK} -o run", status=1, preexec_fn=room_for_the_model_only)
    refused(f"{QUICK} -o run -y 1 -x 9 -n 4 -nk 1", "no good checkpoint")
    assert train(f"{QUICK} -e run -x 0").val_losses == train(QUICK).val_losses[-1:]


@pytest.mark.parametrize("steps", [3, 4, 20])
def test_a_diverged_run_goes_on_from_its_last_good_checkpoint(steps):
    train(f"{QUICK} -x 2 -v 0 -n 1 -nk 1 -o run")
    for _ in range(2):
        assert "diverged at step 3" in train(f"-o run -y 1 -x {steps} -l 1e30", status=1).err
        assert done_steps("run") == [2]
    refused("generate -e run/diverged_1 --prompt a", "diverged")
    assert len(train("-o run -y 1 -x 5 -l 0.001").losses) == 3


def test_a_model_named_by_its_file_is_verified_too():
    train(f"{QUICK} -o run")
    flip_bit(f"run/{MODEL}", 5000)
    refused(f"{QUICK} -e run/{MODEL}", MODEL, "checksum")
    flip_bit(f"run/{MODEL}", 5000)
    os.truncate(f"run/{STATE}", 5000)
    assert "cannot be verified" in train(f"{QUICK} -e run/{MODEL}").err


def test_a_mistyped_folder():
    refused("-o typo -y 1", "'typo' holds no checkpoint")
