"""Instruction records, in each of their usual forms, to what the model is shown and what it is to answer."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from gpt2tool.chat import ASCII_SPACE, Message, Role
from gpt2tool.console import notice
from gpt2tool.errors import ToolError
from gpt2tool.json_file import JsonObject
from gpt2tool.prepare.corpus_reader import CorpusReader
from gpt2tool.prepare.inputs import Sources
from gpt2tool.prepare.pairs import ANSWERS, PROMPTS, as_turns, split_chats, split_texts
from gpt2tool.prepare.records import Fields, NotACorpus, is_blank, joined_text
from gpt2tool.prepare.split_names import Split
from gpt2tool.prepare.turns import REMEDY, ROLES, TurnReader, as_list, as_switch, is_empty, refusal

# In order of preference, since sets of conversations often repeat the first question as `prompt`.
FORMS = (
    ("messages",),
    ("conversations",),
    ("prompt", "completion"),
    ("instruction", "output"),
    ("instruction", "response"),
    ("question", "answer"),
    ("question", "response"),
)
CONTEXTS = ("input", "context", "article")  # They follow the question in the user's turn.
SYSTEM_PROMPTS = ("system", "system_prompt")
# If its form has no place for one of these, a record must say the same in the fields that are read.
ESSENTIAL = (*CONTEXTS, *SYSTEM_PROMPTS, "instruction", "question", "history", "chosen")
UNSUPPORTED = {
    **dict.fromkeys(("tools", "functions"), "tool use"),
    **dict.fromkeys(("images", "image", "videos", "video", "audios", "audio"), "anything but text"),
    **dict.fromkeys(("documents", "choices"), "a list that the answer depends on"),
    **dict.fromkeys(("corrected", "revision"), "an answer that replaces the first"),
    "chat_template_kwargs": "another template's settings",
}
VERDICTS = ("label", "kto_tag")  # Unpaired preferences: false marks an answer that the model should not give.
RECORD_SWITCHES = ("weight", "train")
INSTRUCTION_FIELDS = Fields(
    (*FORMS, ANSWERS),
    optional=(*ESSENTIAL, *UNSUPPORTED, *VERDICTS, *RECORD_SWITCHES),
    remedy="for other names give --field QUESTION --field ANSWER",
    plain_text_will_do=False,
)


class Instruction(NamedTuple):
    place: str
    split: Split
    messages: list[Message]
    is_chat: bool  # False for a bare prompt and completion, which are two messages that no template frames.
    rejected: list[Message] | None = None  # Of a preference pair: the same prompt, with the worse answer.

    @property
    def chats(self) -> list[list[Message]]:
        return [self.messages] if self.rejected is None else [self.messages, self.rejected]


class InstructionReader(CorpusReader[Instruction]):
    """With --field, one field holds a list of messages, or the last of several holds the answer to the others."""

    EMPTY_NOUN = "record(s) with an empty answer"
    has_pairs = False  # Known once the first record is read.
    _ties = 0

    def read_all(self, sources: Sources) -> Iterator[Instruction]:
        places: dict[bool, str] = {}
        for instruction in super().read_all(sources):
            if instruction.split is not Split.TEST:
                self.has_pairs = instruction.rejected is not None
                places.setdefault(self.has_pairs, instruction.place)
            if len(places) > 1:
                raise ToolError(
                    f"{places[True]} is a preference pair, and {places[False]} has one answer; a run trains on one "
                    "kind, so prepare each kind in its own folder"
                )
            yield instruction
        if self._ties:
            notice(f"left out {self._ties:,} pair(s) whose two answers are the same")

    def read(self, path: Path, split: Split | None) -> Iterator[Instruction]:
        if self._format_of(path) == "text":
            raise NotACorpus(
                f"'{path}' is read as plain text, and --seq-len is for instruction records; leave --seq-len out, or "
                "name the file's --format"
            )
        fields = INSTRUCTION_FIELDS
        if self.fields:
            named = {field.casefold() for field in self.fields}
            optional = tuple(field for field in fields.optional if field not in named)
            fields = Fields((self.fields,), optional, remedy="check --field", plain_text_will_do=False)
        for place, own_split, record in self._records(path, fields, split):
            try:
                parse = self._parse_pair if not self.fields and _is_pair(record) else self._parse
                instruction = Instruction(place, own_split, *parse(place, record))
            except ToolError as error:
                self._on_bad(error)
                continue
            if not all(map(_has_answer, instruction.chats)):
                self.empty_documents += 1
            elif instruction.messages == instruction.rejected:
                self._ties += 1
            else:
                yield instruction

    def reject(self, place: str, error: ToolError) -> None:
        """For a record that was read, and that the chat template cannot take."""
        self._on_bad(ToolError(f"{place}: {error}"))

    @cached_property
    def _turns(self) -> TurnReader:
        return TurnReader(self.ignored, self._on_unused)

    def _parse(self, place: str, record: JsonObject) -> tuple[list[Message], bool, None]:
        form = self.fields or _form_of(record)
        # Each step takes from `rest` the fields that it honours.
        rest = {field: value for field, value in record.items() if field not in form and not is_empty(value)}
        _check_supported(place, form, rest)
        is_chat = bool(self.fields) or form != ("prompt", "completion") or _is_conversational(record, form)
        if is_chat:
            messages = self._chat(place, record, form, rest)
        else:
            prompt, completion = (joined_text(place, record, [field]) for field in form)
            messages = [Message(Role.USER, prompt), Message(Role.ASSISTANT, completion)]
        self._check_nothing_is_lost(place, form, rest, messages)
        return messages, is_chat, None

    def _parse_pair(self, place: str, record: JsonObject) -> tuple[list[Message], bool, list[Message]]:
        rest = {field: value for field, value in record.items() if field not in ANSWERS and not is_empty(value)}
        _check_supported(place, ANSWERS, rest)
        asked = next((field for field in PROMPTS if field in rest), "")
        rest.pop(asked, None)
        holds_turns = any(as_turns(record.get(field)) is not None for field in (asked, *ANSWERS))
        is_chat = holds_turns or asked not in ("", "prompt")
        if is_chat:
            prompt, chosen, rejected = self._chat_pair(place, record, asked, rest)
        else:
            question, *texts = (joined_text(place, record, [field]) for field in (asked, *ANSWERS))
            if not asked:
                question, *texts = split_texts(*texts)
            prompt = [Message(Role.USER, question)]
            chosen, rejected = ([Message(Role.ASSISTANT, text)] for text in texts)
        self._check_nothing_is_lost(place, (asked, *ANSWERS) if asked else ANSWERS, rest, prompt)
        prompt = [message._replace(trained=False) for message in prompt]
        return prompt + chosen, is_chat, prompt + rejected

    def _chat_pair(self, place: str, record: JsonObject, asked: str, rest: JsonObject) -> list[list[Message]]:
        """The prompt, and the two answers."""

        def answer(field: str) -> list[Message]:
            if (turns := as_turns(record[field])) is None:
                return [Message(Role.ASSISTANT, joined_text(place, record, [field]))]
            return self._turns.messages(place, field, turns)

        shared, chosen, rejected = split_chats(place, *map(answer, ANSWERS))
        if not (_has_answer(chosen) and _has_answer(rejected)):
            rest.clear()
            return [[], chosen, rejected]
        if not asked:
            prompt = []
        elif (turns := as_turns(record[asked])) is not None:
            prompt = self._turns.messages(place, asked, turns)
        else:
            prompt = self._question(place, record, [asked], rest)
        # Sets whose answers are whole chats often repeat the first question as `prompt`.
        said = {message.content.strip() for message in shared}
        if shared and not all(message.content.strip() in said for message in prompt):
            raise refusal(place, asked, "is not the prompt that 'chosen' and 'rejected' begin with")
        prompt = shared or prompt
        if not prompt or prompt[-1].role is not Role.USER:
            raise ToolError(f"{place}: no user's turn comes just before 'chosen' and 'rejected'; {REMEDY}")
        return [self._with_system(place, prompt, rest), chosen, rejected]

    def _check_nothing_is_lost(
        self, place: str, form: tuple[str, ...], rest: JsonObject, messages: list[Message]
    ) -> None:
        for field, value in rest.items():
            if field in ESSENTIAL and not _is_said(value, messages, or_answered=field in ("history", "chosen")):
                read = " and ".join(f"'{name}'" for name in form)
                raise refusal(place, field, f"is filled, and would be lost, since the record is read from {read}")
            self._on_unused(field)

    def _chat(self, place: str, record: JsonObject, form: tuple[str, ...], rest: JsonObject) -> list[Message]:
        *asked, answer = form
        if not asked:
            messages = self._turns.messages(place, answer, record[answer])
        elif _is_conversational(record, form):
            context = [message for field in asked for message in self._turns.messages(place, field, record[field])]
            if context and context[-1].role is Role.ASSISTANT:
                raise ToolError(
                    f"{place}: '{asked[-1]}' ends inside an assistant's turn, which is learnt whole; {REMEDY}"
                )
            messages = [message._replace(trained=False) for message in context]
            messages += self._turns.messages(place, answer, record[answer])
        else:
            messages = self._question(place, record, asked, rest)
            messages.append(Message(Role.ASSISTANT, joined_text(place, record, [answer])))
        if not any(role is Role.ASSISTANT for role, _, _ in messages) and "chosen" not in rest:
            raise ToolError(f"{place}: '{answer}' has no assistant turn, so there is nothing to learn; {REMEDY}")
        return self._with_system(place, messages, rest)

    def _question(self, place: str, record: JsonObject, asked: list[str], rest: JsonObject) -> list[Message]:
        """The user's turn, after any earlier ones."""
        contexts = [] if self.fields else [field for field in CONTEXTS if field in record and field not in asked]
        question = joined_text(place, record, asked + contexts)
        for field in contexts:
            rest.pop(field, None)
        messages = self._turns.history(place, rest.pop("history")) if "history" in rest else []
        return [*messages, Message(Role.USER, question)]

    def _with_system(self, place: str, messages: list[Message], rest: JsonObject) -> list[Message]:
        if system := next((field for field in SYSTEM_PROMPTS if field in rest), None):
            text = joined_text(place, {system: rest.pop(system)}, [system])
            if messages and messages[0].role is Role.SYSTEM:
                self._on_unused(system)  # As in LLaMA-Factory, the chat's own system turn replaces the field.
            elif text.strip(ASCII_SPACE):
                messages.insert(0, Message(Role.SYSTEM, text))
        return messages


