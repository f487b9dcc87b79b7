"""What the settings of a Llama-family descriptor mean to other programs. train_llama.cu lists them."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from gpt2tool.convert.tensors import Tensor
from gpt2tool.errors import ToolError
from gpt2tool.formats.model_file import Shape
from gpt2tool.json_file import JsonObject

BIAS_KEYS = {"bias": "attention_bias", "mlpbias": "mlp_bias"}
# Each family's class in transformers, and the biases that its config can ask for.
FAMILIES = {
    "llama": ("LlamaForCausalLM", ["bias", "mlpbias"]),
    "mistral": ("MistralForCausalLM", []),
    "qwen2": ("Qwen2ForCausalLM", []),
    "qwen3": ("Qwen3ForCausalLM", ["bias"]),
}


def epsilon_of(shape: Shape) -> float:
    return shape.settings.get("eps", 1e-6)


def theta_of(shape: Shape) -> float:
    return shape.settings.get("theta", 10000.0)


def rope_scaling(shape: Shape) -> JsonObject | None:
    settings = shape.settings
    factor = settings.get("stretch", 1.0)
    if not settings.get("span"):
        return None if factor == 1 else {"rope_type": "linear", "factor": factor}
    return {
        "rope_type": "llama3",
        "factor": factor,
        "original_max_position_embeddings": int(settings["span"]),
        "low_freq_factor": settings.get("low", 0.0),
        "high_freq_factor": settings.get("high", 0.0),
    }


def rope_divisors(shape: Shape) -> NDArray[np.float64]:
    """What Llama 3's scaling divides each frequency by."""
    span, low, high = (shape.settings.get(key, 0.0) for key in ("span", "low", "high"))
    turns = span * theta_of(shape) ** (-np.arange(0, shape.head_size, 2) / shape.head_size) / (2 * np.pi)
    kept = np.clip((turns - low) / (high - low), 0, 1)
    return np.asarray(1 / (kept + (1 - kept) / shape.settings.get("stretch", 1.0)))


def qwen2_as_llama(shape: Shape, tensors: list[Tensor]) -> tuple[Shape, list[Tensor]]:
    """The same maths: all of attention's matrices have biases, and the last one's are zero."""
    names = (f"model.layers.{layer}.self_attn.o_proj.bias" for layer in range(shape.L))
    zeros = [Tensor(name, (shape.C,), lambda: np.zeros(shape.C, np.float32), name) for name in names]
    llama = replace(shape, family="llama", settings={**shape.settings, "bias": 1})
    return llama, tensors if shape.settings.get("bias") else tensors + zeros


def llama_config(shape: Shape) -> JsonObject:
    architecture, biases = FAMILIES[shape.family]
    settings, scaling = shape.settings, rope_scaling(shape)
    for setting in BIAS_KEYS:
        if settings.get(setting) and setting not in biases:
            raise ToolError(f"transformers has no {shape.family} model with the setting {setting}; train a llama one")
    if shape.family == "llama" and shape.C % shape.H:
        raise ToolError(f"transformers 5 has no llama model with {shape.H} heads in {shape.C} channels; use --gguf")
    return {
        "architectures": [architecture],
        "model_type": shape.family,
        "num_hidden_layers": shape.L,
        "hidden_size": shape.C,
        "num_attention_heads": shape.H,
        "num_key_value_heads": shape.key_heads,
        "head_dim": shape.head_size,
        "intermediate_size": shape.mlp_width,
        "vocab_size": shape.V,
        "max_position_embeddings": shape.maxT,
        **({} if shape.family == "llama" else {"sliding_window": None}),  # The context ends with any window.
        "hidden_act": "silu",
        "rms_norm_eps": epsilon_of(shape),
        "tie_word_embeddings": bool(settings.get("tied")),
        **{BIAS_KEYS[setting]: bool(settings.get(setting)) for setting in biases},
        "pad_token_id": int(settings["pad"]) if "pad" in settings else None,
        "rope_parameters": {"rope_type": "default", **(scaling or {}), "rope_theta": theta_of(shape)},
        # transformers 4 reads only these two.
        "rope_theta": theta_of(shape),
        "rope_scaling": scaling,
    }
