"""Instruction records to examples: their tokens, with the targets marked."""

from collections.abc import Iterable, Iterator

import numpy as np

from gpt2tool.batching import batched
from gpt2tool.console import notice
from gpt2tool.errors import ToolError
from gpt2tool.formats.masked_shard_file import TARGET, Words
from gpt2tool.prepare.encoder import BATCH_CHARACTERS, BATCH_PIECES, Encoder
from gpt2tool.prepare.holdout import Part
from gpt2tool.prepare.instructions import Instruction
from gpt2tool.prepare.split_names import Split

MEASURED_CHARACTERS = 1 << 16  # A record this short is always encoded, to tell the user which --seq-len it needs.


def examples_that_fit(instructions: Iterable[Instruction], encoder: Encoder, seq_len: int) -> Iterator[Part]:
    """A record that is cut would teach the model to stop in mid-sentence, or never to stop, so it is left out."""
    count, too_long, longest = 0, 0, (0, "", "")
    for instruction, words in _encoded(instructions, encoder, seq_len + 1):
        length = encoder.fewest_tokens(_characters(instruction)) if words is None else len(words)
        if words is not None and length <= seq_len + 1:
            yield Part(instruction.split, words, _content(instruction))
        elif instruction.split is not Split.TEST:
            too_long += 1
            if length > longest[0]:
                longest = length, instruction.place, " or more" * (words is None)
        count += instruction.split is not Split.TEST
    if too_long:
        cause = (
            f"more than the {seq_len + 1:,} tokens of a row at --seq-len {seq_len}; the longest is {longest[1]}, which "
            f"needs --seq-len {longest[0] - 1}{longest[2]}"
        )
        if too_long == count:
            raise ToolError(f"all {count:,} record(s) have {cause}")
        notice(f"left out {too_long:,} of {count:,} record(s) as too long, with {cause}")


def _encoded(
    instructions: Iterable[Instruction], encoder: Encoder, width: int
) -> Iterator[tuple[Instruction, Words | None]]:
    """A record that cannot fit is not encoded, which would take a hundred times its size in memory."""

    def may_fit(instruction: Instruction) -> bool:
        characters = _characters(instruction)
        return characters <= MEASURED_CHARACTERS or encoder.fewest_tokens(characters) <= width

    for batch in batched(instructions, _characters, BATCH_CHARACTERS, BATCH_PIECES):
        texts = []
        for place, _, exchanges, is_chat in filter(may_fit, batch):
            for prompt, answer, _ in exchanges:
                whole = prompt + (answer or "")
                encoder.check_encodable(place, whole)
                encoder.count_special_names(whole)
                # transformers encodes a chat's exchange in one piece. A bare prompt is encoded alone, as it will be
                # when the model is asked to complete it.
                texts += [prompt, whole if is_chat else answer or ""]
        encoded = iter(encoder.encode(texts) if texts else [])
        for instruction in batch:
            yield instruction, _words(instruction, encoded, encoder) if may_fit(instruction) else None


def _content(instruction: Instruction) -> bytes:
    """Records are equal if the model sees the same text, whatever their forms and their targets."""
    return "\0".join(prompt + (answer or "") for prompt, answer, _ in instruction.exchanges).encode()


def _characters(instruction: Instruction) -> int:
    return sum(len(prompt) + len(answer or "") for prompt, answer, _ in instruction.exchanges)


def _words(instruction: Instruction, encoded: Iterator[list[int]], encoder: Encoder) -> Words:
    end_of_text = encoder.tokenizer.end_of_text
    ids, targets = [end_of_text], []
    for exchange in instruction.exchanges:
        prompt, rest = next(encoded), next(encoded)
        whole = rest if instruction.is_chat else prompt + rest
        first_target = len(ids) + _shared_length(prompt, whole)
        ids += whole if exchange.answer is None else [*whole, end_of_text]
        if exchange.trained:
            targets.append(slice(first_target, len(ids)))
    words = np.array(ids, np.uint32)
    for span in targets:
        words[span] |= TARGET
    return words


def _shared_length(prompt: list[int], whole: list[int]) -> int:
    """A tokenizer that does not split at spaces may join the prompt's end to the answer. That token is a target."""
    if whole[: len(prompt)] == prompt:
        return len(prompt)
    return next(
        (at for at, (ours, theirs) in enumerate(zip(prompt, whole, strict=False)) if ours != theirs), len(whole)
    )
