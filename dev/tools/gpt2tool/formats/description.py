"""The text that ends a model file which is not llm.c's GPT-2: its descriptor, the base of adapters, and its table."""

import os
import re
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from gpt2tool.errors import ToolError

MOST_BYTES = 16 << 20
SIZE_KEYS = ("l", "c", "h", "t", "v")  # The header has these too.


class Base(NamedTuple):
    """The frozen model that adapters belong to."""

    checksum: str
    path: str  # Where it was, in full.
    name: str  # The same, from the folder that the run started in.


class Row(NamedTuple):
    name: str
    first: int
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Description:
    family: str
    variant: str
    settings: dict[str, float]
    base: Base | None
    table: list[Row]


def read_description(path: Path, size: int, checksum: int) -> Description:
    with path.open("rb") as file:
        file.seek(-min(max(size, 0), MOST_BYTES, path.stat().st_size), os.SEEK_END)
        text = file.read()
    if (xxh3_64_intdigest(text) - checksum) % 2**32:
        raise ToolError(
            f"'{path}' is truncated or damaged: it does not end with the model's description; copy or download it again"
        )
    try:
        return _parsed(os.fsdecode(text))
    except (ValueError, TypeError) as error:
        raise ToolError(f"'{path}' has a description that cannot be read; use the release that wrote it") from error


def _parsed(text: str) -> Description:
    descriptor, *lines = text.removesuffix("\n").split("\n")
    name, parts = descriptor.split(":")
    family, _, variant = name.partition("+")
    pairs = (re.split(r"(?=[-0-9])", part, maxsplit=1) for part in parts.split(","))
    settings = {key: float(value) for key, value in pairs if key not in SIZE_KEYS}
    base = Base(*(line.removeprefix("base ") for line in lines[:3])) if "lora" in settings else None
    rows = (line.split(" ") for line in lines[3 if base else 0 :])
    table = [Row(tensor, int(first), tuple(map(int, shape))) for tensor, first, *shape in rows]
    return Description(family, variant, settings, base, table)
