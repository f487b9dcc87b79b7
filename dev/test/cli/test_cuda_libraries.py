"""What the real toolkit and libraries can prove without a GPU: cuDNN's plans, the machine code, and rounding."""

import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT

BUILD = ROOT / "build/cuda-bf16"
pytestmark = pytest.mark.skipif(not (BUILD / "conversions").exists(), reason="needs nvcc")

D12, D48, D72, ODD = "64,1024,12,64", "16,1024,25,64", "4,1024,30,96", "4,1001,12,64"


def build_mock_driver():
    """cuDNN compiles a plan's kernels for real, and then wants a driver to load them. This one does nothing else."""
    folders = re.findall(r"-L(\S+)", (ROOT / "build/cuda-bf16.found").read_text())
    stubs = [stub for folder in folders for stub in Path(folder).glob("stubs/libcuda.so")]
    if not stubs:
        pytest.skip("needs the toolkit's stub of the driver")
    names = re.findall(r" T (cu\w+)", subprocess.check_output(["nm", "-D", stubs[0]], text=True))
    bodies = dict.fromkeys(names, "return 100;")  # no device
    bodies |= dict.fromkeys(["cuLibraryLoadData", "cuLibraryGetKernel"], "*handle = handle; return 0;")
    bodies |= dict.fromkeys(["cuLibraryUnload", "cuKernelSetAttribute", "cuFuncSetAttribute"], "return 0;")
    source = "".join(f"int {name}(void** handle) {{ {body} }}\n" for name, body in bodies.items())
    subprocess.run(["gcc", "-shared", "-fPIC", "-xc", "-", "-o", "libcuda.so.1"], input=source, text=True, check=True)


def plans(capability, *shapes, version=0):
    if "libcudnn" not in (ROOT / "build/cuda-bf16.found").read_text():
        pytest.skip("needs cuDNN")
    if not Path("libcuda.so.1").exists():
        build_mock_driver()
    command = [BUILD / "cudnn_plans", str(capability), str(version), *shapes]
    return subprocess.check_output(command, text=True, timeout=600, env={"LD_LIBRARY_PATH": "."}).splitlines()


@pytest.mark.parametrize("capability", [80, 89, 90, 100, 120])
def test_cudnn_plans_both_passes_of_a_whole_batch_within_the_memory_plan(capability):
    shapes = [D12, D48, D72, ODD]
    assert plans(capability, *shapes) == [shape.split(",")[0] for shape in shapes for _ in ["forward", "backward"]]


def test_cudnn_plans_packed_records_on_hopper_and_blackwell_only():
    shapes = ["1024,128,12,64,packed", "64,1024,25,64,packed"]
    for capability in 90, 100:
        assert plans(capability, *shapes) == ["1024", "1024", "64", "32"]
    assert all("no deterministic plan for packed records" in answer for answer in plans(89, *shapes))


@pytest.mark.parametrize("capability", [80, 89, 90, 100, 120])
def test_cudnn_plans_grouped_heads(capability):
    """Qwen2.5-7B's heads, seven to a group; and SmolLM2-135M's, packed, where cuDNN takes packed records."""
    shapes = ["2,1024,28/4,128", *(["64,256,9/3,64,packed"] if capability in (90, 100) else [])]
    assert plans(capability, *shapes) == [shape.split(",")[0] for shape in shapes for _ in ["forward", "backward"]]


def test_the_frontends_real_offsets_decide_what_is_misaligned():
    assert "misaligned" in plans(90, "1,64,12,64", version=91400)[1]
    assert plans(90, "64,1000,12,64", version=91400) == ["64", "64"]
    assert "misaligned" in plans(90, "1,37,25,64")[1]


def test_versions_that_cannot_serve_name_the_one_to_install():
    assert "install cuDNN 9.18" in plans(100, D12, version=91700)[1]
    for version in [91000, 91001]:
        assert "install 9.10.2" in plans(90, D12, version=version)[0]


def test_the_emulator_rounds_as_the_toolkit_does():
    toolkit, emulator = (
        np.frombuffer(subprocess.check_output(ROOT / "build" / build / "conversions"), "<u4").reshape(6 << 16, 4)
        for build in ["cuda-bf16", "emulated-bf16"]
    )
    assert [hex(bits) for bits in toolkit[(toolkit != emulator).any(1), 0][:5]] == []


