"""The trainer and gpt2tool, installed from the latest commit as users install them, at work outside the checkout."""

import filecmp
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[3]
UV = Path(sys.executable).with_name("uv")


def run(command, folder):
    env = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    done = subprocess.run(shlex.split(command), cwd=folder, env=env, capture_output=True, text=True, timeout=900)
    assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-4000:]
    return done.stdout


def quoted(path):
    return shlex.quote(str(path))


def pip_install(requirement, folder):
    """Into a new environment. uv links the dependencies from its cache; pip serves where `make` could not get uv."""
    python = quoted(folder / "venv/bin/python")
    run(f"{quoted(sys.executable)} -m venv --without-pip venv", folder)
    installer = f"{quoted(UV)} pip install --python {python}"
    if not UV.exists():
        installer = f"{quoted(sys.executable)} -m pip --python {python} install"
    run(f"{installer} {quoted(requirement)}", folder)


def lend_objects(clone):
    """Gives the clone this checkout's objects. Make compiles again whatever reads a file that differs or is missing."""
    for name in run("git ls-files -z", clone).split("\0")[:-1]:
        if (ROOT / name).exists() and filecmp.cmp(ROOT / name, clone / name, shallow=False):
            shutil.copystat(ROOT / name, clone / name)
    kept = ["*.found", "unity", "host", "cpu", "cpu-bf16", "model-fp32", "model-bf16"]
    if paths := [path.relative_to(ROOT) for pattern in kept for path in ROOT.glob(f"build/{pattern}")]:
        subprocess.run(["cp", "-a", "--parents", *paths, clone], cwd=ROOT, check=True)


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """A folder with the trainer under prefix/ and gpt2tool's wheel. The clone that made them is gone."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    folder = tmp_path_factory.mktemp("installed")
    run(f"git clone -q {ROOT.as_uri()} clone", folder)
    lend_objects(folder / "clone")
    # NVCC= makes this a machine without CUDA, since a CUDA build takes minutes and could not run here.
    run(f"make install NVCC= PREFIX={quoted(folder / 'prefix')}", folder / "clone")
    run(f"{quoted(sys.executable)} -m pip wheel -q --no-deps -w wheel clone/dev/tools", folder)
    shutil.rmtree(folder / "clone")
    return folder


@pytest.mark.parametrize("source", ["wheel", "git URL"])
def test_from_a_corpus_to_an_exported_model(installed, source, tmp_path):
    (wheel,) = (installed / "wheel").glob("gpt2tool-*.whl")
    pip_install(wheel if source == "wheel" else f"git+{ROOT.as_uri()}#subdirectory=dev/tools", tmp_path)
    trainer, tool = quoted(installed / "prefix/bin/train_gpt2"), "venv/bin/gpt2tool"
    (tmp_path / "texts.csv").write_text("id,text\n" + '0,"abcdef, ghijkl"\n' * 300)  # Each byte decides the next.

    flags = run(f"{tool} prepare texts.csv -o data --tokenizer bytes", tmp_path).partition("trainer flags:")[2]
    log = run(f"{trainer} -e gpt2:l1,c32,h2,t32,v257 {flags} -b 8 -x 120 -l 0.01 -s 0 -o run", tmp_path)
    assert float(re.findall(r"\| loss (\S+)", log)[-1]) < 0.5
    assert run(f"{tool} plot run -o run.png", tmp_path) == "run.png\n"
    run(f"{tool} export run -o exported", tmp_path)
    run(f"{tool} import exported -o model.bin", tmp_path)
    assert (tmp_path / "model.bin").read_bytes() == (tmp_path / "run/model_00000120.bin").read_bytes()
    text = run(f"{trainer} generate -e model.bin --prompt abc --temperature 0 --max-tokens 20", tmp_path)
    assert text == "def, ghijkl\n"


def test_the_installed_manual_has_no_broken_link(installed):
    pages = list((installed / "prefix/share/doc/train_gpt2").rglob("*.md"))
    links = [
        page.parent / link
        for page in pages
        for link in re.findall(r"\]\(((?:docs/)?(?:images/[^)#]+|[\w-]+\.md))[)#]", page.read_text("utf-8"))
    ]
    assert links
    assert [link for link in links if not link.exists()] == []
