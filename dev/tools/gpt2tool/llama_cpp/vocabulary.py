"""A tokenizer as GGUF holds it: its tokens, and the name of one of llama.cpp's own ways to split a text."""

from contextlib import suppress

import gguf
from gguf import TokenType

from gpt2tool.chat import DEFAULT_TEMPLATE, ChatTemplate, Message, Role
from gpt2tool.console import notice
from gpt2tool.errors import ToolError
from gpt2tool.tokenizer.bpe import Tokenizer
from gpt2tool.tokenizer.chat_format import ChatFormat
from gpt2tool.tokenizer.splitters import splitter_of, steps_of


class Vocabulary:
    def __init__(self, tokenizer: Tokenizer, marks_prompts: bool) -> None:
        self.tokenizer, settings = tokenizer, tokenizer.settings
        self.source = settings.template or DEFAULT_TEMPLATE
        self.template = ChatTemplate(self.source, settings.template_path, tokenizer.token_names)
        self.chats = marks_prompts or settings.template is not None
        # The first of the stops is the template's eos_token.
        self.stops = list(dict.fromkeys([tokenizer.end_of_answer, *ChatFormat(tokenizer).stops]))
        self.opener = self._opener(tokenizer.prompt_start if marks_prompts else tokenizer.bos)
        self.names = {index: name for name, index in tokenizer.ids.items()}

    def _opener(self, token: int | None) -> int | None:
        """llama.cpp puts it before conversations as before plain prompts, so the template must open with it too."""
        if token is not None:
            with suppress(ToolError):  # A model is exported whatever its template.
                text = self.template.render([Message(Role.USER, "question")], asks=True)
                return token if text.startswith(self.tokenizer.name_of(token)) else None
        return token

    def add_to(self, writer: gguf.GGUFWriter, rows: int) -> None:
        tokenizer = self.tokenizer
        merges = [m.split(" ") if isinstance(m, str) else m for m in tokenizer.spec["model"]["merges"]]
        tokens = [self.names.get(index, f"[PAD{index}]") for index in range(rows)]
        types = self._types(rows)
        if tokenizer.is_byte_level:
            if not (splitter := splitter_of(tokenizer.spec)):
                raise _unknown(tokenizer)
            writer.add_tokenizer_model("gpt2")
            writer.add_tokenizer_pre(splitter)
            # llama.cpp needs one merge. Where there is none, nothing ever makes the left side of this one.
            writer.add_token_merges([" ".join(pair) for pair in merges] or ["never used"])
        else:
            writer.add_tokenizer_model("llama")
            writer.add_add_space_prefix(self._adds_space())
            # The pair with the highest score merges first.
            ranks = {"".join(pair): rank for rank, pair in reversed(list(enumerate(merges)))}
            writer.add_token_scores([-float(ranks.get(token, len(merges))) for token in tokens])
        writer.add_token_list(tokens)
        writer.add_token_types(types)
        self._add_roles(writer)
        writer.add_chat_template(self.source)

    def _types(self, rows: int) -> list[TokenType]:
        spec, ids = self.tokenizer.spec, self.tokenizer.ids
        types = [TokenType.NORMAL if index in self.names else TokenType.UNUSED for index in range(rows)]
        for token in spec["added_tokens"]:
            types[token["id"]] = TokenType.CONTROL if token["special"] else TokenType.USER_DEFINED
        if not self.tokenizer.is_byte_level:
            for name in ids.keys() & {f"<0x{byte:02X}>" for byte in range(256)}:
                types[ids[name]] = TokenType.BYTE
        return types

    def _add_roles(self, writer: gguf.GGUFWriter) -> None:
        tokenizer = self.tokenizer
        named = {role: tokenizer.ids[name] for role, name in tokenizer.token_names.items() if name in tokenizer.ids}
        writer.add_add_bos_token(self.opener is not None)
        writer.add_add_eos_token(False)
        writer.add_bos_token_id(
            named.get("bos_token", tokenizer.document_start) if self.opener is None else self.opener
        )
        writer.add_pad_token_id(named.get("pad_token", tokenizer.end_of_text))
        roles = writer.add_eos_token_id, writer.add_eot_token_id, writer.add_eom_token_id
        for add, stop in zip(roles, self.stops, strict=False):
            add(stop)
        for stop in self.stops[len(roles) :]:
            notice(f"GGUF names {len(roles)} stop tokens at most; give llama.cpp {self.names[stop]} as a stop string")

    def _adds_space(self) -> bool:
        """llama.cpp adds one at the start and after each special token, or never. A chat needs the second right."""
        steps = steps_of(self.tokenizer.spec)
        if any(step["type"] not in ("Prepend", "Replace", "Metaspace") for step in steps):
            raise _unknown(self.tokenizer)
        schemes = {s.get("prepend_scheme", s.get("prepend", "always")) for s in steps if s["type"] == "Metaspace"}
        return self.tokenizer.adds_space or "always" in schemes or ("first" in schemes and not self.chats)


def _unknown(tokenizer: Tokenizer) -> ToolError:
    return ToolError(
        f"the tokenizer '{tokenizer.origin}' splits text unlike those of GPT-2, SmolLM2, Llama, Qwen and Mistral, so "
        "llama.cpp would give other ids; export the model without --gguf"
    )
