"""What is particular to the Llama story: its descriptors, and Hugging Face folders that cannot be used."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
from harness import TINY_DATA, refused, train

LLAMA = "cpu-checked/train_llama"
CONFIG = {
    "model_type": "llama",
    "vocab_size": 257,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "tie_word_embeddings": True,
}
LAYER = {
    **{f"{name}_layernorm": (16,) for name in ("input", "post_attention")},
    **{f"self_attn.{name}_proj": (rows, 16) for name, rows in zip("qkvo", (16, 8, 8, 16), strict=True)},
    **{"mlp.gate_proj": (24, 16), "mlp.up_proj": (24, 16), "mlp.down_proj": (16, 24)},
}
SHAPES = {
    "model.embed_tokens.weight": (257, 16),
    "model.norm.weight": (16,),
    **{f"model.layers.0.{name}.weight": shape for name, shape in LAYER.items()},
}
RUN = f"-e hub {TINY_DATA} -t 16 -x 1 -v 0 -s 0"


def write_folder(config=None, shapes=None, dtype="F32", folder="hub"):
    """A shape of None leaves that tensor out. Tensors of one size hold the same values."""
    entries, data = {}, b""
    for name, shape in {**SHAPES, **(shapes or {})}.items():
        if shape:
            values = np.random.default_rng(0).normal(0, 0.3, shape).astype("<f4").tobytes()
            entries[name] = {"dtype": dtype, "shape": shape, "data_offsets": [len(data), len(data) + len(values)]}
            data += values
    header = json.dumps(entries).encode()
    Path(folder).mkdir(exist_ok=True)
    Path(folder, "model.safetensors").write_bytes(struct.pack("<q", len(header)) + header + data)
    Path(folder, "config.json").write_text(json.dumps({**CONFIG, **(config or {})}))


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("smollm2:135m", 134_515_008),
        ("smollm2:360m", 361_821_120),
        ("smollm2:1.7b", 1_711_376_384),
        ("llama3:1b", 1_235_814_400),
        ("llama3:8b", 8_030_261_248),
        ("qwen2.5:0.5b", 494_032_768),
        ("qwen2.5:7b", 7_615_616_512),
        ("qwen3:0.6b", 596_049_920),
        ("mistral:7b", 7_248_023_552),
    ],
)
def test_named_sizes_have_the_published_parameter_counts(name, parameters):
    assert f"\n{parameters} parameters" in train(f"-e {name} --dry-run --device-memory 999", "cpu/train_llama").out


@pytest.mark.parametrize(
    ("flags", "offloads"),
    [("--device-memory 79", False), ("--device-memory 23", True), ("--device-memory 23 --lora 16 -t 2048", False)],
)
def test_llama3_8b_fits_one_card(flags, offloads):
    plan = train(f"-e llama3:8b -d 32768 --dry-run --host-memory 128 {flags}", "emulated-bf16/train_llama")
    assert ("using --offload" in plan.err) == offloads


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("model_type", "gemma"),
        ("hidden_act", "gelu"),
        ("attention_dropout", 0.1),
        ("partial_rotary_factor", 0.5),
        ("rope_scaling", {"type": "dynamic", "factor": 2}),
        ("rope_parameters", {"rope_type": "yarn"}),
        ("quantization_config", {"bits": 4}),
        ("hidden_size", "16"),
        ("num_attention_heads", 0),
        ("intermediate_size", None),
    ],
)
def test_a_config_that_cannot_be_computed_is_refused_by_its_key(key, value):
    write_folder({key: value})
    refused(RUN, "config.json", key, build=LLAMA)


def test_weights_that_do_not_fit_the_config():
    write_folder(shapes={"model.norm.weight": None})
    refused(RUN, "lack model.norm.weight", build=LLAMA)
    write_folder(shapes={"model.layers.0.self_attn.k_proj.weight": (16, 16)})
    refused(RUN, "k_proj", "(16, 16)", "(8, 16)", build=LLAMA)
    write_folder(shapes={"model.layers.0.self_attn.q_proj.bias": (16,)})
    refused(RUN, "q_proj.bias", "no place", build=LLAMA)
    write_folder(dtype="I8")
    refused(RUN, "quantised", build=LLAMA)
    write_folder(shapes={"lm_head.weight": (257, 16), "model.layers.0.self_attn.rotary_emb.inv_freq": (4,)})
    assert train(RUN, LLAMA).losses


def test_files_that_were_not_downloaded_whole():
    write_folder()
    weights = Path("hub/model.safetensors")
    whole = weights.read_bytes()
    weights.write_bytes(whole[:-1])
    refused(RUN, "model.safetensors", "truncated", str(len(whole)), build=LLAMA)
    weights.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n")
    refused(RUN, "model.safetensors", "LFS", build=LLAMA)
    weights.unlink()
    Path("hub/model.safetensors.index.json").write_text('{"weight_map": {"a": "model-00002.safetensors"}}')
    refused(RUN, "model-00002.safetensors", build=LLAMA)
    refused(f"{RUN} -e Some/Model-135M", "hf download Some/Model-135M", build=LLAMA)


def test_mistrals_context_ends_with_its_window():
    write_folder({"model_type": "mistral", "sliding_window": 8})
    refused(RUN, "-t 8 or less", status=2, build=LLAMA)


def test_each_trainer_refuses_the_others_models():
    write_folder()
    refused(RUN, "train_llama")
    train(f"{RUN} -o run", LLAMA)
    refused(f"{RUN} -e run", "model_00000001.bin", "llama model")
    refused("-o run -y 1", "llama model")
    refused(f"{RUN} -o hub", "own folder", status=2, build=LLAMA)


def test_the_weights_of_a_seed_are_the_same_on_any_number_of_threads():
    for threads in "13":
        train(f"-e qwen3:l3,c32,h4,kv2,f40,t16,v257 --init-only -o {threads}", LLAMA, env={"OMP_NUM_THREADS": threads})
    assert Path("1/model_00000000.bin").read_bytes() == Path("3/model_00000000.bin").read_bytes()
