"""--dpo against the loss as TRL defines it, in PyTorch."""

import numpy as np
import pytest
from harness import records_alone, train
from test_dpo import BETA, TRAIN, words_of
from test_reference_llama import CPU, EMULATED, RATE, STEPS, assert_same_run, make_tiny

pytestmark = pytest.mark.reference


def pytorch_run(model):
    import torch

    inputs, labels = records_alone(TRAIN)
    answered = (labels >= 0).any(1)
    inputs, labels = torch.tensor(inputs[answered]), torch.tensor(labels[answered])

    def log_ratios():
        losses = torch.nn.functional.cross_entropy(model(inputs).logits.transpose(1, 2), labels, reduction="none")
        chosen, rejected = -losses.sum(1).reshape(-1, 2).T
        return chosen - rejected

    reference = log_ratios().detach()
    optimizer = torch.optim.AdamW(model.parameters(), RATE, betas=(0.9, 0.95), eps=1e-6, weight_decay=0)
    losses, norms = [], []
    for _ in range(STEPS):
        optimizer.zero_grad()
        loss = -torch.nn.functional.logsigmoid(BETA * (log_ratios() - reference)).mean()
        loss.backward()
        norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 1).item())
        optimizer.step()
        losses.append(loss.item())
    return losses, norms


def test_ten_steps_of_adamw():
    theirs = pytorch_run(make_tiny("qwen2"))
    assert theirs[0][-1] < np.log(2) / 2
    step = f"-d {32 * len(words_of(TRAIN))} -l {RATE} -u 0 -q 1 --epsilon 1e-6"
    run = f"-e tiny -i {TRAIN} --dpo {BETA} {step} -v 0 -f 0"
    assert_same_run(train(f"{run} -x {STEPS}", CPU), theirs)
    assert_same_run(train(f"{run} -x 2", EMULATED), theirs)
