"""From a model file or a run folder to a folder that transformers loads."""

import shutil
from argparse import Namespace
from dataclasses import replace
from pathlib import Path

from safetensors import SafetensorError
from safetensors.numpy import save_file

from gpt2tool.console import notice, progress_of
from gpt2tool.convert.config import CONFIG_NAME, INDEX_NAME, PREFIX, WEIGHTS_NAME, config_of
from gpt2tool.convert.run_folder import dropout_of, find_model
from gpt2tool.convert.run_folder import newest_model as newest_model
from gpt2tool.errors import ToolError, UsageError, first_line
from gpt2tool.formats.model_file import DTYPES, ModelFile, Parameter, convert_finite
from gpt2tool.formats.state_file import verify_model, was_tuned_on_masked_shards
from gpt2tool.json_file import write_json_object
from gpt2tool.staging import staged
from gpt2tool.tokenizer import locate
from gpt2tool.tokenizer.bpe import BYTE_TOKENS, JSON_NAME, Tokenizer
from gpt2tool.tokenizer.files import export_tokenizer

# The files of an earlier model, which --force removes because transformers would load them too.
EARLIER_MODEL = (
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|merges\.txt|chat_template\.(jinja|json)"
    r"|(tokenizer|tokenizer_config|generation_config|special_tokens_map|added_tokens|vocab)\.json"
    r"|adapter_config\.json|adapter_model\.(safetensors|bin)"
)
EARLIER_TEMPLATES = "additional_chat_templates/*.jinja"
FILE_SUFFIXES = (".gguf", ".ggml", ".onnx", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".zip", ".tar", ".gz")


def run(args: Namespace) -> None:
    output: Path = args.output
    if (suffix := output.suffix.lower()) in FILE_SUFFIXES:
        remedy = ", and convert that with llama.cpp's convert_hf_to_gguf.py" if suffix == ".gguf" else ""
        raise UsageError(
            f"-o '{output}' names a {suffix} file, and export writes a folder for transformers; give "
            f"-o '{output.with_suffix('')}'{remedy}"
        )
    model = ModelFile.open(find_model(args.model))
    if output.resolve() == model.path.parent.resolve():
        raise ToolError(f"-o '{output}' is the folder of '{model.path.name}'; give the export a folder of its own")
    if output.is_dir() and any(output.iterdir()) and not args.force:
        raise ToolError(f"-o '{output}' is not empty; choose another folder, or add --force to replace its model")
    tokenizer = locate.load_tokenizer(args.tokenizer) if args.tokenizer else _tokenizer_for(model)
    if tokenizer:
        locate.check_fits_model(tokenizer, model.shape.V)
    verify_model(model)
    dtype = args.dtype or model.dtype
    end_of_text = tokenizer.end_of_text if tokenizer else None
    shape = replace(model.shape, maxT=model.traits.length(model.shape))
    marks_prompts = model.traits.marks_prompts or was_tuned_on_masked_shards(model.path)
    with staged(output, EARLIER_MODEL) as stage:
        config = config_of(shape, model.traits, dtype, end_of_text, dropout_of(model.path))
        if tokenizer:
            roles = export_tokenizer(tokenizer, stage, shape.maxT, marks_prompts)
            config.update({key: roles[key] for key in ("bos_token_id", "eos_token_id")})
        write_json_object(stage / CONFIG_NAME, config)
        _write_weights(model, shape.maxT, dtype, stage, args.shard_mib << 20)
    for template in output.glob(EARLIER_TEMPLATES):
        template.unlink()
    print(f"{output}: {shape} in {dtype}, from {model.path}")
    if tokenizer:
        print(f"{output / JSON_NAME}: a vocabulary of {tokenizer.size:,}, from {tokenizer.origin}")


def _tokenizer_for(model: ModelFile) -> Tokenizer | None:
    vocabulary, beside = model.shape.V, locate.tokenizer_in(model.path.parent)
    # A byte-level model often lies beside GPT-2's tokenizer, which is too large to be its own.
    if vocabulary == len(BYTE_TOKENS) and not (beside and beside.size <= vocabulary):
        return Tokenizer.of_bytes()
    if beside:
        return beside
    if vocabulary in locate.GPT2_MODEL_VOCABULARIES:
        return locate.gpt2_tokenizer()
    notice(f"there is no tokenizer beside '{model.path}', so the export has none; --tokenizer names one")
    return None


def _write_weights(model: ModelFile, positions: int, dtype: str, stage: Path, shard_bytes: int) -> None:
    element_bytes = DTYPES[dtype].itemsize
    kept = [replace(p, shape=(positions, model.shape.C)) if p.name == "wpe.weight" else p for p in model.parameters]
    total = sum(parameter.size for parameter in kept) * element_bytes
    shards = _group(kept, shard_bytes // element_bytes)
    file_of = {}
    with progress_of(f"shard 1/{len(shards)}", total) as progress:
        for number, parameters in enumerate(shards, 1):
            progress.relabel(f"shard {number}/{len(shards)}")
            name = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if len(shards) > 1 else WEIGHTS_NAME
            tensors = {}
            for parameter in parameters:
                place = f"{parameter.name} in '{model.path}'"
                tensors[PREFIX + parameter.name] = convert_finite(model.read(parameter), dtype, place)
                file_of[PREFIX + parameter.name] = name
                progress.advance(parameter.size * element_bytes)
            try:
                save_file(tensors, stage / name, {"format": "pt"})
            except SafetensorError as error:
                raise ToolError(
                    f"cannot write '{stage.parent / name}' ({first_line(error)}); free some space"
                ) from error
            shutil.copymode(stage / CONFIG_NAME, stage / name)  # The library makes it private, whatever the umask.
    if len(shards) > 1:
        write_json_object(stage / INDEX_NAME, {"metadata": {"total_size": total}, "weight_map": file_of})


def _group(parameters: list[Parameter], most_elements: int) -> list[list[Parameter]]:
    shards: list[list[Parameter]] = []
    room = 0
    for parameter in parameters:
        if parameter.size > room:
            shards.append([])
            room = most_elements
        shards[-1].append(parameter)
        room -= parameter.size
    return shards