@cache
def dump(build, option, source="build/unity/llmc/cuda.cpp", arch="sm_90"):
    """What cuobjdump says about each kernel, by the kernel's name."""
    folders = [*Path(sys.prefix).glob("lib/*/site-packages/nvidia/cu13/bin")]
    tool = shutil.which("cuobjdump", path=":".join(map(str, folders)))
    assert tool, "cuobjdump is missing from the tests' environment; run make test"
    if "sm_90" not in (ROOT / f"build/{build}.found").read_text():
        pytest.skip("needs a build for sm_90")
    command = [tool, "-arch", arch, option, ROOT / f"build/{build}/{source}.o"]
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": str(Path(tool).parent)})
    assert done.returncode == 0, done.stderr
    text = subprocess.check_output("c++filt", input=done.stdout, text=True)
    kernels = [part.split("\n", 1) for part in re.split(r"Function :? ?", text)[1:]]
    return {re.search(r"\w+_kernel(<.*?>(?=\())?", name)[0]: body for name, body in kernels}


@pytest.mark.parametrize("build", ["cuda-bf16", "cuda-fp32"])
def test_no_kernel_spills(build):
    usage = dump(build, "-res-usage")
    assert "layernorm_backward_kernel<4>" in usage
    assert [name for name, text in usage.items() if not re.search("STACK:0 .*LOCAL:0 ", text)] == []


def instructions(sass):
    return re.findall(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?:@\S+\s+)?(\S+)\s*(.*?);", sass, re.MULTILINE)


def test_flash_attention_runs_on_tensor_cores():
    kernels = {name: sass for name, sass in dump("cuda-bf16", "-sass").items() if "flash::Tiling" in name}
    assert sorted(int(re.search(r"<(\d+)", name)[1]) for name in kernels) == sorted([64, 80, 96, 128] * 3)
    for name, sass in kernels.items():
        ops = {op for op, _ in instructions(sass)}
        assert {"HMMA.16816.F32.BF16", "LDSM.16.M88.4", "LDSM.16.MT88.4", "LDGSTS.E.BYPASS.128"} <= ops, name
        assert not any(op.startswith(("ATOM", "RED", "LD.", "ST.")) for op in ops), name  # nor generic addresses


def test_hoppers_products_queue_four_at_a_time_and_do_not_spill():
    where = "llmc/cuda/hopper/fused_products.cu", "sm_90a"
    usage, code = (dump("cuda-bf16", option, *where) for option in ("-res-usage", "-sass"))
    assert len(code) == 4 * 2  # epilogues and tilings
    for name, sass in code.items():
        assert re.search("STACK:0 .*LOCAL:0 ", usage[name]), name
        ops = [op for op, _ in instructions(sass)]
        assert (ops.count("HGMMA.64x192x16.F32.BF16"), ops.count("WARPGROUP.DEPBAR.LE")) == (4, 1), name
        assert not any(op.startswith(("LD.", "ST.")) for op in ops), name


def most_loads_in_flight(sass):
    """The longest run of 128-bit loads that are issued before any of their registers is read."""
    most, count, pending = 0, 0, set()
    for op, operands in instructions(sass):
        registers = [int(number) for number in re.findall(r"(?<!U)R(\d+)", operands)]
        if pending.intersection(registers):
            count, pending = 0, set()
        if re.match(r"LDG\..*128", op):
            count += 1
            pending |= set(range(registers[0], registers[0] + 4))
            most = max(most, count)
    return most


# The narrow accesses are for scalars: a row's statistics or weight, a target, a scale, an entry of a table.
@pytest.mark.parametrize(
    ("kernel", "in_flight", "narrow"),
    [
        ("gelu_kernel", 4, 0),
        ("gelu_backward_kernel", 6, 0),
        ("swiglu_kernel", 2, 0),
        ("swiglu_backward_kernel", 3, 0),
        ("layernorm_kernel", 2, 1),
        ("layernorm_backward_kernel", 3, 2),
        ("cross_entropy_kernel", 4, 7),
        ("column_stripes_kernel", 8, 0),
        ("sum_of_squares_kernel", 4, 1),
        ("add_to_gradient_kernel", 1, 0),
        ("adamw_kernel", 1, 10),
        ("write_fp8_kernel", 8, 2),
        ("quantize_kernel", 8, 4),
    ],
)
def test_hot_kernels_move_128_bits_at_a_time_and_load_before_they_use(kernel, in_flight, narrow):
    variants = {name: sass for name, sass in dump("cuda-bf16", "-sass").items() if name.startswith(kernel)}
    assert variants
    for name, sass in variants.items():
        accesses = [op for op, _ in instructions(sass) if re.match(r"(LD|ST)G?\.", op)]
        writes_fp8 = kernel in ("write_fp8_kernel", "quantize_kernel")
        wide = r"\.128|STG\.E\.64" if writes_fp8 else r"\.128"  # eight FP8 values are 64 bits
        assert len([op for op in accesses if not re.search(wide, op)]) <= narrow, name
        assert most_loads_in_flight(sass) >= in_flight, name
