"""LoRA adapters, merged into their base or in the form that PEFT saves."""

from dataclasses import replace
from functools import partial

import numpy as np

from gpt2tool.convert.base_model import BaseModel
from gpt2tool.convert.tensors import Tensor, is_transposed, tensors_of
from gpt2tool.formats.model_file import ModelFile, Shape, Weights
from gpt2tool.json_file import JsonObject

PEFT_CONFIG_NAME, PEFT_WEIGHTS_NAME = "adapter_config.json", "adapter_model.safetensors"
PEFT_PREFIX, A_SUFFIX, B_SUFFIX = "base_model.model.", ".lora_A.weight", ".lora_B.weight"


def merged(adapters: ModelFile, base: BaseModel) -> list[Tensor]:
    pairs = {f"{module}.weight": pair for module, pair in _pairs(adapters).items()}
    return [
        replace(tensor, read=partial(_sum, adapters.shape, tensor, *pairs[tensor.name]))
        if tensor.name in pairs
        else tensor
        for tensor in base.tensors
    ]


def peft_tensors(adapters: ModelFile) -> list[Tensor]:
    return [replace(tensor, name=PEFT_PREFIX + tensor.name) for pair in _pairs(adapters).values() for tensor in pair]


def peft_config(adapters: ModelFile, base: BaseModel) -> JsonObject:
    alpha = adapters.shape.settings["alpha"]
    return {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "base_model_name_or_path": str(base.path.resolve()) if base.path.is_dir() else None,
        "r": adapters.shape.rank,
        "lora_alpha": int(alpha) if alpha.is_integer() else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": adapters.shape.family == "gpt2",
        "target_modules": sorted({module.rpartition(".")[2] for module in _pairs(adapters)}),
        "inference_mode": True,
    }


def _pairs(adapters: ModelFile) -> dict[str, tuple[Tensor, Tensor]]:
    """Each adapted module's A and B, without the zeros that pad their rank in the file."""
    tensors, rank = {tensor.name: tensor for tensor in tensors_of(adapters)}, adapters.shape.rank
    pairs = {}
    for module in (name.removesuffix(A_SUFFIX) for name in tensors if name.endswith(A_SUFFIX)):
        a, b = tensors[module + A_SUFFIX], tensors[module + B_SUFFIX]
        pairs[module] = a.corner(rank, a.shape[1]), b.corner(b.shape[0], rank)
    return pairs


def _sum(shape: Shape, matrix: Tensor, a: Tensor, b: Tensor) -> Weights:
    left, right = b.read().astype(np.float32), a.read().astype(np.float32)
    total: Weights = right.T @ left.T if is_transposed(shape, matrix) else left @ right
    total *= np.float32(shape.settings["alpha"] / shape.rank)
    total += matrix.read().astype(np.float32, copy=False)
    return total
