"""--dpo, on both stories."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import (
    MASKED_MAGIC,
    ROOT,
    TINY,
    assert_close,
    flip_bit,
    header,
    on_gpu,
    outcome,
    records_alone,
    refused,
    train,
)
from numpy_gpt2 import Model
from ranks import train_on

PAIRS, MASKED = ROOT / "dev/test/fixtures/pairs_v2", ROOT / "dev/test/fixtures/masked_v2/data_train_000001.bin"
TRAIN, VAL = PAIRS / "data_train_000001.bin", PAIRS / "data_val_000000.bin"
BETA = 0.5
DATA = f"-i {TRAIN} -j {VAL}"
FLAGS = f"{DATA} --dpo {BETA} -d 192 -l 0.003 -u 0 -q 1 -f 0"
GPT2 = f"-e {TINY / 'model.bin'} {FLAGS}"


def logged(folder, key):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return [line[key] for line in lines if key in line]


def log_probabilities(path, shard):
    """A row for each pair: that of its chosen answer, and of its rejected one."""
    model, sums = Model(path), []
    for inputs, labels in zip(*records_alone(shard), strict=True):
        if (labels >= 0).any():
            logits = model.logits(inputs)[labels >= 0]
            sums.append((logits[np.arange(len(logits)), labels[labels >= 0]] - np.log(np.exp(logits).sum(-1))).sum())
    return np.reshape(sums, (-1, 2))


def expected(model, reference, shard):
    rewards = BETA * (log_probabilities(model, shard) - log_probabilities(reference, shard))
    margins = rewards[:, 0] - rewards[:, 1]
    figures = np.logaddexp(0, -margins), margins, margins > 0, rewards[:, 0], rewards[:, 1]
    names = "loss", "margin", "accuracy", "chosen_reward", "rejected_reward"
    return {name: values.mean() for name, values in zip(names, figures, strict=True)}


def words_of(shard):
    return np.fromfile(shard, "<u4", offset=1024).reshape(-1, 33)


def write_pairs(path, words):
    Path(path).write_bytes(header(MASKED_MAGIC, 2, len(words), 32, 1) + words.tobytes())


def test_the_logs_hold_the_means_over_the_pairs():
    run = train(f"{GPT2} -d {32 * len(words_of(TRAIN))} -x 3 -n 2 -v 2 -o run")
    assert_close([run.losses[0], run.val_losses[0]], [np.log(2)] * 2, 1e-5)
    assert run.losses[-1] < 0.6
    for shard, prefix, index in (TRAIN, "", 2), (VAL, "val_", 1):
        for key, value in expected("run/model_00000002.bin", TINY / "model.bin", shard).items():
            assert_close([logged("run", prefix + key)[index]], [value], 2e-5)
    for key in "margin", "accuracy":
        assert_close(run.column(rf"^step .* {key} (\S+)"), logged("run", key), 5e-4)
        assert_close(run.column(rf"^val .*{key} (\S+)"), logged("run", f"val_{key}"), 5e-4)


@pytest.mark.parametrize("flags", ["", "--lora 4 --dropout 0.1"])
def test_a_resume_is_exact_and_takes_any_number_of_ranks(story, flags):
    program = f"cpu/{story}"
    whole = train(f"-e base {FLAGS} {flags} -b 2 -x 6 -n 3 -o whole", program)
    if not flags:
        shutil.move("base", "gone")
    for name in "resumed", "ranks":
        shutil.copytree("whole", name, ignore=shutil.ignore_patterns("*_00000006*"))
    train("-o resumed -y 1", program)
    assert outcome("resumed") == outcome("whole")
    assert train("--from whole@3 -o branch", program).losses == whole.losses[3:]
    assert_close(train_on(3, "-o ranks -y 1 -z 2", program).losses, whole.losses[3:], 1e-5)
    assert_close(logged("ranks", "val_margin"), logged("whole", "val_margin"), 1e-4)


def test_ranks_share_the_scoring_and_one_goes_on_from_them():
    alone = train(f"{GPT2} -x 4 -o alone", "cpu")
    together = train_on(4, f"{GPT2} -x 2 -z 1 -o run")  # the last rank has no row in a step
    assert_close(together.losses + train("-o run -y 1 -x 4").losses, alone.losses, 1e-5)
    assert_close(logged("run", "margin"), logged("alone", "margin"), 1e-4)


@pytest.mark.parametrize(
    ("build", "flags", "tolerance"),
    [
        ("cpu", "-r 3 -b 1", 1e-5),
        ("cpu-bf16", "", 2**-5),
        ("emulated-fp32", "--tune on", 1e-4),
        on_gpu("cuda-fp32", "", 1e-4),
        on_gpu("cuda-bf16", "", 2**-5),
    ],
)
def test_every_build_trains_alike(story, build, flags, tolerance):
    run = f"-e base {DATA} --dpo {BETA} -d 96 -b 3 -l 0.001 -u 0 -x 3 -v 0 -f 0 -i {VAL}"
    want, got = train(run, f"cpu/{story}"), train(f"{run} {flags}", f"{build}/{story}")
    assert_close(got.losses, want.losses, tolerance)
    assert_close(got.norms, want.norms, 1e-4, relative=4 * tolerance)


def test_logits_that_take_several_chunks():
    words = np.random.default_rng(0).integers(257, size=(640, 33), dtype="<u4") | np.uint32(1 << 31)
    words[:, [0, 14]] ^= np.uint32(3 << 30)
    write_pairs("many.bin", words)
    run = f"-e gpt2:l1,c16,h1,t32,v257 -i many.bin --dpo {BETA} -d {640 * 32} -l 0.01 -u 0 -x 3 -v 0"
    chunked, whole = train(f"{run} -b 640", "cpu"), train(f"{run} -b 64", "cpu")
    assert_close(chunked.losses + chunked.norms, whole.losses + whole.norms, 2e-4)
    assert whole.losses[2] < whole.losses[0] - 0.01


def test_a_resume_takes_known_pairs_in_any_shards_and_refuses_new_ones():
    train(f"{GPT2} -x 2 -o run")
    write_pairs("fewer.bin", words_of(TRAIN)[:2:-1])
    assert train("-o run -y 1 -x 3 -i fewer.bin").losses
    words = words_of(TRAIN)
    words[4, 1] ^= 1
    write_pairs("new.bin", words)
    for flag in "-i", "-j":
        refused(f"-o run -y 1 -x 4 {flag} new.bin", "'new.bin'", "new to this run", "-e RUN@3")
    assert_close(train(f"-e run@3 {FLAGS} -i new.bin -x 1").losses, [np.log(2)], 1e-5)


def test_a_run_that_turns_to_dpo_takes_that_step_as_its_reference():
    train(f"-e {TINY / 'model.bin'} -i {MASKED} -x 2 -l 0.003 -v 0 -s 0 -f 0 -o tuned")
    refused(f"--from tuned@2 {DATA} --dpo 0.1 -x 4 -o run", "0.003", "-l 1e-6", status=2)
    run = train(f"--from tuned@2 {FLAGS} -x 4 -v 1 -o run")
    assert "step 2 as its reference" in run.err
    want = expected("run/model_00000004.bin", "tuned/model_00000002.bin", VAL)
    assert_close(run.val_losses[-1:], [want["loss"]], 2e-5)


def test_fp8_is_refused():
    refused(f"{GPT2} --fp8", "--fp8", "--dpo", status=2, build="emulated-bf16")


def test_damaged_scores_are_a_damaged_checkpoint():
    train(f"{GPT2} -x 4 -n 2 -o whole")
    shutil.copytree("whole", "run")
    state = Path("run/state_00000004_00000.bin")
    flip_bit(state, state.read_bytes().index(b"reference.scores=") + 40)
    assert "passing over the checkpoint of step 4" in train("-o run -y 1").err
    assert outcome("run") == outcome("whole")


def test_the_fixtures_run_goes_on():
    shutil.copytree(PAIRS / "run", "run")
    assert "the scores of 20 pairs at step 0" in train("inspect run").out
    want = [float(line) for line in (PAIRS / "expected_losses.txt").read_text().split()]
    assert_close(train(f"-o run -y 1 {DATA} -x 4").losses, want, 1e-5)


def test_data_that_does_not_fit():
    refused(f"{GPT2} --dpo 0", str(TRAIN), "--dpo 0.1", status=2)
    for data in f"-i {MASKED}", f"-j {MASKED}", f"-j {TINY / 'val.bin'}":
        refused(f"{GPT2} {data}", data[3:], "gpt2tool prepare", status=2)
    refused(f"eval -e {TINY / 'model.bin'} -j {VAL} -t 32", "preference pairs", "--dpo", status=2)
    assert "preference pairs" in train(f"inspect {VAL}").out

    words = words_of(TRAIN)
    words[2, np.flatnonzero(words[2] >> 30 & 1)[1]] ^= 1 << 30
    write_pairs("odd.bin", words)
    refused(f"{GPT2} -i odd.bin", "'odd.bin'", "row 2", "whole pairs")
