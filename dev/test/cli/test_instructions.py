"""Shards with a loss mask, and `generate --chat`."""

import json
import os
import pty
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
    refused,
    start,
    train,
    write_masked_shard,
)
from numpy_gpt2 import Model
from ranks import train_on

FIXTURE = ROOT / "dev/test/fixtures/masked_v1"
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


def test_the_released_fixture_opens():
    words = np.fromfile(FIXTURE / "data_val_000000.bin", "<u4", offset=1024).reshape(3, 33).astype(int)
    loss, targets = mean_loss(words[:, :-1] % 2**31, words[:, 1:] - 2**31)
    result = json.loads(train(f"eval -e {TINY / 'model.bin'} -t 32 -j {FIXTURE / 'data_val_000000.bin'} --json").out)
    assert result["tokens"] == targets == 17
    assert_close([result["loss"]], [loss], 1e-5)
    assert "53" in train(f"inspect {FIXTURE / 'data_train_000001.bin'}").out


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


def test_chat_on_a_terminal_remembers_the_earlier_turns():
    """The answer to the second question depends on the first."""
    chats = [[f"I am {name}", "Hi", "Who?", name] for name in ("Ann", "Bob")]
    records = [
        {"messages": [{"role": r, "content": c} for r, c in zip(["user", "assistant"] * 2, chat, strict=True)]}
        for chat in chats
    ]
    Path("chats.jsonl").write_text("\n".join(map(json.dumps, records * 10)))
    gpt2tool("prepare chats.jsonl --tokenizer bytes --seq-len 64 -o data")
    train("-e gpt2:l1,c32,h2,t64,v257 -i 'data/*train*' -b 4 -x 400 -l 0.005 -q 0.1 -v 0 -s 0 -o run", "cpu")

    chat = "generate -e run --chat --temperature 0 --max-tokens 8"
    assert train(f"{chat} --prompt ' I am Ann '").out == train(chat, input=b"I am Ann\r\n").out == "Hi\n"
    for name in "Ann", "Bob":
        keyboard, terminal = pty.openpty()
        with start(chat, "cpu-checked", stdin=terminal) as process:
            # By the fourth question, the first turns no longer fit.
            os.write(keyboard, f"I am {name}\n\nWho?\nWho?\nI am {name}\n\x04".encode())
            out, err = process.communicate(timeout=60)
        os.close(keyboard)
        os.close(terminal)
        assert process.returncode == 0, err
        assert out.startswith(f"Hi\n{name}\n")
        assert err.count("> ") == 6