def _has_answer(messages: list[Message]) -> bool:
    return any(role is Role.ASSISTANT and trained and text.strip(ASCII_SPACE) for role, text, trained in messages)


def _is_pair(record: JsonObject) -> bool:
    """A record that also has an answer of its own, in one of the other forms, is read for that."""

    def is_answered(form: tuple[str, ...]) -> bool:
        if len(form) > 1:
            return not is_empty(record[form[-1]])
        last = (as_list(record[form[0]]) or [None])[-1]
        role = last.get("role") or last.get("from") if isinstance(last, dict) else None
        return ROLES.get(str(role).strip().casefold()) is Role.ASSISTANT

    if not all(field in record for field in ANSWERS):
        return False
    forms = [form for form in FORMS if all(field in record for field in form)]
    return not forms or (any(not is_empty(record[field]) for field in ANSWERS) and not any(map(is_answered, forms)))


def _form_of(record: JsonObject) -> tuple[str, ...]:
    """A table that mixes forms has every form's columns, and fills only one form's in each row."""
    forms = [form for form in FORMS if all(field in record for field in form)]
    return max(forms, key=lambda form: (not is_empty(record[form[-1]]), not is_blank(record[form[0]])))


def _is_conversational(record: JsonObject, form: tuple[str, ...]) -> bool:
    """TRL's prompt and completion may be lists of messages, also inside the cells of a table."""

    def holds_turns(value: Any) -> bool:
        turns = as_list(value) or [None]
        return all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns)

    return isinstance(record[form[-1]], list) or all(holds_turns(record[field]) for field in form)


