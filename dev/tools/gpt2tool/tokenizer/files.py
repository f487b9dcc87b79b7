"""Writes a tokenizer, with its chat template and its start and stop tokens, for transformers and for the trainer."""

from pathlib import Path

from gpt2tool.chat import DEFAULT_TEMPLATE
from gpt2tool.json_file import JsonObject, write_json_object
from gpt2tool.tokenizer.bpe import JSON_NAME, Tokenizer
from gpt2tool.tokenizer.chat_format import ChatFormat
from gpt2tool.tokenizer.settings import CONFIG_NAME, GENERATION_NAME


def export_tokenizer(tokenizer: Tokenizer, folder: Path, context: int, marks_prompts: bool) -> JsonObject:
    """Writes tokenizer.json, tokenizer_config.json and generation_config.json, which transformers 4 and 5 both read.

    `locate.tokenizer_in(run_folder)` gives a run's tokenizer, and `marks_prompts` is the model's trait of that name.
    Returns bos_token_id, eos_token_id and pad_token_id, for config.json.
    """
    opener = tokenizer.prompt_start if marks_prompts else tokenizer.bos
    tokenizer.save(folder / JSON_NAME, opener)
    write_json_object(
        folder / CONFIG_NAME,
        {
            "tokenizer_class": "PreTrainedTokenizerFast",  # The class that takes tokenizer.json as it is.
            "pad_token": tokenizer.end_of_text_name,
            **tokenizer.token_names,
            "padding_side": "left",  # So that every prompt of a batch ends where its answer begins.
            **({} if opener is None else {"add_bos_token": True}),
            "model_max_length": context,
            "model_input_names": ["input_ids", "attention_mask"],  # GPT-2 would add token_type_ids to its embeddings.
            "clean_up_tokenization_spaces": False,
            "chat_template": tokenizer.settings.template or DEFAULT_TEMPLATE,
        },
    )
    stops, ids, names = ChatFormat(tokenizer).stops, tokenizer.ids, tokenizer.token_names
    roles = {
        "bos_token_id": ids.get(names.get("bos_token", ""), tokenizer.document_start),
        "eos_token_id": stops if len(stops) > 1 else stops[0],
        "pad_token_id": ids.get(names.get("pad_token", ""), tokenizer.end_of_text),
    }
    sampling = {key: value for key, value in tokenizer.settings.generation.items() if not key.startswith("_")}
    # Without max_length, a pipeline generates 256 tokens, and fails where that passes the context.
    write_json_object(folder / GENERATION_NAME, {**sampling, **roles, "max_length": context})
    return roles


def save_for_trainer(tokenizer: Tokenizer, path: Path) -> None:
    """The other files are written only if they say something."""
    tokenizer.save(path, tokenizer.bos if tokenizer.has_settings else None)
    if tokenizer.has_settings:
        settings = tokenizer.settings
        write_json_object(path.with_name(CONFIG_NAME), {**settings.names, "chat_template": settings.template})
        write_json_object(path.with_name(GENERATION_NAME), {**settings.generation, "eos_token_id": tokenizer.stops})
