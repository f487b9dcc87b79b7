"""Held-out data stays out of training, whether the corpus is text, a table, instruction records or token ids."""

import json
import random
import re
import subprocess
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

from gpt2tool.formats.tokenizer_file import read_tokenizer
from gpt2tool.prepare import encoder, own_files, spool
from harness import EOT, byte_tokens, prose, read_masked_rows, read_shard, start_tool, write_json, write_jsonl

PREPARE = "prepare -o out --tokenizer bytes"
# For each mode: its suffix, its flags, and its file of these documents.
MODES = {
    "text": (".txt", "--special-tokens", lambda texts: EOT.join(texts).encode()),
    "table": (".csv", "", lambda texts: "\n".join(["text", *texts]).encode()),
    "records": (
        ".jsonl",
        "--seq-len 48",
        lambda texts: "\n".join(json.dumps({"prompt": text[:2], "completion": text[2:]}) for text in texts).encode(),
    ),
    "ids": (".bin", "", lambda texts: np.array(byte_tokens(*texts), "<u2").tobytes()),
}
TOPICS = [f"topic {topic} item {item:02d}" for topic in range(10) for item in range(20)]


class Corpus:
    def __init__(self, tool, mode):
        self.suffix, self._flags, self._contents = MODES[mode]
        self._tool = tool

    def write(self, stem, texts):
        path = Path(stem + self.suffix)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(self._contents(texts))
        return path

    def prepare(self, arguments):
        return self._tool.run(f"{PREPARE} {self._flags} {arguments}")

    def refuses(self, arguments, *phrases):
        self._tool.refuses(f"{PREPARE} {self._flags} {arguments}", *phrases)


@pytest.fixture(params=MODES)
def corpus(request, tool, monkeypatch):
    monkeypatch.setattr(spool, "FILE_TOKENS", 100)
    return Corpus(tool, request.param)


def documents(split):
    ids = []
    for path in sorted(Path("out").glob(f"data_{split}_*.bin")):
        is_masked = np.fromfile(path, "<i4", 1)[0] == 20261226
        ids += [token for row in read_masked_rows(path) for token, _ in row] if is_masked else read_shard(path)
    return sorted(filter(None, "".join("¶" if token == 256 else chr(token) for token in ids).split("¶")))


def test_named_splits_go_where_their_names_say(corpus):
    train, val, test = (corpus.write(f"set/{name}", TOPICS[at::3]) for at, name in enumerate(["train", "dev", "test"]))
    printed = corpus.prepare("set").out
    assert (documents("train"), documents("val")) == (TOPICS[0::3], TOPICS[1::3])
    assert f"training: '{train}'\nvalidation: '{val}'\ntest, left out: '{test}'\ntrainer flags:" in printed

    assert "the rest is left out" in corpus.prepare("set --val-tokens 100").out
    assert documents("train") == TOPICS[0::3]
    assert set(documents("val")) < set(TOPICS[1::3])
    assert 5 <= len(documents("val")) <= 7
    assert "-v 0" in corpus.prepare("set --val-tokens 0").out
    assert (documents("train"), documents("val")) == (TOPICS[0::3], [])

    corpus.prepare(f"{train} {test}")
    assert sorted(documents("train") + documents("val")) == TOPICS[0::3]
    corpus.prepare("set --ignore-split-names")
    assert sorted(documents("train") + documents("val")) == TOPICS


def test_a_held_out_split_is_trained_on_only_if_it_is_named_alone(corpus):
    val, test = corpus.write("both/val", TOPICS[:10]), corpus.write("both/test", TOPICS[10:20])
    corpus.write("only/test/train", TOPICS[10:20])
    for alone in (test, "only/test"):
        corpus.prepare(alone)
        assert (len(documents("val")), sorted(documents("train") + documents("val"))) == (1, TOPICS[10:20])
    for inputs in ("both", f"{val} {test}", "only"):
        corpus.refuses(inputs, "every file is named as a validation or test split", "--ignore-split-names")


def test_a_held_out_document_is_left_out_of_the_training_file(corpus):
    for name, texts in {"train": TOPICS[:30] + TOPICS[:5], "val": TOPICS[:2], "test": TOPICS[28:40]}.items():
        corpus.write(f"set/{name}", texts)
    assert re.search(r"left out 6 training \w+\(s\) that a validation or test split has", corpus.prepare("set").err)
    assert (documents("train"), documents("val")) == (sorted(TOPICS[2:28] + TOPICS[2:5]), TOPICS[:2])
    corpus.write("set/train", TOPICS[:2])
    corpus.refuses("set", "all 2 training", "none to train on")


