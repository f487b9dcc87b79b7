"""hellaswag_val.bin: for each example a context, four endings and the index of the right one."""

import struct
from collections.abc import Sequence

from gpt2tool.formats.header import Magic, pack_header
from gpt2tool.formats.shard_file import MAX_VOCABULARY

VERSION, VERSION_32_BIT = 1, 2  # The second has the same words, twice as wide.
ENDINGS = 4
RECORD_MARK = 0xFFFF
MAX_EXAMPLES = 2**16  # A record's index and its length in bytes are uint16.
MAX_RECORD_TOKENS = 32_000


def pack_example(
    index: int, label: int, context: Sequence[int], endings: Sequence[Sequence[int]], vocabulary: int
) -> bytes:
    words = [index, label, len(endings)]
    for part in (context, *endings):
        words += [len(part), *part]
    length = 2 + len(words)
    layout = f"<{length}{'I' if vocabulary > MAX_VOCABULARY else 'H'}"
    return struct.pack(layout, RECORD_MARK, struct.calcsize(layout), *words)


def pack_examples(records: list[bytes], vocabulary: int) -> bytes:
    sizes = len(records), max(map(len, records))
    words = (VERSION_32_BIT, *sizes, vocabulary) if vocabulary > MAX_VOCABULARY else (VERSION, *sizes)
    return pack_header(Magic.HELLASWAG, *words) + b"".join(records)
