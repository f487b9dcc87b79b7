"""Which split a file belongs to, by its name and its folders' names. The trainer has the same rules."""

import glob
import os
import re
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
    of_folder = _folder_splits(inputs)
    by_folder = {file: of_folder(Path(os.path.abspath(file)).parent) for file in files}
    # As in `datasets`, a corpus that is split by its folders ignores the names of the files in them.
    folders_decide = not {Split.VALIDATION, Split.TEST}.isdisjoint(by_folder.values())
    splits = {}
    for file in files:
        named = by_folder[file], _split_of_file(file.name)
        splits[file] = next((s for s in (named if folders_decide else reversed(named)) if s is not None), Split.TRAIN)
    found = set(splits.values())
    if Split.TRAIN in found:
        return splits
    if len(found) == 1 and all(path in splits or _split_of_folder(path.resolve().name) in found for path in inputs):
        return None
    held_out = ", ".join(f"'{file}'" for file in files[:5])
    raise ToolError(
        f"every file is named as a validation or test split ({held_out}), which leaves none to train on; add the "
        f"training files, or name one split's files alone to train on them; {OVERRIDE}"
    )


def _splits_in(name: str) -> list[Split]:
    return [SPELLINGS[word] for word in _WORD.findall(name.casefold()) if word in SPELLINGS]


def _split_of_file(name: str) -> Split | None:
    """The last word counts, as in test_train_000001.npy."""
    return None if _SOURCE_CODE.fullmatch(name) else next(reversed(_splits_in(name)), None)


def _split_of_folder(name: str) -> Split | None:
    """A name such as train_test_split names none."""
    splits = _splits_in(name)
    return splits[0] if len(splits) == 1 else None


def _folder_splits(inputs: list[Path]) -> Callable[[Path], Split | None]:
    """Gives an absolute folder the split of the innermost folder that names one, below those that all inputs share."""
    typed = [Path(os.path.abspath(path)) for path in inputs]
    root = Path(os.path.commonpath([path if path.is_dir() else path.parent for path in typed]))
    on_the_way = {folder for path in typed for folder in path.parents}

    @cache
    def split_of(folder: Path) -> Split | None:
        if folder == root or folder == folder.parent:
            return None
        split = _split_of_folder(folder.name)
        # On the way to an input, set/dev is a split because set/train lies beside it. /home/dev and /dev are none.
        if split is not None and folder in on_the_way:
            beside = {_split_of_folder(name) for name in glob.glob("*/", root_dir=folder.parent)}
            split = split if beside - {split, None} else None
        return split_of(folder.parent) if split is None else split

    return split_of
