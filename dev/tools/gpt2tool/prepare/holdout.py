"""Decides which documents validate, and keeps them and the test split out of training.

A document's key is a hash of its content. Validation is the documents with the lowest keys, so equal ones stay
together, and neither their order nor their files matter. That is known only when the input ends. Until then the
tokens wait in a spool, and the keys in SQLite, which sorts on disk, so memory does not grow with the corpus.
"""

import itertools
import sqlite3
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from gpt2tool.errors import ToolError
from gpt2tool.formats.shard_file import Tokens
from gpt2tool.prepare.split_names import Split
from gpt2tool.prepare.spool import Spool

MAX_DEFAULT_VAL_TOKENS = 1 << 21
LONG_TEXT_TOKENS = 1024  # A shorter text is cut only if it is the whole corpus.

# Documents without content have no key. They equal nothing, and are never drawn.
_SCHEMA = """
PRAGMA journal_mode = OFF;
PRAGMA synchronous = OFF;
CREATE TABLE documents (key INTEGER, split INTEGER, start INTEGER, size INTEGER);
CREATE TABLE contents (key INTEGER PRIMARY KEY, size INTEGER, copies INTEGER, weight INTEGER);
CREATE TABLE drawn (key INTEGER PRIMARY KEY, head INTEGER);
"""


class Part(NamedTuple):
    """A document is the part that opens it, and all that follow up to the next such part."""

    opens: Split | None
    tokens: Tokens
    content: bytes  # What two documents must share to be equal.


class Span(NamedTuple):
    """A document in the spool, or the start or the rest of a long text."""

    start: int
    end: int
    is_rest: bool = False


