"""The Llama family in transformers, with PEFT for LoRA: train_llama's peer. As a program, it times training steps."""

import argparse
import os
import time
from collections.abc import Iterator
from typing import Any

import torch
import transformers
from llama_shapes import CONFIGS
from torch import Tensor
from torch.nn import functional

PRECISIONS = {
    "fp32": "everything in FP32",
    "autocast": "FP32 weights under BF16 autocast",
    "bf16": "the same with weights and optimizer state in BF16, except that PEFT keeps adapters in FP32",
}


def build(name: str, dtype: torch.dtype = torch.float32, device: str = "cpu") -> Any:
    """With random weights, on which the speed does not depend."""
    config = transformers.AutoConfig.for_model(**CONFIGS[name], use_cache=False)
    with torch.device(device):
        return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)


def add_adapters(model: Any, rank: int) -> None:
    import peft

    config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear")
    peft.get_peft_model(model, config)  # which changes the model in place


def step_seconds(model: Any, o: argparse.Namespace) -> Iterator[float]:
    def loss_of(x: Tensor, targets: Tensor) -> Tensor:
        return functional.cross_entropy(model.lm_head(x).float().flatten(0, 1), targets.flatten())

    def now() -> float:
        if o.device == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    if o.compile:
        for block in model.model.layers:
            block.compile(dynamic=False)
    head = torch.compile(loss_of, dynamic=False) if o.compile else loss_of
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.AdamW(trained, lr=3e-4, betas=(0.9, 0.95), weight_decay=0, fused=True)
    for _ in range(o.steps):
        tokens = torch.randint(model.config.vocab_size, (o.micro_batches, o.batch, o.seq_len + 1), device=o.device)
        start = now()
        optimizer.zero_grad()
        for rows in tokens:
            with torch.autocast(o.device, torch.bfloat16, enabled=o.precision != "fp32"):
                loss = head(model.model(rows[:, :-1]).last_hidden_state, rows[:, 1:])
            (loss / o.micro_batches).backward()
        torch.nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        yield now() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=CONFIGS)
    for name in "batch", "seq_len", "micro_batches", "steps":
        parser.add_argument(name, type=int)
    parser.add_argument("precision", choices=PRECISIONS, help="; ".join(f"{k}: {v}" for k, v in PRECISIONS.items()))
    parser.add_argument("device", choices=["cpu", "cuda"])
    parser.add_argument("--compile", action="store_true", help="block by block, and the head with its loss")
    parser.add_argument("--lora", type=int, default=0, metavar="R")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    o = parser.parse_args()
    torch.set_num_threads(o.threads)
    model = build(o.model, torch.bfloat16 if o.precision == "bf16" else torch.float32, o.device)
    if o.lora:
        add_adapters(model, o.lora)
    for step, seconds in enumerate(step_seconds(model, o), 1):
        print(f"step {step} | {1000 * seconds:.2f} ms", flush=True)  # as the trainer does, so one reader serves both


if __name__ == "__main__":
    main()
