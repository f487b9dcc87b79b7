"""Which files to read, and their bytes."""

import fnmatch
import gzip
import io
import os
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from gpt2tool.console import notice
from gpt2tool.errors import ToolError, first_line

COMPRESSION_SUFFIXES = (".gz", ".zst", ".zstd")
FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    ".parquet": "parquet",
}
GZIP_MAGIC = b"\x1f\x8b"
ZSTD_MAGICS = (b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18")  # pzstd opens with a frame that decoders skip.


def format_of(path: Path) -> str | None:
    inner = path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path
    return FORMATS.get(inner.suffix.lower())


def list_files(inputs: list[Path], include: list[str], own_outputs: Callable[[Path], bool]) -> list[Path]:
    """Named files as given, and each folder's in name order. No file comes twice."""
    files: dict[Path, Path] = {}
    for path in inputs:
        for file in _files_below(path, include, own_outputs) if path.is_dir() else [path]:
            if not file.exists():
                raise ToolError(f"'{file}' does not exist; give files, folders, or a set that --help lists")
            files.setdefault(file.resolve(), file)
    return list(files.values())


def _files_below(folder: Path, include: list[str], own_outputs: Callable[[Path], bool]) -> list[Path]:
    def fail(error: OSError) -> None:
        raise error

    taken: list[Path] = []
    skipped: list[Path] = []
    visited = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        visited.add(os.path.realpath(parent))  # A link may lead back up.
        folders[:] = [
            name for name in folders if name[0] != "." and os.path.realpath(Path(parent, name)) not in visited
        ]
        for path in (Path(parent, name) for name in names if name[0] != "."):
            if not own_outputs(path):
                wanted = any(fnmatch.fnmatch(path.name, glob) for glob in include) if include else format_of(path)
                (taken if wanted else skipped).append(path)
    if not taken:
        kinds = " or ".join(include) or " ".join(FORMATS)
        raise ToolError(f"the folder '{folder}' has no {kinds} file; choose its files with --include, as in '*.py'")
    if skipped and not include:
        notice(f"skipping {len(skipped)} file(s) of other kinds, such as '{min(skipped)}'; --include chooses files")
    return sorted(taken)


def total_bytes(files: list[Path]) -> int | None:
    """Unknown if there is a pipe among them."""
    return sum(file.stat().st_size for file in files) if all(file.is_file() for file in files) else None


class _Tap(io.RawIOBase):
    """Reports the bytes that pass. Its reads are full-sized even from a pipe, so a peek always sees a whole mark."""

    def __init__(self, source: Any, report: Callable[[int], None] = lambda count: None) -> None:
        self._source, self._report = source, report

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        block = self._source.read(len(buffer))
        buffer[: len(block)] = block
        self._report(len(block))
        return len(block)


@contextmanager
def open_bytes(path: Path, report: Callable[[int], None]) -> Iterator["io.BufferedReader[io.RawIOBase]"]:
    """Decompresses, whatever the file is called. `report` hears of the bytes read from disk."""

    def buffered(raw: io.RawIOBase) -> "io.BufferedReader[io.RawIOBase]":
        return io.BufferedReader(raw, 1 << 16)

    with path.open("rb") as file:
        stream = buffered(_Tap(file, report))
        if stream.peek(4).startswith(GZIP_MAGIC):
            stream = buffered(_Tap(gzip.GzipFile(fileobj=stream)))
        elif stream.peek(4).startswith(ZSTD_MAGICS):
            import pyarrow

            stream = buffered(_Tap(pyarrow.CompressedInputStream(stream, "zstd")))
        try:
            yield stream
        except (OSError, EOFError, zlib.error) as error:
            raise damaged(path, error) from error


def damaged(path: Path, error: Exception) -> ToolError:
    return ToolError(f"'{path}' is truncated or damaged ({first_line(error)}); copy or download it again")
