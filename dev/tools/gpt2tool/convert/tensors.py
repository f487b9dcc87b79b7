"""A model's tensors under transformers' names, each read only when it is written."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

from gpt2tool.convert.config import PREFIX
from gpt2tool.formats.model_file import ModelFile, Shape, Weights


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[int, ...]
    read: Callable[[], Weights]
    place: str  # For messages.

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def corner(self, *shape: int) -> "Tensor":
        """Its first rows and columns."""
        return replace(self, shape=shape, read=lambda: self.read()[tuple(map(slice, shape))].copy())


def is_transposed(shape: Shape, tensor: Tensor) -> bool:
    """GPT-2's blocks hold their matrices as (in, out)."""
    return shape.family == "gpt2" and tensor.name.startswith(f"{PREFIX}h.") and len(tensor.shape) == 2


def tensors_of(model: ModelFile) -> list[Tensor]:
    prefix = PREFIX if model.shape.family == "gpt2" else ""
    return [
        Tensor(prefix + p.name, p.shape, partial(model.read, p), f"{p.name} in '{model.path}'")
        for p in model.parameters
    ]


def within_context(tensors: list[Tensor], shape: Shape) -> list[Tensor]:
    return [
        tensor.corner(shape.maxT, shape.C) if tensor.name == f"{PREFIX}wpe.weight" else tensor for tensor in tensors
    ]
