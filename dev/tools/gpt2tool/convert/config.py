"""Hugging Face's config.json, to and from a model's shape."""

from pathlib import Path

from gpt2tool.errors import ToolError
from gpt2tool.formats.model_file import Shape, Traits, padded, parameter_table
from gpt2tool.json_file import JsonObject, read_json_object

CONFIG_NAME, WEIGHTS_NAME, INDEX_NAME = "config.json", "model.safetensors", "model.safetensors.index.json"
PREFIX = "transformer."

# In the order of Shape's fields, with the values that transformers assumes.
SIZES = {"n_positions": 1024, "vocab_size": 50257, "n_layer": 12, "n_head": 12, "n_embd": 768}

# transformers takes these names too, and they win over the others.
SIZE_ALIASES = {
    "n_positions": "max_position_embeddings",
    "n_layer": "num_hidden_layers",
    "n_head": "num_attention_heads",
    "n_embd": "hidden_size",
}

TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh", "gelu_python_tanh", "gelu_fast", "gelu_accurate")
EXACT_GELUS = ("gelu", "gelu_python")

# Settings that change the maths, each with the values that match the trainer. The first is transformers' default.
FIXED: dict[str, tuple[object, ...]] = {
    "activation_function": TANH_GELUS + EXACT_GELUS,
    "layer_norm_epsilon": (1e-5,),
    "scale_attn_weights": (True,),
    "scale_attn_by_inverse_layer_idx": (False,),
    "add_cross_attention": (False,),
}


def read_config(path: Path) -> tuple[Shape, Traits]:
    config = read_json_object(path)
    if (kind := config.get("model_type")) != "gpt2":
        raise ToolError(f"'{path}' has the model_type {kind!r}, not 'gpt2'; use a model such as openai-community/gpt2")
    keys = [SIZE_ALIASES[key] if SIZE_ALIASES.get(key) in config else key for key in SIZES]
    shape = checked_shape(
        path, {key: config.get(key, default) for key, default in zip(keys, SIZES.values(), strict=True)}
    )
    (mlp_width,) = parameter_table(shape)["h.*.mlp.c_fc.bias"]
    for key, allowed in {**FIXED, "n_inner": (mlp_width, None)}.items():
        if config.get(key, allowed[0]) not in allowed:
            raise ToolError(
                f"'{path}' has {key} = {config[key]!r}, and the trainer computes with {allowed[0]!r}; use a model "
                "with GPT-2's own architecture"
            )
    return shape, Traits(exact_gelu=config.get("activation_function") in EXACT_GELUS)


def checked_shape(path: Path, sizes: JsonObject) -> Shape:
    """`sizes` holds the context, vocabulary, layers, heads and channels, under the names that the file gives them."""
    for key, value in sizes.items():
        if type(value) is not int:
            raise ToolError(f"'{path}' has {key} = {value!r}; make it a whole number")
    maxT, V, L, H, C = sizes.values()
    shape = Shape(maxT, V, L, H, C, padded(V))
    if problem := shape.problem():
        raise ToolError(f"the trainer cannot run the model of '{path}': {problem}; use another model")
    return shape


def gpt2_config(shape: Shape, traits: Traits, dropout: float) -> JsonObject:
    return {
        "architectures": ["GPT2LMHeadModel"],
        "model_type": "gpt2",
        **dict(zip(SIZES, (shape.maxT, shape.V, shape.L, shape.H, shape.C), strict=True)),
        "n_ctx": shape.maxT,
        **{key: allowed[0] for key, allowed in FIXED.items()},
        "activation_function": (EXACT_GELUS if traits.exact_gelu else TANH_GELUS)[0],
        "embd_pdrop": dropout,
        "resid_pdrop": dropout,
        "attn_pdrop": 0.0,  # The trainer drops no attention weights, and transformers assumes 0.1.
        "tie_word_embeddings": True,
    }
