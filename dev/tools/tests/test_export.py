"""Model files and run folders to Hugging Face folders."""

import json
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file
from xxhash import xxh3_64_digest, xxh3_64_hexdigest

from harness import (
    BF16,
    PACKAGE,
    encode_whole,
    header,
    model_bytes,
    prose,
    random_tensors,
    write_checkpoint,
    write_json,
    write_jsonl,
)

TENSORS = random_tensors(V=257)
MODEL = model_bytes(TENSORS, 384)


def read_json(path):
    return json.loads(Path(path).read_bytes())


def contents(tensors):
    return {name.removeprefix("transformer."): (v.dtype, v.shape, v.tobytes()) for name, v in tensors.items()}


@pytest.mark.parametrize("dtype", [np.float32, BF16])
@pytest.mark.parametrize("padded", [257, 260, 384])
def test_values_dtype_and_rows_are_kept(tool, dtype, padded):
    tensors = {name: values.astype(dtype) for name, values in TENSORS.items()}
    tensors["wte.weight"][-1, -1] = 1e5  # Past the range of FP16.
    Path("model.bin").write_bytes(model_bytes(tensors, padded, dtype))
    tool.run("export model.bin -o hf")
    assert contents(load_file("hf/model.safetensors")) == contents(tensors)
    sizes = {"n_positions": 12, "vocab_size": 257, "n_layer": 2, "n_head": 2, "n_embd": 16, "eos_token_id": 256}
    assert read_json("hf/config.json").items() >= {**sizes, "dtype": np.dtype(dtype).name}.items()
    assert read_json("hf/generation_config.json")["max_length"] == 12
    assert len({path.stat().st_mode for path in Path("hf").iterdir()}) == 1


def test_a_byte_level_model_gets_a_tokenizer_of_bytes(tool, spec):
    Path("model.bin").write_bytes(MODEL)
    write_json("tokenizer.json", spec)  # Some other model's.
    tool.run("export model.bin -o hf")
    text = prose(0, 50) + "".join(map(chr, range(256)))
    assert encode_whole(read_json("hf/tokenizer.json"), text + "<|endoftext|>") == [*text.encode(), 256]
    tool.run("import hf -o back/model.bin")
    assert {path.name: path.read_bytes() for path in Path("back").iterdir()} == {"model.bin": MODEL}


def test_import_then_export_loses_nothing_and_recovers_the_merges(tool, spec):
    tensors = random_tensors(V=297)
    write_checkpoint("source", tensors, spec)
    tool.run("import source -o run/model_00000000.bin")
    assert not Path("run/tokenizer.json").exists()
    tool.run("export run -o hf")
    assert contents(load_file("hf/model.safetensors")) == contents(tensors)
    assert read_json("hf/tokenizer.json")["model"] == spec["model"]


def test_a_run_s_tokenizer_json_is_kept_and_a_doubt_is_not_guessed_at(tool, spec):
    write_checkpoint("source", random_tensors(V=300), spec)
    tool.run("import source -o run/model_00000000.bin")
    spec["normalizer"] = {"type": "NFC"}
    write_json("run/tokenizer.json", spec)
    tool.refuses("export run -o hf", "'run/tokenizer.json' and 'run/gpt2_tokenizer.bin' differ")
    Path("run/gpt2_tokenizer.bin").unlink()
    tool.run("export run -o hf")
    assert read_json("hf/tokenizer.json") == spec


def test_the_newest_finished_model_is_chosen(tool):
    Path("run").mkdir()
    tool.refuses("export run -o hf", "has no model_<step>.bin")
    for step in (5, 10, 20):
        Path(f"run/model_{step:08d}.bin").write_bytes(MODEL)
    assert "model_00000020.bin" in tool.run("export run -o a").out
    for step in (5, 10, 30):
        Path(f"run/DONE_{step:08d}").touch()
    assert "model_00000010.bin" in tool.run("export run -o b").out


def test_shards_come_back_whole_and_never_mix_with_an_earlier_export(tool):
    model = model_bytes(random_tensors(V=257, C=128, L=3), 384)
    Path("model.bin").write_bytes(model)
    tool.run("export model.bin -o hf --shard-mib 1")
    assert len(set(read_json("hf/model.safetensors.index.json")["weight_map"].values())) == 3
    tool.run("import hf -o back.bin")
    assert Path("back.bin").read_bytes() == model
    Path("hf/README.md").write_text("a model card")
    tool.refuses("export model.bin -o hf", "is not empty", "--force")
    tool.refuses("export model.bin -o . --force", "a folder of its own")
    tool.run("export model.bin -o hf --force --dtype bf16")
    assert [path.name for path in Path("hf").glob("model*")] == ["model.safetensors"]
    assert load_file("hf/model.safetensors")["transformer.ln_f.bias"].dtype == BF16
    assert Path("hf/README.md").exists()


def test_an_unknown_vocabulary_exports_without_a_tokenizer_and_says_so(tool):
    Path("model.bin").write_bytes(model_bytes(random_tensors(V=100), 128))
    assert "--tokenizer" in tool.run("export model.bin -o hf").err
    assert sorted(path.name for path in Path("hf").iterdir()) == ["config.json", "model.safetensors"]


