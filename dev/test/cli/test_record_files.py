"""generate --prompts and eval --per-record, with stop strings, the repetition penalty and the system message."""

import json
from pathlib import Path

import numpy as np
import open_models
import pytest
from harness import TINY, assert_close, gpt2tool, on_gpu, read_model, refused, train, write_model
from numpy_gpt2 import Model
from open_models import chat, write_jsonl

TRAINED = "letters.bin"
GENERATE = f"generate -e {TRAINED} --max-tokens 12 -f 0"
PROMPTS = ["a", "The quick", "café", "x" * 60, "y" * 70, "one two three", "b"]  # Two outgrow the context of 64.


@pytest.fixture(autouse=True)
def _a_model_whose_likeliest_tokens_are_letters(_in_an_empty_folder):
    words, weights = read_model(TINY / "llmc_run/model_00000015.bin")
    weights[: 257 * 64].reshape(257, 64)[[not bytes([i % 256]).isalpha() for i in range(257)]] *= 0.1
    write_model(TRAINED, words, weights)


def results(flags, records, build="cpu-checked"):
    write_jsonl("in.jsonl", records)
    return [json.loads(line) for line in train(f"{flags} in.jsonl", build).out.splitlines()]


def texts(flags, prompts, build="cpu-checked"):
    return [line["text"] for line in results(f"{flags} --prompts", [{"prompt": text} for text in prompts], build)]


def greedy(prompt, count, penalty=1):
    model, tokens = Model(TRAINED), list(prompt.encode())
    for _ in range(count):
        logits, seen = model.logits(tokens)[-1], list(set(tokens))
        logits[seen] *= np.where(logits[seen] < 0, penalty, 1 / penalty)
        tokens.append(int(logits.argmax()))
    return bytes(tokens[-count:]).decode()


@pytest.mark.parametrize("build", ["cpu-checked", "emulated-fp32", on_gpu("cuda-fp32")])
def test_a_batch_gives_each_prompts_own_text(build):
    flags = f"{GENERATE} --temperature 0 --repetition-penalty 2 --max-tokens 6"
    alone = [train(f"{flags} --prompt '{text}'").out[:-1] for text in PROMPTS]
    assert texts(f"{flags} -b 3", PROMPTS, build) == alone
    assert alone[1] == greedy(PROMPTS[1], 6, 2) != greedy(PROMPTS[1], 6)


@pytest.mark.parametrize("build", ["cpu", "cpu-bf16"])
def test_draws_do_not_depend_on_neighbours(build):
    flags = f"{GENERATE} -b 4 --max-tokens 30 --stop e"
    together = texts(flags, PROMPTS, build)
    assert len({len(text) for text in together}) > 2
    assert texts(flags, PROMPTS[::-1], build) == together[::-1]
    assert texts(flags, PROMPTS[5:6], build) == together[5:6]
    assert texts(f"{flags} --seed 1", PROMPTS, build) != together
    seeded = results(f"{GENERATE} --prompts", [{"prompt": "a", "seed": seed} for seed in (1, 2, 1)], build)
    assert seeded[0]["text"] == seeded[2]["text"] != seeded[1]["text"]


def test_stop_strings():
    flags, whole = f"{GENERATE} --temperature 0 --repetition-penalty 2", greedy("The", 12, 2)
    assert train(f"{flags} --prompt The --stop nowhere --stop '{whole[3:5]}'").out == whole[:5] + "\n"
    assert train(f"{flags} --prompt The --stop 'he{whole[0]}'").out == whole[0] + "\n"
    lines = results(f"{flags} --stop '{whole[3:5]}' --prompts", [{"prompt": "The", "id": "é"}])
    assert lines == [{"line": 1, "id": "é", "text": whole[:5], "tokens": 5, "finish_reason": "stop"}]
    lines = results(f"{flags} --stop The --prompts", [{"prompt": "The"}])
    assert lines == [{"line": 1, "text": whole, "tokens": 12, "finish_reason": "length"}]


