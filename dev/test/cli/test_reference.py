"""Outside proof: transformers, on a tiny random model and on OpenAI's GPT-2."""

import json
import shlex
from pathlib import Path

import numpy as np
import pytest
from harness import assert_close, encode, gpt2tool, random_texts, random_tokens, shared_file, train, write_shard

pytestmark = pytest.mark.reference

GPT2 = "openai-community/gpt2"
PROMPT = "The quick brown fox, naïve as it's always been,"
OVERFIT = "-e model.bin -a 1 -b 1 -t 64 -d 256 -l 0.0001 -x 10 -v 0 -s 0 -f 0"


def load(source):
    from transformers import AutoModelForCausalLM, AutoTokenizer

    return AutoModelForCausalLM.from_pretrained(source).eval(), AutoTokenizer.from_pretrained(source)


def make_tiny():
    import torch
    from test_tokenizers import TOKENS, spec
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    ends = dict.fromkeys(["bos_token_id", "eos_token_id"], len(TOKENS) - 1)
    config = GPT2Config(
        vocab_size=len(TOKENS), n_positions=96, n_embd=72, n_layer=2, n_head=3, initializer_range=0.2, **ends
    )
    GPT2LMHeadModel(config).save_pretrained("tiny")
    Path("tiny/tokenizer.json").write_text(json.dumps(spec()))
    return "tiny"


@pytest.fixture(params=["tiny", pytest.param("gpt2", marks=pytest.mark.openai)])
def peer(request):
    source = make_tiny() if request.param == "tiny" else GPT2
    gpt2tool(f"import {source} -o model.bin")
    return load(source)


def test_logits_and_the_greedy_continuation(peer):
    model, tokenizer = peer
    prompt = tokenizer(PROMPT, return_tensors="pt")
    theirs = model.generate(
        **prompt, max_new_tokens=24, do_sample=False, output_logits=True, return_dict_in_generate=True
    )
    flags = f"--prompt {shlex.quote(PROMPT)} --max-tokens 24 --temperature 0 --logits out.f32"
    text = train(f"generate -e model.bin {flags}", "cpu").out
    logits = np.fromfile("out.f32", "<f4").reshape(-1, model.config.vocab_size)
    continuation = theirs.sequences[0, prompt.input_ids.shape[1] :].tolist()
    assert_close(logits, np.concatenate(theirs.logits), 1e-3)
    assert logits.argmax(1).tolist() == continuation
    if model.config.vocab_size == 50257:  # a random model's bytes are not text
        assert text == tokenizer.decode(continuation) + "\n"


def test_a_muon_step_on_a_tiny_model():
    import torch

    gpt2tool(f"import {make_tiny()} -o model.bin")
    model, _ = load("tiny")
    tokens = random_tokens(257, model.config.vocab_size).tolist()
    write_shard("batch.bin", tokens)
    logits = model(torch.tensor(tokens[:-1]).view(4, 64)).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1), torch.tensor(tokens[1:])).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    matrices = {name: p for name, p in model.named_parameters() if p.dim() == 2 and ".h." in name}
    before = {name: p.detach().clone() for name, p in matrices.items()}
    torch.optim.Muon(matrices.values(), lr=0.01, weight_decay=0.1, adjust_lr_fn="match_rms_adamw").step()

    train(f"{OVERFIT} -j batch.bin -x 1 -l 0.01 -c 0.1 --optimizer muon -o run", "cpu")
    gpt2tool("export run -o exported")
    ours = dict(load("exported")[0].named_parameters())
    # PyTorch rounds each of its fifteen products to BF16, and the quintic magnifies that several times.
    errors = [float(((ours[name] - p).norm() / (p - before[name]).norm()).detach()) for name, p in matrices.items()]
    print("relative errors:", errors)
    assert_close(errors, [0] * 8, 8 * 2**-8)


def test_ten_steps_and_the_exported_result(peer):
    import torch

    model, tokenizer = peer
    tokens = tokenizer(" ".join([PROMPT, *random_texts(30)])).input_ids[:257]
    write_shard("batch.bin", tokens)
    inputs, targets = torch.tensor(tokens[:-1]).view(4, 64), torch.tensor(tokens[1:])

    def loss_of(model):
        return torch.nn.functional.cross_entropy(model(inputs).logits.flatten(0, 1), targets)

    optimizer, losses = torch.optim.AdamW(model.parameters(), lr=1e-4, betas=(0.9, 0.95), weight_decay=0), []
    for _ in range(10):
        optimizer.zero_grad()
        (loss := loss_of(model)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        losses.append(loss.item())
    run = train(f"{OVERFIT} -j batch.bin -v 10 -m 4 -o run", "cpu")
    assert_close(run.losses, losses, 1e-3)
    gpt2tool("export run -o exported")
    assert_close([loss_of(load("exported")[0]).item()], run.val_losses[-1:], 1e-4)


@pytest.mark.openai
def test_llmcs_published_losses():
    gpt2tool(f"import {GPT2} -o model.bin")
    run = train(f"{OVERFIT} -j {shared_file('data/tiny_shakespeare_val.bin')}", "cpu")
    published = [5.270009, 4.060681, 3.320085, 2.717550, 2.181066, 1.653923, 1.168050, 0.736873, 0.401021, 0.187493]
    assert_close(run.losses, published, 1e-3)


@pytest.mark.parametrize("file", ["gpt2_tokenizer.bin", "tokenizer.json"])
@pytest.mark.openai
def test_the_encoder_with_gpt2s_vocabulary(file):
    gpt2tool(f"import {GPT2} -o model.bin")
    tokenizer = load(GPT2)[1]
    tokenizer.save_pretrained(".")
    texts = [*random_texts(2000), "thequickbrownfox" * 65_536]
    assert encode(file, texts) == tokenizer(texts, split_special_tokens=True).input_ids

    cases = shared_file("data/ggml-vocab-gpt-2.gguf.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = shared_file("data/ggml-vocab-gpt-2.gguf.out").read_text().splitlines()
    assert len(cases) == 46
    assert encode(file, cases) == [[int(token) for token in line.split()] for line in lines]