def test_validation_is_drawn_from_everywhere_in_any_order(corpus):
    assert "validation: 20 of 200 " in corpus.prepare(corpus.write("a", TOPICS)).out
    drawn, shard = documents("val"), Path("out/data_val_000000.bin").read_bytes()
    assert sorted(drawn + documents("train")) == TOPICS
    assert len({text[:7] for text in drawn}) >= 7
    assert {text[:7] for text in documents("train")} == {text[:7] for text in TOPICS}

    shuffled = random.Random(1).sample(TOPICS, len(TOPICS))
    corpus.prepare(f"{corpus.write('c', shuffled[:70])} {corpus.write('b', shuffled[70:])}")
    assert Path("out/data_val_000000.bin").read_bytes() == shard
    corpus.prepare(f"a{corpus.suffix} --val-tokens 1000")
    assert set(drawn) < set(documents("val"))
    corpus.refuses(f"a{corpus.suffix} --val-tokens 3400", "takes all 200", "--val-tokens")


def test_equal_documents_fall_on_one_side(corpus):
    corpus.prepare(corpus.write("a", TOPICS[:50] * 3))
    assert list(Counter(documents("val")).values()) == [3] * 5
    assert documents("train") == sorted([text for text in TOPICS[:50] if text not in documents("val")] * 3)


@pytest.mark.parametrize("seed", range(4))
def test_a_tiny_or_lopsided_corpus_mostly_trains(corpus, seed):
    small, large = f"small {seed}", f"{seed} is by far the larger of the two"
    for texts in ([small, large], [small, *[large] * 200]):
        corpus.prepare(corpus.write("a", texts))
        assert (documents("val"), documents("train")) == ([small], texts[1:])


def test_copies_of_one_short_document_all_train(corpus):
    assert "validation: none" in corpus.prepare(corpus.write("a", ["only one"] * 300)).out
    assert (documents("val"), documents("train")) == ([], ["only one"] * 300)


def test_many_copies_validate_only_where_they_are_the_rule(corpus):
    corpus.prepare(corpus.write("a", TOPICS[:5] * 100))
    assert list(Counter(documents("val")).values()) == [100]
    drawn = documents("val")[0]
    corpus.prepare(corpus.write("a", TOPICS[:100] + [drawn] * 50))
    assert drawn not in documents("val")
    assert len(documents("val")) == 10


def test_a_long_text_gives_its_start(tool):
    books = [" ".join(f"{name}{word}" for word in range(1000, 5000))[:-1] + "." for name in "xyz"]
    for name, book in zip("abc", books, strict=True):
        Path(f"{name}.txt").write_text(book)
    assert "validation: the start of 1 long text(s)" in tool.run(f"{PREPARE} a.txt").out
    assert read_shard("out/data_val_000000.bin") == byte_tokens(books[0])[:2400]
    assert read_shard("out/data_train_000001.bin") == byte_tokens(books[0])[2400:]
    tool.run(f"{PREPARE} a.txt b.txt c.txt")
    assert documents("val") == [book[:2399] for book in books]
    assert documents("train") == sorted(book[2399:] for book in books)


@pytest.mark.parametrize(
    ("name", "split"),
    [
        *((f"{word}.txt", "val") for word in ("validation", "valid", "dev", "val", "Val", "wiki.valid", "my val2")),
        *((f"{word}.txt", None) for word in ("test", "testing", "eval", "evaluation", "test-00000-of-00002")),
        *((f"{word}.txt", "train") for word in ("training", "contest", "interval", "devices")),
        ("en/valid_set/1/a.txt", "val"),
        ("test/training_dogs.txt", None),
        ("train/test_cases.txt", "train"),
        ("train/test.txt", None),
        ("train_test_split/train.txt", "train"),
        ("test_io.py", "train"),
    ],
)
def test_the_spellings_of_splits(tool, name, split):
    for path, text in {Path("dev/test/plain.txt"): "plain", Path("dev/test", name): "named"}.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    tool.run(f"{PREPARE} dev/test --include '*'" + " --val-tokens 0" * (split != "val"))
    assert [side for side in ("train", "val") if "named" in documents(side)] == [split] * bool(split)


def test_folders_outweigh_the_files_in_them_however_they_are_given(tool):
    names = ["set/train/en/test_cases.txt", "set/val/en/train.txt", "set/test/en/a.txt"]
    for name in names:
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(name)
    for inputs in ("set", "set/train set/val set/test", " ".join(names)):
        tool.run(f"{PREPARE} {inputs}")
        assert (documents("train"), documents("val")) == (names[:1], names[1:2])


