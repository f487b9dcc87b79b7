"""--mix, and bits per byte."""

import json
import math
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import (
    TINY,
    assert_close,
    outcome,
    random_masked_shard,
    random_tokens,
    refused,
    train,
    write_shard,
    write_tokenizer,
)
from numpy_gpt2 import Model
from ranks import train_on

RUN = f"-e {TINY / 'model.bin'} -t 32 -b 4 -x 6 -l 0.003 -m 1 -s 0 -f 0"
MIX = "--mix 'a_train_*.bin=3' --mix 'b_train_*.bin=1'"
ROW_BY_ROW = "-b 1 -d 32 -l 0 -v 0"


def loss_of(token):
    return Model(TINY / "model.bin").losses([token] * 33).mean()


@pytest.fixture(autouse=True)
def _shards(_in_an_empty_folder):
    """Each row repeats one token, so with a rate of 0 a step's loss says which row it read."""
    for name, tokens in {"a": range(1, 7), "b": range(11, 15)}.items():
        for token in tokens:
            write_shard(f"{name}_train_{token}.bin", [token] * 33)
        for token in tokens[0], tokens[-1]:
            write_shard(f"{name}_val_{token}.bin", [token] * (32 * 10 + 1))


def rows_read(run):
    known = {token: loss_of(token) for token in [*range(1, 7), *range(11, 15)]}
    found = [[token for token, loss in known.items() if abs(loss - seen) < 1e-5] for seen in run.losses]
    assert {len(tokens) for tokens in found} == {1}
    return [tokens[0] for tokens in found]


def assert_whole_epochs(rows, tokens):
    rows = [row for row in rows if row in tokens]
    epochs = [rows[at : at + len(tokens)] for at in range(0, len(rows) - len(tokens) + 1, len(tokens))]
    assert len(epochs) > 1
    assert all(sorted(epoch) == list(tokens) for epoch in epochs)
    assert len({tuple(epoch) for epoch in epochs}) > 1


def test_rows_come_in_the_proportions_and_in_whole_epochs():
    run = train(f"{RUN} {MIX} {ROW_BY_ROW} -x 48")
    rows = rows_read(run)
    assert all(sum(row > 10 for row in rows[at : at + 4]) == 1 for at in range(0, 48, 4))
    assert_whole_epochs(rows, range(1, 7))
    assert_whole_epochs(rows, range(11, 15))
    assert "a_train_*.bin: 75% of the rows, 198 tokens, 6 epochs" in run.out
    assert "b_train_*.bin: 25% of the rows, 132 tokens, 3 epochs" in run.out
    assert rows_read(train(f"{RUN} {MIX} {ROW_BY_ROW} -x 48 --seed 1", "cpu")) != rows


def test_a_resume_with_other_weights_goes_on_in_each_epoch():
    first = train(f"{RUN} {MIX} {ROW_BY_ROW} -x 21 -o run", "cpu")
    second = train("-o run -y 1 -x 40 --mix 'b_train_*.bin=0.9' --mix 'a_train_*.bin=0.1'")
    third = train("-o run -y 1 -x 61", "cpu")
    assert "the mix changed at step 21" in second.err
    assert "changed" not in third.err
    later = rows_read(second) + rows_read(third)
    assert sum(row > 10 for row in later) == 36
    assert_whole_epochs(rows_read(first) + later, range(1, 7))
    assert_whole_epochs(rows_read(first) + later, range(11, 15))


def test_text_shards_and_masks_mix_resume_exactly_and_ignore_the_ranks(monkeypatch):
    Path("notes=1.txt").write_text("Some text to train on, and to validate with. " * 30)
    random_masked_shard("c_train.bin", 9, 32)
    flags = f"{RUN} {MIX} --mix notes=1.txt=2 --mix c_train.bin=2 -d 384 -n 3 -v 3"
    whole = train(f"{flags} -o whole")
    assert "'c_train.bin' is not validated" in whole.err
    shutil.copytree("whole", "elsewhere/run", ignore=shutil.ignore_patterns("*_00000006*"))
    for ranks, batch in (1, 3), (3, 1):
        assert_close(train_on(ranks, f"{flags} -n 0 -b {batch}").losses, whole.losses, 1e-5)
    monkeypatch.chdir("elsewhere")
    assert train("-o run -y 1").losses == whole.losses[3:]
    assert outcome("run")[:2] == outcome("../whole")[:2]


