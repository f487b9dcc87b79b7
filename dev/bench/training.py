"""Measures training's rate, MFU and peak memory beside the PyTorch peer and our targets."""

import argparse
import re
import statistics
import sys
import tempfile
from dataclasses import dataclass, replace
from importlib import metadata
from pathlib import Path

import gpu_memory
import llama_shapes
import trainer
from tables import print_table

SHAPES = {"d12": "l12,c768,h12", "d48": "l48,c1600,h25", "d72": "l72,c2880,h30"}
FULL_STEP_TOKENS, MUON_TARGET, FIRST_STEP_TARGET = 524_288, 0.03, 6
GIB_OF_AN_80_GB_CARD = 79
FIRST_STEP = "d72-first-step"


@dataclass(frozen=True)
class Case:
    model: str
    step_tokens: int
    flags: str
    peer_batch: int
    peer_mode: str
    target: float | None = None  # our rate over the peer's
    seq_len: int = 1024
    steps: int = 8
    within_80_gb: bool = False
    lora: int = 0

    def plus(self, flags: str, target: float | None = None) -> "Case":
        return replace(self, flags=f"{self.flags} {flags}", target=target)


D12 = Case("d12", FULL_STEP_TOKENS, "-b 64 -r 0", 64, "whole", 1.22)
D48 = Case("d48", 131_072, "", 16, "blocks", 1.18)
D72 = Case("d72", 32_768, "", 2, "pure", 1.18, within_80_gb=True)
D72_FIRST_STEP = replace(D72, step_tokens=1024, flags="-b 1", steps=1)
SMALL = Case("d12", 256, "-b 4", 4, "eager", seq_len=64, steps=4)
GPU_CASES = {
    "d12": D12,
    "d12-muon": D12.plus("--optimizer muon"),
    "d48": D48,
    "d48-fp8": D48.plus("--fp8", 1.40),
    "d72": D72,
    "d72-fp8": D72.plus("--fp8", 1.50),
}
CPU_CASES = {"d12": SMALL, "d12-muon": SMALL.plus("--optimizer muon")}


@dataclass
class Measurement:
    seconds: float  # a step
    mfu: float | None
    peak_bytes: int | None
    output: trainer.Output


def shape_of(model: str) -> list[int]:
    """The layers, channels and heads of a named size or of a descriptor."""
    return [int(re.findall(rf"\b{letter}(\d+)", SHAPES.get(model, model))[0]) for letter in "lch"]


