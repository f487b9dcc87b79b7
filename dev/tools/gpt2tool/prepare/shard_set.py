"""Splits a stream of tokens into a validation shard and training shards."""

import glob
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from gpt2tool.errors import ToolError
from gpt2tool.formats.shard_file import Tokens, append_to_shard


@dataclass(frozen=True)
class ShardSet:
    """llm.c's two namings: NAME_val.bin with NAME_train.bin, or NAME_val_000000.bin, NAME_train_000001.bin, ..."""

    name: str
    shard_tokens: int | None  # None for a single training file.

    @property
    def pattern(self) -> str:
        return re.escape(self.name) + (r"_(train|val)_\d+\.bin" if self.shard_tokens else r"_(train|val)\.bin")

    def glob(self, split: str) -> str:
        return f"{glob.escape(self.name)}_{split}{'_*' if self.shard_tokens else ''}.bin"

    def file_name(self, index: int) -> str:
        """Index 0 is the validation shard."""
        return f"{self.name}_{'train' if index else 'val'}{f'_{index:06d}' if self.shard_tokens else ''}.bin"

    def write(self, folder: Path, chunks: Iterable[Tokens], val_tokens: int) -> None:
        """The first `val_tokens` go to validation."""
        index, room, total = 0, val_tokens, 0
        for chunk in chunks:
            total += len(chunk)
            while len(chunk):
                if room == 0:
                    index, room = (index + 1, self.shard_tokens) if self.shard_tokens else (1, len(chunk))
                part, chunk = chunk[:room], chunk[room:]
                append_to_shard(folder / self.file_name(index), part)
                room -= len(part)
        if total == 0:
            raise ToolError("the input holds no text; check that its files and records are not empty")
        if index == 0:
            raise ToolError(
                f"the input has {total:,} tokens, and validation takes the first {val_tokens:,}, which leaves none "
                "to train on; lower --val-tokens, or use more text"
            )
