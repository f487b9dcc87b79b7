"""Which files to read, and the format of each."""

import fnmatch
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from gpt2tool.console import notice
from gpt2tool.errors import ToolError
from gpt2tool.json_file import read_json_object
from gpt2tool.prepare.split_names import SPELLINGS, Split, splits_of
from gpt2tool.prepare.streams import damaged

COMPRESSION_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz", ".lz4")
FORMATS = {
    **dict.fromkeys((".txt", ".text", ".md", ".rst"), "text"),
    **dict.fromkeys((".jsonl", ".ndjson", ".json"), "jsonl"),
    ".csv": "csv",
    ".tsv": "csv",
    ".parquet": "parquet",
    **dict.fromkeys((".arrow", ".feather"), "arrow"),
    ".npy": "npy",
}
_ABOUT_THE_DATA = re.compile(r"(readme|licen[cs]e)(\.\w+)?", re.IGNORECASE)


@dataclass(frozen=True)
class Sources:
    splits: dict[Path, Split]  # Every file, in the order in which they are read.
    named: set[Path]  # What the user typed. The other files only lay in a folder.
    has_splits: bool  # False if no name or field is to hold anything out.

    @classmethod
    def of(cls, files: list[Path], inputs: list[Path], ignore_split_names: bool) -> "Sources":
        splits = None if ignore_split_names else splits_of(files, inputs)
        return cls(splits or dict.fromkeys(files, Split.TRAIN), set(inputs), has_splits=splits is not None)


def suffix_of(path: Path) -> str:
    """In lower case, and without a compressor's own."""
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSION_SUFFIXES else path).suffix.lower()


def format_of(path: Path) -> str | None:
    return FORMATS.get(suffix_of(path))


def list_files(inputs: list[Path], include: list[str], own_outputs: Callable[[Path], bool]) -> list[Path]:
    """Named files as given, and each folder's in name order. No file comes twice."""
    files: dict[Path, Path] = {}
    for path in inputs:
        for file in _files_below(path, include, own_outputs) if path.is_dir() else [path]:
            if not file.exists():
                raise ToolError(f"'{file}' does not exist; give files, folders, or a set that --help lists")
            files.setdefault(file.resolve(), file)
    return list(files.values())


def total_bytes(files: list[Path]) -> int | None:
    """Unknown if there is a pipe among them."""
    return sum(file.stat().st_size for file in files) if all(file.is_file() for file in files) else None


def _files_below(folder: Path, include: list[str], own_outputs: Callable[[Path], bool]) -> list[Path]:
    found = sorted(path for path in _walk(folder) if not own_outputs(path))
    if include:
        taken = [path for path in found if any(fnmatch.fnmatch(path.name, glob) for glob in include)]
    else:
        taken = _corpus_among(found)
    if not taken:
        kinds = " or ".join(include) or " ".join(FORMATS)
        raise ToolError(f"the folder '{folder}' has no {kinds} file; choose its files with --include, as in '*.py'")
    if not include and (skipped := sorted(set(found) - set(taken))):
        examples = ", ".join(f"'{path}'" for path in skipped[:5])
        notice(f"skipping {len(skipped)} file(s) of other kinds, such as {examples}; --include chooses files")
    return taken


def _corpus_among(paths: list[Path]) -> list[Path]:
    """A folder's documents, or else its arrays of token ids. A README beside a data set is no part of it."""
    arrays = [path for path in paths if format_of(path) == "npy" or _is_nanogpts(path)]
    documents = [path for path in paths if format_of(path) not in (None, "npy")]
    data = [path for path in documents if not _ABOUT_THE_DATA.fullmatch(path.name)]
    if arrays and not data:
        return arrays
    return data if data and all(format_of(path) != "text" for path in data) else documents


def _is_nanogpts(path: Path) -> bool:
    return path.suffix == ".bin" and path.stem in SPELLINGS


def _walk(folder: Path) -> Iterator[Path]:
    def fail(error: OSError) -> None:
        raise error

    visited = set()
    for parent, folders, names in os.walk(folder, onerror=fail, followlinks=True):
        visited.add(os.path.realpath(parent))  # A link may lead back up.
        folders[:] = [
            name for name in folders if name[0] != "." and os.path.realpath(Path(parent, name)) not in visited
        ]
        if "dataset_dict.json" in names:
            names.remove("dataset_dict.json")
        yield from _saved_dataset(Path(parent), names) or (Path(parent, name) for name in names if name[0] != ".")


def _saved_dataset(folder: Path, names: list[str]) -> list[Path]:
    """The files that `save_to_disk` listed. The cache-*.arrow files beside them would repeat the rows."""
    if not {"state.json", "dataset_info.json"} <= set(names):
        return []
    entries = read_json_object(folder / "state.json").get("_data_files")
    try:
        return [folder / entry["filename"] for entry in entries or []]
    except (KeyError, TypeError) as error:
        raise damaged(folder / "state.json", error) from error
