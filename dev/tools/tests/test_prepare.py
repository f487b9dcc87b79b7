"""Users' own files to shards."""

import bz2
import codecs
import gzip
import json
import lzma
import shlex
import tracemalloc
from pathlib import Path

import pyarrow
import pyarrow.parquet
import pytest

from gpt2tool import text
from gpt2tool.prepare import encoder, holdout, own_files, spool
from harness import byte_tokens, header, prose, read_shard, read_shards, write_jsonl

PREPARE = "prepare -o out --tokenizer bytes"
IN_ORDER = f"{PREPARE} --val-tokens 0"
DOCUMENTS = [prose(seed, 30) for seed in range(5)] + ["one\u2028record\x85with\r\nother line ends"]
JSONL = "".join(json.dumps({"id": 1, "text": document}, ensure_ascii=False) + "\n" for document in DOCUMENTS)
PROSE = prose(9, 300)


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


SAVED_AS = {
    "clean": lambda s: s.encode(),
    "bom": lambda s: s.encode("utf-8-sig"),
    "crlf": lambda s: s.replace("\n", "\r\n").encode(),
    "cr": lambda s: s.replace("\n", "\r").encode(),
    "utf-16-le": lambda s: codecs.BOM_UTF16_LE + s.replace("\n", "\r\n").encode("utf-16-le"),
    "utf-16-be": lambda s: codecs.BOM_UTF16_BE + s.encode("utf-16-be"),
    "utf-32": lambda s: s.encode("utf-32"),
    "gzip": lambda s: gzip.compress(s.encode("utf-8-sig")),
    "gzip-members": lambda s: gzip.compress(s.encode()[:99]) + gzip.compress(s.encode()[99:]),
    "zstd-frames": lambda s: zstd(s.encode()[:99]) + zstd(s.encode()[99:]),
}


@pytest.mark.parametrize("form", SAVED_AS)
def test_a_file_gives_the_same_tokens_however_it_was_saved(tool, form, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 7)
    Path("a.txt").write_bytes(SAVED_AS[form](PROSE))
    Path("b.jsonl").write_bytes(SAVED_AS[form](JSONL))
    tool.run(f"{IN_ORDER} a.txt b.jsonl")
    assert read_shards("out") == byte_tokens(PROSE, *DOCUMENTS)


def test_blank_lines_inner_marks_and_empty_documents_add_nothing(tool):
    Path("a.jsonl").write_text('\n{"text": "one"}\n \n\ufeff{"text": ""}\n\n{"text": "two"}', "utf-8")
    Path("empty.txt").touch()
    tool.run(f"{IN_ORDER} a.jsonl empty.txt")
    assert read_shards("out") == byte_tokens("one", "two")


def test_parquet_is_read_across_row_groups(tool):
    documents = [f"row {row}" for row in range(700)]
    pyarrow.parquet.write_table(pyarrow.table({"n": range(700), "body": documents}), "a.parquet", row_group_size=300)
    tool.run(f"{IN_ORDER} a.parquet --field body")
    assert read_shards("out") == byte_tokens(*documents)
    tool.refuses(f"{PREPARE} a.parquet", "'a.parquet' has no column 'text'", "'body'", "--field")


def test_format_and_encoding_can_be_named(tool):
    Path("a.log").write_bytes('{"text": "café"}'.encode("cp1252"))
    tool.run(f"{PREPARE} a.log --format jsonl --encoding cp1252")
    assert read_shards("out") == byte_tokens("café")


def test_a_folder_is_read_in_name_order_without_strays(tool):
    for name in ("b.txt", "a/z.MD", "c.py", ".hidden.txt", ".git/x.txt", "out/tokenizer.json"):
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(name)
    Path("d.jsonl.zst").write_bytes(zstd(b'{"text": "d"}'))
    Path("a/loop").symlink_to("..")
    printed = tool.run(f"{IN_ORDER} . b.txt")
    assert read_shards("out") == byte_tokens("a/z.MD", "b.txt", "d")
    assert "skipping 1 file(s) of other kinds, such as 'c.py'" in printed.err
    tool.run(f"{IN_ORDER} . --include '*.py' --include 'b.*'")
    assert read_shards("out") == byte_tokens("b.txt", "c.py")
    tool.refuses(f"{IN_ORDER} . --include '*.c'", "has no *.c file")


def test_shards_are_cut_exactly_and_replace_the_old_set(tool):
    Path("a.txt").write_text("x" * 999)
    tool.run(f"{PREPARE} a.txt --name other")
    tool.run(f"{PREPARE} a.txt --shard-tokens 1e2")
    assert len(list(Path("out").glob("data_*"))) == 10
    tool.run(f"{PREPARE} a.txt --shard-tokens 400 --val-tokens 50")
    assert {path.name: len(read_shard(path)) for path in Path("out").iterdir()} == {
        "data_val_000000.bin": 50,
        "data_train_000001.bin": 400,
        "data_train_000002.bin": 400,
        "data_train_000003.bin": 150,
        "other_val_000000.bin": 100,
        "other_train_000001.bin": 900,
    }


def test_the_printed_flags_find_the_shards(tool):
    Path("a.txt").write_text(PROSE, "utf-8")
    printed = tool.run("prepare a.txt -o 'my [1]' --tokenizer bytes --val-tokens 0")
    flag, pattern, *rest = shlex.split(printed.out.split("trainer flags:")[1])
    assert (flag, rest) == ("-i", ["-v", "0"])
    assert [read_shard(path) for path in Path().glob(pattern)] == [byte_tokens(PROSE)]


