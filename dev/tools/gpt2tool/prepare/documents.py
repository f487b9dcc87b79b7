"""Files to documents. A text file is one document, and so is each record or row of the other formats."""

from collections import deque
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from gpt2tool.errors import ToolError
from gpt2tool.prepare.corpus_reader import CorpusReader
from gpt2tool.prepare.records import Fields, joined_text
from gpt2tool.prepare.split_names import Split
from gpt2tool.prepare.streams import read_text, read_unchecked_text
from gpt2tool.text import NotText, checked_blocks


class Document(NamedTuple):
    place: str
    blocks: Iterable[str]  # A long text is never in memory whole.
    split: Split = Split.TRAIN


class DocumentReader(CorpusReader[Document]):
    def read(self, path: Path, split: Split | None) -> Iterator[Document]:
        if self._format_of(path) == "text":
            if not self.skip_bad or self._is_text(path):
                blocks = self._count_if_empty(read_text(path, self.progress, self.encoding))
                yield Document(f"'{path}'", blocks, split or Split.TRAIN)
            return
        fields = self.fields or ("text",)
        for place, own_split, record in self._records(path, Fields.of(fields), split):
            try:
                text = joined_text(place, record, fields)
            except ToolError as error:
                self._on_bad(error)
                continue
            if text:
                yield Document(place, [text], own_split)
            else:
                self.empty_documents += 1

    def _is_text(self, path: Path) -> bool:
        """Reads the file once beforehand, because the start of a document cannot be taken back out of a shard."""
        try:
            if path.is_file():
                blocks = read_unchecked_text(path, lambda count: None, self.encoding)
                deque(checked_blocks(str(path), blocks, self.encoding), maxlen=0)
        except NotText as error:
            self._on_bad(error)
            return False
        return True

    def _count_if_empty(self, blocks: Iterator[str]) -> Iterator[str]:
        if first := next(blocks, ""):
            yield first
            yield from blocks
        else:
            self.empty_documents += 1
