"""Finds the model that adapters were trained on by its content, as llmc/train/base_model.cpp does."""

import struct
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from gpt2tool.console import progress_of
from gpt2tool.convert import checkpoint
from gpt2tool.convert.config import CONFIG_NAME, INDEX_NAME, WEIGHTS_NAME
from gpt2tool.convert.run_folder import find_model
from gpt2tool.convert.tensors import Tensor, tensors_of
from gpt2tool.errors import ToolError
from gpt2tool.formats.description import Base
from gpt2tool.formats.model_file import ModelFile, Shape

BLOCK_BYTES = 16 << 20


class BaseModel(NamedTuple):
    path: Path  # A model file, or a Hugging Face folder.
    tensors: list[Tensor]

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent


def find_base(adapters: ModelFile, wanted: Base, named: Path | None) -> BaseModel:
    shape = adapters.shape.without_adapters()
    if named:
        if found := _open_if_it_is(named, shape, wanted.checksum):
            return found
        raise ToolError(
            f"--base '{named}' is not the model that '{adapters.path}' was trained on, which was '{wanted.path}'; "
            "give that one"
        )
    for place in dict.fromkeys(place.absolute() for place in _places_to_look(adapters.path, wanted)):
        with suppress(ToolError, OSError):  # What cannot be opened is not the base.
            if found := _open_if_it_is(place, shape, wanted.checksum):
                return found
    fate = "now has other content" if Path(wanted.path).exists() else "is no longer there"
    raise ToolError(
        f"'{adapters.path}' holds adapters for the model '{wanted.path}', which {fate}; say where that model is with "
        "--base PATH"
    )


def _places_to_look(adapters: Path, wanted: Base) -> Iterator[Path]:
    """It may have moved with the whole project, or to lie in the current folder or beside the run."""
    yield Path(wanted.path)
    for folder in Path(), adapters.parent.resolve().parent:
        yield folder / wanted.name
        yield from sorted(folder.glob("*.bin"))
        yield from sorted(config.parent for config in folder.glob(f"*/{CONFIG_NAME}"))


def _open_if_it_is(path: Path, shape: Shape, checksum: str) -> BaseModel | None:
    if any((path / name).exists() for name in (WEIGHTS_NAME, INDEX_NAME)):
        unused = ("rotary_emb.inv_freq", *["lm_head.weight"] * bool(shape.settings.get("tied")))
        stored = [tensor for tensor in checkpoint.list_tensors(path).values() if not tensor.key.endswith(unused)]
        files = sorted({tensor.file for tensor in stored}, key=str)
        base = BaseModel(path, [Tensor(tensor.key, tensor.shape, tensor.load, str(tensor)) for tensor in stored])
        could_be = any(tensor.shape == (shape.V, shape.C) for tensor in stored)
    else:
        model = ModelFile.open(find_model(path))
        files, base, could_be = [model.path], BaseModel(model.path, tensors_of(model)), model.shape == shape
    return base if could_be and _content_of(files) == checksum else None


def _content_of(files: list[Path]) -> str:
    checksums = []
    with progress_of("identifying the base model", sum(path.stat().st_size for path in files)) as progress:
        for path in files:
            with path.open("rb") as file:
                while block := file.read(BLOCK_BYTES):
                    checksums.append(xxh3_64_intdigest(block))
                    progress.advance(len(block))
    return xxh3_64_hexdigest(struct.pack(f"<{len(checksums)}Q", *checksums))
