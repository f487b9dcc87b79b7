"""Masked shards: a header, then rows of T + 1 words, each a token id with two bits that mark it."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpt2tool.formats.header import HEADER_BYTES, Magic, pack_header

Words = NDArray[np.uint32]
VERSION = 2
TARGET = np.uint32(1 << 31)  # Set where the model is trained to predict this token from those before it.
START = np.uint32(1 << 30)  # Set on the first token of a record, and of the padding. Nothing before it is seen.


def append_rows(path: Path, rows: Words, holds_pairs: bool = False) -> None:
    """Creates the shard if need be, and leaves it valid."""
    _, width = rows.shape
    path.touch()
    with path.open("r+b") as file:
        file.seek(max(path.stat().st_size, HEADER_BYTES))
        file.write(rows.astype("<u4", copy=False).tobytes())
        count = (file.tell() - HEADER_BYTES) // (width * rows.itemsize)
        file.seek(0)
        file.write(pack_header(Magic.MASKED_SHARD, VERSION, count, width - 1, int(holds_pairs)))