def test_a_folder_on_the_way_to_an_input_is_a_split_only_beside_another(tool):
    names = ["dev/data/a.txt", "my-test/b.txt", "set/test/c.txt", "set/train/d.txt", "x_eval/e.txt", "x_train/f.txt"]
    for name in names:
        Path(name).parent.mkdir(parents=True)
        Path(name).write_text(Path(name).stem)
    for chosen, trained in [(names[:1] + names[2:3], "a"), (names[1:2] + names[3:4], "bd"), (names[4:], "f")]:
        tool.run(f"{PREPARE} {' '.join(chosen)} --val-tokens 0")
        assert documents("train") == [*trained]


def test_a_record_may_name_its_own_split(tool):
    splits = {"a": "train", "b": "TEST", "c": "validation", "d": None, "e": "unsupervised"}
    write_jsonl("all.jsonl", [{"text": text, "split": split} for text, split in splits.items()])
    tool.run(f"{PREPARE} all.jsonl")
    assert (documents("train"), documents("val")) == ([*"ade"], ["c"])
    tool.run(f"{PREPARE} all.jsonl --ignore-field split --val-tokens 0")
    assert documents("train") == [*"abcde"]
    write_jsonl("all.jsonl", [{"text": "a", "split": "test"}])
    tool.refuses(f"{PREPARE} all.jsonl", "every document is in a validation or test split")


def test_a_test_file_needs_no_answers_and_white_space_hides_no_copy(tool):
    write_jsonl("train.jsonl", [{"text": text} for text in ("one", "two words")])
    Path("test.csv").write_text("id,question\n1,one\n")
    Path("test.jsonl").write_text("not JSON\n")
    Path("test.txt").write_bytes(b"two\r\nwords\r\n")
    tool.run(f"{PREPARE} train.jsonl test.csv test.jsonl test.txt --val-tokens 0")
    assert documents("train") == ["one"]


def test_another_tokenizer_validates_on_the_same_documents(tool, spec):
    texts = [f"{number:03d}" + " the king" * 3 for number in range(100)]
    write_jsonl("a.jsonl", [{"text": text} for text in texts])
    tool.run(f"{PREPARE} a.jsonl")
    tool.run(f"prepare a.jsonl -o bpe --tokenizer {write_json('t.json', spec)}")
    table = read_tokenizer(Path("bpe/gpt2_tokenizer.bin"))[0]
    drawn = b"".join(table[token] for token in read_shard("bpe/data_val_000000.bin")).decode().split(EOT)[1:]
    assert sorted(drawn) == documents("val")


def test_a_pipe_is_split_as_a_file_is(tool):
    write_jsonl("a.jsonl", [{"text": text} for text in TOPICS[:100]])
    lines = write_jsonl(Path("b.jsonl"), [{"text": text} for text in TOPICS[100:]]).read_bytes()
    tool.run(f"{PREPARE} a.jsonl b.jsonl")
    drawn = documents("val")
    process = start_tool(*f"{PREPARE} a.jsonl /dev/stdin --format jsonl".split(), stdin=subprocess.PIPE)
    assert b"training: 'a.jsonl', '/dev/stdin'" in process.communicate(lines)[0]
    assert documents("val") == drawn


def test_memory_does_not_grow_with_the_number_of_documents(tool, monkeypatch):
    monkeypatch.setattr(encoder, "BATCH_PIECES", 50)
    monkeypatch.setattr(own_files, "SPANS_IN_A_WRITE", 50)
    monkeypatch.setattr("gpt2tool.text.BLOCK_CHARACTERS", 1000)

    def peak(count):
        for name in ("train", "test"):
            write_jsonl(f"{name}.jsonl", ({"text": f"{name} {number}"} for number in range(count)))
        tracemalloc.start()
        tool.run(f"{PREPARE} train.jsonl test.jsonl")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(10)
    assert peak(4000) - peak(500) < 7000 * 16  # Less than a key and a size for each further document.


def test_a_tokenizer_learns_nothing_from_held_out_files(tool):
    Path("train.txt").write_text(prose(1, 50), "utf-8")
    Path("val.txt").write_text("qq " * 500)
    Path("test.txt").write_text("zz " * 500)
    assert "'val.txt', 'test.txt'" in tool.run("tokenizer . --vocab 270 -o t.bin").err
    assert {b"qq", b"zz"}.isdisjoint(read_tokenizer(Path("t.bin"))[0])
