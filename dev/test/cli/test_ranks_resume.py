"""Checkpoints of several ranks, on as many and on any other number."""

import os
import shutil
import signal
import struct
from pathlib import Path

import numpy as np
import pytest
from harness import (
    GOLDEN,
    ROOT,
    TINY,
    TINY_LLAMA,
    assert_close,
    done_steps,
    flip_bit,
    gpt2tool,
    on_gpu,
    outcome,
    read_until,
    train,
    with_faults,
)
from ranks import SMALL, children_of, finish, launch, train_on
from test_golden import EXPECTED
from test_resume import rewind

RUN = f"{SMALL} -b 2 -d 128 -x 6 -u 2 -q 0.1 -v 2 -n 2"


@pytest.mark.parametrize(
    ("build", "flags"),
    [
        ("cpu", "-z 0"),
        ("cpu", "-z 1 --host-memory 1e-6"),
        ("cpu", "-z 2 --optimizer muon"),
        ("cpu/train_llama", f"{TINY_LLAMA} -z 2"),
        ("emulated-bf16", "-z 1 -b 1 -d 32 -x 3 -m 1"),
        ("emulated-bf16", "-z 2 -b 1 -d 64 -x 3 -m 1 --state lean --fp8 --optimizer muon"),
        *(on_gpu("cuda-bf16", f"-z {stage}") for stage in range(3)),
    ],
)
def test_as_many_ranks_resume_byte_for_byte(build, flags):
    train_on(2, f"{RUN} {flags} -o unbroken", build)
    train_on(2, rewind("unbroken", 2), build)
    assert outcome("resumed") == outcome("unbroken")


@pytest.mark.parametrize(
    ("build", "flags", "tolerance"),
    [
        ("cpu", "", 1e-5),
        ("cpu", "--optimizer muon", 1e-5),
        ("cpu/train_llama", f"{TINY_LLAMA} --optimizer muon", 1e-5),
        ("emulated-bf16", "-b 1 -d 64 -x 5 -m 1", 0.02),
        on_gpu("cuda-bf16", "", 0.02),
    ],
)
def test_from_two_ranks_to_three_to_one(build, flags, tolerance):
    want = train_on(2, f"{RUN} {flags} -z 1 -o two", build)
    three = train_on(3, f"{rewind('two', 2, 'three')} -z 2", build)
    one = train_on(1, rewind("three", 4, "one"), build)
    assert_close(three.losses, want.losses[2:], tolerance)
    assert_close(one.losses, want.losses[4:], tolerance)
    assert_close(one.val_losses, want.val_losses[-1:], tolerance)


def test_as_many_ranks_with_other_shares():
    train_on(3, f"{RUN} -d 192 -z 1 -o adamw")
    three = train_on(3, f"{rewind('adamw', 2, 'three')} --optimizer muon")
    assert_close(three.losses, train_on(1, f"{rewind('adamw', 2, 'one')} --optimizer muon").losses, 1e-5)


def test_from_eight_ranks_to_seven():
    want = train_on(8, f"{RUN} -d 512 -x 4 -z 1 -o eight")
    got = train_on(7, f"{rewind('eight', 2)} -z 0")
    assert_close(got.losses, want.losses[2:], 1e-5)
    assert len(got.losses) == 2
    assert "checksums match" in train("inspect resumed").out
    gpt2tool("export resumed -o exported")


@pytest.mark.parametrize(("build", "rank"), [("cpu", 0), ("cpu", 2), on_gpu("cuda-bf16", 1)])
def test_a_killed_rank_ends_the_job_and_the_run_resumes(build, rank):
    flags = f"{RUN} -d 192 -z 1 -k constant -q 1 -v 0 -n 3 -nk 2"
    job = launch(f"{flags} -x 1e6 -o run", 3, build)
    read_until(job.stderr, "saved step")
    os.kill(children_of(job)[rank], signal.SIGKILL)
    job.communicate(timeout=120)
    assert job.returncode != 0
    steps = done_steps("run")[-1] + 2
    train_on(3, f"-o run -y 1 -x {steps}", build)
    train_on(3, f"{flags} -x {steps} -o unbroken", build)
    assert outcome("run") == outcome("unbroken")


