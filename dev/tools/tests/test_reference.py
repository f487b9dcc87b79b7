"""Outside proof, from transformers and the real GPT-2."""

import filecmp
from pathlib import Path

import pytest

from harness import (
    EOT,
    PACKAGE,
    SHARED_DATA,
    needs_shared_data,
    prose,
    read_shard,
    read_shards,
    write_json,
    write_jsonl,
)

pytestmark = pytest.mark.reference

GPT2 = "openai-community/gpt2"
LLM_C_RUN = PACKAGE.parent / "test" / "fixtures" / "tiny"
TEXT = prose(5, 20_000)


def load_model(source):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(source, dtype="auto", output_loading_info=True)
    assert source == GPT2 or not any(report.values())
    return model.eval()


def load_tokenizer(source):
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(source)


def assert_same_weights(model, expected):
    import torch

    ours, theirs = model.state_dict(), expected.state_dict()
    assert ours.keys() == theirs.keys()
    assert [
        name for name in ours if ours[name].dtype != theirs[name].dtype or not torch.equal(ours[name], theirs[name])
    ] == []


def test_gpt2_survives_import_and_export(tool):
    tool.run(f"import {GPT2} -o gpt2_124M.bin")
    assert Path("gpt2_124M.bin").stat().st_size == 497_904_640
    tool.run("export gpt2_124M.bin -o hf")
    model, tokenizer = load_model("hf"), load_tokenizer("hf")
    original, original_tokenizer = load_model(GPT2), load_tokenizer(GPT2)
    assert_same_weights(model, original)
    assert tokenizer(TEXT + EOT).input_ids == original_tokenizer(TEXT + EOT).input_ids
    prompt = tokenizer("The capital of France is", return_tensors="pt")
    ours, theirs = (m.generate(**prompt, max_new_tokens=8, do_sample=False).tolist() for m in (model, original))
    assert ours == theirs
    tool.run("import hf -o back/model.bin")
    assert filecmp.cmp("back/model.bin", "gpt2_124M.bin", shallow=False)
    assert filecmp.cmp("back/gpt2_tokenizer.bin", "gpt2_tokenizer.bin", shallow=False)


def test_sharded_checkpoints_pass_both_ways_and_bf16_is_pytorch_s(tool, spec):
    import torch
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    model = GPT2LMHeadModel(GPT2Config(vocab_size=384, n_positions=32, n_embd=192, n_layer=3, n_head=8))
    model.save_pretrained("source", max_shard_size="1MB")
    spec["pre_tokenizer"]["add_prefix_space"] = True
    tool.run(f"import source -o run/model.bin --dtype bf16 --tokenizer {write_json('t.json', spec)}")
    tool.run("export run/model.bin -o hf --shard-mib 1")
    assert min(len(list(Path(folder).glob("*.safetensors"))) for folder in ("source", "hf")) > 1
    assert_same_weights(load_model("hf"), model.to(torch.bfloat16))
    Path("a.txt").write_text(TEXT, "utf-8")
    tool.run("prepare a.txt -o out --tokenizer run")
    assert read_shards("out") == [296, *load_tokenizer("hf")(TEXT).input_ids]


def test_transformers_finds_llm_c_s_loss_in_an_exported_byte_level_model(tool):
    import torch

    tool.run(f"export '{LLM_C_RUN / 'model.bin'}' -o hf")
    tokenizer = load_tokenizer("hf")
    assert tokenizer(TEXT + EOT).input_ids == [*TEXT.encode(), 256]
    assert tokenizer.decode(list(TEXT.encode())) == TEXT
    rows, length = 16, 32  # That run validated with -m 4 -b 4 -t 32.
    tokens = torch.tensor(read_shard(LLM_C_RUN / "val.bin")[: rows * length + 1])
    logits = load_model("hf")(tokens[:-1].view(rows, length)).logits
    loss = torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1:]).item()
    logged = float((LLM_C_RUN / "expected_main.log").read_text().split()[1].removeprefix("tel:"))
    assert loss == pytest.approx(logged, abs=1e-4)  # The log has four decimals.


@needs_shared_data
def test_tinyshakespeare_is_llm_c_s_byte_for_byte(tool):
    for _ in ("with the tokenizer from Hugging Face", "with the gpt2_tokenizer.bin that this left"):
        tool.run(f"prepare tinyshakespeare --from '{SHARED_DATA / 'tinyshakespeare.txt'}'")
        for name in ("tiny_shakespeare_train.bin", "tiny_shakespeare_val.bin"):
            assert Path("dev/data/tinyshakespeare", name).read_bytes() == (SHARED_DATA / name).read_bytes()
        assert Path("gpt2_tokenizer.bin").exists()


@needs_shared_data
def test_gpt2_s_public_cases(tool):
    texts = (SHARED_DATA / "ggml-vocab-gpt-2.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = (SHARED_DATA / "ggml-vocab-gpt-2.gguf.out").read_text().splitlines()
    assert len(texts) == len(lines) == 46
    write_jsonl("cases.jsonl", [{"text": text} for text in texts])
    tool.run("prepare cases.jsonl -o out --val-tokens 0")
    assert read_shards("out") == [int(token) for line in lines if line.strip() for token in (50256, *line.split())]
