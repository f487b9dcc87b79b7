"""Samples the corpus, trains on the sample, and writes the tokenizer."""

from argparse import Namespace
from pathlib import Path

from gpt2tool.console import notice, progress_of
from gpt2tool.errors import ToolError, UsageError
from gpt2tool.prepare.documents import DocumentReader
from gpt2tool.prepare.inputs import Sources, list_files, total_bytes
from gpt2tool.prepare.split_names import OVERRIDE, Split
from gpt2tool.prepare.token_arrays import holds_token_ids
from gpt2tool.staging import staged
from gpt2tool.tokenizer.gpt2_rules import END_OF_TEXT
from gpt2tool.vocabulary.sample import draw_sample
from gpt2tool.vocabulary.training import train_bpe


def run(args: Namespace) -> None:
    output: Path = args.output
    inputs = [Path(name) for name in args.inputs]
    if output.suffix not in (".json", ".bin"):
        raise UsageError(f"-o '{output}' must end in .json or .bin, as tokenizer.json and gpt2_tokenizer.bin do")
    if output.resolve() in {path.resolve() for path in inputs}:
        raise UsageError(f"-o '{output}' is also an input; give the tokenizer a name of its own")
    if output.exists() and not args.force:
        raise ToolError(f"-o '{output}' exists, and shards or models may need it; choose another name, or add --force")
    files = list_files(inputs, args.include or [], lambda path: path.resolve() == output.resolve())
    for file in files:
        if holds_token_ids(file, args.format, args.encoding or "utf-8"):
            raise ToolError(f"'{file}' holds token ids, not text; give the text that they were made from")
    sources = Sources.of(files, inputs, bool(args.ignore_split_names))
    with staged(output.parent) as stage:
        with progress_of("sampling", total_bytes(files)) as progress:
            reader = DocumentReader.from_flags(args, progress)
            documents = (document for document in reader.read_all(sources) if document.split is Split.TRAIN)
            leave_out = END_OF_TEXT if args.special_tokens else None
            sample = draw_sample(documents, args.sample_mib << 20, args.seed, leave_out)
        if held_out := dict.fromkeys(reader.files_in[Split.VALIDATION] + reader.files_in[Split.TEST]):
            examples = ", ".join(f"'{file}'" for file in list(held_out)[:5])
            notice(
                f"left out the validation and test splits, in {len(held_out)} file(s) such as {examples}; {OVERRIDE}"
            )
        if sample.size == 0:
            raise ToolError("the input holds no text; check that its files and records are not empty")
        is_whole = sample.size == sample.corpus_size
        source = f"{'all' if is_whole else f'a sample of {sample.size:,} of'} {sample.corpus_size:,} bytes"
        notice(f"training on {source}")
        tokenizer = train_bpe(str(output), sample.texts(), args.vocab)
        tokenizer.save(stage / output.name)
    if tokenizer.size < args.vocab:
        notice(
            f"the text yields only {tokenizer.size:,} tokens, not the {args.vocab:,} of --vocab, because every word in "
            f"it is a token by then; for more, {'give more text' if is_whole else 'raise --sample-mib'}"
        )
    print(f"{output}: a vocabulary of {tokenizer.size:,}, from {source}")
