"""The memory plan on a GPU where the context, the libraries and the kernels take memory of their own."""

import re

import pytest
from harness import TINY_DATA, random_tokens, refused, train, write_shard
from ranks import train_on
from test_library_faults import machine

MODEL = "-e gpt2:l1,c16,h1,t16,v257"
RUN = f"{MODEL} {TINY_DATA} -b 1 -x 1 -v 0 -s 1 -g 2"
# Each of these takes more than the plan leaves to the kernels, so none can hide there.
TAKEN = {"context_mib": 700, "blas_handle_mib": 600, "blas_module_mib": 800, "cudnn_mib": 900}
LEFT_TO_KERNELS = 512


def gpu(memory_mib, **more):
    return machine(memory_mib=memory_mib, kernel_mib=8, cudnn="works", **TAKEN, **more)


def mebibytes(text, row):
    number, unit = re.search(rf"^  {row} +([\d.]+) (\w+)$", text, re.MULTILINE).groups()
    return float(number) * {"MiB": 1, "GiB": 1024}[unit]


def least_memory(flags):
    """The smallest card on which the plan should fit, in whole MiB."""
    planned = mebibytes(train(f"{flags} --dry-run --device-memory 80", "emulated-bf16").out, "total")
    return int(planned) + 1 + sum(TAKEN.values()) + LEFT_TO_KERNELS


def test_a_dry_run_shows_what_was_measured():
    text = train(f"{RUN} --dry-run", "emulated-bf16", env=gpu(8192)).out
    rows = [mebibytes(text, row) for row in ["capacity", "context", "libraries", "kernels", "available"]]
    assert rows == pytest.approx([8192, 700, 2300, 512, 4680], abs=6)  # GiB are printed with two decimals


def test_a_plan_that_just_fits_takes_its_first_step():
    least = least_memory(RUN)
    assert train(f"{RUN} --tune on", "emulated-bf16", env=gpu(least)).samples
    refused(RUN, "this run needs", "is free", build="emulated-bf16", env=gpu(least - 2))


def test_nccl_counts_where_it_takes_more_than_the_plan_holds_for_it():
    least = least_memory(RUN) + 2000
    assert train_on(2, RUN, "emulated-bf16", env=gpu(least, nccl_mib=2000)).losses
    assert "this run needs" in train_on(2, RUN, "emulated-bf16", status=1, env=gpu(least - 2, nccl_mib=2000)).err


@pytest.mark.parametrize("command", ["eval -j tokens.bin -b 1", "generate --prompt a --max-tokens 1"])
def test_eval_and_generate_count_the_libraries_too(command):
    write_shard("tokens.bin", random_tokens(17))
    full = sum(TAKEN.values()) + LEFT_TO_KERNELS
    refused(f"{command} {MODEL}", "this run needs", build="emulated-bf16", env=gpu(full + 10))
    train(f"{command} {MODEL}", "emulated-bf16", env=gpu(full + 110))
