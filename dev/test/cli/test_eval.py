import json
import os
import pty
import random
import re
import struct
from pathlib import Path

import numpy as np
import pytest
from harness import QUICK, TINY, TINY_LLAMA, assert_close, gpt2tool, header, on_gpu, outcome, refused, start, train
from numpy_gpt2 import Model

TRAINED = TINY / "llmc_run/model_00000015.bin"
MODEL = Model(TRAINED)
TOKENS = np.frombuffer((TINY / "val.bin").read_bytes(), "<u2", offset=1024)


def losses(tokens, T):
    return np.concatenate([MODEL.losses(tokens[at : at + T + 1]) for at in range(0, len(tokens) - 1, T)])


def mean_loss(tokens, T):
    return losses(tokens, T).mean()


@pytest.mark.parametrize(
    ("build", "batch"), [("cpu-checked", 1), ("cpu", 7), ("emulated-fp32", 16), on_gpu("cuda-fp32", 7)]
)
def test_every_token_counts_once_at_any_batch(build, batch):
    result = json.loads(train(f"eval -e {TRAINED} -j {TINY / 'val.bin'} -b {batch} -t 30 -f 0 --json", build).out)
    want = mean_loss(TOKENS, 30)
    assert result == {
        "loss": pytest.approx(want, abs=1e-5),
        "perplexity": pytest.approx(np.exp(want), rel=1e-5),
        "tokens": 1099,
        "bits_per_byte": pytest.approx(losses(TOKENS, 30)[TOKENS[1:] != 256].mean() / np.log(2), abs=1e-5),
    }


@pytest.mark.parametrize(("build", "batch"), [("cpu-checked", 1), ("emulated-fp32", 2)])
def test_llama_evaluates_as_it_validates(build, batch):
    run = train(f"{QUICK} {TINY_LLAMA} -o run", "cpu/train_llama")
    got = train(f"eval -e run -j {TINY / 'val.bin'} -b {batch} -m {4 // batch} -f 0", f"{build}/train_llama")
    assert_close(got.column(r"^loss (\S+)"), run.val_losses[-1:], 1e-5)


def test_text_and_a_limit():
    Path("a.txt").write_text("Some held-out text. " * 10)
    out = train(f"eval -e {TRAINED} -i a.txt").out
    loss = re.fullmatch(r"loss (\S+) \| perplexity \S+ \| 200 tokens\n", out)[1]
    assert float(loss) == pytest.approx(mean_loss([256, *Path("a.txt").read_bytes()], 64), abs=1e-5)
    assert "| 128 tokens" in train(f"eval -e {TRAINED} -i a.txt -b 1 -m 2").out


@pytest.fixture
def hellaswag():
    """Writes 20 examples, of which the model answers exactly 13 rightly."""
    rng, records = random.Random(1), []
    for index in range(20):
        context, *endings = ([rng.randrange(257) for _ in range(rng.randint(1, 15))] for _ in range(5))
        answer = int(np.argmin([MODEL.losses(context + ending)[-len(ending) :].mean() for ending in endings]))
        body = [word for part in (context, *endings) for word in (len(part), *part)]
        words = [65535, 2 * (5 + len(body)), index, answer if index < 13 else (answer + 1) % 4, 4, *body]
        records.append(struct.pack(f"<{len(words)}H", *words))
    path = Path("dev/data/hellaswag/hellaswag_val.bin")
    path.parent.mkdir(parents=True)
    path.write_bytes(header(20240522, 1, 20, max(map(len, records))) + b"".join(records))
    return path


@pytest.mark.parametrize(
    ("build", "batch"), [("cpu-checked", 1), ("cpu", 2), ("cpu", 64), ("emulated-fp32", 5), on_gpu("cuda-fp32", 5)]
)
def test_hellaswag_at_any_batch(hellaswag, build, batch):
    assert train(f"eval -e {TRAINED} -h 1 -b {batch} -f 0", build).out == "HellaSwag: 13/20 = 0.650000\n"


def test_hellaswag_in_training_and_across_a_resume(hellaswag):
    flags = f"{QUICK} -e {TRAINED} -b 2 -h 1 -l 0 -v 2 -n 2"
    assert train(f"{flags} -o unbroken").out.count("HellaSwag: 13/20 = 0.650000\n") == 2
    assert "s:2 eval:0.6500\ns:2 trl:" in Path("unbroken/main.log").read_text()
    train(f"{flags} -o run")
    Path("run/DONE_00000003").unlink()
    train("-o run -y 1")
    assert outcome("run") == outcome("unbroken")


def test_hellaswag_that_is_absent_short_of_room_or_damaged(hellaswag):
    for command in f"eval -e {TRAINED}", QUICK:
        refused(f"{command} -h 1 -t 8", "-t is 8", "use -t 29", status=2)
    assert train(f"eval -e {TRAINED} -h 1 -t 29").out == "HellaSwag: 13/20 = 0.650000\n"
    hellaswag.rename("away")
    train(f"{QUICK} -h 1 -t 8 -o run")
    Path("away").rename(hellaswag)
    assert "HellaSwag is not scored" in train("-o run -y 1 -x 4").err
    good = hellaswag.read_bytes()
    hellaswag.write_bytes(good[:-2])
    refused(f"{QUICK} -h 1", str(hellaswag), "truncated")
    hellaswag.write_bytes(good[:-2] + struct.pack("<H", 50256))
    refused(f"{QUICK} -h 1", "50256 for a token id", "0 to 256")
    hellaswag.unlink()
    assert "HellaSwag is not scored" in train(f"{QUICK} -b 2 -h 1").err
    refused(f"eval -e {TRAINED} -h 1", str(hellaswag))


def test_metrics_hold_the_steps_and_can_be_plotted():
    run = train(f"{QUICK} -o run")
    rows = [json.loads(line) for line in Path("run/metrics.jsonl").read_text().splitlines()]
    assert [row["step"] for row in rows] == [0, 1, 2, 3, 3]
    assert_close([row["loss"] for row in rows[1:4]], run.losses, 1e-6)
    assert_close([rows[0]["val_loss"], rows[4]["val_loss"]], run.val_losses, 1e-6)
    train(f"{QUICK} -l 1e30 -o diverged", status=1)
    assert (
        json.loads(Path("diverged/metrics.jsonl").read_text().splitlines()[2]).items()
        >= {"loss": None, "skipped": True}.items()
    )
    gpt2tool("plot run diverged -o runs.svg")
    assert "<svg" in Path("runs.svg").read_text()


def test_time_left_shows_on_a_terminal():
    ours, theirs = pty.openpty()
    with start(QUICK, stdout=theirs):
        shown = b""
        while b"total average" not in shown:
            shown += os.read(ours, 4096)
    assert len(re.findall(rb"tok/s \| \d+m \d\ds left\r\n", shown)) == 3


def test_a_folder_named_like_a_descriptor_is_the_folder():
    run = train(f"{QUICK} -o d12")
    assert_close(
        train(f"eval -e d12 -j {TINY / 'val.bin'} -t 32 -m 1").column(r"^loss (\S+)"), run.val_losses[-1:], 2e-6
    )


def test_a_result_that_cannot_be_written_is_a_failure():
    with open("/dev/full", "w") as full, start(f"eval -e {TRAINED} -j {TINY / 'val.bin'}", stdout=full) as run:
        assert "standard output" in run.stderr.read()
    assert run.returncode == 1
