"""Instruction records, in each of their usual forms, to what the model is shown and what it is to answer."""

from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from gpt2tool.chat import ASCII_SPACE, Message, Role
from gpt2tool.errors import ToolError
from gpt2tool.json_file import JsonObject
from gpt2tool.prepare.corpus_reader import CorpusReader
from gpt2tool.prepare.records import Fields, NotACorpus, is_blank, joined_text
from gpt2tool.prepare.split_names import Split
from gpt2tool.prepare.turns import REMEDY, TurnReader, as_list, as_switch, is_empty, refusal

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
    FORMS,
    optional=(*ESSENTIAL, *UNSUPPORTED, *VERDICTS, *RECORD_SWITCHES),
    remedy="for other names give --field QUESTION --field ANSWER",
    plain_text_will_do=False,
)


class Instruction(NamedTuple):
    place: str
    split: Split
    messages: list[Message]
    is_chat: bool  # False for a bare prompt and completion, which are two messages that no template frames.


class InstructionReader(CorpusReader[Instruction]):
    """With --field, one field holds a list of messages, or the last of several holds the answer to the others."""

    EMPTY_NOUN = "record(s) with an empty answer"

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
                messages, is_chat = self._parse(place, record)
            except ToolError as error:
                self._on_bad(error)
                continue
            if any(role is Role.ASSISTANT and trained and text.strip(ASCII_SPACE) for role, text, trained in messages):
                yield Instruction(place, own_split, messages, is_chat)
            else:
                self.empty_documents += 1

    def reject(self, place: str, error: ToolError) -> None:
        """For a record that was read, and that the chat template cannot take."""
        self._on_bad(ToolError(f"{place}: {error}"))

    @cached_property
    def _turns(self) -> TurnReader:
        return TurnReader(self.ignored, self._on_unused)

    def _parse(self, place: str, record: JsonObject) -> tuple[list[Message], bool]:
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
        for field, value in rest.items():
            if field in ESSENTIAL and not _is_said(value, messages, or_answered=field in ("history", "chosen")):
                read = " and ".join(f"'{name}'" for name in form)
                raise refusal(place, field, f"is filled, and would be lost, since the record is read from {read}")
            self._on_unused(field)
        return messages, is_chat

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
            contexts = [] if self.fields else [field for field in CONTEXTS if field in record]
            question = joined_text(place, record, asked + contexts)
            for field in contexts:
                rest.pop(field, None)
            messages = self._turns.history(place, rest.pop("history")) if "history" in rest else []
            messages += [Message(Role.USER, question), Message(Role.ASSISTANT, joined_text(place, record, [answer]))]
        if not any(role is Role.ASSISTANT for role, _, _ in messages) and "chosen" not in rest:
            raise ToolError(f"{place}: '{answer}' has no assistant turn, so there is nothing to learn; {REMEDY}")
        if system := next((field for field in SYSTEM_PROMPTS if field in rest), None):
            text = joined_text(place, {system: rest.pop(system)}, [system])
            if messages and messages[0].role is Role.SYSTEM:
                self._on_unused(system)  # As in LLaMA-Factory, the chat's own system turn replaces the field.
            elif text.strip(ASCII_SPACE):
                messages.insert(0, Message(Role.SYSTEM, text))
        return messages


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
