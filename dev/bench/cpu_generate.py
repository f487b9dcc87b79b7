"""Times greedy generation and the reading of a prompt on the CPU, beside llama.cpp, in rounds that take turns.

The weights are random and a token is a byte, since the work depends on neither.
"""

import argparse
import json
import re
import statistics
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import trainer
from gpt2tool.tokenizer.bpe import Tokenizer
from tables import print_table

STORIES = {"d12": "train_gpt2", "smollm2:135m": "train_llama"}
GGUF_TYPES = {"FP32": "f32", "BF16": "bf16"}
CASES = {"Generating 128 tokens": (0, 128), "Reading 512 tokens": (512, 0)}  # tokens read, tokens drawn


def read_bandwidth(threads: int) -> float:
    """Bytes a second: the best of a few reads of 1 GiB, which NumPy puts on huge pages."""
    parts = np.array_split(np.ones(2**28, np.int32), threads)
    with ThreadPoolExecutor(threads) as pool:

        def seconds() -> float:
            start = time.perf_counter()
            list(pool.map(np.max, parts))
            return time.perf_counter() - start

        return 2**30 / min(seconds() for _ in range(10))


def our_rate(program: Path, run: Path, read: int, drawn: int) -> float:
    """As the program reports it: from a fresh process, so the first touch of its buffers counts."""
    words = f"generate --temperature 0 --keep-going --max-tokens {max(drawn, 1)} --prompt {'a' * max(read, 1)}"
    printed = trainer.run([program, *words.split(), "-e", run]).messages
    return (read + drawn) / float(re.findall(r"tokens in ([\d.]+) s", printed)[-1])


def peer_rates(llama_cpp: Path, model: Path, threads: int, read: int, drawn: int) -> list[float]:
    """Without flash attention, and with it. llama-bench warms up first, and does not choose the tokens."""
    words = f"-t {threads} -p {read} -n {drawn} -fa 0,1 -r 1 -o json"
    printed = trainer.run([llama_cpp / "bin/llama-bench", "-m", model, *words.split()]).text
    return [result["avg_ts"] for result in json.loads(printed)]


def rows(model: str, precision: str, threads: int, o: argparse.Namespace) -> Iterator[list[str]]:
    program = o.programs.resolve() / (STORIES[model] + ("bf16" if precision == "BF16" else ""))
    with tempfile.TemporaryDirectory() as folder:
        run, converted = Path(folder, "run"), Path(folder, "model.gguf")
        trainer.run([program, "-e", model, "--init-only", "-o", run])
        (run / "tokenizer.json").write_text(json.dumps(Tokenizer.of_bytes().spec))
        trainer.run([sys.executable, "-m", "gpt2tool", "export", run, "--gguf", GGUF_TYPES[precision], "-o", converted])
        for name, work in CASES.items():
            rounds = [
                [our_rate(program, run, *work), *peer_rates(o.llama_cpp, converted, threads, *work)]
                for _ in range(o.rounds)
            ]
            ours, *peers = map(statistics.median, zip(*rounds, strict=True))
            limit = read_bandwidth(threads) / (run / "model_00000000.bin").stat().st_size  # a token reads every weight
            share = f"{ours / limit:.0%} of {limit:.0f}" if work[1] else ""
            yield [model, name, precision, f"{ours:.0f}", f"{max(peers):.0f}", f"{ours / max(peers):.2f}", share]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("programs", type=Path, help="the folder of both trainers, in FP32 and BF16")
    parser.add_argument("llama_cpp", type=Path, help="the folder that dev/make/llama_cpp.sh filled")
    parser.add_argument("--model", choices=STORIES, action="append")
    parser.add_argument("--rounds", type=int, default=3)
    o = parser.parse_args()
    device = trainer.try_flags(str(o.programs.resolve() / "train_gpt2")).setting("device")
    threads = int(device.split()[-2])
    print(f"{device}; llama.cpp is {(o.llama_cpp / 'origin').read_text().strip()}")
    print(f"tokens a second, median of {o.rounds}; with or without its flash attention, whichever is faster\n")
    print_table(
        ["Model", "Work", "Precision", "Ours", "llama.cpp", "Ours over that", "Of what memory bandwidth allows"],
        (row for model in o.model or STORIES for precision in GGUF_TYPES for row in rows(model, precision, threads, o)),
    )


if __name__ == "__main__":
    main()
