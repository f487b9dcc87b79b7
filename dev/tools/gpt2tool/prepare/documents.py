"""Files to documents. A text file is one; so is each record of JSON Lines and each row of Parquet."""

import json
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gpt2tool.console import Progress
from gpt2tool.errors import ToolError
from gpt2tool.formats.header import magic_of
from gpt2tool.json_file import JsonObject
from gpt2tool.prepare.inputs import damaged, format_of, open_bytes
from gpt2tool.text import is_unicode, numbered_lines, text_blocks

PARQUET_ROWS_AT_ONCE = 256

Record = tuple[str, JsonObject]  # Its place, for messages, and its fields.


class Document(NamedTuple):
    place: str
    blocks: Iterable[str]  # A long text is never in memory whole.


def read_documents(
    path: Path, progress: Progress, file_format: str | None = None, field: str = "text", encoding: str = "utf-8"
) -> Iterator[Document]:
    file_format = file_format or format_of(path) or "text"
    if file_format == "text":
        yield Document(f"'{path}'", read_text(path, progress, encoding))
        return
    if file_format == "parquet":
        records = parquet_records(path, [field], progress)
    else:
        records = json_records(path, progress, encoding)
    for place, record in records:
        if field not in record:
            raise ToolError(f"{place} has no field '{field}', only {list(record)[:20]}; name the text's with --field")
        yield Document(place, [checked_text(place, field, record[field])])


def checked_text(place: str, field: str, value: Any) -> str:
    if not isinstance(value, str):
        seen = "null" if value is None else f"{value!r:.60}"
        raise ToolError(f"{place}: '{field}' is {seen}, not a string; mend or remove that record")
    if not is_unicode(value):
        raise ToolError(f"{place}: '{field}' holds half of a UTF-16 surrogate pair; mend or remove that record")
    return value


def read_text(path: Path, progress: Progress, encoding: str = "utf-8") -> Iterator[str]:
    with open_bytes(path, progress.advance) as stream:
        if magic := magic_of(stream.peek(4)):
            raise ToolError(f"'{path}' is {magic.noun}, not text; leave it out")
        if stream.peek(5).startswith(b"PAR1\x15"):
            raise ToolError(f"'{path}' is Parquet, not text; add --format parquet")
        yield from text_blocks(str(path), stream, encoding)


def json_records(path: Path, progress: Progress, encoding: str = "utf-8") -> Iterator[Record]:
    for number, line in numbered_lines(str(path), read_text(path, progress, encoding)):
        line = line.lstrip("\ufeff").strip()  # `cat` leaves byte-order marks inside a file.
        if not line:
            continue
        place = f"'{path}' line {number}"
        if not line.startswith("{") or line == "{":
            raise ToolError(
                f"{place} is not a whole JSON object: it starts {line[:30]!r}; JSON Lines has one object a line, "
                "which `jq -c '.[]'` makes from an array and `jq -c .` from indented objects; --format text reads "
                "a file as it is"
            )
        try:
            yield place, json.loads(line)
        except (ValueError, RecursionError) as error:
            cause = f"column {error.colno}: {error.msg}" if isinstance(error, json.JSONDecodeError) else error
            raise ToolError(f"{place} is not JSON ({cause}); mend or remove that line") from error


def parquet_records(path: Path, columns: list[str], progress: Progress) -> Iterator[Record]:
    import pyarrow
    import pyarrow.parquet

    size, row, reported = path.stat().st_size, 0, 0
    try:
        # With a buffer, pages are read as they are needed; without one, whole row groups are.
        with path.open("rb") as file, pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False) as table:
            names = table.schema_arrow.names
            if missing := [column for column in columns if column not in names]:
                raise ToolError(f"'{path}' has no column '{missing[0]}', only {names}; name the text's with --field")
            for batch in table.iter_batches(PARQUET_ROWS_AT_ONCE, columns=columns, use_threads=False):
                for record in batch.to_pylist():
                    row += 1
                    yield f"'{path}' row {row}", record
                progress.advance(size * row // table.metadata.num_rows - reported)
                reported = size * row // table.metadata.num_rows
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise damaged(path, error) from error
