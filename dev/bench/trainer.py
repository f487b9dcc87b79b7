"""Runs the trainer and reads what it prints."""

import os
import random
import re
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Command = Sequence[str | Path]
Device = Literal["cpu", "emulator", "gpu"]
SMALLEST_RUN = ["-e", "gpt2:l1,c64,h1,t64,v257", "-b", "1", "-x", "1", "-v", "0", "-s", "0"]


class RunError(Exception):
    pass


@dataclass
class Output:
    text: str
    cpu_seconds: float
    peak_rss: int
    first_step_seconds: float | None  # from launch

    def step_seconds(self) -> list[float]:
        return [float(ms) / 1000 for ms in re.findall(r"\| ([\d.]+) ms", self.text)]

    def mfu_percents(self) -> list[float]:
        return [float(percent) for percent in re.findall(r"([\d.]+)% bf16 MFU", self.text)]

    def validation_losses(self) -> list[float]:
        return [float(loss) for loss in re.findall(r"^val loss (\S+)", self.text, re.MULTILINE)]

    def setting(self, name: str) -> str:
        """A row of the table that opens a run."""
        return str(re.findall(rf"^\| {name} +\| (.*)", self.text, re.MULTILINE)[0])


def run(command: Command, environment: Mapping[str, str] | None = None) -> Output:
    start, first_step, lines = time.perf_counter(), None, []
    with (
        tempfile.TemporaryFile("w+") as messages,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=messages, text=True, env={**os.environ, **(environment or {})}
        ) as process,
    ):
        for line in process.stdout or ():
            if first_step is None and line.startswith("step "):
                first_step = time.perf_counter() - start
            lines.append(line)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        if process.returncode != 0:
            messages.seek(0)
            last = "".join(messages.readlines()[-10:]).rstrip()
            raise RunError(f"{' '.join(map(str, command))} ended with status {process.returncode}:\n{last}")
    return Output("".join(lines), usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, first_step)


@contextmanager
def random_shard(count: int, vocabulary: int = 50257) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        shard = Path(folder, "random.bin")
        tokens = random.Random(0).choices(range(vocabulary), k=count)
        shard.write_bytes(struct.pack(f"<3i1012x{count}H", 20240520, 1, count, *tokens))
        yield shard


def try_flags(program: str, *flags: str) -> Output:
    with random_shard(1000, 257) as shard:
        return run([program, *SMALLEST_RUN, "-i", shard, *flags])


def device_of(program: str) -> tuple[Device, str]:
    """Its kind and its name."""
    try:
        name = try_flags(program).setting("device")
    except (OSError, RunError) as error:
        sys.exit(str(error))
    return "cpu" if re.search(r"\d threads?$", name) else "emulator" if "emulated" in name else "gpu", name


def has_fp8(program: str) -> bool:
    try:
        try_flags(program, "--fp8")
    except RunError as error:
        print(f"leaving out --fp8: {str(error).splitlines()[-1]}", file=sys.stderr)
        return False
    return True
