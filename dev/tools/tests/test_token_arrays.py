"""nanoGPT's and build-nanogpt's token ids to shards."""

import gzip
import io
from pathlib import Path

import numpy as np
import pytest

from gpt2tool.prepare import token_arrays
from harness import EOT, added_token, byte_tokens, header, read_shard, read_shards, write_json

PREPARE = "prepare -o out --tokenizer bytes"
IDS = np.random.default_rng(1).integers(257, size=1000)


def npy(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "contents", "flags"),
    [
        ("train.bin", IDS.astype("<u2").tobytes(), ""),
        ("train.bin.gz", gzip.compress(IDS.astype("<u2").tobytes()), ""),
        ("train.bin", IDS.astype("<u4").tobytes(), "--format uint32"),
        ("shard.npy", npy(IDS.astype("<u2")), ""),
        ("shard.npy", npy(IDS.astype(">i8").reshape(10, 100)), ""),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_ids_are_kept(tool, name, contents, flags, monkeypatch):
    monkeypatch.setattr(token_arrays, "CHUNK_TOKENS", 64)
    Path(name).write_bytes(contents)
    tool.run(f"{PREPARE} {name} {flags} --val-tokens 0")
    assert read_shards("out") == IDS.tolist()


@pytest.mark.parametrize("names", [("train.bin", "val.bin"), ("edu_train_000001.npy", "edu_val_000000.npy")])
def test_a_folder_keeps_its_split(tool, names):
    Path("in").mkdir()
    Path("in/readme.md").write_text("About this set")
    for name, ids in zip(names, np.split(IDS.astype("<u2"), [700]), strict=True):
        Path("in", name).write_bytes(npy(ids) if name.endswith("npy") else ids.tobytes())
    tool.run(f"{PREPARE} in")
    assert read_shard("out/data_train_000001.bin") == IDS[:700].tolist()
    assert read_shard("out/data_val_000000.bin") == IDS[700:].tolist()


def test_ids_of_characters_get_no_tokenizer(tool):
    (IDS % 65).astype("<u2").tofile("train.bin")
    Path("meta.pkl").touch()
    assert "no tokenizer is written" in tool.run("prepare train.bin -o out").err
    assert read_shards("out") == (IDS % 65).tolist()
    assert not list(Path("out").glob("*tokenizer*"))


def test_large_ids_make_32_bit_shards_and_may_look_like_gzip(tool, spec):
    spec["added_tokens"] = [added_token(EOT, 296), added_token("<last>", 70_000)]
    ids = [0x8B1F, 70_000, 3]
    np.array(ids, "<u4").tofile("train.bin")
    tool.run(f"prepare train.bin -o out --format uint32 --tokenizer {write_json('t.json', spec)}")
    assert read_shards("out", id_bytes=4) == ids


def test_text_named_bin_is_still_text(tool):
    Path("a.bin").write_text("plain text")
    tool.run(f"{PREPARE} a.bin")
    assert read_shards("out") == byte_tokens("plain text")
    IDS.astype("<u2").tofile("train.bin")
    tool.refuses(f"{PREPARE} a.bin train.bin", "'train.bin' holds token ids, and 'a.bin' text", status=2)


@pytest.mark.parametrize(
    ("name", "contents", "phrase"),
    [
        ("a.bin", IDS.astype("<u4").tobytes(), "--format uint32"),
        ("a.bin", IDS.astype("<u2").tobytes()[:-1], "in the middle of a uint16"),
        ("a.bin", np.array([1, 2, 257], "<u2").tobytes(), "the id 257 at position 2"),
        ("a.bin", header(20240801, 7), "is a token shard file"),
        ("a.bin", b"PK\x03\x04\0\0", "`gpt2tool import`"),
        ("a.npy", npy(np.array([1, -100])), "the id -100 at position 1"),
        ("a.npy", npy(IDS)[:-8], "has 999 ids, and its header says 1,000"),
        ("a.npy", npy(IDS.astype(float)), "holds float64"),
        ("a.npy", npy(np.array([{}])), "holds object"),
        ("a.npy", npy(IDS.reshape(10, 100).T), "column-major"),
        ("a.npy", b"<html></html>", "is not a .npy file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_arrays_are_named(tool, name, contents, phrase):
    Path(name).write_bytes(contents)
    tool.refuses(f"{PREPARE} {name}", f"'{name}'", phrase)
