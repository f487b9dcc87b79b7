"""llm.c's own runs, reproduced."""

import re
from pathlib import Path

import pytest
from harness import GOLDEN, TINY, Output, assert_close, on_gpu, shared_file, train

EXPECTED = Output((TINY / "expected.txt").read_text())


def assert_fp32_run(got, want, loss_tolerance):
    assert_close(got.losses, want.losses, loss_tolerance)
    assert_close(got.val_losses, want.val_losses, loss_tolerance)
    assert_close(got.norms, want.norms, relative=1e-3)
    assert got.rates == want.rates


def shakespeare():
    return f"-i {shared_file('data/tiny_shakespeare_train.bin')} -j {shared_file('data/tiny_shakespeare_val.bin')}"


@pytest.mark.parametrize(
    "build", [pytest.param("cpu", marks=pytest.mark.quick), "cpu-checked", "emulated-fp32", on_gpu("cuda-fp32")]
)
def test_tiny_in_fp32(build):
    assert_fp32_run(train(f"{GOLDEN} -o run", build), EXPECTED, 1e-4)

    log, expected_log = Path("run/main.log").read_text(), (TINY / "expected_main.log").read_text()
    assert re.sub(r"\d", "0", log) == re.sub(r"\d", "0", expected_log)
    for field, last_digit in [("s", 0), ("t[re]l", 1e-4), ("lr", 0), ("norm", 0.01)]:
        pattern = rf"\b{field}:(\S+)"
        assert_close(Output(log).column(pattern), Output(expected_log).column(pattern), 1.01 * last_digit)


@pytest.mark.parametrize(
    ("build", "flags"),
    [
        *(("cpu-bf16", flags) for flags in ["", "-w 0", "--state lean -r 3"]),
        ("emulated-bf16", ""),
        ("emulated-bf16", "--state lean -r 3 -ge 2"),
        *(on_gpu("cuda-bf16", flags) for flags in ["", "-w 0 --attention own", "--state lean -r 3 -ge 2"]),
    ],
)
def test_tiny_in_bf16(build, flags):
    got = train(f"{GOLDEN} {flags}", build, env={"EMULATED_CUDNN": "works" if flags else ""})
    assert_close(got.losses, EXPECTED.losses, 0.05)
    assert_close(got.val_losses, EXPECTED.val_losses, 0.05)


@pytest.mark.parametrize("build", [pytest.param("cpu", marks=pytest.mark.slow), on_gpu("cuda-fp32")])
def test_d12_in_fp32_from_its_descriptor(build):
    want = Output(shared_file("golden/d12_fp32.txt").read_text())
    assert_fp32_run(train(f"-e d12 {shakespeare()} -b 4 -t 64 -x 10 -l 0.0003 -v 10 -m 2 -s 0 -f 0", build), want, 2e-4)


D12_BF16 = "-e d12 -b 16 -t 1024 -x 200 -l 0.0006 -u 20 -q 0.1 -c 0.1 -v 50 -m 1 -s 0 -r 0"


@pytest.mark.slow
def test_the_first_steps_of_d12_in_bf16():
    want = Output(shared_file("golden/d12_bf16.txt").read_text())
    got = train(f"{D12_BF16} {shakespeare()} -x 10", "cpu-bf16", timeout=None)  # these lie within the warm-up
    assert_close(got.losses, want.losses[:10], 0.02)
    assert_close(got.val_losses[:1], want.val_losses[:1], 0.1)


@pytest.mark.parametrize("build", [pytest.param("cpu-bf16", marks=pytest.mark.slow), on_gpu("cuda-bf16")])
def test_d12_in_bf16(build):
    want = Output(shared_file("golden/d12_bf16.txt").read_text())
    got = train(f"{D12_BF16} {shakespeare()}", build, timeout=None if build == "cpu-bf16" else 900)
    assert_close(got.losses[:10], want.losses[:10], 0.02)
    assert_close(got.val_losses, want.val_losses, 0.1)
