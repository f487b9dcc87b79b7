"""The bytes or the text of an input file, decompressed."""

import io
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from xopen import xopen

from gpt2tool.console import Progress
from gpt2tool.errors import ToolError, first_line
from gpt2tool.formats.header import magic_of
from gpt2tool.text import NotText, checked_blocks, decoded_blocks

ZIP_MAGIC = b"PK\x03\x04"

# How binary files begin, what they are, and how to read them.
_NOT_TEXT = {
    b"PAR1\x15": ("Parquet", "add --format parquet"),
    b"ARROW1\0": ("Arrow", "add --format arrow"),
    b"\xff\xff\xff\xff": ("Arrow", "add --format arrow"),
    b"\x93NUMPY": ("a NumPy array", "add --format npy"),
    b"\x04\x22\x4d\x18": ("compressed with LZ4", "give it the suffix .lz4, or unpack it"),
    ZIP_MAGIC: ("a zip archive or a spreadsheet", "unpack it, or save the sheet as CSV"),
}


class _Reader(io.RawIOBase):
    """Reports how many bytes it reads. It fills each read, even from a pipe, so a peek sees a whole magic number."""

    def __init__(self, path: Path, source: Any, report: Callable[[int], None] = lambda count: None) -> None:
        self._path, self._source, self._report = path, source, report

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            block = self._source.read(len(buffer))
        except ToolError:
            raise
        except Exception as error:  # Each decompressor has exceptions of its own.
            raise damaged(self._path, error) from error
        buffer[: len(block)] = block
        self._report(len(block))
        return len(block)


def _decompressed(path: Path, stream: IO[bytes]) -> Any:
    """xopen goes by the first bytes. It knows neither LZ4's nor pzstd's, so for those the suffix decides."""
    suffix = path.suffix.lower()
    if suffix == ".lz4":
        import pyarrow

        return pyarrow.CompressedInputStream(stream, "lz4")
    return xopen(stream, "rb", threads=0, format="zst" if suffix in (".zst", ".zstd") else None)


@contextmanager
def open_bytes(
    path: Path, report: Callable[[int], None], decompress: bool = True
) -> Iterator["io.BufferedReader[io.RawIOBase]"]:
    """`report` gets the sizes of the reads from disk."""
    with path.open("rb") as file:
        stream: io.BufferedReader[io.RawIOBase] = io.BufferedReader(_Reader(path, file, report), 1 << 16)
        yield io.BufferedReader(_Reader(path, _decompressed(path, stream)), 1 << 16) if decompress else stream


@contextmanager
def open_seekable(path: Path) -> Iterator[IO[bytes]]:
    """For formats whose index comes last. A pipe or a compressed file is first copied to a temporary file."""
    with path.open("rb") as file:
        stream = _decompressed(path, file)
        if stream is file and file.seekable():
            yield file
            return
        with tempfile.TemporaryFile() as copy:
            try:
                shutil.copyfileobj(_Reader(path, stream), copy)
            except OSError as error:
                raise ToolError(f"cannot unpack '{path}' ({error.strerror}); set TMPDIR to a larger disk") from error
            copy.seek(0)
            yield copy


def read_unchecked_text(path: Path, report: Callable[[int], None], encoding: str) -> Iterator[str]:
    """Blocks that may hold escaped bad bytes, for readers that check one record at a time."""
    with open_bytes(path, report) as stream:
        start = stream.peek(8)
        if magic := magic_of(start):
            raise NotText(f"'{path}' is {magic.noun}, not text; leave it out")
        for prefix, (kind, remedy) in _NOT_TEXT.items():
            if start.startswith(prefix):
                raise NotText(f"'{path}' is {kind}, not text; {remedy}")
        yield from decoded_blocks(str(path), stream, encoding)


def read_text(path: Path, progress: Progress, encoding: str = "utf-8") -> Iterator[str]:
    return checked_blocks(str(path), read_unchecked_text(path, progress.advance, encoding), encoding)


def damaged(path: Path, error: Exception) -> ToolError:
    return ToolError(f"'{path}' is truncated or damaged ({first_line(error)}); copy or download it again")
