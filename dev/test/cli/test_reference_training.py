"""Loss masks and the optimizer's controls, against transformers' GPT-2 and PyTorch's AdamW."""

from pathlib import Path

import numpy as np
import pytest
from harness import ROOT, assert_close, gpt2tool, random_masked_shard, random_tokens, records_alone, train, write_shard
from ranks import train_on
from test_reference import load, make_tiny

pytestmark = pytest.mark.reference

ROWS, T, STEPS, RATE = 8, 32, 6, 1e-3
RUN = f"-e model.bin -j batch.bin -a 1 -t {T} -d {ROWS * T} -l {RATE} -x {STEPS} -v 0 -s 0 -f 0"


@pytest.fixture
def model():
    gpt2tool(f"import {make_tiny()} -o model.bin")
    return load("tiny")[0].double()


def plain_batch():
    tokens = random_tokens(ROWS * T + 1)
    write_shard("batch.bin", tokens)
    return tokens[:-1].reshape(ROWS, T), tokens[1:].reshape(ROWS, T)


def pytorch_run(model, batch, beta1=0.9, beta2=0.95, epsilon=1e-8, clip=1.0, rate=lambda step: RATE):
    import torch

    inputs, labels = map(torch.tensor, batch)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(beta1, beta2), eps=epsilon, weight_decay=0)
    losses, norms = [], []
    for step in range(STEPS):
        model.step, optimizer.param_groups[0]["lr"] = step, rate(step)
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(
            model(inputs).logits.flatten(0, 1), labels.flatten(), ignore_index=-100
        )
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), clip or np.inf).item())
        optimizer.step()
        losses.append(loss.item())
    return losses, norms


def assert_same_run(run, theirs):
    assert_close(run.losses, theirs[0], 1e-5)
    assert_close(run.norms, theirs[1], 2e-4)  # they are printed with four decimals


def test_the_loss_is_the_mean_over_the_steps_targets(model):
    """With few targets, some gradients are near 1e-8, and AdamW's default epsilon would magnify their rounding."""
    theirs = pytorch_run(model, random_masked_shard("batch.bin", ROWS, T), epsilon=1e-6)
    for ranks, flags in (1, "-b 8"), (1, "-b 1"), (3, "-z 1"):
        assert_same_run(train_on(ranks, f"{RUN} --epsilon 1e-6 {flags}"), theirs)
    assert_same_run(train(f"{RUN} --epsilon 1e-6 -b 4 -x 2", "emulated-fp32"), [values[:2] for values in theirs])


def test_packed_records_follow_transformers_on_each_record_alone(model):
    shard = ROOT / "dev/test/fixtures/masked_v2/data_train_000001.bin"
    Path("gpt2_tokenizer.bin").unlink()  # the shard holds bytes, which the imported tokenizer did not make
    theirs = pytorch_run(model, records_alone(shard), epsilon=1e-6)
    flags = f"{RUN} -j {shard} -d {6 * T} --epsilon 1e-6"
    assert_same_run(train(f"{flags} -b 2", "cpu"), theirs)
    assert_same_run(train(f"{flags} -b 6 -x 2", "emulated-fp32"), [values[:2] for values in theirs])


@pytest.mark.parametrize(
    "controls",
    [{"beta1": 0.5}, {"beta2": 0.5}, {"epsilon": 1e-3}, {"clip": 0}, {"clip": 0.01, "epsilon": 1e-5}],
    ids=str,
)
def test_adamws_controls(model, controls):
    theirs = pytorch_run(model, plain_batch(), **controls)
    flags = " ".join(f"--{name} {value}" for name, value in controls.items())
    assert_same_run(train(f"{RUN} {flags}", "cpu"), theirs)
    assert abs(train(RUN, "cpu").losses[-1] - theirs[0][-1]) > 1e-4


def test_a_cooldown_of_half_the_run(model):
    def rate(step):
        return RATE * (1 - (max(step - 3, 0) / 3) ** 0.5)

    theirs = pytorch_run(model, plain_batch(), rate=rate)
    assert_same_run(train(f"{RUN} -k wsd -q 0 --cooldown 0.5", "cpu"), theirs)


def combined(key, *parts):
    """RoundingKey::with, on an array of keys."""
    for part in parts:
        key = key + (np.atleast_1d(part).astype("u8") + 1) * 0x9E3779B97F4A7C15
        key = (key ^ key >> 30) * 0xBF58476D1CE4E5B9
        key = (key ^ key >> 27) * 0x94D049BB133111EB
        key = key ^ key >> 31
    return key


def test_dropout_is_that_of_transformers_with_our_masks(model):
    import torch

    def apply_mask(place):
        def hook(module, inputs, x):
            noise = combined(0, 42, model.step, 5, place, np.arange(x.numel() // 4)).view("<u2")
            return x * torch.tensor(noise >= 2**14).view(x.shape) / 0.75

        return hook

    blocks = model.transformer.h
    places = [model.transformer.drop, *(module for h in blocks for module in (h.attn.resid_dropout, h.mlp.dropout))]
    for place, module in enumerate(places):
        module.register_forward_hook(apply_mask(place))
    theirs = pytorch_run(model, plain_batch())
    for ranks, flags in (1, "-b 8"), (1, "-b 1 -r 3"), (2, "-b 2"):
        assert_same_run(train_on(ranks, f"{RUN} --dropout 0.25 {flags}"), theirs)
