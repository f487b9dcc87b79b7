"""Model files: reading, writing and converting them."""

from pathlib import Path

import numpy as np
import pytest
from harness import (
    MODEL_MAGIC,
    QUICK,
    TINY,
    assert_close,
    header,
    on_gpu,
    read_model,
    refused,
    to_bf16,
    train,
    write_model,
)

MODEL = (TINY / "model.bin").read_bytes()
WORDS, WEIGHTS = read_model(TINY / "model.bin")
SAVED = "run/model_00000000.bin"


def with_word(index, value):
    return header(*WORDS[:index], value, *WORDS[index + 1 :]) + MODEL[1024:]


@pytest.mark.parametrize("staging", ["bulk", "stream"])
@pytest.mark.parametrize("build", ["cpu-checked", "emulated-fp32", on_gpu("cuda-fp32")])
def test_a_model_is_saved_byte_for_byte(build, staging):
    train(f"{QUICK} --init-only --staging {staging} -o run", build)
    assert Path(SAVED).read_bytes() == MODEL


@pytest.mark.parametrize(
    ("build", "flags"), [("emulated-bf16", ""), ("cpu-checked", "--save-precision bf16"), on_gpu("cuda-bf16", "")]
)
def test_precisions_convert_both_ways(build, flags):
    train(f"{QUICK} --init-only -o run {flags}", build)
    words, weights = read_model(SAVED)
    assert words == [MODEL_MAGIC, 5, *WORDS[2:]]
    assert_close(weights, to_bf16(WEIGHTS))

    train(f"-e {SAVED} --init-only -o wide")
    words, widened = read_model("wide/model_00000000.bin")
    assert words == WORDS
    assert_close(widened, weights)


def test_a_bf16_build_saves_its_master_weights_as_fp32():
    for precision in ("fp32", "bf16"):
        train(f"{QUICK} -x 1 -v 0 -o {precision} --save-precision {precision}", "emulated-bf16")
    exact, rounded = read_model("fp32/model_00000001.bin")[1], read_model("bf16/model_00000001.bin")[1]
    assert np.mean(exact != rounded) > 0.8
    assert_close(rounded, exact, relative=2**-7)


def test_a_saved_model_has_the_runs_last_validation_loss():
    run = train(f"{QUICK} -o run")
    assert train(f"{QUICK} -e run/model_00000003.bin -x 0").val_losses == run.val_losses[-1:]
    assert not read_model("run/model_00000003.bin")[1][257 * 64 : 384 * 64].any()


@pytest.mark.parametrize("build", ["cpu-checked", "emulated-fp32"])
def test_a_model_without_padding_rows(build):
    write_model("bare.bin", [*WORDS[:7], 257], np.delete(WEIGHTS, np.s_[257 * 64 : 384 * 64]))
    assert_close(train(f"{QUICK} -e bare.bin -o run", build).losses, train(QUICK).losses, 1e-5)
    assert Path("run/model_00000003.bin").stat().st_size == Path("bare.bin").stat().st_size


@pytest.mark.parametrize(
    ("content", "words"),
    [
        pytest.param(MODEL[:-1], ["truncated", "516095", "516096"], id="truncated"),
        pytest.param(MODEL[:16], ["truncated", "16 bytes"], id="half a header"),
        pytest.param(b"", ["empty"], id="empty"),
        pytest.param(with_word(1, 4), ["version 4"], id="version"),
        pytest.param(with_word(4, 0), ["layers is 0"], id="no layers"),
        pytest.param(with_word(5, 0), ["heads is 0"], id="no heads"),
        pytest.param(with_word(6, -64), ["channels is -64"], id="negative"),
        pytest.param(with_word(2, 2**31 - 1), ["context length is 2147483647"], id="absurd"),
        pytest.param(with_word(4, 4000), ["truncated"], id="many layers"),
        pytest.param(with_word(7, 256), ["padded vocabulary is 256"], id="padding"),
        pytest.param(b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", ["Git LFS"], id="lfs"),
        pytest.param(b"\n<!DOCTYPE html><title>404</title>", ["HTML"], id="html"),
        pytest.param((TINY / "val.bin").read_bytes(), ["token shard"], id="shard"),
        pytest.param(MODEL[:-4] + np.float32("nan").tobytes(), ["NaN", "ln_f.bias[63]"], id="nan"),
    ],
)
def test_bad_model(content, words):
    Path("bad.bin").write_bytes(content)
    refused(f"{QUICK} -e bad.bin", "'bad.bin'", *words)


def test_a_missing_model_names_the_alternatives():
    refused("", "'gpt2_124M_bf16.bin' does not exist", "-e", "d12")
