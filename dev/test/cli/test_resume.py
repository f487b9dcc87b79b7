"""Going on from a checkpoint: exactly, with other settings, and from other builds."""

import shutil
from itertools import pairwise
from pathlib import Path

import pytest
from harness import (
    GOLDEN,
    QUICK,
    ROOT,
    TINY,
    TINY_LLAMA,
    Output,
    assert_close,
    done_steps,
    on_gpu,
    outcome,
    random_tokens,
    refused,
    train,
    write_shard,
)
from state_format import read_state, write_state


def rewind(source, step, folder="resumed"):
    """A copy of the run as if it had died some time after saving that step."""
    shutil.rmtree(folder, ignore_errors=True)
    Path(folder).mkdir()
    for path in [*Path(source).glob(f"*_{step:08}*"), Path(source, "main.log"), Path(source, "metrics.jsonl")]:
        shutil.copy(path, folder)
    return f"-o {folder} -y 1"


@pytest.fixture
def unbroken():
    return train(f"{QUICK} -d 256 -x 6 -u 2 -q 0.1 -c 0.1 -v 2 -o unbroken -n 2", "cpu")


@pytest.mark.parametrize(
    ("build", "flags"),
    [
        ("cpu-checked", ""),
        ("cpu", "--save-precision bf16"),
        ("cpu", "-a 1 --host-memory 1e-6"),
        *(("cpu-bf16", flags) for flags in ["", "-w 0", "--state lean --optimizer muon"]),
        ("emulated-fp32", ""),
        ("cpu-checked/train_llama", TINY_LLAMA),
        ("cpu-bf16/train_llama", f"{TINY_LLAMA} --state lean --optimizer muon"),
        ("emulated-bf16/train_llama", f"{TINY_LLAMA} --fp8"),
        on_gpu("cuda-bf16/train_llama", TINY_LLAMA),
        *(
            ("emulated-bf16", flags)
            for flags in ["", "-w 0", "--state lean --host-memory 1e-6", "--save-precision fp32"]
        ),
        *(on_gpu("cuda-bf16", flags) for flags in ["", "-w 0", "--state lean --host-memory 1e-6"]),
        on_gpu("cuda-fp32", ""),
    ],
)
def test_resume_is_exact_and_needs_no_flags(build, flags):
    memory = {"EMULATED_REPORT": "1"}
    whole = train(f"{QUICK} -b 1 -d 64 -x 4 -u 2 -q 0.1 -c 0.1 -v 2 -o unbroken -n 2 {flags}", build, env=memory)
    resumed = train(rewind("unbroken", 2), build, env=memory)
    assert resumed.losses == whole.losses[2:]
    assert outcome("resumed") == outcome("unbroken")
    assert read_state("resumed/state_00000004_00000.bin") == read_state("unbroken/state_00000004_00000.bin")
    assert "emulated" not in build or resumed.emulated("peak") == whole.emulated("peak")


def test_every_step_of_two_epochs_over_unequal_shards():
    for index, length in enumerate([400, 130, 20, 700]):
        write_shard(f"data_{index}.bin", random_tokens(length + index)[index:])
    train(f"{QUICK} -i 'data_*.bin' -d 256 -x 10 -o unbroken -n 1", "cpu")
    for step in range(1, 10):
        train(f"{rewind('unbroken', step)} -n 0", "cpu")
        assert outcome("resumed") == outcome("unbroken"), step


def test_outlier_windows_are_kept():
    whole = train(f"{QUICK} -l 1e-5 -x 150 -sl 0.5 -sg 1 -o unbroken -n 130", "cpu")
    resumed = train(rewind("unbroken", 130), "cpu")
    assert "skipping update" in resumed.out
    assert resumed.column(r"\(([+-]\d\S+)z\)") == whole.column(r"\(([+-]\d\S+)z\)")[4:]
    assert outcome("resumed") == outcome("unbroken")


