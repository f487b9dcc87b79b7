"""The file formats and BPE, written again from their descriptions, so that no test trusts the code that it checks."""

import json
import os
import random
import re
import struct
import subprocess
import sys
from collections import Counter
from itertools import pairwise
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

PACKAGE = Path(__file__).resolve().parents[1]
SHARED_DATA = PACKAGE.parents[2] / "shared" / "data"
needs_shared_data = pytest.mark.skipif(not SHARED_DATA.is_dir(), reason="there is no ../shared/data")

EOT = "<|endoftext|>"
BF16 = ml_dtypes.bfloat16
WORDS = [
    "the",
    "then",
    "there",
    "other",
    "king",
    "thinking",
    "naïve",
    "café",
    "日本語",
    "🙂",
    "it's",
    "1234",
    "--",
    "aaaa",
]


def prose(seed, words):
    generator = random.Random(seed)
    gaps = [" "] * 8 + ["  ", ".\n", "\n\n", ", ", " \n ", "\t"]
    return "".join(generator.choice(WORDS) + generator.choice(gaps) for _ in range(words))


def byte_characters():
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = [byte for byte in range(256) if byte not in printable]
    return {**{byte: chr(byte) for byte in printable}, **{byte: chr(256 + i) for i, byte in enumerate(others)}}


def train_tokenizer(merges=40):
    """A tokenizer.json laid out like GPT-2's: the bytes, a token for each merge, then end-of-text."""
    characters = byte_characters()
    words = Counter(tuple(characters[b] for b in word.encode()) for word in re.findall(r" ?\w+", prose(0, 500)))
    learnt = []
    for _ in range(merges):
        pairs = Counter()
        for word, count in words.items():
            for pair in pairwise(word):
                pairs[pair] += count
        left, right = pairs.most_common(1)[0][0]
        learnt.append([left, right])
        merged = re.compile(rf"(?<!\S){re.escape(left)} {re.escape(right)}(?!\S)")
        words = {tuple(merged.sub(left + right, " ".join(word)).split(" ")): n for word, n in words.items()}
    tokens = [*characters.values(), *map("".join, learnt), EOT]
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "added_tokens": [added_token(EOT, len(tokens) - 1)],
        "pre_tokenizer": byte_level,
        "decoder": dict(byte_level),
        "model": {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": learnt},
    }


def added_token(content, token_id, special=True):
    switches = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False}
    return {"id": token_id, "content": content, "special": special, **switches}


def encode_whole(spec, text):
    """The library's answer for the text in one piece."""
    import tokenizers

    engine = tokenizers.Tokenizer.from_str(json.dumps(spec))
    return (engine.compile() if hasattr(engine, "compile") else engine).encode(text).ids


def write_json(path, value):
    Path(path).write_text(json.dumps(value))
    return path


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records), "utf-8")
    return path


def header(*words):
    return struct.pack("<256i", *words, *[0] * (256 - len(words)))


def read_shard(path, id_bytes=2):
    data = Path(path).read_bytes()
    kind = (20240520, 1) if id_bytes == 2 else (20240801, 7)
    assert data[:1024] == header(*kind, (len(data) - 1024) // id_bytes)
    return np.frombuffer(data, f"<u{id_bytes}", offset=1024).tolist()


def read_shards(folder, name="data", id_bytes=2):
    paths = sorted(Path(folder).glob(f"{name}_*.bin"), key=lambda path: path.stem[-6:])
    return [token for path in paths for token in read_shard(path, id_bytes)]


def byte_tokens(*documents):
    return [token for document in documents for token in (256, *document.encode())]


def snapshot(folder):
    return {path: path.is_file() and path.read_bytes() for path in Path(folder).rglob("*")}


def random_tensors(V, L=2, C=16, T=12):
    """Under Hugging Face's names and in its shapes."""
    shapes = {"wte.weight": (V, C), "wpe.weight": (T, C), "ln_f.weight": (C,), "ln_f.bias": (C,)}
    matrices = {"attn.c_attn": (C, 3 * C), "attn.c_proj": (C, C), "mlp.c_fc": (C, 4 * C), "mlp.c_proj": (4 * C, C)}
    for layer in range(L):
        for module, shape in {"ln_1": (C,), "ln_2": (C,), **matrices}.items():
            shapes |= {f"h.{layer}.{module}.weight": shape, f"h.{layer}.{module}.bias": shape[-1:]}
    generator = np.random.default_rng(1)
    return {name: generator.standard_normal(shape, np.float32) for name, shape in shapes.items()}


def sizes_of(tensors):
    (V, C), T = tensors["wte.weight"].shape, len(tensors["wpe.weight"])
    return T, V, sum(name.endswith("ln_1.bias") for name in tensors), 2, C


def model_bytes(tensors, Vp, dtype=np.float32):
    T, V, L, H, C = sizes_of(tensors)
    parts = [tensors["wte.weight"], np.zeros((Vp - V, C)), tensors["wpe.weight"]]
    for module in ("ln_1", "attn.c_attn", "attn.c_proj", "ln_2", "mlp.c_fc", "mlp.c_proj"):
        parts += [tensors[f"h.{layer}.{module}.{kind}"].T for kind in ("weight", "bias") for layer in range(L)]
    parts += [tensors["ln_f.weight"], tensors["ln_f.bias"]]
    payload = b"".join(part.astype(dtype).tobytes() for part in parts)
    return header(20240326, 3 if dtype is np.float32 else 5, T, V, L, H, C, Vp) + payload


def write_checkpoint(folder, tensors, tokenizer=None, stored=None, **settings):
    """A Hugging Face folder configured for `tensors`, whose weights are `stored` if that is given."""
    folder = Path(folder)
    folder.mkdir(exist_ok=True)
    sizes = dict(zip(("n_positions", "vocab_size", "n_layer", "n_head", "n_embd"), sizes_of(tensors), strict=True))
    write_json(folder / "config.json", {"model_type": "gpt2", **sizes, **settings})
    save_file(stored or tensors, folder / "model.safetensors")
    if tokenizer:
        write_json(folder / "tokenizer.json", tokenizer)
    return folder


def start_tool(*arguments, env=None, **options):
    """In a process of its own."""
    environment = {**os.environ, "PYTHONPATH": str(PACKAGE), **(env or {})}
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    return subprocess.Popen([sys.executable, "-m", "gpt2tool", *map(str, arguments)], env=environment, **options)


def read_masked_rows(path):
    """Each row as its ids and, for each, whether it is a target."""
    data = Path(path).read_bytes()
    rows, seq_len = struct.unpack_from("<2i", data, 8)
    assert data[:1024] in (header(20261226, 2, rows, seq_len, holds_pairs) for holds_pairs in (0, 1))
    words = np.frombuffer(data, "<u4", offset=1024).reshape(rows, seq_len + 1).tolist()
    return [[(word % 2**30, word >= 2**31) for word in row] for row in words]
