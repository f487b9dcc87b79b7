"""Records from JSON Lines, a JSON array, or indented objects one after another. No file is in memory whole."""

import itertools
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from gpt2tool import text
from gpt2tool.console import Progress
from gpt2tool.errors import ToolError
from gpt2tool.prepare.records import Number, OnBadRecord, Record, is_blank, stop
from gpt2tool.prepare.streams import read_unchecked_text
from gpt2tool.text import NotText, check_text, checked_blocks, numbered_lines

_START_CHARACTERS = 1 << 12
_ARRAY_START = re.compile(r'\s*\[\s*([\[\]{"]|null|-?\d+\s*[,\]])')
_INDENTED_START = re.compile(r"\s*\{[ \t]*\n")
_NOT_SPACE = re.compile(r"[^\s\ufeff]")
# ijson would stream an array too, but it refuses the NaN that pandas writes, and turns a broken character into "?".
_DECODER = json.JSONDecoder(parse_float=Number)


def json_records(
    path: Path, progress: Progress, encoding: str = "utf-8", on_bad: OnBadRecord = stop, field: str = "text"
) -> Iterator[Record]:
    """An array's strings and nulls become records whose only field is `field`."""
    rest, start = read_unchecked_text(path, progress.advance, encoding), ""
    while len(start) < _START_CHARACTERS and (block := next(rest, "")):
        start += block
    blocks = itertools.chain([start], rest)
    if not (_ARRAY_START.match(start) or _INDENTED_START.match(start)):
        yield from _line_records(path, blocks, encoding, on_bad)
        return
    scanner = _Scanner(path, checked_blocks(str(path), blocks, encoding))
    for number, value in enumerate(scanner.elements() if scanner.peek() == "[" else scanner.values(), 1):
        place = f"'{path}' record {number}"
        if isinstance(value, dict):
            yield place, value
        elif isinstance(value, str) or is_blank(value):
            yield place, {field: value}
        else:
            on_bad(ToolError(f"{place} is {value!r:.60}, not an object or a string; mend or remove that record"))


def _line_records(path: Path, blocks: Iterator[str], encoding: str, on_bad: OnBadRecord) -> Iterator[Record]:
    name = str(path)
    for number, line in numbered_lines(name, blocks):
        line = line.lstrip("\ufeff").strip()  # `cat` leaves byte-order marks inside a file.
        if not line:
            continue
        place = f"'{name}' line {number}"
        try:
            check_text(name, line, number, encoding)
            record = _DECODER.decode(line) if line.startswith("{") else None
        except NotText as error:
            on_bad(error)
        except (ValueError, RecursionError) as error:
            cause = f"column {error.colno}: {error.msg}" if isinstance(error, json.JSONDecodeError) else error
            on_bad(ToolError(f"{place} is not JSON ({cause}); mend or remove that line"))
        else:
            if record is None:
                remedy = "JSON Lines has one object a line, and --format text reads a file as it is"
                on_bad(ToolError(f"{place} is not a whole JSON object: it starts {line[:30]!r}; {remedy}"))
            else:
                yield place, record


class _Scanner:
    """Decodes one JSON value at a time from blocks of text."""

    def __init__(self, path: Path, blocks: Iterator[str]) -> None:
        self._path, self._blocks = path, blocks
        self._buffer, self._position, self._first_line = "", 0, 1

    def peek(self) -> str:
        """Moves to the next character that is not white space, and returns it. At the end it returns ""."""
        while not (found := _NOT_SPACE.search(self._buffer, self._position)):
            self._position = len(self._buffer)
            if not self._read_more():
                return ""
        self._position = found.start()
        return found.group()

    def values(self) -> Iterator[Any]:
        while self.peek():
            yield self._value()

    def elements(self) -> Iterator[Any]:
        self._position += 1  # The opening bracket.
        while self.peek() != "]":
            yield self._value()
            if self.peek() == ",":
                self._position += 1
            elif self.peek() != "]":
                raise self._error("Expecting ',' or ']'", self._position)
        self._position += 1
        if self.peek():
            raise self._error("Extra data after the array", self._position)

    def _value(self) -> Any:
        # A value that fails, or that ends with the buffer, may go on in the next block.
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._position)
            except json.JSONDecodeError as error:
                too_long = len(self._buffer) - self._position > text.MAX_LINE_CHARACTERS
                limit = f", or a record passes the limit of {text.MAX_LINE_CHARACTERS:,} characters" * too_long
                if too_long or not self._read_more():
                    raise self._error(error.msg + limit, error.pos) from error
            except (ValueError, RecursionError) as error:
                raise self._error(str(error), self._position) from error
            else:
                if end < len(self._buffer) or not self._read_more():
                    self._position = end
                    return value

    def _read_more(self) -> bool:
        """At least doubles the unread text, so that a long value is not decoded again after every block."""
        parts = [self._buffer[self._position :]]
        wanted = len(parts[0])
        while wanted >= 0 and (block := next(self._blocks, "")):
            parts.append(block)
            wanted -= len(block)
        if len(parts) == 1:
            return False
        self._first_line += self._buffer.count("\n", 0, self._position)
        self._buffer, self._position = "".join(parts), 0
        return True

    def _error(self, cause: str, position: int) -> ToolError:
        line = self._first_line + self._buffer.count("\n", 0, position)
        return ToolError(f"'{self._path}' is not JSON (line {line}: {cause}); mend it there, or download it again")
