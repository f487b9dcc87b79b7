"""The Llama story against transformers, on tiny random models of each family with odd shapes."""

import json
from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, assert_close, random_tokens, records_alone, train, write_shard
from ranks import train_on

pytestmark = pytest.mark.reference

CPU, EMULATED = "cpu/train_llama", "emulated-fp32/train_llama"
ROWS, T, STEPS, RATE, V = 3, 21, 10, 1e-3, 259
RUN = f"-e tiny -j batch.bin -a 1 -t {T} -b {ROWS} -l {RATE} -c 0.1 --epsilon 1e-6 -x {STEPS} -v 0 -s 0 -f 0"
LLAMA3_ROPE = {"rope_type": "llama3", "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}

FAMILIES = {
    "llama": ("llama", {"tie_word_embeddings": True, "pad_token_id": 121, "rms_norm_eps": 1e-2}),
    "llama3": ("llama", {"rope_parameters": {**LLAMA3_ROPE, "original_max_position_embeddings": 16, "rope_theta": 50}}),
    "biases": (
        "llama",
        {
            "attention_bias": True,
            "mlp_bias": True,
            "num_key_value_heads": 6,
            "rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 100.0},
        },
    ),
    "qwen2": ("qwen2", {}),
    "qwen3": ("qwen3", {"head_dim": 24, "num_key_value_heads": 1}),
    "mistral": ("mistral", {"sliding_window": 32, "head_dim": 16}),
}


def make_tiny(name, dtype="float32", **saving):
    """Saves it in tiny/. Its gains and biases are random too."""
    import torch
    from transformers import AutoConfig, AutoModelForCausalLM

    family, settings = FAMILIES[name]
    sizes = {"vocab_size": V, "hidden_size": 48, "intermediate_size": 40, "num_hidden_layers": 2}
    heads = {"num_attention_heads": 6, "num_key_value_heads": 2, "max_position_embeddings": 64}
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **{**sizes, **heads, **settings}))
    with torch.no_grad():
        for tensor in model.parameters():
            tensor += 0.1 * torch.randn_like(tensor)
    model.to(getattr(torch, dtype)).save_pretrained("tiny", **saving)
    return AutoModelForCausalLM.from_pretrained("tiny", dtype=torch.float32)


def plain_batch():
    tokens = random_tokens(ROWS * T + 1, V)
    tokens[5] = 121
    write_shard("batch.bin", tokens)
    return tokens[:-1].reshape(ROWS, T), tokens[1:].reshape(ROWS, T)


def pytorch_run(model, batch, steps=STEPS):
    import torch

    inputs, labels = map(torch.tensor, batch)
    trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
    groups = [{"params": [p for p in trained if p.dim() == rank], "weight_decay": 0.1 * (rank - 1)} for rank in (1, 2)]
    optimizer = torch.optim.AdamW(groups, RATE, betas=(0.9, 0.95), eps=1e-6)
    losses, norms = [], []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(inputs).logits.flatten(0, 1), labels.flatten())
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(trained, 1).item())
        optimizer.step()
        losses.append(loss.item())
    return losses, norms


def assert_same_run(run, theirs):
    assert_close(run.losses, theirs[0][: len(run.losses)], 2e-5)
    assert_close(run.norms, theirs[1][: len(run.losses)], 2e-4)  # they are printed with four decimals


@pytest.mark.parametrize("name", FAMILIES)
def test_ten_steps_of_adamw(name):
    theirs = pytorch_run(make_tiny(name), plain_batch())
    assert_same_run(train(f"{RUN} -r 3", CPU), theirs)
    assert_same_run(train(f"{RUN} -x 2", EMULATED), theirs)


def test_an_untied_head_on_three_ranks():
    theirs = pytorch_run(make_tiny("qwen3"), plain_batch())
    assert_same_run(train_on(3, f"{RUN} -b 1 -z 2", CPU), theirs)


def test_packed_records():
    shard = ROOT / "dev/test/fixtures/masked_v2/data_train_000001.bin"
    theirs = pytorch_run(make_tiny("qwen2"), records_alone(shard), steps=3)
    assert_same_run(train(f"{RUN} -j {shard} -t 32 -b 6 -x 3", CPU), theirs)


@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
def test_shards_in_each_dtype(dtype):
    theirs = pytorch_run(make_tiny("qwen2", dtype, max_shard_size="20KB"), plain_batch(), steps=1)
    assert len(list(Path("tiny").glob("*.safetensors"))) > 3
    assert_same_run(train(f"{RUN} -x 1", CPU), theirs)
    assert_close(train(f"{RUN} -x 1", "cpu-bf16/train_llama").losses, theirs[0], relative=2**-8)


def test_the_config_as_transformers_4_wrote_it():
    theirs = pytorch_run(make_tiny("llama3"), plain_batch(), steps=1)
    config = json.loads(Path("tiny/config.json").read_text())
    config["rope_scaling"] = config.pop("rope_parameters")
    config["rope_theta"] = config["rope_scaling"].pop("rope_theta")
    Path("tiny/config.json").write_text(json.dumps(config))
    assert_same_run(train(f"{RUN} -x 1", CPU), theirs)


@pytest.mark.parametrize("build", [CPU, EMULATED])
def test_generation_gives_transformers_logits(build):
    import torch

    model = make_tiny("qwen3")
    flags = "--prompt '' --temperature 0 --max-tokens 12 --keep-going -f 0 --logits logits.bin"
    train(f"generate -e tiny {flags}", build)
    ours = np.fromfile("logits.bin", "<f4").reshape(12, V)
    with torch.no_grad():
        theirs = model(torch.tensor([[V - 1, *ours.argmax(1)[:-1]]])).logits[0]
    assert_close(ours, theirs.numpy(), 1e-4)
