"""Preference records to shards of pairs. Rows are shown as in test_instructions.py."""

import re
from pathlib import Path

import numpy as np
import pytest

from harness import PACKAGE, write_jsonl
from test_instructions import ONE_A_ROW, PREPARE, chat, rows
from test_record_fields import write

ASKED = chat("user", "Q")
GOOD, BAD = chat("assistant", "good"), chat("assistant", "bad")
TEXTS = {"chosen": "good", "rejected": "bad"}
TURNS = {"chosen": GOOD, "rejected": BAD}
EARLIER = chat("user", "a", "assistant", "b")
FIXTURE = PACKAGE.parent / "test/fixtures/pairs_v2"


def both(prompt):
    return f"¶{prompt}Assistant:[ good¶]¶{prompt}Assistant:[ bad¶]"


FORMS = [
    ({"prompt": "Q ", **TEXTS}, "¶Q [good¶]¶Q [bad¶]"),
    ({"chosen": "The sky is blue", "rejected": "The sky is black"}, "¶The sky is[ blue¶]¶The sky is[ black¶]"),
    ({"chosen": "東京", "rejected": "東北"}, "¶東[京¶]¶東[北¶]"),
    (TEXTS, "¶[good¶]¶[bad¶]"),
    ({"prompt": ASKED, **TURNS}, both("User: Q\n")),
    ({"prompt": ASKED, **TEXTS}, both("User: Q\n")),
    ({"prompt": "Q", **TURNS}, both("User: Q\n")),
    ({"chosen": ASKED + GOOD, "rejected": ASKED + BAD}, both("User: Q\n")),
    (
        {"prompt": "a", "chosen": EARLIER + ASKED + GOOD, "rejected": EARLIER + ASKED + BAD},
        both("User: a\nAssistant: b¶User: Q\n"),
    ),
    (
        {"instruction": "Q", "input": "I", "system": "S", "history": [["a", "b"]], **TEXTS},
        both("System: S\nUser: a\nAssistant: b¶User: Q\n\nI\n"),
    ),
    (
        {
            "conversations": [{"from": "human", "value": "Q"}],
            "chosen": {"from": "gpt", "value": "good"},
            "rejected": {"from": "gpt", "value": "bad"},
        },
        both("User: Q\n"),
    ),
    ({"system": "S", "question": "Q", **TEXTS}, both("System: S\nUser: Q\n")),
    ({"input": "Q", **TEXTS}, both("User: Q\n")),
    ({"prompt": "Q", "chosen": '{"a": 1}', "rejected": "[1]"}, '¶Q[{"a": 1}¶]¶Q[[1]¶]'),
]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "pandas.tsv"])
def test_every_form(tool, name):
    write(name, [record for record, _ in FORMS])
    printed = tool.run(f"{ONE_A_ROW} {name}").out
    assert rows() == [expected for _, expected in FORMS]
    assert f"{len(FORMS)} pairs in" in printed
    assert "--dpo 0.1" in printed
    assert np.fromfile("out/data_train_000001.bin", "<i4", 5)[4] == 1


def test_a_record_with_an_answer_of_its_own_is_a_pair_once_that_is_ignored(tool):
    write("a.parquet", [{"prompt": "Q", "messages": ASKED + GOOD, "chosen": ASKED + GOOD, "rejected": ASKED + BAD}])
    assert "--dpo" not in tool.run(f"{ONE_A_ROW} a.parquet").out
    assert rows() == ["¶User: Q\nAssistant:[ good¶]"]
    assert np.fromfile("out/data_train_000001.bin", "<i4", 5)[4] == 0
    tool.run(f"{ONE_A_ROW} a.parquet --ignore-field messages")
    assert rows() == [both("User: Q\n")]


@pytest.mark.parametrize(
    ("record", "words"),
    [
        ({"prompt": "other", "chosen": ASKED + GOOD, "rejected": ASKED + BAD}, "'prompt' is not the prompt"),
        ({"chosen": ASKED + GOOD, "rejected": chat("user", "R") + BAD}, "turn 1 of 'chosen' is the user's"),
        (TURNS, "no user's turn"),
        ({"prompt": EARLIER, **TURNS}, "no user's turn"),
        ({"prompt": "Q", "system": "S", **TEXTS}, "'system' is filled, and would be lost"),
        ({"prompt": ASKED, "tools": [{"name": "f"}], **TURNS}, "tool use"),
        ({"prompt": "Q", "chosen": "good"}, "no field"),
    ],
)
def test_bad_pairs(tool, record, words):
    write_jsonl("a.jsonl", [{"prompt": "Q", **TEXTS}, record])
    tool.refuses(f"{ONE_A_ROW} a.jsonl", "'a.jsonl'", words)
    tool.run(f"{ONE_A_ROW} a.jsonl --skip-bad")
    assert len(rows()) == 1


def test_pairs_and_single_answers_do_not_mix(tool):
    write_jsonl("a.jsonl", [{"prompt": "Q", **TEXTS}, {"prompt": "Q", "completion": "A"}])
    tool.refuses(f"{ONE_A_ROW} a.jsonl --skip-bad", "is a preference pair", "has one answer")


def test_ties_empty_answers_and_long_pairs_are_left_out(tool):
    answers = [("a", "b"), ("a", "a"), ("a", ""), (None, "b"), ("a" * 6, "b" * 6)]
    write_jsonl("a.jsonl", [{"prompt": "Q", "chosen": good, "rejected": bad} for good, bad in answers])
    notices = tool.run(f"{ONE_A_ROW} a.jsonl --seq-len 16").err
    assert rows() == ["¶Q[a¶]¶Q[b¶]"]
    for words in "1 pair(s) whose two answers are the same", "2 record(s) with an empty answer", "--seq-len 17":
        assert words in notices


def pairs_in(split):
    return [pair for row in rows(split) for pair in re.findall(r"¶(\d+)\[(\w+)¶\]¶\1\[(\w+)¶\]", row)]


def test_packing_keeps_a_pair_together_and_a_prompt_in_one_split(tool):
    pairs = [(str(i % 40), "g" * (1 + i % 7), f"b{i}") for i in range(120)]
    Path("a").mkdir()
    write_jsonl("a/train.jsonl", [dict(zip(("prompt", "chosen", "rejected"), pair, strict=True)) for pair in pairs])
    write_jsonl("a/test.jsonl", [{"prompt": "7", **TEXTS}])
    tool.run(f"{PREPARE} a --seq-len 64")
    trained, validated = pairs_in("train"), pairs_in("val")
    assert sorted(trained + validated) == sorted(pair for pair in pairs if pair[0] != "7")
    assert len(rows()) < len(trained) / 2
    assert validated
    assert not {prompt for prompt, *_ in trained} & {prompt for prompt, *_ in validated}


def test_the_fixture(tool):
    tool.run(f"{PREPARE} {FIXTURE / 'records.jsonl'} --seq-len 32 --val-tokens 60")
    for name in "data_train_000001.bin", "data_val_000000.bin":
        assert Path("out", name).read_bytes() == (FIXTURE / name).read_bytes()
