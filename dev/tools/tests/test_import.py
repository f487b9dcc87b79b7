"""Hugging Face folders to model files."""

import pickle
import sys
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from gpt2tool import console
from harness import BF16, added_token, model_bytes, random_tensors, write_checkpoint, write_json

TENSORS = random_tensors(V=297)
IMPORT = "import hf -o model.bin"


@pytest.mark.parametrize(
    ("stored", "flags", "written"),
    [
        (np.float32, "", np.float32),
        (np.float32, "--dtype bf16", BF16),
        (BF16, "", BF16),
        (BF16, "--dtype fp32", np.float32),
        (np.float16, "", np.float32),
    ],
)
def test_the_file_has_llm_c_s_layout(tool, spec, stored, flags, written):
    tensors = {name: values.astype(stored) for name, values in TENSORS.items()}
    write_checkpoint("hf", tensors, spec)
    tool.run(f"import hf -o a/b/model.bin {flags}")
    assert Path("a/b/model.bin").read_bytes() == model_bytes(tensors, 384, written)
    assert sorted(path.name for path in Path("a/b").iterdir()) == ["gpt2_tokenizer.bin", "model.bin"]


def test_bf16_rounds_ties_to_even(tool):
    bits = np.array([0x3F808000, 0x3F818000, 0x3F808001, 0x3F817FFF] * 4, np.uint32)
    write_checkpoint("hf", {**TENSORS, "ln_f.bias": bits.view(np.float32)})
    tool.run(f"{IMPORT} --dtype bf16")
    assert np.fromfile("model.bin", "<u2")[-4:].tolist() == [0x3F80, 0x3F82, 0x3F81, 0x3F81]


def test_shards_are_read_in_turn(tool, monkeypatch):
    monkeypatch.setattr(console, "SECONDS_BETWEEN_LOG_LINES", 0)
    (write_checkpoint("hf", TENSORS) / "model.safetensors").unlink()
    file_of = {name: f"part{index % 3}.safetensors" for index, name in enumerate(TENSORS)}
    for file in set(file_of.values()):
        save_file({name: TENSORS[name] for name in TENSORS if file_of[name] == file}, f"hf/{file}")
    write_json("hf/model.safetensors.index.json", {"weight_map": file_of})
    labels = [line.split(":")[0] for line in tool.run(IMPORT).err.splitlines() if line.startswith("shard")]
    assert labels == ["shard 1/3"] * 10 + ["shard 2/3"] * 9 + ["shard 3/3"] * 9
    assert Path("model.bin").read_bytes() == model_bytes(TENSORS, 384)
    Path("hf/part1.safetensors").unlink()
    tool.refuses(IMPORT, "'hf/part1.safetensors' is in the index and does not exist")


@pytest.mark.parametrize("keeps_wte", [True, False])
def test_prefixes_masks_and_a_tied_head_are_understood(tool, keeps_wte):
    stored = {f"transformer.{name}": values for name, values in TENSORS.items() if keeps_wte or "wte" not in name}
    stored |= {"lm_head.weight": TENSORS["wte.weight"], "transformer.h.0.attn.bias": np.ones((1, 1, 12, 12), bool)}
    write_checkpoint("hf", TENSORS, stored=stored)
    tool.run(IMPORT)
    assert Path("model.bin").read_bytes() == model_bytes(TENSORS, 384)


def test_vocab_and_merges_serve_for_a_tokenizer_json(tool, spec):
    write_checkpoint("hf", TENSORS, spec)
    tool.run(IMPORT)
    Path("hf/tokenizer.json").unlink()
    write_json("hf/vocab.json", spec["model"]["vocab"])
    Path("hf/merges.txt").write_bytes("\r\n".join(["#version: 0.2", *map(" ".join, spec["model"]["merges"])]).encode())
    tool.run("import hf -o old/model.bin")
    assert Path("old/gpt2_tokenizer.bin").read_bytes() == Path("gpt2_tokenizer.bin").read_bytes()


@pytest.mark.parametrize(
    ("settings", "phrase"),
    [
        ({"model_type": "llama"}, "model_type 'llama'"),
        ({"activation_function": "relu"}, "activation_function = 'relu'"),
        ({"layer_norm_epsilon": 1e-12}, "layer_norm_epsilon = 1e-12"),
        ({"scale_attn_by_inverse_layer_idx": True}, "scale_attn_by_inverse_layer_idx = True"),
        ({"n_inner": 32}, "n_inner = 32"),
        ({"n_head": 4}, "the head size is 16 / 4 = 4"),
        ({"n_head": 0}, "the number of heads is 0"),
        ({"n_layer": "2"}, "n_layer = '2'"),
        ({"n_layer": 10**9}, "the number of layers is 1000000000"),
        ({"n_layer": 3}, "lacks h.2.ln_1.weight"),
        ({"n_layer": 1}, "is no part of gpt2:l1"),
        ({"vocab_size": 300}, "has the shape (297, 16), and config.json implies (300, 16)"),
    ],
)
def test_a_model_that_the_trainer_would_compute_differently_is_refused(tool, settings, phrase):
    write_checkpoint("hf", TENSORS, **settings)
    tool.refuses(IMPORT, phrase)


