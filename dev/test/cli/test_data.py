import gzip
import os
from pathlib import Path

import numpy as np
import pytest
from harness import (
    QUICK,
    SHARD_MAGIC,
    TINY,
    assert_close,
    header,
    random_tokens,
    read_until,
    refused,
    saved_steps,
    start,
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
        pytest.param(header(20240801, 1, 0), ["version 1", "only 7"], id="32-bit version"),
        pytest.param(header(20240801, 7, 2) + bytes(4), ["truncated", "1028", "1032"], id="32-bit truncated"),
        pytest.param(header(20240801, 7, 1) + b"\xff" * 4, ["id 4294967295 at position 0"], id="32-bit id"),
        pytest.param(SHARD[1024:], ["`gpt2tool prepare 'bad.bin' -o data`"], id="bare ids"),
        pytest.param((TINY / "model.bin").read_bytes(), ["it is a model file"], id="model"),
        pytest.param(gzip.compress(SHARD, mtime=0), ["gzip"], id="gzip"),
        pytest.param(SHARD[:1034] + b"\x01\x01" + SHARD[1036:], ["id 257 at position 5", "is 257"], id="token id"),
    ],
)
def test_bad_shard(flag, content, words):
    Path("bad.bin").write_bytes(content)
    refused(f"{QUICK} {flag} bad.bin -o run", "'bad.bin'", *words)
    assert not Path("run").exists()


def test_a_32_bit_shard_trains_as_the_16_bit_one_does():
    write_shard("wide.bin", np.frombuffer(SHARD, "<u2", offset=1024), wide=True)
    wide, narrow = (train(f"{QUICK} -i {path} -j {path}") for path in ("wide.bin", TINY / "val.bin"))
    assert_close(wide.losses + wide.val_losses, narrow.losses + narrow.val_losses)


def test_ids_past_65536_are_learned_sampled_and_inspected():
    write_shard("wide.bin", [69_999] * 100, wide=True)
    run = train("-e gpt2:l1,c8,h1,t4,v70000 -i wide.bin -b 1 -x 40 -l 0.2 -k constant -v 0 -s 40 -g 4", "cpu")
    assert run.samples[0].split()[-2:] == ["69999", "69999"]
    assert "largest id   69999" in train("inspect wide.bin").out


def test_a_numpy_array_names_the_command_that_converts_it():
    np.save("shard.npy", random_tokens(500).astype("u2"))
    for flags in (f"{QUICK} -i shard.npy", "inspect shard.npy"):
        refused(flags, "NumPy", "`gpt2tool prepare 'shard.npy' -o data`")


@pytest.mark.parametrize(("shards", "in_place"), [(1, True), (2, True), (2, False)])
def test_a_shard_that_changes_mid_run_saves_and_stops(shards, in_place):
    for shard in range(shards):
        Path(f"a_{shard}.bin").write_bytes(SHARD)
    with start(f"{QUICK} -i 'a_*.bin' -x 1e6 -v 0 -o run") as run:
        read_until(run.stdout, "step    2/")
        with open("a_0.bin" if in_place else "new", "r+b" if in_place else "wb") as file:
            file.write(SHARD[:-2] + bytes(2))
        if not in_place:
            os.rename("new", "a_0.bin")
        assert "'a_0.bin' was changed or replaced" in run.communicate(timeout=60)[1]
    assert (run.returncode, len(saved_steps("run"))) == (1, 1)


def test_a_touched_shard_goes_on_until_its_content_changes():
    for shard in range(2):
        write_shard(f"a_{shard}.bin", random_tokens(200_000))
    with start(f"{QUICK} -e gpt2:l1,c8,h1,t32,v257 -i 'a_*.bin' -j a_1.bin -x 1e6 -v 1 -o run") as run:
        read_until(run.stdout, "step    2/")
        for name in "a_0.bin", "a_1.bin":
            os.utime(name, (1, 1))
        # A full pipe stops the run, so it cannot have come this far before.
        read_until(run.stdout, "step 1000/")
        with open("a_0.bin", "r+b") as file:
            file.seek(200_000)
            file.write(b"\1\0\2\0")
        assert "'a_0.bin' was changed or replaced" in run.communicate(timeout=60)[1]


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
    Path("short.txt").write_text("hello")
    refused(f"{ON_TEXT} -i short.txt", "short.txt", "6 tokens", "33")
    Path("old.txt").write_bytes(b"one\ncaf\xe9\n" * 100)
    refused(f"{ON_TEXT} -i old.txt", "old.txt", "line 2", "UTF-8")
    with open("huge.txt", "wb") as huge:
        huge.truncate(3 << 30)
    refused(f"{ON_TEXT} -i huge.txt", "3.00 GiB", "limit is 1.00 GiB")


def test_end_of_text_in_a_text_is_ordinary_unless_asked_for():
    documents = [f"Document {i} of many." for i in range(40)]
    Path("notes.txt").write_text("<|endoftext|>".join(documents))
    write_shard("real.bin", [token for text in documents for token in [256, *text.encode()]])
    write_shard("spelled.bin", [256, *Path("notes.txt").read_bytes()])
    spelled = train(f"{ON_TEXT} -i notes.txt -j real.bin")
    assert "'<|endoftext|>' 39 times, as ordinary text; --special-tokens" in spelled.err
    assert_close(spelled.losses, train(f"{ON_TEXT} -i spelled.bin").losses)

    real = train(f"{ON_TEXT} -k constant -i notes.txt -j real.bin --special-tokens -o run")
    assert "--special-tokens" not in real.err
    assert_close(
        real.losses + train("-o run -y 1 -x 5").losses, train(f"{ON_TEXT} -k constant -i real.bin -x 5").losses
    )


def test_a_prompt_follows_the_same_rule():
    flags = "generate -e gpt2:l1,c8,h1,t32,v257 --max-tokens 1 --prompt 'a<|endoftext|>'"
    assert "1 time, as ordinary text" in train(flags).err
    assert "ordinary text" not in train(f"{flags} --special-tokens").err
