"""Chats and exported tokenizers against transformers, also with SmolLM2's files and the templates that TRL carries."""

import importlib.util
import json
from pathlib import Path

import pytest
from gpt2tool.tokenizer.files import export_tokenizer
from gpt2tool.tokenizer.locate import load_tokenizer
from harness import encode
from open_models import FAMILIES, as_input, chat, random_chats, write_folder
from test_chat_templates import prepared
from test_tokenizers import TEXTS

pytestmark = pytest.mark.reference


def assert_as_transformers(folder):
    import transformers

    Path("export").mkdir()
    export_tokenizer(load_tokenizer(folder), Path("export"), 64, marks_prompts=False)
    exported = transformers.AutoTokenizer.from_pretrained("export")
    own = transformers.PreTrainedTokenizerFast.from_pretrained(folder)
    chats = random_chats(60, turns=(1, 2, 3, 4, 5))
    ours = encode(folder, map(as_input, chats), "--chat")
    for library in (own, exported) if own.chat_template else (exported,):

        def ids_of(messages, library=library):
            asks = messages[-1]["role"] == "user"
            return library.apply_chat_template(messages, add_generation_prompt=asks, return_dict=False)

        assert ours == [*map(ids_of, chats)]
    texts = [text for text in TEXTS if text and "<" not in text]
    assert exported(texts).input_ids == own(texts).input_ids
    chats = [chat(question, "the" + answer) for question, answer in zip(texts[:20], texts[20:40], strict=True)]
    assert [tokens for tokens, _ in prepared(folder, chats)] == sorted(map(ids_of, chats))


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family(family):
    write_folder(family)
    assert_as_transformers(family)


@pytest.mark.parametrize(
    ("family", "name"),
    [
        ("llama3", "llama3_1"),
        ("llama3", "llama3_2"),
        ("qwen3", "qwen2_5"),
        ("qwen3", "qwen3"),
        ("mistral", "mistral"),
        ("mistral", "mistral_7b_v0_3"),
    ],
)
def test_the_published_templates(family, name):
    if not (trl := importlib.util.find_spec("trl")):
        pytest.skip("needs the templates in the trl package, which is not installed")
    write_folder(family, Path(trl.origin).with_name("chat_templates").joinpath(f"{name}.jinja").read_text())
    assert_as_transformers(family)


def test_smollm2():
    import huggingface_hub
    import tokenizers

    try:
        names = ["config.json", "generation_config.json", "tokenizer.json", "tokenizer_config.json"]
        folder = huggingface_hub.snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=names)
    except OSError as error:
        pytest.skip(f"cannot download SmolLM2's tokenizer: {error}")
    assert_as_transformers(folder)
    library = tokenizers.Tokenizer.from_file(f"{folder}/tokenizer.json")
    assert encode(folder, TEXTS, "--special-tokens") == [each.ids for each in library.encode_batch(TEXTS)]
    assert json.loads(Path("export/generation_config.json").read_text())["eos_token_id"] == [2, 0]
