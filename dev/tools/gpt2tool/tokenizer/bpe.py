"""The Tokenizer class, which reads and writes both tokenizer.json and gpt2_tokenizer.bin."""

import json
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gpt2tool.console import notice
from gpt2tool.errors import ToolError, first_line
from gpt2tool.formats.tokenizer_file import MAX_TOKEN_BYTES, pack_tokenizer, read_tokenizer
from gpt2tool.json_file import JsonObject, read_json_object
from gpt2tool.tokenizer import gpt2_rules
from gpt2tool.tokenizer.gpt2_rules import END_OF_TEXT, spell, unspell

BIN_NAME, JSON_NAME = "gpt2_tokenizer.bin", "tokenizer.json"
BYTE_TOKENS = [*(bytes([byte]) for byte in range(256)), END_OF_TEXT.encode()]
END_OF_TEXT_NAMES = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
END_OF_TEXT_MARK = "end_of_text"  # A key of our own on an added token, where the names alone would choose another.

BatchEncoder = Callable[[list[str]], list[NDArray[Any]]]


@dataclass(frozen=True)
class Declared:
    """What a Hugging Face folder says that its texts end with."""

    model_ids: tuple[int, ...] = ()
    tokenizer_name: str | None = None


NOTHING_DECLARED = Declared()


@dataclass(frozen=True)
class Tokenizer:
    origin: str  # For messages.
    spec: JsonObject  # The contents of its tokenizer.json.
    end_of_text: int
    table: list[bytes] | None  # Each id's bytes; None if a gpt2_tokenizer.bin cannot describe this tokenizer.
    opening: str | None = None  # The token that its post-processor put before each text.

    @classmethod
    def from_table(cls, origin: str, table: list[bytes], end_of_text: int) -> "Tokenizer":
        name = table[end_of_text].decode(errors="replace")
        vocabulary = {spell(token): index for index, token in enumerate(table) if index != end_of_text}
        spec = gpt2_rules.spec_of({**vocabulary, name: end_of_text}, gpt2_rules.recover_merges(vocabulary))
        if len(spec["model"]["vocab"]) != len(table):
            raise ToolError(f"'{origin}' has two tokens with the same bytes; use the tokenizer.json it was made from")
        spec["added_tokens"] = [gpt2_rules.special_token(name, end_of_text)]
        return cls(origin, spec, end_of_text, table)

    @classmethod
    def from_spec(cls, origin: str, spec: JsonObject, declared: Declared = NOTHING_DECLARED) -> "Tokenizer":
        try:
            _check_kind(origin, spec)
            end_of_text = _find_or_add_end_of_text(origin, spec, declared)
            opening = _opening_token(spec.get("post_processor"))
            _drop_what_changes_ids(spec)
            return cls(origin, spec, end_of_text, _exact_table(spec, end_of_text), opening)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise ToolError(
                f"'{origin}' is not a tokenizer.json ({error!r}); check that it is the right file"
            ) from error

    @classmethod
    def from_file(cls, path: Path, declared: Declared = NOTHING_DECLARED) -> "Tokenizer":
        if path.suffix.lower() == ".json":
            return cls.from_spec(str(path), read_json_object(path), declared)
        return cls.from_table(str(path), *read_tokenizer(path))

    @classmethod
    def of_bytes(cls) -> "Tokenizer":
        return cls.from_table("bytes", BYTE_TOKENS, 256)

    @cached_property
    def size(self) -> int:
        return 1 + max(_ids_of(self.spec).values())

    @property
    def end_of_text_name(self) -> str:
        return next(str(token["content"]) for token in self.spec["added_tokens"] if token["id"] == self.end_of_text)

    @property
    def ids(self) -> dict[str, int]:
        return _ids_of(self.spec)

    @property
    def special_names(self) -> list[str]:
        return [token["content"] for token in self.spec["added_tokens"] if token["special"]]

    @property
    def missing_bytes(self) -> bytes:
        return bytes(byte for byte in range(256) if spell(bytes([byte])) not in self.spec["model"]["vocab"])

    @property
    def file_name(self) -> str | None:
        """The file to leave for the trainer: none for plain bytes, and the .bin where that is exact."""
        if self.table is None:
            return JSON_NAME
        return None if self.table == BYTE_TOKENS else BIN_NAME

    def save(self, path: Path) -> None:
        if self.table and path.suffix == ".bin":
            path.write_bytes(pack_tokenizer(self.table, self.end_of_text))
        else:
            path.write_text(json.dumps(self.spec, ensure_ascii=False), encoding="utf-8")

    def opening_with_end_of_text(self) -> "Tokenizer":
        """For transformers, which then begins each prompt as a masked shard does."""
        name = self.end_of_text_name
        mark = {"SpecialToken": {"id": name, "type_id": 0}}
        first, second = ({"Sequence": {"id": text, "type_id": 0}} for text in "AB")
        template = {
            "type": "TemplateProcessing",
            "single": [mark, first],
            "pair": [mark, first, second],
            "special_tokens": {name: {"id": name, "ids": [self.end_of_text], "tokens": [name]}},
        }
        return replace(self, spec={**self.spec, "post_processor": template}, opening=name)

    def same_as(self, other: "Tokenizer") -> bool:
        return self.end_of_text == other.end_of_text and (self.table or self.spec) == (other.table or other.spec)

    def compile(self, special_tokens: bool = False) -> BatchEncoder:
        """Encodes texts on all cores, and adds and cuts nothing. A special token's name is text, unless asked for."""
        import tokenizers

        try:
            engine: Any = tokenizers.Tokenizer.from_str(json.dumps(self.spec))
            if hasattr(engine, "compile"):  # Release 1.0 changed the interface; transformers still asks for 0.x.
                switches = {"add_special_tokens": False, "encode_special_tokens": not special_tokens}
                encode = partial(engine.compile().encode_batch, **switches)
                return lambda texts: [np.from_dlpack(encoding.ids_dlpack) for encoding in encode(texts)]
        except Exception as error:  # Releases before 1.0 raise a plain Exception.
            raise ToolError(
                f"tokenizers {tokenizers.__version__} cannot load '{self.origin}' ({first_line(error)}); "
                "copy the file again; one that tokenizers 1.0 or later saved needs such a release to read it"
            ) from error
        engine.encode_special_tokens = not special_tokens
        encode = partial(engine.encode_batch_fast, add_special_tokens=False)
        return lambda texts: [np.array(encoding.ids, np.int64) for encoding in encode(texts)]


