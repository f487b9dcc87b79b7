"""The state file, read and written from docs/formats.md alone."""

import struct
from pathlib import Path

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

MAGIC, BLOCK = 20261225, 1 << 20
SIZES = {"FP32": 4, "BF16": 2}


def checksums(data, dtype):
    step = BLOCK * SIZES[dtype]
    return "".join(xxh3_64_hexdigest(data[at : at + step]) for at in range(0, len(data), step))


def read_state(path):
    """The entries that do not describe ranges, and each range as (array, dtype, first index, bytes)."""
    data = Path(path).read_bytes()
    (manifest_offset,) = struct.unpack_from("<q", data, 8)
    entries = [tuple(entry.decode().split("=", 1)) for entry in data[manifest_offset:].split(b"\0")[:-1]]
    known, ranges, at = dict(entries), [], 1024
    for i in range(int(known["ranges"])):
        array, dtype, first, count = (known[f"range.{i}.{key}"] for key in ("array", "dtype", "first_index", "count"))
        ranges.append((array, dtype, int(first), data[at : (at := at + int(count) * SIZES[dtype])]))
    return [entry for entry in entries if not entry[0].startswith("range")], ranges


def write_state(path, entries, ranges, version=1):
    entries = [*entries, ("ranges", len(ranges))]
    for i, (array, dtype, first, data) in enumerate(ranges):
        fields = {"array": array, "dtype": dtype, "first_index": first, "count": len(data) // SIZES[dtype]}
        entries += [
            (f"range.{i}.{key}", value) for key, value in {**fields, "checksums": checksums(data, dtype)}.items()
        ]
    payload = b"".join(data for *_, data in ranges)
    manifest = "".join(f"{key}={value}\0" for key, value in entries).encode()

    def header(checksum):
        return struct.pack("<iiqqQ", MAGIC, version, 1024 + len(payload), len(manifest), checksum).ljust(1024, b"\0")

    Path(path).write_bytes(header(xxh3_64_intdigest(header(0) + manifest)) + payload + manifest)
