"""Writes examples as the rows of masked shards."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from gpt2tool.formats.masked_shard_file import START, TARGET, Words, append_rows
from gpt2tool.prepare.packing import packed_rows
from gpt2tool.prepare.shard_set import ShardSet

TOKENS_IN_A_WRITE = 1 << 18


@dataclass
class ShardContents:
    records: int = 0
    rows: int = 0
    targets: int = 0
    tokens: int = 0
    padding: int = 0
    holds_pairs: bool = False  # A pair then counts as one record.

    def __str__(self) -> str:
        share = self.padding / (self.tokens + self.padding)
        noun = "pairs" if self.holds_pairs else "records"
        return f"{self.records:,} {noun} in {self.rows:,} rows, {self.targets:,} targets, {share:.1%} padding"


@dataclass(frozen=True)
class MaskedShardWriter:
    folder: Path
    shards: ShardSet
    width: int  # Of a row: --seq-len inputs, and one more token for the last of them to predict.
    end_of_text: int
    pack: bool
    pairs: bool = False  # Each example is then two records, which stay side by side.

    def write(self, validation: Iterable[Words], training: Iterable[Words]) -> dict[str, ShardContents]:
        """Returns what each file holds."""
        contents: dict[str, ShardContents] = defaultdict(lambda: ShardContents(holds_pairs=self.pairs))
        for validates, words in ((True, validation), (False, training)):
            rows = packed_rows(words, self.width) if self.pack else ([example] for example in words)
            for name, some_rows in self._by_shard(rows, validates):
                append_rows(self.folder / name, self._filled(some_rows, contents[name]), self.pairs)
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
