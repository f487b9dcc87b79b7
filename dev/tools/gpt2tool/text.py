"""Bytes to text, as the trainer does it: UTF-8 unless a byte-order mark says otherwise, and any line ends as \\n."""

import codecs
import io
import re
from collections.abc import Iterator

from gpt2tool.errors import ToolError

BLOCK_CHARACTERS = 1 << 16
MAX_LINE_CHARACTERS = 1 << 26

# UTF-32's little-endian mark begins with UTF-16's, so it comes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
    codecs.BOM_UTF8: "utf-8-sig",
}
_UNDECODED = re.compile("[\udc80-\udcff]")


def text_blocks(name: str, stream: "io.BufferedReader[io.RawIOBase]", encoding: str = "utf-8") -> Iterator[str]:
    start = stream.peek(4)
    encoding = next((marked for mark, marked in _MARKS.items() if start.startswith(mark)), encoding)
    remedy = "save it as UTF-8, or give `gpt2tool prepare` its encoding, as in --encoding cp1252"
    line = 1
    try:
        # Escaping a bad byte, where raising would lose the block, lets the message give its line.
        with io.TextIOWrapper(stream, encoding, errors="surrogateescape") as reader:
            while block := reader.read(BLOCK_CHARACTERS):
                if (zero := block.find("\0")) >= 0:
                    line += block.count("\n", 0, zero)
                    raise ToolError(
                        f"'{name}' has a zero byte on line {line}, so it is binary, or UTF-16 without a byte-order "
                        "mark; save it as UTF-8"
                    )
                if not is_unicode(block) and (bad := _UNDECODED.search(block)):
                    line += block.count("\n", 0, bad.start())
                    byte = ord(bad.group()) & 0xFF
                    raise ToolError(f"'{name}' is not {encoding}: line {line} has the byte {byte:#04x}; {remedy}")
                line += block.count("\n")
                yield block
    except UnicodeError as error:
        raise ToolError(f"'{name}' cannot be read as {encoding}, at line {line} or after it; {remedy}") from error


def numbered_lines(name: str, blocks: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Lines keep their \\n, so that a last line which was cut short can be told."""
    parts: list[str] = []
    number, length = 1, 0
    for block in blocks:
        *ended, rest = block.split("\n")
        for end in ended:
            yield number, "".join([*parts, end, "\n"])
            number, parts, length = number + 1, [], 0
        parts.append(rest)
        length += len(rest)
        if length > MAX_LINE_CHARACTERS:
            raise ToolError(
                f"'{name}' line {number} passes the limit of {MAX_LINE_CHARACTERS:,} characters; put one record a line"
            )
    if length:
        yield number, "".join(parts)


def is_unicode(text: str) -> bool:
    """False if it holds half of a surrogate pair."""
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True
