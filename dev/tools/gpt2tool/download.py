"""Everything that uses the network."""

import hashlib
import sys
from http.client import HTTPException
from pathlib import Path
from urllib.request import urlopen

from gpt2tool.console import notice, progress_of
from gpt2tool.errors import ToolError, first_line
from gpt2tool.staging import staged

TIMEOUT_SECONDS = 60


def from_hub(repository: str, patterns: list[str], remedy: str, kind: str = "model") -> Path:
    """The folder in Hugging Face's cache that holds the matching files. A stopped download keeps its finished files."""
    import huggingface_hub
    from huggingface_hub.utils.tqdm import disable_progress_bars

    if not sys.stderr.isatty():
        disable_progress_bars()
    notice(f"fetching {repository} from Hugging Face, or from its cache")
    try:
        return Path(huggingface_hub.snapshot_download(repository, repo_type=kind, allow_patterns=patterns))
    except Exception as error:  # Its releases use different HTTP clients, whose errors share no other base.
        raise ToolError(f"cannot fetch '{repository}' from Hugging Face ({first_line(error)}); {remedy}") from error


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
