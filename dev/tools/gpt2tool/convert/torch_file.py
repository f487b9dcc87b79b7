"""Reads what torch.save wrote, with PyTorch's `weights_only` loader, which runs no code from the file."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import ml_dtypes

from gpt2tool.errors import ToolError, first_line
from gpt2tool.formats.model_file import Weights

SUFFIXES = (".bin", ".pt", ".pth", ".ckpt")
_FLOAT_TYPES = {"torch.float64": "F64", "torch.float32": "F32", "torch.float16": "F16", "torch.bfloat16": "BF16"}


class Placeholder:
    """Stands for any class or function that the loader does not know, such as a config's. It only keeps its fields."""

    fields: object = None

    def __init__(self, *_: object) -> None:
        pass

    def __setstate__(self, fields: object) -> None:
        self.fields = fields


def load(path: Path) -> object:
    with path.open("rb") as file:
        if file.read(1) == pickle.PROTO:
            raise ToolError(
                f"'{path}' is a bare pickle, as PyTorch wrote before 1.6, and its safe loader does not read those; use "
                "the model's safetensors, or, if you trust the file, load it in PyTorch and save it again"
            )
    try:
        import torch
    except ImportError as error:
        raise ToolError(f"reading '{path}' needs PyTorch; install it with `pip install 'torch>=2.6'`") from error

    try:
        _verify_checksums(path)
        unknown = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(Placeholder, name) for name in unknown]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception as error:  # A damaged pickle can raise nearly anything.
        # PyTorch's own advice is to run the file's code.
        cause = "PyTorch's safe loader refuses it" if isinstance(error, pickle.UnpicklingError) else first_line(error)
        raise ToolError(
            f"'{path}' is truncated, or not a PyTorch checkpoint of plain weights ({cause}); copy or download it "
            "again, with `git lfs pull` if this is a clone, or save the model's state_dict() alone"
        ) from error


def _verify_checksums(path: Path) -> None:
    """PyTorch does not. It can also be told to write none, and then they are 0."""
    with zipfile.ZipFile(path) as archive:
        if any(member.CRC for member in archive.infolist()) and (damaged := archive.testzip()):
            raise ValueError(f"{damaged} fails its checksum")


def is_tensor(value: object) -> bool:
    import torch

    return isinstance(value, torch.Tensor)


def dtype_of(tensor: Any) -> str:
    """A floating-point type has the name that safetensors gives it."""
    return _FLOAT_TYPES.get(str(tensor.dtype), str(tensor.dtype))


def to_numpy(tensor: Any) -> Weights:
    import torch

    is_bf16 = tensor.dtype == torch.bfloat16  # Which NumPy itself lacks.
    values: Weights = (tensor.detach().view(torch.int16) if is_bf16 else tensor.detach()).numpy()
    return values.view(ml_dtypes.bfloat16) if is_bf16 else values
