"""Preference records: a prompt, a chosen answer and a rejected one."""

import os.path
from typing import Any

from gpt2tool.chat import ASCII_SPACE, Message, Role
from gpt2tool.errors import ToolError
from gpt2tool.prepare.turns import REMEDY, as_list

ANSWERS = ("chosen", "rejected")
# The first of these that is filled holds the prompt. Without one, it is what the two answers begin with.
PROMPTS = ("messages", "conversations", "prompt", "instruction", "question", "input")


def as_turns(value: Any) -> list[Any] | None:
    """None for plain text. LLaMA-Factory writes an answer as a lone turn, which a table's cell spells out."""
    is_spelled = isinstance(value, str) and value.lstrip().startswith("{")
    turns = [value] if isinstance(value, dict) else as_list(f"[{value}]" if is_spelled else value)
    if not isinstance(value, str):
        return turns
    has_roles = turns and all(isinstance(turn, dict) and ("role" in turn or "from" in turn) for turn in turns)
    return turns if has_roles else None


def split_texts(chosen: str, rejected: str) -> tuple[str, str, str]:
    """The prompt that both begin with, and the rest of each. It ends with a whole word, to be encoded as it was."""
    shared = os.path.commonprefix([chosen, rejected])  # noqa: RUF071 (these are texts, not paths)
    last_space = max(map(shared.rfind, ASCII_SPACE))
    prompt = shared[:last_space].rstrip(ASCII_SPACE) if last_space > 0 else shared
    return prompt, chosen[len(prompt) :], rejected[len(prompt) :]


def split_chats(place: str, chosen: list[Message], rejected: list[Message]) -> list[list[Message]]:
    """The turns that both begin with, and the rest of each."""
    shared = 0
    while shared + 1 < min(len(chosen), len(rejected)) and chosen[shared][:2] == rejected[shared][:2]:
        shared += 1
    for field, turns in zip(ANSWERS, (chosen, rejected), strict=True):
        if turns and turns[shared].role is not Role.ASSISTANT:
            raise ToolError(
                f"{place}: turn {shared + 1} of '{field}' is the {turns[shared].role.value}'s, and a pair is two "
                f"answers of the assistant to one prompt; {REMEDY}"
            )
    return [chosen[:shared], chosen[shared:], rejected[shared:]]
