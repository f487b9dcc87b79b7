"""Runs the built programs as a user would, and reads and writes their files."""

import os
import random
import re
import shlex
import struct
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[3]
TINY = ROOT / "dev/test/fixtures/tiny"
SHARED = ROOT.parent / "shared"

MODEL_MAGIC, SHARD_MAGIC, MASKED_MAGIC, TOKENIZER_MAGIC = 20240326, 20240520, 20261226, 20240328

# Later flags override earlier ones, so tests append to these.
TINY_DATA = f"-i {shlex.quote(str(TINY / 'train_*.bin'))} -j {shlex.quote(str(TINY / 'val.bin'))}"
QUICK = f"-e {shlex.quote(str(TINY / 'model.bin'))} {TINY_DATA} -b 4 -t 32 -x 3 -l 0.003 -m 1 -s 0 -f 0"
GOLDEN = f"{QUICK} -d 256 -x 30 -u 5 -q 0.1 -c 0.1 -v 10 -m 4"
# For a build's train_llama: grouped key heads, a norm on q and k, and an untied head.
TINY_LLAMA = "-e qwen3:l2,c32,h4,kv2,f48,t32,v257"

# With these, the CPU builds multiply as on a CPU without BF16 instructions, as on one without AVX-512, and as on one
# without AVX2, where OpenBLAS takes over.
WITHOUT_BF16 = {"ONEDNN_MAX_CPU_ISA": "AVX512_CORE"}
WITHOUT_AVX512, WITHOUT_AVX2 = {"LLMC_MAX_SIMD": "avx2"}, {"LLMC_MAX_SIMD": "none"}


def on_gpu(*values):
    return pytest.param(*values, marks=pytest.mark.gpu)


def shared_file(name):
    if not (SHARED / name).exists():
        pytest.skip(f"needs ../shared/{name}, which is not part of the repository")
    return SHARED / name


@dataclass
class Output:
    out: str
    err: str = ""

    def column(self, pattern):
        return [float(value) for value in re.findall(pattern, self.out, re.MULTILINE)]

    @property
    def losses(self):
        return self.column(r"^step .*\| loss (\S+)")

    @property
    def norms(self):
        return self.column(r"^step .*\| norm (\S+)")

    @property
    def rates(self):
        return self.column(r"^step .*\| lr (\S+)")

    @property
    def val_losses(self):
        return self.column(r"^val loss (\S+)")

    @property
    def samples(self):
        return re.findall(r"^generating:\n---\n(.*?)\n---\n", self.out, re.MULTILINE | re.DOTALL)

    def emulated(self, counter):
        return int(re.search(rf"^emulator:.* {counter}=(\d+)", self.err, re.MULTILINE)[1])


def command(flags, build):
    """`build` is a folder under build/, for its train_gpt2, or a program there, as in "cpu/train_llama"."""
    words = shlex.split(flags)
    # Timing every candidate is slow in emulation. test_tuning.py turns it back on.
    if build.startswith("emulated") and words[:1] not in (["generate"], ["eval"], ["inspect"]):
        words = ["--tune", "off", *words]
    return [ROOT / "build" / (build if "/train_" in build else f"{build}/train_gpt2"), *words]


def environment(variables=None):
    merged = {**os.environ, "OMP_NUM_THREADS": "2", **(variables or {})}
    return {name: value for name, value in merged.items() if value is not None}


def train(flags, build="cpu-checked", status=0, env=None, timeout=900, **options):
    done = subprocess.run(command(flags, build), capture_output=True, env=environment(env), timeout=timeout, **options)
    result = Output(done.stdout.decode(), done.stderr.decode())
    assert done.returncode == status, result.out[-1000:] + result.err
    assert not re.search("Sanitizer|runtime error", result.err), result.err
    return result


def start(flags, build="cpu", env=None, **options):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.Popen(command(flags, build), text=True, env=environment(env), **pipes)


def read_until(stream, words):
    assert any(words in line for line in stream), f"the program ended before it printed '{words}'"


def refused(flags, *words, status=1, **options):
    """The run must end before its first step, with an error that holds every one of the words."""
    result = train(flags, status=status, **options)
    message = result.err.partition("error: ")[2]
    assert message
    assert [word for word in words if word not in message] == [], message
    assert not result.losses
    return message


def assert_close(got, want, absolute=0.0, relative=0.0):
    assert len(got) == len(want) > 0
    np.testing.assert_allclose(got, want, atol=absolute, rtol=relative, equal_nan=False)


def header(*words):
    return struct.pack(f"<{len(words)}i", *words).ljust(1024, b"\0")


def write_shard(path, tokens, wide=False):
    kind, dtype = ((20240801, 7), "<u4") if wide else ((SHARD_MAGIC, 1), "<u2")
    Path(path).write_bytes(header(*kind, len(tokens)) + np.asarray(tokens, dtype).tobytes())


