"""Finds a tokenizer from a flag or in a folder, and saves one where the trainer will look."""

import re
from pathlib import Path

from gpt2tool import download
from gpt2tool.console import notice
from gpt2tool.errors import ToolError
from gpt2tool.json_file import read_json_object
from gpt2tool.tokenizer import gpt2_rules
from gpt2tool.tokenizer.bpe import BIN_NAME, JSON_NAME, Tokenizer
from gpt2tool.tokenizer.files import save_for_trainer
from gpt2tool.tokenizer.settings import OWN_FILES, SETTINGS_FILES, read_settings

GPT2_REPOSITORY = "openai-community/gpt2"
GPT2_VOCABULARY = 50257
GPT2_MODEL_VOCABULARIES = (GPT2_VOCABULARY, 50304)  # nanoGPT counts the padding rows.
VOCABULARY_FILES = [JSON_NAME, "vocab.json", "merges.txt", "added_tokens.json"]


def hub_files(repository: str) -> list[str]:
    """GPT-2's end-of-text token is known, so a cache without its configs is whole."""
    return VOCABULARY_FILES + ([] if repository == GPT2_REPOSITORY else SETTINGS_FILES)


def could_be_repository(source: str) -> bool:
    """A mistyped path should get a message about the path, and never reach the network."""
    well_formed = re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", source, re.ASCII)
    return bool(well_formed) and Path(source).suffix not in (".bin", ".json", ".safetensors", ".pt", ".pth")


def load_tokenizer(source: str | None) -> Tokenizer:
    """What --tokenizer means. Unset, it is what the trainer would take here, or else GPT-2's."""
    if source == "bytes":
        return Tokenizer.of_bytes()
    if source is None:
        source = BIN_NAME if Path(BIN_NAME).exists() else GPT2_REPOSITORY
        notice(f"using the tokenizer {source}")
    path = Path(source)
    if not path.exists():
        remedy = f"give --tokenizer a local {JSON_NAME} or {BIN_NAME}"
        if not could_be_repository(source):
            raise ToolError(f"the tokenizer '{source}' does not exist; {remedy}")
        path = download.from_hub(source, hub_files(source), remedy)
    if not path.is_dir():
        return Tokenizer.from_file(path)
    if tokenizer := tokenizer_in(path):
        return tokenizer
    raise ToolError(f"'{source}' has no {JSON_NAME}, {BIN_NAME}, or vocab.json with merges.txt; check --tokenizer")


def gpt2_tokenizer() -> Tokenizer:
    """The gpt2_tokenizer.bin that is here may be any tokenizer, in spite of its name."""
    tokenizer = load_tokenizer(None)
    return tokenizer if tokenizer.size == GPT2_VOCABULARY else load_tokenizer(GPT2_REPOSITORY)


def tokenizer_in(folder: Path) -> Tokenizer | None:
    paths = [folder / name for name in (JSON_NAME, BIN_NAME) if (folder / name).exists()]
    found = [Tokenizer.from_file(path) for path in paths]
    if found:
        if not found[0].encodes_like(found[-1]):
            raise ToolError(f"'{found[0].origin}' and '{found[1].origin}' differ; name the right one with --tokenizer")
        return found[0]
    vocabulary, merges = folder / "vocab.json", folder / "merges.txt"
    if not (vocabulary.exists() and merges.exists()):
        return None
    lines = merges.read_text(encoding="utf-8-sig", errors="replace").split("\n")
    pairs = [line.split() for line in lines if line.strip() and not line.startswith("#version")]
    spec = gpt2_rules.spec_of(read_json_object(vocabulary), pairs)
    if (added := folder / "added_tokens.json").exists():
        spec["added_tokens"] = [gpt2_rules.special_token(name, id_) for name, id_ in read_json_object(added).items()]
    return Tokenizer.from_spec(str(vocabulary), spec, read_settings(folder))


def check_fits_model(tokenizer: Tokenizer, vocabulary: int) -> None:
    if tokenizer.size > vocabulary:
        raise ToolError(
            f"the tokenizer '{tokenizer.origin}' has {tokenizer.size} tokens, and the model's vocabulary is "
            f"{vocabulary}; give --tokenizer this model's own"
        )


def stage_tokenizer(tokenizer: Tokenizer, folder: Path, stage: Path) -> Path | None:
    """Returns its path in `folder`. A different tokenizer there is never replaced, since other files may need it."""
    if tokenizer.file_name is None:
        return None
    path = folder / tokenizer.file_name
    for there in filter(Path.exists, dict.fromkeys((folder / BIN_NAME, path))):  # The trainer takes the .bin first.
        if not tokenizer.same_as(Tokenizer.from_file(there)):
            raise ToolError(
                f"'{there}' is another tokenizer than '{tokenizer.origin}'; remove it, or give -o another folder"
            )
    if not path.exists():
        if path.name == JSON_NAME and (stray := next((name for name in OWN_FILES if (folder / name).exists()), None)):
            raise ToolError(f"'{folder / stray}' is another tokenizer's; remove it, or give -o another folder")
        save_for_trainer(tokenizer, stage / path.name)
    return path
