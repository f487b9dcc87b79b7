import re
from pathlib import Path

import numpy as np
import pytest
from harness import (
    QUICK,
    TINY,
    TINY_LLAMA,
    assert_close,
    on_gpu,
    read_model,
    refused,
    train,
    write_masked_shard,
    write_model,
)
from numpy_gpt2 import Model

TRAINED = TINY / "llmc_run/model_00000015.bin"
GENERATE = f"generate -e {TRAINED} --max-tokens 20 --keep-going -f 0"


@pytest.mark.parametrize(
    ("build", "tolerance"), [("cpu-checked", 1e-5), ("emulated-fp32", 1e-5), on_gpu("cuda-fp32", 1e-5)]
)
def test_greedy_logits_are_those_of_an_uncached_model(build, tolerance):
    train(f"{GENERATE} --prompt café --temperature 0 --logits out.f32", build)
    logits = np.fromfile("out.f32", "<f4").reshape(20, 257)
    tokens = [*"café".encode(), *logits.argmax(1)]
    assert_close(logits, Model(TRAINED).logits(tokens[:-1])[4:], tolerance)


@pytest.mark.parametrize("build", ["cpu-checked", "emulated-fp32", on_gpu("cuda-fp32")])
def test_llamas_cached_logits_give_the_loss_that_eval_finds(build):
    train(f"{QUICK} {TINY_LLAMA} -x 20 -l 0.01 -o run", "cpu/train_llama")
    flags = "--prompt abc --max-tokens 20 --keep-going --temperature 0 -f 0 --logits out.f32"
    train(f"generate -e run {flags}", f"{build}/train_llama")
    logits = np.fromfile("out.f32", "<f4").reshape(20, 257).astype(float)
    write_masked_shard("drawn.bin", [[*b"abc", *logits.argmax(1)]], [np.arange(23) >= 3])
    got = train("eval -e run -j drawn.bin -t 22", "cpu/train_llama").column(r"^loss (\S+)")
    assert_close(got, [np.mean(np.log(np.exp(logits).sum(1)) - logits.max(1))], 1e-5)


def test_seeds_and_where_the_prompt_comes_from():
    def text(flags, **options):
        return train(f"{GENERATE} {flags}", **options).out

    assert (
        text("--prompt 'a\nb' --seed 1")
        == text("--seed 1", input=b"\xef\xbb\xbfa\r\nb")
        != text("--prompt 'a\nb' --seed 2")
    )
    assert text("--prompt a --top-k 1") == text("--prompt a --top-p 0") == text("--prompt a --temperature 0")
    assert text("--prompt ''") == text("", input=b"")


def test_past_the_context():
    run = train(f"{GENERATE} --prompt {'x' * 100} --max-tokens 150")
    assert "the prompt has 100 tokens, and the model sees its last 64" in run.err
    assert re.search(r"^150 tokens in \S+ s, \S+ tok/s$", run.err, re.MULTILINE)


def test_stops_at_the_end_of_text():
    words, weights = read_model(TINY / "model.bin")
    weights[-128:] = 0
    weights[-64], weights[256 * 64] = 1, 100
    write_model("ends.bin", words, weights)
    assert train("generate -e ends.bin --prompt a").out == "\n"
    assert train("generate -e ends.bin --prompt a --keep-going --max-tokens 2").out == "<|endoftext|>" * 2 + "\n"


def test_no_training_state_is_allocated():
    def peak(layers):
        flags = f"generate -e gpt2:l{layers},c128,h2,t8,v257 --prompt a --max-tokens 1"
        return train(flags, "emulated-bf16", env={"EMULATED_REPORT": "1"}).emulated("peak")

    assert peak(3) - peak(1) == pytest.approx(2 * 2 * (12 * 128**2 + 13 * 128), rel=0.02)


def test_what_is_refused():
    refused(f"{GENERATE} -l 0.1", "-l (--lr) does not apply to generate", status=2)
    refused(f"{GENERATE} --top-p 1.5", "--top-p", status=2)
    refused(GENERATE, "standard input", "not UTF-8", input=b"caf\xe9")
    refused("generate -e gpt2:l1,c8,h1 --prompt hello", "the prompt", "tokenizer")
    refused(f"{GENERATE} --prompt a --logits missing/out", "missing/out")
    assert not Path("missing").exists()
