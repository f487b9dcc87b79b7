"""Model files: a header, then tensors. GPT-2's are those of `parameter_table`, and any other file lists its own."""

import math
from dataclasses import astuple, dataclass, field, replace
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from gpt2tool.errors import ToolError
from gpt2tool.formats.description import Description, read_description
from gpt2tool.formats.header import HEADER_BYTES, Magic, pack_header, read_header

Weights = NDArray[Any]
DTYPES: dict[str, np.dtype[Any]] = {"fp32": np.dtype("<f4"), "bf16": np.dtype(ml_dtypes.bfloat16)}
VERSIONS = {"fp32": 3, "bf16": 5}
OTHER_MATHS = 10  # Added to the version of a model that is not plain GPT-2, so that llm.c refuses it.
VOCABULARY_PADDING = 128
MAX_MODEL_VOCABULARY = 1 << 20
EMBEDDING = "wte.weight"


@dataclass(frozen=True)
class Shape:
    """The header's words in their order, and then the rest of the descriptor."""

    maxT: int
    V: int
    L: int
    H: int
    C: int
    Vp: int
    family: str = "gpt2"
    settings: dict[str, float] = field(default_factory=dict)

    def __str__(self) -> str:
        settings = "".join(f",{key}{value}".removesuffix(".0") for key, value in self.settings.items())
        return f"{self.family}:l{self.L},c{self.C},h{self.H},t{self.maxT},v{self.V}{settings}"

    @property
    def key_heads(self) -> int:
        return int(self.settings.get("kv", self.H))

    @property
    def head_size(self) -> int:
        return int(self.settings.get("d", self.C // self.H))

    @property
    def mlp_width(self) -> int:
        return int(self.settings.get("f", 4 * self.C))

    @property
    def rank(self) -> int:
        """Of its adapters; 0 for a whole model."""
        return int(self.settings.get("lora", 0))

    def without_adapters(self) -> "Shape":
        return replace(self, settings={key: v for key, v in self.settings.items() if key not in ("lora", "alpha")})

    def problem(self) -> str | None:
        """Which of the trainer's limits this shape breaks, if any."""
        for name, value, least, most in (
            ("number of layers", self.L, 1, 4096),
            ("number of channels", self.C, 8, 16384),
            ("number of heads", self.H, 1, self.C),
            ("context length", self.maxT, 2, 1 << 20),
            ("vocabulary", self.V, 2, MAX_MODEL_VOCABULARY),
            ("padded vocabulary", self.Vp, self.V, MAX_MODEL_VOCABULARY),
        ):
            if not least <= value <= most:
                return f"the {name} is {value}, and must be from {least} to {most}"
        if "d" not in self.settings and (self.C % (8 * self.H) or self.C > 128 * self.H):
            return f"the head size is {self.C} / {self.H} = {self.C / self.H:g}, and must be a multiple of 8 up to 128"
        return None


@dataclass(frozen=True)
class Traits:
    """The header's words after the shape, as llmc/params/traits.h explains them."""

    untrained_positions: int = 0
    marks_prompts: bool = False
    exact_gelu: bool = False

    @property
    def is_plain_gpt2(self) -> bool:
        return not self.exact_gelu

    def length(self, shape: Shape) -> int:
        """The longest sequence to give the model. Before any training, one position is as good as another."""
        return shape.maxT - self.untrained_positions or shape.maxT


def _traits_in(path: Path, words: list[int], shape: Shape, activations: tuple[int, ...]) -> Traits:
    allowed = (range(shape.maxT + 1), (0, 1), activations)
    for index, (word, values) in enumerate(zip(words, allowed, strict=True), 8):
        if word not in values:
            raise ToolError(
                f"'{path}' has an unusable header: word {index} is {word}; copy or download it again, or use the "
                "release that wrote it"
            )
    return Traits(words[0], bool(words[1]), bool(words[2]))


def padded(vocabulary: int) -> int:
    return -(-vocabulary // VOCABULARY_PADDING) * VOCABULARY_PADDING


def parameter_table(shape: Shape) -> dict[str, tuple[int, ...]]:
    """The table of train_gpt2.cu, in file order, with Hugging Face's names. Each layer has its own `h.*.` tensors."""
    C = shape.C
    return {
        EMBEDDING: (shape.Vp, C),
        "wpe.weight": (shape.maxT, C),
        "h.*.ln_1.weight": (C,),
        "h.*.ln_1.bias": (C,),
        "h.*.attn.c_attn.weight": (3 * C, C),
        "h.*.attn.c_attn.bias": (3 * C,),
        "h.*.attn.c_proj.weight": (C, C),
        "h.*.attn.c_proj.bias": (C,),
        "h.*.ln_2.weight": (C,),
        "h.*.ln_2.bias": (C,),
        "h.*.mlp.c_fc.weight": (4 * C, C),
        "h.*.mlp.c_fc.bias": (4 * C,),
        "h.*.mlp.c_proj.weight": (C, 4 * C),
        "h.*.mlp.c_proj.bias": (C,),
        "ln_f.weight": (C,),
        "ln_f.bias": (C,),
    }


@dataclass(frozen=True)
class Parameter:
    """One layer's part of a tensor, with Hugging Face's name and shape."""

    name: str
    shape: tuple[int, ...]
    transposed: bool  # The matrices of GPT-2's blocks are (in, out) in Hugging Face, and (out, in) in the file.
    first: int  # Its first element in the file.

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def parameters_of(shape: Shape) -> list[Parameter]:
    parameters, first = [], 0
    for name, stored in parameter_table(shape).items():
        in_each_layer = "*" in name
        transposed = in_each_layer and len(stored) == 2
        dimensions = stored[::-1] if transposed else stored
        if name == EMBEDDING:
            dimensions = (shape.V, shape.C)  # Hugging Face has no padding rows.
        for layer in range(shape.L if in_each_layer else 1):
            parameters.append(Parameter(name.replace("*", str(layer)), dimensions, transposed, first))
            first += math.prod(stored)
    return parameters


def convert_finite(values: Weights, dtype: str, place: str) -> Weights:
    """Rounds to nearest even. The check comes after that, because rounding can overflow."""
    with np.errstate(over="ignore", invalid="ignore"):
        converted = values.astype(DTYPES[dtype], copy=False)
        if not np.isfinite(converted).all():
            raise ToolError(f"{place} holds NaN or infinity as {dtype}; use another checkpoint of the model")
    return converted


class ModelFile:
    """Reads and writes one parameter at a time, in any order."""

    def __init__(
        self, path: Path, shape: Shape, dtype: str, traits: Traits, description: Description | None = None
    ) -> None:
        self.path, self.shape, self.dtype, self.traits, self.description = path, shape, dtype, traits, description
        self.parameters = (
            [Parameter(row.name, row.shape, False, row.first) for row in description.table]
            if description
            else parameters_of(shape)
        )
        self.end_of_weights = self._offset(max((p.first + p.size for p in self.parameters), default=0))

    @classmethod
    def open(cls, path: Path) -> "ModelFile":
        version, *words = read_header(path, Magic.MODEL, "give a model file or a run folder")
        dtype = next((name for name, number in VERSIONS.items() if version in (number, number + OTHER_MATHS)), None)
        if dtype is None:
            raise ToolError(f"'{path}' has model format version {version}; use a file of version 3, 5, 13 or 15")
        maxT, V, L, H, C, Vp = words[:6]
        shape, other_maths = Shape(maxT, V, L, H, C, Vp), version > OTHER_MATHS
        text_bytes, text_checksum = words[9:11] if other_maths else (0, 0)
        description = read_description(path, text_bytes, text_checksum) if text_bytes else None
        if description:
            shape = replace(shape, family=description.family, settings=description.settings)
        if problem := shape.problem():
            raise ToolError(f"'{path}' has an unusable header: {problem}; copy or download it again")
        traits = _traits_in(path, words[6:9], shape, (0, 1) if description else (int(other_maths),))
        model = cls(path, shape, dtype, traits, description)
        if (size := path.stat().st_size) != (expected := model.end_of_weights + text_bytes):
            raise ToolError(
                f"'{path}' has {size:,} bytes, and {shape} in {dtype} has {expected:,}; copy or download it again"
            )
        return model

    @classmethod
    def create(cls, path: Path, shape: Shape, dtype: str, traits: Traits) -> "ModelFile":
        """A file of zeros. The embedding's padding rows are never written, and so stay zero."""
        model = cls(path, shape, dtype, traits)
        version = VERSIONS[dtype] + (0 if traits.is_plain_gpt2 else OTHER_MATHS)
        with path.open("wb") as file:
            file.write(pack_header(Magic.MODEL, version, *astuple(shape)[:6], *astuple(traits)))
            file.truncate(model.end_of_weights)
        return model

    def read(self, parameter: Parameter) -> Weights:
        values = np.fromfile(self.path, DTYPES[self.dtype], parameter.size, offset=self._offset(parameter.first))
        if parameter.transposed:
            return np.ascontiguousarray(values.reshape(parameter.shape[::-1]).T)
        return values.reshape(parameter.shape)

    def write(self, parameter: Parameter, values: Weights) -> None:
        stored = np.ascontiguousarray(values.T if parameter.transposed else values, DTYPES[self.dtype])
        with self.path.open("r+b") as file:
            file.seek(self._offset(parameter.first))
            file.write(stored.view(np.uint8).data)

    def _offset(self, element: int) -> int:
        return HEADER_BYTES + element * DTYPES[self.dtype].itemsize
