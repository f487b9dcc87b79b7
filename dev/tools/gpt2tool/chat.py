"""The chat template, twice: in Python for `prepare`, and in Jinja for the export. `generate --chat` is the third."""

from collections.abc import Iterable, Iterator
from enum import Enum
from typing import NamedTuple

ASCII_SPACE = " \t\n\r\v\f"

JINJA_TEMPLATE = r"""
{{- eos_token }}
{%- for message in messages %}
    {%- set content = message['content'].strip(' \t\n\r\v\f') %}
    {%- if message['role'] == 'system' %}
        {{- 'System: ' + content + '\n' }}
    {%- elif message['role'] == 'user' %}
        {{- 'User: ' + content + '\n' }}
    {%- elif message['role'] == 'assistant' %}
        {{- 'Assistant:' }}
        {%- generation %}
            {{- ' ' + content + eos_token }}
        {%- endgeneration %}
    {%- else %}
        {{- raise_exception('The role ' + message['role'] + ' is not system, user or assistant') }}
    {%- endif %}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- 'Assistant:' }}
{%- endif %}
""".strip()


class Role(Enum):
    """Each value is what opens a turn."""

    SYSTEM = "System:"
    USER = "User:"
    ASSISTANT = "Assistant:"


class Message(NamedTuple):
    role: Role
    content: str
    trained: bool = True  # False for an assistant's turn that is only context.


class Exchange(NamedTuple):
    """The text between two end-of-text tokens."""

    prompt: str
    answer: str | None  # None after the last assistant's turn, where no end-of-text token follows.
    trained: bool = True


def exchanges_of(messages: Iterable[Message]) -> Iterator[Exchange]:
    lines: list[str] = []
    for role, content, trained in messages:
        text = " " + content.strip(ASCII_SPACE)
        if role is Role.ASSISTANT:
            yield Exchange("".join([*lines, role.value]), text, trained)
            lines.clear()
        else:
            lines.append(f"{role.value}{text}\n")
    if lines:
        yield Exchange("".join(lines), None, trained=False)
