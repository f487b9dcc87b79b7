"""Corpora as people save them. Each must give the shards of the same text."""

import bz2
import csv
import gzip
import io
import json
import lzma
from pathlib import Path

import pyarrow
import pyarrow.feather
import pyarrow.ipc
import pyarrow.parquet
import pytest

from gpt2tool import text
from gpt2tool.prepare import json_reader
from harness import byte_tokens, prose, read_shards, write_json, write_jsonl

PREPARE = "prepare -o out --tokenizer bytes --val-tokens 0"
DOCUMENTS = ["a, b", 'she said "hi"; then|left', "two\nlines\n\n", "\ttab ", "007", "NA", "text", prose(1, 60)]
RECORDS = [{"id": index, "text": document, "tag": "x"} for index, document in enumerate(DOCUMENTS)]
TABLE = pyarrow.Table.from_pylist(RECORDS)


def as_csv(header=("id", "text", "tag"), between=(), **dialect):
    file = io.StringIO()
    rows = [row for record in RECORDS for row in (list(record.values()), *between)]
    csv.writer(file, **{"lineterminator": "\n", **dialect}).writerows([header, *rows])
    return file.getvalue()


def written(write, table=TABLE):
    file = io.BytesIO()
    write(table, file)
    return file.getvalue()


def write_arrow_stream(table, file):
    with pyarrow.ipc.new_stream(file, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)


FORMS = {
    "commas.csv": as_csv().encode(),
    "excel.CSV": ("sep=;\n" + as_csv(delimiter=";")).replace("\n", "\r\n").encode("utf-8-sig"),
    "unicode-text.tsv": as_csv(delimiter="\t").encode("utf-16"),
    "pipes.csv": as_csv(delimiter="|", quoting=csv.QUOTE_ALL).encode(),
    "title.csv": ("My texts, 2024,,\n,,\n" + as_csv(("ID", " Text ", "Tag"))).encode(),
    "empty-rows.csv": as_csv(between=([], ["", "", ""])).encode(),
    "joined.csv": as_csv(between=[("id", "text", "tag")]).encode(),
    "one-column.csv": "".join(["text\na, b\n", *('"' + d.replace('"', '""') + '"\n' for d in DOCUMENTS[1:])]).encode(),
    "array.json": json.dumps(RECORDS).encode(),
    "indented-array.json": json.dumps(RECORDS, indent=2, ensure_ascii=False).encode("utf-8-sig"),
    "strings.json": json.dumps(DOCUMENTS).encode(),
    "indented-objects.json": "\n".join(json.dumps(record, indent=2) for record in RECORDS).encode(),
    "upper-case.jsonl": "\n".join(json.dumps({"TEXT": document}) for document in DOCUMENTS).encode(),
    "upper-case.parquet": written(pyarrow.parquet.write_table, TABLE.rename_columns(["ID", "Text", "Tag"])),
    "stream.arrow": written(write_arrow_stream),
    "file.feather": written(pyarrow.feather.write_feather),
}
COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": lambda data: pyarrow.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pyarrow.compress(data, "lz4", asbytes=True),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_tokens(tool, name, monkeypatch):
    monkeypatch.setattr(text, "BLOCK_CHARACTERS", 7)
    monkeypatch.setattr(json_reader, "_START_CHARACTERS", 14)
    Path(name).write_bytes(FORMS[name])
    tool.run(f"{PREPARE} {name}")
    assert read_shards("out") == byte_tokens(*DOCUMENTS)


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_every_format_may_be_compressed(tool, suffix):
    names = ["commas.csv", "array.json", "upper-case.parquet", "stream.arrow"]
    Path("in").mkdir()
    for name in names:
        Path("in", f"{name}.{suffix}").write_bytes(COMPRESSORS[suffix](FORMS[name]))
    tool.run(f"{PREPARE} in")
    assert read_shards("out") == byte_tokens(*DOCUMENTS) * len(names)


def test_a_compressor_is_known_by_its_first_bytes_or_by_its_suffix(tool):
    skipped_frame = b"\x50\x2a\x4d\x18\x04\0\0\0\0\0\0\0"  # As pzstd writes it.
    saved = {"a.txt": gzip.compress(b"a"), "b.txt.gz": b"b", "c.txt.zst": skipped_frame + COMPRESSORS["zst"](b"c")}
    for name, contents in saved.items():
        Path(name).write_bytes(contents)
    tool.run(f"{PREPARE} {' '.join(saved)}")
    assert read_shards("out") == byte_tokens(*"abc")
    Path("d.txt").write_bytes(COMPRESSORS["lz4"](b"d"))
    tool.refuses(f"{PREPARE} d.txt", "'d.txt' is compressed with LZ4", "suffix .lz4")


