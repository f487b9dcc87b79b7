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
import trainer
from tables import print_table

SHAPES = {"d12": (12, 768, 12), "d48": (48, 1600, 25), "d72": (72, 2880, 30)}  # layers, channels, heads
FULL_STEP_TOKENS, MUON_TARGET, FIRST_STEP_TARGET = 524_288, 0.03, 6
WITHIN_80_GB = "--device-memory 79"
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

    def plus(self, flags: str, target: float | None = None) -> "Case":
        return replace(self, flags=f"{self.flags} {flags}", target=target)


D12 = Case("d12", FULL_STEP_TOKENS, "-b 64 -r 0", 64, "whole", 1.22)
D48 = Case("d48", 131_072, "", 16, "blocks", 1.18)
D72 = Case("d72", 32_768, WITHIN_80_GB, 2, "pure", 1.18)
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


def steady(values: list[float]) -> float:
    """The first steps pay for tuning, compiling and page faults."""
    return statistics.median(values[len(values) // 4 :])


def gibibytes(count: int | None) -> str:
    return "n/a" if count is None else f"{count / 2**30:.2f} GiB"


class Bench:
    HEADER = ("Case", "Chosen", "tok/s", "MFU", "Peak", "Plan", "Peer's tok/s", "Peer's peak", "Ratio", "Target")

    def __init__(self, program: str, on_gpu: bool, shard: Path) -> None:
        self.program, self.on_gpu, self.shard = program, on_gpu, shard
        self.ours: dict[str, Measurement] = {}
        self.peers: dict[tuple[str, ...], Measurement] = {}
        self.errors: list[trainer.RunError] = []

    def command(self, flags: str) -> list[str | Path]:
        return [self.program, "-i", self.shard, "-v", "0", "-s", "0", *flags.split()]

    def measure(self, command: trainer.Command) -> Measurement:
        if self.on_gpu:
            output, peak = gpu_memory.with_peak(lambda: trainer.run(command, gpu_memory.ENVIRONMENT))
        else:
            output = trainer.run(command)
            peak = output.peak_rss
        mfus = output.mfu_percents()
        return Measurement(steady(output.step_seconds()), steady(mfus) if mfus else None, peak)

    def peer(self, case: Case) -> Measurement:
        micro_batches = case.step_tokens // (case.peer_batch * case.seq_len)
        sizes = (*SHAPES[case.model], case.peer_batch, case.seq_len, micro_batches, case.steps)
        arguments = (*map(str, sizes), case.peer_mode, "cuda" if self.on_gpu else "cpu")
        if arguments not in self.peers:
            script = Path(__file__).with_name("torch_gpt2.py")
            self.peers[arguments] = self.measure([sys.executable, script, *arguments])
        return self.peers[arguments]

    def row(self, name: str, case: Case) -> list[str]:
        """A failure, such as too little memory, costs only the rest of its row."""
        command = self.command(f"-e {case.model} -t {case.seq_len} -d {case.step_tokens} -x {case.steps} {case.flags}")
        cells = [name]
        try:
            plan = trainer.run([*command, "--dry-run"], gpu_memory.ENVIRONMENT).text
            cells.append("`{}`".format(*re.findall(r"planned for (.*) on ", plan)))
            ours = self.ours[name] = self.measure(command)
            cells += [
                f"{case.step_tokens / ours.seconds:,.0f}",
                "n/a" if ours.mfu is None else f"{ours.mfu:.1f}%",
                gibibytes(ours.peak_bytes),
                re.findall(r"total +(.*)", plan)[0],
            ]
            peer = self.peer(case)
            ratio = peer.seconds / ours.seconds
            cells += [f"{case.step_tokens / peer.seconds:,.0f}", gibibytes(peer.peak_bytes), f"{ratio:.2f}"]
            cells.append(f"{case.target:.2f}: {verdict(ratio >= case.target)}" if case.target else "")
        except trainer.RunError as error:
            self.errors.append(error)
            cells.append("failed")
        return cells + [""] * (len(self.HEADER) - len(cells))

    def print_muon_cost(self, step_tokens: int) -> None:
        adamw = self.ours["d12"].seconds
        added = self.ours["d12-muon"].seconds - adamw
        # Muon's work does not depend on the batch.
        share = added / (adamw * FULL_STEP_TOKENS / step_tokens)
        how = "" if step_tokens == FULL_STEP_TOKENS else f", extrapolated from {step_tokens}"
        print(
            f"Muon adds {added:.4f} s to a d12 step: {share:.2%} at {FULL_STEP_TOKENS:,} tokens{how}. "
            f"Target {MUON_TARGET:.0%}: {verdict(share <= MUON_TARGET)}"
        )

    def print_first_step(self) -> None:
        command = self.command(f"-e d72 -b 1 -x 1 {WITHIN_80_GB}")
        try:
            with tempfile.TemporaryDirectory() as cache:
                seconds = trainer.run(command, {**gpu_memory.ENVIRONMENT, "XDG_CACHE_HOME": cache}).first_step_seconds
        except trainer.RunError as error:
            self.errors.append(error)
            return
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
    with trainer.random_shard(2 * FULL_STEP_TOKENS) as shard:
        bench = Bench(options.program, on_gpu, shard)
        if chosen:
            print_table(Bench.HEADER, (bench.row(name, case) for name, case in chosen.items()))
        if {"d12", "d12-muon"} <= bench.ours.keys():
            bench.print_muon_cost(cases["d12"].step_tokens)
        if FIRST_STEP in wanted:
            bench.print_first_step()
    if bench.errors:
        sys.exit("\n".join(map(str, bench.errors)))


if __name__ == "__main__":
    main()