def _check_supported(place: str, form: tuple[str, ...], rest: JsonObject) -> None:
    for field, value in rest.items():
        if field in UNSUPPORTED:
            raise refusal(place, field, f"is filled, and the chat template has no place for {UNSUPPORTED[field]}")
        # Outside TRL's form, a label of 0 is more likely the number of a class.
        is_verdict = field == "kto_tag" or "completion" in form or str(value).strip().isalpha()
        if field in VERDICTS and is_verdict and as_switch(value) is False:
            raise refusal(place, field, "is false, which marks an answer that the model should not give")
        if field in RECORD_SWITCHES and not as_switch(value):
            raise refusal(place, field, f"is {value!r:.60}, and every record is trained on with the same weight")


def _is_said(value: Any, messages: list[Message], or_answered: bool) -> bool:
    """Whether the prompts have all of this field's text, as when a set keeps the columns that it was made from."""
    said = "\n".join(text for role, text, _ in messages if or_answered or role is not Role.ASSISTANT)
    pending, position = [value], 0
    while pending:
        item = pending.pop()
        if isinstance(item, dict) and ("content" in item or "value" in item):
            pending.append(item.get("content") or item.get("value"))
        elif not isinstance(item, list) and (at := said.find(str(item or "").strip(), position)) >= 0:
            position = at
        elif (items := as_list(item)) is not None:
            pending += reversed(items)
        else:
            return False
    return True
