"""The user's own files to shards: text, instruction records or token ids, each split in the same way."""

import itertools
from argparse import Namespace
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from gpt2tool.batching import batched
from gpt2tool.console import Progress, notice, progress_of
from gpt2tool.errors import ToolError
from gpt2tool.formats.masked_shard_file import START, Words
from gpt2tool.formats.shard_file import MAX_VOCABULARY, Tokens, id_type
from gpt2tool.prepare.documents import DocumentReader
from gpt2tool.prepare.encoder import Encoder
from gpt2tool.prepare.examples import examples_that_fit
from gpt2tool.prepare.holdout import Holdout, Part, Span, holdout_in
from gpt2tool.prepare.inputs import Sources, format_of
from gpt2tool.prepare.instructions import INSTRUCTION_FIELDS, InstructionReader
from gpt2tool.prepare.masked_shards import MaskedShardWriter, ShardContents
from gpt2tool.prepare.records import NotACorpus
from gpt2tool.prepare.shard_set import ShardSet
from gpt2tool.prepare.split_names import OVERRIDE, Split
from gpt2tool.prepare.token_arrays import document_parts, read_token_ids
from gpt2tool.tokenizer.bpe import Tokenizer

TOKENS_IN_A_WRITE, SPANS_IN_A_WRITE = 1 << 18, 1 << 13
MAX_LISTED_FILES = 10
# Without --seq-len, rows are as short as the records allow, so that a few hundred of them make many steps.
LEAST_CHOSEN_LENGTH, MOST_CHOSEN_LENGTH, CHOSEN_LENGTH_STEP = 128, 1024, 64


