"""Records from CSV and TSV. The header is the first line that names a wanted column, and it shows the separator."""

import csv
import itertools
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from gpt2tool import text
from gpt2tool.console import Progress, notice
from gpt2tool.errors import ToolError
from gpt2tool.prepare.records import Fields, NotACorpus, OnBadRecord, Record, find_field, stop
from gpt2tool.prepare.streams import read_unchecked_text
from gpt2tool.text import NotText, check_text, numbered_lines

SEPARATORS = ",\t;|"
HEADER_SEARCH_LINES = 30
_NO_SEPARATOR = "\x1f"  # For a file of one column, whose commas are text even without quotes.


class Header(NamedTuple):
    line: int  # Counted from 1.
    names: list[str]
    dialect: dict[str, Any]


def csv_records(
    path: Path,
    progress: Progress,
    field: str | Fields = "text",
    encoding: str = "utf-8",
    on_bad: OnBadRecord = stop,
    quoting: bool = True,
) -> Iterator[Record]:
    csv.field_size_limit(text.MAX_LINE_CHARACTERS)
    name, fields = str(path), Fields.of(field)
    blocks = read_unchecked_text(path, progress.advance, encoding)
    lines = (line.lstrip("\ufeff") for _, line in numbered_lines(name, blocks))
    start = list(itertools.islice(lines, HEADER_SEARCH_LINES))
    if not any(map(str.strip, start)) and len(start) < HEADER_SEARCH_LINES:
        return
    header = _find_header(path, start, fields, encoding)
    fields.columns(path, header.names)
    width = len(header.names)
    named_width = max(index for index, name in enumerate(header.names, 1) if name.strip())
    style = {**header.dialect, "strict": True, **({} if quoting else {"quoting": csv.QUOTE_NONE})}
    reader = csv.reader(itertools.chain(start[header.line :], lines), **style)
    remedy = "mend that row" + ", or add --no-quoting if quotes are plain text in this file" * quoting
    while True:
        line = header.line + reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            last = header.line + reader.line_num
            on_bad(ToolError(f"'{name}' line {line}{f' to {last}' * (last > line)} is not a row ({error}); {remedy}"))
            continue
        contents = "".join(row)
        if not contents.strip() or (width > 1 and row == header.names):  # `cat` leaves a header inside a file.
            continue
        try:
            check_text(name, contents, line, encoding)
        except NotText as error:
            on_bad(error)
            continue
        # Spreadsheets add and drop empty cells at the end of a row. Any other mismatch means a text without its quotes.
        if len(row) < named_width or any(map(str.strip, row[width:])):
            on_bad(ToolError(f"'{name}' line {line} has {len(row)} cells, and the header has {width}; {remedy}"))
        else:
            yield f"'{name}' line {line}", dict(zip(header.names, row, strict=False))


def _find_header(path: Path, lines: list[str], fields: Fields, encoding: str) -> Header:
    filled = [(number, line) for number, line in enumerate(lines, 1) if line.strip(f'{SEPARATORS} "\n')]
    for index, (number, line) in enumerate(filled):
        header = _as_header(number, line, fields)
        if header is None:
            continue
        following = index + 1 < len(filled) and _as_header(*filled[index + 1], fields)
        if following and _named(header) == 1 < _named(following):
            raise ToolError(f"'{path}' line {number} or line {following.line} could be the header; remove the title")
        titles = [line for _, line in filled[:index] if not re.fullmatch(r'"?sep=.?"?\s*', line)]  # Excel's own line.
        if titles:
            notice(f"'{path}': the header is on line {number}, so the {len(titles)} line(s) above it are left out")
        return header
    try:
        check_text(str(path), "".join(lines), 1, encoding)
    except NotText as error:
        raise NotACorpus(str(error)) from error
    first = filled[0][1].strip() if filled else ""
    others = (
        "add a header, or read the file as it is with --format text" if fields.plain_text_will_do else "or add a header"
    )
    raise NotACorpus(
        f"'{path}' has no column {fields.missing([])}: it starts {first[:100]!r}; {fields.remedy}, {others}",
        re.split(f'[{SEPARATORS}"]', first),
    )


def _as_header(number: int, line: str, fields: Fields) -> Header | None:
    """The line's cells, under the separator that gives the most of them and one that is required."""
    headers = []
    for separator in (_NO_SEPARATOR, *SEPARATORS):
        # A header typed as `id, text` has rows typed as `0, "a, b"`.
        dialect: dict[str, Any] = {"delimiter": separator, "skipinitialspace": f"{separator} " in line}
        with suppress(csv.Error):
            names = next(csv.reader([line], **dialect))
            if any(find_field(field, [name]) for name in names for field in fields.required):
                headers.append(Header(number, names, dialect))
    return max(headers, key=lambda header: len(header.names), default=None)


def _named(header: Header) -> int:
    return sum(bool(name.strip()) for name in header.names)
