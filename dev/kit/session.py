"""Runs a stage's checks in turn, each under a time limit, and gives them what they need to run programs and report."""

import gzip
import json
import os
import re
import shlex
import shutil
import tempfile
import time
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import gpu_memory
import libraries
import report
import trainer
from report import Figure, Report, Result

KIT = Path(__file__).resolve().parents[1]
TRAINER, FP32_TRAINER = KIT / "bin/train_gpt2cu", KIT / "bin/train_gpt2fp32cu"
LLAMA_TRAINER = KIT / "bin/train_llamacu"
TOY_MODEL = "gpt2:l1,c16,h1,t64,v257"
TOY, TOY_TESTS = f"-e {TOY_MODEL} -b 1 -t 64", "OpTest.Sums*:LossTest.DoesNotHideNan"
# Refusals that describe this machine, and no fault: too little memory, a card too old for FP8, tools that are barred.
BEYOND_THIS_MACHINE = re.compile(
    r"^(error: .* needs? .*iB is free|error: --fp8 .*8\.9|.*Device not supported|.*ERR_NVGPUCTRPERM"
    r"|.*Failed to initialize the profiler).*",
    re.MULTILINE,
)


class Skipped(Exception):
    pass


class TimedOut(Exception):
    pass


@dataclass(frozen=True)
class Check:
    name: str
    about: str
    work: Callable[["Session"], None]
    needs: float  # seconds on an H100, by estimate; the check is not begun with fewer left in the stage
    limit: float  # seconds


class Build:
    """How the kit was built, and the environment that its programs get on this host."""

    def __init__(self) -> None:
        facts = json.loads((KIT / "kit.json").read_text())
        self.name = f"commit {facts['commit']}, " + (f"CUDA {facts['cuda']}" if facts["cuda"] else "emulated")
        self.peer_device = "cuda" if facts["cuda"] else "cpu"
        self.environment = {"LD_LIBRARY_PATH": libraries.search_path(KIT, facts["cuda"])}


def last_words(error: trainer.RunError) -> str:
    """The line that most likely says why a program failed."""
    lines = [line for line in error.printed.splitlines() if line.strip()]
    causes = [line for line in lines if re.search(r"error\b|FAILED", line, re.IGNORECASE)]
    return (causes or lines or [str(error)])[-1][:400]


