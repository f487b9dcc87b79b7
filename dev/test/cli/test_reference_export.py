"""Exports of Llama-family and LoRA runs, in transformers and PEFT."""

import json
import os
import shlex
from pathlib import Path

import numpy as np
import open_models
import pytest
from harness import ROOT, assert_close, gpt2tool, train
from open_models import chat
from test_model_files import export
from test_reference import make_tiny as make_tiny_gpt2
from test_reference_llama import CPU, FAMILIES, RUN, assert_same_run, make_tiny, plain_batch, pytorch_run

pytestmark = pytest.mark.reference

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"


def load(folder):
    from transformers import AutoModelForCausalLM

    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype="float32", output_loading_info=True)
    assert not any(report.values())
    return model


def their_loss(model, batch):
    return pytorch_run(model.requires_grad_(), batch, steps=1)[0]


def our_loss(run, program):
    return [json.loads(train(f"eval -e {run} -j batch.bin -t 21 --json", program).out)["loss"]]


def assert_same_reply(ours, folder, question, tokens, tolerance):
    """Returns the reply, which must be the same to its end, logits and all."""
    from transformers import AutoTokenizer

    model, tokenizer = load(folder), AutoTokenizer.from_pretrained(folder)
    prompt = tokenizer.apply_chat_template(
        chat(question), add_generation_prompt=True, return_dict=True, return_tensors="pt"
    )
    theirs = model.generate(
        **prompt, max_new_tokens=tokens, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    flags = f"--chat --prompt {shlex.quote(question)} --max-tokens {tokens} --temperature 0 --logits ours.f32 -f 0"
    text = train(f"generate -e {ours} {flags}", CPU).out
    assert_close(np.fromfile("ours.f32", "<f4"), np.concatenate(theirs.logits).ravel(), tolerance)
    reply = tokenizer.decode(theirs.sequences[0, prompt.input_ids.shape[1] :], skip_special_tokens=True)
    assert text.strip() == reply.strip()
    return reply


@pytest.mark.parametrize("name", FAMILIES)
def test_a_tuned_model_has_our_logits_under_either_spelling_of_its_config(name):
    import torch

    make_tiny(name)
    plain_batch()
    train(f"{RUN} -x 2 -l 0.03 -o run", CPU)
    train("generate -e run --prompt '' --temperature 0 --max-tokens 12 --keep-going -f 0 --logits ours.f32", CPU)
    ours = np.fromfile("ours.f32", "<f4").reshape(12, -1)
    export("run -o exported")
    config = json.loads(Path("exported/config.json").read_text())
    for ignored in [], ["rope_parameters", "dtype"]:
        Path("exported/config.json").write_text(json.dumps({k: v for k, v in config.items() if k not in ignored}))
        theirs = load("exported")(torch.tensor([[ours.shape[1] - 1, *ours.argmax(1)[:-1]]])).logits[0]
        assert_close(ours, theirs.detach().numpy(), 1e-4)


def test_a_model_that_the_recipe_trained_has_our_loss():
    batch = plain_batch()
    run = train("-e fast:l2,c32,h2,t21,v259 -j batch.bin -a 1 -b 3 -x 10 -v 0 -s 0 -o run", CPU)
    export("run -o exported")
    assert our_loss("run", CPU)[0] < run.losses[0] - 1
    assert_close(our_loss("run", CPU), their_loss(load("exported"), batch), 2e-5)


@pytest.mark.parametrize(("family", "tokenizer"), [("llama", "llama3"), ("qwen2", "qwen_base"), ("qwen2", "smollm2")])
def test_the_template_and_the_stop_tokens_come_along(family, tokenizer):
    open_models.write_folder(tokenizer)
    open_models.write_jsonl("chats.jsonl", [{"messages": chat("the fox", "quick brown")}])
    gpt2tool(f"prepare chats.jsonl --tokenizer {tokenizer} --seq-len 128 --val-tokens 0 -o shards")
    data = "-i shards/data_train_000001.bin -j shards/data_train_000001.bin"
    train(f"-e {family}:l1,c32,h2,f32,t128,v400 {data} -b 1 -x 100 -l 0.01 -v 0 -s 0 -o run", CPU)
    export("run -o exported")
    assert assert_same_reply("run", "exported", "the fox", 20, 1e-4) == "quick brown"


@pytest.mark.parametrize("story", ["train_gpt2", "train_llama"])
def test_lora_is_pefts(story):
    from peft import AutoPeftModelForCausalLM, PeftModel

    program, batch, base = f"cpu/{story}", plain_batch(), "tiny"
    if story == "train_gpt2":
        gpt2tool(f"import {make_tiny_gpt2()} -o gpt2/model.bin")
        base = "gpt2/model.bin"
    else:
        make_tiny("qwen2")
    flags = f"{RUN} -e {base} --lora 3 --lora-alpha 5 -k constant -u 0"
    train(f"-e {base} --lora 3 --lora-alpha 5 --init-only -o drawn", program)
    export("drawn --adapter -o first")
    run = train(f"{flags} -o run", program)
    assert_same_run(run, pytorch_run(PeftModel.from_pretrained(load("tiny"), "first", is_trainable=True).eval(), batch))

    ours = our_loss("run", program)
    assert ours[0] < run.losses[0] - 0.01
    export("run --adapter -o adapter")
    export("run -o merged")
    assert_close(their_loss(PeftModel.from_pretrained(load("tiny"), "adapter"), batch), ours, 1e-4)
    assert_close(their_loss(load("merged"), batch), ours, 1e-4)
    if story == "train_llama":
        assert_close(
            their_loss(AutoPeftModelForCausalLM.from_pretrained(os.path.abspath("adapter")), batch), ours, 1e-4
        )


def test_the_real_smollm2_answers_as_in_transformers_before_and_after_tuning():
    from huggingface_hub import snapshot_download

    if os.environ.get("REFERENCE") == "tiny":
        pytest.skip(f"REFERENCE=tiny leaves out {SMOLLM2}")
    try:
        folder = snapshot_download(SMOLLM2, allow_patterns=["*.json", "model.safetensors"])
    except OSError as error:
        pytest.skip(f"{SMOLLM2} cannot be downloaded: {error}")
    question = "What is the capital of France?"
    assert "Paris" in assert_same_reply(folder, folder, question, 40, 1e-3)
    text = ROOT / "LICENSE"
    run = train(f"-e {folder} -i {text} -j {text} -b 1 -t 64 -x 3 -l 1e-4 -m 2 -s 0 -o run", CPU)
    assert run.val_losses[-1] < run.val_losses[0]
    export("run -o exported")
    assert "Paris" in assert_same_reply("run", "exported", question, 40, 1e-3)
