"""gpt2_tokenizer.bin: the bytes of each token in id order, and the end-of-text id."""

from pathlib import Path

from gpt2tool.errors import ToolError
from gpt2tool.formats.header import HEADER_BYTES, Magic, pack_header, read_header

MAX_TOKEN_BYTES = 255
VERSION_1_END_OF_TEXT = 50256


def pack_tokenizer(tokens: list[bytes], end_of_text: int) -> bytes:
    records = b"".join(bytes([len(token)]) + token for token in tokens)
    return pack_header(Magic.TOKENIZER, 2, len(tokens), end_of_text) + records


def read_tokenizer(path: Path) -> tuple[list[bytes], int]:
    remedy = "give --tokenizer a gpt2_tokenizer.bin or a tokenizer.json"
    version, count, end_of_text = read_header(path, Magic.TOKENIZER, remedy)[:3]
    if version == 1:
        end_of_text = VERSION_1_END_OF_TEXT
    if version not in (1, 2) or not 0 <= end_of_text < count:
        raise ToolError(
            f"'{path}' has an unusable header (version {version}, {count} tokens, end of text {end_of_text}); "
            "copy or download it again"
        )
    tokens = []
    with path.open("rb") as file:
        file.seek(HEADER_BYTES)
        for index in range(count):
            length = int.from_bytes(file.read(1), "little")
            tokens.append(file.read(length))
            if length == 0 or len(tokens[-1]) < length:
                raise ToolError(
                    f"'{path}' is truncated or damaged at token {index} of {count}; copy or download it again"
                )
    return tokens, end_of_text
