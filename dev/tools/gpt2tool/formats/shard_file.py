"""Token shards: a header, then uint16 token ids."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from gpt2tool.errors import ToolError
from gpt2tool.formats.header import Magic, pack_header

Tokens = NDArray[np.uint16]
VERSION = 1
MAX_TOKENS = 2**31 - 1  # The count is one header word.
MAX_VOCABULARY = 2**16


def append_to_shard(path: Path, tokens: Tokens) -> None:
    """Creates the shard if need be, and leaves it valid."""
    if not path.exists():
        path.write_bytes(pack_header(Magic.TOKEN_SHARD, VERSION, 0))
    count = tokens_in_shard(path) + len(tokens)
    if count > MAX_TOKENS:
        raise ToolError(f"'{path.name}' would pass a shard's limit of {MAX_TOKENS:,} tokens; use a smaller input")
    with path.open("r+b") as file:
        file.write(pack_header(Magic.TOKEN_SHARD, VERSION, count))
        file.seek(0, 2)
        file.write(tokens.astype("<u2", copy=False).tobytes())


def tokens_in_shard(path: Path) -> int:
    return int(np.fromfile(path, "<i4", 3)[2])
