"""What a checkpoint's state file says of its model file: its checksums, and how it was trained."""

import os
import re
import struct
from pathlib import Path

from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from gpt2tool.console import notice
from gpt2tool.errors import ToolError
from gpt2tool.formats.header import HEADER_BYTES
from gpt2tool.formats.model_file import DTYPES, ModelFile

MAGIC, BLOCK_ELEMENTS, MOST_MANIFEST_BYTES = 20261225, 1 << 20, 1 << 28
PREAMBLE = struct.Struct("<iiqqQ")


class _Unreadable(Exception):
    pass


def verify_model(model: ModelFile) -> None:
    """A model without one of our state files beside it has no checksums, and passes."""
    if not (state := _state_of(model.path)):
        return
    try:
        manifest = dict(_read_manifest(state))
    except _Unreadable:
        notice(f"the model cannot be verified: '{state}' is damaged, or from a later release")
        return
    if not manifest:
        return
    with model.path.open("rb") as file:
        found = xxh3_64_hexdigest(file.read(HEADER_BYTES))
        block_bytes = BLOCK_ELEMENTS * DTYPES[model.dtype].itemsize
        while block := file.read(min(block_bytes, model.end_of_weights - file.tell())):
            found += xxh3_64_hexdigest(block)
    if found.encode() != manifest.get(b"model.header_checksum", b"") + manifest.get(b"model.checksums", b""):
        raise ToolError(
            f"'{model.path}' is damaged: it does not match the checksums in '{state}'; "
            "restore it from a copy, or export an earlier model"
        )


def read_settings(model: Path) -> dict[str, str] | None:
    """The value of each flag, by its long name. None if no state file of ours can tell."""
    entries = _entries_for(model)
    flags = (os.fsdecode(value).partition("=") for key, value in entries if key == b"setting")
    return {flag: value for flag, _, value in flags} if entries else None


def was_tuned_on_masked_shards(model: Path) -> bool:
    """Older model files do not say so themselves. Without --mix, only masked shards are read by source."""
    entries = dict(_entries_for(model))
    by_source = b"order.sources" in entries and "--mix" not in (read_settings(model) or {})
    return by_source and entries.get(b"step") != entries.get(b"order.first_step")


def _entries_for(model: Path) -> list[tuple[bytes, bytes]]:
    try:
        return _read_manifest(state) if (state := _state_of(model)) else []
    except _Unreadable:
        return []


def _state_of(model: Path) -> Path | None:
    name = re.fullmatch(r"model_(\d+)\.bin", model.name)
    state = model.with_name(f"state_{name[1]}_00000.bin") if name else None
    return state if state and state.is_file() else None


def _read_manifest(path: Path) -> list[tuple[bytes, bytes]]:
    """Empty for one of llm.c's state files."""
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES).ljust(HEADER_BYTES, b"\0")
        magic, version, offset, size, checksum = PREAMBLE.unpack_from(header)
        if magic != MAGIC:
            return []
        file.seek(min(max(offset, 0), path.stat().st_size))
        manifest = file.read(min(max(size, 0), MOST_MANIFEST_BYTES))
    unsealed = PREAMBLE.pack(magic, version, offset, size, 0) + header[PREAMBLE.size :]
    if version not in (1, 2) or xxh3_64_intdigest(unsealed + manifest) != checksum:
        raise _Unreadable
    return [(key, value) for key, _, value in (entry.partition(b"=") for entry in manifest.split(b"\0"))]
