"""A Modelfile. Ollama's templates are Go's, so one is built from what the Jinja template writes around the turns."""

import json
import re
from typing import NamedTuple

from gpt2tool.chat import Message, Role
from gpt2tool.console import notice
from gpt2tool.errors import ToolError
from gpt2tool.llama_cpp.vocabulary import Vocabulary

FILE_NAME = "Modelfile"
SYSTEM, TURN = "\ufdd0", "\ufdd1"  # Noncharacters, which stand for the messages' contents.


class Frame(NamedTuple):
    """The texts between the contents of a conversation that ends with a question."""

    before_only_question: str
    before_first_question: str
    before_answer: str
    before_later_question: str
    before_last_question: str
    after_last_question: str

    def texts(self, questions: int) -> list[str]:
        if questions == 1:
            return [self.before_only_question, self.after_last_question]
        middle = [self.before_answer, self.before_later_question] * (questions - 2)
        last = [self.before_answer, self.before_last_question, self.after_last_question]
        return [self.before_first_question, *middle, *last]


def settings_of(vocabulary: Vocabulary) -> str:
    """The lines after FROM."""
    template = _template_of(vocabulary) if vocabulary.chats else "{{ .Prompt }}"
    lines = [f'TEMPLATE """{template}"""'] if template else []
    lines += [f'PARAMETER stop "{vocabulary.names[stop]}"' for stop in vocabulary.stops]
    # Ollama's own default is 1.1, which changes even a greedy answer.
    lines.append(f"PARAMETER repeat_penalty {vocabulary.tokenizer.settings.generation.get('repetition_penalty') or 1}")
    return "".join(f"{line}\n" for line in lines)


def _template_of(vocabulary: Vocabulary) -> str | None:
    plain = _frame_of(vocabulary, [])
    if plain is None:
        notice(f"the chat template cannot be put into Go's syntax, so write the {FILE_NAME}'s TEMPLATE yourself")
        return None
    with_system = _frame_of(vocabulary, [Message(Role.SYSTEM, SYSTEM)]) or plain  # Some templates refuse one.
    only, first, answer, later, last, end = (
        _either("$.System", _literal(one), _literal(other)) for one, other in zip(with_system, plain, strict=True)
    )
    before = _either("$first", _either("$last", only, first), _either("$last", last, later))
    return (
        "{{- $first := true }}\n"
        "{{- range $i, $_ := .Messages }}\n"
        "{{- $last := eq (len (slice $.Messages $i)) 1 }}\n"
        '{{- if eq .Role "user" }}\n'
        "  {{- " + before.removeprefix("{{ ") + "{{ .Content }}{{ $first = false }}\n"
        "  {{- if $last }}" + end + "{{ end }}\n"
        '{{- else if eq .Role "assistant" }}' + answer + "{{ .Content }}\n"
        "{{- end }}\n"
        "{{- end }}"
    )


def _frame_of(vocabulary: Vocabulary, system: list[Message]) -> Frame | None:
    """None if the template does more than put fixed texts between the turns."""
    opener = "" if vocabulary.opener is None else vocabulary.names[vocabulary.opener]  # Ollama adds it.

    def texts(questions: int) -> list[str]:
        turns = [Message((Role.USER, Role.ASSISTANT)[turn % 2], TURN) for turn in range(2 * questions - 1)]
        return vocabulary.template.render(system + turns, asks=True).removeprefix(opener).split(TURN)

    try:
        (only, _), (first, answer, later, _, last, end) = texts(1), texts(3)
        frame = Frame(only, first, answer, later, last, end)
        return frame if all(frame.texts(questions) == texts(questions) for questions in range(1, 5)) else None
    except (ToolError, ValueError):
        return None


def _literal(text: str) -> str:
    """As Go strings, in which braces and quotes are text to the template and to the Modelfile."""
    strings = (re.sub(r"\\.", _no_quote, json.dumps(part, ensure_ascii=False)) for part in text.split(SYSTEM))
    return "{{ $.System }}".join(f"{{{{ {string} }}}}" for string in strings)


def _no_quote(escape: re.Match[str]) -> str:
    return r"\x22" if escape[0] == r"\"" else escape[0]


def _either(condition: str, then: str, otherwise: str) -> str:
    return then if then == otherwise else f"{{{{ if {condition} }}}}{then}{{{{ else }}}}{otherwise}{{{{ end }}}}"
