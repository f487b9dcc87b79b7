"""Writes tensors as safetensors files, beside their config."""

import shutil
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import save_file

from gpt2tool.console import Progress, progress_of
from gpt2tool.convert.config import INDEX_NAME, WEIGHTS_NAME
from gpt2tool.convert.tensors import Tensor
from gpt2tool.errors import ToolError, first_line
from gpt2tool.formats.model_file import DTYPES, convert_finite
from gpt2tool.json_file import write_json_object


def write_shards(tensors: list[Tensor], dtype: str, config: Path, shard_bytes: int) -> None:
    shards = _group(tensors, shard_bytes // DTYPES[dtype].itemsize)
    file_of: dict[str, str] = {}
    with progress_of(f"shard 1/{len(shards)}", total := _bytes_of(tensors, dtype)) as progress:
        for number, shard in enumerate(shards, 1):
            progress.relabel(f"shard {number}/{len(shards)}")
            name = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else WEIGHTS_NAME
            _save(shard, dtype, config, name, progress)
            file_of.update((tensor.name, name) for tensor in shard)
    if len(shards) > 1:
        write_json_object(config.with_name(INDEX_NAME), {"metadata": {"total_size": total}, "weight_map": file_of})


def write_one_file(tensors: list[Tensor], dtype: str, config: Path, name: str) -> None:
    with progress_of(name, _bytes_of(tensors, dtype)) as progress:
        _save(tensors, dtype, config, name, progress)


def _bytes_of(tensors: list[Tensor], dtype: str) -> int:
    return sum(tensor.size for tensor in tensors) * DTYPES[dtype].itemsize


def _save(tensors: list[Tensor], dtype: str, config: Path, name: str, progress: Progress) -> None:
    values = {}
    for tensor in tensors:
        values[tensor.name] = convert_finite(tensor.read(), dtype, tensor.place)
        progress.advance(values[tensor.name].nbytes)
    try:
        save_file(values, config.with_name(name), {"format": "pt"})
    except SafetensorError as error:
        raise ToolError(f"cannot write '{config.parents[1] / name}' ({first_line(error)}); free some space") from error
    shutil.copymode(config, config.with_name(name))  # The library makes it private, whatever the umask.


def _group(tensors: list[Tensor], most_elements: int) -> list[list[Tensor]]:
    shards: list[list[Tensor]] = []
    room = 0
    for tensor in tensors:
        if tensor.size > room:
            shards.append([])
            room = most_elements
        shards[-1].append(tensor)
        room -= tensor.size
    return shards