def test_tables_typed_by_hand(tool):
    Path("a.csv").write_text('id, text\n0, "a, b"\n1, c,\n')
    tool.run(f"{PREPARE} a.csv")
    assert read_shards("out") == byte_tokens("a, b", "c")
    Path("a.tsv").write_text('id\ttext\n0\t"Go," she said\n')
    tool.refuses(f"{PREPARE} a.tsv", "'a.tsv' line 2 is not a row", "--no-quoting")
    tool.run(f"{PREPARE} a.tsv --no-quoting")
    assert read_shards("out") == byte_tokens('"Go," she said')


def test_a_saved_dataset_is_its_listed_files_without_the_caches(tool):
    for split in ("train", "test"):
        Path("set", split).mkdir(parents=True)
        for name in ("data-00000-of-00001.arrow", "cache-1f2e.arrow"):
            Path("set", split, name).write_bytes(FORMS["stream.arrow"])
        write_json(f"set/{split}/state.json", {"_data_files": [{"filename": "data-00000-of-00001.arrow"}]})
        write_json(f"set/{split}/dataset_info.json", {"features": {}})
    write_json("set/dataset_dict.json", {"splits": ["train", "test"]})
    assert tool.run(f"{PREPARE} set/train").err == "fields that are not used: 'id', 'tag'\n"
    assert read_shards("out") == byte_tokens(*DOCUMENTS)
    tool.refuses(f"{PREPARE} set", "all 8 training document(s) are also in a validation or test split")


def test_strays_in_a_folder_are_named_and_skipped(tool):
    Path("in").mkdir()
    write_jsonl("in/corpus.jsonl", RECORDS)
    Path("in/README.md").write_text("About this set")
    Path("in/info.json").write_text(json.dumps({"rows": 8}, indent=2))
    Path("in/index.csv").write_bytes(b"file,author\ncorpus.jsonl,Ren\xe9\n")
    errors = tool.run(f"{PREPARE} in").err
    assert read_shards("out") == byte_tokens(*DOCUMENTS)
    assert [name for name in ("README.md", "info.json", "index.csv") if f"'in/{name}'" not in errors] == []
    tool.refuses(f"{PREPARE} in in/info.json", "'in/info.json' record 1 has no field 'text'")
    tool.refuses(f"{PREPARE} in --field body --skip-bad", "error: ", "--field")


def test_null_is_an_empty_document(tool):
    write_jsonl("a.jsonl", [{"text": "a"}, {"text": None}, {"text": ""}])
    pyarrow.parquet.write_table(pyarrow.table({"text": [None, "b"]}), "b.parquet")
    Path("c.csv").write_text("id,text\n0,\n1,c\n")
    assert "left out 4 empty document(s)" in tool.run(f"{PREPARE} a.jsonl b.parquet c.csv").err
    assert read_shards("out") == byte_tokens(*"abc")


NOT_UTF8 = pyarrow.table({"text": pyarrow.array([b"one", b"caf\xe9", b"two"]).view(pyarrow.string())})


@pytest.mark.parametrize(
    ("name", "contents"),
    [
        *(
            ("a.jsonl", b'{"text": "one"}\n' + line + b'\n{"text": "two"}\n')
            for line in (
                rb'{"text": "cut \ud83d"}',
                b'{"text": "a"}{"text": "b"}',
                b'{"text": "caf\xe9"}',
                b"\0\0\0",
                b'{"text": [1]}',
                b'{"body": "b"}',
            )
        ),
        ("a.jsonl", b'{"meta": 1}\n{"text": "one"}\n{"text": "two"}'),
        ("a.json", b'["one", 12, "two"]'),
        ("a.csv", b'id,text\n0,one\n1,"a"b\n2,two\n'),
        ("a.csv", b"id,text\n0,one\n1,a,b\n2,two\n"),
        ("a.csv", b"id,text\n0,one\n1,caf\xe9\n2,two\n"),
        ("a.arrow", written(write_arrow_stream, NOT_UTF8)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_record_stops_the_command_or_is_counted(tool, name, contents):
    Path(name).write_bytes(contents)
    tool.refuses(f"{PREPARE} {name}", f"'{name}'", "--skip-bad")
    assert "left out 1 record(s)" in tool.run(f"{PREPARE} {name} --skip-bad").err
    assert read_shards("out") == byte_tokens("one", "two")


def test_a_bad_text_file_is_left_out_whole(tool):
    Path("a.txt").write_bytes(b"x " * 100_000 + b"\xe9")
    Path("b.txt").write_text("good")
    assert "left out 1 record(s)" in tool.run(f"{PREPARE} a.txt b.txt --skip-bad").err
    assert read_shards("out") == byte_tokens("good")


def test_an_endless_element_is_refused(tool, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_CHARACTERS", 1000)
    write_json("a.json", ["a", "x" * 200_000])
    tool.refuses(f"{PREPARE} a.json", "passes the limit of 1,000")
