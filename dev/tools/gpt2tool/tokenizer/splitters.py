"""Tells which well-known family's way of splitting a text a tokenizer.json has. The names are llama.cpp's."""

from typing import Any

from gpt2tool.json_file import JsonObject

DIGITS = r"\p{N}"
GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
QWEN_WORDS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + SPACES
LLAMA3_WORDS = QWEN_WORDS.replace(r"|\p{N}|", r"|\p{N}{1,3}|")
LEAD, UPPER, LOWER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
TEKKEN_WORDS = f"{LEAD}{UPPER}*{LOWER}+|{LEAD}{UPPER}+{LOWER}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + SPACES

# By the patterns that split a text in turn, and whether a word of the vocabulary is taken whole.
SPLITTERS: dict[tuple[tuple[str, ...], bool], str] = {
    ((GPT2_WORDS,), False): "gpt-2",
    ((DIGITS, GPT2_WORDS), False): "smollm",
    ((QWEN_WORDS,), False): "qwen2",
    ((LLAMA3_WORDS,), True): "llama-bpe",
    ((TEKKEN_WORDS,), True): "tekken",
}


def steps_of(spec: JsonObject) -> list[JsonObject]:
    def flat(step: Any) -> list[JsonObject]:
        if step and step["type"] == "Sequence":
            return [leaf for inner in step.get("normalizers", step.get("pretokenizers")) for leaf in flat(inner)]
        return [step] if step else []

    return [step for key in ("normalizer", "piece_normalizer", "pre_tokenizer") for step in flat(spec.get(key))]


def splitter_of(spec: JsonObject) -> str | None:
    patterns = []
    for step in steps_of(spec):
        if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
            patterns += [GPT2_WORDS] * step.get("use_regex", True)
        elif step["type"] == "Digits" and step.get("individual_digits"):
            patterns.append(DIGITS)
        elif step["type"] == "Split" and step.get("behavior", "Isolated") == "Isolated" and not step.get("invert"):
            regex = step["pattern"].get("Regex")
            patterns.append(regex["pattern"] if isinstance(regex, dict) else regex)  # An object since tokenizers 1.0.
        elif step["type"] != "NFC":  # Qwen's. llama.cpp does not normalize, and nearly all text is in this form.
            return None
    return SPLITTERS.get((tuple(patterns), bool(spec["model"].get("ignore_merges"))))
