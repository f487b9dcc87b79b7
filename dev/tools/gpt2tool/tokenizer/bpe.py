"""The Tokenizer class, which reads and writes both tokenizer.json and gpt2_tokenizer.bin."""

import json
import re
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
from gpt2tool.tokenizer.settings import NO_SETTINGS, Settings, read_settings

BIN_NAME, JSON_NAME = "gpt2_tokenizer.bin", "tokenizer.json"
BYTE_TOKENS = [*(bytes([byte]) for byte in range(256)), END_OF_TEXT.encode()]
END_OF_TEXT_NAMES = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>", "[EOS]")
END_OF_TEXT_MARK = "end_of_text"  # A key of our own on an added token, where the names alone would choose another.

BatchEncoder = Callable[[list[str]], list[NDArray[Any]]]


@dataclass(frozen=True)
class Tokenizer:
    origin: str  # For messages.
    spec: JsonObject  # The contents of its tokenizer.json.
    end_of_text: int
    table: list[bytes] | None  # Each id's bytes; None if a gpt2_tokenizer.bin cannot describe this tokenizer.
    opening: str | None = None  # The token that its post-processor put before each text.
    settings: Settings = NO_SETTINGS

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
    def from_spec(cls, origin: str, spec: JsonObject, settings: Settings = NO_SETTINGS) -> "Tokenizer":
        try:
            _check_kind(origin, spec)
            end_of_text = _find_or_add_end_of_text(origin, spec, settings)
            opening = _opening_token(spec, spec.get("post_processor"))
            _drop_what_changes_ids(spec)
            return cls(origin, spec, end_of_text, _exact_table(spec, end_of_text), opening, settings)
        except (KeyError, TypeError, AttributeError, ValueError) as error:
            raise ToolError(
                f"'{origin}' is not a tokenizer.json ({error!r}); check that it is the right file"
            ) from error

    @classmethod
    def from_file(cls, path: Path) -> "Tokenizer":
        if path.suffix.lower() == ".json":
            settings = read_settings(path.parent) if path.name == JSON_NAME else NO_SETTINGS
            return cls.from_spec(str(path), read_json_object(path), settings)
        return cls.from_table(str(path), *read_tokenizer(path))

    @classmethod
    def of_bytes(cls) -> "Tokenizer":
        return cls.from_table("bytes", BYTE_TOKENS, 256)

    @cached_property
    def size(self) -> int:
        return 1 + max(_ids_of(self.spec).values())

    @property
    def end_of_text_name(self) -> str:
        return self.name_of(self.end_of_text)

    def name_of(self, added_token: int) -> str:
        return next(str(token["content"]) for token in self.spec["added_tokens"] if token["id"] == added_token)

    @cached_property
    def ids(self) -> dict[str, int]:
        return _ids_of(self.spec)

    @cached_property
    def bos(self) -> int | None:
        """What the model's own tokenizer puts before a text. A tokenizer.json that is alone belongs to no model."""
        name = self.opening or ""
        return self.ids[name] if self.settings.found and name in self.special_names else None

    @property
    def document_start(self) -> int:
        """A document opens with this. If that is not the end of text, it closes with the end of text."""
        return self.end_of_text if self.bos is None else self.bos

    @cached_property
    def end_of_answer(self) -> int:
        """What a bare completion ends with."""
        return self.ids.get(self.token_names.get("eos_token", ""), self.end_of_text)

    @property
    def prompt_start(self) -> int | None:
        """A chat model that has no BOS is tuned on bare prompts as its own tokenizer gives them."""
        return self.document_start if self.end_of_answer == self.end_of_text else self.bos

    @cached_property
    def stops(self) -> list[int]:
        return list(
            dict.fromkeys([*(self.ids[name] for name in _declared(self.spec, self.settings)), self.end_of_text])
        )

    @cached_property
    def token_names(self) -> dict[str, str]:
        """The variables of its chat template."""
        if self.settings.template:
            return self.settings.names
        return {"bos_token": self.name_of(self.document_start), "eos_token": self.end_of_text_name}

    @property
    def has_settings(self) -> bool:
        return self._conventions != (self.end_of_text, {self.end_of_text}, None)

    @property
    def _conventions(self) -> tuple[int, set[int], str | None]:
        return self.document_start, set(self.stops), self.settings.template

    @cached_property
    def is_byte_level(self) -> bool:
        """Or else of SentencePiece's kind, which merges characters, and spells in bytes those that it lacks."""
        return _is_byte_level(self.spec)

    @cached_property
    def adds_space(self) -> bool:
        """Whether it puts a space before every text, also before one that has a space."""
        return '"Prepend"' in json.dumps(self.spec.get("normalizer"))

    @property
    def affects_neighbours(self) -> set[str]:
        """The added tokens that a text cannot simply be cut at."""
        options = ["lstrip", "rstrip", "single_word", *["normalized"] * self.adds_space]
        return {token["content"] for token in self.spec["added_tokens"] if any(map(token.get, options))}

    @property
    def special_names(self) -> list[str]:
        return [token["content"] for token in self.spec["added_tokens"] if token["special"]]

    @property
    def missing_bytes(self) -> bytes:
        names = (spell(bytes([byte])) if self.is_byte_level else f"<0x{byte:02X}>" for byte in range(256))
        return bytes(byte for byte, name in enumerate(names) if name not in self.spec["model"]["vocab"])

    @property
    def file_name(self) -> str | None:
        """The file to leave for the trainer: none for plain bytes, and the .bin where that is exact."""
        if self.table is None or self.has_settings:
            return JSON_NAME
        return None if self.table == BYTE_TOKENS else BIN_NAME

    def save(self, path: Path, opener: int | None = None) -> None:
        """The library puts the token `opener` before each text."""
        if self.table and path.suffix == ".bin":
            path.write_bytes(pack_tokenizer(self.table, self.end_of_text))
        else:
            spec = self.spec if opener is None else {**self.spec, "post_processor": self._opening_with(opener)}
            path.write_text(json.dumps(spec, ensure_ascii=False), encoding="utf-8")

    def _opening_with(self, token: int) -> JsonObject:
        name = self.name_of(token)
        mark = {"SpecialToken": {"id": name, "type_id": 0}}
        first, second = ({"Sequence": {"id": text, "type_id": 0}} for text in "AB")
        return {
            "type": "TemplateProcessing",
            "single": [mark, first],
            "pair": [mark, first, second],
            "special_tokens": {name: {"id": name, "ids": [token], "tokens": [name]}},
        }

    def encodes_like(self, other: "Tokenizer") -> bool:
        return self.end_of_text == other.end_of_text and (self.table or self.spec) == (other.table or other.spec)

    def same_as(self, other: "Tokenizer") -> bool:
        return self.encodes_like(other) and self._conventions == other._conventions

    def after_a_token(self) -> "Tokenizer":
        """For a text that follows a special token. It is this one, unless that puts a space before the first only."""
        steps = json.dumps({key: self.spec[key] for key in ("pre_tokenizer", "piece_normalizer") if key in self.spec})
        later, count = re.subn(r'("prepend(?:_scheme)?": )"first"', r'\1"never"', steps)
        return replace(self, spec={**self.spec, **json.loads(later)}) if count else self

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


