"""Which tokenizers work, what they give, and which file is left for the trainer."""

from pathlib import Path

import pytest

from gpt2tool.prepare import encoder
from harness import (
    EOT,
    added_token,
    byte_characters,
    byte_tokens,
    encode_whole,
    header,
    prose,
    read_shards,
    train_tokenizer,
    write_json,
)

TEXT = prose(3, 3000)


def prepared(tool, spec, text=TEXT):
    write_json("t.json", spec)
    Path("a.txt").write_text(text, "utf-8")
    tool.run("prepare a.txt -o out --tokenizer t.json")
    return read_shards("out")


def with_prefix_space(spec):
    spec["pre_tokenizer"]["add_prefix_space"] = True


def with_merges_across_spaces(spec):
    spec["pre_tokenizer"]["use_regex"] = False
    for left in "egn":
        spec["model"]["vocab"][left + "Ġ"] = len(spec["model"]["vocab"])
        spec["model"]["merges"].insert(0, [left, "Ġ"])


def with_merges_out_of_order(spec):
    spec["model"]["merges"].reverse()


def with_a_normalizer(spec):
    spec["normalizer"] = {"type": "NFD"}


def with_an_added_word(spec):
    spec["added_tokens"].append(added_token("1234, ", 297, special=False))


@pytest.mark.parametrize(
    "change",
    [
        None,
        with_prefix_space,
        with_merges_across_spaces,
        with_merges_out_of_order,
        with_a_normalizer,
        with_an_added_word,
    ],
)
def test_cutting_a_document_changes_no_token_and_the_saved_tokenizer_is_exact(tool, spec, change, monkeypatch):
    monkeypatch.setattr(encoder, "PIECE_CHARACTERS", 100)
    monkeypatch.setattr(encoder, "BATCH_CHARACTERS", 1000)
    if change:
        change(spec)
    expected = [296, *encode_whole(spec, TEXT)]
    assert prepared(tool, spec) == expected
    (saved,) = Path("out").glob("*tokenizer*")
    assert saved.name == ("tokenizer.json" if change else "gpt2_tokenizer.bin")
    tool.run(f"prepare a.txt -o again --tokenizer {saved}")
    assert read_shards("again") == expected


def test_text_without_spaces_is_cut_and_nothing_is_lost(tool, monkeypatch):
    monkeypatch.setattr(encoder, "PIECE_CHARACTERS", 100)
    monkeypatch.setattr(encoder, "MAX_PIECE_CHARACTERS", 1000)
    text = "日本語abc" * 2000
    Path("a.txt").write_text(text, "utf-8")
    tool.run("prepare a.txt -o out --tokenizer bytes")
    assert read_shards("out") == byte_tokens(text)


@pytest.mark.parametrize(
    "text", ["x" + "a" * 9000, "thereking" * 1000, "日本語abc" * 2000], ids=["a", "words", "mixed"]
)
def test_a_cut_inside_a_word_changes_no_token(tool, spec, text, monkeypatch):
    monkeypatch.setattr(encoder, "PIECE_CHARACTERS", 100)
    monkeypatch.setattr(encoder, "MAX_PIECE_CHARACTERS", 1002)
    assert prepared(tool, spec, text) == [296, *encode_whole(spec, text)]
    with_prefix_space(spec)
    tool.refuses(f"prepare a.txt -o other --tokenizer {write_json('t.json', spec)}", "'a.txt' runs for 1,002 char")


def test_the_tokenizer_file_is_llm_c_s(tool, spec):
    prepared(tool, spec)
    byte_of = {character: byte for byte, character in byte_characters().items()}
    tokens = [bytes(map(byte_of.get, token)) for token in spec["model"]["vocab"]]
    expected = header(20240328, 2, 297, 296) + b"".join(bytes([len(token)]) + token for token in tokens)
    assert Path("out/gpt2_tokenizer.bin").read_bytes() == expected


@pytest.mark.parametrize("special", [True, False])
def test_a_literal_end_of_text_stays_text(tool, spec, special):
    spec["added_tokens"][0]["special"] = special
    text = f"one{EOT}two {EOT}"
    assert prepared(tool, spec, text) == [296, *encode_whole({**spec, "added_tokens": []}, text)]
    assert read_shards("out").count(296) == 1


def test_a_file_s_truncation_and_dropout_are_ignored(tool, spec):
    expected = [296, *encode_whole(spec, TEXT)]
    spec["truncation"] = {"direction": "Right", "max_length": 8, "strategy": "LongestFirst", "stride": 0}
    spec["model"]["dropout"] = 0.5
    assert prepared(tool, spec) == expected