def steady(values: list[float]) -> float:
    """The first steps pay for tuning, compiling and page faults."""
    return statistics.median(values[len(values) // 4 :])


def gibibytes(count: float | None) -> str:
    return "n/a" if count is None else f"{count / 2**30:.2f} GiB"


class Bench:
    """Measures cases, each once. `make bench` and the GPU kit both present what it finds."""

    def __init__(self, program: str | Path, on_gpu: bool, shard: Path, run: trainer.Run = trainer.run) -> None:
        self.program, self.on_gpu, self.shard, self.run = program, on_gpu, shard, run
        self.measured: dict[tuple[str | Path, ...], Measurement] = {}

    def command(self, case: Case) -> list[str | Path]:
        flags = f"-e {case.model} -t {case.seq_len} -d {case.step_tokens} -x {case.steps} -v 0 -s 0 {case.flags}"
        command: list[str | Path] = [self.program, "-i", self.shard, *flags.split()]
        if case.lora:
            command += ["--lora", str(case.lora)]
        # The flag replaces the card's own figure, so it must only ever lower it.
        if case.within_80_gb and self.dry_run(command).planned_bytes("available") > GIB_OF_AN_80_GB_CARD * 2**30:
            command += ["--device-memory", str(GIB_OF_AN_80_GB_CARD)]
        return command

    def dry_run(self, command: trainer.Command) -> trainer.Output:
        return self.run([*command, "--dry-run"], gpu_memory.ENVIRONMENT)

    def measure(self, command: trainer.Command) -> Measurement:
        key = tuple(command)
        if key not in self.measured:
            if self.on_gpu:
                output, peak = gpu_memory.with_peak(lambda: self.run(command, gpu_memory.ENVIRONMENT))
            else:
                output = self.run(command, None)
                peak = output.peak_rss
            mfus = output.mfu_percents()
            self.measured[key] = Measurement(
                steady(output.step_seconds()), steady(mfus) if mfus else None, peak, output
            )
        return self.measured[key]

    def plan(self, case: Case) -> tuple[str, float]:
        """The flags that the trainer chooses, and the bytes that it expects to use."""
        command = list(self.command(case))
        output = self.dry_run(command)
        planned = output.planned_bytes("total")
        if self.on_gpu:  # a dry run opens the card only without --device-memory
            opened = self.dry_run([*command, "--device-memory", "0"]) if "--device-memory" in command else output
            planned += opened.planned_bytes("context") + opened.planned_bytes("libraries")
        return re.findall(r"planned for (.*) on ", output.text)[0], planned

    def ours(self, case: Case) -> Measurement:
        return self.measure(self.command(case))

    def peer(self, case: Case, device: str) -> Measurement:
        micro_batches = case.step_tokens // (case.peer_batch * case.seq_len)
        words = f"{case.peer_batch} {case.seq_len} {micro_batches} {case.steps} {case.peer_mode} {device}".split()
        if case.model in llama_shapes.CONFIGS:
            script, words = "torch_llama.py", [case.model, *words, "--compile", "--lora", str(case.lora)]
        else:
            script, words = "torch_gpt2.py", [*map(str, shape_of(case.model)), *words]
        return self.measure([sys.executable, Path(__file__).with_name(script), *words])

    def muon_cost(self, adamw: Case, muon: Case) -> tuple[float, float]:
        """The seconds that Muon adds to a step, which no batch changes, and their share of a full step."""
        added = self.ours(muon).seconds - self.ours(adamw).seconds
        return added, added / (self.ours(adamw).seconds * FULL_STEP_TOKENS / adamw.step_tokens)

    def first_step(self, case: Case) -> trainer.Output:
        """A run that finds an empty tuning cache."""
        with tempfile.TemporaryDirectory() as cache:
            return self.run(self.command(case), {**gpu_memory.ENVIRONMENT, "XDG_CACHE_HOME": cache})


HEADER = ("Case", "Chosen", "tok/s", "MFU", "Peak", "Plan", "Peer's tok/s", "Peer's peak", "Ratio", "Target")


def row(bench: Bench, name: str, case: Case, errors: dict[str, trainer.RunError]) -> list[str]:
    """A failure, such as too little memory, costs only the rest of its row."""
    cells = [name]
    try:
        chosen, planned = bench.plan(case)
        cells.append(f"`{chosen}`")
        ours = bench.ours(case)
        mfu = "n/a" if ours.mfu is None else f"{ours.mfu:.1f}%"
        cells += [f"{case.step_tokens / ours.seconds:,.0f}", mfu, gibibytes(ours.peak_bytes), gibibytes(planned)]
        peer = bench.peer(case, "cuda" if bench.on_gpu else "cpu")
        ratio = peer.seconds / ours.seconds
        cells += [f"{case.step_tokens / peer.seconds:,.0f}", gibibytes(peer.peak_bytes), f"{ratio:.2f}"]
        cells.append(f"{case.target:.2f}: {verdict(ratio >= case.target)}" if case.target else "")
    except trainer.RunError as error:
        errors[name] = error
        cells.append("failed")
    return cells + [""] * (len(HEADER) - len(cells))


def print_muon_cost(bench: Bench, adamw: Case, muon: Case) -> None:
    added, share = bench.muon_cost(adamw, muon)
    how = "" if adamw.step_tokens == FULL_STEP_TOKENS else f", extrapolated from {adamw.step_tokens}"
    print(
        f"Muon adds {added:.4f} s to a d12 step: {share:.2%} at {FULL_STEP_TOKENS:,} tokens{how}. "
        f"Target {MUON_TARGET:.0%}: {verdict(share <= MUON_TARGET)}"
    )


def print_first_step(bench: Bench) -> None:
    seconds = bench.first_step(D72_FIRST_STEP).first_step_seconds
    assert seconds is not None
    print(
        f"From launch to the end of d72's first step, at -b 1 with an empty tuning cache: {seconds:.1f} s. "
        f"Target {FIRST_STEP_TARGET} s: {verdict(seconds <= FIRST_STEP_TARGET)}"
    )


def verdict(met: bool) -> str:
    return "met" if met else "MISSED"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("program")
    parser.add_argument(
        "cases",
        nargs="*",
        help=f"on a GPU, any of {', '.join(GPU_CASES)} and {FIRST_STEP} (default: all); "
        f"on the CPU, {' or '.join(CPU_CASES)} (default: d12)",
    )
    options = parser.parse_args()

    device, device_name = trainer.device_of(options.program)
    if device == "emulator":
        parser.error("the emulator's times mean nothing")
    on_gpu = device == "gpu"
    cases = GPU_CASES if on_gpu else CPU_CASES
    known = [*cases, FIRST_STEP] if on_gpu else list(cases)
    wanted = set(options.cases or (known if on_gpu else ["d12"]))
    if unknown := wanted - set(known):
        parser.error(f"no case {', '.join(sorted(unknown))} on this device; there are {', '.join(known)}")
    if "d12-muon" in wanted:
        wanted.add("d12")
    chosen = {name: case for name, case in cases.items() if name in wanted}
    try:
        peer = f"PyTorch {metadata.version('torch')}, {'compiled' if on_gpu else 'eager'}, with fused AdamW"
    except metadata.PackageNotFoundError:
        sys.exit(f"the peer needs PyTorch, which {sys.executable} lacks")

    memory = "the card's memory in use, less that before the run" if on_gpu else "resident memory"
    print(f"{device_name}. The peer is {peer}. A peak is of {memory}.\n", flush=True)
    errors: dict[str, trainer.RunError] = {}
    with trainer.random_shard(2 * FULL_STEP_TOKENS) as shard:
        bench = Bench(options.program, on_gpu, shard)
        if chosen:
            print_table(HEADER, (row(bench, name, case, errors) for name, case in chosen.items()))
        if "d12-muon" in chosen and not errors.keys() & {"d12", "d12-muon"}:
            print_muon_cost(bench, cases["d12"], cases["d12-muon"])
        try:
            if FIRST_STEP in wanted:
                print_first_step(bench)
        except trainer.RunError as error:
            errors[FIRST_STEP] = error
    if errors:
        sys.exit("\n".join(map(str, errors.values())))


if __name__ == "__main__":
    main()