def test_a_first_run_may_say_y_1():
    assert train(f"{QUICK} -o run -y 1").losses == train(QUICK).losses


def test_a_finished_run_does_nothing_and_a_larger_x_extends_it():
    flags = f"{QUICK} -k constant -v 3"
    train(f"{flags} -x 3 -o run")
    before = outcome("run")
    for again in ("-o run -y 1", f"{flags} -o run -y 1", "-o run -y 1 -x 2"):
        run = train(again)
        assert (run.out, outcome("run")) == ("", before)
        assert "finished" in run.err
    assert "-x (--steps) is now 6; the checkpoint had 3" in train("-o run -y 1 -x 6").err
    train(f"{flags} -x 6 -o unbroken")
    assert outcome("run") == outcome("unbroken")


@pytest.mark.parametrize("change", ["-l 0.01", "-k linear", "-q 0.9", "-c 5"])
def test_a_changed_flag_is_applied_reported_and_recorded(unbroken, change):
    run = train(f"{rewind('unbroken', 2)} {change}")
    assert run.err.count(" is now ") == 1
    assert f"is now {change.split()[1]}" in run.err
    assert run.losses[0] == unbroken.losses[2]
    assert run.losses[-1] != unbroken.losses[-1]
    train(rewind("resumed", 4, "again"))
    assert outcome("again") == outcome("resumed")


@pytest.mark.parametrize(
    ("first", "then", "arrays"),
    [
        ("", "-w 0", {"m": "FP32", "v": "FP32"}),
        ("-w 0", "-w 1", {"m": "FP32", "v": "FP32", "master": "FP32"}),
        ("-w 1", "--state lean", {"m": "BF16", "v": "BF16"}),
        ("--state lean", "-w 1", {"m": "FP32", "v": "FP32", "master": "FP32"}),
    ],
)
def test_the_states_format_may_change(first, then, arrays):
    whole = train(f"{QUICK} -b 1 -v 0 -o unbroken -n 1 {first}", "emulated-bf16")
    run = train(f"{rewind('unbroken', 1)} {then}", "emulated-bf16")
    assert run.losses[0] == whole.losses[1]
    assert_close(run.losses, whole.losses[1:], 0.02)
    assert {array: dtype for array, dtype, *_ in read_state("resumed/state_00000003_00000.bin")[1]} == arrays


@pytest.mark.parametrize(
    ("build", "batch", "tolerance"),
    [
        *(("cpu-checked", batch, 1e-5) for batch in (1, 2, 8)),
        ("emulated-fp32", 8, 1e-5),
        ("emulated-bf16", 4, 0.02),
        ("cpu-bf16", 4, 0.02),
        on_gpu("cuda-fp32", 8, 1e-5),
        on_gpu("cuda-bf16", 4, 0.02),
    ],
)
def test_another_batch_or_build_and_back(unbroken, build, batch, tolerance):
    there = train(f"{rewind('unbroken', 2)} -b {batch} -v 0", build)
    assert "new data order" not in there.err
    assert_close(there.losses, unbroken.losses[2:], tolerance)
    assert_close(train(f"{rewind('resumed', 4, 'back')} -b 4").losses, unbroken.losses[4:], tolerance)


def test_moved_and_renamed_shards_are_known_by_their_content(unbroken):
    for old, new in zip("012", "cab", strict=True):
        shutil.copy(TINY / f"train_{old}.bin", f"{new}.bin")
    assert "new data order" not in train(f"{rewind('unbroken', 2)} -i '?.bin'").err
    assert outcome("resumed") == outcome("unbroken")


def test_relative_paths_hold_from_another_folder_and_after_a_move():
    shutil.copytree(TINY, "old [1]/data")
    train(f"{QUICK} -i 'data/train_*.bin' -j data/val.bin -o ../unbroken -n 1", cwd="old [1]")
    train(rewind("unbroken", 1))
    assert outcome("resumed") == outcome("unbroken")
    Path("old [1]/data").rename("data")
    train(rewind("unbroken", 1))
    assert outcome("resumed") == outcome("unbroken")


