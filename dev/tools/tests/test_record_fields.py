"""A field that changes what a record means is honoured, or the record is refused by that field's name."""

import json
import os
import resource
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from harness import byte_tokens, read_shards, start_tool, write_json, write_jsonl
from test_instructions import ONE_A_ROW, PREPARE, chat, rows, write_table

QA = {"instruction": "Q", "output": "A"}
BARE = {"prompt": "Q", "completion": "A"}
TURNS = chat("user", "Q", "assistant", "A")
SHOWN = "¶User: Q\nAssistant:[ A¶]"
CALL = {"name": "f", "arguments": "{}"}


def with_turn(**keys):
    return {"messages": [TURNS[0], {**TURNS[1], **keys}, *TURNS]}


def write(name, records):
    {"a.jsonl": write_jsonl, "a.json": write_json}.get(name, write_table)(name, records)


HONOURED = [
    (
        {"system": "S", "history": [["a", "b"], ["c", "d"]], **QA},
        "¶System: S\nUser: a\nAssistant:[ b¶]User: c\nAssistant:[ d¶]User: Q\nAssistant:[ A¶]",
    ),
    ({"history": [], "tools": [], **QA}, SHOWN),
    ({"context": "C", **QA}, "¶User: Q\n\nC\nAssistant:[ A¶]"),
    ({"instruction": "Q", "input": "I", "context": "C", "response": "A"}, "¶User: Q\n\nI\n\nC\nAssistant:[ A¶]"),
    ({"system_prompt": "S", "question": "Q", "response": "A"}, "¶System: S\nUser: Q\nAssistant:[ A¶]"),
    ({"article": "C", "question": "Q", "answer": "A"}, "¶User: Q\n\nC\nAssistant:[ A¶]"),
    ({**BARE, "label": True}, "¶Q[A¶]"),
    ({"conversations": chat("human", "Q", "gpt", "A", keys=("role", "value"))}, SHOWN),
    ({"messages": TURNS, "input": "Q", "chosen": TURNS, "rejected": chat("assistant", "B")}, SHOWN),
    ({"messages": [TURNS[0], {"role": "assistant", "content": None, "refusal": "A"}]}, SHOWN),
    *(
        (with_turn(**{key: False}), "¶User: Q\nAssistant: A¶User: Q\nAssistant:[ A¶]")
        for key in ("train", "training", "loss")
    ),
]


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "pandas.tsv", "a.parquet", "a.arrow"])
def test_fields_that_are_honoured(tool, name):
    write(name, [record for record, _ in HONOURED])
    tool.run(f"{ONE_A_ROW} {name}")
    assert rows() == [expected for _, expected in HONOURED]
    write(name, [{"prompt": TURNS[:1], "completion": TURNS[1:]}])
    tool.run(f"{ONE_A_ROW} {name}")
    assert rows() == [SHOWN]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
