"""A conversation in a tokenizer's chat template, cut at its special tokens, with the answers marked."""

import itertools
import re
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import NamedTuple

from gpt2tool.chat import DEFAULT_TEMPLATE, ChatTemplate, Message, Role
from gpt2tool.errors import ToolError
from gpt2tool.tokenizer.bpe import Tokenizer

# While the template runs, a special token's name in a message is its id between two noncharacters, so that only the
# template's own names become tokens. The first of the two stands for itself as the id -1.
OPEN, CLOSE = "\ufdd0", "\ufdd1"
ESCAPE = re.compile(f"{OPEN}(-?[0-9]+){CLOSE}")
MAX_ANSWERS = 500  # In a model's own template, finding each answer takes a rendering of all that came before it.


class Stretch(NamedTuple):
    """A text that is encoded alone, and the special token after it."""

    text: str
    token: int | None
    prompt: str | None = None  # What follows this start of the text is a target, as is the token. None if nothing is.
    at_start: bool = False  # Some tokenizers put a space before the first text only.


class Rendering(NamedTuple):
    text: str
    answers: deque[range]  # In order. Each ends with a special token.


class ChatFormat:
    def __init__(self, tokenizer: Tokenizer, special_tokens: bool = False) -> None:
        """With `special_tokens`, a special token's name in a message becomes that token."""
        self._tokenizer, self._special_tokens = tokenizer, special_tokens
        settings = tokenizer.settings
        self._template = ChatTemplate(
            settings.template or DEFAULT_TEMPLATE, settings.template_path, tokenizer.token_names
        )
        self._ids = {token["content"]: token["id"] for token in tokenizer.spec["added_tokens"] if token["special"]}
        self._special_name = _any_of(self._ids)
        self._ids[OPEN] = -1
        self._hidden_name = _any_of({OPEN: -1} if special_tokens else self._ids)
        self._names = {id_: name for name, id_ in self._ids.items()}
        self._uncuttable = tokenizer.affects_neighbours if settings.template else set()

    @cached_property
    def stops(self) -> list[int]:
        """A base model's folder often has a template whose end of a turn is not among its stop tokens."""
        answer = f"{CLOSE}answer"
        end_of_turn = []
        with suppress(ToolError):  # A model is exported whatever its template.
            text = self._template.render([Message(Role.USER, "question"), Message(Role.ASSISTANT, answer)])
            end_of_turn = [self._ids[name] for name in self._special_name.findall(text.partition(answer)[2])[:1]]
        return list(dict.fromkeys([*self._tokenizer.stops, *end_of_turn]))

    def characters(self, messages: list[Message]) -> int:
        return len(self._template.render(messages))

    def records(self, messages: list[Message]) -> list[list[Stretch]]:
        """One record, or several if the template writes an answer differently once more turns follow it."""
        hidden = [
            message._replace(content=self._hidden_name.sub(self._escape, message.content)) for message in messages
        ]
        renderings = self._in_own_template(hidden) if self._tokenizer.settings.template else [self._in_default(hidden)]
        return [list(self._stretches(rendering)) for rendering in renderings]

    def _escape(self, name: re.Match[str]) -> str:
        return f"{OPEN}{self._ids[name[0]]}{CLOSE}"

    def _unescaped(self, text: str) -> str:
        return ESCAPE.sub(lambda escape: self._names.get(int(escape[1]), escape[0]), text)

    def _in_default(self, messages: list[Message]) -> Rendering:
        parts = self._template.render(messages, mark=OPEN + CLOSE).split(OPEN + CLOSE)
        ends = list(itertools.accumulate(map(len, parts)))
        trained = (message.trained for message in messages if message.role is Role.ASSISTANT)
        return Rendering("".join(parts), deque(itertools.compress(map(range, ends[::2], ends[1::2]), trained)))

    def _in_own_template(self, messages: list[Message]) -> list[Rendering]:
        answers = [at for at, message in enumerate(messages) if message.role is Role.ASSISTANT and message.trained]
        if len(answers) > MAX_ANSWERS:
            raise ToolError(f"it has {len(answers):,} answers, and the limit is {MAX_ANSWERS}; split the conversation")
        renderings = [Rendering(self._template.render(messages), deque())]
        for at in reversed(answers):
            prompt, answer, rest = self._last_answer(messages[: at + 1])
            if not renderings[-1].text.startswith(prompt + answer):
                renderings.append(Rendering(prompt + answer + rest, deque()))
            renderings[-1].answers.appendleft(range(len(prompt), len(prompt) + len(answer)))
        return [rendering for rendering in reversed(renderings) if rendering.answers]

    def _last_answer(self, messages: list[Message]) -> tuple[str, str, str]:
        """What the model is shown when it is asked, what it is to say up to its stop token, and what follows that."""
        if len(messages) == 1:
            raise ToolError("it opens with an answer, which a model's template has no prompt for; add the question")
        prompt = asked = self._template.render(messages[:-1], asks=True)
        whole = self._template.render(messages)
        # Mistral's template drops the system message once the last question has its answer.
        if not whole.startswith(asked) and messages[0].role is Role.SYSTEM and len(messages) > 2:
            asked = self._template.render(messages[1:-1], asks=True)
        names = self._special_name.finditer(whole, len(asked)) if whole.startswith(asked) else ()
        ends = [name.end() for name in names if self._ids[name[0]] in self.stops]
        if not ends:
            flaw = "no stop token after" if whole.startswith(asked) else "another text when it asks for than before"
            raise ToolError(
                f"the chat template in '{self._template.origin}' writes {flaw} an answer, so the model cannot learn "
                "from it; put another template in chat_template.jinja beside the tokenizer"
            )
        spelled = sum(self._ids[name] in self.stops for name in self._special_name.findall(messages[-1].content))
        end = ends[min(spelled, len(ends) - 1)]
        return prompt, whole[len(asked) : end], whole[end:]

    def _stretches(self, rendering: Rendering) -> Iterator[Stretch]:
        text, answers = rendering
        start = 0
        for name in self._special_name.finditer(text):
            if name[0] in self._uncuttable:
                raise ToolError(
                    f"the chat template uses {name[0]}, whose options in '{self._tokenizer.origin}' change the text "
                    "beside it; set its lstrip, rstrip, single_word and normalized to false"
                )
            prompt = self._unescaped(text[start : answers[0].start]) if answers and name.start() in answers[0] else None
            yield Stretch(self._unescaped(text[start : name.start()]), self._ids[name[0]], prompt, start == 0)
            start = name.end()
            if answers and answers[0].stop <= start:
                answers.popleft()
        yield Stretch(self._unescaped(text[start:]), None, None, start == 0)


def _any_of(names: dict[str, int]) -> re.Pattern[str]:
    return re.compile("|".join(map(re.escape, sorted(names, key=len, reverse=True))))
