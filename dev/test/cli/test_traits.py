"""What travels with a model file: the length that it was trained at, how it is prompted, and its activation."""

import shutil
import struct
from pathlib import Path

import numpy as np
import pytest
from harness import QUICK, TINY, TINY_DATA, assert_close, random_masked_shard, read_model, refused, train, write_model
from numpy_gpt2 import Model

FIXTURES = TINY.parent
DRAWN = f"-e gpt2:l1,c16,h2,t32,v257 {TINY_DATA} -b 2 -x 2 -m 1 -s 0"
TUNE = f"-e {TINY / 'model.bin'} -b 2 -t 16 -x 1 -v 0 -s 0"


def traits(run):
    """Words 8 to 10 of the newest model's header."""
    return struct.unpack_from("<3i", max(Path(run).glob("model_*.bin")).read_bytes(), 32)


def first_logits(model, prompt, flags="", build="cpu-checked"):
    train(f"generate -e {model} --prompt '{prompt}' --max-tokens 1 --logits out.f32 {flags}", build)
    return np.fromfile("out.f32", "<f4")


def test_a_drawn_model_is_used_at_the_length_that_it_was_trained_at():
    train(f"{DRAWN} -t 8 -o run")
    assert "8 of its 32 positions" in train("inspect run").out
    score = f"eval -e run -i {TINY / 'val.bin'} -m 2"
    assert train(score).out == train(f"{score} -t 8").out
    assert "past the 8 positions" in train(f"{score} -t 32").err
    draw = "generate -e run --prompt abc --max-tokens 20 --keep-going --logits"
    train(f"{draw} default.f32")
    train(f"{draw} short.f32 -t 8")
    assert Path("default.f32").read_bytes() == Path("short.f32").read_bytes()


def test_the_trained_length_is_the_longest_so_far():
    train(f"{DRAWN} --init-only -o start")
    assert train(f"eval -e start -i {TINY / 'val.bin'} -b 1 -m 1").out.endswith("| 32 tokens\n")
    train(f"{DRAWN} -e start -t 8 -o run")
    assert traits("run") == (24, 0, 0)
    for flags, untrained in (("-x 3 -t 16", 16), ("-x 4 -t 4", 16)):
        train(f"-y 1 -o run {flags} -d 32")
        assert traits("run") == (untrained, 0, 0)
    train(f"{DRAWN} -e run -o whole")
    assert traits("whole") == (0, 0, 0)
    train(f"{QUICK} -t 8 -o pretrained")  # llm.c's file says nothing, so all its positions count as trained.
    assert traits("pretrained") == (0, 0, 0)


@pytest.mark.parametrize("data", ["-i masked.bin", f"--mix masked.bin=1 --mix {TINY / 'val.bin'}=1"])
def test_a_tuned_model_is_prompted_as_it_was_trained(data):
    random_masked_shard("masked.bin", 8, 16)
    train(f"{TUNE} {data} -o tuned")
    train(f"{TUNE} -e tuned {TINY_DATA} -o later")
    shutil.copy("later/model_00000001.bin", "alone.bin")
    assert "begin with the end-of-text token" in train("inspect alone.bin").out
    want = Model("alone.bin").logits([256, *b"abc"])[-1]
    assert_close(first_logits("alone.bin", "abc"), want, 1e-4)
    assert_close(first_logits("alone.bin", "<|endoftext|>abc", "--special-tokens"), want, 1e-4)


def test_an_older_tuned_model_is_known_by_its_state():
    run = FIXTURES / "tuned_v1"
    assert traits(run) == (0, 0, 0)
    assert_close(first_logits(run, "abc"), Model(run / "model_00000002.bin").logits([256, *b"abc"])[-1], 1e-4)
    train(f"-e {run} --init-only -o copy")
    assert traits("copy") == (0, 1, 0)
    assert "end-of-text" not in train(f"inspect {FIXTURES / 'checkpoint_v1'}").out


@pytest.mark.parametrize(
    ("version", "words", "word"),
    [(3, (-1,), 8), (3, (9999,), 8), (3, (0, 2), 9), (3, (0, 0, 1), 10), (13, (0, 0, 2), 10)],
)
def test_traits_that_mean_nothing_here_are_refused(version, words, word):
    (magic, _, *shape), weights = read_model(TINY / "model.bin")
    write_model("model.bin", [magic, version, *shape, *words], weights)
    refused("generate -e model.bin --prompt a", "'model.bin'", f"word {word} is {words[-1]}")


@pytest.mark.parametrize("build", ["cpu-checked", "emulated-fp32"])
def test_the_exact_gelu_gives_the_logits_that_transformers_gave(build):
    """They are the first 32 after "abc". The tanh form misses them by over ten times the tolerance."""
    folder = FIXTURES / "exact_gelu_v13"
    logits = first_logits(folder / "model.bin", "abc", "-f 0", build)
    assert_close(logits[:32], np.loadtxt(folder / "expected_logits.txt"), 1e-5)


@pytest.mark.parametrize(("precision", "version"), [("fp32", 13), ("bf16", 15)])
def test_the_exact_gelu_stays_in_a_version_that_llm_c_refuses(precision, version):
    train(f"{DRAWN} -e {FIXTURES / 'exact_gelu_v13/model.bin'} --save-precision {precision} -o run")
    train("-y 1 -o run -x 3")
    assert (read_model("run/model_00000003.bin")[0][1], traits("run")) == (version, (0, 0, 1))
    assert "the exact GELU" in train("inspect run").out
