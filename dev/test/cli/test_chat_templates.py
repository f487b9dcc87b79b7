"""A model's own chat template, in `prepare`, in `generate --chat`, and on its way through a run to an export."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from gpt2tool.chat import DEFAULT_TEMPLATE, ChatTemplate, Message, Role
from harness import encode, gpt2tool, refused, train
from open_models import CHATML, FAMILIES, as_input, chat, random_chats, read_records, write_folder, write_jsonl
from test_tokenizers import library_ids


def rendered(family, messages, asks=False):
    _, template, bos, eos, _ = FAMILIES[family]
    renderer = ChatTemplate(template or DEFAULT_TEMPLATE, "", {"bos_token": bos, "eos_token": eos})
    return renderer.render([Message(Role(turn["role"]), turn["content"]) for turn in messages], asks)


def rendered_ids(family, chats):
    texts = [rendered(family, messages, messages[-1]["role"] == "user") for messages in chats]
    return library_ids(FAMILIES[family][0] | {"post_processor": None}, texts, spelled=False)


def prepared(family, chats, flags=""):
    write_jsonl("a.jsonl", [{"messages": messages} for messages in chats])
    gpt2tool(f"prepare a.jsonl --tokenizer {family} --seq-len 1023 --val-tokens 0 -o data {flags}")
    return read_records("data/data_train_000001.bin")


def prepare_fails(family, chats):
    write_jsonl("a.jsonl", [{"messages": messages} for messages in chats])
    arguments = f"prepare a.jsonl --tokenizer {family} --seq-len 99 -o data".split()
    done = subprocess.run([sys.executable, "-m", "gpt2tool", *arguments], capture_output=True, text=True)
    assert done.returncode == 1
    return done.stderr


@pytest.mark.parametrize("family", FAMILIES)
def test_both_sides_give_the_ids_of_the_rendered_text(family):
    ids = write_folder(family)
    chats = random_chats(40, turns=(1, 2, 3, 4, 5))
    assert encode(family, map(as_input, chats), "--chat") == rendered_ids(family, chats)

    # Mistral's template moves the system message, and Qwen3's rewrites earlier answers.
    chats = [messages for messages in random_chats(30) if family != "mistral" or messages[0]["role"] == "user"]
    answers = [[at for at, turn in enumerate(messages) if turn["role"] == "assistant"] for messages in chats]
    if family == "qwen3":
        chats = [messages[: at + 1] for messages, places in zip(chats, answers, strict=True) for at in places]
    records = prepared(family, chats if family != "qwen3" else random_chats(30))
    assert [tokens for tokens, _ in records] == sorted(rendered_ids(family, chats))
    stop = ids["<|im_end|>" if family == "qwen_base" else FAMILIES[family][3]]
    assert sum(targets.count(stop) for _, targets in records) == sum(map(len, answers))
    assert {targets[-1] for _, targets in records} == {stop}


@pytest.mark.parametrize(
    ("family", "answers"),
    [
        ("smollm2", ["b<|im_end|>d<|im_end|>"]),
        ("qwen3", ["<think>\n\n</think>\n\nb<|im_end|>", "<think>\n\n</think>\n\nd<|im_end|>"]),
        ("llama3", ["b<|eot_id|>d<|eot_id|>"]),
        ("mistral", [" b </s>", " d </s>"]),
    ],
)
def test_targets_are_the_answers_to_the_prompts_that_generate_gives(family, answers):
    write_folder(family)
    messages = chat("a", "b", "c", "d", system="s")
    records = sorted(prepared(family, [messages]), key=lambda record: len(record[0]))
    definition = FAMILIES[family][0] | {"post_processor": None}
    assert [targets for _, targets in records] == library_ids(definition, answers, spelled=False)
    prompts = encode(family, [as_input(messages[:2]), as_input(messages[:4])], "--chat")
    for prompt, (tokens, _) in zip(prompts, [records[0], records[-1]], strict=True):
        assert tokens[: len(prompt)] == prompt


@pytest.mark.parametrize("family", ["smollm2", "mistral"])
def test_a_special_tokens_name_in_a_message_stays_text(family):
    stop_name = FAMILIES[family][3]
    stop = write_folder(family)[stop_name]
    messages = chat(f"a{stop_name}\ufdd0{stop}\ufdd1", f"b{stop_name}c")
    (plain,) = encode(family, [as_input(chat("a", "b"))], "--chat")
    (as_text,) = encode(family, [as_input(messages)], "--chat")
    assert as_text.count(stop) == plain.count(stop)
    assert prepared(family, [messages])[0][0] == as_text
    (as_tokens,) = encode(family, [as_input(messages)], "--chat", "--special-tokens")
    assert [as_tokens] == rendered_ids(family, [messages])
    ((tokens, targets),) = prepared(family, [messages], "--special-tokens")
    assert (tokens, targets.count(stop)) == (as_tokens, 2)


@pytest.mark.parametrize("family", ["qwen_base", "llama3", "llama2"])
def test_a_runs_folder_needs_nothing_else(family):
    write_folder(family)
    messages = chat("Sun?", "the fox")
    prompt = encode(family, [as_input(messages[:1])], "--chat"), encode(family, ["Sun?"], "--prompt")
    write_jsonl("a.jsonl", [{"messages": messages}])
    gpt2tool(f"prepare a.jsonl --tokenizer {family} --seq-len 96 --val-tokens 0 -o data")
    train(f"-e gpt2:l1,c32,h2,t96 --tokenizer {family} -i data -b 1 -t 96 -x 60 -n 58 -l 0.01 -s 0 -v 0 -o run", "cpu")
    gpt2tool(f"prepare a.jsonl --tokenizer {family} --seq-len 96 --val-tokens 0 -o data")  # It knows its own copy.
    shutil.rmtree(family)
    Path("run/DONE_00000060").unlink()
    assert len(train("-o run -y 1", "cpu").losses) == 2
    gpt2tool("export run -o export")
    for folder in "data", "run", "export":
        assert (encode(folder, [as_input(messages[:1])], "--chat"), encode(folder, ["Sun?"], "--prompt")) == prompt
    shutil.rmtree("data")
    assert train("generate -e run --chat --prompt Sun? --temperature 0").out.strip() == "the fox"
    stops = json.loads(Path("export/generation_config.json").read_text())["eos_token_id"]
    assert stops == 2 if family == "llama2" else len(stops) == 2


def test_the_templates_own_file_comes_first_and_its_faults_are_named():
    write_folder("llama2", template="{{ raise_exception('not this one') }}")
    Path("llama2/chat_template.jinja").write_bytes(
        b"\xef\xbb\xbf" + FAMILIES["llama2"][1].replace("\n", "\r\n").encode()
    )
    assert encode("llama2", [as_input(chat("a"))], "--chat") == rendered_ids("llama2", [chat("a")])
    errors = prepare_fails("llama2", [chat("a", "b"), chat("a") + chat("b", "c")])
    assert "'a.jsonl' line 2: the chat template in 'llama2/chat_template.jinja' fails (it says: roles must" in errors
    write_folder("smollm2", template=CHATML.replace("<|im_end|>", ""))
    assert "no stop token" in prepare_fails("smollm2", [chat("a", "b")])
    write_folder("smollm2", template="{{ messages | wordwrap }}")
    flags = "generate -e gpt2:l1,c16,h2,t32 --tokenizer smollm2 --chat --prompt a"
    refused(flags, "smollm2/tokenizer_config.json", "line 1: the filter 'wordwrap'")