@pytest.mark.parametrize(("names", "end_of_text"), [(["<s>", "</s>", "<pad>"], 297), (["<pad>"], 297), ([], 296)])
def test_end_of_text_is_found_by_name_or_added(tool, spec, names, end_of_text):
    del spec["model"]["vocab"][EOT]
    spec["added_tokens"] = [added_token(name, 296 + index) for index, name in enumerate(names)]
    assert prepared(tool, spec) == [end_of_text, *encode_whole(spec, TEXT)]


def test_a_special_end_of_text_wins_over_an_ordinary_token_as_in_roberta(tool, spec):
    spec["added_tokens"] = [added_token("</s>", 297)]
    assert prepared(tool, spec, "#") == [297, spec["model"]["vocab"]["#"]]


def test_a_literal_end_of_text_is_counted_and_can_be_made_real(tool, spec, monkeypatch):
    monkeypatch.setattr(encoder, "PIECE_CHARACTERS", 100)
    monkeypatch.setattr(encoder, "MAX_PIECE_CHARACTERS", 1000)
    documents = [prose(seed, 40) for seed in range(300)]
    Path("a.txt").write_text(EOT.join(documents), "utf-8")
    command = f"prepare a.txt -o out --val-tokens 0 --tokenizer {write_json('t.json', spec)}"
    assert f"holds 299 {EOT}, encoded as ordinary text; --special-tokens" in tool.run(command).err
    assert tool.run(f"{command} --special-tokens").err == ""
    assert read_shards("out") == [token for text in documents for token in (296, *encode_whole(spec, text))]
    Path("a.txt").write_text(EOT.join("日" * 2000), "utf-8")  # With no space in it, every cut is inside a word.
    tool.run("prepare a.txt -o bytes --tokenizer bytes --special-tokens --val-tokens 0")
    assert read_shards("bytes") == byte_tokens(*"日" * 2000)


def test_a_vocabulary_past_16_bits_gets_32_bit_shards(tool, spec):
    vocabulary = spec["model"]["vocab"]
    del vocabulary[EOT]
    vocabulary |= {f"#{index}#": index for index in range(296, 65535)} | {EOT: 65535}
    spec["added_tokens"] = [added_token(EOT, 65535)]
    assert prepared(tool, spec, "#") == [65535, vocabulary["#"]]
    vocabulary["##"] = 65536
    spec["model"]["merges"].append(["#", "#"])
    Path("a.txt").write_text("##" * 9)
    tool.run(f"prepare a.txt -o wide --tokenizer {write_json('t.json', spec)} --shard-tokens 4")
    assert read_shards("wide", id_bytes=4) == [65535] + [65536] * 9
    vocabulary["one-too-many"] = 1 << 20
    tool.refuses(f"prepare a.txt -o more --tokenizer {write_json('t.json', spec)}", "1,048,577 tokens", "1,048,576")


def test_a_byte_without_a_token_is_never_dropped_silently(tool, spec):
    spec["model"]["vocab"]["unused"] = spec["model"]["vocab"].pop("~")
    assert len(prepared(tool, spec, "xyz")) == 4
    Path("a.txt").write_text("x~z")
    tool.refuses("prepare a.txt -o out --tokenizer t.json", "'a.txt' has the byte 0x7e")


def test_the_default_is_the_trainer_s_and_another_is_never_overwritten(tool, spec):
    expected = prepared(tool, spec)
    write_json("other.json", train_tokenizer(merges=5))
    tool.refuses("prepare a.txt -o out --tokenizer other.json", "'out/gpt2_tokenizer.bin' is another tokenizer")
    Path("out/gpt2_tokenizer.bin").rename("gpt2_tokenizer.bin")
    tool.run("prepare a.txt -o again")
    assert read_shards("again") == expected


@pytest.mark.parametrize(
    ("name", "contents", "phrase"),
    [
        ("t.json", b'{"model": {"type": "WordPiece", "vocab": {}}}', "is WordPiece"),
        ("t.json", b'{"model": {"type": "BPE", "vocab": {}, "merges": []}}', "is BPE over characters"),
        ("t.json", b'{"n_layer": 12}', "is not a tokenizer.json"),
        ("t.json", b"<html>", "is not JSON"),
        ("t.bin", header(20240328, 2, 3, 2) + b"\1a\5bc", "damaged at token 1 of 3"),
        ("t.bin", header(20240328, 2, 3, 3), "unusable header"),
        ("t.bin", header(20240520, 1), "is a token shard file"),
        ("t.bin", None, "does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unusable_tokenizer_is_named(tool, name, contents, phrase):
    Path("a.txt").write_text("text")
    if contents:
        Path(name).write_bytes(contents)
    tool.refuses(f"prepare a.txt -o out --tokenizer {name}", f"'{name}'", phrase)
