"""Tokens that wait on disk until it is known which split they belong to."""

from collections.abc import Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from gpt2tool.formats.shard_file import Tokens

FILE_TOKENS = 1 << 21  # Also the most that one read returns.


class Spool:
    """Many small files, so that the last pass can free them as the shards grow, and the disk holds the tokens once."""

    def __init__(self, folder: Path, dtype: type[np.unsignedinteger[Any]]) -> None:
        self.size = 0
        self._folder, self._dtype = folder, np.dtype(dtype)
        self._file: IO[bytes] | None = None
        self._number, self._freed = -1, 0

    def append(self, tokens: Tokens) -> None:
        while len(tokens):
            number, offset = divmod(self.size, FILE_TOKENS)
            part, tokens = tokens[: FILE_TOKENS - offset], tokens[FILE_TOKENS - offset :]
            self._open(number).write(part.astype(self._dtype, copy=False).tobytes())
            self.size += len(part)

    def read(self, start: int, end: int) -> Iterator[Tokens]:
        while start < end:
            number, offset = divmod(start, FILE_TOKENS)
            file, count = self._open(number), min(end - start, FILE_TOKENS - offset)
            file.seek(offset * self._dtype.itemsize)
            yield np.frombuffer(file.read(count * self._dtype.itemsize), self._dtype)
            start += count

    def free_before(self, position: int) -> None:
        while self._freed < position // FILE_TOKENS:
            Path(self._folder, str(self._freed)).unlink()
            self._freed += 1

    def close(self) -> None:
        if self._file:
            self._file.close()

    def _open(self, number: int) -> IO[bytes]:
        if self._file is None or number != self._number:
            self.close()
            self._file, self._number = Path(self._folder, str(number)).open("a+b"), number  # noqa: SIM115
        return self._file
