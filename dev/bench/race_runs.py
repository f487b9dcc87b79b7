"""The training runs of a loss race, kept on disk so that none is made twice.

The GPU kit runs this too, so it needs only the standard library.
"""

import hashlib
import json
import math
import sys
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import TypeVar

import trainer

Item = TypeVar("Item")
Result = TypeVar("Result")

MOST_SWEEP_POINTS, TARGET_TIME_RATIO = 9, 0.5
TARGET = f"the baseline's loss in at most {TARGET_TIME_RATIO} of its time"


@dataclass(frozen=True)
class Setup:
    """What all runs of an experiment share."""

    sizes: str  # a descriptor without its family
    batch: int
    seq_len: int
    steps: int  # each of one micro-batch
    validation_tokens: int
    validations: int  # in a run of all the steps, after the one at the start
    learning_rate: float  # where GPT-2's sweep begins
    seeds: tuple[int, ...] = (1, 2)

    @property
    def step_tokens(self) -> int:
        return self.batch * self.seq_len


@dataclass(frozen=True)
class Arm:
    name: str
    family: str
    flags: str = ""
    share: float = 1  # of the setup's steps, with the whole schedule inside them
    # A recipe has its own rate and warm-up.
    learning_rate: float | None = None
    warmup: float | None = None  # a share of the arm's steps


# In runs this short, GPT-2 gains much from a long warm-up and from small steps.
BASELINE = Arm("GPT-2 with AdamW", "gpt2", "-k linear -q 0 -c 0.1", warmup=0.2)
# Its steps take longer, so it has well under half as many.
RECIPE = Arm("The recipe", "fast", share=0.3)


@dataclass
class Curve:
    steps: list[int]
    seconds: list[float]
    losses: list[float]

    @property
    def final_loss(self) -> float:
        return self.losses[-1] if math.isfinite(self.losses[-1]) else math.inf


@dataclass
class Track:
    programs: dict[str, Path]  # by family
    device: trainer.Device
    setup: Setup
    data: trainer.Command  # -i and -j
    records: Path
    jobs: int = 1
    run: trainer.Run = trainer.run

    def __post_init__(self) -> None:
        self.slots = threading.Semaphore(self.jobs)

    def side_by_side(self, work: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        if self.jobs == 1:
            return [work(item) for item in items]
        with ThreadPoolExecutor(32) as pool:
            return list(pool.map(work, items))

    def steps(self, arm: Arm) -> int:
        return round(arm.share * self.setup.steps)

    def sweep(self, arm: Arm) -> tuple[Arm, dict[float, float]]:
        """The arm at its best rate, and the first seed's final loss at each rate, from runs of full length.

        The rate doubles or halves until the best has a worse one on each side.
        """
        losses: dict[float, float] = {}
        best = self.setup.learning_rate
        while untried := [rate for rate in (best, best * 2, best / 2) if rate not in losses]:
            if len(losses) >= MOST_SWEEP_POINTS:
                raise trainer.RunError(f"{arm.name} has no best rate from {min(losses):g} to {max(losses):g}")
            rates = untried[: self.jobs]
            arms = [replace(arm, learning_rate=rate) for rate in rates]
            curves = self.side_by_side(lambda each: self.curve(each, self.setup.seeds[0]), arms)
            losses |= {rate: curve.final_loss for rate, curve in zip(rates, curves, strict=True)}
            best = min(losses, key=lambda rate: (losses[rate], rate))  # If all diverge, the way out is down.
        return replace(arm, learning_rate=best), dict(sorted(losses.items()))

    def curves(self, arm: Arm) -> list[Curve]:
        return self.side_by_side(lambda seed: self.curve(arm, seed), self.setup.seeds)

    def curve(self, arm: Arm, seed: int) -> Curve:
        setup, steps, program = self.setup, self.steps(arm), self.programs[arm.family]
        every = setup.steps // setup.validations
        rate = f"-l {arm.learning_rate:g}" if arm.learning_rate else ""
        flags = (
            f"-e {arm.family}:{setup.sizes} -b {setup.batch} -t {setup.seq_len} -x {steps} {rate} --state full "
            f"--seed {seed} -s 0 -v {every} -m {setup.validation_tokens // setup.step_tokens} {arm.flags}"
        ).split()
        if arm.warmup:
            flags += ["-u", str(round(arm.warmup * steps))]
        if self.device == "emulator":
            flags += ["--tune", "off"]
        # A changed program may have another speed, or another recipe.
        key = hashlib.sha256(program.read_bytes() + " ".join(flags).encode()).hexdigest()[:16]
        record = self.records / f"{key}.json"
        if not record.exists():
            curve = self.train_once([program, *self.data, *flags], [*range(0, steps, every), steps])
            self.records.mkdir(exist_ok=True)
            partial = record.with_suffix(".partial")
            partial.write_text(json.dumps({"device": self.device, "flags": " ".join(flags), "curve": asdict(curve)}))
            partial.replace(record)
            print(f"  {arm.name}, {rate or 'its own rate'}, seed {seed}: {curve.final_loss:.4f}", file=sys.stderr)
        return Curve(**json.loads(record.read_text())["curve"])

    def train_once(self, command: trainer.Command, marks: list[int]) -> Curve:
        with self.slots:
            output = self.run(command, {} if self.device == "gpu" else {"OMP_NUM_THREADS": "1"})
        if self.device == "gpu":
            step_seconds = output.step_seconds()
            seconds = [sum(step_seconds[:mark]) for mark in marks]
        else:
            # One thread's CPU time is its wall time on an idle core, and does not count the turns of other processes.
            seconds = [output.cpu_seconds * mark / marks[-1] for mark in marks]
        losses = output.validation_losses()
        if len(losses) != len(marks):
            raise trainer.RunError(f"{' '.join(map(str, command))} validated {len(losses)} times, not {len(marks)}")
        return Curve(marks, seconds, losses)


def verdict(recipe: Curve, baseline: Curve) -> tuple[str, bool]:
    """One seed's result in words, and whether it meets the target."""
    ratio = recipe.seconds[-1] / baseline.seconds[-1]
    words = (
        f"{recipe.final_loss:.4f} in {recipe.seconds[-1]:.1f} s against {baseline.final_loss:.4f} in "
        f"{baseline.seconds[-1]:.1f} s, which is {ratio:.2f} of the time"
    )
    return words, recipe.final_loss <= baseline.final_loss < math.inf and ratio <= TARGET_TIME_RATIO