@pytest.mark.parametrize(
    ("record", "field"),
    [
        (with_turn(tool_calls=[{"function": CALL}]), "tool_calls"),
        (with_turn(function_call=CALL), "function_call"),
        (with_turn(reasoning_content="R"), "reasoning_content"),
        (with_turn(thinking="R"), "thinking"),
        (with_turn(train_detail=[{"begin_offset": 0, "end_offset": 0, "train": False}]), "train_detail"),
        (with_turn(weight=0.5), "weight"),
        (with_turn(refusal="No"), "refusal"),
        ({"messages": [{**TURNS[0], "train": True}, TURNS[1]]}, "train"),
        ({"messages": [{**TURNS[0], "name": "Ann"}, {**TURNS[0], "name": "Bob"}, TURNS[1]]}, "name"),
        ({"messages": TURNS, "tools": [CALL]}, "tools"),
        ({"messages": TURNS, "context": "C"}, "context"),
        ({"messages": TURNS, "history": [["a", "b"]]}, "history"),
        ({"messages": [*TURNS, TURNS[0]], "chosen": chat("assistant", "good")}, "chosen"),
        ({**QA, "images": ["1.jpg"]}, "images"),
        ({**QA, "history": ["a", "b"]}, "history"),
        ({**QA, "kto_tag": False}, "kto_tag"),
        ({**QA, "reflection": "R", "corrected": "B"}, "corrected"),
        ({**QA, "weight": 0}, "weight"),
        ({"question": "Q", "choices": ["A", "B"], "answer": "A"}, "choices"),
        ({**BARE, "label": False}, "label"),
        ({**BARE, "system": "S"}, "system"),
        ({**BARE, "input": "A"}, "input"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_fields_that_are_refused_unless_ignored(tool, name, record, field):
    write(name, [record])
    tool.refuses(f"{ONE_A_ROW} {name}", f"'{name}'", f": '{field}' ", f"--ignore-field {field}")
    assert f"'{field}'" not in tool.run(f"{ONE_A_ROW} {name} --ignore-field {field}").err
    assert "A¶]" in rows()[0]


def test_named_fields_keep_the_meaning_of_the_others(tool):
    write_jsonl("a.jsonl", [{"q": "Q", "a": "A", "system": "S", "context": "C", "label": 0}])
    tool.refuses(f"{ONE_A_ROW} a.jsonl --field q --field a", "'context' is filled, and would be lost")
    tool.run(f"{ONE_A_ROW} a.jsonl --field context --field q --field a")
    assert rows() == ["¶System: S\nUser: C\n\nQ\nAssistant:[ A¶]"]
    write_jsonl("a.jsonl", [{"prompt": "Q", "chosen": "A", "rejected": "B"}])
    tool.run(f"{ONE_A_ROW} a.jsonl --field prompt --field chosen")
    assert rows() == [SHOWN]


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_unused_fields_are_named_once(tool, name):
    write(name, [{"id": number, **with_turn(mood="calm"), "instruction": "Q"} for number in range(1, 4)])
    assert tool.run(f"{ONE_A_ROW} {name}").err.lower() == "fields that are not used: 'id', 'mood', 'instruction'\n"


@pytest.mark.parametrize(("name", "layout"), [("a.jsonl", "{}"), ("a.json", "[{}]")])
def test_a_number_is_read_as_it_is_written_and_nan_as_a_blank(tool, name, layout):
    for written in ("3", "0", "1.50", "-2e-07", "12345678901234567890123", "false"):
        Path(name).write_text(layout.format(f'{{"instruction": "Q", "input": NaN, "output": {written}}}'))
        tool.run(f"{ONE_A_ROW} {name}")
        assert rows() == [f"¶User: Q\nAssistant:[ {written}¶]"]
    Path(name).write_text(layout.format('{"title": 1984, "note": NaN, "text": "NaN"}'))
    tool.run(f"{PREPARE} {name} --field title --field note --field text")
    assert read_shards("out") == byte_tokens("1984\n\nNaN")


def test_a_table_s_numbers(tool):
    columns = {"instruction": [7], "input": [float("nan")], "output": pyarrow.array([0.1], pyarrow.float32())}
    pyarrow.parquet.write_table(pyarrow.table(columns), "a.parquet")
    tool.run(f"{ONE_A_ROW} a.parquet")
    assert rows() == ["¶User: 7\nAssistant:[ 0.1¶]"]


def test_a_huge_record_is_left_out_before_it_is_tokenized():
    Path("a.jsonl").write_text(
        "\n".join(json.dumps({"messages": chat("user", text, "assistant", "A")}) for text in ("Q", "a b " * 10_000_000))
    )

    def limit():
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])  # Each core's thread reserves addresses too.
        resource.setrlimit(resource.RLIMIT_AS, (4_000_000 << 10,) * 2)

    process = start_tool(*f"{ONE_A_ROW} a.jsonl".split(), preexec_fn=limit)
    try:
        errors = process.communicate(timeout=60)[1].decode()
    finally:
        process.kill()
    assert "left out 1 of 2 record(s) as too long" in errors
    assert "'a.jsonl' line 2, which needs --seq-len 3076926 or more" in errors
    assert rows() == [SHOWN]
