"""hellaswag_val.bin: for each example a context, four endings and the index of the right one."""

import struct
from collections.abc import Sequence

from gpt2tool.formats.header import Magic, pack_header

VERSION = 1
ENDINGS = 4
RECORD_MARK = 0xFFFF
MAX_EXAMPLES = 2**16  # A record's index and its length in bytes are uint16.
MAX_RECORD_TOKENS = 32_000


def pack_example(index: int, label: int, context: Sequence[int], endings: Sequence[Sequence[int]]) -> bytes:
    words = [index, label, len(endings)]
    for part in (context, *endings):
        words += [len(part), *part]
    length = 2 + len(words)
    return struct.pack(f"<{length}H", RECORD_MARK, 2 * length, *words)


def pack_examples(records: list[bytes]) -> bytes:
    return pack_header(Magic.HELLASWAG, VERSION, len(records), max(map(len, records))) + b"".join(records)
