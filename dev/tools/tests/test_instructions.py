"""Instruction records to masked shards. Rows are compared as text: ¶ is end-of-text, and targets are in brackets."""

import csv
import json
import random
import re
from itertools import groupby
from pathlib import Path

import pyarrow
import pyarrow.feather
import pyarrow.parquet
import pytest

from gpt2tool.prepare import masked_shards, packing
from harness import (
    EOT,
    PACKAGE,
    byte_tokens,
    encode_whole,
    read_masked_rows,
    read_shards,
    write_json,
    write_jsonl,
)

PREPARE = "prepare -o out --tokenizer bytes"
ONE_A_ROW = f"{PREPARE} --seq-len 128 --no-pack --val-tokens 0"
FIXTURE = PACKAGE.parent / "test/fixtures/masked_v2"


def shown(row):
    runs = ((target, [token for token, _ in run]) for target, run in groupby(row, key=lambda pair: pair[1]))
    texts = ((target, b"".join("¶".encode() if i == 256 else bytes([i]) for i in ids).decode()) for target, ids in runs)
    return "".join(f"[{text}]" if target else text for target, text in texts)


def rows(split="train"):
    """Without their padding."""
    paths = sorted(Path("out").glob(f"data_{split}_*.bin"))
    return [shown(row).rstrip("¶") for path in paths for row in read_masked_rows(path)]


def records_in(split):
    return [record for row in rows(split) for record in re.findall(r"¶.*?¶\]", row)]


def chat(*turns, keys=("role", "content")):
    return [dict(zip(keys, turn, strict=True)) for turn in zip(turns[::2], turns[1::2], strict=True)]


def numbered(lengths):
    """Records that can be told apart, of so many tokens each."""
    records = [{"prompt": f"{i:04d}", "completion": "x" * (length - 6)} for i, length in enumerate(lengths)]
    return records, [f"¶{record['prompt']}[{record['completion']}¶]" for record in records]


FORMS = [
    ({"prompt": " 1+1, or ", "completion": 'twö\n"2" '}, '¶ 1+1, or [twö\n"2" ¶]'),
    ({"prompt": None, "completion": "alone"}, "¶[alone¶]"),
    ({"instruction": "Add.", "input": "1 2", "output": " 3\n"}, "¶User: Add.\n\n1 2\nAssistant:[ 3¶]"),
    ({"instruction": "Hi", "input": "", "output": "Yo", "text": "unused"}, "¶User: Hi\nAssistant:[ Yo¶]"),
    ({"system": "Be brief.", "instruction": "Hi", "output": "Yo"}, "¶System: Be brief.\nUser: Hi\nAssistant:[ Yo¶]"),
    (
        {"prompt": "a", "messages": chat("system", "\ts ", "user", "a\v", "assistant", "\xa0b\f", "user", "c")},
        "¶System: s\nUser: a\nAssistant:[ \xa0b¶]User: c\n",
    ),
    (
        {"conversations": chat("human", "a", "gpt", "b", "Human", "c", "gpt", "d", keys=("from", "value"))},
        "¶User: a\nAssistant:[ b¶]User: c\nAssistant:[ d¶]",
    ),
]


def write_table(name, records):
    columns = list(dict.fromkeys(key for record in records for key in record))
    if name.endswith("sv"):
        as_cell = repr if "pandas" in name else json.dumps
        cells = [{key: as_cell(v) if isinstance(v, list) else v for key, v in record.items()} for record in records]
        with open(name, "w", encoding="utf-8-sig", newline="") as file:
            writer = csv.DictWriter(file, columns, delimiter="\t" if name.endswith("tsv") else ",")
            writer.writerows([{column: column.title() for column in columns}, *cells])
    else:
        table = pyarrow.table({column: [record.get(column) for record in records] for column in columns})
        (pyarrow.parquet.write_table if name.endswith("parquet") else pyarrow.feather.write_feather)(table, name)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.csv", "pandas.tsv", "a.parquet", "a.arrow"])
def test_every_form_of_record_in_every_kind_of_file(tool, name):
    write = {"a.jsonl": write_jsonl, "a.json": write_json}.get(name, write_table)
    write(name, [record for record, _ in FORMS])
    tool.run(f"{ONE_A_ROW} {name}")
    assert rows() == [expected for _, expected in FORMS]


def test_turns_that_are_only_context_and_content_in_parts(tool):
    first, second = chat("user", "a", "assistant", "b"), chat("user", "c", "assistant", "d")
    parts = [{"type": "text", "text": "c"}, {"type": "text", "text": ""}]
    weighted = [first[0], {**first[1], "weight": 0}, {"role": "user", "content": parts}, {**second[1], "weight": 1}]
    write_jsonl("a.jsonl", [{"messages": weighted}, {"prompt": [*first, second[0]], "completion": second[1:]}])
    tool.run(f"{ONE_A_ROW} a.jsonl")
    assert rows() == ["¶User: a\nAssistant: b¶User: c\nAssistant:[ d¶]"] * 2


