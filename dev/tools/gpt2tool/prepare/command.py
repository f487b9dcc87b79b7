"""Works out what to read and where it goes, then does it."""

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
from gpt2tool.prepare.documents import read_documents
from gpt2tool.prepare.encoder import Encoder
from gpt2tool.prepare.inputs import list_files, total_bytes
from gpt2tool.prepare.recipes import RECIPES
from gpt2tool.prepare.shard_set import ShardSet
from gpt2tool.staging import staged
from gpt2tool.tokenizer.bpe import BIN_NAME, JSON_NAME
from gpt2tool.tokenizer.locate import load_tokenizer, stage_tokenizer

OWN_TEXT_FLAGS = ("name", "format", "field", "encoding", "include")
SPLIT_FLAGS = ("val_tokens", "shard_tokens")


@dataclass(frozen=True)
class Plan:
    folder: Path
    tokenizer_folder: Path
    shards: ShardSet
    val_tokens: int | None
    files: Callable[[], list[Path]]  # Deferred, so that a bad tokenizer is found before a long download.
    recipe: Callable[[Path, Encoder, ShardSet, Path, Progress], None] | None = None


def run(args: Namespace) -> None:
    named = [name for name in args.inputs if name in NAMED_SETS]
    if named and len(args.inputs) > 1:
        raise UsageError(f"the set {named[0]} must be the only input; write ./{named[0]} for a path of that name")
    plan = _plan_named_set(named[0], args) if named else _plan_own_text(args)
    encoder = Encoder(load_tokenizer(args.tokenizer))
    with staged(plan.tokenizer_folder) as tokenizer_stage, staged(plan.folder, plan.shards.pattern) as stage:
        tokenizer_path = stage_tokenizer(encoder.tokenizer, plan.tokenizer_folder, tokenizer_stage)
        files = plan.files()
        with progress_of("tokenizing", total_bytes(files)) as progress:
            if plan.recipe:
                plan.recipe(files[0], encoder, plan.shards, stage, progress)
            else:
                reading = {flag: value for flag in ("field", "encoding") if (value := getattr(args, flag)) is not None}
                documents = (d for file in files for d in read_documents(file, progress, args.format, **reading))
                plan.shards.write(stage, encoder.stream(documents), plan.val_tokens)
        written = sorted(plan.folder / file.name for file in stage.iterdir())
    is_hellaswag = named == ["hellaswag"]
    for path in written:
        print(f"{path}: {tokens_in_shard(path):,} {'examples' if is_hellaswag else 'tokens'}")
    if tokenizer_path:
        print(f"{tokenizer_path}: a vocabulary of {encoder.tokenizer.size:,}")
    if not is_hellaswag:
        print("trainer flags:", shlex.join(_trainer_flags(plan, tokenizer_path)))


def _plan_own_text(args: Namespace) -> Plan:
    _refuse_flags(args, ("from", "sample"), f"only to the named sets ({', '.join(NAMED_SETS)})")
    if args.output is None:
        raise UsageError(
            f"'{args.inputs[0]}' is not a named set ({', '.join(NAMED_SETS)}), so -o must name a folder for the shards"
        )
    shards = ShardSet(args.name or "data", args.shard_tokens or SHARD_TOKENS)

    def is_own_output(path: Path) -> bool:
        named_so = path.name in (BIN_NAME, JSON_NAME) or re.fullmatch(shards.pattern, path.name)
        return bool(named_so) and path.parent.resolve() == args.output.resolve()

    files = list_files([Path(name) for name in args.inputs], args.include or [], is_own_output)
    return Plan(args.output, args.output, shards, args.val_tokens, lambda: files)


def _plan_named_set(name: str, args: Namespace) -> Plan:
    source, recipe, local = NAMED_SETS[name], RECIPES.get(name), getattr(args, "from")
    _refuse_flags(args, OWN_TEXT_FLAGS, f"to your own files, not to {name}")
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
        # The working directory is where the trainer looks by default, and so is for the default tokenizer alone.
        tokenizer_folder=folder if args.output or args.tokenizer else Path(),
        shards=ShardSet(source.name, shard_tokens),
        val_tokens=shard_tokens if args.val_tokens is None else args.val_tokens,
        files=lambda: list_files([local], ["*.parquet"], lambda _: False) if local else _fetch(source, sample, folder),
        recipe=recipe,
    )


def _fetch(source: NamedSet, sample: str, folder: Path) -> list[Path]:
    remedy = "try again, or give --from a local copy"
    if source.files is None:
        return [download.from_url(source.source, folder / Path(source.source).name, remedy, source.sha256)]
    pattern = source.files.format(sample)
    if files := sorted(download.from_hub(source.source, [pattern], remedy, "dataset").glob(pattern)):
        return files
    raise ToolError(f"'{source.source}' has no {pattern}; {remedy}")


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
