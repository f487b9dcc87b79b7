"""The Llama-family models that are measured: for each value of train_llama's -e, the config of transformers."""

from typing import Any

TOY = "llama:l1,c64,h2,kv1,f64,t64,v257"
SIZES = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "intermediate_size")


def config(family: str, sizes: tuple[int, ...], vocabulary: int, tied: bool) -> dict[str, Any]:
    named = dict(zip(SIZES, sizes, strict=True))
    return {"model_type": family, **named, "vocab_size": vocabulary, "tie_word_embeddings": tied}


CONFIGS = {
    "smollm2:135m": config("llama", (30, 576, 9, 3, 1536), 49152, tied=True),
    "smollm2:360m": config("llama", (32, 960, 15, 5, 2560), 49152, tied=True),
    "qwen2.5:0.5b": config("qwen2", (24, 896, 14, 2, 4864), 151936, tied=True),
    "qwen2.5:7b": config("qwen2", (28, 3584, 28, 4, 18944), 152064, tied=False),
    "llama3:8b": config("llama", (32, 4096, 32, 8, 14336), 128256, tied=False),
    TOY: config("llama", (1, 64, 2, 1, 64), 257, tied=True),
}