@dataclass
class OwnFiles:
    args: Namespace
    sources: Sources
    shards: ShardSet
    stage: Path
    progress: Progress
    report: list[str] = field(default_factory=list)  # Which file went where.
    seq_len: int | None = None  # Of the masked shards, once there are any.

    def are_instructions(self) -> bool:
        """Without --seq-len, they are if no file holds a text to learn, and one has the fields of an instruction."""
        if self.args.seq_len or self.args.field:
            return bool(self.args.seq_len)
        found = False
        with progress_of("reading", None) as progress:
            reader = replace(DocumentReader.from_flags(self.args, progress), quiet=True)
            for file in self.sources.splits:
                if not file.is_file() or (self.args.format or format_of(file) or "text") == "text":
                    return False  # A pipe can be read only once.
                try:
                    if next(reader.read(file, None), None):
                        return False
                except NotACorpus as error:
                    found = found or INSTRUCTION_FIELDS.are_complete(INSTRUCTION_FIELDS.find(error.names))
                except ToolError:
                    return False  # Reading it as text reports that.
        return found

    def write_documents(self, encoder: Encoder) -> None:
        reader = DocumentReader.from_flags(self.args, self.progress)
        try:
            with holdout_in(self.stage, encoder.opener.dtype.type, may_cut=True) as holdout:
                self._divide(holdout, encoder.parts(reader.read_all(self.sources)), "document")
                self._write_tokens(holdout, encoder.opener)
        except NotACorpus as error:
            if not INSTRUCTION_FIELDS.are_complete(INSTRUCTION_FIELDS.find(error.names)):
                raise
            raise ToolError(
                f"{error}; these are instruction records, so add --seq-len T to train on their answers"
            ) from error
        self._describe(holdout, reader.files_in, "document")

    def write_token_ids(self, tokenizer: Tokenizer | None) -> None:
        vocabulary, opener = (tokenizer.size, tokenizer.document_start) if tokenizer else (MAX_VOCABULARY, None)
        files_in: dict[Split, list[Path]] = {split: [] for split in Split}

        def parts() -> Iterator[Part]:
            for file, split in self.sources.splits.items():
                files_in[split].append(file)
                chunks = read_token_ids(file, self.args.format, vocabulary, self.progress.advance)
                yield from document_parts(chunks, split, opener)

        with holdout_in(self.stage, id_type(vocabulary), may_cut=True) as holdout:
            self._divide(holdout, parts(), "document")
            self._write_tokens(holdout, opener=None)
        self._describe(holdout, files_in, "document")

    def write_instructions(self, encoder: Encoder) -> dict[str, ShardContents]:
        reader, longest = InstructionReader.from_flags(self.args, self.progress), LEAST_CHOSEN_LENGTH
        with holdout_in(self.stage, np.uint32, may_cut=False) as holdout:

            def records(spans: Iterable[Span]) -> Iterator[Words]:
                for span in spans:
                    words = np.concatenate(list(holdout.read(span)))
                    yield from np.split(words, [] if reader.has_pairs else np.flatnonzero(words & START)[1:])

            def measured(parts: Iterable[Part]) -> Iterator[Part]:
                nonlocal longest
                for part in parts:
                    if part.opens is not Split.TEST:
                        longest = max(longest, min(len(part.tokens) - 1, MOST_CHOSEN_LENGTH))
                    yield part

            limit = self.seq_len = self.args.seq_len or MOST_CHOSEN_LENGTH
            examples = examples_that_fit(reader.read_all(self.sources), encoder, limit, reader.reject)
            self._divide(holdout, examples if self.args.seq_len else measured(examples), "record")
            self.seq_len = self.args.seq_len or longest + -longest % CHOSEN_LENGTH_STEP
            end_of_text = encoder.tokenizer.end_of_text
            writer = MaskedShardWriter(
                self.stage, self.shards, self.seq_len + 1, end_of_text, not self.args.no_pack, reader.has_pairs
            )
            contents = writer.write(records(holdout.validation()), records(holdout.training()))
        self._describe(holdout, reader.files_in, "record")
        return contents

    def _divide(self, holdout: Holdout, parts: Iterable[Part], noun: str) -> None:
        holdout.divide(parts, self.args.val_tokens)
        if holdout.has_training():
            if holdout.repeats:
                notice(f"left out {holdout.repeats:,} training {noun}(s) that a validation or test split has too")
        elif holdout.pool is Split.TRAIN and holdout.pool_documents:
            raise ToolError(
                f"the input has {holdout.pool_tokens:,} tokens, and validation takes all {holdout.val_documents:,} "
                f"{noun}(s), which leaves none to train on; lower --val-tokens, or use more {noun}s"
            )
        elif holdout.repeats:
            raise ToolError(
                f"all {holdout.repeats:,} training {noun}(s) are also in a validation or test split, which leaves none "
                f"to train on; name the training files alone; {OVERRIDE}"
            )
        elif holdout.has_held_out():
            raise ToolError(f"every {noun} is in a validation or test split, which leaves none to train on; {OVERRIDE}")
        else:
            wanted = "record with an answer" if self.seq_len else "text"
            raise ToolError(f"the input holds no {wanted}; check that its files and records are not empty")

    def _write_tokens(self, holdout: Holdout, opener: Tokens | None) -> None:
        def chunks(spans: Iterable[Span]) -> Iterator[Tokens]:
            for index, span in enumerate(spans):
                if span.is_rest and index and opener is not None:
                    yield opener  # The rest of a long text must not run on from the document before it.
                yield from holdout.read(span)

        both = itertools.chain(chunks(holdout.validation()), chunks(holdout.training()))
        writes = map(np.concatenate, batched(both, len, TOKENS_IN_A_WRITE, SPANS_IN_A_WRITE))
        self.shards.write(self.stage, writes, holdout.val_tokens)

    def _describe(self, holdout: Holdout, files_in: dict[Split, list[Path]], noun: str) -> None:
        drawn = (
            f"{holdout.val_documents - holdout.long_texts:,} of {holdout.pool_documents:,} {noun}s, drawn by content"
        )
        ways = [drawn] * (holdout.val_documents > holdout.long_texts)
        ways += [f"the start of {holdout.long_texts:,} long text(s)"] * bool(holdout.long_texts)
        validation = ", and ".join(ways) or "none"
        if holdout.pool is Split.VALIDATION:
            is_whole = holdout.val_tokens == holdout.pool_tokens
            validation = _listed(files_in[Split.VALIDATION]) + f" ({validation}; the rest is left out)" * (not is_whole)
        self.report = [f"training: {_listed(files_in[Split.TRAIN])}", f"validation: {validation}"]
        if files_in[Split.TEST]:
            self.report.append(f"test, left out: {_listed(files_in[Split.TEST])}")


def _listed(files: list[Path]) -> str:
    more = len(files) - MAX_LISTED_FILES
    return ", ".join(f"'{file}'" for file in files[:MAX_LISTED_FILES]) + f" and {more:,} more" * (more > 0)
