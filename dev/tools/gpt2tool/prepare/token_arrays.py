"""Token ids that another program made: nanoGPT's train.bin, which has no header, and build-nanogpt's .npy."""

import io
import math
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from gpt2tool.errors import ToolError, first_line
from gpt2tool.formats.header import magic_of
from gpt2tool.formats.shard_file import Tokens, id_type
from gpt2tool.prepare.holdout import Part
from gpt2tool.prepare.inputs import COMPRESSION_SUFFIXES, format_of, suffix_of
from gpt2tool.prepare.split_names import Split
from gpt2tool.prepare.streams import ZIP_MAGIC, open_bytes, read_unchecked_text
from gpt2tool.text import NotText, check_text

ARRAY_FORMATS = ("npy", "uint16", "uint32")
CHUNK_TOKENS = 1 << 20


def holds_token_ids(path: Path, file_format: str | None, encoding: str) -> bool:
    """A .bin file holds ids unless it starts as text does."""
    if file_format or suffix_of(path) != ".bin" or not path.is_file():
        return (file_format or format_of(path)) in ARRAY_FORMATS
    try:
        check_text(str(path), next(read_unchecked_text(path, lambda count: None, encoding), ""), 1)
    except NotText:
        return True
    return False


def document_parts(chunks: Iterator[Tokens], split: Split, end_of_text: int | None) -> Iterator[Part]:
    """A document starts with the file, and with each end-of-text token."""
    for index, chunk in enumerate(chunks):
        starts = [] if end_of_text is None else np.flatnonzero(chunk == end_of_text).tolist()
        before, *documents = np.split(chunk, starts)
        if len(before):
            yield Part(None if index else split, before, before.tobytes())
        for tokens in documents:
            yield Part(split, tokens, tokens[1:].tobytes())


def read_token_ids(
    path: Path, file_format: str | None, vocabulary: int, report: Callable[[int], None] = lambda count: None
) -> Iterator[Tokens]:
    # Bare ids may begin with a compressor's magic number by chance, so here the name decides.
    with open_bytes(path, report, decompress=path.suffix.lower() in COMPRESSION_SUFFIXES) as stream:
        dtype: np.dtype[Any] = np.dtype("<u4" if file_format == "uint32" else "<u2")
        expected = None
        if (file_format or format_of(path)) == "npy" or stream.peek(6).startswith(b"\x93NUMPY"):
            dtype, expected = _read_npy_header(path, stream)
        elif file_format is None:
            _check_is_uint16(path, stream.peek(1 << 12))
        count = 0
        while block := stream.read(CHUNK_TOKENS * dtype.itemsize):
            if len(block) % dtype.itemsize:
                raise ToolError(f"'{path}' ends in the middle of a {dtype.name} id; copy or download it again")
            ids = np.frombuffer(block, dtype)
            if ids.min() < 0 or int(ids.max()) >= vocabulary:
                at = int(np.flatnonzero((ids.astype(np.int64) < 0) | (ids.astype(np.int64) >= vocabulary))[0])
                raise ToolError(
                    f"'{path}' has the id {ids[at]} at position {count + at:,}, and the vocabulary is {vocabulary:,}; "
                    "give --tokenizer the one that made these ids"
                )
            count += len(ids)
            yield ids.astype(id_type(vocabulary))
        if expected not in (None, count):
            raise ToolError(f"'{path}' has {count:,} ids, and its header says {expected:,}; copy or download it again")


def _read_npy_header(path: Path, stream: "io.BufferedReader[io.RawIOBase]") -> tuple[np.dtype[Any], int]:
    npy: Any = np.lib.format
    try:
        read_header = npy.read_array_header_1_0 if npy.read_magic(stream) == (1, 0) else npy.read_array_header_2_0
        shape, column_major, dtype = read_header(stream)
    except ValueError as error:
        raise ToolError(f"'{path}' is not a .npy file ({first_line(error)}); copy or download it again") from error
    if dtype.kind not in "iu" or (column_major and len(shape) > 1):
        order = " in column-major order" * column_major
        raise ToolError(
            f"'{path}' holds {dtype} of shape {shape}{order}; save the token ids as a flat array of integers"
        )
    return dtype, math.prod(shape)


def _check_is_uint16(path: Path, start: bytes) -> None:
    """A file without a header is taken for nanoGPT's only if nothing shows it to be something else."""
    if magic := magic_of(start):
        raise ToolError(f"'{path}' is {magic.noun}, not text or bare token ids; leave it out")
    if start.startswith((ZIP_MAGIC, b"\x80\x02\x8a\x0a")):
        raise ToolError(f"'{path}' is an archive or a PyTorch file, not token ids; `gpt2tool import` converts models")
    halves = np.frombuffer(start, "<u2", len(start) // 4 * 2)
    # An id is below 2^20, so in a file of 32-bit ids every second 16-bit word is below 16.
    if len(halves) >= 16 and halves[1::2].max() < 16 <= halves[::2].max():
        raise ToolError(f"'{path}' seems to hold 32-bit ids; add --format uint32, or --format uint16 if it does not")