def test_the_released_format_is_unchanged(tool):
    lines = (FIXTURE / "records.jsonl").read_bytes().splitlines(keepends=True)
    Path("val.jsonl").write_bytes(b"".join(lines[:4]))
    Path("train.jsonl").write_bytes(b"".join(lines[4:]))
    printed = tool.run(f"{PREPARE} train.jsonl val.jsonl --seq-len 32").out
    assert {path.name: path.read_bytes() for path in Path("out").iterdir()} == {
        path.name: path.read_bytes() for path in FIXTURE.glob("*.bin")
    }
    assert rows("val") == ["¶1+1=[2¶]¶3+4=[7¶]", "¶User: Hi\nAssistant:[ Hello¶]", "¶User: Bye\nAssistant:[ Ciao¶]"]
    assert printed.splitlines()[1:] == [
        "out/data_val_000000.bin: 4 records in 3 rows, 17 targets, 31.3% padding",
        "training: 'train.jsonl'",
        "validation: 'val.jsonl'",
        "trainer flags: -i 'out/data_train_*.bin' -j 'out/data_val_*.bin' -t 32",
    ]


@pytest.mark.parametrize("splits_at_spaces", [True, False])
def test_a_chat_is_encoded_whole_and_a_bare_prompt_alone(tool, spec, splits_at_spaces):
    vocabulary, end_of_text = spec["model"]["vocab"], spec["added_tokens"][0]["id"]
    vocabulary[":Ġ"] = len(vocabulary)
    spec["model"]["merges"].insert(0, [":", "Ġ"])
    spec["pre_tokenizer"]["use_regex"] = splits_at_spaces
    write_json("tokenizer.json", spec)
    turns = chat("user", "the king", "assistant", "there", "user", "other", "assistant", "then")
    write_jsonl("a.jsonl", [{"messages": turns}, {"prompt": "th", "completion": "e"}])
    tool.run(f"{ONE_A_ROW} a.jsonl --tokenizer tokenizer.json")
    conversation, bare = read_masked_rows("out/data_train_000001.bin")
    whole = encode_whole(spec, f"{EOT}User: the king\nAssistant: there{EOT}User: other\nAssistant: then{EOT}")
    assert [token for token, _ in conversation] == whole + [end_of_text] * (129 - len(whole))
    joined = "" if splits_at_spaces else ":"
    targets = encode_whole(spec, f"{joined} there{EOT}{joined} then{EOT}")
    assert [token for token, target in conversation if target] == targets
    assert [token for token, target in bare if target] == [vocabulary["e"], end_of_text]


def test_a_special_token_s_name_is_text_unless_asked_for(tool):
    write_jsonl("a.jsonl", [{"instruction": f"a{EOT}", "output": f"b{EOT}c"}])
    assert f"2 {EOT}, encoded as ordinary text" in tool.run(f"{ONE_A_ROW} a.jsonl").err
    assert rows() == [f"¶User: a{EOT}\nAssistant:[ b{EOT}c¶]"]
    tool.run(f"{ONE_A_ROW} a.jsonl --special-tokens")
    assert rows() == ["¶User: a¶\nAssistant:[ b¶c¶]"]


def test_packing_keeps_every_record_whole_across_windows_and_shards(tool, monkeypatch):
    monkeypatch.setattr(packing, "WINDOW_EXAMPLES", 400)
    monkeypatch.setattr(masked_shards, "TOKENS_IN_A_WRITE", 500)
    lengths = random.Random(1).choices(range(7, 50), k=1000)
    records, expected = numbered(lengths)
    write_jsonl("a.jsonl", records)
    printed = tool.run(f"{PREPARE} a.jsonl --seq-len 64 --shard-tokens 6560").out
    assert sorted(records_in("val") + records_in("train")) == expected
    validating = sum(lengths[expected.index(record)] for record in records_in("val"))
    assert 0 <= validating - sum(lengths) // 10 < max(lengths)
    shards = [read_masked_rows(path) for path in sorted(Path("out").glob("*_train_*"))]
    assert [len(shard) for shard in shards[:-1]] == [100] * 3
    assert len(rows()) * 65 < 1.05 * (sum(lengths) - validating)
    counts = re.findall(r"(\d+) records in (\d+) rows, ([\d,]+) targets", printed)
    totals = [sum(int(count.replace(",", "")) for count in column) for column in zip(*counts, strict=True)]
    assert totals == [1000, len(rows()) + len(rows("val")), sum(lengths) - 5 * 1000]


def test_records_that_are_too_long_or_empty_are_counted(tool):
    records, expected = numbered([17, 18, 40, 7, 6])
    write_jsonl("a.jsonl", [*records, {"instruction": "a", "output": " "}, {"prompt": "a", "completion": None}])
    notices = tool.run(f"{PREPARE} a.jsonl --seq-len 16 --val-tokens 0").err
    assert rows() == [expected[0], expected[3]]
    assert "left out 2 of 4 record(s) as too long" in notices
    assert "'a.jsonl' line 3, which needs --seq-len 39" in notices
    assert "left out 3 record(s) with an empty answer" in notices
    tool.refuses(f"{PREPARE} a.jsonl --seq-len 5", "all 4 record(s) have more than the 6 tokens", "--seq-len 39")
    write_jsonl("a.jsonl", records[-1:])
    tool.refuses(f"{PREPARE} a.jsonl --seq-len 16", "no record with an answer")


