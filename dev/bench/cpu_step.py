"""Times a training step on the CPU beside PyTorch's, eager and compiled, in rounds that take turns.

The limit is the time that the step's matrix products alone would take at the peak that cpu_peak measures.
"""

import argparse
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import torch
import torch_gpt2
import torch_llama
import trainer
from llama_shapes import CONFIGS, SIZES
from tables import print_table

STORIES = {"d12": "train_gpt2", "smollm2:135m": "train_llama"}
SHAPES = [(4, 64), (1, 1024)]


@dataclass(frozen=True)
class Case:
    model: str
    batch: int
    seq_len: int
    rounds: int

    @property
    def steps(self) -> int:
        """In a round."""
        return max(1, 512 // (self.batch * self.seq_len))

    def flops(self) -> float:
        """Each product has two more in the backward pass. Attention's count only below the causal mask."""
        if self.model == "d12":
            layers, channels = 12, 768
            weights = channels * (12 * layers * channels + 50257)
        else:
            layers, channels, heads, key_heads, hidden = (CONFIGS[self.model][size] for size in SIZES)
            block = 2 * channels + 2 * channels // heads * key_heads + 3 * hidden
            weights = channels * (layers * block + CONFIGS[self.model]["vocab_size"])
        return 6.0 * self.batch * self.seq_len * (weights + layers * channels * self.seq_len)


def our_steps(build: Path, case: Case, shard: Path) -> Iterator[float]:
    """Each round is a run of its own, whose first step pays for page faults and is left out."""
    flags = f"-e {case.model} -b {case.batch} -t {case.seq_len} -d {case.batch * case.seq_len} -x {1 + case.steps}"
    command: trainer.Command = [build / STORIES[case.model], *f"{flags} -v 0 -s 0 -i".split(), shard]
    while True:
        yield from trainer.run(command).step_seconds()[1:]


def torch_steps(case: Case, compiled: bool, autocast: bool) -> Iterator[float]:
    steps = 1 + case.rounds * case.steps
    if case.model == "d12":
        model = torch_gpt2.GPT2(12, 768, 12)
        if compiled:
            model.compile(dynamic=False)
        times = torch_gpt2.step_seconds(model, case.batch, case.seq_len, steps, autocast=autocast)
    else:
        precision = "autocast" if autocast else "fp32"
        sizes = {"batch": case.batch, "seq_len": case.seq_len, "micro_batches": 1, "steps": steps}
        settings = argparse.Namespace(**sizes, precision=precision, device="cpu", compile=compiled)
        times = torch_llama.step_seconds(torch_llama.build(case.model), settings)
    next(times)  # this one compiles, and allocates the optimizer's state
    return times


def row(case: Case, precision: str, build: Path, shard: Path) -> list[str]:
    torch.compiler.reset()  # past a few shapes, it would stop compiling
    runners = [our_steps(build, case, shard)]
    runners += [torch_steps(case, compiled, autocast=precision == "BF16") for compiled in (False, True)]
    times: list[list[float]] = [[] for _ in runners]
    peak = 0.0
    for _ in range(case.rounds):
        if precision == "FP32":
            peak = max(peak, float(trainer.run([build / "cpu_peak"]).text))
        for taken, runner in zip(times, runners, strict=True):
            taken += [next(runner) for _ in range(case.steps)]
    ours, *peers = map(statistics.median, times)
    figures = [f"{x:.2f}" for x in (ours, *peers, ours / min(peers))]
    limit = (
        [f"{peak / 1e9:.0f}", f"{case.flops() / peak:.2f}", f"{ours * peak / case.flops():.2f}"] if peak else [""] * 3
    )
    return [case.model, f"`-b {case.batch} -t {case.seq_len}`", precision, *figures, *limit]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fp32", type=Path, metavar="BUILD", help="a folder with both trainers and cpu_peak")
    parser.add_argument("--bf16", type=Path, metavar="BUILD", help="a folder with both trainers")
    parser.add_argument("--model", choices=STORIES, action="append")
    parser.add_argument("--shape", type=int, nargs=2, action="append", metavar=("B", "T"))
    parser.add_argument("--rounds", type=int, default=3)
    o = parser.parse_args()
    builds = {}
    for precision, build in ("FP32", o.fp32), ("BF16", o.bf16):
        if not build:
            continue
        tried = trainer.try_flags(str(build / "train_gpt2"))
        if "widened" in tried.setting("libraries"):
            print("This CPU has no BF16 instructions that the build can use, so the BF16 rows are left out.")
            continue
        builds[precision] = build
        print(f"{precision}: {tried.setting('device')}, with {tried.setting('libraries')}")
        torch.set_num_threads(int(tried.setting("device").split()[-2]))
    capability = torch.backends.cpu.get_cpu_capability()
    print(f"PyTorch {torch.__version__} on {capability}, with fused AdamW; median seconds a step\n")
    cases = [Case(model, b, t, o.rounds) for model in o.model or STORIES for b, t in o.shape or SHAPES]
    header = "Model, Batch, Precision, Ours, Eager, Compiled, Over the faster, Peak GFLOP/s, Limit, Over the limit"
    with trainer.random_shard(20_000, CONFIGS["smollm2:135m"]["vocab_size"]) as shard:
        print_table(header.split(", "), (row(case, *build, shard) for case in cases for build in builds.items()))


if __name__ == "__main__":
    main()