def write_masked_shard(path, tokens, is_target, is_start=False, version=2):
    """All are arrays of (rows, T + 1)."""
    words = np.asarray(tokens, "<u4") | np.asarray(is_target, "<u4") << 31 | np.asarray(is_start, "<u4") << 30
    Path(path).write_bytes(header(MASKED_MAGIC, version, len(words), words.shape[1] - 1) + words.tobytes())


def records_alone(path):
    """The inputs and labels of a masked shard, with a row for each record. A label is -100 where there is none."""
    T = np.fromfile(path, "<i4", 4)[3]
    words = np.fromfile(path, "<u4", offset=1024).astype(int)
    records = np.split(words, np.flatnonzero(words & 2**30)[1:])
    words = np.array([np.pad(record, (0, T + 1 - len(record))) for record in records])
    return words[:, :-1] % 2**30, np.where(words >= 2**31, words % 2**30, -100)[:, 1:]


def random_masked_shard(path, rows, T, vocabulary=257):
    """Writes rows with few targets, many, or none. Returns the inputs, and the labels with -100 where there is none."""
    rng = np.random.default_rng(2)
    tokens, is_target = rng.integers(vocabulary, size=(rows, T + 1)), np.zeros((rows, T + 1), bool)
    for row in range(rows):
        is_target[row, 1:] = rng.random(T) < [0.1, 0.7, 0, 0.2][row % 4]
    write_masked_shard(path, tokens, is_target)
    return tokens[:, :-1], np.where(is_target, tokens, -100)[:, 1:]


def random_tokens(count, vocabulary=257):
    return np.random.default_rng(1).integers(vocabulary, size=count)


def write_tokenizer(path, tokens):
    records = b"".join(bytes([len(token)]) + token for token in tokens)
    Path(path).write_bytes(header(TOKENIZER_MAGIC, 2, len(tokens), len(tokens) - 1) + records)


def read_model(path):
    """The header's eight words, and the weights as float32."""
    data = Path(path).read_bytes()
    words = list(struct.unpack("<8i", data[:32]))
    data = data[: len(data) - struct.unpack_from("<i", data, 44)[0]]  # without the text that says what it is
    if words[1] % 10 == 3:
        return words, np.frombuffer(data, "<f4", offset=1024).copy()
    return words, (np.frombuffer(data, "<u2", offset=1024).astype("<u4") << 16).view("<f4")


def write_model(path, words, weights):
    Path(path).write_bytes(header(*words) + weights.astype("<f4").tobytes())


def to_bf16(values):
    bits = values.view("<u4")
    return ((bits + 0x7FFF + (bits >> 16 & 1)) & 0xFFFF0000).view("<f4")


def encode(tokenizer, texts, *flags):
    """The ids that the trainer's encoder gives."""
    data = "".join(f"{text}\0" for text in texts).encode()
    done = subprocess.run([ROOT / "build/encode", tokenizer, *flags], input=data, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return [[int(token) for token in line.split()] for line in done.stdout.splitlines()]


def random_texts(count):
    """Seeded scraps of many scripts, with every kind of white space and GPT-2's contractions."""
    scraps = [
        *[
            "the",
            "quick",
            "brown",
            "fox",
            "IT'S",
            "it's",
            "we'll",
            "12345",
            "3.14",
            "naïve",
            "é",
            "東京",
            "привет",
            "مرحبا",
            "🦙",
            "½",
            "...",
            "<|endoftext|>",
        ]
    ]
    scraps += [
        *" " * 12,
        "  ",
        "   ",
        "\n",
        "\n\n",
        "\r\n",
        "\t",
        *"\x0b\x1c\x85\xa0\u180e\u2003\u2028\u200b\u3000",
        "aaaa",
    ]
    rng = random.Random(1)
    return ["".join(rng.choices(scraps, k=rng.randrange(40))) for _ in range(count)]


def gpt2tool(arguments):
    done = subprocess.run([sys.executable, "-m", "gpt2tool", *shlex.split(arguments)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def with_faults(**settings):
    """The environment that loads dev/test/faulty_io.cpp into the plain CPU build."""
    return {
        "LD_PRELOAD": str(ROOT / "build/faulty_io.so"),
        **{f"FAULT_{k.upper()}": str(v) for k, v in settings.items()},
    }


def outcome(folder):
    """What must not depend on whether a run was ever stopped: its last model, and its logs."""
    metrics = re.sub(r'"seconds".*"skipped"', "", Path(folder, "metrics.jsonl").read_text())
    return max(Path(folder).glob("model_*.bin")).read_bytes(), Path(folder, "main.log").read_text(), metrics


def done_steps(folder):
    return sorted(int(path.name[5:]) for path in Path(folder).glob("DONE_????????"))


def flip_bit(path, offset):
    data = bytearray(Path(path).read_bytes())
    data[offset] ^= 1
    Path(path).write_bytes(data)


def saved_steps(folder):
    return sorted(int(path.stem[6:]) for path in Path(folder).glob("model_*.bin"))
