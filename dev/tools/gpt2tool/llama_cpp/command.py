"""`export --gguf`: one file for llama.cpp, and beside it a Modelfile for Ollama."""

import os
from contextlib import closing
from pathlib import Path

import gguf

from gpt2tool.convert.trained_model import TrainedModel
from gpt2tool.errors import ToolError
from gpt2tool.llama_cpp import ollama, weights
from gpt2tool.llama_cpp.vocabulary import Vocabulary
from gpt2tool.staging import staged


def export_gguf(model: TrainedModel, output: Path, precision: str, force: bool) -> None:
    if not model.tokenizer:
        raise ToolError(f"there is no tokenizer beside '{model.file.path}', and GGUF needs one; give --tokenizer")
    if output.exists() and not force:
        raise ToolError(f"-o '{output}' exists; choose another name, or add --force to replace it")
    vocabulary = Vocabulary(model.tokenizer, model.marks_prompts)
    modelfile, settings = output.with_name(ollama.FILE_NAME), ollama.settings_of(vocabulary).encode()
    # One that differs only in its FROM line was written for another precision or step of this model.
    if modelfile.exists() and modelfile.read_bytes().partition(b"\n")[2] != settings and not force:
        raise ToolError(f"'{modelfile}' has other settings; give -o another folder, or add --force to replace it")
    with staged(output.parent) as stage:
        with closing(gguf.GGUFWriter(stage / output.name, weights.architecture_of(model.shape))) as writer:
            vocabulary.add_to(writer, model.shape.V)
            weights.write_model(writer, model.shape, model.tensors(), precision)
        (stage / modelfile.name).write_bytes(b"FROM ./" + os.fsencode(output.name) + b"\n" + settings)
    print(f"{output}: {model.shape} in {precision}, from {model.file.path}")
    print(f"{modelfile}: for `ollama create NAME -f {modelfile}`")
