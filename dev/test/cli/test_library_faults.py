"""The trainer beside libraries that have a known fault, or that the environment has set to a lower precision."""

import re

import pytest
from harness import TINY_DATA, outcome, refused, train
from ranks import train_on
from test_tuning import product_choices

RUN = f"-e gpt2:l1,c16,h1,t32,v257 {TINY_DATA} -b 1 -t 16 -x 1 -l 0.003 -v 0 -s 0 -f 0"


def machine(**settings):
    return {f"EMULATED_{name.upper()}": str(value) for name, value in settings.items()}


def result(flags, folder, build="emulated-fp32", env=None):
    train(f"{RUN} {flags} -o {folder}", build, env=env)
    return outcome(folder)


@pytest.mark.parametrize(
    ("capability", "version", "faulty"),
    [(100, 120804, True), (103, 130100, True), (110, 130201, True), (100, 130101, False), (90, 130100, False)],
)
def test_products_share_one_stream_where_two_at_once_can_be_wrong(capability, version, faulty):
    fault = "concurrent" if faulty else ""
    env = machine(capability=capability, blas_version=version, blas_fault=fault, streams_overlap=1)
    run = train(f"{RUN} --tune on -o run", "emulated-fp32", env=env)
    assert "is rejected" not in run.err  # a real race may pass the tuner's check, so it must not be tried
    assert product_choices("run", "two streams") == (set() if faulty else {"1"})


@pytest.mark.parametrize(("splits", "capability", "version"), [(31, 90, 120603), (33, 100, 130700)])
def test_no_kernel_that_splits_k_unevenly_is_taken_where_that_is_wrong(splits, capability, version):
    flags = "-t 25"  # a weight's gradient sums over the tokens: three parts of 8, and one more
    fault = {"blas_fault": "uneven-split", "splits": splits, "capability": capability}
    want = train(f"{RUN} {flags}", "emulated-fp32").norms
    got = train(f"{RUN} {flags}", "emulated-fp32", env=machine(**fault, blas_version=version)).norms
    assert got == pytest.approx(want, rel=1e-4)
    # A mended library keeps such kernels, which shows here since the fault is still played.
    kept = train(f"{RUN} {flags}", "emulated-fp32", env=machine(**fault, blas_version=130800)).norms
    assert kept != pytest.approx(want, rel=1e-3)


SAMPLING = f"{RUN} -x 2 -s 1 -g 4"


@pytest.mark.parametrize("fault", ["one-row", "one-row-workspace"])
def test_a_kernel_that_refuses_one_row_gives_way_to_another(fault):
    run = train(SAMPLING, "emulated-fp32", env=machine(blas_version=130501, blas_fault=fault))
    assert run.samples == train(SAMPLING, "emulated-fp32").samples
    assert len(run.samples) == 2
    assert "cut short" not in run.err


def test_a_sample_that_fails_does_not_end_the_training():
    run = train(f"{SAMPLING} -o run", "emulated-fp32", env=machine(blas_version=130501, blas_fault="one-row-all"))
    assert re.search(r"cut short, and training goes on: cuBLASLt 13\.5\.1 has no FP32 kernel", run.err)
    assert outcome("run") == result("-x 2", "unsampled")


@pytest.mark.parametrize(
    ("name", "capability", "flags", "other_way"),
    [
        ("NVIDIA GeForce RTX 4090", 89, "--fp8", "--fp8=0"),
        ("NVIDIA RTX PRO 6000", 120, "--fp8", "--fp8=0"),
        ("NVIDIA GB10", 121, "", "PRECISION=FP32"),
    ],
)
def test_products_that_can_touch_illegal_memory_are_refused(name, capability, flags, other_way):
    old, mended = (machine(name=name, capability=capability, blas_version=version) for version in (130202, 130300))
    refused(f"{RUN} {flags}", name, "cuBLASLt 13.2.2", "CUDA 13.2", other_way, build="emulated-bf16", env=old)
    assert train(f"{RUN} {flags}", "emulated-bf16", env=mended).losses
    assert train(RUN, "emulated-bf16" if flags else "emulated-fp32", env=old).losses


def test_the_sums_over_ranks_repeat_unless_the_user_chooses_nvls():
    def weights(folder, **variables):
        # The emulated NCCL also ends a rank that aborts it from a thread on another GPU.
        train_on(2, f"{RUN} -x 2 -o {folder}", "emulated-fp32", env={**machine(nvls=1), **variables})
        return outcome(folder)[0]

    first = weights("first")
    assert weights("again") == first
    assert weights("enabled", NCCL_NVLS_ENABLE="1") != first
    assert weights("named", NCCL_ALGO="NVLS") != first


def test_a_refused_pin_is_reported_by_its_own_name():
    run = train(RUN, "emulated-fp32", env=machine(pinning=0))
    assert re.search(r"would not pin the upload ring \(cudaErrorInvalidValue\)", run.err)
    assert re.search(r"would not pin .* of host memory \(cudaErrorInvalidValue\)", run.err)
    assert "ulimit" not in run.err


@pytest.mark.parametrize("early", ["none", "uploads", "downloads"])
def test_state_that_cannot_be_pinned_goes_through_pinned_relays(early):
    flags = f"{RUN} -e gpt2:l4,c16,h1,t16,v257 -d 32 -x 2"
    room = machine(pinned_kib=8192 + 200, early=early, report=1)  # the upload ring, and less than the state
    run = train(f"{flags} --offload all -o offloaded", "emulated-bf16", env=room)
    assert "of host memory (cudaErrorMemoryAllocation)" in run.err
    resident = train(f"{flags} -o resident", "emulated-bf16", env=room)
    assert outcome("offloaded") == outcome("resident")
    for copies in "pageable_uploads", "pageable_downloads":
        assert run.emulated(copies) <= resident.emulated(copies)


def test_the_environment_cannot_lower_the_precision_of_cublaslt():
    strict = result("", "strict")
    assert result("-f 1", "tf32") != strict
    assert result("", "overridden", env={"NVIDIA_TF32_OVERRIDE": "1"}) == strict
    assert result("", "emulating", env={"CUBLAS_EMULATE_SINGLE_PRECISION": "1"}) == strict
    forbidden = train(f"{RUN} -f 1 -o forbidden", "emulated-fp32", env={"NVIDIA_TF32_OVERRIDE": "0"})
    assert "TF32" not in forbidden.out
    assert outcome("forbidden") == strict
