"""-e fast:..., the Llama story's recipe."""

import math
import re
from pathlib import Path

import pytest
from harness import TINY_DATA, assert_close, outcome, refused, train
from ranks import train_on

LLAMA = "cpu/train_llama"
RUN = f"-e fast:l2,c32,h2,t32,v257 {TINY_DATA} -x 6 -v 0 -s 0"


def row(run, name):
    return re.search(rf"^\| {name} +\| (.*)", run.out, re.MULTILINE)[1]


def parameters(model, build):
    return int(train(f"-e {model} --dry-run --device-memory 999", build).column(r"^(\d+) parameters")[0])


@pytest.mark.parametrize(("name", "C"), [("d6", 384), ("d12", 768), ("d24", 1024), ("d36", 1280), ("d48", 1600)])
def test_a_size_has_as_many_weights_as_gpt2s_outside_the_embeddings(name, C):
    ours = parameters(f"fast:{name}", LLAMA) - 2 * 50304 * C
    assert 0.985 < ours / (parameters(name, "cpu") - (50304 + 1024) * C) <= 1


def test_a_name_is_its_sizes_written_out():
    plans = [train(f"-e fast:{size} --dry-run --device-memory 79", LLAMA).out for size in ("d12", "l12,c768,h12")]
    assert plans[0] == plans[1]
    refused("-e fast:d13 --dry-run", "fast:d12 fast:d24", status=2, build=LLAMA)
    refused("-e fast:l2,c32 --dry-run", "'h' is missing", status=2, build=LLAMA)
    refused("-e fast:d12 --dry-run", "neither a file nor a descriptor", status=2, build="cpu")


def test_it_starts_from_equal_odds_and_learns():
    run = train(RUN, LLAMA)
    assert row(run, "shape").startswith("qwen3:l2,c32,h2,t32,v257,embed0.1,f80,zero1,")
    assert row(run, "optimizer").startswith("Muon")
    assert_close(run.losses[:1], [math.log(257)], 1e-6)
    assert run.losses[-1] < run.losses[0] - 0.1


def test_the_rate_and_the_step_follow_from_the_width_and_the_ranks():
    narrow, wide = (train(f"{RUN} -e fast:l1,c{C},h2,t32,v257 -x 2", LLAMA) for C in (32, 128))
    assert (narrow.rates[0], wide.rates[0]) == (0.01, 0.005)
    assert [row(run, "step").split()[0] for run in (narrow, wide)] == ["512", "2048"]
    assert row(train(f"{RUN} -t 24 -x 1", LLAMA), "step").startswith("528 tokens")
    assert row(train_on(2, f"{RUN} -x 1", LLAMA), "step").startswith("1024 tokens")


def test_given_flags_and_settings_win():
    flags = "-b 3 -x 2 --optimizer adamw -l 0.001 -k constant -u 0 -c 0"
    ours = train(f"{RUN} -e fast:l2,c32,h2,t32,v257,f48,zero0,tied1 {flags}", LLAMA)
    plain = train(f"{RUN} -e qwen3:l2,c32,h2,t32,v257,f48,tied1 {flags}", LLAMA)
    assert len(ours.losses) == 2
    assert (ours.losses, ours.rates, ours.norms) == (plain.losses, plain.rates, plain.norms)


@pytest.mark.parametrize("flags", ["", RUN])
def test_it_resumes_with_or_without_its_name(flags):
    train(f"{RUN} -n 3 -o run", LLAMA)
    unbroken = outcome("run")
    for path in Path("run").glob("*_00000006*"):
        path.unlink()
    assert len(train(f"{flags} -o run -y 1", LLAMA).losses) == 3
    assert outcome("run") == unbroken
