"""Hugging Face's config.json, to and from a model's shape."""

from pathlib import Path

from gpt2tool.errors import ToolError
from gpt2tool.formats.model_file import DTYPES, VOCABULARY_PADDING, Shape
from gpt2tool.json_file import JsonObject, read_json_object

CONFIG_NAME, WEIGHTS_NAME, INDEX_NAME = "config.json", "model.safetensors", "model.safetensors.index.json"
PREFIX = "transformer."

# In the order of Shape's fields, with the values that transformers assumes.
SIZES = {"n_positions": 1024, "vocab_size": 50257, "n_layer": 12, "n_head": 12, "n_embd": 768}

# Settings that change the maths, and the values that the trainer's maths equals. The first is the default.
FIXED: dict[str, tuple[object, ...]] = {
    "activation_function": ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"),
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}


def read_shape(path: Path) -> Shape:
    config = read_json_object(path)
    if (kind := config.get("model_type")) != "gpt2":
        raise ToolError(f"'{path}' has the model_type {kind!r}, not 'gpt2'; use a model such as openai-community/gpt2")
    sizes = {key: config.get(key, default) for key, default in SIZES.items()}
    for key, value in sizes.items():
        if type(value) is not int:
            raise ToolError(f"'{path}' has {key} = {value!r}; make it a whole number")
    maxT, V, L, H, C = sizes.values()
    for key, allowed in {**FIXED, "n_inner": (4 * C, None)}.items():
        if config.get(key, allowed[0]) not in allowed:
            raise ToolError(
                f"'{path}' has {key} = {config[key]!r}, and the trainer computes with {allowed[0]!r}; use a model "
                "with GPT-2's own architecture"
            )
    shape = Shape(maxT, V, L, H, C, Vp=-(-V // VOCABULARY_PADDING) * VOCABULARY_PADDING)
    if problem := shape.problem():
        raise ToolError(f"the trainer cannot run the model of '{path}': {problem}; use another model")
    return shape


def config_of(shape: Shape, dtype: str, end_of_text: int | None) -> JsonObject:
    return {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        **dict(zip(SIZES, (shape.maxT, shape.V, shape.L, shape.H, shape.C), strict=True)),
        "n_ctx": shape.maxT,
        **{key: allowed[0] for key, allowed in FIXED.items()},
        "tie_word_embeddings": True,
        "bos_token_id": end_of_text,
        "eos_token_id": end_of_text,
        "dtype": DTYPES[dtype].name,
        "torch_dtype": DTYPES[dtype].name,  # Its name before transformers 4.56.
    }