@pytest.mark.parametrize("change", ["-d 128", f"-i {TINY / 'train_0.bin'}", "--seed 1"])
def test_new_data_or_a_new_step_size_begins_a_new_order(unbroken, change):
    run = train(f"{rewind('unbroken', 2)} {change}")
    assert "a new data order begins at step 2; the optimizer's state is kept" in run.err
    assert "new data order" not in train(rewind("resumed", 4, "again")).err
    assert outcome("again") == outcome("resumed")


def test_the_rate_is_right_at_once(unbroken):
    run = train(rewind("unbroken", 2), "cpu")
    ms, rates = run.column(r"\| (\S+) ms"), run.column(r"(\d+) tok/s")
    assert_close(rates[:2], [256e3 / ms[0], 256e3 / ms[1]], 1, 0.02)
    assert_close(run.column(r"iteration time: (\S+)"), [sum(ms[1:]) / 3], 0.01)


def test_llmcs_checkpoint_resumes():
    shutil.copytree(TINY / "llmc_run", "run")
    shutil.copy(TINY / "expected_main.log", "run/main.log")
    run = train(f"{GOLDEN} -o run -y 1")
    expected = Output((TINY / "expected.txt").read_text())
    assert_close(run.losses, expected.losses[15:], 1e-4)
    assert_close(run.val_losses, expected.val_losses[2:], 1e-4)
    assert len(Path("run/main.log").read_text().splitlines()) == 34
    assert done_steps("run") == [15, 30]


def test_the_format_is_as_documented_and_may_be_split_among_ranks(unbroken):
    flags = rewind("unbroken", 2)
    path = Path("resumed/state_00000002_00000.bin")
    entries, ranges = read_state(path)
    write_state("copy.bin", entries, ranges)
    assert Path("copy.bin").read_bytes() == path.read_bytes()

    cuts = [0, 1001, 50_000, 50_003, 128_768]
    for rank in range(3):
        mine = list(pairwise(cuts))[rank::3]
        parts = [(array, dtype, a, data[4 * a : 4 * b]) for array, dtype, _, data in ranges for a, b in mine]
        own = [("rank", rank), ("ranks", 3), ("from.a.later.release", 1), *entries[2:]]
        write_state(f"resumed/state_00000002_{rank:05}.bin", own, parts)
    train(flags)
    assert outcome("resumed") == outcome("unbroken")


def test_a_newer_format_is_refused_not_passed_over(unbroken):
    path = "unbroken/state_00000006_00000.bin"
    write_state(path, *read_state(path), version=3)
    refused("-o unbroken -y 1", path, "version 3", "newer release")


def test_the_checkpoint_of_format_version_1_always_opens():
    fixture = ROOT / "dev/test/fixtures/checkpoint_v1"
    shutil.copytree(fixture, "run")
    run = train(f"-o {Path.cwd()}/run -y 1", cwd=TINY)
    assert "new data order" not in run.err
    assert_close(run.losses, Output((fixture / "expected.txt").read_text()).losses[3:], 1e-5)


def test_another_batch_size_keeps_the_validation_tokens():
    before = train(f"{QUICK} -d 256 -m 3 -o run", "cpu").val_losses[-1]
    for steps, batch in [(4, 2), (5, 8)]:
        assert_close(train(f"-o run -y 1 -x {steps} -b {batch} -l 0", "cpu").val_losses, [before], 2e-6)


def test_overfitting_the_default_validation_data_resumes():
    path = Path("dev/data/tinyshakespeare/tiny_shakespeare_val.bin")
    path.parent.mkdir(parents=True)
    shutil.copy(TINY / "val.bin", path)
    flags = "-e gpt2:l1,c8,h1,t8,v257 -a 1 -s 0"
    train(f"{flags} -x 2 -o run")
    assert_close(train("-o run -y 1 -x 4").losses, train(f"{flags} -x 4").losses[2:])
