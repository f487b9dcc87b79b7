"""GPT-2 in plain PyTorch: the peer that our speed is measured against. As a program, it times training steps."""

import argparse
import time
from collections.abc import Iterator
from contextlib import ExitStack

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

MODES = {
    "eager": "FP32, not compiled",
    "whole": "BF16 autocast, compiled as one graph",
    "blocks": "BF16 autocast, compiled block by block, since a deep model takes long to compile whole",
    "pure": "as blocks, but with all state in BF16",
}


class Block(nn.Module):
    def __init__(self, channels: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.ln1, self.ln2 = nn.LayerNorm(channels), nn.LayerNorm(channels)
        self.qkv, self.proj = nn.Linear(channels, 3 * channels), nn.Linear(channels, channels)
        self.up, self.down = nn.Linear(channels, 4 * channels), nn.Linear(4 * channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = self.qkv(self.ln1(x)).unflatten(2, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(attended.transpose(1, 2).flatten(2))
        result: Tensor = x + self.down(functional.gelu(self.up(self.ln2(x)), approximate="tanh"))
        return result


class GPT2(nn.Module):
    def __init__(self, layers: int, channels: int, heads: int, context: int = 1024, vocabulary: int = 50304) -> None:
        super().__init__()
        self.wte, self.wpe = nn.Embedding(vocabulary, channels), nn.Embedding(context, channels)
        self.blocks = nn.Sequential(*(Block(channels, heads) for _ in range(layers)))
        self.lnf = nn.LayerNorm(channels)
        for parameter in self.parameters():
            if parameter.dim() == 2:
                nn.init.normal_(parameter, std=0.02)

    def loss(self, x: Tensor, targets: Tensor) -> Tensor:
        logits = functional.linear(self.lnf(x), self.wte.weight)
        return functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def forward(self, inputs: Tensor, targets: Tensor) -> Tensor:
        x = self.wte(inputs) + self.wpe(torch.arange(inputs.shape[1], device=inputs.device))
        return self.loss(self.blocks(x), targets)


def build(layers: int, channels: int, heads: int, mode: str, device: str) -> GPT2:
    # Converting afterwards would need room for the FP32 model first.
    torch.set_default_dtype(torch.bfloat16 if mode == "pure" else torch.float32)
    with torch.device(device):
        model = GPT2(layers, channels, heads)
    if mode == "whole":
        model.compile()
    elif mode != "eager":
        model.loss = torch.compile(model.loss)  # type: ignore[method-assign]
        for block in model.blocks:
            block.compile()
    return model


def step_seconds(
    model: GPT2,
    batch: int,
    seq_len: int,
    steps: int,
    micro_batches: int = 1,
    autocast: bool = False,
    fused: bool = True,
) -> Iterator[float]:
    device = model.wte.weight.device
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, betas=(0.9, 0.95), weight_decay=0, fused=fused)

    def now() -> float:
        if device.type == "cuda":
            torch.cuda.synchronize()
        return time.perf_counter()

    for _ in range(steps):
        tokens = torch.randint(50257, (micro_batches, batch, seq_len + 1), device=device)
        start = now()
        optimizer.zero_grad()
        for rows in tokens:
            with ExitStack() as settings:
                settings.enter_context(torch.autocast(device.type, torch.bfloat16, enabled=autocast))
                if device.type == "cuda":
                    settings.enter_context(sdpa_kernel(SDPBackend.CUDNN_ATTENTION))
                loss = model(rows[:, :-1].contiguous(), rows[:, 1:].contiguous())
            (loss / micro_batches).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        yield now() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "layers", "channels", "heads", "batch", "seq_len", "micro_batches", "steps":
        parser.add_argument(name, type=int)
    parser.add_argument("mode", choices=MODES, help="; ".join(f"{mode}: {text}" for mode, text in MODES.items()))
    parser.add_argument("device", choices=["cpu", "cuda"])
    o = parser.parse_args()
    model = build(o.layers, o.channels, o.heads, o.mode, o.device)
    times = step_seconds(model, o.batch, o.seq_len, o.steps, o.micro_batches, autocast=o.mode in ("whole", "blocks"))
    for step, seconds in enumerate(times, 1):
        print(f"step {step} | {1000 * seconds:.2f} ms", flush=True)  # as the trainer does, so one reader serves both


if __name__ == "__main__":
    main()
