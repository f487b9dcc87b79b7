"""GPT-2's rules, which turn a bare list of tokens into a tokenizer: its word splitting, and merges ranked by id."""

from gpt2tool.json_file import JsonObject

END_OF_TEXT = "<|endoftext|>"

# A tokenizer.json spells each byte as a printable character: itself if it is one, else the next from U+0100.
_UNPRINTABLE = [*range(0x21), *range(0x7F, 0xA1), 0xAD]
_CHARACTER_OF_BYTE = {byte: 0x100 + rank for rank, byte in enumerate(_UNPRINTABLE)}
_BYTE_OF_CHARACTER = {character: byte for byte, character in _CHARACTER_OF_BYTE.items()}


def spell(token: bytes) -> str:
    return token.decode("latin-1").translate(_CHARACTER_OF_BYTE)


def unspell(token: str) -> bytes:
    return token.translate(_BYTE_OF_CHARACTER).encode("latin-1")


def recover_merges(vocabulary: dict[str, int]) -> list[list[str]]:
    """A token's merge is the last step of encoding that token. One that encoding cannot reach has none."""
    merges = []
    for token in sorted(vocabulary, key=vocabulary.__getitem__):
        parts = list(token)
        while len(parts) > 2:
            pairs = (parts[at] + parts[at + 1] for at in range(len(parts) - 1))
            known = [(vocabulary[pair], at) for at, pair in enumerate(pairs) if pair in vocabulary]
            if not known:
                break
            at = min(known)[1]
            parts[at : at + 2] = [parts[at] + parts[at + 1]]
        if len(parts) == 2 and parts[0] in vocabulary and parts[1] in vocabulary:
            merges.append(parts)
    return merges


def special_token(content: str, token_id: int) -> JsonObject:
    switches = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized"), False)
    return {"id": token_id, "content": content, "special": True, **switches}


def spec_of(vocabulary: dict[str, int], merges: list[list[str]]) -> JsonObject:
    """The contents of a tokenizer.json, in the version that every release of `tokenizers` reads."""
    byte_level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [],
        "normalizer": None,
        "pre_tokenizer": byte_level,
        "post_processor": None,
        "decoder": byte_level,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges},
    }


def splits_like_gpt2(spec: JsonObject) -> bool:
    splitter, model = spec.get("pre_tokenizer") or {}, spec["model"]
    return (
        splitter.get("type") == "ByteLevel"
        and splitter.get("use_regex", True)
        and not splitter.get("add_prefix_space")
        and not spec.get("normalizer")
        and not any(model.get(key) for key in ("continuing_subword_prefix", "end_of_word_suffix", "ignore_merges"))
    )
