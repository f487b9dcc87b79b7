"""The safetensors files of a Hugging Face folder, read one tensor at a time."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from gpt2tool.convert.config import INDEX_NAME, PREFIX, WEIGHTS_NAME
from gpt2tool.errors import ToolError, first_line
from gpt2tool.formats.model_file import Weights
from gpt2tool.json_file import read_json_object


@dataclass(frozen=True)
class StoredTensor:
    file: Path
    key: str
    shape: tuple[int, ...]
    dtype: str

    def __str__(self) -> str:
        return f"{self.key} in '{self.file}'"

    def load(self) -> Weights:
        # Opened anew each time: a mapping that stayed would keep every page it had read.
        with _opened(self.file) as file:
            values: Weights = file.get_tensor(self.key)
            return values


def list_tensors(folder: Path) -> dict[str, StoredTensor]:
    """By name without the `transformer.` that only some checkpoints have. Reads headers alone."""
    tensors = {}
    for path in _weight_files(folder):
        with _opened(path) as file:
            for key in file.keys():  # noqa: SIM118 (not a mapping)
                view = file.get_slice(key)
                tensors[key.removeprefix(PREFIX)] = StoredTensor(path, key, tuple(view.get_shape()), view.get_dtype())
    return tensors


def _weight_files(folder: Path) -> list[Path]:
    if (folder / WEIGHTS_NAME).exists():
        return [folder / WEIGHTS_NAME]
    index = folder / INDEX_NAME
    if not index.exists():
        raise ToolError(
            f"'{folder}' has neither {WEIGHTS_NAME} nor {INDEX_NAME}; if the weights are in pytorch_model.bin, load "
            "them in transformers and call save_pretrained"
        )
    names = read_json_object(index).get("weight_map")
    if not isinstance(names, dict):
        raise ToolError(f"'{index}' has no weight_map; copy or download it again")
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