def test_damage_that_one_rank_finds_sends_all_back():
    train_on(2, f"{RUN} -x 4 -z 1 -o unbroken")
    train_on(2, f"{RUN} -x 4 -z 1 -o run")
    shutil.copytree("run", "lacking")
    flip_bit("run/state_00000004_00001.bin", 2000)
    Path("lacking/state_00000004_00001.bin").unlink()
    train_on(2, "-o unbroken -y 1 -x 4")
    for folder in ["run", "lacking"]:
        run = train_on(2, f"-o {folder} -y 1 -x 5")
        assert "state_00000004_00001.bin" in run.err.partition("passing over the checkpoint of step 4")[2]
        assert len(run.losses) == 3


def test_a_rank_file_of_another_run_is_not_mixed_in():
    train_on(2, f"{RUN} -x 2 -z 1 -o run")
    train_on(2, f"{RUN} -x 2 -z 1 -l 0.01 -o other")
    shutil.copy("other/state_00000002_00001.bin", "run")
    assert "from another run" in train("-o run -y 1 -x 3", status=1).err


def test_one_ranks_full_disk_costs_that_save_only():
    run = train_on(2, f"{RUN} -z 1 -o run", env_of={1: with_faults(at=1)})
    assert "step 2 was not saved" in run.err
    assert "rank 1: " in run.err
    assert done_steps("run") == [4, 6]
    assert not list(Path("run").glob("*00000002*"))


def test_divergence_ends_every_rank_and_keeps_the_last_good_checkpoint():
    run = train_on(2, f"{RUN} -l 1e30 -u 0 -x 20 -n 1 -nk 1 -z 1 -o run", status=1)
    assert "error: training diverged" in run.err
    assert len(done_steps("run")) == 1


def as_llmc_would_save_on_two_ranks(folder, zero):
    shutil.copytree(TINY / "llmc_run", folder)
    state = Path(folder, "state_00000015_00000.bin").read_bytes()
    T, _, L, _, C, Vp = struct.unpack_from("<6i", Path(folder, "model_00000015.bin").read_bytes(), 8)
    layer = [C, C, 3 * C * C, 3 * C, C * C, C, C, C, 4 * C * C, 4 * C, 4 * C * C, C]
    slices = [Vp * C, T * C, *(size for size in layer for _ in range(L)), C, C] * (2 + state[16])
    parts = np.split(np.frombuffer(state, "<f4", sum(slices), 1024), np.cumsum(slices)[:-1])
    for rank in range(2):
        arrays = b"".join((np.split(part, 2)[rank] if zero else part).tobytes() for part in parts)
        head = state[:8] + struct.pack("<2i", 2, rank) + state[16:1024]
        Path(folder, f"state_00000015_{rank:05}.bin").write_bytes(head + arrays + state[1024 + 4 * sum(slices) :])


def test_llmcs_checkpoints_of_several_ranks_resume():
    runs = []
    for zero, ranks in [(False, 2), (True, 2), (True, 3), (True, 1)]:
        as_llmc_would_save_on_two_ranks(f"run{len(runs)}", zero)
        runs.append(train_on(ranks, f"{GOLDEN} -x 18 -z 1 -o run{len(runs)} -y 1").losses)
    assert runs[0] == runs[1]
    assert_close(runs[2] + runs[3], runs[0] * 2, 1e-5)
    assert_close(runs[0], EXPECTED.losses[15:18], 0.2)  # other batches than one rank's, and the same progress


def test_the_checkpoint_of_format_version_2_always_opens():
    fixture = ROOT / "dev/test/fixtures/checkpoint_v2"
    shutil.copytree(fixture, "run")
    got = finish(launch(f"-o run -y 1 -x 6 -i '{TINY}/train_*.bin' -j {TINY}/val.bin", 1))
    assert_close(got.losses, [float(word) for word in (fixture / "expected_losses.txt").read_text().split()], 1e-5)
