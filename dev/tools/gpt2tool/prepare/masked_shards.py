"""Splits examples between validation and training, and writes them as the rows of masked shards."""

import itertools
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpt2tool.batching import batched
from gpt2tool.errors import ToolError
from gpt2tool.formats.masked_shard_file import START, TARGET, Words, append_rows
from gpt2tool.prepare.examples import Example
from gpt2tool.prepare.packing import packed_rows
from gpt2tool.prepare.shard_set import MAX_DEFAULT_VAL_TOKENS, ShardSet

TOKENS_IN_A_WRITE = 1 << 18
MAX_DEFAULT_VAL_RECORDS = 10_000  # It bounds what must be read ahead to know a tenth.


@dataclass
class ShardContents:
    records: int = 0
    rows: int = 0
    targets: int = 0
    tokens: int = 0
    padding: int = 0

    def __str__(self) -> str:
        share = self.padding / (self.tokens + self.padding)
        return f"{self.records:,} records in {self.rows:,} rows, {self.targets:,} targets, {share:.1%} padding"


@dataclass(frozen=True)
class MaskedShardWriter:
    folder: Path
    shards: ShardSet
    width: int  # Of a row: --seq-len inputs, and one more token for the last of them to predict.
    end_of_text: int
    pack: bool

    def write(
        self, examples: Iterable[Example], val_tokens: int | None, val_files: Container[Path]
    ) -> dict[str, ShardContents]:
        """Returns what each file holds. The examples of `val_files` must come first."""
        contents: dict[str, ShardContents] = defaultdict(ShardContents)
        marked = _mark_validation(iter(examples), val_tokens, val_files)
        for validates, group in itertools.groupby(marked, key=lambda pair: pair[0]):
            words = (example.words for _, example in group)
            rows = packed_rows(words, self.width) if self.pack else ([example] for example in words)
            for name, some_rows in self._by_shard(rows, validates):
                append_rows(self.folder / name, self._filled(some_rows, contents[name]))
        if not contents:
            raise ToolError("the input holds no record with an answer; check that its files and records are not empty")
        if self.shards.file_name(1) not in contents:
            (held,) = contents.values()
            raise ToolError(
                f"validation takes all {held.records:,} record(s), of {held.tokens:,} tokens, which leaves none to "
                "train on; give a lower --val-tokens, or use more records"
            )
        return contents

    def _by_shard(self, rows: Iterator[list[Words]], validates: bool) -> Iterator[tuple[str, list[list[Words]]]]:
        """A few rows at a time, with the name of their shard."""
        shard_tokens = None if validates else self.shards.shard_tokens
        rows_in_shard = max(shard_tokens // self.width, 1) if shard_tokens else None
        for index, first in enumerate(rows, 0 if validates else 1):
            shard = itertools.islice(itertools.chain([first], rows), rows_in_shard)
            while some_rows := list(itertools.islice(shard, max(TOKENS_IN_A_WRITE // self.width, 1))):
                yield self.shards.file_name(index), some_rows

    def _filled(self, rows: list[list[Words]], contents: ShardContents) -> Words:
        block = np.full((len(rows), self.width), self.end_of_text, np.uint32)
        for row, examples in zip(block, rows, strict=True):
            words = np.concatenate(examples)
            row[: len(words)] = words
            starts = np.cumsum([0, *map(len, examples)])
            row[starts[starts < self.width]] |= START
            contents.records += len(examples)
            contents.tokens += len(words)
            contents.padding += self.width - len(words)
        contents.rows += len(rows)
        contents.targets += int(np.count_nonzero(block & TARGET))
        return block


def _mark_validation(
    examples: Iterator[Example], val_tokens: int | None, val_files: Container[Path]
) -> Iterator[tuple[bool, Example]]:
    """The first examples validate, as many as reach `val_tokens`. Unset, it means `val_files`, or else a tenth."""
    if val_tokens is None and val_files:
        yield from ((example.file in val_files, example) for example in examples)
        return
    if val_tokens is None:
        examples, val_tokens = _with_default_split(examples)
    for example in examples:
        yield val_tokens > 0, example
        val_tokens -= len(example.words)


def _with_default_split(examples: Iterator[Example]) -> tuple[Iterator[Example], int]:
    """The same examples, and a tenth of their tokens, though never so many that the last example would validate."""
    limits = 10 * MAX_DEFAULT_VAL_TOKENS, 10 * MAX_DEFAULT_VAL_RECORDS
    head = next(batched(examples, lambda example: len(example.words), *limits), [])
    lengths = [len(example.words) for example in head]
    return itertools.chain(head, examples), min(sum(lengths) // 10, sum(lengths[:-1]), MAX_DEFAULT_VAL_TOKENS)