class Holdout:
    def __init__(self, index: sqlite3.Connection, spool: Spool, may_cut: bool) -> None:
        self._index, self._spool, self._may_cut = index, spool, may_cut
        self.repeats = 0  # Training documents that were left out, because a held-out split has them too.
        self.pool = Split.TRAIN  # The split that validation comes from, and its size.
        self.pool_documents = self.pool_tokens = 0
        self.val_documents = self.val_tokens = 0
        self.long_texts = 0  # Those of the validation documents that give only their start.
        self._takes_whole_pool = False

    def divide(self, parts: Iterable[Part], val_tokens: int | None) -> None:
        """Unset, `val_tokens` means all of a named validation split, or else a tenth of the corpus."""
        self._index.executemany("INSERT INTO documents VALUES (?, ?, ?, ?)", self._spooled(parts))
        self.repeats = self._index.execute(
            "DELETE FROM documents WHERE split = ?1 AND key IN (SELECT key FROM documents WHERE split > ?1)",
            [Split.TRAIN],
        ).rowcount
        if self._size_of(Split.VALIDATION)[0]:
            self.pool = Split.VALIDATION
        self.pool_documents, self.pool_tokens = self._size_of(self.pool)
        if val_tokens is None:
            tenth = min(self.pool_tokens // 10, MAX_DEFAULT_VAL_TOKENS)
            val_tokens = tenth if self.pool is Split.TRAIN else self.pool_tokens
        self._takes_whole_pool = val_tokens >= self.pool_tokens
        if val_tokens and not self._takes_whole_pool:
            self._draw(val_tokens)
        for start, end, _ in self.validation():
            self.val_documents += 1
            self.val_tokens += end - start

    def validation(self) -> Iterator[Span]:
        """Drawn documents come in the order of their keys, so the first few batches are a fair sample too."""
        query = (
            "SELECT start, start + size FROM documents WHERE split = ? ORDER BY rowid"
            if self._takes_whole_pool
            else "SELECT start, start + MIN(size, head) FROM documents CROSS JOIN drawn USING (key) WHERE split = ? "
            "ORDER BY key, size"
        )
        return itertools.starmap(Span, self._index.execute(query, [self.pool]))

    def has_held_out(self) -> bool:
        return any(self._size_of(split)[0] for split in (Split.VALIDATION, Split.TEST))

    def has_training(self) -> bool:
        return next(self._training(), None) is not None

    def training(self) -> Iterator[Span]:
        """In the input's order. It frees the spool as it goes, so it must be read last."""
        for span in self._training():
            self._spool.free_before(span.start)
            yield span

    def read(self, span: Span) -> Iterator[Tokens]:
        return self._spool.read(span.start, span.end)

    def _training(self) -> Iterator[Span]:
        if self._takes_whole_pool and self.pool is Split.TRAIN:
            return iter(())
        rows = self._index.execute(
            "SELECT start + IFNULL(head, 0), start + size, head NOT NULL FROM documents LEFT JOIN drawn USING (key) "
            "WHERE split = ? AND size > IFNULL(head, 0) ORDER BY documents.rowid",
            [Split.TRAIN],
        )
        return itertools.starmap(Span, rows)

    def _spooled(self, parts: Iterable[Part]) -> Iterator[tuple[int | None, int, int, int]]:
        """A row for each document. Of a test split, only the keys are kept."""
        split, start, digest, has_content = None, 0, xxhash.xxh3_64(), False
        last = Part(Split.TEST, np.empty(0, np.uint32), b"")  # It only closes the document before it.
        for opens, tokens, content in itertools.chain(parts, [last]):
            if opens is not None:
                if split is not None:
                    key = digest.intdigest() - (1 << 63) if has_content else None
                    yield key, int(split), start, self._spool.size - start
                split, start, has_content = opens, self._spool.size, False
                digest.reset()
            digest.update(content)
            has_content |= bool(content)
            if split is not Split.TEST:
                self._spool.append(tokens)

    def _size_of(self, split: Split) -> tuple[int, int]:
        query = "SELECT COUNT(*), IFNULL(SUM(size), 0) FROM documents WHERE split = ?"
        documents, tokens = self._index.execute(query, [split]).fetchone()
        return documents, tokens

    def _draw(self, val_tokens: int) -> None:
        """Long texts and the other documents each give their share of `val_tokens`."""
        distinct = self._index.execute(
            "INSERT INTO contents SELECT key, MAX(size), COUNT(*), SUM(size) FROM documents "
            "WHERE split = ? AND key NOT NULL GROUP BY key",
            [self.pool],
        ).rowcount

        def share(tokens: int) -> int:
            return -(-tokens * val_tokens // self.pool_tokens)

        def is_long(size: int, copies: int, weight: int) -> bool:
            if copies == 1:
                return distinct == 1 or (size >= LONG_TEXT_TOKENS and size > 2 * val_tokens)
            return share(size) >= LONG_TEXT_TOKENS // 10 and weight > 2 * val_tokens  # Or each copy would give a scrap.

        def would_swamp(size: int, weight: int) -> bool:
            """It is most of the corpus, or it is boilerplate, whose copies alone would fill the validation shard."""
            is_most = self.pool is Split.TRAIN and weight > max(self.pool_tokens // 2, val_tokens)
            return is_most or weight - size > max(val_tokens, 10 * self.pool_tokens // distinct)

        def candidates() -> Iterator[tuple[int, int, int, int, bool]]:
            for key, size, copies, weight in self._index.execute("SELECT * FROM contents ORDER BY key"):
                if (long := self._may_cut and is_long(size, copies, weight)) or not would_swamp(size, weight):
                    yield key, size, copies, weight, long

        weights = {True: 0, False: 0}
        for *_, weight, long in candidates():
            weights[long] += weight
        room = {long: share(weight) for long, weight in weights.items()}
        for key, size, copies, _, long in candidates():
            if room[long] > 0:
                head = min(max(share(size), LONG_TEXT_TOKENS), -(-room[long] // copies), size) if long else size
                self._index.execute("INSERT INTO drawn VALUES (?, ?)", [key, head])
                room[long] -= head * copies
                self.long_texts += copies * (head < size)
            elif room[not long] <= 0:
                break


@contextmanager
def holdout_in(folder: Path, dtype: type[np.unsignedinteger[Any]], may_cut: bool) -> Iterator[Holdout]:
    """With `may_cut`, a text that is too long to validate whole gives its start, and the rest of it trains."""
    with tempfile.TemporaryDirectory(dir=folder) as scratch, closing(Spool(Path(scratch), dtype)) as spool:
        try:
            with closing(sqlite3.connect(Path(scratch, "index"))) as index:
                index.executescript(_SCHEMA)
                yield Holdout(index, spool, may_cut)
        except sqlite3.OperationalError as error:
            raise ToolError(
                f"cannot sort the documents ({error}); check the free space in '{folder.parent}' and in TMPDIR"
            ) from error
