"""Runs the trainer and reads what it prints."""

import os
import random
import re
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Command = Sequence[str | Path]
Device = Literal["cpu", "emulator", "gpu"]
SMALLEST_RUN = ["-e", "gpt2:l1,c64,h1,t64,v257", "-b", "1", "-x", "1", "-v", "0", "-s", "0"]


class RunError(Exception):
    """A program failed. `printed` is all that it wrote to standard output and standard error."""

    def __init__(self, summary: str, printed: str = "") -> None:
        super().__init__(summary)
        self.printed = printed


@dataclass
class Output:
    text: str
    cpu_seconds: float = 0
    peak_rss: int = 0
    first_step_seconds: float | None = None  # from launch
    seconds: float = 0  # from launch to exit
    messages: str = ""  # standard error

    def losses(self) -> list[float]:
        return [float(loss) for loss in re.findall(r"^step .*\| loss (\S+)", self.text, re.MULTILINE)]

    def norms(self) -> list[float]:
        return [float(norm) for norm in re.findall(r"^step .*\| norm (\S+)", self.text, re.MULTILINE)]

    def step_seconds(self) -> list[float]:
        return [float(ms) / 1000 for ms in re.findall(r"\| ([\d.]+) ms", self.text)]

    def mfu_percents(self) -> list[float]:
        return [float(percent) for percent in re.findall(r"([\d.]+)% bf16 MFU", self.text)]

    def validation_losses(self) -> list[float]:
        return [float(loss) for loss in re.findall(r"^val loss (\S+)", self.text, re.MULTILINE)]

    def setting(self, name: str) -> str:
        """A row of the table that opens a run."""
        return str(re.findall(rf"^\| {name} +\| (.*)", self.text, re.MULTILINE)[0])

    def planned_bytes(self, row: str) -> float:
        """A row of the memory plan that --dry-run prints."""
        number, unit = re.findall(rf"^  {row} +([\d.]+) ([KMGT])iB", self.text, re.MULTILINE)[0]
        return float(number) * (1 << 10 * " KMGT".index(unit))


# The GPU kit passes the benchmarks a function of this type that adds a time limit and a log to `run`.
Run = Callable[[Command, Mapping[str, str] | None], Output]


def run(command: Command, environment: Mapping[str, str] | None = None) -> Output:
    start, first_step, lines = time.perf_counter(), None, []
    with (
        tempfile.TemporaryFile("w+", encoding="utf-8", errors="replace") as stderr,
        subprocess.Popen(
            command,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=stderr,
            encoding="utf-8",
            errors="replace",
            env={**os.environ, **(environment or {})},
        ) as process,
    ):
        try:
            for line in process.stdout or ():
                if first_step is None and line.startswith("step "):
                    first_step = time.perf_counter() - start
                lines.append(line)
            _, status, usage = os.wait4(process.pid, 0)
        except BaseException:
            process.terminate()
            raise
        seconds = time.perf_counter() - start
        process.returncode = os.waitstatus_to_exitcode(status)
        stderr.seek(0)
        text, messages = "".join(lines), stderr.read()
    if process.returncode != 0:
        last = "\n".join(messages.splitlines()[-10:])
        summary = f"{' '.join(map(str, command))} ended with status {process.returncode}:\n{last}"
        raise RunError(summary, text + messages)
    return Output(text, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, first_step, seconds, messages)


def shard_header(count: int) -> bytes:
    return struct.pack("<3i1012x", 20240520, 1, count)


@contextmanager
def random_shard(count: int, vocabulary: int = 50257) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as folder:
        shard = Path(folder, "random.bin")
        tokens = random.Random(0).choices(range(vocabulary), k=count)
        shard.write_bytes(shard_header(count) + struct.pack(f"<{count}H", *tokens))
        yield shard


def write_records(path: Path, rows: Sequence[Sequence[Sequence[int]]], seq_len: int, targets: int = 0) -> None:
    """A masked shard from each row's records, padded. A record ends in `targets` targets, or else in nine tenths."""
    words: list[int] = []
    for records in rows:
        row = [
            token
            | (place == 0) << 30
            | (place >= len(record) - targets if targets else place > len(record) // 10) << 31
            for record in records
            for place, token in enumerate(record)
        ]
        words += [*row, 1 << 30, *[0] * seq_len][: seq_len + 1]
    path.write_bytes(struct.pack(f"<4i1008x{len(words)}I", 20261226, 2, len(rows), seq_len, *words))


def cut_into_records(tokens: Sequence[int], mean_length: int, draws: random.Random) -> list[Sequence[int]]:
    """Their lengths vary as those of real records do: most are short, and a few long."""
    records = []
    while tokens:
        length = 2 + int(draws.expovariate(1 / mean_length))
        records.append(tokens[:length])
        tokens = tokens[length:]
    return records


def write_masked_shard(path: Path, rows: int, seq_len: int, vocabulary: int = 50257, mean_length: int = 0) -> None:
    """Nine tokens in ten are targets. That is the mask's worst case: many rows are gathered, and few are skipped.

    A row is one record, unless `mean_length` packs it with shorter ones.
    """
    draws = random.Random(0)
    tokens = [draws.choices(range(vocabulary), k=seq_len + 1) for _ in range(rows)]
    write_records(
        path, [cut_into_records(row, mean_length, draws) if mean_length else [row] for row in tokens], seq_len
    )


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
