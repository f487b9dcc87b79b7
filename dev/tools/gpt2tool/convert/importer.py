"""From a Hugging Face or nanoGPT checkpoint to a model file and its tokenizer."""

import re
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpt2tool import download
from gpt2tool.console import notice, progress_of
from gpt2tool.convert import checkpoint, nanogpt, torch_file
from gpt2tool.convert.checkpoint import StoredTensor
from gpt2tool.convert.config import CONFIG_NAME, INDEX_NAME, WEIGHTS_NAME, read_config
from gpt2tool.errors import ToolError, UsageError
from gpt2tool.formats.model_file import (
    DTYPES,
    EMBEDDING,
    ModelFile,
    Shape,
    Traits,
    convert_finite,
    padded,
    parameters_of,
)
from gpt2tool.staging import staged
from gpt2tool.tokenizer import locate
from gpt2tool.tokenizer.bpe import BIN_NAME, JSON_NAME, Tokenizer

HUB_FILES = [CONFIG_NAME, WEIGHTS_NAME, INDEX_NAME, "model-*.safetensors"]
HUB_TORCH_FILES = [checkpoint.TORCH_WEIGHTS_NAME, checkpoint.TORCH_INDEX_NAME, "pytorch_model-*.bin"]
FLOAT_TYPES = ("F32", "F16", "BF16", "F64")
CAUSAL_MASK = re.compile(r"h\.\d+\.attn\.(masked_)?bias")  # Older checkpoints saved these constants.


class Source(NamedTuple):
    path: Path  # A folder or a file.
    shape: Shape
    traits: Traits
    tensors: dict[str, StoredTensor]
    config_name: str = CONFIG_NAME  # What gave the shape, for messages.

    @property
    def folder(self) -> Path:
        return self.path if self.path.is_dir() else self.path.parent


def run(args: Namespace) -> None:
    output: Path = args.output
    if output.is_dir() or output.suffix != ".bin" or output.name in (BIN_NAME, JSON_NAME):
        raise UsageError(f"-o '{output}' cannot be the model file; use a name that ends in .bin, such as model.bin")
    source = _open_source(args.model)
    if output.resolve() in {tensor.file.resolve() for tensor in source.tensors.values()}:
        raise UsageError(f"-o '{output}' is the checkpoint itself; use another name, such as model.bin")
    tensors = _match(source)
    dtype = args.dtype or ("bf16" if all(tensor.dtype == "BF16" for tensor in tensors.values()) else "fp32")
    tokenizer = locate.load_tokenizer(args.tokenizer) if args.tokenizer else _own_tokenizer(source)
    shape = _shape_for(tokenizer, source) if tokenizer else source.shape
    traits = replace(source.traits, marks_prompts=tokenizer is not None and _marks_prompts(tokenizer))
    with staged(output.parent) as stage:
        tokenizer_path = locate.stage_tokenizer(tokenizer, output.parent, stage) if tokenizer else None
        if tokenizer is None:
            notice(f"'{args.model}' has no tokenizer, so none is written; --tokenizer names one")
        _copy(tensors, ModelFile.create(stage / output.name, shape, dtype, traits))
    print(f"{output}: {shape} in {dtype}")
    if tokenizer and tokenizer_path:
        print(f"{tokenizer_path}: a vocabulary of {tokenizer.size:,}")


def _open_source(model: str) -> Source:
    path = Path(model)
    remedy = f"give a folder with {CONFIG_NAME} and weights, a ckpt.pt, or a name such as {locate.GPT2_REPOSITORY}"
    if not path.exists():
        if not locate.could_be_repository(model):
            raise ToolError(f"'{model}' does not exist; {remedy}")
        path = _download(model)
    if not checkpoint.has_weights(path) and (path / nanogpt.CHECKPOINT_NAME).exists():
        path /= nanogpt.CHECKPOINT_NAME
    if path.is_dir():
        if not (path / CONFIG_NAME).exists():
            raise ToolError(f"'{model}' has no {CONFIG_NAME}; {remedy}")
        return Source(path, *read_config(path / CONFIG_NAME), checkpoint.list_tensors(path))
    if path.suffix == ".safetensors":
        tensors = checkpoint.tensors_in(path)
    elif nanogpt.is_checkpoint(contents := torch_file.load(path)):
        return Source(path, *nanogpt.read_checkpoint(path, contents), nanogpt.SETTINGS_NAME)
    else:
        tensors = checkpoint.torch_tensors(path, contents)
    if not (config := path.with_name(CONFIG_NAME)).exists():
        raise ToolError(f"'{model}' does not say how many heads it has, and has no {CONFIG_NAME} beside it; {remedy}")
    return Source(path, *read_config(config), tensors)


