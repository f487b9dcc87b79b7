"""A model, its tokenizer and its shards must belong together."""

from pathlib import Path

import pytest
from harness import gpt2tool, random_tokens, refused, train, write_shard, write_tokenizer

RUN = "-b 1 -x 1 -m 1 -s 0"
SHAPE = "gpt2:l1,c8,h1,t8"
TOKENS = [*(bytes([byte]) for byte in range(255, -1, -1)), *(b"w%d" % i for i in range(43)), b"<|endoftext|>"]


def shards_of(tokens, folder="data"):
    Path(folder).mkdir()
    write_shard(f"{folder}/a.bin", random_tokens(100, len(tokens)))
    write_tokenizer(f"{folder}/gpt2_tokenizer.bin", tokens)


def test_shards_of_bytes_need_a_model_of_bytes():
    Path("notes.txt").write_text("Some text, with 東京 in it. " * 50, "utf-8")
    gpt2tool("prepare notes.txt -o data --tokenizer bytes")
    write_tokenizer("own.bin", TOKENS)
    refused(f"{RUN} -e {SHAPE},v50257 -i 'data/*_train_*'", "tokenizer 'bytes'", "GPT-2's", build="cpu")
    refused(f"eval -e {SHAPE},v50257 -j 'data/*_val_*'", "tokenizer 'bytes'", "GPT-2's", build="cpu")
    refused(f"{RUN} -e {SHAPE} --tokenizer own.bin -i data", "tokenizer 'bytes'", "'own.bin'")
    assert f"{SHAPE},v257," in train(f"{RUN} -e {SHAPE} -i data").out


@pytest.mark.parametrize(
    "flags", ["-i other/a.bin", "-i data/a.bin -j other", "-i '*/a.bin'", "--mix data=1 --mix other/a.bin=1"]
)
def test_shards_of_another_tokenizer_are_refused(flags):
    shards_of(TOKENS)
    shards_of(TOKENS[::-1], "other")
    own = "data/gpt2_tokenizer.bin"
    refused(f"{RUN} -e {SHAPE} --tokenizer {own} {flags}", "'other/a.bin'", "'other/gpt2_tokenizer.bin'", f"'{own}'")


def test_a_tokenizer_with_added_tokens_reads_the_shards_of_its_base():
    shards_of(TOKENS)
    write_tokenizer("own.bin", [*TOKENS, b"<|pad|>"])
    assert len(train(f"{RUN} -e {SHAPE} --tokenizer own.bin -i data").losses) == 1


def test_a_model_file_does_not_adopt_a_much_smaller_tokenizer():
    train(f"-e {SHAPE},v2000 --init-only -o model")
    shards_of(TOKENS)
    for flags in f"{RUN} -i data", "eval -j data/a.bin --tokenizer data/gpt2_tokenizer.bin":
        refused(f"{flags} -e model", "'data/gpt2_tokenizer.bin' has 300 tokens", "2000")
    write_tokenizer("model/gpt2_tokenizer.bin", TOKENS)
    assert len(train(f"{RUN} -e model -i data").losses) == 1


@pytest.mark.parametrize("flags", ["-i data/a.bin", "-i 'd*/*a.bin'", "-i data", "--mix data/a.bin=1"])
def test_the_vocabulary_follows_the_tokenizer_beside_the_shards(flags):
    shards_of(TOKENS)
    assert f"{SHAPE},v300," in train(f"{RUN} -e {SHAPE} {flags}").out
