"""Times the load of a sharded BF16 Hugging Face folder from the page cache, beside that of our own file of it.

cpu_load.py FP32_PROGRAM BF16_PROGRAM
"""

import os
import sys
import tempfile
from pathlib import Path

import startup
import trainer
from tables import print_table

MODEL, RUNS = "smollm2:360m", 9
# In another process, because a child's peak memory starts from its parent's.
WRITE_FOLDER = """import sys, torch, torch_llama
torch_llama.build(sys.argv[1], torch.bfloat16).save_pretrained(sys.argv[2], max_shard_size="200MB")"""


def row(name: str, program: str, sources: list[Path]) -> list[str]:
    folder, file = startup.medians([[program, "--init-only", "-e", source] for source in sources], repeats=RUNS)
    seconds = folder.seconds, file.seconds, folder.seconds / file.seconds
    return [name, *(f"{x:.2f}" for x in seconds), *(f"{run.peak_bytes / 2**20:,.0f}" for run in (folder, file))]


def main(programs: dict[str, str]) -> None:
    with tempfile.TemporaryDirectory(dir="build") as scratch:
        folder = Path(scratch, "folder")
        trainer.run([sys.executable, "-c", WRITE_FOLDER, MODEL, folder], {"PYTHONPATH": str(Path(__file__).parent)})
        trainer.run([programs["BF16"], "--init-only", "-e", folder, "-o", Path(scratch, "run")])
        sources = [folder, Path(scratch, "run/model_00000000.bin")]
        shards = list(folder.glob("*.safetensors"))
        os.sync()
        for path in *shards, sources[1]:
            startup.cache(path)
        print(f"{MODEL} in {len(shards)} shards; median of {RUNS} whole runs\n")
        print_table(
            ["Build", "Seconds, folder", "Our file", "Ratio", "Peak MiB, folder", "Our file"],
            (row(name, program, sources) for name, program in programs.items()),
        )


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main({"FP32": sys.argv[1], "BF16": sys.argv[2]})
