"""What the files beside a model's tokenizer.json say about it. The trainer reads them by the same rules."""

from dataclasses import dataclass, field
from pathlib import Path

from gpt2tool.chat import DEFAULT_TEMPLATE
from gpt2tool.errors import ToolError
from gpt2tool.json_file import JsonObject, read_json_object

CONFIG_NAME, NAMES_NAME = "tokenizer_config.json", "special_tokens_map.json"
TEMPLATE_NAME, GENERATION_NAME = "chat_template.jinja", "generation_config.json"
OWN_FILES = [CONFIG_NAME, NAMES_NAME, TEMPLATE_NAME, GENERATION_NAME]
SETTINGS_FILES = [*OWN_FILES, "config.json"]


@dataclass(frozen=True)
class Settings:
    found: bool = False  # False if the tokenizer.json is alone.
    names: dict[str, str] = field(default_factory=dict)  # Such as "eos_token", and that token's name.
    stop_ids: tuple[int, ...] = ()
    template: str | None = None  # None also if it is our default.
    template_path: str = ""
    generation: JsonObject = field(default_factory=dict)  # How its makers sample from the model.


NO_SETTINGS = Settings()


def read_settings(folder: Path) -> Settings:
    present = [name for name in SETTINGS_FILES if (folder / name).exists()]
    config, names_map, generation, model = (
        read_json_object(folder / name) if name in present else {} for name in SETTINGS_FILES if name != TEMPLATE_NAME
    )
    names: dict[str, str] = {}
    for source in config, names_map:
        for role in "bos_token", "eos_token", "pad_token", "unk_token":
            token = source.get(role)
            if isinstance(name := token.get("content") if isinstance(token, dict) else token, str):
                names.setdefault(role, name)
    declared = [source.get("eos_token_id") for source in (generation, model)]
    stop_ids = [id_ for ids in declared for id_ in (ids if isinstance(ids, list) else [ids]) if type(id_) is int]
    path = folder / (TEMPLATE_NAME if TEMPLATE_NAME in present else CONFIG_NAME)
    template = _read_template(path) if TEMPLATE_NAME in present else _default_among(config.get("chat_template"))
    own = template if template and template != DEFAULT_TEMPLATE else None
    return Settings(bool(present), names, tuple(stop_ids), own, str(path), generation)


def _read_template(path: Path) -> str:
    try:
        return path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError as error:
        raise ToolError(f"'{path}' is not UTF-8 at byte {error.start}; save it as UTF-8") from error


def _default_among(templates: object) -> str | None:
    """Of several named templates, transformers takes this one for a chat without tools."""
    if isinstance(templates, list):
        named = (entry for entry in templates if isinstance(entry, dict) and entry.get("name") == "default")
        templates = next(named, {}).get("template")
    return templates if isinstance(templates, str) else None
