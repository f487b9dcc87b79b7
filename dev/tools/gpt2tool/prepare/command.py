"""`gpt2tool prepare`: plans what to read and where the shards go, and then writes them."""

import glob
import re
import shlex
from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from gpt2tool import download
from gpt2tool.console import Progress, notice, progress_of
from gpt2tool.errors import ToolError, UsageError
from gpt2tool.formats.shard_file import tokens_in_shard
from gpt2tool.prepare.catalogue import DATA_FOLDER, NAMED_SETS, SAMPLES, SHARD_TOKENS, NamedSet
from gpt2tool.prepare.documents import DocumentReader
from gpt2tool.prepare.encoder import Encoder, check_vocabulary
from gpt2tool.prepare.inputs import Sources, list_files, total_bytes
from gpt2tool.prepare.masked_shards import ShardContents
from gpt2tool.prepare.own_files import OwnFiles
from gpt2tool.prepare.recipes import RECIPES
from gpt2tool.prepare.shard_set import ShardSet
from gpt2tool.prepare.token_arrays import holds_token_ids
from gpt2tool.staging import staged
from gpt2tool.tokenizer.bpe import BIN_NAME, JSON_NAME, Tokenizer
from gpt2tool.tokenizer.locate import load_tokenizer, stage_tokenizer
from gpt2tool.tokenizer.settings import OWN_FILES

READING_FLAGS = ("format", "field", "ignore_field", "encoding", "include", "special_tokens", "skip_bad", "no_quoting")
OWN_TEXT_FLAGS = ("name", "ignore_split_names", *READING_FLAGS)
INSTRUCTION_FLAGS = ("seq_len", "no_pack")
SPLIT_FLAGS = ("val_tokens", "shard_tokens")


@dataclass(frozen=True)
class Plan:
    folder: Path
    tokenizer_folder: Path
    shards: ShardSet
    files: Callable[[], list[Path]]  # Deferred, so that a bad tokenizer is found before a long download.
    recipe: Callable[[Path, Encoder, ShardSet, Path, Progress], None] | None = None
    token_ids: bool = False  # The files are tokenized already.


def run(args: Namespace) -> None:
    named = [name for name in args.inputs if name in NAMED_SETS]
    if named and len(args.inputs) > 1:
        raise UsageError(f"the set {named[0]} must be the only input; write ./{named[0]} for a path of that name")
    plan = _plan_named_set(named[0], args) if named else _plan_own_text(args)
    tokenizer = _tokenizer_for(plan, args.tokenizer)
    encoder = Encoder(tokenizer, bool(args.special_tokens)) if tokenizer and not plan.token_ids else None
    masked: dict[str, ShardContents] = {}
    report: list[str] = []
    seq_len = None
    with staged(plan.tokenizer_folder) as tokenizer_stage, staged(plan.folder, plan.shards.pattern) as stage:
        tokenizer_path = stage_tokenizer(tokenizer, plan.tokenizer_folder, tokenizer_stage) if tokenizer else None
        files = plan.files()
        with progress_of("tokenizing" if encoder else "converting", total_bytes(files)) as progress:
            if encoder and plan.recipe:
                plan.recipe(files[0], encoder, plan.shards, stage, progress)
            elif encoder and named:
                _write_named_set(files, args, encoder, plan.shards, stage, progress)
            else:
                sources = Sources.of(files, [Path(name) for name in args.inputs], bool(args.ignore_split_names))
                own = OwnFiles(args, sources, plan.shards, stage, progress)
                if encoder is None:
                    own.write_token_ids(tokenizer)
                elif own.are_instructions():
                    masked = own.write_instructions(encoder)
                else:
                    _refuse_flags(args, ("no_pack",), "only to instruction records, which --seq-len asks for")
                    own.write_documents(encoder)
                report, seq_len = own.report, own.seq_len
        written = sorted(plan.folder / file.name for file in stage.iterdir())
    if encoder and encoder.special_names_seen and not (named or args.special_tokens):
        counts = ", ".join(f"{count:,} {name}" for name, count in encoder.special_names_seen.most_common(3))
        notice(f"the text holds {counts}, encoded as ordinary text; --special-tokens makes them special tokens")
    is_hellaswag = named == ["hellaswag"]
    for path in written:
        contents = masked.get(path.name) or f"{tokens_in_shard(path):,} {'examples' if is_hellaswag else 'tokens'}"
        print(f"{path}: {contents}")
    if tokenizer and tokenizer_path:
        print(f"{tokenizer_path}: a vocabulary of {tokenizer.size:,}")
    for line in report:
        print(line)
    if not is_hellaswag:
        length = ["-t", str(seq_len)] if masked else []
        dpo = ["--dpo", "0.1"] if any(shard.holds_pairs for shard in masked.values()) else []
        print("trainer flags:", shlex.join(_trainer_flags(plan, tokenizer_path) + length + dpo))


