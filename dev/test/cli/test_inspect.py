import os

import pytest
from harness import QUICK, TINY, flip_bit, train, write_tokenizer

NO_GPU = {"build": "emulated-bf16", "env": {"EMULATED_DRIVER": "0"}}
SHAPE = "gpt2:l2,c64,h2,t64,v257"


@pytest.mark.parametrize(
    ("path", "words"),
    [
        ("run", ["run folder", "step 2: model of 503.0 KiB, checksums match", "step 3:", SHAPE, "--lr=0.003"]),
        ("run/model_00000003.bin", ["516096 bytes", "model, FP32", SHAPE, "128768", "checksums match"]),
        (
            "run/state_00000002_00000.bin",
            [SHAPE, "step         2", "m, FP32, 503.0 KiB", "--steps=3", "checksums match"],
        ),
        (TINY / "model.bin", [SHAPE, "there are no checksums"]),
        (TINY / "val.bin", ["token shard", "tokens       1100", "largest id"]),
        (TINY / "llmc_run", ["step 15", "llm.c's"]),
        (TINY / "llmc_run/state_00000015_00000.bin", [SHAPE, "master, FP32", "step         15"]),
        ("words.bin", ["tokenizer", "tokens       2"]),
    ],
    ids=lambda value: os.path.basename(value) if not isinstance(value, list) else "",
)
def test_describes_without_a_gpu(path, words):
    train(f"{QUICK} -n 2 -o run", "cpu")
    write_tokenizer("words.bin", [b"a", b"b"])
    out = train(f"inspect {path}", **NO_GPU).out
    assert [word for word in words if word not in out] == []


@pytest.mark.parametrize("name", ["model_00000003.bin", "state_00000003_00000.bin"])
def test_finds_a_flipped_bit(name):
    train(f"{QUICK} -o run", "cpu")
    flip_bit(f"run/{name}", 300_000)
    assert f"'run/{name}' is damaged" in train(f"inspect run/{name}", status=1).err


def test_what_it_cannot_inspect():
    assert "is text" in train(f"inspect {TINY / 'expected.txt'}", status=1).err
    assert "holds no checkpoint" in train("inspect .", status=1).err
    assert "No such file" in train("inspect missing", status=1).err
    assert "takes one path" in train("inspect", status=2).err