def _is_byte_level(spec: JsonObject) -> bool:
    steps = json.dumps([spec.get("pre_tokenizer"), spec.get("normalizer")])
    return bool(spec["model"].get("byte_level")) or '"ByteLevel"' in steps


def _check_kind(origin: str, spec: JsonObject) -> None:
    model = spec["model"]
    if "merges" not in model or not (_is_byte_level(spec) or model.get("byte_fallback")):
        kind = "BPE over characters" if "merges" in model else model.get("type", "not BPE")
        raise ToolError(
            f"the tokenizer '{origin}' is {kind}; use a byte-level BPE tokenizer, such as GPT-2's, or one with "
            "byte_fallback, such as Mistral's"
        )


def _drop_what_changes_ids(spec: JsonObject) -> None:
    """Training sees a text's own ids, so every file that is written from this one must give just those."""
    spec.update({key: None for key in ("truncation", "padding", "post_processor") if key in spec})
    if "dropout" in spec["model"]:
        spec["model"]["dropout"] = None


def _opening_token(spec: JsonObject, processor: JsonObject | None) -> str | None:
    if not processor:
        return None
    if "processors" in processor:
        return next(filter(None, (_opening_token(spec, inner) for inner in processor["processors"])), None)
    first = (processor.get("single") or [{}])[0]
    by_id = (token["content"] for token in spec["added_tokens"] if [token["id"]] == first.get("ids"))  # Since 1.0.
    name: str | None = processor.get("cls", [None])[0] or first.get("SpecialToken", {}).get("id") or next(by_id, None)
    return name


def _declared(spec: JsonObject, settings: Settings) -> list[str]:
    """The model's word counts first. A config often keeps GPT-2's id by mistake, so an ordinary token's is ignored."""
    ids, special = _ids_of(spec), [token["content"] for token in spec["added_tokens"] if token["special"]]
    could_end = {ids[name]: name for name in (*special, *END_OF_TEXT_NAMES) if name in ids}
    names = [could_end[index] for index in settings.stop_ids if index in could_end]
    if (named := settings.names.get("eos_token", "")) in ids:
        names.insert(0 if named in names else len(names), named)
    return names


def _find_or_add_end_of_text(origin: str, spec: JsonObject, settings: Settings) -> int:
    """Finds the token that opens documents, or adds one, and makes it special so that no text encodes to it."""
    added = spec.setdefault("added_tokens", [])
    ids = _ids_of(spec)
    special = [token["content"] for token in added if token["special"]]
    marked = [token["content"] for token in added if token.pop(END_OF_TEXT_MARK, False)]
    by_name = next((name for name in END_OF_TEXT_NAMES if name in special), END_OF_TEXT)
    # What a chat model declares is the end of a turn, which never stood between its documents.
    declared = [] if settings.template and by_name in special else _declared(spec, settings)
    name: str = [*marked, *declared, by_name][0]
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