def _tokenizer_for(plan: Plan, source: str | None) -> Tokenizer | None:
    # nanoGPT leaves a meta.pkl beside ids that number the characters of one text. GPT-2's tokenizer would misread them.
    if plan.token_ids and source is None and (meta := plan.files()[0].with_name("meta.pkl")).exists():
        notice(f"'{meta}' shows that these ids have a vocabulary of their own, so no tokenizer is written")
        return None
    tokenizer = load_tokenizer(source)
    check_vocabulary(tokenizer)
    return tokenizer


def _write_named_set(
    files: list[Path], args: Namespace, encoder: Encoder, shards: ShardSet, stage: Path, progress: Progress
) -> None:
    """As in llm.c, the first shard validates."""
    documents = DocumentReader(progress, quiet=True).read_all(Sources.of(files, files, ignore_split_names=True))
    val_tokens = (args.shard_tokens or SHARD_TOKENS) if args.val_tokens is None else args.val_tokens
    shards.write(stage, encoder.stream(documents), val_tokens)


def _plan_own_text(args: Namespace) -> Plan:
    _refuse_flags(args, ("from", "sample"), f"only to the named sets ({', '.join(NAMED_SETS)})")
    if args.output is None:
        raise UsageError(
            f"'{args.inputs[0]}' is not a named set ({', '.join(NAMED_SETS)}), so -o must name a folder for the shards"
        )
    shards = ShardSet(args.name or "data", args.shard_tokens or SHARD_TOKENS)

    def is_own_output(path: Path) -> bool:
        named_so = path.name in (BIN_NAME, JSON_NAME, *OWN_FILES) or re.fullmatch(shards.pattern, path.name)
        return bool(named_so) and path.parent.resolve() == args.output.resolve()

    files = list_files([Path(name) for name in args.inputs], args.include or [], is_own_output)
    has_ids = {holds_token_ids(file, args.format, args.encoding or "utf-8"): file for file in files}
    if len(has_ids) > 1:
        raise UsageError(
            f"'{has_ids[True]}' holds token ids, and '{has_ids[False]}' text; prepare each with its own --name"
        )
    if True in has_ids:
        _refuse_flags(args, INSTRUCTION_FLAGS, f"to instruction records, and '{has_ids[True]}' holds token ids")
    return Plan(args.output, args.output, shards, lambda: files, token_ids=True in has_ids)


def _plan_named_set(name: str, args: Namespace) -> Plan:
    source, recipe, local = NAMED_SETS[name], RECIPES.get(name), getattr(args, "from")
    _refuse_flags(args, OWN_TEXT_FLAGS + INSTRUCTION_FLAGS, f"to your own files, not to {name}")
    if recipe:
        _refuse_flags(args, ("sample", *SPLIT_FLAGS), f"to sets of numbered shards, not to {name}")
    if local and not local.exists():
        raise ToolError(f"--from '{local}' does not exist; give it a copy of {source.source}")
    if local and recipe and local.is_dir():
        raise ToolError(f"--from '{local}' is a folder; give it the file {source.files or Path(source.source).name}")
    if not local and Path(name).exists():
        notice(f"{name} is the named set; write ./{name} for the path of that name")
    sample = args.sample or SAMPLES[0]
    folder = args.output or Path(DATA_FOLDER, source.folder.format(sample))
    shard_tokens = None if recipe else args.shard_tokens or SHARD_TOKENS
    return Plan(
        folder=folder,
        # The trainer looks in the working directory by default, so only the default tokenizer is written there.
        tokenizer_folder=folder if args.output or args.tokenizer else Path(),
        shards=ShardSet(source.name, shard_tokens),
        files=lambda: list_files([local], ["*.parquet"], lambda _: False) if local else _fetch(source, sample, folder),
        recipe=recipe,
    )


def _fetch(source: NamedSet, sample: str, folder: Path) -> list[Path]:
    if source.files is None:
        return [download.from_url(source.source, folder / Path(source.source).name, source.remedy, source.sha256)]
    return download.dataset_files(source.source, source.files.format(sample), source.remedy)


def _refuse_flags(args: Namespace, flags: tuple[str, ...], scope: str) -> None:
    for flag in flags:
        if getattr(args, flag) is not None:
            raise UsageError(f"--{flag.replace('_', '-')} applies {scope}; leave it out")


def _trainer_flags(plan: Plan, tokenizer_path: Path | None) -> list[str]:
    folder = Path(glob.escape(str(plan.folder)))
    flags = ["-i", str(folder / plan.shards.glob("train"))]
    has_validation = (plan.folder / plan.shards.file_name(0)).exists()
    flags += ["-j", str(folder / plan.shards.glob("val"))] if has_validation else ["-v", "0"]
    return [*flags, "--tokenizer", str(tokenizer_path)] if tokenizer_path else flags
