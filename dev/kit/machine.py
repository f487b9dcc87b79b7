"""Describes the host, for the top of the report."""

import os
import platform
import re
import subprocess
from importlib import metadata
from pathlib import Path

import gpu_memory
from libraries import libraries_of

PEERS = ["torch", "transformers", "peft"]


def card() -> str:
    try:
        name, mib, watts, driver = gpu_memory.query("name,memory.total,power.limit,driver_version")
    except (OSError, ValueError, subprocess.SubprocessError):
        return "unknown: nvidia-smi does not answer"
    return f"{name}, {mib} MiB, {watts} W, driver {driver}"


def generation() -> int | None:
    """The major number of the card's compute capability."""
    try:
        return int(float(gpu_memory.query("compute_cap")[0]))
    except (OSError, ValueError, subprocess.SubprocessError):
        return None


def card_count() -> int:
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        return len(visible.split(","))
    try:
        return int(gpu_memory.query("count")[0])
    except (OSError, ValueError, subprocess.SubprocessError):
        return 1


def version_of(package: str) -> str | None:
    return next((found.version for found in metadata.distributions(name=package)), None)


def describe(program: Path, environment: dict[str, str]) -> dict[str, str]:
    models = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gib = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") / 2**30
    rows = {
        "Card": card(),
        "Host": f"{models[0] if models else platform.machine()}, {len(os.sched_getaffinity(0))} cores, {gib:.0f} GiB",
        "System": f"Linux {platform.release()}, {' '.join(platform.libc_ver())}, Python {platform.python_version()}",
        "Peers": ", ".join(f"{name} {version_of(name) or 'is missing'}" for name in PEERS),
    }
    for name, path in libraries_of(program, environment).items():
        if not path or name.startswith(("libcu", "libnccl")):
            rows[name] = str(path.resolve()) if path else "not found; add its folder to LD_LIBRARY_PATH"
    return rows