@pytest.mark.parametrize(
    ("name", "values", "phrase"),
    [
        ("lm_head.weight", TENSORS["wte.weight"] + 1, "differs from wte.weight"),
        ("ln_f.bias", np.full(16, np.nan, np.float32), "holds NaN or infinity"),
        ("ln_f.bias", np.full(16, np.finfo(np.float32).max), "holds NaN or infinity as bf16"),
        ("ln_f.bias", np.zeros(16, np.int8), "is I8"),
    ],
)
def test_a_bad_tensor_is_named_and_the_old_file_stays(tool, spec, name, values, phrase):
    Path("model.bin").write_text("an earlier model")
    write_checkpoint("hf", TENSORS, spec, stored={**TENSORS, name: values})
    tool.refuses(f"{IMPORT} --dtype bf16", f"{name} in 'hf/model.safetensors' {phrase}")


def test_missing_and_damaged_files_are_named(tool, spec):
    tool.refuses("import ./hf -o model.bin", "'./hf' does not exist")
    weights = write_checkpoint("hf", random_tensors(V=280), spec) / "model.safetensors"
    tool.refuses(IMPORT, "has 297 tokens, and the model's vocabulary is 280")
    weights.write_bytes(weights.read_bytes()[:-1])
    tool.refuses(IMPORT, "'hf/model.safetensors' is truncated")
    weights.unlink()
    tool.refuses(IMPORT, "has neither model.safetensors nor")


def test_a_config_is_read_as_transformers_reads_it(tool):
    aliases = {"num_attention_heads": 2, "hidden_size": 16, "num_hidden_layers": 2, "max_position_embeddings": 12}
    write_checkpoint("hf", TENSORS)
    settings = {"model_type": "gpt2", "vocab_size": 297, "n_head": 1, "activation_function": "gelu_python_tanh"}
    write_json("hf/config.json", settings | aliases)
    tool.run("import hf/model.safetensors -o model.bin")
    assert Path("model.bin").read_bytes() == model_bytes(TENSORS, 384)


@pytest.mark.parametrize("form", ["tokenizer.json", "added_tokens.json"])
def test_added_tokens_grow_the_embedding_at_its_mean(tool, spec, form):
    write_checkpoint("hf", TENSORS, spec)
    added = {"<|startoftext|>": 297, "<|pad|>": 298}
    Path("new").mkdir()
    if form == "tokenizer.json":
        spec["added_tokens"] += [added_token(*token) for token in added.items()]
        write_json("new/tokenizer.json", spec)
    else:
        write_json("new/vocab.json", spec["model"]["vocab"])
        Path("new/merges.txt").write_text("\n".join(map(" ".join, spec["model"]["merges"])), "utf-8")
        write_json("new/added_tokens.json", added)
    assert "grows from 297 to 299 rows" in tool.run(f"{IMPORT} --tokenizer new").err
    mean = TENSORS["wte.weight"].mean(axis=0, dtype=np.float64)
    grown = {**TENSORS, "wte.weight": np.vstack([TENSORS["wte.weight"], mean, mean])}
    assert Path("model.bin").read_bytes() == model_bytes(grown, 384)


def test_a_tokenizer_that_renumbers_the_model_s_tokens_does_not_grow_it(tool, spec):
    write_checkpoint("hf", TENSORS, spec)
    vocabulary = spec["model"]["vocab"]
    vocabulary["a"], vocabulary["b"] = vocabulary["b"], vocabulary["a"]
    spec["added_tokens"].append(added_token("<|pad|>", 297))
    tool.refuses(f"{IMPORT} --tokenizer {write_json('t.json', spec)}", "has 298 tokens")


def test_a_pytorch_file_says_what_it_needs(tool, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    Path("ckpt.pt").write_bytes(b"PK")
    tool.refuses("import ckpt.pt -o model.bin", "'ckpt.pt' needs PyTorch", "pip install")
    Path("old.pt").write_bytes(pickle.dumps({}))
    tool.refuses("import old.pt -o model.bin", "'old.pt' is a bare pickle", "safetensors")
