import gzip
import os
from pathlib import Path

import pytest
from harness import (
    QUICK,
    SHARD_MAGIC,
    TINY,
    assert_close,
    header,
    random_tokens,
    refused,
    saved_steps,
    train,
    write_shard,
)

SHARD = (TINY / "val.bin").read_bytes()
TEXT = "".join(f"Line {i}: café, naïve, 東京.\n" for i in range(100))
ON_TEXT = "-e gpt2:l1,c16,h2,t16,v257 -b 2 -x 3 -s 0"


@pytest.mark.parametrize("flag", ["-i", "-j"])
@pytest.mark.parametrize(
    ("content", "words"),
    [
        pytest.param(SHARD[:-3], ["truncated", "3221", "3224"], id="truncated"),
        pytest.param(SHARD + b"00", ["too long", "3226", "3224"], id="too long"),
        pytest.param(SHARD[:100], ["truncated", "100 bytes"], id="half a header"),
        pytest.param(b"", ["empty"], id="empty"),
        pytest.param(header(SHARD_MAGIC, 9, 0), ["version 9"], id="version"),
        pytest.param(header(SHARD_MAGIC, 1, -5), ["truncated"], id="negative count"),
        pytest.param(header(SHARD_MAGIC, 1, 0), ["0 tokens"], id="no tokens"),
        pytest.param(header(20240801, 7, 0), ["Llama 3"], id="llama"),
        pytest.param((TINY / "model.bin").read_bytes(), ["it is a model file"], id="model"),
        pytest.param(gzip.compress(SHARD, mtime=0), ["gzip"], id="gzip"),
        pytest.param(SHARD[:1034] + b"\x01\x01" + SHARD[1036:], ["id 257 at position 5", "is 257"], id="token id"),
    ],
)
def test_bad_shard(flag, content, words):
    Path("bad.bin").write_bytes(content)
    refused(f"{QUICK} {flag} bad.bin -o run", "'bad.bin'", *words)
    assert not Path("run").exists()


def test_paths_that_are_not_data():
    refused(f"{QUICK} -i 'none_*.bin'", "-i 'none_*.bin' matches no file")
    refused(f"{QUICK} -j none.bin", "-j 'none.bin' matches no file")
    refused(f"{QUICK} -i .", "is a folder")
    os.mkfifo("pipe")
    refused(f"{QUICK} -i pipe", "'pipe' is a pipe")


def test_a_name_with_glob_characters_is_taken_literally():
    Path("data [v2].bin").write_bytes(SHARD)
    assert len(train(f"{QUICK} -i 'data [v2].bin'").losses) == 3


def test_a_bad_token_found_mid_run_saves_first():
    tokens = random_tokens(70_000)
    tokens[69_000] = 300
    write_shard("late.bin", tokens)
    run = train(f"{QUICK} -e gpt2:l1,c8,h1,t32,v257 -i late.bin -b 32 -x 100 -o run", "cpu", status=1)
    assert "'late.bin' has the token id 300 at position 69000" in run.err
    assert saved_steps("run") == [len(run.losses)]


def test_a_short_training_shard_is_skipped():
    Path("a_0.bin").write_bytes(SHARD)
    write_shard("a_1.bin", random_tokens(128))
    run = train(f"{QUICK} -i 'a_*.bin' -x 20", "cpu")
    assert "skipping 'a_1.bin': it has 128 tokens" in run.err
    assert run.losses == train(f"{QUICK} -i a_0.bin -x 20", "cpu").losses


@pytest.mark.parametrize("build", ["cpu-checked", "emulated-fp32"])
def test_a_short_validation_shard_is_a_partial_batch(build):
    write_shard("short.bin", random_tokens(20))
    partial = train(f"{QUICK} -x 0 -j short.bin -m 5", build)
    assert "partial batch" in partial.err
    assert_close(partial.val_losses, train(f"{QUICK} -x 0 -j short.bin -b 1 -t 19").val_losses, 2e-6)


def test_less_than_one_step_of_data():
    refused(f"{QUICK} -x -1 -d 4096", "3300 tokens", "4096", "-x")


def test_shards_without_validation_data():
    run = train(f"-e gpt2:l1,c8,h1,t8,v257 -i {TINY / 'val.bin'} -x 1 -s 0")
    assert "no validation" in run.err
    assert len(run.losses) == 1


def test_text_is_its_bytes_and_its_tail_validates():
    Path("notes.txt").write_text(TEXT, "utf-8")
    tokens = [256, *TEXT.encode()]
    cut = len(tokens) - len(tokens) // 10
    write_shard("head.bin", tokens[:cut])
    write_shard("tail.bin", tokens[cut:])
    text, shards = train(f"{ON_TEXT} -i notes.txt"), train(f"{ON_TEXT} -i head.bin -j tail.bin")
    assert_close(text.losses + text.val_losses, shards.losses + shards.val_losses)


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8-sig", "\r\n"), ("utf-16", "\r\n"), ("utf-8", "\r")])
def test_text_as_windows_saves_it(encoding, newline):
    Path("clean.txt").write_text(TEXT, "utf-8")
    Path("saved.txt").write_text(TEXT, encoding, newline=newline)
    assert_close(train(f"{ON_TEXT} -i saved.txt").losses, train(f"{ON_TEXT} -i clean.txt").losses)


def test_text_that_cannot_be_used():
    Path("notes.txt").write_text(TEXT, "utf-8")
    refused(f"{ON_TEXT} -e gpt2:l1,c8,h1 -i notes.txt", "'notes.txt' is plain text", "tokenizer", "v257")
    Path("notes.bin").write_bytes(SHARD)
    refused(f"{ON_TEXT} -i 'notes.*'", "notes.bin", "notes.txt", "narrow")
    Path("empty.txt").touch()
    refused(f"{ON_TEXT} -i empty.txt", "'empty.txt' is empty")
    Path("blank.txt").write_text(TEXT + "\n\n", "utf-8")
    assert "blank lines, which count as text" in train(f"{ON_TEXT} -i blank.txt").err
    Path("short.txt").write_text("hello")
    refused(f"{ON_TEXT} -i short.txt", "short.txt", "6 tokens", "33")
    Path("old.txt").write_bytes(b"one\ncaf\xe9\n" * 100)
    refused(f"{ON_TEXT} -i old.txt", "old.txt", "line 2", "UTF-8")
    with open("huge.txt", "wb") as huge:
        huge.truncate(3 << 30)
    refused(f"{ON_TEXT} -i huge.txt", "3.00 GiB", "limit is 1.00 GiB")
