"""Applies the patches of docs/changing-the-model.md to a copy of the checkout, as its reader would."""

import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT, TINY, TINY_DATA, Output, read_model

PAGE = (ROOT / "docs/changing-the-model.md").read_text()
ACTIVATION, NEW_TENSOR = re.findall(r"```diff\n(.*?)```", PAGE, re.DOTALL)
CHECK = re.search(r"test_gpt2 (--gtest_filter=\S+)", PAGE)[1].replace("'", "")
RUN = f"-e gpt2:l2,c32,h2,t16,v257 {TINY_DATA} -a 1 -l 0.003 -x 40 -m 1 -s 0"


def run(command, status=0):
    env = {name: value for name, value in os.environ.items() if name not in ("MAKEFLAGS", "MAKELEVEL")}
    done = subprocess.run(shlex.split(command), capture_output=True, text=True, env=env)
    assert done.returncode == status, done.stdout + done.stderr
    return Output(done.stdout, done.stderr)


def make(targets):
    """Optimised and sanitized, the patched code would take several times as long to compile as to test."""
    run(f"make {targets} EXTRA_FLAGS='-O0 -fno-sanitize=all'")


def apply(patch):
    subprocess.run(["git", "apply", "--recount", "--unidiff-zero"], input=patch, text=True, check=True)


@pytest.fixture(autouse=True)
def _copy_of_the_checkout(_in_an_empty_folder):
    """With the objects that are built already, so that only what a patch touches is compiled."""
    sources = ["Makefile", "llmc", "dev/make", "dev/test", "dev/tools", *(path.name for path in ROOT.glob("*.cu"))]
    builds = ["unity", "host", "host-checked", "cpu", "emulated-fp32", "tests-fp32", "model-fp32", "model-checked-fp32"]
    kept = [name for name in sources if not name.endswith((".bin", ".gz"))]
    kept += [f"build/{name}" for name in [*builds, *(path.name for path in ROOT.glob("build/*.found"))]]
    subprocess.run(["cp", "-a", "--parents", *kept, Path.cwd()], cwd=ROOT, check=True)
    Path(".deps").symlink_to(ROOT / ".deps")


def test_another_activation():
    apply(ACTIVATION)
    make("build/cpu/test_gpt2 build/emulated-fp32/test_gpt2")
    run(f"build/cpu/test_gpt2 {CHECK}")
    # The check asks for GELU inside the library's products, which must now be refused.
    assert "is not cuBLASLt's GELU" in run(f"build/emulated-fp32/test_gpt2 {CHECK}").err


def test_an_activation_without_a_name_or_without_its_derivative_is_refused():
    apply(ACTIVATION[: ACTIVATION.rindex("@@ -")])
    make("train_gpt2")
    assert "name the change in kVariant" in run(f"./train_gpt2 {RUN}", status=1).err
    story = Path("train_gpt2.cu")
    story.write_text(story.read_text().replace('kVariant = ""', 'kVariant = "silu"'))
    make("train_gpt2")
    assert "change both in llmc/formulas.h" in run(f"./train_gpt2 {RUN}", status=1).err


def test_a_new_tensor_in_each_block():
    assert "llmc/" not in NEW_TENSOR
    apply(NEW_TENSOR)
    make("train_gpt2 test_gpt2")
    run(f"./test_gpt2 {CHECK}")

    whole = run(f"./train_gpt2 {RUN} -r 0 -o whole")
    assert whole.losses[-1] < whole.losses[0] - 0.3
    gains = read_model("whole/model_00000040.bin")[1][-6 * 32 : -4 * 32]  # then ln_3's biases, and ln_f
    assert all(0 < abs(gain - 1) < 0.5 for gain in gains)
    assert "h.*.ln_3.weight 32" in run("./train_gpt2 inspect whole/model_00000040.bin").out
    run(f"./train_gpt2 {RUN} -r 3 -x 10 -o resumed")
    run("./train_gpt2 -o resumed -y 1 -x 40")
    assert Path("resumed/model_00000040.bin").read_bytes() == Path("whole/model_00000040.bin").read_bytes()
    for command in "inspect whole/model_00000040.bin", "generate -e whole --prompt a", "-o whole -y 1":
        assert "the variant 'subnorm'" in run(f"{ROOT}/build/cpu/train_gpt2 {command}", status=1).err
    assert "the unchanged gpt2" in run(f"./train_gpt2 {RUN} -e {TINY / 'model.bin'}", status=1).err
    assert "subnorm" in run(f"{sys.executable} -m gpt2tool export whole -o exported", status=1).err