def test_chats_and_system_messages():
    flags = f"{GENERATE} --temperature 0 --repetition-penalty 2"
    expected = train(f"{flags} --special-tokens --prompt '<|endoftext|>System: s\nUser: q\nAssistant:' --logits a").out
    assert train(f"{flags} --system s --prompt q --logits b").out == expected.removeprefix(" ")
    assert Path("a").read_bytes() == Path("b").read_bytes()
    records = [{"prompt": "q", "system": "s"}, {"messages": chat("q", "an old answer", system="s")}]
    lines = results(f"{flags} --prompts", records) + results(f"{flags} --system s --prompts", [{"prompt": "q"}])
    assert [line["text"] for line in lines] == [expected[:-1].removeprefix(" ")] * 3


def test_a_text_file_has_a_record_on_each_line():
    Path("in.txt").write_bytes("\ufeffa\r\n\r\nThe quick".encode("utf-16-le"))
    lines = [json.loads(line) for line in train(f"{GENERATE} --prompts in.txt").out.splitlines()]
    assert [line["line"] for line in lines] == [1, 3]
    assert [line["text"] for line in lines] == texts(GENERATE, PROMPTS[:2])


def test_texts_score_as_they_do_alone():
    records = [{"text": text} for text in ("a", "café " * 30, "The quick")]
    lines = results(f"eval -e {TRAINED} -f 0 --per-record -i", records)
    for record, line in zip(records, lines, strict=True):
        Path("one.txt").write_text(record["text"])
        alone = json.loads(train(f"eval -e {TRAINED} -f 0 --json -i one.txt").out)
        assert line["tokens"] == alone["tokens"]
        assert_close([line["loss"], -line["log_probability"] / line["tokens"]], [alone["loss"]] * 2, 1e-5)
    assert results(f"eval -e {TRAINED} -f 0 --per-record -i", records[2:]) == [{**lines[2], "line": 1}]


@pytest.mark.parametrize("family", ["smollm2", "qwen3", "llama3", "llama2", "mistral_base"])
def test_answers_score_as_their_shards_do(family):
    open_models.write_folder(family)
    unscored = chat("a", "b", "c", "d")
    unscored[1]["weight"] = 0
    records = [
        {"messages": chat("the question", "<think>a</think>an answer", "more", "yes", system="be brief")},
        {"messages": unscored},
        {"prompt": "the thing", "completion": " is there"},
        {"prompt": chat("a", "b", "c"), "completion": chat("", "d")[1:]},
    ]
    train(f"-e gpt2:l1,c16,h1,t256 --tokenizer {family} --init-only -o model", "cpu")
    lines = results("eval -e model -t 256 --per-record -i", records)
    gpt2tool(f"prepare in.jsonl --tokenizer {family} --seq-len 256 --val-tokens 0 -o data")
    shards = json.loads(train("eval -e model -i data --json", "cpu").out)
    assert sum(line["tokens"] for line in lines) == shards["tokens"]
    assert_close([-sum(line["log_probability"] for line in lines) / shards["tokens"]], [shards["loss"]], 1e-5)


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ('{"prompt": "a"', "not a whole JSON object"),
        ('{"question": "a"}', "no 'messages', 'prompt' or 'text'"),
        ('{"prompt": 3}', "'prompt' is a JSON number"),
        ('{"messages": [3]}', "message 1 needs"),
        ('{"messages": [{"role": "tool", "content": ""}]}', "unknown role"),
        ('{"prompt": "a", "tools": [{}]}', "'tools'"),
        ('{"id": ' + "[" * 100, "32 deep"),
        (json.dumps({"messages": chat("x" * 70, "y")}), " 64"),
    ],
)
def test_a_bad_record_is_named_before_any_work(line, words):
    Path("in.jsonl").write_text(f'{{"text": "a"}}\n{line}\n')
    for flags in f"{GENERATE} --prompts", f"eval -e {TRAINED} --per-record -i":
        run = train(f"{flags} in.jsonl", status=1)
        assert not run.out
        assert "'in.jsonl', line 2" in run.err
        assert words in run.err


def test_flags_that_do_not_fit():
    Path("in.txt").write_text("\n")
    refused(f"{GENERATE} --prompts in.txt", "'in.txt' is empty")
    refused(f"{GENERATE} --prompts in.txt --prompt a", "--prompts", status=2)
    refused(f"{GENERATE} --prompt a -b 2", "--prompts", status=2)
    refused(f"{GENERATE} --prompt a --stop ''", "--stop is empty", status=2)
    refused(f"eval -e {TRAINED} --per-record -i {TINY / 'val.bin'}", "JSON Lines")
    refused(f"eval -e {TRAINED} --per-record", "-i", status=2)