def test_validation_reads_all_of_each_source():
    a, b = (loss_of(1) + loss_of(6)) / 2, (loss_of(11) + loss_of(14)) / 2
    run = train(f"{RUN} {MIX} -x 0 -o run")
    assert_close([*run.val_losses, *run.column(r"^val source (\S+)")], [0.75 * a + 0.25 * b, a, b], 1e-5)
    logged = json.loads(Path("run/metrics.jsonl").read_text())["val_sources"]
    assert_close([logged["a_train_*.bin"], logged["b_train_*.bin"]], [a, b], 1e-5)
    assert_close(train(f"{RUN} {MIX} -x 0 -j b_val_11.bin").val_losses, [loss_of(11)], 1e-5)
    assert_close(train(f"{RUN} -i b_val_11.bin -x 0 -j 'a_val_*.bin'").val_losses, [loss_of(1)], 1e-5)


def test_a_repeated_i_says_which_one_counts():
    run = train(f"{RUN} -i a_val_1.bin -i b_val_11.bin -x 1 -v 0")
    assert "'b_val_11.bin' replaces 'a_val_1.bin'" in run.err
    assert_close(run.losses, [loss_of(11)], 1e-5)


@pytest.mark.parametrize(
    ("flags", "words", "status"),
    [
        ("--mix 'a_train_*.bin=0'", ["weight", "a_train_*.bin", "'0'"], 2),
        ("--mix 'a_train_*.bin=-1'", ["weight", "'-1'"], 2),
        ("--mix 'a_train_*.bin=nan'", ["weight", "'nan'"], 2),
        ("--mix 'a_train_*.bin'", ["PATTERN=WEIGHT"], 2),
        ("--mix 'a_train_*.bin=1' -i b_val_11.bin", ["place of -i", "b_val_11.bin"], 2),
        ("--mix 'a_train_*.bin=1' --mix './a_train_?.bin=1'", ["the same data"], 2),
        ("--mix 'z*.bin=1'", ["z*.bin", "no file"], 1),
    ],
)
def test_bad_mixes(flags, words, status):
    refused(f"{RUN} {flags}", *words, status=status)


def test_bits_per_byte_weigh_each_token_by_its_text():
    """The end-of-text token is no text, and counts for nothing."""
    sizes = [1 + token % 3 for token in range(256)]
    write_tokenizer("own.bin", [*(bytes([t]) * size for t, size in enumerate(sizes)), b"<|endoftext|>"])
    tokens = random_tokens(33, 256)
    tokens[9] = 256
    write_shard("text.bin", tokens)
    is_text = tokens[1:] != 256
    want = (
        Model(TINY / "model.bin").losses(tokens)[is_text].sum()
        / math.log(2)
        / np.take(sizes, tokens[1:][is_text]).sum()
    )
    flags = f"-e {TINY / 'model.bin'} -t 32 -b 1 -j text.bin --tokenizer own.bin"
    printed = re.search(r"bits per byte (\S+)", train(f"eval {flags}").err)[1]
    validated = re.search(r"\nval bits per byte (\S+)", train(f"{flags} -i text.bin -x 0 -m 1 -s 0").err)[1]
    in_json = json.loads(train(f"eval {flags} --json").out)["bits_per_byte"]
    assert_close([float(printed), float(validated), in_json], [want] * 3, 1e-5)


def test_a_descriptor_without_v_takes_the_tokenizers_size():
    write_tokenizer("own.bin", [*(bytes([t]) for t in range(256)), b"ab", b"abc", b"<|endoftext|>"])
    train("-e gpt2:l1,c8,h1,t8 --tokenizer own.bin --init-only -o run")
    assert Model("run/model_00000000.bin").V == 259