def _download(name: str) -> Path:
    """Many repositories hold the weights in both formats, so PyTorch's are fetched only if there are no safetensors."""
    remedy = "there is no such folder either; check the name and the network"
    files = HUB_FILES + locate.hub_files(name)
    folder = download.from_hub(name, files, remedy)
    if (folder / CONFIG_NAME).exists() and not ((folder / WEIGHTS_NAME).exists() or (folder / INDEX_NAME).exists()):
        read_config(folder / CONFIG_NAME)  # Refuses another architecture before the large download.
        folder = download.from_hub(name, files + HUB_TORCH_FILES, remedy)
    return folder


def _own_tokenizer(source: Source) -> Tokenizer | None:
    if source.config_name != nanogpt.SETTINGS_NAME:
        return locate.tokenizer_in(source.folder)
    # nanoGPT saves no tokenizer. It uses GPT-2's, except for its models of characters.
    return locate.gpt2_tokenizer() if source.shape.V in locate.GPT2_MODEL_VOCABULARIES else None


def _marks_prompts(tokenizer: Tokenizer) -> bool:
    """Whether transformers would put the end-of-text token before this model's prompts."""
    if tokenizer.bos is None and tokenizer.opening not in (None, tokenizer.end_of_text_name):
        notice(
            f"'{tokenizer.origin}' puts {tokenizer.opening} before each text, and nothing here does; to prompt the "
            "model as it is now, begin with that token and give --special-tokens"
        )
    return tokenizer.opening == tokenizer.end_of_text_name


def _shape_for(tokenizer: Tokenizer, source: Source) -> Shape:
    """The source's shape, with a larger vocabulary if the tokenizer is the model's own plus some added tokens."""
    old_size = source.shape.V
    if tokenizer.size <= old_size:
        return source.shape
    own, ids = locate.tokenizer_in(source.folder), tokenizer.ids
    added = {token["id"] for token in tokenizer.spec["added_tokens"]}
    if not added.issuperset(range(old_size, tokenizer.size)) or (own and not own.ids.items() <= ids.items()):
        locate.check_fits_model(tokenizer, old_size)
    shape = replace(source.shape, V=tokenizer.size, Vp=padded(tokenizer.size))
    if problem := shape.problem():
        raise ToolError(f"the trainer cannot run a model for '{tokenizer.origin}': {problem}; use a smaller tokenizer")
    notice(f"the embedding grows from {old_size:,} to {shape.V:,} rows; the added tokens start at the mean of the old")
    return shape


def _match(source: Source) -> dict[str, StoredTensor]:
    """Finds and checks every parameter before anything is written."""
    shape, tensors, config = source.shape, dict(source.tensors), source.config_name
    head = tensors.pop("lm_head.weight", None)
    if head:
        tensors.setdefault(EMBEDDING, head)  # Of two tied tensors, either may be the one that was saved.
    embedding = tensors.get(EMBEDDING)
    sources = {}
    for parameter in parameters_of(shape):
        tensor = tensors.pop(parameter.name, None)
        if tensor is None:
            raise ToolError(f"'{source.path}' lacks {parameter.name}; check that {config} belongs to these weights")
        if tensor.shape != parameter.shape:
            raise ToolError(
                f"{tensor} has the shape {tensor.shape}, and {config} implies {parameter.shape}; check that "
                "they belong together"
            )
        if tensor.dtype not in FLOAT_TYPES:
            raise ToolError(f"{tensor} is {tensor.dtype}; use weights that are not quantized")
        sources[parameter.name] = tensor
    for name, tensor in tensors.items():
        if not name.startswith("h."):
            notice(f"leaving out {tensor}, which is no part of the language model")
        elif not CAUSAL_MASK.fullmatch(name):
            raise ToolError(f"{tensor} is no part of {shape}; check that {config} belongs to these weights")
    if head and embedding and head != embedding and not _equal(head, embedding):
        raise ToolError(f"{head} differs from {embedding.key}, and the trainer ties the two; use a model that does")
    return sources


def _equal(first: StoredTensor, second: StoredTensor) -> bool:
    return first.dtype == second.dtype and np.array_equal(first.load(), second.load())


def _copy(tensors: dict[str, StoredTensor], model: ModelFile) -> None:
    """Goes through the source's files in turn, so that each is read from the disk once."""
    numbers = {file: number for number, file in enumerate(sorted({tensor.file for tensor in tensors.values()}), 1)}
    element_bytes = DTYPES[model.dtype].itemsize
    with progress_of(f"shard 1/{len(numbers)}", sum(p.size for p in model.parameters) * element_bytes) as progress:
        for parameter in sorted(model.parameters, key=lambda parameter: numbers[tensors[parameter.name].file]):
            tensor = tensors[parameter.name]
            progress.relabel(f"shard {numbers[tensor.file]}/{len(numbers)}")
            values = convert_finite(tensor.load(), model.dtype, str(tensor))
            if new_rows := parameter.shape[0] - len(values):
                # At the mean, a new token's logit is the mean of the old logits, so predictions hardly change.
                mean = values.mean(axis=0, dtype=np.float64).astype(values.dtype)
                values = np.concatenate([values, np.tile(mean, (new_rows, 1))])
            model.write(parameter, values)
            progress.advance(parameter.size * element_bytes)
