"""The weights of a Hugging Face folder, in safetensors or PyTorch files, read one tensor at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from gpt2tool.convert import torch_file
from gpt2tool.convert.config import INDEX_NAME, PREFIX, WEIGHTS_NAME
from gpt2tool.errors import ToolError, first_line
from gpt2tool.formats.model_file import Weights
from gpt2tool.json_file import read_json_object

TORCH_WEIGHTS_NAME, TORCH_INDEX_NAME = "pytorch_model.bin", "pytorch_model.bin.index.json"
_WEIGHTS_OR_INDEX = (WEIGHTS_NAME, INDEX_NAME, TORCH_WEIGHTS_NAME, TORCH_INDEX_NAME)  # In order of preference.


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.key} in '{self.file}'"

    def load(self) -> Weights:
        # The file is opened for each tensor, because a lasting mapping would keep every page that was read.
        with _opened(self.file) as file:
            values: Weights = file.get_tensor(self.key)
            return values


@dataclass(frozen=True)
class TorchTensor(StoredTensor):
    view: Any = field(compare=False)  # A torch.Tensor.

    def load(self) -> Weights:
        return torch_file.to_numpy(self.view)


def plain_name(key: str) -> str:
    """Without the prefixes of torch.compile, DistributedDataParallel and GPT2LMHeadModel."""
    return ".".join(part for part in key.split(".") if part not in ("_orig_mod", "module")).removeprefix(PREFIX)


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """By plain name. It reads no weights."""
    return {name: tensor for path in _weight_files(folder) for name, tensor in tensors_in(path).items()}


def tensors_in(path: Path) -> dict[str, StoredTensor]:
    if path.suffix in torch_file.SUFFIXES:
        return torch_tensors(path, torch_file.load(path))
    tensors = {}
    with _opened(path) as file:
        for key in file.keys():  # noqa: SIM118 (not a mapping)
            view = file.get_slice(key)
            tensors[plain_name(key)] = StoredTensor(path, key, tuple(view.get_shape()), view.get_dtype())
    return tensors


def torch_tensors(path: Path, state_dict: object) -> dict[str, StoredTensor]:
    entries = state_dict.items() if isinstance(state_dict, dict) else ()
    tensors: dict[str, StoredTensor] = {
        plain_name(key): TorchTensor(path, key, tuple(view.shape), torch_file.dtype_of(view), view)
        for key, view in entries
        if isinstance(key, str) and torch_file.is_tensor(view)
    }
    if not tensors:
        raise ToolError(f"'{path}' holds no state dict; save the model with torch.save(model.state_dict(), ...)")
    return tensors


def has_weights(folder: Path) -> bool:
    return any((folder / name).exists() for name in _WEIGHTS_OR_INDEX)


def _weight_files(folder: Path) -> list[Path]:
    found = next((folder / name for name in _WEIGHTS_OR_INDEX if (folder / name).exists()), None)
    if found is None:
        raise ToolError(
            f"'{folder}' has neither {WEIGHTS_NAME} nor {TORCH_WEIGHTS_NAME}, nor an index of their shards; copy or "
            "download the weights"
        )
    if found.suffix != ".json":
        return [found]
    names = read_json_object(found).get("weight_map")
    if not isinstance(names, dict):
        raise ToolError(f"'{found}' has no weight_map; copy or download it again")
    files = sorted({folder / str(name) for name in names.values()})
    if missing := [file for file in files if not file.is_file()]:
        raise ToolError(f"'{missing[0]}' is in the index and does not exist; copy or download it")
    return files


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, framework="numpy") as file:
            yield file
    except SafetensorError as error:
        raise ToolError(
            f"'{path}' is truncated, or not safetensors ({first_line(error)}); copy or download it again, with "
            "`git lfs pull` if this is a clone"
        ) from error
