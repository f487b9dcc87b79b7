"""From a Hugging Face GPT-2 to a model file and its tokenizer."""

import re
from argparse import Namespace
from pathlib import Path

import numpy as np

from gpt2tool import download
from gpt2tool.console import notice, progress_of
from gpt2tool.convert.checkpoint import StoredTensor, list_tensors
from gpt2tool.convert.config import CONFIG_NAME, INDEX_NAME, WEIGHTS_NAME, read_shape
from gpt2tool.errors import ToolError, UsageError
from gpt2tool.formats.model_file import DTYPES, ModelFile, Parameter, Shape, convert_finite, parameters_of
from gpt2tool.staging import staged
from gpt2tool.tokenizer import locate
from gpt2tool.tokenizer.bpe import BIN_NAME, JSON_NAME

HUB_FILES = [CONFIG_NAME, WEIGHTS_NAME, INDEX_NAME, "model-*.safetensors", *locate.HUB_FILES]
FLOAT_TYPES = ("F32", "F16", "BF16", "F64")
CAUSAL_MASK = re.compile(r"h\.\d+\.attn\.(masked_)?bias")  # Older checkpoints saved these constants.


def run(args: Namespace) -> None:
    output: Path = args.output
    if output.is_dir() or output.suffix != ".bin" or output.name in (BIN_NAME, JSON_NAME):
        raise UsageError(f"-o '{output}' cannot be the model file; use a name that ends in .bin, such as model.bin")
    folder = _local_folder(args.model)
    shape = read_shape(folder / CONFIG_NAME)
    sources = _match(shape, list_tensors(folder), folder)
    dtype = args.dtype or ("bf16" if all(tensor.dtype == "BF16" for tensor in sources.values()) else "fp32")
    tokenizer = locate.load_tokenizer(args.tokenizer) if args.tokenizer else locate.tokenizer_in(folder)
    with staged(output.parent) as stage:
        tokenizer_path = None
        if tokenizer:
            locate.check_fits_model(tokenizer, shape.V)
            tokenizer_path = locate.stage_tokenizer(tokenizer, output.parent, stage)
        else:
            notice(f"'{args.model}' has no tokenizer, so none is written; --tokenizer names one")
        _copy(sources, ModelFile.create(stage / output.name, shape, dtype))
    print(f"{output}: {shape} in {dtype}")
    if tokenizer and tokenizer_path:
        print(f"{tokenizer_path}: a vocabulary of {tokenizer.size:,}")


def _local_folder(model: str) -> Path:
    folder = Path(model)
    remedy = f"give a folder with {CONFIG_NAME} and safetensors, or a name such as {locate.GPT2_REPOSITORY}"
    if not folder.exists():
        if not locate.could_be_repository(model):
            raise ToolError(f"'{model}' does not exist; {remedy}")
        folder = download.from_hub(model, HUB_FILES, "there is no such folder either; check the name and the network")
    if not (folder / CONFIG_NAME).exists():
        raise ToolError(f"'{model}' {f'has no {CONFIG_NAME}' if folder.is_dir() else 'is a file'}; {remedy}")
    return folder


def _match(shape: Shape, tensors: dict[str, StoredTensor], folder: Path) -> dict[Parameter, StoredTensor]:
    """Finds and checks every parameter before anything is written."""
    head = tensors.pop("lm_head.weight", None)
    if head:
        tensors.setdefault("wte.weight", head)  # Of two tied tensors, either may be the one that was saved.
    embedding = tensors.get("wte.weight")
    sources = {}
    for parameter in parameters_of(shape):
        tensor = tensors.pop(parameter.name, None)
        if tensor is None:
            raise ToolError(f"'{folder}' lacks {parameter.name}; check that {CONFIG_NAME} belongs to these weights")
        if tensor.shape != parameter.shape:
            raise ToolError(
                f"{tensor} has the shape {tensor.shape}, and {CONFIG_NAME} implies {parameter.shape}; check that "
                "they belong together"
            )
        if tensor.dtype not in FLOAT_TYPES:
            raise ToolError(f"{tensor} is {tensor.dtype}; use weights that are not quantized")
        sources[parameter] = tensor
    for name, tensor in tensors.items():
        if not name.startswith("h."):
            notice(f"leaving out {tensor}, which is no part of the language model")
        elif not CAUSAL_MASK.fullmatch(name):
            raise ToolError(f"{tensor} is no part of {shape}; check that {CONFIG_NAME} belongs to these weights")
    if head and embedding and head != embedding and not _equal(head, embedding):
        raise ToolError(f"{head} differs from {embedding.key}, and the trainer ties the two; use a model that does")
    return sources


def _equal(first: StoredTensor, second: StoredTensor) -> bool:
    return first.dtype == second.dtype and np.array_equal(first.load(), second.load())


def _copy(sources: dict[Parameter, StoredTensor], model: ModelFile) -> None:
    files = sorted({tensor.file for tensor in sources.values()})
    element_bytes = DTYPES[model.dtype].itemsize
    with progress_of(f"shard 1/{len(files)}", sum(p.size for p in sources) * element_bytes) as progress:
        for parameter, tensor in sorted(sources.items(), key=lambda item: item[1].file):
            progress.relabel(f"shard {files.index(tensor.file) + 1}/{len(files)}")
            model.write(parameter, convert_finite(tensor.load(), model.dtype, str(tensor)))
            progress.advance(parameter.size * element_bytes)
