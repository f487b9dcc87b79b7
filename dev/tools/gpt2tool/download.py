"""Everything that uses the network."""

import hashlib
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import suppress
from fnmatch import fnmatch
from http.client import HTTPException
from pathlib import Path
from threading import Thread
from typing import TypeVar
from urllib.parse import quote
from urllib.request import urlopen

from gpt2tool.console import notice, progress_of
from gpt2tool.errors import ToolError, first_line
from gpt2tool.json_file import read_json_object, write_json_object
from gpt2tool.staging import staged

TIMEOUT_SECONDS = 60
Answer = TypeVar("Answer")


def _ask_hub(question: Callable[[], Answer]) -> Future[Answer] | None:
    """None if it takes too long. huggingface_hub limits the wait for a file, but not for a repository's listing."""
    from huggingface_hub import constants

    answer: Future[Answer] = Future()

    def ask() -> None:
        try:
            answer.set_result(question())
        except Exception as error:
            answer.set_exception(error)

    Thread(target=ask, daemon=True).start()
    return answer if wait([answer], constants.HF_HUB_ETAG_TIMEOUT).done else None


def from_hub(repository: str, patterns: list[str], remedy: str, kind: str = "model") -> Path:
    """The folder in Hugging Face's cache that holds the matching files. A stopped download keeps its finished files."""
    import huggingface_hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    notice(f"fetching {repository} from Hugging Face, or from its cache")

    def look_up() -> None:  # As snapshot_download is about to.
        huggingface_hub.repo_info(repository, repo_type=kind)
        next(iter(huggingface_hub.list_repo_tree(repository, repo_type=kind)), None)

    if silent := _ask_hub(look_up) is None:
        notice("Hugging Face does not answer, so only the cache is used; HF_HUB_ETAG_TIMEOUT sets the seconds to wait")
    try:
        return Path(
            huggingface_hub.snapshot_download(
                repository, repo_type=kind, allow_patterns=patterns, local_files_only=silent
            )
        )
    except Exception as error:  # Its releases use different HTTP clients, whose errors share no other base.
        cause = "it does not answer, and the cache lacks these files" if silent else first_line(error)
        raise ToolError(f"cannot fetch '{repository}' from Hugging Face ({cause}); {remedy}") from error


def dataset_files(repository: str, pattern: str, remedy: str) -> list[Path]:
    """Every file of a data set that matches. Offline, huggingface_hub may return a part of them without saying so."""
    names = _list_dataset(repository, pattern)
    folder = from_hub(repository, [pattern], remedy, "dataset")
    cached = sorted(folder.glob(pattern))
    if names is None and cached:
        raise ToolError(
            f"Hugging Face cannot be reached to tell whether the {len(cached)} cached file(s) are all of "
            f"'{repository}'; run this once with a network, or take them as they are with --from '{cached[0].parent}'"
        )
    if not names:
        raise ToolError(f"'{repository}' has no {pattern}; {remedy}")
    if missing := [name for name in names if not (folder / name).exists()]:
        raise ToolError(
            f"{len(missing)} of the {len(names)} files of '{repository}' are missing from the cache, such as "
            f"{missing[0]}; run this again with a network to fetch them"
        )
    return [folder / name for name in names]


def _list_dataset(repository: str, pattern: str) -> list[str] | None:
    """The matching names, from Hugging Face or else from the list that the last such call saved."""
    import huggingface_hub
    from huggingface_hub import constants

    saved = Path(constants.HF_ASSETS_CACHE, "gpt2tool", quote(f"{repository}/{pattern}", safe="") + ".json")
    folder = os.path.dirname(pattern) or None
    tree = _ask_hub(lambda: list(huggingface_hub.list_repo_tree(repository, folder, repo_type="dataset")))
    if tree is None or tree.exception():
        return read_json_object(saved).get("files") if saved.exists() else None
    names = sorted(entry.path for entry in tree.result() if fnmatch(entry.path, pattern))
    with suppress(ToolError), staged(saved.parent) as stage:  # A shared cache may be read-only.
        write_json_object(stage / saved.name, {"files": names})
    return names


def from_url(url: str, path: Path, remedy: str, sha256: str | None = None) -> Path:
    """Downloads to `path`, unless an earlier call did."""
    if path.exists():
        return path
    notice(f"downloading {url}")
    digest = hashlib.sha256()
    try:
        with urlopen(url, timeout=TIMEOUT_SECONDS) as response, staged(path.parent) as stage:
            with (stage / path.name).open("wb") as file, progress_of(path.name, response.length) as progress:
                while block := response.read(1 << 16):
                    file.write(block)
                    digest.update(block)
                    progress.advance(len(block))
            if response.length:
                raise ToolError(f"the download of {url} stopped {response.length:,} bytes short; {remedy}")
            if sha256 not in (None, digest.hexdigest()):
                raise ToolError(f"the download of {url} has the SHA-256 {digest.hexdigest()}, not {sha256}; {remedy}")
    except (OSError, HTTPException) as error:
        raise ToolError(f"cannot download {url} ({first_line(error)}); {remedy}") from error
    return path
