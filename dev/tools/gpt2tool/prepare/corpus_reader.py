"""Files to records, whatever their format, and what happens to the files and records that cannot be used."""

from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from pathlib import Path
from typing import Any, Generic, TypeVar

from gpt2tool.console import Progress, notice
from gpt2tool.errors import ToolError
from gpt2tool.json_file import JsonObject
from gpt2tool.prepare.arrow_reader import arrow_records, parquet_records
from gpt2tool.prepare.csv_reader import csv_records
from gpt2tool.prepare.inputs import Sources, format_of
from gpt2tool.prepare.json_reader import json_records
from gpt2tool.prepare.records import Fields, NotACorpus, Record
from gpt2tool.prepare.split_names import SPELLINGS, Split

FIELD_SEARCH_RECORDS = 1000  # A file is no corpus if so many records at its start all lack the wanted fields.
MAX_NAMED_BAD_RECORDS = 10
MAX_NAMED_FIELDS = 40

Item = TypeVar("Item")
Reader = TypeVar("Reader", bound="CorpusReader[Any]")


@dataclass
class CorpusReader(ABC, Generic[Item]):
    """Reads files with one set of flags, and counts what it leaves out."""

    progress: Progress
    file_format: str | None = None
    fields: tuple[str, ...] = ()  # What --field named.
    ignored: frozenset[str] = frozenset()  # What --ignore-field named, in lower case.
    encoding: str = "utf-8"
    skip_bad: bool = False
    quoting: bool = True
    quiet: bool = False
    bad_records: int = 0
    empty_documents: int = 0
    unused_fields: dict[str, None] = field(default_factory=dict)
    files_in: dict[Split, list[Path]] = field(default_factory=lambda: {split: [] for split in Split})

    EMPTY_NOUN = "empty document(s)"

    @classmethod
    def from_flags(cls: type[Reader], args: Namespace, progress: Progress) -> Reader:
        fields, ignored = tuple(args.field or ()), frozenset(name.casefold() for name in args.ignore_field or ())
        encoding = args.encoding or "utf-8"
        return cls(progress, args.format, fields, ignored, encoding, bool(args.skip_bad), not args.no_quoting)

    @abstractmethod
    def read(self, path: Path, split: Split | None) -> Iterator[Item]:
        """A record's own `split` field may hold it out. If the file's split is None, that field is not heeded."""

    def read_all(self, sources: Sources) -> Iterator[Item]:
        """A file that is no corpus is an error if the user named it, and is skipped if it only lay in a folder."""
        strays, candidates = 0, sum(split is not Split.TEST for split in sources.splits.values())
        for file, split in sources.splits.items():
            if split is Split.TEST:
                yield from self._read_test(file)
                continue
            self._note_file(file, split)
            try:
                yield from self.read(file, split if sources.has_splits else None)
            except NotACorpus as error:
                strays += 1
                if file in sources.named or strays == candidates:
                    raise
                self.files_in[split].pop()
                notice(f"skipping a file: {error}")
        if self.empty_documents:
            notice(f"left out {self.empty_documents:,} {self.EMPTY_NOUN}")
        if self.bad_records:
            notice(f"left out {self.bad_records:,} record(s) that could not be read")
        if self.unused_fields and not self.quiet:
            notice(f"fields that are not used: {', '.join(f'{name!r:.60}' for name in self.unused_fields)}")

    def _read_test(self, file: Path) -> Iterator[Item]:
        """It is read only to keep its records out of training, so it may lack answers, as a contest's does."""
        self._note_file(file, Split.TEST)
        with suppress(NotACorpus):
            yield from replace(self, skip_bad=True, quiet=True, unused_fields={}).read(file, Split.TEST)

    def _note_file(self, file: Path, split: Split) -> None:
        if self.files_in[split][-1:] != [file]:
            self.files_in[split].append(file)

    def _on_unused(self, name: str) -> None:
        if len(self.unused_fields) < MAX_NAMED_FIELDS and name.strip() and name.casefold() not in self.ignored:
            self.unused_fields[name] = None

    def _format_of(self, path: Path) -> str:
        return self.file_format or format_of(path) or "text"

    def _records(self, path: Path, fields: Fields, split: Split | None) -> Iterator[tuple[str, Split, JsonObject]]:
        """Records that have the fields. Others are held back until such a record shows that the file is a corpus."""
        optional = (*fields.optional, "split") if split is not None else fields.optional
        forms = tuple(form for form in fields.forms if self.ignored.isdisjoint(form)) or fields.forms
        fields = replace(fields, forms=forms, optional=tuple(name for name in optional if name not in self.ignored))

        @lru_cache(maxsize=64)
        def find(keys: tuple[str, ...]) -> tuple[dict[str, str], list[str]]:
            names = fields.find(keys)
            return names, [key for key in keys if key not in names.values()]

        lacking: list[NotACorpus] = []
        is_corpus = False
        for place, record in self._all_records(path, fields):
            names, unused = find(tuple(record))
            if is_complete := fields.are_complete(names):
                is_corpus = True
            else:
                lacking.append(fields.lacking(place, "field", list(record)))
            if is_corpus:
                for error in lacking:
                    self._on_bad(error)
                lacking.clear()
            elif len(lacking) == FIELD_SEARCH_RECORDS:
                break
            if is_complete:
                for name in unused:
                    self._on_unused(name)
                found = {wanted: record[name] for wanted, name in names.items()}
                yield place, self._split_of(path, found, split), found
        if lacking:
            raise lacking[0]

    def _split_of(self, path: Path, record: JsonObject, split: Split | None) -> Split:
        """Takes the `split` field out of the record, if it names a split."""
        own = None if "split" in self.fields else SPELLINGS.get(str(record.get("split")).strip().casefold())
        if own is None or split is None:
            if "split" in record and "split" not in self.fields:
                self._on_unused("split")
            return split or Split.TRAIN
        del record["split"]
        self._note_file(path, max(own, split))
        return max(own, split)

    def _all_records(self, path: Path, fields: Fields) -> Iterator[Record]:
        file_format = self._format_of(path)
        if file_format in ("csv", "tsv"):
            return csv_records(path, self.progress, fields, self.encoding, self._on_bad, self.quoting)
        if file_format == "parquet":
            return parquet_records(path, fields, self.progress, self._on_bad)
        if file_format == "arrow":
            return arrow_records(path, fields, self.progress, self._on_bad)
        bare_strings = self.fields[0] if self.fields else "text"
        return json_records(path, self.progress, self.encoding, self._on_bad, bare_strings)

    def _on_bad(self, error: ToolError) -> None:
        if not self.skip_bad:
            raise ToolError(f"{error}; --skip-bad leaves such records out") from error
        self.bad_records += 1
        if self.bad_records <= MAX_NAMED_BAD_RECORDS and not self.quiet:
            notice(f"leaving out a record: {error}")