def test_memory_does_not_grow_with_the_text(tool, monkeypatch):
    monkeypatch.setattr(encoder, "BATCH_CHARACTERS", 1 << 15)
    monkeypatch.setattr(spool, "FILE_TOKENS", 1 << 15)
    monkeypatch.setattr(own_files, "TOKENS_IN_A_WRITE", 1 << 15)
    monkeypatch.setattr(holdout, "MAX_DEFAULT_VAL_TOKENS", 1000)
    Path("a.txt").write_text("warm up")
    tool.run(f"{PREPARE} a.txt")
    Path("a.txt").write_text(("x" * 99 + " ") * 30_000)
    tracemalloc.start()
    tool.run(f"{PREPARE} a.txt")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 3_000_000  # The text alone; its tokens are twice that.
    assert [len(read_shard(path)) for path in sorted(Path("out").iterdir())] == [2_999_001, 1000]


@pytest.mark.parametrize(
    ("name", "contents", "phrase"),
    [
        ("a.txt", b"x\r\n" * 70_000 + b"caf\xe9", "line 70001 has the byte 0xe9"),
        ("a.txt", "text".encode("utf-16-le"), "zero byte on line 1"),
        ("a.txt", "text".encode("utf-16")[:-1], "cannot be read as utf-16"),
        ("a.txt", header(20240326, 3), "is a model file, not text"),
        ("a.txt.gz", gzip.compress(PROSE.encode())[:-9], "truncated or damaged"),
        ("a.txt.zst", zstd(PROSE.encode())[:-9], "truncated or damaged"),
        ("a.parquet", b"PAR1 and no more", "truncated or damaged"),
        ("a.jsonl", b'{"text": "a"}\n\n{"text": "b\n', "line 3 is not JSON"),
        ("a.jsonl", b'{"text": "a"}\n{"body": "b"}\n', "line 2 has no field 'text', only ['body']"),
        ("a.jsonl", b'{"text": ["a"]}', "line 1: 'text' is ['a'], not a string"),
        ("a.jsonl", rb'{"text": "\ud83d"}', "line 1: 'text' holds half of a UTF-16 surrogate pair"),
        ("a.jsonl", b'{"text": "a"}\nsome prose', "line 2 is not a whole JSON object"),
        ("a.json", b'[{"text": "a"},\n{"text": "b"', "is not JSON (line 2"),
        ("a.json", b'[{"text": "a"}\n\n{"text": "b"}]', "line 3: Expecting ','"),
        ("a.json", b'["a"]\n["b"]', "line 2: Extra data"),
        ("a.json", b'{"data": [{"text": "a"}]}', "has no field 'text', only ['data']"),
        ("a.csv", b"id,body\n0,a\n", "has no column 'text': it starts 'id,body'"),
        ("a.csv", b"id,text\n0,a\n1,b, c\n", "line 3 has 3 cells, and the header has 2"),
        ("a.csv", b"id,text\n0,two\nlines\n", "line 3 has 1 cells"),
        ("a.csv", b'id,text\n0,"open\n1,b\n', "line 2 to 3 is not a row"),
        ("a.csv", b"text,text\na,b\n", "has 2 columns named 'text'"),
        ("a.csv", b"Text\nid,text\n0,a\n", "line 1 or line 2 could be the header"),
        ("a.csv", b'id,text\n0,"a\ncaf\xe9"\n', "line 3 has the byte 0xe9"),
        ("a.csv", b"PK\x03\x04 and so on", "is a zip archive or a spreadsheet"),
        ("a.arrow", b"ARROW1 and no more", "truncated or damaged"),
        ("a.txt.xz", lzma.compress(PROSE.encode())[:-9], "truncated or damaged"),
        ("a.txt.bz2", bz2.compress(PROSE.encode())[:-9], "truncated or damaged"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_named_and_the_old_shards_stay(tool, name, contents, phrase):
    Path("good.txt").write_text(PROSE, "utf-8")
    tool.run(f"{PREPARE} good.txt")
    Path(name).write_bytes(contents)
    tool.refuses(f"{PREPARE} good.txt {name}", f"'{name}'", phrase)


def test_a_byte_order_mark_wins_over_the_named_encoding(tool):
    Path("a.txt").write_bytes("Ā first".encode("utf-16-le"))  # Its first byte is zero.
    Path("b.txt").write_bytes("café".encode("utf-8-sig"))
    tool.run(f"{IN_ORDER} a.txt b.txt --encoding utf-16-le")
    assert read_shards("out") == byte_tokens("Ā first", "café")


def test_an_endless_line_is_refused(tool, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 1000)
    write_jsonl("a.jsonl", [{"text": "a"}, {"text": "x" * 100_000}])
    tool.refuses(f"{PREPARE} a.jsonl", "line 2 passes the limit of 1,000")


def test_there_must_be_something_to_train_on(tool):
    Path("a.txt").touch()
    tool.refuses(f"{PREPARE} a.txt", "holds no text")
    Path("a.txt").write_text("abc")
    tool.refuses(f"{PREPARE} a.txt --val-tokens 4", "has 4 tokens", "--val-tokens")
    tool.refuses(f"{PREPARE} b.txt", "'b.txt' does not exist")
    tool.refuses("prepare a.txt --tokenizer bytes -o a.txt/out", "cannot write into the folder")
