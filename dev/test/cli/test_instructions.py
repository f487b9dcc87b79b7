"""Shards with a loss mask, and `generate --chat`."""

import json
import os
import pty
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from harness import (
    MASKED_MAGIC,
    ROOT,
    TINY,
    assert_close,
    gpt2tool,
    header,
    on_gpu,
    outcome,
    random_masked_shard,
    records_alone,
    refused,
    start,
    train,
    write_masked_shard,
)
from numpy_gpt2 import Model
from ranks import train_on

FIXTURES = ROOT / "dev/test/fixtures"
RUN = f"-e {TINY / 'model.bin'} -i masked.bin -j masked.bin -t 32 -d 256 -x 2 -l 0.003 -s 0 -f 0"


def mean_loss(inputs, labels):
    model, losses = Model(TINY / "model.bin"), []
    for row, targets in zip(inputs, labels, strict=True):
        logits = model.logits(row)[targets >= 0]
        losses += list(np.log(np.exp(logits).sum(-1)) - logits[np.arange(len(logits)), targets[targets >= 0]])
    return np.mean(losses), len(losses)


@pytest.mark.parametrize(
    ("build", "ranks", "flags"),
    [
        ("cpu-checked", 1, "-b 8"),
        ("cpu", 1, "-b 1"),
        ("cpu", 3, "-z 2"),
        ("emulated-fp32", 1, "-b 4 -x 1 -v 0"),
        on_gpu("cuda-fp32", 1, "-b 4"),
    ],
)
def test_only_targets_count_whatever_the_batch_and_the_ranks(build, ranks, flags):
    """A step is the whole shard, so the order of its rows plays no part."""
    loss = mean_loss(*random_masked_shard("masked.bin", 8, 32))[0]
    whole, run = train(f"{RUN} -b 8", "cpu"), train_on(ranks, f"{RUN} {flags}", build)
    assert_close([whole.losses[0], whole.val_losses[0]], [loss, loss], 1e-5)
    assert_close(run.losses, whole.losses[: len(run.losses)], 1e-5)
    assert_close(run.norms, whole.norms[: len(run.norms)], 2e-4)


@pytest.mark.parametrize("build", ["emulated-bf16", on_gpu("cuda-bf16")])
def test_the_cuda_build_drops_and_masks_what_the_cpu_build_does(build):
    """FP8 rounds each factor by up to 2^-4, and BF16 by 2^-8."""
    random_masked_shard("masked.bin", 8, 16)
    run = "-e gpt2:l2,c32,h2,t16,v257 -i masked.bin -b 8 -x 2 -l 0.003 -v 0 -s 0 --dropout 0.5 -r 3"
    want = train(run, "cpu")
    for flags, tolerance in ("", 2**-8), ("--fp8 --offload all", 2**-4):
        got = train(f"{run} {flags}", build)
        assert_close(got.losses, want.losses, relative=2**-8)
        assert_close(got.norms, want.norms, relative=tolerance)


@pytest.mark.parametrize("version", [1, 2])
def test_the_released_fixtures_score_each_record_alone(version):
    """Both hold the same rows. Version 1 does not mark where records begin."""
    shard = FIXTURES / f"masked_v{version}/data_train_000001.bin"
    loss, targets = mean_loss(*records_alone(FIXTURES / "masked_v2/data_train_000001.bin"))
    result = json.loads(train(f"eval -e {TINY / 'model.bin'} -t 32 -j {shard} --json").out)
    assert result["tokens"] == targets == 53
    assert_close([result["loss"]], [loss], 1e-5)
    assert "53" in train(f"inspect {shard}").out


def test_version_1_tells_an_untrained_answers_end_from_a_records_start():
    """The first chat goes on after an answer that is not trained on, and ends with a question that has no answer."""
    records = ["¶U:a\nA:[b¶]U:c\nA:d¶U:e\nA:[f¶]U:g\n", "¶U:h\nA:i¶U:j\nA:[k¶]U:\nA:l¶", "¶m[n¶]", "¶¶¶"]
    words = []
    for record in records:
        for index, part in enumerate(re.split(r"[][]", record)):
            ids = [256 if letter == "¶" else ord(letter) for letter in part]
            words += [(token, index % 2, index == at == 0) for at, token in enumerate(ids)]
    tokens, is_target, is_start = np.array([words]).transpose(2, 0, 1)
    write_masked_shard("v2.bin", tokens, is_target, is_start)
    write_masked_shard("v1.bin", tokens, is_target, version=1)
    train("-e gpt2:l1,c32,h2,t64,v257 --init-only -o model")
    scores = [train(f"eval -e model -t {len(words) - 1} -j {name}.bin --json").out for name in ("v1", "v2")]
    assert json.loads(scores[0])["loss"] == json.loads(scores[1])["loss"]


