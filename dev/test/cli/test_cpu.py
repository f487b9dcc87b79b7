"""The CPU builds: which library multiplies, what threads may change, and agreement with the CUDA kernels in BF16."""

import re
from pathlib import Path

import numpy as np
import pytest
from harness import (
    QUICK,
    ROOT,
    WITHOUT_AVX2,
    WITHOUT_AVX512,
    WITHOUT_BF16,
    assert_close,
    outcome,
    random_tokens,
    read_model,
    refused,
    train,
    write_shard,
)
from state_format import read_state
from test_resume import rewind

ADVICE = "make train_gpt2bf16"


def libraries(run):
    return re.search(r"^\| libraries \| (.*)", run.out, re.MULTILINE)[1]


def test_bf16_instructions_are_used_and_recommended_where_the_cpu_has_them():
    if "avx512_bf16" not in Path("/proc/cpuinfo").read_text() or "dnnl" not in (ROOT / "build/blas.found").read_text():
        pytest.skip("needs oneDNN and a CPU with AVX-512 BF16; products were tested in their widened form only")
    bf16 = train(QUICK, "cpu-bf16")
    assert libraries(bf16) == "oneDNN in BF16"
    assert ADVICE not in bf16.err
    assert train(QUICK, "cpu").err.count(ADVICE) == 1


@pytest.mark.parametrize("cpu", [WITHOUT_BF16, WITHOUT_AVX512])
def test_without_bf16_instructions_the_factors_are_widened(cpu):
    if "GenuineIntel" not in (info := Path("/proc/cpuinfo").read_text()) and "AuthenticAMD" not in info:
        pytest.skip("oneDNN's switch names x86 instructions")
    widened = train(QUICK, "cpu-bf16", env=cpu)
    assert "widened" in libraries(widened)
    assert_close(widened.losses, train(QUICK, "cpu-bf16").losses, 2**-8)
    assert ADVICE not in train(QUICK, "cpu", env=cpu).err


@pytest.mark.parametrize("cpu", [{}, WITHOUT_AVX2], ids=["this CPU", "OpenBLAS"])
@pytest.mark.parametrize(
    ("build", "flags"), [("cpu", ""), ("cpu-bf16", ""), ("cpu-bf16", "--state lean --optimizer muon")]
)
def test_results_do_not_depend_on_the_threads(build, flags, cpu):
    # Large enough for every product, and every sum over rows, to be split into several tasks.
    write_shard("data.bin", random_tokens(3000, 1003))
    flags += " -e gpt2:l1,c200,h5,t150,v1003 -i data.bin -b 3 -t 147 -d 882 -x 2 -v 0 -s 2 -g 8"
    runs = [train(f"{flags} -o run{threads}", build, env={**cpu, "OMP_NUM_THREADS": threads}) for threads in "125"]
    assert runs[0].samples == runs[1].samples == runs[2].samples != []
    assert outcome("run1") == outcome("run2") == outcome("run5")


def test_avx2_and_avx512_give_the_same_bits_at_any_thread_count():
    if "avx2" not in Path("/proc/cpuinfo").read_text():
        pytest.skip("needs a CPU with AVX2")
    write_shard("data.bin", random_tokens(3000, 1003))
    flags = "-e llama:l1,c192,h6,kv2,f512,t150,v1003 -i data.bin -b 2 -t 147 -x 2 -v 0 -s 0"
    held = train(f"{flags} -o held", "cpu/train_llama", env={**WITHOUT_AVX512, "OMP_NUM_THREADS": "5"})
    assert libraries(held) == "our own AVX2 products"
    assert libraries(train(f"{flags} -o free", "cpu/train_llama")).startswith("our own AVX")
    assert Path("held/model_00000002.bin").read_bytes() == Path("free/model_00000002.bin").read_bytes()


def test_an_unknown_instruction_set_is_refused():
    run = train(QUICK, "cpu", status=1, env={"LLMC_MAX_SIMD": "sse9"})
    assert "LLMC_MAX_SIMD is 'sse9'; use avx512, avx2 or none" in run.err


@pytest.mark.parametrize("flags", ["", "-w 0", "--state lean", "--state lean --optimizer muon"])
def test_a_checkpoint_moves_whole_between_the_cpu_and_the_cuda_kernels(flags):
    whole = train(f"{QUICK} -b 1 -d 64 -v 0 -n 1 -o gpu {flags}", "emulated-bf16")
    there = train(rewind("gpu", 1, "cpu"), "cpu-bf16")
    back = train(rewind("cpu", 2, "back"), "emulated-bf16")
    assert_close(there.losses + back.losses, whole.losses[1:] + whole.losses[2:], 2**-8)
    arrays = [[entry[:3] for entry in read_state(f"{run}/state_00000002_00000.bin")[1]] for run in ("gpu", "cpu")]
    assert arrays[0] == arrays[1]

    # A weight that moved is rounded up or down by chance, so other noise would change about a third of them.
    before, gpu, cpu = (
        read_model(f"{run}/model_{step:08}.bin")[1] for run, step in [("gpu", 1), ("gpu", 2), ("cpu", 2)]
    )
    assert np.mean(gpu != before) > 0.5
    assert np.mean(gpu != cpu) < 0.15


def test_fp8_names_the_gpu_build():
    refused(f"{QUICK} --fp8", "train_gpt2cu", build="cpu-bf16")
