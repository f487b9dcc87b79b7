"""Instruction records to examples: their tokens, with the targets marked."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np

from gpt2tool.batching import batched
from gpt2tool.chat import DEFAULT_TEMPLATE, ChatTemplate
from gpt2tool.console import notice
from gpt2tool.errors import ToolError
from gpt2tool.formats.masked_shard_file import START, TARGET, Words
from gpt2tool.prepare.encoder import BATCH_CHARACTERS, BATCH_PIECES, Encoder
from gpt2tool.prepare.holdout import Part
from gpt2tool.prepare.instructions import Instruction
from gpt2tool.prepare.split_names import Split
from gpt2tool.tokenizer.chat_format import ChatFormat, Stretch

MEASURED_CHARACTERS = 1 << 16  # A record this short is always encoded, to tell the user which --seq-len it needs.
_NEUTRAL = ChatTemplate(DEFAULT_TEMPLATE, "", {"bos_token": "", "eos_token": "\0"})

Rejecter = Callable[[str, ToolError], None]


class Draft(NamedTuple):
    instruction: Instruction
    characters: int
    records: list[list[Stretch]]  # Empty if it cannot fit: encoding it would take a hundred times its size in memory.


def examples_that_fit(
    instructions: Iterable[Instruction], encoder: Encoder, seq_len: int, reject: Rejecter
) -> Iterator[Part]:
    """A record that is cut would teach the model to stop in mid-sentence, or never to stop, so it is left out.

    The records that one conversation gives are one part, so that they stay in one split. START marks each of them.
    So are the two of a preference pair, which must fit in one row together.
    """
    count, too_long, longest = 0, 0, (0, "", "")
    for (instruction, characters, _), records in _encoded(_drafts(instructions, encoder, seq_len + 1, reject), encoder):
        length = max(map(len, records)) if records else encoder.fewest_tokens(characters)
        if records and instruction.rejected is not None:
            length = sum(map(len, records))
            _begin_targets_together(*records)
        if records and length <= seq_len + 1:
            yield Part(instruction.split, np.concatenate(records), _content(instruction))
        elif instruction.split is not Split.TEST:
            too_long += 1
            if length > longest[0]:
                longest = length, instruction.place, " or more" * (not records)
        count += instruction.split is not Split.TEST
    if too_long:
        cause = (
            f"more than the {seq_len + 1:,} tokens of a row at --seq-len {seq_len}; the longest is {longest[1]}, which "
            f"needs --seq-len {longest[0] - 1}{longest[2]}"
        )
        if too_long == count:
            raise ToolError(f"all {count:,} record(s) have {cause}")
        notice(f"left out {too_long:,} of {count:,} record(s) as too long, with {cause}")


def _drafts(instructions: Iterable[Instruction], encoder: Encoder, width: int, reject: Rejecter) -> Iterator[Draft]:
    chat = ChatFormat(encoder.tokenizer, encoder.special_tokens)

    def may_fit(characters: int) -> bool:
        return characters <= MEASURED_CHARACTERS or encoder.fewest_tokens(characters) <= width

    for instruction in instructions:
        place, chats, is_chat = instruction.place, instruction.chats, instruction.is_chat
        characters, records = sum(len(message.content) for messages in chats for message in messages), []
        try:
            if is_chat and not may_fit(characters):  # A template may leave much of it out.
                characters = sum(map(chat.characters, chats))
            for messages in chats if may_fit(characters) else ():
                records += (
                    chat.records(messages) if is_chat else [_bare(*(m.content for m in messages), encoder=encoder)]
                )
            if instruction.rejected is not None and len(records) > len(chats):
                raise ToolError("the chat template rewrites earlier answers, so each side of a pair may have only one")
        except ToolError as error:
            reject(place, error)
            continue
        for message in itertools.chain(*chats) if records else ():
            encoder.count_special_names(message.content)
        for record in records:
            encoder.check_encodable(place, "".join(stretch.text for stretch in record))
        yield Draft(instruction, characters, records)


def _bare(prompt: str, completion: str, *, encoder: Encoder) -> list[Stretch]:
    tokenizer = encoder.tokenizer
    start, end = tokenizer.prompt_start if prompt else tokenizer.document_start, tokenizer.end_of_answer
    if (
        start is not None
        and start != tokenizer.end_of_text
        and encoder.special_tokens
        and prompt.startswith(tokenizer.name_of(start))
    ):
        start = None
    if not tokenizer.is_byte_level:  # Alone, the completion would be given a space.
        return [Stretch("", start), Stretch(prompt + completion, end, prompt, at_start=True)]
    # The prompt is encoded alone, as it will be when the model is asked to complete it.
    return [Stretch("", start), Stretch(prompt, None, at_start=True), Stretch(completion, end, "")]


def _encoded(drafts: Iterable[Draft], encoder: Encoder) -> Iterator[tuple[Draft, list[Words]]]:
    for batch in batched(drafts, lambda draft: draft.characters * len(draft.records), BATCH_CHARACTERS, BATCH_PIECES):
        stretches = [stretch for draft in batch for record in draft.records for stretch in record]
        ids: dict[tuple[str, bool], list[int]] = {("", False): [], ("", True): []}
        for at_start in False, True:
            alike = (stretch for stretch in stretches if stretch.at_start == at_start)
            texts = list({text for stretch in alike for text in (stretch.text, stretch.prompt) if text})
            ids.update(zip(((text, at_start) for text in texts), encoder.encode(texts, at_start), strict=True))
        for draft in batch:
            yield draft, [_words(record, ids) for record in draft.records]


def _content(instruction: Instruction) -> bytes:
    """Records are equal if they have the same text, whatever their forms, their targets and the tokenizer.

    Pairs are equal if they have the same prompt, since several pairs of one prompt often share their answers.
    """
    messages = instruction.messages
    if instruction.rejected is not None and any(message.content for message in messages if not message.trained):
        messages = list(itertools.takewhile(lambda message: not message.trained, messages))
    if instruction.is_chat:
        return _NEUTRAL.render(messages).removesuffix("\0").encode()
    return "".join(message.content for message in messages).encode()


def _begin_targets_together(chosen: Words, rejected: Words) -> None:
    """If the prompt's end merges with only one answer, the other predicts it too, so that both follow one context."""
    first, last = sorted(int(np.argmax(words & TARGET)) for words in (chosen, rejected))
    for words in chosen, rejected:
        words[first:last] |= TARGET


def _words(record: list[Stretch], ids_of: dict[tuple[str, bool], list[int]]) -> Words:
    ids: list[int] = []
    targets = []
    for text, token, prompt, at_start in record:
        start, whole = len(ids), ids_of[text, at_start]
        ids += whole if token is None else [*whole, token]
        if prompt is not None:
            targets.append(slice(max(start + _shared_length(ids_of[prompt, at_start], whole), 1), len(ids)))
    words = np.array(ids, np.uint32)
    for span in targets:
        words[span] |= TARGET
    words[0] |= START
    return words


def _shared_length(prompt: list[int], whole: list[int]) -> int:
    """A tokenizer that does not split at spaces may join the prompt's end to the answer. That token is a target."""
    if whole[: len(prompt)] == prompt:
        return len(prompt)
    return next(
        (at for at, (ours, theirs) in enumerate(zip(prompt, whole, strict=False)) if ours != theirs), len(whole)
    )
