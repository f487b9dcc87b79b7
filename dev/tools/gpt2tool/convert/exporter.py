"""From a model file or a run folder to a folder that transformers or PEFT loads, or to a GGUF file."""

from argparse import Namespace
from pathlib import Path

from gpt2tool.console import notice
from gpt2tool.convert import adapters
from gpt2tool.convert.config import CONFIG_NAME, gpt2_config
from gpt2tool.convert.llama import llama_config, qwen2_as_llama
from gpt2tool.convert.run_folder import dropout_of, find_model
from gpt2tool.convert.safetensors_files import write_one_file, write_shards
from gpt2tool.convert.trained_model import TrainedModel
from gpt2tool.errors import ToolError, UsageError
from gpt2tool.formats.model_file import DTYPES, ModelFile
from gpt2tool.json_file import write_json_object
from gpt2tool.llama_cpp.command import export_gguf
from gpt2tool.staging import staged
from gpt2tool.tokenizer.bpe import JSON_NAME
from gpt2tool.tokenizer.files import export_tokenizer
from gpt2tool.tokenizer.splitters import splitter_of

# The files of an earlier model, which --force removes because transformers would load them too.
EARLIER_MODEL = (
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?|merges\.txt|chat_template\.(jinja|json)"
    r"|(config|tokenizer|tokenizer_config|generation_config|special_tokens_map|added_tokens|vocab)\.json"
    r"|adapter_config\.json|adapter_model\.(safetensors|bin)"
)
EARLIER_TEMPLATES = "additional_chat_templates/*.jinja"
FILE_SUFFIXES = (".gguf", ".ggml", ".onnx", ".safetensors", ".bin", ".pt", ".pth", ".ckpt", ".zip", ".tar", ".gz")
SHARD_MIB = 2048


def run(args: Namespace) -> None:
    output: Path = args.output
    _check_flags(args)
    file = ModelFile.open(find_model(args.model))
    if args.adapter and not file.shape.rank:
        raise UsageError(f"--adapter is for a run with --lora, and '{file.path}' is a whole model; leave it out")
    if args.gguf:
        export_gguf(TrainedModel(file, args.base, args.tokenizer), output, args.gguf, args.force)
        return
    if output.resolve() == file.path.parent.resolve():
        raise ToolError(f"-o '{output}' is the folder of '{file.path.name}'; give the export a folder of its own")
    if output.is_dir() and any(output.iterdir()) and not args.force:
        raise ToolError(f"-o '{output}' is not empty; choose another folder, or add --force to replace its model")
    model = TrainedModel(file, args.base, args.tokenizer)
    if model.base and output.resolve() == model.base.folder.resolve():
        raise ToolError(f"-o '{output}' holds the base that the run needs; give the export a folder of its own")
    if not model.tokenizer:
        notice(f"there is no tokenizer beside '{file.path}', so the export has none; --tokenizer names one")
    # BF16 would round away much of what adapters add to a weight.
    dtype = args.dtype or ("fp32" if model.base else file.dtype)
    with staged(output, EARLIER_MODEL) as stage:
        _write_folder(model, stage, dtype, args)
    for template in output.glob(EARLIER_TEMPLATES):
        template.unlink()
    print(f"{output}: {file.shape if args.adapter else model.shape} in {dtype}, from {file.path}")
    if model.tokenizer:
        print(f"{output / JSON_NAME}: a vocabulary of {model.tokenizer.size:,}, from {model.tokenizer.origin}")
    if args.adapter and model.base and not model.base.path.is_dir():
        notice(f"PEFT cannot read the base '{model.base.path}'; export that too, and load the adapters onto it")


def _check_flags(args: Namespace) -> None:
    output, suffix = args.output, args.output.suffix.lower()
    for form, flag, given in (
        ("gguf", "--adapter", args.adapter),
        ("gguf", "--dtype", args.dtype),
        ("gguf", "--shard-mib", args.shard_mib),
        ("adapter", "--shard-mib", args.shard_mib),
    ):
        if getattr(args, form) and given:
            raise UsageError(f"{flag} does not go with --{form}; leave one out")
    if args.gguf and suffix != ".gguf":
        raise UsageError(f"--gguf writes one file, and -o is '{output}'; give a name such as '{output}/model.gguf'")
    if not args.gguf and suffix in FILE_SUFFIXES:
        remedy = ", or add --gguf f16" if suffix == ".gguf" else ""
        raise UsageError(
            f"-o '{output}' names a {suffix} file, and export writes a folder for transformers; give "
            f"-o '{output.with_suffix('')}'{remedy}"
        )


def _write_folder(model: TrainedModel, stage: Path, dtype: str, args: Namespace) -> None:
    file, shape = model.file, model.shape
    roles = export_tokenizer(model.tokenizer, stage, shape.maxT, model.marks_prompts) if model.tokenizer else {}
    if args.adapter and model.base:
        write_json_object(stage / adapters.PEFT_CONFIG_NAME, adapters.peft_config(file, model.base))
        write_one_file(
            adapters.peft_tensors(file), dtype, stage / adapters.PEFT_CONFIG_NAME, adapters.PEFT_WEIGHTS_NAME
        )
        return
    tensors = model.tensors()
    # transformers 5 splits text in Qwen's way for every qwen2 model, whatever its tokenizer.json says.
    if shape.family == "qwen2" and model.tokenizer and splitter_of(model.tokenizer.spec) != "qwen2":
        shape, tensors = qwen2_as_llama(shape, tensors)
    config = gpt2_config(shape, file.traits, dropout_of(file.path)) if shape.family == "gpt2" else llama_config(shape)
    config |= {key: roles.get(key) for key in ("bos_token_id", "eos_token_id")}
    config |= dict.fromkeys(("dtype", "torch_dtype"), DTYPES[dtype].name)  # The second is its name before 4.56.
    write_json_object(stage / CONFIG_NAME, config)
    write_shards(tensors, dtype, stage / CONFIG_NAME, (args.shard_mib or SHARD_MIB) << 20)
