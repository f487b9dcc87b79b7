"""The checkpoints of nanoGPT (ckpt.pt) and build-nanogpt (model_STEP.pt), seen as Hugging Face's tensors."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, TypeGuard

import numpy as np

from gpt2tool.console import notice
from gpt2tool.convert.checkpoint import StoredTensor, TorchTensor, torch_tensors
from gpt2tool.convert.config import checked_shape
from gpt2tool.convert.torch_file import Placeholder
from gpt2tool.errors import ToolError
from gpt2tool.formats.model_file import EMBEDDING, Shape, Traits, Weights, parameters_of

CHECKPOINT_NAME, SETTINGS_NAME = "ckpt.pt", "model_args"
SIZES = ("block_size", "vocab_size", "n_layer", "n_head", "n_embd")  # In the order of Shape's fields.


@dataclass(frozen=True)
class AbsentBias(StoredTensor):
    def load(self) -> Weights:
        return np.zeros(self.shape, np.float32)


def is_checkpoint(contents: object) -> TypeGuard[dict[str, Any]]:
    return isinstance(contents, dict) and isinstance(contents.get("model"), dict)


def read_checkpoint(path: Path, contents: dict[str, Any]) -> tuple[Shape, Traits, dict[str, StoredTensor]]:
    # nanoGPT saves the sizes as a dictionary, and build-nanogpt as an object of its GPTConfig class.
    settings = contents.get(SETTINGS_NAME, contents.get("config"))
    if isinstance(settings, Placeholder):
        settings = settings.fields
    if not isinstance(settings, dict) or not all(key in settings for key in SIZES):
        raise ToolError(
            f"'{path}' has no {SETTINGS_NAME} with {', '.join(SIZES)}; give a checkpoint that nanoGPT saved"
        )
    shape = checked_shape(path, {key: settings[key] for key in SIZES})
    tensors = torch_tensors(path, contents["model"])
    has_biases = settings.get("bias", True)
    dtype = tensors.get(EMBEDDING, next(iter(tensors.values()))).dtype
    for parameter in parameters_of(shape):
        tensor = tensors.get(parameter.name)
        if isinstance(tensor, TorchTensor) and parameter.transposed:  # nn.Linear is (out, in).
            tensors[parameter.name] = replace(tensor, shape=tensor.shape[::-1], view=tensor.view.t())
        elif tensor is None and not has_biases and parameter.name.endswith(".bias"):
            tensors[parameter.name] = AbsentBias(path, parameter.name, parameter.shape, dtype)
    if not has_biases:
        notice(f"'{path}' has no biases, so they start at zero; the trainer will learn them")
    return shape, Traits(exact_gelu=SETTINGS_NAME in contents), tensors  # build-nanogpt has the tanh form.
