"""How the named sets with rules of their own become llm.c's files."""

import json
import random
import re
import tarfile
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np

from gpt2tool.console import Progress
from gpt2tool.errors import ToolError, first_line
from gpt2tool.formats import hellaswag_file
from gpt2tool.formats.shard_file import append_to_shard, id_type
from gpt2tool.prepare.arrow_reader import arrow_records, parquet_records
from gpt2tool.prepare.documents import Document
from gpt2tool.prepare.encoder import Encoder
from gpt2tool.prepare.inputs import format_of
from gpt2tool.prepare.json_reader import json_records
from gpt2tool.prepare.records import checked_text
from gpt2tool.prepare.shard_set import ShardSet
from gpt2tool.prepare.streams import damaged, open_bytes, read_text

SHAKESPEARE_VAL_TOKENS = 32768
STORIES_SEED = 1337
STORIES_FILE = re.compile(r"(?:.*/)?data(\d+)\.json")


def write_tinyshakespeare(raw: Path, encoder: Encoder, shards: ShardSet, stage: Path, progress: Progress) -> None:
    *speeches, last = "".join(read_text(raw, progress)).split("\n\n")
    texts = [*(speech + "\n\n" for speech in speeches), last]
    shards.write(stage, encoder.stream(Document(f"'{raw}'", [text]) for text in texts), SHAKESPEARE_VAL_TOKENS)


def write_tinystories(raw: Path, encoder: Encoder, shards: ShardSet, stage: Path, progress: Progress) -> None:
    """The stories of data00.json validate, and those of the other files train, in the order of the files' numbers."""
    with tempfile.TemporaryDirectory(dir=stage) as scratch:
        parts = {}  # The archive can only be read in its own order, so each file's tokens wait on disk.
        for number, stories in _story_files(raw, progress):
            # llm.c's script numbers the files of each split from 0, and adds that to its seed.
            random.Random(STORIES_SEED + max(number - 1, 0)).shuffle(stories)
            parts[number] = Path(scratch, str(number))
            with parts[number].open("ab") as file:
                file.writelines(tokens.tobytes() for tokens in encoder.stream(stories))
        for number, part in sorted(parts.items()):
            append_to_shard(stage / shards.file_name(number), np.fromfile(part, id_type(encoder.tokenizer.size)))
            part.unlink()
    if not all((stage / shards.file_name(index)).exists() for index in (0, 1)):
        raise ToolError(
            f"'{raw}' must hold data00.json and at least one more such file; give --from TinyStories_all_data.tar.gz"
        )


def _story_files(raw: Path, progress: Progress) -> Iterator[tuple[int, list[Document]]]:
    with open_bytes(raw, progress.advance) as stream:
        try:
            with tarfile.open(fileobj=stream, mode="r|") as archive:
                for member in archive:
                    if (name := STORIES_FILE.fullmatch(member.name)) and (file := archive.extractfile(member)):
                        yield int(name[1]), _stories(f"'{member.name}' in '{raw}'", file)
        except tarfile.TarError as error:
            raise damaged(raw, error) from error
        while stream.read(1 << 16):  # Reading to the end makes gzip verify its checksum.
            pass


def _stories(place: str, file: IO[bytes]) -> list[Document]:
    try:
        stories = [record["story"] for record in json.load(file)]
    except (ValueError, KeyError, TypeError) as error:
        raise ToolError(f"{place} is not a list of stories ({first_line(error)}); download it again") from error
    return [Document(place, [checked_text(place, "story", story).strip()]) for story in stories]


def write_hellaswag(raw: Path, encoder: Encoder, shards: ShardSet, stage: Path, progress: Progress) -> None:
    tokenizer = encoder.tokenizer
    bos = [] if tokenizer.document_start == tokenizer.end_of_text else [tokenizer.document_start]
    space = "" if tokenizer.adds_space else " "
    fields = ["ctx", "endings", "label"]
    read_table = {"parquet": parquet_records, "arrow": arrow_records}.get(format_of(raw) or "")
    records = read_table(raw, fields, progress) if read_table else json_records(raw, progress)
    examples: list[bytes] = []
    for place, record in records:
        context, endings, label = map(record.get, fields)
        if str(label) not in map(str, range(hellaswag_file.ENDINGS)):
            raise ToolError(f"{place}: 'label' is {label!r:.60}, not 0 to 3; use HellaSwag's validation split")
        if not isinstance(endings, list) or len(endings) != hellaswag_file.ENDINGS:
            raise ToolError(f"{place}: 'endings' is {endings!r:.60}, not a list of four; mend or remove that record")
        texts = [checked_text(place, "ctx", context), *(space + checked_text(place, "endings", end) for end in endings)]
        parts = encoder.encode(texts)
        if not parts[0] or sum(map(len, parts)) > hellaswag_file.MAX_RECORD_TOKENS:
            raise ToolError(
                f"{place} has an empty 'ctx', or over {hellaswag_file.MAX_RECORD_TOKENS:,} tokens; remove that record"
            )
        if len(examples) == hellaswag_file.MAX_EXAMPLES:
            raise ToolError(f"'{raw}' passes the limit of {len(examples):,} examples; use HellaSwag's validation split")
        examples.append(
            hellaswag_file.pack_example(len(examples), int(str(label)), bos + parts[0], parts[1:], tokenizer.size)
        )
    if not examples:
        raise ToolError(f"'{raw}' holds no example; give --from hellaswag_val.jsonl")
    (stage / shards.file_name(0)).write_bytes(hellaswag_file.pack_examples(examples, tokenizer.size))


RECIPES = {"tinyshakespeare": write_tinyshakespeare, "tinystories": write_tinystories, "hellaswag": write_hellaswag}
