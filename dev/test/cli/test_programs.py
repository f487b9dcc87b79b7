"""Runs the GoogleTest programs of every build."""

import shutil
import subprocess

import pytest
from harness import ROOT, WITHOUT_AVX2, WITHOUT_AVX512, WITHOUT_BF16, Output, environment, on_gpu


def run_tests(program, *arguments, env=None, under=()):
    done = subprocess.run(
        [*under, ROOT / "build" / program, "--gtest_brief=1", *arguments],
        capture_output=True,
        text=True,
        env=environment(env),
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert "[  PASSED  ] 0 tests" not in done.stdout
    return done.stderr


INIT = "ModelTest.Init*"


@pytest.mark.parametrize("tests", [f"ModelTest.*-{INIT}", "-ModelTest.*"], ids=["model", "ops"])
@pytest.mark.parametrize(
    "build",
    [
        "emulated-bf16",
        "emulated-fp32",
        pytest.param("cpu", marks=pytest.mark.quick),
        "cpu-checked",
        "cpu-bf16",
        "cpu-checked-bf16",
        on_gpu("cuda-bf16"),
        on_gpu("cuda-fp32"),
    ],
)
def test_back_end(build, tests):
    run_tests(f"{build}/test_gpt2", f"--gtest_filter={tests}")


# The host draws the weights, and a back end only copies bytes. So each precision and each back end needs one turn.
@pytest.mark.parametrize("build", ["cpu", "emulated-bf16", on_gpu("cuda-bf16"), on_gpu("cuda-fp32")])
def test_init(build):
    run_tests(f"{build}/test_gpt2", f"--gtest_filter={INIT}")


@pytest.mark.parametrize(
    ("build", "cpu"), [("cpu", WITHOUT_AVX2), ("cpu-bf16", WITHOUT_BF16), ("cpu-checked-bf16", WITHOUT_AVX512)]
)
def test_cpu_back_end_on_an_older_cpu(build, cpu):
    run_tests(f"{build}/test_gpt2", f"--gtest_filter=-{INIT}", env=cpu)


def test_the_profiling_program_takes_two_steps():
    flags = ["-e", "gpt2:l1,c16,h1,t16,v257", "-b", "2"]
    out = subprocess.check_output([ROOT / "build/emulated-bf16/profile_gpt2", *flags], text=True, env=environment())
    warm_up, profiled = Output(out).column(r"^\S+ loss (\S+),")
    assert profiled < warm_up


def test_the_kernel_benchmark_lists_every_op():
    flags = ["-e", "gpt2:l1,c16,h1,t16,v257", "-b", "2"]
    out = subprocess.check_output([ROOT / "build/cpu/bench_kernels", *flags], text=True, env=environment())
    shares = Output(out).column(r"(\S+)%$")
    assert len(shares) == 18
    assert sum(shares) == pytest.approx(100, abs=1)


@pytest.mark.quick
def test_host_code():
    run_tests("host-checked/unit_tests")


@pytest.mark.parametrize(
    ("cudnn", "notice"),
    [
        ("works", None),
        ("hungry", None),
        ("breaks", "backward pass takes our own, slower kernel: cuDNN's plan does not run"),
        ("wrong-forward", "heads of 64: cuDNN's result on this GPU differs"),
        ("wrong-backward", "backward pass takes our own, slower kernel: cuDNN's result on this GPU differs"),
    ],
)
def test_calls_into_cudnn(cudnn, notice):
    tests = "--gtest_filter=*LibraryKernel*:*Misaligned*" if cudnn == "works" else "--gtest_filter=*LibraryKernelOr*"
    notices = run_tests("emulated-bf16/test_gpt2", tests, env={"EMULATED_CUDNN": cudnn})
    assert notice in notices if notice else notices == ""


def test_the_emulators_tensor_cores_lay_out_their_operands_as_cute_does():
    layouts = (ROOT / "dev/test/fixtures/cute_layouts.txt").read_text()
    out = subprocess.check_output(ROOT / "build/emulated-fp32/fragments", input=layouts, text=True, env=environment())
    assert out == "mma 128, ldmatrix 256, ldmatrix.trans 256\n"


def test_plain_attention_fits_the_shared_memory_of_sm_75():
    tests = "--gtest_filter=AttentionTest.EveryHeadSize"
    run_tests("emulated-fp32/test_gpt2", tests, env={"EMULATED_CAPABILITY": "75"})


@pytest.mark.parametrize("build", ["emulated-bf16", "emulated-fp32"])
def test_gelu_with_the_hardwares_tanh(build):
    run_tests(f"{build}/test_gpt2", "--gtest_filter=*FusionLevel", env={"EMULATED_HARDWARE_TANH": "1"})


def test_gelu_without_the_librarys_epilogues():
    run_tests("emulated-bf16/test_gpt2", "--gtest_filter=*FusionLevel", env={"EMULATED_GELU_EPILOGUES": "0"})


@pytest.mark.gpu
@pytest.mark.parametrize("tool", ["memcheck", "racecheck"])
@pytest.mark.parametrize("build", ["cuda-bf16", "cuda-fp32"])
def test_compute_sanitizer_is_clean(build, tool):
    if not shutil.which("compute-sanitizer"):
        pytest.skip("compute-sanitizer is not installed")
    under = ["compute-sanitizer", "--tool", tool, "--error-exitcode", "9"]
    run_tests(f"{build}/test_gpt2", "--gtest_filter=-*.MicroBatches*:*.Init*:*FullCard*", under=under)
