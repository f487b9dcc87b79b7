"""The C++ encoder against the `tokenizers` library, and a tokenizer's way through a run."""

import json
import shutil
from collections import Counter
from itertools import pairwise
from pathlib import Path

import pytest
import tokenizers
from harness import assert_close, encode, gpt2tool, outcome, random_texts, refused, train, write_shard, write_tokenizer

VISIBLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
SPELLING = {byte: chr(byte) for byte in VISIBLE} | {
    b: chr(256 + i) for i, b in enumerate(sorted({*range(256)} - {*VISIBLE}))
}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
LLAMA_WORDS = r"(?i:'s|'t|'ll)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^ \r\n\p{L}\p{N}]+[\r\n]*| *[\r\n]+| +(?![^ ])| +"
TEXTS = random_texts(400)


def spell(token):
    return "".join(SPELLING[byte] for byte in token)


def learn_merges(count):
    words = [
        [bytes([byte]) for byte in f" {word}".encode()] for word in " ".join(TEXTS[:40]).replace("|>", "").split(" ")
    ]
    merges = []
    for _ in range(count):
        (left, right), _ = Counter(pair for word in words for pair in pairwise(word)).most_common(1)[0]
        merges.append((left, right))
        for word in words:
            for i in range(len(word)):
                if word[i : i + 2] == [left, right]:
                    word[i : i + 2] = [left + right]
    return merges


MERGES = learn_merges(90)
TOKENS = [*(bytes([byte]) for byte in range(256)), *(left + right for left, right in MERGES), b"<|endoftext|>"]


def added(content, index, special):
    return {"id": index, "content": content, "special": special} | dict.fromkeys(
        ["single_word", "lstrip", "rstrip", "normalized"], False
    )


def spec(model=None, **changes):
    vocabulary = {spell(token): index for index, token in enumerate(TOKENS)}
    merges = [f"{spell(left)} {spell(right)}" for left, right in MERGES]
    return {
        "version": "1.0",
        "added_tokens": [added("<|endoftext|>", len(TOKENS) - 1, True)],
        "pre_tokenizer": BYTE_LEVEL,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": vocabulary, "merges": merges, **(model or {})},
        **changes,
    }


def library_ids(definition, texts, spelled=True):
    engine = tokenizers.Tokenizer.from_str(json.dumps(definition))
    if hasattr(engine, "compile"):
        return [list(each.ids) for each in engine.compile().encode_batch(texts, encode_special_tokens=spelled)]
    engine.encode_special_tokens = spelled
    return [each.ids for each in engine.encode_batch(texts)]


def after(step):
    return {"type": "Sequence", "pretokenizers": [step, BYTE_LEVEL | {"use_regex": step["type"] == "Digits"}]}


KINDS = {
    "gpt2": spec(),
    "prefix space": spec(pre_tokenizer=BYTE_LEVEL | {"add_prefix_space": True}),
    "digits": spec(pre_tokenizer=after({"type": "Digits", "individual_digits": True})),
    "own pattern": spec(
        {"ignore_merges": True, "merges": [[spell(left), spell(right)] for left, right in MERGES[::-1]]},
        pre_tokenizer=after(
            {"type": "Split", "pattern": {"Regex": LLAMA_WORDS}, "behavior": "Isolated", "invert": False}
        ),
    ),
    "added tokens": spec(
        added_tokens=[
            *spec()["added_tokens"],
            *(added(t, len(TOKENS) + i, False) for i, t in enumerate(["k b", "k bro", ".1"])),
        ]
    ),
}


@pytest.mark.parametrize("kind", KINDS)
def test_a_tokenizer_json_encodes_as_the_library_does(kind):
    Path("t.json").write_text(json.dumps(KINDS[kind]))
    texts = [*TEXTS, "quick brown quick bear 3.14"]
    assert encode("t.json", texts) == library_ids(KINDS[kind], texts)
    assert encode("t.json", texts, "--special-tokens") == library_ids(KINDS[kind], texts, spelled=False)


def test_a_bin_file_encodes_by_gpt2s_rules_even_a_megabyte_without_spaces():
    write_tokenizer("t.bin", TOKENS)
    texts = [*TEXTS, "quickbrownfoxaaaa" * 62_000]
    assert encode("t.bin", texts) == library_ids(spec(), texts)


def test_text_with_a_vocabulary_past_65536_trains_as_its_32_bit_shard_does():
    unused = [b"\xff" + index.to_bytes(3, "little") for index in range(66_000)]
    write_tokenizer("t.bin", [*unused, *TOKENS])
    text = "the quick brown fox " * 40
    Path("notes.txt").write_text(text)
    ids = [len(unused) + token for token in [len(TOKENS) - 1, *library_ids(spec(), [text])[0]]]
    write_shard("notes.bin", ids, wide=True)
    flags = f"-e gpt2:l1,c8,h1,t8,v{len(unused) + len(TOKENS)} -b 1 -x 3 -v 0 -s 0 --tokenizer t.bin -j notes.bin"
    assert_close(train(f"{flags} -i notes.txt", "cpu").losses, train(f"{flags} -i notes.bin", "cpu").losses)


ON_TEXT = f"-e gpt2:l1,c16,h2,t16,v{len(TOKENS)} -b 2 -x 4 -g 8"


@pytest.mark.parametrize("name", ["gpt2_tokenizer.bin", "tokenizer.json"])
def test_a_run_keeps_its_tokenizer_and_text_trains_as_its_shards_do(name):
    Path("notes.txt").write_text("".join(TEXTS), "utf-8")
    Path("tokenizer.json").write_text(json.dumps(spec()))
    write_tokenizer("gpt2_tokenizer.bin", TOKENS)
    gpt2tool(f"prepare notes.txt -o shards --tokenizer {name} --val-tokens 0")
    text = train(f"{ON_TEXT} -i notes.txt -j notes.txt --tokenizer {name} -n 2 -o unbroken")
    assert Path("unbroken", name).read_bytes() == Path(name).read_bytes()
    for path in ("tokenizer.json", "gpt2_tokenizer.bin"):
        Path(path).unlink()

    shards = train(f"{ON_TEXT} -i 'shards/data_*.bin' -v 0")
    assert_close(text.losses, shards.losses)
    assert text.samples == shards.samples
    shutil.copytree("unbroken", "run")
    Path("run/DONE_00000004").unlink()
    train("-o run -y 1")
    assert outcome("run") == outcome("unbroken")
    assert "token ids" not in train("generate -e run --prompt 'the quick' --max-tokens 3").err


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"model": ', ["not a byte-level BPE", "line 1"]),
        ("[" * 100_000, ["nested too deeply"]),
        (json.dumps(spec(pre_tokenizer={"type": "Whitespace"})), ["another kind"]),
        (json.dumps(spec({"merges": ["no such"]})), ["not a byte-level BPE"]),
        (json.dumps(spec({"vocab": {"a": -1}})), ["token id -1"]),
        (json.dumps(spec(normalizer={"type": "Lowercase"})), ["Lowercase", "gpt2tool prepare"]),
    ],
    ids=range(6),
)
def test_a_tokenizer_json_that_cannot_be_used(content, words):
    Path("t.json").write_text(content)
    Path("notes.txt").write_text("some text " * 100)
    refused(f"{ON_TEXT} -i notes.txt --tokenizer t.json", "'t.json'", *words)