@pytest.mark.parametrize(
    ("data", "phrase"),
    [
        (MODEL[:-4], f"has {len(MODEL) - 4:,} bytes"),
        (MODEL[:100], "is truncated"),
        (MODEL[:-4] + np.float32("inf").tobytes(), "ln_f.bias in 'model.bin' holds NaN or infinity"),
        (header(20240326, 4), "version 4"),
        (header(20240326, 3, 12, 257, -1, 2, 16, 384), "the number of layers is -1"),
        (header(20240326, 3, 12, 257, 2, 2, 16, 256), "the padded vocabulary is 256"),
        (header(20240527, 1), "is a training state file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (b"<!DOCTYPE html>", "a web page"),
        (b"", "is empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_model_is_named(tool, data, phrase):
    Path("model.bin").write_bytes(data)
    tool.refuses("export model.bin -o hf", "'model.bin'", phrase)


def test_a_checkpoint_s_checksums_are_verified(tool):
    shutil.copytree(PACKAGE.parent / "test/fixtures/checkpoint_v1", "run")
    assert "cannot be verified" not in tool.run("export run -o good").err
    model = Path("run/model_00000003.bin")
    data = bytearray(model.read_bytes())
    data[5000] ^= 1
    model.write_bytes(data)
    tool.refuses("export run -o bad", "model_00000003.bin' is damaged")


def write_run(folder, done, unfinished=()):
    Path(folder).mkdir()
    for step in (*done, *unfinished):
        Path(f"{folder}/model_{step:08d}.bin").write_bytes(MODEL)
    for step in done:
        Path(f"{folder}/DONE_{step:08d}").touch()


def exported_from(tool, name):
    return re.search(r"fp32, from (.*)", tool.run(f"export {name} -o hf --force").out)[1]


def test_a_step_of_a_run(tool):
    write_run("a@b", done=(5, 10), unfinished=(20,))
    assert exported_from(tool, "a@b") == "a@b/model_00000010.bin"
    assert exported_from(tool, "a@b/@005") == "a@b/model_00000005.bin"
    assert exported_from(tool, "a@b@20") == "a@b/model_00000020.bin"
    for step in ("7", "-5", "last", ""):
        tool.refuses(f"export a@b@{step} -o new", f"the run 'a@b' has no step '{step}'", "its steps: 5, 10, 20")
    tool.refuses("export a@5 -o new", "'a' is not a folder")
    write_run("a@b@5", done=(1,))
    assert exported_from(tool, "a@b@5") == "a@b@5/model_00000001.bin"


def test_the_best_step_of_a_run(tool):
    write_run("run", done=(1, 2, 3, 4, 5), unfinished=(6,))
    tool.refuses("export run@best -o hf", "no validation loss", "1, 2, 3, 4, 5, 6")
    Path("run/main.log").write_text("s:1 tel:-nan\ns:2 tel:3.0000\ns:3 tel:2.0000\ns:3 trl:0.1000 lr:0.1 norm:1\n")
    assert exported_from(tool, "run@best") == "run/model_00000003.bin"
    losses = [(1, None), (2, 0.5), (2, 3.0), (3, 2.00004), (4, 2.00001), (5, 2.00001), (6, 1.0), (7, 0.1)]
    write_jsonl("run/metrics.jsonl", [{"step": step, "val_loss": loss} for step, loss in losses])
    assert exported_from(tool, "run@best") == "run/model_00000004.bin"
    Path("run/model_00000004.bin").unlink()
    tool.refuses("export run@best -o hf", "step 4, which was not kept", "--keep-best 1", "1, 2, 3, 5, 6")


def write_state(path, *settings):
    checksums = {"model.header_checksum": MODEL[:1024], "model.checksums": MODEL[1024:]}
    entries = [
        *(f"setting={flag}" for flag in settings),
        *(f"{k}={xxh3_64_hexdigest(v)}" for k, v in checksums.items()),
    ]
    manifest = "".join(f"{entry}\0" for entry in entries).encode()
    unsealed = header(20261225, 1, 1024, 0, len(manifest)) + manifest
    Path(path).write_bytes(unsealed[:24] + xxh3_64_digest(unsealed)[::-1] + unsealed[32:])


def test_the_config_states_the_dropout_that_was_used(tool):
    write_run("run", done=(2, 3), unfinished=(1, 4))
    write_state("run/state_00000002_00000.bin", "--dropout=0.25", "--lr=0.5")
    write_state("run/state_00000003_00000.bin", "--lr=0.5")
    for step, dropout in {1: 0.25, 2: 0.25, 3: 0, 4: 0}.items():
        exported_from(tool, f"run@{step}")
        config = read_json("hf/config.json")
        assert [config[f"{place}_pdrop"] for place in ("embd", "resid", "attn")] == [dropout, dropout, 0]


def test_force_removes_a_chat_template_that_would_win_over_ours(tool):
    Path("model.bin").write_bytes(MODEL)
    Path("hf").mkdir()
    Path("hf/chat_template.jinja").write_text("another")
    tool.run("export model.bin -o hf --force")
    assert not Path("hf/chat_template.jinja").exists()
    assert "Assistant:" in read_json("hf/tokenizer_config.json")["chat_template"]
