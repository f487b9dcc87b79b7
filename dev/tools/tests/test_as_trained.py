"""Import and export keep a model's length, its prompts, its activation and its ids."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from harness import (
    EOT,
    PACKAGE,
    added_token,
    encode_whole,
    header,
    model_bytes,
    prose,
    random_tensors,
    read_shards,
    write_checkpoint,
    write_json,
)

TENSORS = random_tensors(V=257)
FIXTURES = PACKAGE.parent / "test/fixtures"


def read_json(path):
    return json.loads(Path(path).read_bytes())


def model_with(*traits, version=3):
    return header(20240326, version, 12, 257, 2, 2, 16, 384, *traits) + model_bytes(TENSORS, 384)[1024:]


@pytest.mark.parametrize(("untrained", "length"), [(0, 12), (7, 5), (12, 12)])
def test_an_export_has_only_the_trained_positions(tool, untrained, length):
    Path("model.bin").write_bytes(model_with(untrained))
    tool.run("export model.bin -o hf")
    assert np.array_equal(load_file("hf/model.safetensors")["transformer.wpe.weight"], TENSORS["wpe.weight"][:length])
    assert read_json("hf/config.json")["n_positions"] == length
    assert read_json("hf/generation_config.json")["max_length"] == length
    assert read_json("hf/tokenizer_config.json")["model_max_length"] == length


@pytest.mark.parametrize(
    ("model", "ids", "activation"),
    [
        (model_with(), [97], "gelu_new"),
        (model_with(0, 1), [256, 97], "gelu_new"),
        (model_with(0, 0, 1, version=13), [97], "gelu"),
    ],
    ids=["plain", "tuned", "exact"],
)
def test_traits_go_to_the_export_and_come_back(tool, model, ids, activation):
    Path("model.bin").write_bytes(model)
    tool.run("export model.bin -o hf")
    assert encode_whole(read_json("hf/tokenizer.json"), "a") == ids
    assert read_json("hf/config.json")["activation_function"] == activation
    tool.run("import hf -o back.bin")
    assert Path("back.bin").read_bytes() == model


@pytest.mark.parametrize(("run", "ids"), [("tuned_v1", [256, 97]), ("checkpoint_v1", [97])])
def test_an_older_tuned_model_is_known_by_its_state(tool, run, ids):
    shutil.copytree(FIXTURES / run, "run")
    tool.run("export run -o hf")
    assert encode_whole(read_json("hf/tokenizer.json"), "a") == ids


@pytest.mark.parametrize(("traits", "version"), [((13,), 3), ((0, 2), 3), ((0, 0, 1), 3), ((0, 0, 2), 13)])
def test_traits_that_mean_nothing_here_are_refused(tool, traits, version):
    Path("model.bin").write_bytes(model_with(*traits, version=version))
    tool.refuses("export model.bin -o hf", f"word {7 + len(traits)} is {traits[-1]}")


def test_the_export_gives_the_ids_that_were_trained_on(tool, spec):
    mark, text = {"SpecialToken": {"id": EOT, "type_id": 0}}, prose(1, 200)
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    spec["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [first, mark],
        "pair": [first, second],
        "special_tokens": {EOT: {"id": EOT, "ids": [296], "tokens": [EOT]}},
    }
    spec["truncation"] = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    spec["model"]["dropout"] = 0.5
    Path("a.txt").write_text(text, "utf-8")
    tool.run(f"prepare a.txt -o data --val-tokens 0 --tokenizer {write_json('tokenizer.json', spec)}")
    Path("model.bin").write_bytes(model_bytes(random_tensors(V=297), 384))
    tool.run("export model.bin -o hf")
    assert [296, *encode_whole(read_json("hf/tokenizer.json"), text)] == read_shards("data")


@pytest.mark.parametrize(
    ("model_says", "tokenizer_says", "end"),
    [
        (297, None, 297),
        (None, "</s>", 297),
        (None, {"content": "<|im_end|>"}, 298),
        (297, EOT, 297),  # The tokenizer's class has that default.
        ([297, 298], "<|im_end|>", 298),
        (50256, "</s>", 297),  # The config's class has that default.
        (65, None, 296),
    ],
)
def test_the_declared_end_of_text_wins_over_a_name(tool, spec, model_says, tokenizer_says, end):
    spec["added_tokens"] += [added_token("</s>", 297), added_token("<|im_end|>", 298)]
    write_checkpoint("source", random_tensors(V=299), spec, eos_token_id=model_says)
    write_json("source/tokenizer_config.json", {"eos_token": tokenizer_says})
    tool.run("import source -o run/model.bin")
    tool.run("export run/model.bin -o hf")
    both = {EOT: [296, 297], "<|im_end|>": [298, 297]}  # Generation stops at every token that either declares.
    assert read_json("hf/generation_config.json")["eos_token_id"] == both.get(str(tokenizer_says), end)
    Path("a.txt").write_text("a")
    for tokenizer in ("source", "run/tokenizer.json"):
        tool.run(f"prepare a.txt -o data --val-tokens 0 --tokenizer {tokenizer}")
        assert read_shards("data")[0] == end


def test_a_tokenizer_that_the_trainer_would_pass_over_is_refused(tool, spec):
    write_checkpoint("plain", random_tensors(V=297), spec)
    tool.run("import plain -o plain.bin")
    spec["pre_tokenizer"]["add_prefix_space"] = True
    write_checkpoint("other", random_tensors(V=297), spec)
    tool.refuses("import other -o other.bin", "'gpt2_tokenizer.bin' is another tokenizer")


def test_force_removes_what_transformers_would_prefer(tool):
    Path("model.bin").write_bytes(model_with())
    Path("hf/additional_chat_templates").mkdir(parents=True)
    for name in ("additional_chat_templates/default.jinja", "adapter_config.json", "additional_chat_templates/notes"):
        Path("hf", name).write_text("old")
    tool.run("export model.bin -o hf --force")
    assert [path.name for path in Path("hf").rglob("*") if path.is_file() and path.read_bytes() == b"old"] == ["notes"]


@pytest.mark.parametrize(("name", "remedy"), [("m.gguf", "--gguf f16"), ("m.SafeTensors", "-o 'm'")])
def test_a_folder_never_poses_as_a_file(tool, name, remedy):
    Path("model.bin").write_bytes(model_with())
    tool.refuses(f"export model.bin -o {name}", "writes a folder", remedy, status=2)