class Session:
    def __init__(self, stage: str, build: Build, results: Report, scratch: Path, toy: bool) -> None:
        self.stage, self.build, self.report, self.scratch, self.toy = stage, build, results, scratch, toy
        self.log_path = results.markdown.with_name(f"{stage}.log")
        self.folder = scratch  # for the current check's files
        self.result = Result(stage, "", "")
        self.deadline = 0.0

    def run_check(self, check: Check, stage_deadline: float, limit: float | None) -> Result:
        start = time.monotonic()
        self.deadline = min(start + (limit or check.limit), stage_deadline)
        result = self.result = Result(self.stage, check.name, check.about)
        self.report.add(result)
        self.report.save()
        self.log(f"\n==== {check.name}: {check.about}")
        print(f"{check.name}: {check.about}", flush=True)
        self.folder = Path(tempfile.mkdtemp(dir=self.scratch))
        try:
            if stage_deadline - start < self.pick(check.needs, 1):
                raise Skipped(
                    f"needs about {check.needs:.0f} s, and the stage has {max(stage_deadline - start, 0):.0f} s left; "
                    f"run it alone: ./run {self.stage} {check.name}"
                )
            check.work(self)
            verdicts = [figure.verdict for figure in result.figures]
            worst_first = (*report.FAILURES, report.MISSED)
            result.status = next((each for each in worst_first if each in verdicts), report.PASSED)
            if result.status == report.PASSED and report.SKIPPED in verdicts:
                result.status = f"partly {report.SKIPPED}"
        except Exception as error:
            result.status, result.reason = self.explain(error)
            if result.status == report.SKIPPED and any(each.verdict in report.FAILURES for each in result.figures):
                result.status = report.FAILED
        finally:
            shutil.rmtree(self.folder, ignore_errors=True)
            result.seconds = time.monotonic() - start
            self.report.save()
        print(f"  {result.status} ({result.seconds:.0f} s) {result.reason}".rstrip(), flush=True)
        return result

    def explain(self, error: Exception) -> tuple[str, str]:
        """The verdict on an exception, and its reason."""
        if isinstance(error, Skipped):
            return report.SKIPPED, str(error)
        if isinstance(error, TimedOut):
            return report.TIMED_OUT, str(error)
        if isinstance(error, trainer.RunError):
            refusal = BEYOND_THIS_MACHINE.search(error.printed)
            return (report.SKIPPED, refusal[0][:200]) if refusal else (report.FAILED, last_words(error))
        self.log(traceback.format_exc())
        return report.FAILED, f"the kit met {error!r}; see {self.log_path.name}"

    def log(self, text: str) -> None:
        with self.log_path.open("a", encoding="utf-8") as log:
            print(text, file=log)

    def run(
        self, command: trainer.Command, environment: Mapping[str, str] | None = None, limit: float = float("inf")
    ) -> trainer.Output:
        """Runs a program until the check's time is up, or for `limit` seconds if that comes sooner."""
        variables = {**gpu_memory.ENVIRONMENT, "XDG_CACHE_HOME": str(self.scratch / "cache")}
        # PyTorch must keep its own libraries.
        if any(Path(word).parent == KIT / "bin" for word in command):
            variables |= self.build.environment
        variables |= environment or {}
        self.log(
            "$ " + shlex.join(["env", *(f"{name}={value}" for name, value in variables.items()), *map(str, command)])
        )
        start = time.monotonic()
        seconds = max(min(self.deadline - start, limit), 0.01)
        try:
            # `timeout` kills the program's children too, and still does so if the kit itself has been killed.
            output = trainer.run(["timeout", "--signal=KILL", "--kill-after=2", f"{seconds:f}", *command], variables)
        except trainer.RunError as error:
            self.log(f"{error.printed}{re.findall(r'ended with status -?[0-9]+', str(error))[0]}")
            if time.monotonic() - start >= seconds:
                raise TimedOut(f"{Path(command[0]).name} was killed after {seconds:.0f} s") from error
            raise
        self.log(output.text + output.messages)
        return output

    def train(self, flags: str, *paths: str | Path, toy: str = "", program: Path = TRAINER) -> trainer.Output:
        return self.run([program, *paths, *self.flags(flags, toy)])

    def flags(self, full: str, toy: str = "") -> list[str]:
        """A later flag overrides an earlier one, so a toy run still has the trainer read the full-size flags."""
        return f"{full} {toy if self.toy else ''}".split()

    def pick(self, full: float, toy: float) -> int:
        return int(toy if self.toy else full)

    def text_data(self, train_tokens: int, validation_tokens: int) -> list[str | Path]:
        """Writes shards of the kit's corpus, a token for each byte, and returns the flags that name them."""
        flags: list[str | Path] = []
        with gzip.open(KIT / "data/text.gz") as corpus:
            for flag, name, count in ("-j", "val.bin", validation_tokens + 1), ("-i", "train.bin", train_tokens + 1):
                text = corpus.read(count)
                if len(text) < count:
                    raise Skipped(f"the machine that built the kit had only {corpus.tell():,} bytes of text to give")
                tokens = bytearray(2 * count)
                tokens[::2] = text
                (self.folder / name).write_bytes(trainer.shard_header(count) + tokens)
                flags += [flag, self.folder / name]
        return flags

    def need_tool(self, name: str) -> str:
        toolkit = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"), "bin")
        if path := shutil.which(name) or shutil.which(name, path=toolkit):
            return path
        raise Skipped(f"{name} is not on the PATH")

    def need_disk(self, count: float) -> None:
        free = shutil.disk_usage(self.scratch).free
        if free < count:
            raise Skipped(f"needs {count / 2**30:.0f} GiB of disk, and {free / 2**30:.0f} GiB is free; try --scratch")

    def record(self, name: str, value: str, target: str = "", verdict: str = "") -> None:
        self.result.figures.append(Figure(name, value, target, verdict))
        self.report.save()
        print(f"  {name}: {value}" + (f" (target: {target})" if target else "") + f" {verdict}".rstrip(), flush=True)

    def require(self, name: str, value: str, target: str, holds: bool) -> None:
        """Something that a correct program does on any sound machine."""
        self.record(name, value, target, report.PASSED if holds else report.FAILED)

    def require_close(
        self, name: str, got: Sequence[float], want: Sequence[float], tolerance: float, relative: bool = False
    ) -> None:
        if len(got) != len(want) or not want:
            return self.require(name, f"{len(got)} values", f"{len(want)} values", False)
        gaps = [abs(a - b) / (abs(b) if relative else 1) for a, b in zip(got, want, strict=True)]
        worst = next((gap for gap in gaps if not gap <= tolerance), max(gaps))  # NaN is not within any tolerance
        value = f"{'relative ' if relative else ''}gap of {worst:.2g} in {len(gaps)} values"
        self.require(name, value, f"at most {tolerance:g}", worst <= tolerance)

    def aim(self, name: str, value: str, target: str, met: bool) -> None:
        """A target for speed or memory."""
        self.record(name, value, target, report.MET if met else report.MISSED)

    def aim_on_h200(self, name: str, value: str, target: str, met: bool) -> None:
        """A target that was set for one card. Another card's figure stands beside it without a verdict."""
        if "H200" in self.report.machine["Card"]:
            self.aim(name, value, target, met)
        else:
            self.record(name, value, f"{target} on an H200")

    def aim_seconds(self, name: str, seconds: float, target: float) -> None:
        self.aim_on_h200(name, f"{seconds:.2f} s", f"at most {target:g} s", seconds <= target)