@pytest.mark.parametrize(
    ("record", "phrase"),
    [
        ({"messages": chat("user", "a", "tool", "b")}, ", turn 2 of 'messages' has the unknown role 'tool'"),
        ({"messages": chat("system", "a", "user", "b")}, ": 'messages' has no assistant turn"),
        ({"messages": []}, ": 'messages' has no assistant turn"),
        ({"messages": "hello"}, ": 'messages' is 'hello', not a list of messages"),
        ({"messages": ["hello"]}, ", turn 1 of 'messages' is 'hello', not an object"),
        ({"conversations": [{"from": "gpt"}]}, ", turn 1 of 'conversations' has no 'value', only ['from']"),
        (
            {"messages": chat("assistant", [{"type": "image"}])},
            ", turn 1 of 'messages': 'content' is {'type': 'image'}",
        ),
        ({"prompt": "a", "response": "b"}, " has no field 'completion', only ['prompt', 'response']"),
        ({"text": "a"}, " has no field 'messages' or 'conversations' or 'prompt' with 'completion' or"),
        ({"instruction": "a", "output": {"b": 4}}, ": 'output' is {'b': 4}, not a string"),
        ({"prompt": "\ud800", "completion": "b"}, ": 'prompt' holds half of a UTF-16 surrogate pair"),
    ],
)
def test_a_bad_record_is_named_or_skipped(tool, record, phrase):
    good = {"prompt": "a", "completion": "b"}
    Path("a.jsonl").write_text("\n".join(map(json.dumps, [good, record, good])))
    tool.refuses(f"{ONE_A_ROW} a.jsonl", f"'a.jsonl' line 2{phrase}", "--skip-bad")
    assert "left out 1 record(s) that could not be read" in tool.run(f"{ONE_A_ROW} a.jsonl --skip-bad").err
    assert rows() == ["¶a[b¶]"] * 2


@pytest.mark.parametrize("name", ["a.jsonl", "a.csv", "a.parquet"])
def test_fields_name_and_join(tool, name):
    write = write_jsonl if name.endswith("jsonl") else write_table
    write(name, [{"prompt": "p", "hint": hint, "completion": "c", "best": chat("gpt", "b")} for hint in ("h", None)])
    assert "-t 128" in tool.run(f"{PREPARE} {name} --val-tokens 0").out
    assert rows() == ["¶p[c¶]¶p[c¶]"]
    tool.run(f"{PREPARE} {name} --field prompt --val-tokens 0")
    assert read_shards("out") == byte_tokens("p", "p")
    tool.run(f"{PREPARE} {name} --field completion --field hint --field prompt --val-tokens 0")
    assert read_shards("out") == byte_tokens("c\n\nh\n\np", "c\n\np")
    tool.run(f"{ONE_A_ROW} {name} --field prompt --field hint --field completion")
    assert rows() == ["¶User: p\n\nh\nAssistant:[ c¶]", "¶User: p\nAssistant:[ c¶]"]
    tool.run(f"{ONE_A_ROW} {name} --field best")
    assert rows() == ["¶Assistant:[ b¶]"] * 2
    tool.refuses(f"{PREPARE} {name} --field prompt --field reply", f"'{name}'", "'reply', only")
    write(name, [{"problem": "q", "solution": "a"}])
    tool.refuses(f"{ONE_A_ROW} {name}", f"'{name}'", "--field QUESTION --field ANSWER")


@pytest.mark.parametrize(("letters", "length"), [(126, 128), (127, 192), (1022, 1024), (1023, 128)])
def test_rows_fit_the_records_without_seq_len(tool, letters, length):
    Path("set").mkdir()
    write_jsonl("set/train.jsonl", [{"prompt": "a", "completion": "b" * count} for count in (1, letters)])
    write_jsonl("set/val.jsonl", [{"prompt": "c", "completion": "d"}])
    run = tool.run(f"{PREPARE} set")
    assert "skipping" not in run.err
    assert ("left out 1 of 3 record(s) as too long" in run.err) == (letters == 1023)
    assert {len(row) for path in Path("out").glob("data_*.bin") for row in read_masked_rows(path)} == {length + 1}


def test_seq_len_is_only_for_records(tool):
    Path("a.txt").write_text("plain")
    Path("train.bin").write_bytes(bytes(64))
    tool.refuses(f"{ONE_A_ROW} a.txt", "'a.txt' is read as plain text")
    tool.refuses(f"{ONE_A_ROW} train.bin", "--seq-len applies to instruction records", status=2)
    tool.refuses(f"{PREPARE} a.txt --no-pack", "only to instruction records", status=2)
    tool.refuses("prepare fineweb --seq-len 8", "--seq-len applies to your own files", status=2)
