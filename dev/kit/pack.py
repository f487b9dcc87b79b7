"""Packs the GPU kit: the programs, the small libraries that they need, the scripts, and the data."""

import argparse
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

from libraries import libraries_of

ROOT = Path(__file__).resolve().parents[2]
SHARED = ROOT.parent / "shared"
MOST_MIB = 64
BENCH_MODULES = ["gpu_memory", "startup", "tables", "trainer", "training", "llama_shapes", "race_runs"]
BENCH_MODULES += ["torch_generate", "torch_gpt2", "torch_llama"]  # the peers
OUTSIDE_FILES = [
    "golden/d12_bf16.txt",
    "golden/d12_fp32.txt",
    "data/tiny_shakespeare_train.bin",
    "data/tiny_shakespeare_val.bin",
]
# The C and C++ runtimes belong to the host's system, and NVIDIA's libraries are far too large to carry.
FROM_THE_HOST = re.compile(r"lib(c|m|mvec|dl|rt|pthread|stdc\+\+|gcc_s)\.so|lib(cu|nv|nccl)")


def commit() -> str:
    if not (ROOT / ".git").exists():
        return "unknown"
    return subprocess.check_output(["git", "describe", "--always", "--dirty"], cwd=ROOT, text=True).strip()


def copy_into(folder: Path, sources: list[Path]) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for source in sources:
        shutil.copy(source, folder)


def pack(kit: Path, programs: list[Path], text: Path, cuda: str | None) -> None:
    shutil.rmtree(kit, ignore_errors=True)
    copy_into(kit, [ROOT / "dev/kit/run", ROOT / "LICENSE"])
    shutil.copy(ROOT / "docs/gpu-kit.md", kit / "README.md")
    copy_into(kit / "bin", programs)
    needed = {name: path for program in programs for name, path in libraries_of(program).items()}
    copy_into(kit / "lib", [path for name, path in needed.items() if path and not FROM_THE_HOST.match(name)])
    copy_into(kit / "python", [*ROOT.glob("dev/kit/*.py"), *(ROOT / f"dev/bench/{name}.py" for name in BENCH_MODULES)])
    for name in "tiny", "tiny_llama":
        copy_into(kit / "data" / name, [path for path in ROOT.glob(f"dev/test/fixtures/{name}/*") if path.is_file()])
    shutil.copy(text, kit / "data/text.gz")
    if all((SHARED / name).exists() for name in OUTSIDE_FILES):
        copy_into(kit / "data/d12", [SHARED / name for name in OUTSIDE_FILES])
    else:
        print("../shared lacks llm.c's d12 runs or Tiny Shakespeare, so the kit will skip its two checks against them")
    (kit / "kit.json").write_text(json.dumps({"commit": commit(), "cuda": cuda}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--cuda", help="the toolkit's version; the emulated kit has none, and no limit on its size")
    parser.add_argument("--text", type=Path, required=True)
    parser.add_argument("programs", type=Path, nargs="+")
    options = parser.parse_args()
    pack(options.folder, options.programs, options.text, options.cuda)
    mib = sum(path.stat().st_size for path in options.folder.rglob("*")) / 2**20
    if not options.cuda:
        return
    if mib >= MOST_MIB:
        sys.exit(
            f"{options.folder} takes {mib:.1f} MiB, and must stay under {MOST_MIB}; "
            "build for fewer architectures, as in GPU_COMPUTE_CAPABILITY=90"
        )
    print(f"{options.folder} takes {mib:.1f} MiB. Copy it to the host, and there: ./run check")


if __name__ == "__main__":
    main()