@pytest.mark.parametrize(
    ("build", "env", "tolerance"),
    [
        ("cpu-checked", {}, 1e-5),
        ("cpu-bf16", {}, 2**-8),
        ("emulated-fp32", {}, 1e-5),
        ("emulated-bf16", {"EMULATED_CUDNN": "works"}, 2**-8),
        on_gpu("cuda-bf16", {}, 2**-8),
    ],
)
def test_packed_records_train_and_validate_as_if_they_were_alone(build, env, tolerance):
    shard = FIXTURES / "masked_v2/data_train_000001.bin"
    loss = mean_loss(*records_alone(shard))[0]
    run = train(f"{RUN} -i {shard} -j {shard} -b 6 -d 192 -x 1", build, env=env)
    assert_close([run.losses[0], run.val_losses[0]], [loss, loss], tolerance)
    assert not env or "our own" not in run.err


@pytest.mark.parametrize("build", ["cpu", "cpu-bf16"])
def test_a_resume_is_exact_with_masks_and_dropout(build):
    random_masked_shard("masked.bin", 13, 32)
    train(f"{RUN} -x 7 -n 3 --dropout 0.1 --beta2 0.9 -o whole", build)
    shutil.copytree("whole", "resumed", ignore=shutil.ignore_patterns("*_00000006*", "*_00000007*"))
    assert len(train("-o resumed -y 1", build).losses) == 4
    assert outcome("resumed") == outcome("whole")


def test_a_step_without_a_target_changes_nothing():
    random_masked_shard("masked.bin", 4, 32)
    run = train(f"{RUN} -b 1 -d 32 -x 8 -n 1 -o run")
    empty = [step for step, loss in enumerate(run.losses) if loss == 0]
    assert len(empty) == run.out.count("a step without targets") == 2
    assert np.isfinite([*run.losses, *run.norms, *run.val_losses]).all()
    step = empty[1]
    assert Path(f"run/model_{step:08}.bin").read_bytes() == Path(f"run/model_{step + 1:08}.bin").read_bytes()


def test_bad_masked_shards():
    random_masked_shard("masked.bin", 8, 32)
    refused(f"{RUN} -t 16", "masked.bin", "32", "-t is 16", "--seq-len 16")
    good = Path("masked.bin").read_bytes()
    Path("masked.bin").write_bytes(good[:-4])
    refused(RUN, "masked.bin", str(len(good)))
    Path("masked.bin").write_bytes(header(MASKED_MAGIC, 3, 8, 32) + good[1024:])
    refused(RUN, "masked.bin", "version 3")
    write_masked_shard("masked.bin", np.full((8, 33), 300), np.ones((8, 33)))
    refused(RUN, "masked.bin", "token id 300", "257")
    write_masked_shard("masked.bin", np.ones((8, 33)), np.zeros((8, 33)))
    refused(RUN, "masked.bin", "no target")


@pytest.mark.parametrize(
    ("story", "model"), [("train_gpt2", "gpt2:l1,c32,h2"), ("train_llama", "qwen3:l1,c32,h4,kv2,f48")]
)
def test_chat_on_a_terminal_remembers_the_earlier_turns(story, model):
    """The answer to the second question depends on the first."""
    chats = [[f"I am {name}", "Hi", "Who?", name] for name in ("Ann", "Bob")]
    records = [
        {"messages": [{"role": r, "content": c} for r, c in zip(["user", "assistant"] * 2, chat, strict=True)]}
        for chat in chats
    ]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, records * 10)))
    gpt2tool("prepare chats.jsonl --tokenizer bytes --seq-len 64 --val-tokens 0 -o data")
    train(f"-e {model},t64,v257 -i 'data/*train*' -b 4 -x 400 -l 0.005 -q 0.1 -v 0 -s 0 -o run", f"cpu/{story}")

    chat, build = "generate -e run --chat --temperature 0 --max-tokens 8", f"cpu-checked/{story}"
    assert train(f"{chat} --prompt ' I am Ann '", build).out == train(chat, build, input=b"I am Ann\r\n").out == "Hi\n"
    for name in "Ann", "Bob":
        keyboard, terminal = pty.openpty()
        with start(chat, build, stdin=terminal) as process:
            # By the fourth question, the first turns no longer fit.
            os.write(keyboard, f"I am {name}\n\nWho?\nWho?\nI am {name}\n\x04".encode())
            out, err = process.communicate(timeout=60)
        os.close(keyboard)
        os.close(terminal)
        assert process.returncode == 0, err
        assert out.startswith(f"Hi\n{name}\n")
        assert err.count("> ") == 6
