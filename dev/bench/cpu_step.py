"""Times a d12 training step on the CPU, ours beside PyTorch eager's, in alternating rounds."""

import re
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from torch_gpt2 import GPT2

BATCH, SEQ_LEN, STEPS, ROUNDS, VOCABULARY = 4, 64, 6, 3, 50257


def our_steps(program: str, shard: Path) -> list[float]:
    flags = f"-e d12 -b {BATCH} -t {SEQ_LEN} -x {STEPS} -v 0 -s 0 -i".split()
    output = subprocess.run([program, *flags, shard], check=True, capture_output=True, text=True).stdout
    return [float(ms) / 1000 for ms in re.findall(r"\| ([\d.]+) ms", output)]


def torch_steps(fused: bool) -> list[float]:
    model = GPT2(12, 768, 12)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, betas=(0.9, 0.95), weight_decay=0, fused=fused)
    seconds = []
    for _ in range(STEPS):
        tokens = torch.randint(VOCABULARY, (BATCH, SEQ_LEN + 1))
        start = time.perf_counter()
        optimizer.zero_grad()
        model(tokens[:, :-1], tokens[:, 1:]).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        seconds.append(time.perf_counter() - start)
    return seconds


def main(program: str) -> None:
    times: dict[str, list[float]] = {"ours": [], "PyTorch eager": [], "PyTorch eager, fused AdamW": []}
    with tempfile.TemporaryDirectory() as folder:
        shard = Path(folder, "random.bin")
        tokens = torch.randint(VOCABULARY, (10_000,)).tolist()
        shard.write_bytes(struct.pack(f"<3i1012x{len(tokens)}H", 20240520, 1, len(tokens), *tokens))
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
