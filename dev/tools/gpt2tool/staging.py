"""Outputs appear whole and together, or not at all."""

import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from gpt2tool.errors import ToolError


@contextmanager
def staged(folder: Path, supersedes: str | None = None) -> Iterator[Path]:
    """Yields an empty folder whose files move into `folder` if the block succeeds.

    Files whose names match the regular expression `supersedes` go first, so that an old set of shards and a new one
    are never there together.
    """
    folder = Path(os.path.abspath(folder))
    created = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        stage = Path(tempfile.mkdtemp(prefix=".gpt2tool-", dir=folder))
    except OSError as error:
        raise ToolError(f"cannot write into the folder '{folder}' ({error.strerror}); choose another place") from error
    try:
        yield stage
        _publish(stage, folder, supersedes)
        created.clear()
    finally:
        shutil.rmtree(stage, ignore_errors=True)
        for path in created:
            with suppress(OSError):
                path.rmdir()


def _publish(stage: Path, folder: Path, supersedes: str | None) -> None:
    files = sorted(stage.iterdir())
    for file in files:
        if (folder / file.name).is_dir():
            raise ToolError(f"'{folder / file.name}' is a folder, and a file belongs there; move it away")
        with file.open("rb") as contents:
            os.fsync(contents.fileno())
    if supersedes:
        for old in list(folder.iterdir()):
            if re.fullmatch(supersedes, old.name):
                old.unlink()
    for file in files:
        file.replace(folder / file.name)
