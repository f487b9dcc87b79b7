"""What the readers of JSON, CSV, Parquet and Arrow have in common."""

import math
from collections.abc import Callable, Collection, Container, Iterable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

from gpt2tool.errors import ToolError
from gpt2tool.json_file import JsonObject
from gpt2tool.text import is_unicode

FIELD_SEPARATOR = "\n\n"

Record = tuple[str, JsonObject]  # Its place, for messages, and its fields.

# A reader calls this for a record that it cannot read, and goes on with the next record if the call returns.
OnBadRecord = Callable[[ToolError], None]


class Number(float):
    """A JSON number that prints as it was written, so that an answer of 1.50 does not become 1.5."""

    def __init__(self, written: str) -> None:
        self._written = written

    def __repr__(self) -> str:
        return self._written


class NotACorpus(ToolError):
    """A file that has no field for the text at all, such as the metadata beside a corpus."""

    def __init__(self, message: str, names: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.names = names  # The fields that it has instead.


@dataclass(frozen=True)
class Fields:
    """What to read of a record, which must have all the fields of at least one form."""

    forms: tuple[tuple[str, ...], ...]
    optional: tuple[str, ...] = ()
    remedy: str = "name the text's with --field"
    plain_text_will_do: bool = True  # So a message may suggest --format text.

    @classmethod
    def of(cls, fields: "str | Sequence[str] | Fields") -> "Fields":
        if isinstance(fields, Fields):
            return fields
        return cls(((fields,) if isinstance(fields, str) else tuple(fields),))

    @cached_property
    def required(self) -> list[str]:
        return list(dict.fromkeys(field for form in self.forms for field in form))

    def find(self, names: Collection[str]) -> dict[str, str]:
        """Each field that is there, and how it is spelled."""
        found = {field: find_field(field, names) for field in (*self.required, *self.optional)}
        return {field: name for field, name in found.items() if name is not None}

    def are_complete(self, found: Container[str]) -> bool:
        return any(all(field in found for field in form) for form in self.forms)

    def columns(self, path: Path, names: list[str]) -> list[str]:
        """The columns to read of a table, which must have a form."""
        found = self.find(names)
        if not self.are_complete(found):
            raise self.lacking(f"'{path}'", "column", names)
        return list(dict.fromkeys(find_column(path, field, names) for field in found))

    def missing(self, names: Collection[str]) -> str:
        """For a message: what the nearest form lacks, or all the forms if none is near."""
        found = self.find(names)
        near = [form for form in self.forms if any(field in found for field in form)]
        forms = [[field for field in form if field not in found] for form in near[:1] or self.forms]
        return " or ".join(" with ".join(f"'{field}'" for field in form) for form in forms)

    def lacking(self, place: str, noun: str, names: list[str]) -> NotACorpus:
        return NotACorpus(f"{place} has no {noun} {self.missing(names)}, only {names[:20]}; {self.remedy}", names)


def stop(error: ToolError) -> NoReturn:
    raise error


def find_field(field: str, names: Iterable[str]) -> str | None:
    """The name itself, or else the one name that differs from it only in letter case or surrounding space."""
    names = list(names)
    if field in names:
        return field
    alike = [name for name in names if name.strip().casefold() == field.strip().casefold()]
    return alike[0] if len(alike) == 1 else None


def find_column(path: Path, field: str, names: list[str]) -> str:
    name = find_field(field, names)
    if name is None:
        raise NotACorpus(f"'{path}' has no column '{field}', only {names[:20]}; name the text's with --field")
    if names.count(name) > 1:
        raise ToolError(f"'{path}' has {names.count(name)} columns named '{name}'; rename all but the text's")
    return name


def checked_text(place: str, field: str, value: Any) -> str:
    if not isinstance(value, str):
        seen = "null" if value is None else f"{value!r:.60}"
        raise ToolError(f"{place}: '{field}' is {seen}, not a string; mend or remove that record")
    if not is_unicode(value):
        raise ToolError(f"{place}: '{field}' holds half of a UTF-16 surrogate pair; mend or remove that record")
    return value


def is_blank(value: Any) -> bool:
    """pandas writes a blank as NaN."""
    return value is None or value == "" or (isinstance(value, float) and math.isnan(value))


def as_text(place: str, field: str, value: Any) -> str:
    """A number or a truth value reads as JSON writes it, and as it would in a CSV file."""
    if is_blank(value):
        return ""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float | Decimal) else checked_text(place, field, value)


def joined_text(place: str, record: JsonObject, fields: Iterable[str]) -> str:
    """The fields that are neither absent nor blank, with a blank line between them."""
    return FIELD_SEPARATOR.join(filter(None, (as_text(place, field, record.get(field)) for field in fields)))
