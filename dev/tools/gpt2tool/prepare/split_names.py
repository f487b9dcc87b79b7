"""Which split a file belongs to, by its name and its folders' names. The trainer has the same rules."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable
from enum import IntEnum
from functools import cache
from pathlib import Path

from gpt2tool.errors import ToolError


class Split(IntEnum):
    """From the least held out to the most."""

    TRAIN = 0
    VALIDATION = 1
    TEST = 2


# The spellings of Hugging Face's `datasets`.
SPELLINGS = {
    **dict.fromkeys(("train", "training"), Split.TRAIN),
    **dict.fromkeys(("validation", "valid", "dev", "val"), Split.VALIDATION),
    **dict.fromkeys(("test", "testing", "eval", "evaluation"), Split.TEST),
}
OVERRIDE = "--ignore-split-names reads everything as one corpus"
_WORD = re.compile(r"[^\W\d_]+")
# A program's source, such as test_io.py, is named for what it does.
_SOURCE_CODE = re.compile(r".*\.(c|cc|cpp|cu|cuh|h|hpp|py|rs|go|java|js|ts|rb|sh|mk)", re.IGNORECASE)


def splits_of(files: list[Path], inputs: list[Path]) -> dict[Path, Split] | None:
    """None if the user named one held-out split alone, which makes it the corpus."""
    folder_names = _folder_names(inputs)
    splits = {file: _split_of(folder_names(Path(os.path.abspath(file)).parent), file.name) for file in files}
    found = set(splits.values())
    if Split.TRAIN in found:
        return splits
    if len(found) == 1 and all(path in splits or found & {*_splits_in(path.resolve().name)} for path in inputs):
        return None
    held_out = ", ".join(f"'{file}'" for file in files[:5])
    raise ToolError(
        f"every file is named as a validation or test split ({held_out}), which leaves none to train on; add the "
        f"training files, or name one split's files alone to train on them; {OVERRIDE}"
    )


def _splits_in(name: str) -> list[Split]:
    return [SPELLINGS[word] for word in _WORD.findall(name.casefold()) if word in SPELLINGS]


def _split_of_whole_name(name: str) -> Split | None:
    """A name that is a split's and no more, as val-00000-of-00002.txt is. Of a shard's name, the last word counts."""
    splits = _splits_in(name)
    if splits and name.endswith((".bin", ".npy")):
        return splits[-1]
    words = _WORD.findall(name.casefold().partition(".")[0])
    return SPELLINGS.get(words[0]) if len(splits) == 1 and words and words[1:] in ([], ["of"]) else None


def _split_of(folders: tuple[str, ...], file: str) -> Split:
    """A whole name outweighs one that only has the word, as in train/test_cases.txt.

    Between equals the held-out split wins, because training on it is the worse mistake.
    """
    names = folders if _SOURCE_CODE.fullmatch(file) else (*folders, file)
    whole = [split for split in map(_split_of_whole_name, names) if split is not None]
    return max(whole or [split for name in names for split in _splits_in(name)], default=Split.TRAIN)


def _folder_names(inputs: list[Path]) -> Callable[[Path], tuple[str, ...]]:
    """Gives the names in an absolute folder's path that may name a split: those below what all the inputs share."""
    typed = [Path(os.path.abspath(path)) for path in inputs]
    root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in typed]))
    on_the_way = {folder for path in typed for folder in path.parents}

    given_in: dict[Path, set[Split]] = defaultdict(set)
    for path in (*on_the_way, *typed):
        given_in[path.parent].update(_splits_in(path.name))

    def lies_beside_another_split(folder: Path) -> bool:
        """So set/dev is a split if set/train is there, and /home/dev and /dev are none."""
        beside: set[Split | None] = {*given_in[folder.parent]}
        if _split_of_whole_name(folder.name) is not None:
            beside.update(map(_split_of_whole_name, glob.glob("*/", root_dir=folder.parent)))
        return bool(beside - {None, *_splits_in(folder.name)})

    @cache
    def names_of(folder: Path) -> tuple[str, ...]:
        if folder in (root, folder.parent):
            return ()
        if folder in on_the_way and not lies_beside_another_split(folder):
            return names_of(folder.parent)
        return (*names_of(folder.parent), folder.name)

    return names_of
