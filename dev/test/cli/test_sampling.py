import re
from pathlib import Path

import numpy as np
import pytest
from harness import QUICK, TINY, TINY_DATA, read_model, refused, start, train, write_model, write_tokenizer

WITH_IDS = f"-e gpt2:l1,c16,h2,t32,v300 {TINY_DATA} -x 1 -v 0 -g 6"
WORDS = [f"<{i}>".encode() for i in range(300)]


def model_with_logits(logits):
    """A model that gives these logits at every position: the final norm's output is its bias."""
    words, weights = read_model(TINY / "model.bin")
    weights[-128:] = 0
    weights[-64] = 1
    weights[: 257 * 64 : 64] = logits
    write_model("fixed.bin", words, weights)
    return f"{QUICK} -e fixed.bin -x 0 -s 1"


@pytest.mark.parametrize("build", ["cpu-checked", "emulated-bf16"])
@pytest.mark.parametrize("level", [0, 200, -200])
def test_draws_follow_llmcs_coins_at_any_level(build, level):
    logits = np.full(257, level - 100.0)
    logits[ord("a") : ord("k")] = level
    run = train(f"{model_with_logits(logits)} -g 4", build)
    assert run.samples == ["cbd"]  # the first coins are 0.23, 0.19 and 0.31
    assert np.isfinite(run.val_losses).all()


def test_a_sample_may_be_longer_than_the_sequence():
    (sample,) = train(f"{WITH_IDS} -t 8 -g 64").samples
    assert re.fullmatch(r"(\d+ ){63}", sample)


def test_when_samples_come():
    assert len(train(f"{QUICK} -x 5 -s 2 -g 2").samples) == 3
    assert train(f"{QUICK} -s -1").samples == []


def test_the_model_is_saved_before_the_last_sample():
    with start(f"{WITH_IDS} -g 1e9 -o run") as run:
        assert "generating:\n" in run.stdout
        run.kill()
    assert Path("run/model_00000001.bin").exists()


def test_the_tokenizer_file_decodes_the_same_ids():
    without = train(WITH_IDS)
    assert "no gpt2_tokenizer.bin" in without.err
    write_tokenizer("gpt2_tokenizer.bin", WORDS)
    assert train(WITH_IDS).samples == ["".join(f"<{token}>" for token in without.samples[0].split())]


def test_characters_that_span_tokens_print_whole():
    write_tokenizer("halves.bin", [b"\xa9\xc3"] * 300)
    assert train(f"{WITH_IDS} --tokenizer halves.bin").samples == ["\ufffd" + "é" * 4]


def test_a_damaged_tokenizer_is_fatal_only_when_it_was_named():
    write_tokenizer("gpt2_tokenizer.bin", WORDS)
    path = Path("gpt2_tokenizer.bin")
    path.write_bytes(path.read_bytes()[:-2])
    assert re.fullmatch(r"(\d+ ){5}", train(WITH_IDS).samples[0])
    refused(f"{WITH_IDS} --tokenizer gpt2_tokenizer.bin", "gpt2_tokenizer.bin", "token 299 of 300")
    write_tokenizer("other.bin", WORDS * 2)
    refused(f"{WITH_IDS} --tokenizer other.bin", "600 tokens", "300")
    Path("tokenizer.json").write_text("{}")
    refused(f"{WITH_IDS} --tokenizer tokenizer.json", "not a byte-level BPE")
