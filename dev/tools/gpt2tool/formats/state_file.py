"""The checksums that a checkpoint's state file keeps for its model file."""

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


def verify_model(model: ModelFile) -> None:
    """A model without one of our state files beside it has no checksums, and passes."""
    name = re.fullmatch(r"model_(\d+)\.bin", model.path.name)
    state = model.path.with_name(f"state_{name[1]}_00000.bin") if name else None
    if not (state and state.is_file() and (manifest := _read_manifest(state))):
        return
    with model.path.open("rb") as file:
        found = xxh3_64_hexdigest(file.read(HEADER_BYTES))
        while block := file.read(BLOCK_ELEMENTS * DTYPES[model.dtype].itemsize):
            found += xxh3_64_hexdigest(block)
    if found.encode() != manifest.get(b"model.header_checksum", b"") + manifest.get(b"model.checksums", b""):
        raise ToolError(
            f"'{model.path}' is damaged: it does not match the checksums in '{state}'; "
            "restore it from a copy, or export an earlier model"
        )


def _read_manifest(path: Path) -> dict[bytes, bytes] | None:
    with path.open("rb") as file:
        header = file.read(HEADER_BYTES).ljust(HEADER_BYTES, b"\0")
        magic, version, offset, size, checksum = PREAMBLE.unpack_from(header)
        if magic != MAGIC:
            return None
        file.seek(min(max(offset, 0), path.stat().st_size))
        manifest = file.read(min(max(size, 0), MOST_MANIFEST_BYTES))
    unsealed = PREAMBLE.pack(magic, version, offset, size, 0) + header[PREAMBLE.size :]
    if version not in (1, 2) or xxh3_64_intdigest(unsealed + manifest) != checksum:
        notice(f"the model cannot be verified: '{path}' is damaged, or from a later release")
        return None
    return {key: value for key, _, value in (entry.partition(b"=") for entry in manifest.split(b"\0"))}
