"""Times a d12 training step on the CPU, ours beside PyTorch eager's, in alternating rounds."""

import statistics
import sys
from pathlib import Path

import torch
import trainer
from torch_gpt2 import GPT2, step_seconds

BATCH, SEQ_LEN, STEPS, ROUNDS = 4, 64, 6, 3


def our_steps(program: str, shard: Path) -> list[float]:
    flags = f"-e d12 -b {BATCH} -t {SEQ_LEN} -x {STEPS} -v 0 -s 0 -i".split()
    return trainer.run([program, *flags, shard]).step_seconds()


def torch_steps(fused: bool) -> list[float]:
    return list(step_seconds(GPT2(12, 768, 12), BATCH, SEQ_LEN, STEPS, fused=fused))


def main(program: str) -> None:
    times: dict[str, list[float]] = {"ours": [], "PyTorch eager": [], "PyTorch eager, fused AdamW": []}
    with trainer.random_shard(10_000) as shard:
        for _ in range(ROUNDS):
            # The first step of each run pays for page faults.
            times["ours"] += our_steps(program, shard)[1:]
            times["PyTorch eager"] += torch_steps(fused=False)[1:]
            times["PyTorch eager, fused AdamW"] += torch_steps(fused=True)[1:]
    print(f"-e d12 -b {BATCH} -t {SEQ_LEN}, {torch.get_num_threads()} threads, PyTorch {torch.__version__}")
    ours = statistics.median(times["ours"])
    for name, seconds in times.items():
        median = statistics.median(seconds)
        print(f"{name:28} {median:6.3f} s a step (median of {len(seconds)}); ours takes {ours / median:.2f} of that")


if __name__ == "__main__":
    main(sys.argv[1])
