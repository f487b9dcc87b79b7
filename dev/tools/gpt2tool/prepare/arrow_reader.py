"""Records from Parquet and Arrow files, a batch of rows at a time."""

import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import IO, Any

from gpt2tool.console import Progress
from gpt2tool.errors import ToolError
from gpt2tool.prepare.records import Fields, OnBadRecord, Record, stop
from gpt2tool.prepare.streams import damaged, open_seekable

PARQUET_ROWS_AT_ONCE = 256

# Rows of the wanted columns, the names of all the columns, and the share of the file that is read so far.
_Batches = Iterator[tuple[Any, list[str], float]]


def parquet_records(
    path: Path, columns: list[str] | Fields, progress: Progress, on_bad: OnBadRecord = stop
) -> Iterator[Record]:
    def batches(file: IO[bytes]) -> _Batches:
        import pyarrow.parquet

        # With a buffer, pages are read as they are needed; without one, whole row groups are.
        table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
        names, rows = table.schema_arrow.names, 0
        wanted = Fields.of(columns).columns(path, names)
        for batch in table.iter_batches(PARQUET_ROWS_AT_ONCE, columns=wanted, use_threads=False):
            rows += len(batch)
            yield batch, names, rows / max(table.metadata.num_rows, 1)

    return _records(path, batches, progress, on_bad)


def arrow_records(
    path: Path, columns: list[str] | Fields, progress: Progress, on_bad: OnBadRecord = stop
) -> Iterator[Record]:
    """Takes Arrow's file format, which is Feather, and its stream format, which `save_to_disk` writes."""

    def batches(file: IO[bytes]) -> _Batches:
        import pyarrow.ipc

        is_file_format, size = file.read(6) == b"ARROW1", file.seek(0, os.SEEK_END)
        file.seek(0)
        reader = pyarrow.ipc.open_file(file) if is_file_format else pyarrow.ipc.open_stream(file)
        names = reader.schema.names
        wanted = Fields.of(columns).columns(path, names)
        for batch in map(reader.get_batch, range(reader.num_record_batches)) if is_file_format else reader:
            for first in range(0, len(batch), PARQUET_ROWS_AT_ONCE):
                yield batch.slice(first, PARQUET_ROWS_AT_ONCE).select(wanted), names, file.tell() / size

    return _records(path, batches, progress, on_bad)


def _records(
    path: Path, batches: Callable[[IO[bytes]], _Batches], progress: Progress, on_bad: OnBadRecord
) -> Iterator[Record]:
    import pyarrow

    size, row, reported = path.stat().st_size, 0, 0
    with open_seekable(path) as file:
        try:
            for batch, names, share in batches(file):
                unread, read = dict.fromkeys(names), batch.schema.names
                for values in _rows(batch):
                    row += 1
                    if values is None:
                        on_bad(ToolError(f"'{path}' row {row} is not UTF-8; mend or remove that row"))
                    else:
                        yield f"'{path}' row {row}", unread | dict(zip(read, values, strict=True))
                progress.advance(int(size * share) - reported)
                reported = int(size * share)
        except (pyarrow.ArrowException, OSError) as error:
            raise damaged(path, error) from error


def _values(column: Any) -> list[Any]:
    """Widened as it is, a 32-bit 0.1 would read as 0.10000000149011612."""
    values: list[Any] = (column.cast("string").cast("float64") if column.type == "float32" else column).to_pylist()
    return values


def _rows(batch: Any) -> list[tuple[Any, ...] | None]:
    """None stands for a row with a string that is not UTF-8."""
    try:
        return list(zip(*map(_values, batch.columns), strict=True))
    except UnicodeDecodeError:
        return [row for at in range(len(batch)) for row in _rows(batch.slice(at, 1))] if len(batch) > 1 else [None]
