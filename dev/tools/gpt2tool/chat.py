"""Messages, and chat templates rendered as transformers renders them."""

import json
from collections.abc import Callable, Iterable
from datetime import datetime
from enum import Enum
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import jinja2
from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import CallBlock, Name, Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from gpt2tool.errors import ToolError, first_line

ASCII_SPACE = " \t\n\r\v\f"
_LITERAL = Path(__file__).with_name("default_template.inc").read_text(encoding="ascii")
DEFAULT_TEMPLATE = _LITERAL.partition('R"jinja(')[2].rpartition(')jinja"')[0]


class Role(Enum):
    SYSTEM = "system"
    USER = "user"
    ASSISTANT = "assistant"


class Message(NamedTuple):
    role: Role
    content: str
    trained: bool = True  # False for an assistant's turn that is only context.


class ChatTemplate:
    def __init__(self, source: str, origin: str, token_names: dict[str, str]) -> None:
        """`token_names` gives variables such as eos_token. `origin` is for messages."""
        self.origin = origin
        self._variables = {**token_names, "tools": None, "documents": None}
        self._template = self._guarded(lambda: _compiled(source))

    def render(self, messages: Iterable[Message], asks: bool = False, mark: str = "") -> str:
        """With `asks`, it ends where an answer begins. `mark` goes on both sides of each {% generation %} block."""
        turns = [{"role": role.value, "content": content} for role, content, _ in messages]
        variables = {**self._variables, "messages": turns, "add_generation_prompt": asks, "_generation_mark": mark}
        return str(self._guarded(lambda: self._template.render(variables)))

    def _guarded(self, action: Callable[[], Any]) -> Any:
        try:
            return action()
        except Exception as error:  # A template is a program, and can fail in any of Python's ways.
            raise ToolError(
                f"the chat template in '{self.origin}' fails ({first_line(error)}); mend the record, or put another "
                "template in chat_template.jinja beside the tokenizer"
            ) from error


class _Generation(Extension):
    tags = {"generation"}  # noqa: RUF012 (the base class declares it so)

    def parse(self, parser: Parser) -> Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return CallBlock(self.call_method("_marked", [Name("_generation_mark", "load")]), [], [], body, lineno=line)

    def _marked(self, mark: str, caller: Callable[[], str]) -> str:
        return mark + caller() + mark


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(f"it says: {message}")


def _to_json(value: Any, ensure_ascii: bool = False, indent: int | None = None, **options: Any) -> str:
    """Jinja's own escapes for HTML, and sorts the keys."""
    return json.dumps(value, ensure_ascii=ensure_ascii, indent=indent, **options)


@cache
def _compiled(source: str) -> jinja2.Template:
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    sandbox.globals.update(raise_exception=_raise_exception, strftime_now=lambda form: datetime.now().strftime(form))
    return sandbox.from_string(source)
