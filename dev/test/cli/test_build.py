"""What the Makefile's probes find, on machines made of small shell scripts."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import ROOT

needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def run(*command, status=0, cwd=ROOT, **variables):
    env = {"PATH": f"{Path.cwd()}:{os.environ['PATH']}", "NO_INSTALL": "1", "NVCC": "nvcc", **variables}
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done.stdout + done.stderr


def fake(name, script):
    Path(name).write_text(f"#!/bin/sh\n{script}\n")
    Path(name).chmod(0o755)
    return str(Path(name).resolve())


def compiler_without(library):
    return fake("picky++", f'case "$*" in *{library}*) exit 1;; esac; exec g++ "$@"')


@pytest.mark.parametrize("program", ["train_gpt2", pytest.param("profile_gpt2cu", marks=needs_nvcc)])
def test_all_code_that_users_run_is_optimised(program):
    lines = [line for line in run("make", "--dry-run", "--always-make", program).splitlines() if " -std=c++" in line]
    compiles = [line for line in lines if ".found" not in line]
    assert len(compiles) > 10
    assert [line for line in compiles if re.findall(r" -O(\S*)", line)[-1:] not in (["2"], ["3"])] == []


def test_an_unknown_precision():
    assert "PRECISION is 'FP16'; use BF16 or FP32" in run("make", "PRECISION=FP16", status=2)


def test_the_cuda_build_without_nvcc_points_to_the_cpu_build():
    assert "make train_gpt2" in run("dev/make/find_cuda.sh", "bf16", NVCC="", status=1)


def test_a_library_counts_only_if_it_links():
    text = run("dev/make/require.sh", "blas", CXX=compiler_without("openblas"), status=1)
    assert "apt-get install libopenblas-dev" in text


def test_openblas_with_its_header_in_a_folder_of_its_own():
    fake("pkg-config", "exit 1")
    as_on_fedora = fake("fedora++", 'case "$*" in *"-isystem /usr/include/openblas"*) exec g++ "$@";; esac; exit 1')
    assert "FLAGS= -isystem /usr/include/openblas" in run("dev/make/require.sh", "blas", CXX=as_on_fedora)


def test_onednn_is_optional_unless_its_folder_is_named():
    text = run("dev/make/find_onednn.sh", CXX=compiler_without("ldnnl"))
    assert "apt-get install libdnnl-dev" in text
    assert "building without oneDNN" in text
    assert "LLMC_ONEDNN" not in text
    assert run("dev/make/find_onednn.sh", USE_ONEDNN="0") == ""
    assert "'/nowhere'" in run("dev/make/find_onednn.sh", ONEDNN_PATH="/nowhere", status=1)


@needs_nvcc
def test_architectures_follow_the_flag_then_the_gpu_then_a_default():
    def probe(precision="bf16", **variables):
        return run("dev/make/find_cuda.sh", precision, USE_CUDNN="0", NO_MULTI_GPU="1", **variables)

    fake("nvidia-smi", "echo 'NVIDIA-SMI has failed'; exit 9")
    assert "BF16, for sm_80, sm_89, sm_90" in probe()
    assert "FP32, for sm_75, sm_80" in probe("fp32")
    fake("nvidia-smi", "echo 8.6; echo 8.6")
    assert "for sm_86;" in probe()
    assert "code=sm_89" in probe(GPU_COMPUTE_CAPABILITY="89")
    assert "'8.9'" in probe(GPU_COMPUTE_CAPABILITY="8.9", status=1)


@needs_nvcc
def test_nccl_counts_only_if_it_links():
    assert "ranks: NCCL" in run("dev/make/find_cuda.sh", "fp32")
    text = run("dev/make/find_cuda.sh", "fp32", CXX=compiler_without("lnccl"))
    assert "ranks: one only (NCCL" in text
    assert "no_comm.cpp" in text
    assert "lnccl" not in run("dev/make/find_cuda.sh", "fp32", NO_MULTI_GPU="1")


def test_mpi_counts_only_if_it_links():
    assert "-lmpi" in run("dev/make/find_mpi.sh")
    assert "MPI does not link" in run("dev/make/find_mpi.sh", CXX=compiler_without("lmpi"))
    assert "MPI does not link" in run("dev/make/find_mpi.sh", OPENMPI_DIR="/nowhere")
    assert "no_mpi.cpp" in run("dev/make/find_mpi.sh", NO_USE_MPI="1")


@needs_nvcc
def test_a_build_without_cudnn_says_what_it_lacks():
    text = run("dev/make/find_cuda.sh", "bf16", CXX=compiler_without("libcudnn"), USE_CUDNN="1")
    assert "cuDNN 9 does not link" in text
    assert "attention_no_cudnn.cpp" in text
    assert "no tensor cores. To get it, run: python3 -m pip install --upgrade nvidia-cudnn-cu" in text
    text = run("dev/make/find_cuda.sh", "bf16", USE_CUDNN="0")
    assert "libcudnn" not in text
    assert "no tensor cores" in text


@needs_nvcc
def test_without_python_the_build_names_the_command_to_run():
    fake("python3", "exit 127")
    Path("dev").symlink_to(ROOT / "dev")  # a checkout that has fetched nothing yet
    text = run("dev/make/find_cuda.sh", "bf16", cwd=Path.cwd(), NO_INSTALL="")
    assert "no tensor cores. To get it, run: sudo apt-get install python3-pip && " in text


@needs_nvcc
def test_a_cudnn_with_known_faults_is_refused():
    Path("cudnn.h").write_text("#define CUDNN_MAJOR 9\n#define CUDNN_VERSION 91001\nvoid cudnnGetVersion() {}\n")
    text = run("dev/make/find_cuda.sh", "bf16", CXXFLAGS=f"-I{Path.cwd()}")
    assert "9.10.0 and 9.10.1 have known faults" in text
    assert "attention_no_cudnn.cpp" in text


@needs_nvcc
def test_nvcc_gets_the_compiler_in_cxx():
    compiler = fake("other++", 'exec g++ "$@"')
    assert f"-ccbin {compiler}\n" in run("dev/make/find_cuda.sh", "fp32", CXX=f"env {compiler} -pipe")
    assert "nvcc does not accept" in run("dev/make/find_cuda.sh", "fp32", CXX=compiler_without("__NVCC__"))


@pytest.mark.parametrize("sudo", ["absent", "refuses"])
def test_without_root_the_command_is_named_and_nothing_is_tried(sudo):
    for program in ("bash", "mktemp", "rm"):
        Path(program).symlink_to(shutil.which(program))
    fake("id", "echo 1000")
    fake("apt-get", f": >'{Path.cwd()}/tried'")
    if sudo == "refuses":
        fake("sudo", "echo 'sudo: a password is required' >&2; exit 1")
    text = run("dev/make/require.sh", "compiler", PATH=str(Path.cwd()), NO_INSTALL="", status=1)
    assert "Ask an administrator to run: apt-get install g++" in text
    assert not Path("tried").exists()
