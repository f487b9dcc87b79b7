"""Times a SmolLM2-135M training step on the CPU beside transformers', in full and with LoRA.

cpu_llama.py FP32_PROGRAM BF16_PROGRAM
"""

import statistics
import sys
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path

import trainer
from llama_shapes import CONFIGS
from tables import print_table

MODEL, BATCH, SEQ_LEN = "smollm2:135m", 4, 256
OUR_STEPS, PEER_STEPS = 2, 3  # in each run, after one that pays for page faults and compiling


@dataclass(frozen=True)
class Case:
    name: str
    precision: str
    flags: str  # the trainer and the peer both take them
    peers: tuple[str, ...] = ("",)


CASES = [
    Case("In full", "FP32", "", ("", "--compile")),
    Case("`--lora 16`", "FP32", "--lora 16"),
    Case("`--lora 16`", "BF16", "--lora 16"),
]


def seconds(*runs: trainer.Output) -> float:
    return statistics.median(step for run in runs for step in run.step_seconds()[1:])


def row(case: Case, program: str, threads: int, shard: Path) -> list[str]:
    """Ours runs before and after its peers, so that a change in the machine's speed favours neither."""
    flags = f"-e {MODEL} -b {BATCH} -t {SEQ_LEN} -x {1 + OUR_STEPS} -v 0 -s 0 {case.flags}"
    command: trainer.Command = [program, "-i", shard, *flags.split()]
    precision = "fp32" if case.precision == "FP32" else "autocast"
    words = f"{MODEL} {BATCH} {SEQ_LEN} 1 {1 + PEER_STEPS} {precision} cpu --threads {threads} {case.flags}"
    script = Path(__file__).with_name("torch_llama.py")
    before = trainer.run(command)
    peers = [trainer.run([sys.executable, script, *f"{words} {more}".split()]) for more in case.peers]
    ours, peer = seconds(before, trainer.run(command)), min(peers, key=seconds)
    return [
        case.name,
        case.precision,
        f"{ours:.2f}",
        ", ".join(f"{seconds(each):.2f}" for each in peers),
        f"{ours / seconds(peer):.2f}",
        *(f"{run.peak_rss / 2**30:.2f}" for run in (before, peer)),
        f"{before.peak_rss / peer.peak_rss:.2f}",
    ]


def main(programs: dict[str, str]) -> None:
    tried = trainer.try_flags(programs["BF16"], "-e", "llama:l1,c64,h1,kv1,f64,t64,v257")
    if "widened" in tried.setting("libraries"):
        print("This CPU has no BF16 instructions that the build can use, so the BF16 row is left out.")
        del programs["BF16"]
    threads = int(tried.setting("device").split()[-2])
    versions = ", ".join(f"{name} {metadata.version(name)}" for name in ("torch", "transformers", "peft"))
    print(f"{tried.setting('device')}; {versions}; median seconds a step, and peak resident GiB\n")
    with trainer.random_shard(20_000, CONFIGS[MODEL]["vocab_size"]) as shard:
        print_table(
            [MODEL, "Precision", "Ours", "Eager, compiled", "Over the faster", "Our peak", "Its peak", "Ratio"],
            (row(case, programs[case.precision], threads, shard) for case in CASES if case.precision in programs),
        )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main({"FP32": sys.argv[1], "BF16": sys.argv[2]})
