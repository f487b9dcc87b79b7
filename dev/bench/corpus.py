"""Builds byte-level token shards of English prose from Debian's documentation and dictionaries.

corpus.py FOLDER
"""

import gzip
import random
import re
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from gpt2tool.formats.shard_file import append_to_shard, tokens_in_shard

# WordNet is left out: it repeats each definition under every synonym.
SOURCES = {
    "dict-gcide": "*.dict.dz",
    "dict-foldoc": "*.dict.dz",
    "dict-jargon": "*.dict.dz",
    "perl-doc": "*.pod",
    "python3-doc": "*.rst.txt",
    "linux-doc": "*.rst.txt",
}
END_OF_TEXT, CHUNK_BYTES, VALIDATION_TOKENS, LEAST_TRAINING_TOKENS = 256, 512, 2**20, 30_000_000


def unpack(package: str, folder: Path) -> None:
    """python3-doc and linux-doc only point to a package with a version in its name."""
    depends = subprocess.check_output(["apt-cache", "depends", package], text=True)
    versioned = re.findall(r"Depends: (python3\.\d+-doc|linux-doc-[\d.]+)$", depends, re.MULTILINE)
    download = subprocess.run(["apt-get", "download", package, *versioned], cwd=folder, capture_output=True, text=True)
    if download.returncode != 0:
        sys.exit(f"cannot download {package}; run apt-get update first?\n{download.stderr}")
    for archive in sorted(folder.glob("*.deb")):
        print(archive.name, file=sys.stderr)
        subprocess.run(["dpkg-deb", "-x", archive, folder], check=True)


def documents(package: str, pattern: str) -> Iterator[bytes]:
    with tempfile.TemporaryDirectory() as folder:
        unpack(package, Path(folder))
        for path in sorted(Path(folder).rglob(pattern)):
            if path.is_file() and "translations" not in path.parts:
                yield gzip.decompress(path.read_bytes()) if path.suffix == ".dz" else path.read_bytes()


def prose(document: bytes) -> Iterator[bytes]:
    """Paragraphs without indentation, tables, code or GCIDE's source tags, all of which are too easy to predict."""
    untagged = re.sub(rb"\[(1913 Webster|Webster 1913|WordNet|PJC)[^\]\n]*\]", b"", document)
    for block in re.split(rb"\n\s*\n", untagged):
        paragraph = b" ".join(block.split())
        if len(paragraph) >= 40 and len(re.sub(rb"[^A-Za-z ]", b"", paragraph)) >= 0.8 * len(paragraph):
            yield paragraph


def chunks(paragraphs: Iterable[bytes], seen: set[bytes]) -> Iterator[bytes]:
    """Runs of paragraphs not seen before, short enough that a small batch mixes the sources."""
    chunk = b""
    for paragraph in paragraphs:
        if paragraph not in seen:
            seen.add(paragraph)
            chunk += paragraph + b"\n"
        if len(chunk) >= CHUNK_BYTES:
            yield chunk
            chunk = b""


def build(folder: Path) -> tuple[Path, Path]:
    """Returns the training and the validation shard, and keeps those that are there already."""
    train, validation = folder / "train.bin", folder / "val.bin"
    if train.exists() and validation.exists():
        return train, validation
    seen: set[bytes] = set()
    texts = [text for source in SOURCES.items() for each in documents(*source) for text in chunks(prose(each), seen)]
    random.Random(0).shuffle(texts)
    starts = np.cumsum([0] + [1 + len(text) for text in texts[:-1]])
    tokens = np.frombuffer(b"".join(b" " + text for text in texts), np.uint8).astype(np.uint16)
    tokens[starts] = END_OF_TEXT
    if len(tokens) < VALIDATION_TOKENS + LEAST_TRAINING_TOKENS:
        sys.exit(f"the packages gave only {len(tokens):,} tokens")
    cut = starts[np.searchsorted(starts, VALIDATION_TOKENS)]
    folder.mkdir(parents=True, exist_ok=True)
    for path, part in (validation, tokens[:cut]), (train, tokens[cut:]):
        # An interrupted build must not leave a shard that looks finished.
        partial = path.with_suffix(".partial")
        partial.unlink(missing_ok=True)
        append_to_shard(partial, part)
        partial.replace(path)
    return train, validation


if __name__ == "__main__":
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    for shard in build(Path(sys.argv[1])):
        print(f"{shard}: {tokens_in_shard(shard):,} tokens")
