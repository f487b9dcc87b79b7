"""A record's turns, as OpenAI, ShareGPT, Axolotl and LLaMA-Factory write them, to messages."""

import ast
import json
import warnings
from collections import defaultdict
from collections.abc import Callable, Container
from dataclasses import dataclass
from typing import Any

from gpt2tool.chat import Message, Role
from gpt2tool.errors import ToolError
from gpt2tool.json_file import JsonObject
from gpt2tool.prepare.records import Number, as_text, checked_text, is_blank

ROLES = {
    **dict.fromkeys(("system", "developer"), Role.SYSTEM),
    **dict.fromkeys(("user", "human"), Role.USER),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "bard", "bing", "model"), Role.ASSISTANT),
}
TRAINING_SWITCHES = ("weight", "train", "training", "loss")
# Keys of a turn that change what it means, and that the chat template has no place for.
UNSUPPORTED = {
    **dict.fromkeys(("tool_calls", "function_call", "tool_call_id"), "tool use"),
    **dict.fromkeys(("reasoning_content", "reasoning", "thinking"), "reasoning apart from the answer"),
    **dict.fromkeys(("train_detail", "training_detail"), "targets inside a turn"),
    **dict.fromkeys(("audio", "images"), "anything but text"),
}
REMEDY = "mend or remove that record"


def refusal(place: str, field: str, why: str) -> ToolError:
    return ToolError(f"{place}: '{field}' {why}; {REMEDY}, or add --ignore-field {field} if it does not matter")


def is_empty(value: Any) -> bool:
    """Blank, or an empty list or object, which a table's cell spells out."""
    return is_blank(value) or value in ([], {}, "[]", "{}", "null")


def as_switch(value: Any) -> bool | None:
    """None unless it is true, false, 1 or 0, which a table's cell spells out."""
    spelled = value.strip().casefold() if isinstance(value, str) else value
    return True if spelled in (1, "1", "1.0", "true") else False if spelled in (0, "0", "0.0", "false") else None


def as_list(value: Any) -> list[Any] | None:
    """A list in a table's cell is JSON, or Python's notation if pandas wrote it."""
    if isinstance(value, str) and value.lstrip().startswith("["):
        value = _parsed(value)
    return value if isinstance(value, list) else None


def _parsed(cell: str) -> Any:
    try:
        return json.loads(cell, parse_float=Number)
    except (ValueError, RecursionError):
        pass
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return ast.literal_eval(cell)
    except (ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
        return None


@dataclass(frozen=True)
class TurnReader:
    ignored: Container[str]  # What --ignore-field named, in lower case.
    on_unused: Callable[[str], None]

    def messages(self, place: str, field: str, value: Any) -> list[Message]:
        turns = as_list(value)
        if turns is None:
            seen = "null" if value is None else f"{value!r:.60}"
            raise ToolError(
                f"{place}: '{field}' is {seen}, not a list of messages; {REMEDY}, or if the records hold plain "
                "strings, give --field QUESTION --field ANSWER"
            )
        messages, names = [], defaultdict(set)
        for number, turn in enumerate(turns, 1):
            messages.append(self._message(f"{place}, turn {number} of '{field}'", turn))
            if "name" not in self.ignored and not is_blank(turn.get("name")):
                names[messages[-1].role].add(str(turn["name"]))
        if any(len(speakers) > 1 for speakers in names.values()):
            raise refusal(place, "name", "tells apart speakers of one role, and the chat template cannot")
        return messages

    def history(self, place: str, value: Any) -> list[Message]:
        """Earlier turns: LLaMA-Factory's pairs of a question and its answer, or messages."""
        pairs = as_list(value)
        if pairs and all(isinstance(pair, dict) for pair in pairs):
            return self.messages(place, "history", pairs)
        if pairs is None or not all(isinstance(pair, list | tuple) and len(pair) == 2 for pair in pairs):
            raise refusal(place, "history", f"is {value!r:.60}, not a list of [question, answer] pairs")
        return [
            Message(role, as_text(place, "history", text))
            for pair in pairs
            for role, text in zip((Role.USER, Role.ASSISTANT), pair, strict=True)
        ]

    def _message(self, place: str, turn: Any) -> Message:
        if not isinstance(turn, dict):
            raise ToolError(f"{place} is {turn!r:.60}, not an object with a role and a content; {REMEDY}")
        # A table gives every turn the keys of all the others, with nulls for those that it lacks.
        keys = {
            str(key): value for key, value in turn.items() if value is not None and str(key).lower() not in self.ignored
        }
        for key, meaning in UNSUPPORTED.items():
            if not is_empty(keys.pop(key, None)):
                raise refusal(place, key, f"is filled, and the chat template has no place for {meaning}")
        speaker = "from" if "from" in keys and "role" not in keys else "role"
        usual = "value" if speaker == "from" else "content"
        said = next((key for key in (usual, "content", "value", "refusal") if not is_blank(keys.get(key))), usual)
        for key in (speaker, said):
            if key not in keys:
                raise ToolError(f"{place} has no '{key}', only {list(keys)[:20]}; {REMEDY}")
        named = keys.pop(speaker)
        role = ROLES.get(str(named).strip().casefold())
        if role is None:
            raise ToolError(
                f"{place} has the unknown role {named!r:.60}; make it system, user (or human) or assistant (or gpt)"
            )
        message = Message(role, _content(place, said, keys.pop(said)), _is_trained(place, role, keys))
        if not is_blank(keys.get("refusal")):
            raise refusal(place, "refusal", f"and '{said}' are both filled, and a turn has one text")
        for key, value in keys.items():
            if key not in TRAINING_SWITCHES and not is_empty(value):
                self.on_unused(key)
        return message


def _is_trained(place: str, role: Role, turn: JsonObject) -> bool:
    switches = {key: as_switch(turn[key]) for key in TRAINING_SWITCHES if not is_blank(turn.get(key))}
    for key, switch in switches.items():
        if switch is None:
            raise refusal(place, key, f"is {turn[key]!r:.60}, and a turn can only be trained on (1) or not (0)")
        # OpenAI reads a weight only on an assistant's turn, so on another it asks for nothing.
        if switch and role is not Role.ASSISTANT and key != "weight":
            raise refusal(place, key, "is true, and only an assistant's turn can be trained on")
    return all(switches.values())


def _content(place: str, key: str, value: Any) -> str:
    """OpenAI's content may come in typed parts."""
    if not isinstance(value, list):
        return as_text(place, key, value)
    texts = []
    for part in value:
        if not isinstance(part, dict) or part.get("type") not in ("text", "refusal"):
            texts.append(checked_text(place, key, part))
            continue
        for switch in TRAINING_SWITCHES:
            if not is_blank(part.get(switch)) and not as_switch(part[switch]):
                raise ToolError(
                    f"{place}: '{switch}' marks a part of '{key}', and a turn is trained on whole; {REMEDY}"
                )
        texts.append(checked_text(place, key, part.get(part["type"])))
    return "".join(texts)
