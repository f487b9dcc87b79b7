"""Small JSON files: configurations, indexes and tokenizers."""

import json
from pathlib import Path
from typing import Any

from gpt2tool.errors import ToolError, first_line

JsonObject = dict[str, Any]
MAX_BYTES = 256 << 20


def read_json_object(path: Path) -> JsonObject:
    if (size := path.stat().st_size) > MAX_BYTES:
        raise ToolError(f"'{path}' has {size:,} bytes, and the limit is {MAX_BYTES:,}; check that it is the right file")
    try:
        value = json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ToolError(f"'{path}' is not JSON ({first_line(error)}); copy or download it again") from error
    if not isinstance(value, dict):
        raise ToolError(f"'{path}' does not hold a JSON object; check that it is the right file")
    return value


def write_json_object(path: Path, value: JsonObject) -> None:
    path.write_text(json.dumps(value, indent=2) + "\n", encoding="ascii")