def _ids_of(spec: JsonObject) -> dict[str, int]:
    return {**spec["model"]["vocab"], **{token["content"]: token["id"] for token in spec["added_tokens"]}}


def _check_kind(origin: str, spec: JsonObject) -> None:
    model = spec["model"]
    byte_level = model.get("byte_level") or '"ByteLevel"' in json.dumps(
        [spec.get("pre_tokenizer"), spec.get("normalizer")]
    )
    if "merges" not in model or not byte_level:
        kind = "BPE over characters" if "merges" in model else model.get("type", "not BPE")
        raise ToolError(f"the tokenizer '{origin}' is {kind}; use a byte-level BPE tokenizer, such as GPT-2's")


def _drop_what_changes_ids(spec: JsonObject) -> None:
    """Training sees a text's own ids, so every file that is written from this one must give just those."""
    spec.update({key: None for key in ("truncation", "padding", "post_processor") if key in spec})
    if "dropout" in spec["model"]:
        spec["model"]["dropout"] = None


def _opening_token(processor: JsonObject | None) -> str | None:
    if not processor:
        return None
    if "processors" in processor:
        return next(filter(None, map(_opening_token, processor["processors"])), None)
    name: str | None = processor.get("cls", [None])[0]
    return name or processor.get("single", [{}])[0].get("SpecialToken", {}).get("id")


def _declared_name(declared: Declared, ids: dict[str, int], special: list[str]) -> str | None:
    """The model's word counts first. A config often keeps GPT-2's id by mistake, so an ordinary token's is ignored."""
    could_end = {ids[name]: name for name in (*special, *END_OF_TEXT_NAMES) if name in ids}
    names = [could_end[index] for index in declared.model_ids if index in could_end]
    if names and declared.tokenizer_name not in names:
        return names[0]
    return declared.tokenizer_name if declared.tokenizer_name in ids else None


def _find_or_add_end_of_text(origin: str, spec: JsonObject, declared: Declared) -> int:
    """Finds the token that opens documents, or adds one, and makes it special so that no text encodes to it."""
    added = spec.setdefault("added_tokens", [])
    ids = _ids_of(spec)
    special = [token["content"] for token in added if token["special"]]
    marked = [token["content"] for token in added if token.pop(END_OF_TEXT_MARK, False)]
    by_name = next((name for name in END_OF_TEXT_NAMES if name in special), END_OF_TEXT)
    name: str = marked[0] if marked else _declared_name(declared, ids, special) or by_name
    if name not in ids:
        ids[name] = 1 + max(ids.values())
        notice(f"'{origin}' has no end-of-text token, so {name} is added as id {ids[name]}")
    if name not in special:
        added[:] = [token for token in added if token["content"] != name]
        added.append(gpt2_rules.special_token(name, ids[name]))
        added.sort(key=lambda token: token["id"])
    if name != by_name:
        next(token for token in added if token["content"] == name)[END_OF_TEXT_MARK] = True
    return ids[name]


def _exact_table(spec: JsonObject, end_of_text: int) -> list[bytes] | None:
    """Each id's bytes, if GPT-2's rules rebuild the same tokenizer from those alone."""
    ids = _ids_of(spec)
    names = sorted(ids, key=ids.__getitem__)
    numbered_in_turn = [ids[name] for name in names] == list(range(len(names)))
    if not (numbered_in_turn and len(spec["added_tokens"]) == 1 and gpt2_rules.splits_like_gpt2(spec)):
        return None
    merges = [merge.split(" ") if isinstance(merge, str) else merge for merge in spec["model"]["merges"]]
    if merges != gpt2_rules.recover_merges({name: index for name, index in ids.items() if index != end_of_text}):
        return None
    try:
        table = [name.encode() if index == end_of_text else unspell(name) for index, name in enumerate(names)]
    except UnicodeEncodeError:
        return None
    has_every_byte = set(BYTE_TOKENS[:256]) <= set(table)
    return table if has_every_byte and all(0 < len(token) <= MAX_TOKEN_BYTES for token in table) else None
