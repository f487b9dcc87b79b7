"""Whatever a tokenizer.json holds, the trainer gives the ids of the `tokenizers` library, or refuses."""

import json
import random
from pathlib import Path

import pytest
import tokenizers
from harness import encode, outcome, refused, train
from state_format import read_state, write_state
from test_tokenizers import BYTE_LEVEL, TEXTS, TOKENS, added, after, library_ids, spec

# Marks in and out of order, singletons, exclusions from composition, jamo, and compatibility forms.
SCRAPS = [
    *"eas <>\n\u0301\u0323\u0307\u0338\u0344é\u1e69\u212b\u0958\u1100\u1161\u11a7\u11a8가ﬁ²\xa0ｶﾞ\ufdfa🩷",
    "<|endoftext|>",
]
RNG = random.Random(1)
UNNORMALIZED = ["".join(RNG.choices(SCRAPS, k=RNG.randrange(12))) for _ in range(1500)]
QWEN_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def split(regex):
    return after({"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False})


def forms(*names):
    return {"type": "Sequence", "normalizers": [{"type": name} for name in names]}


def literals(*tokens):
    """Each is a name, and whether it is matched in the normalized text."""
    more = [added(name, len(TOKENS) + i, False) | {"normalized": late} for i, (name, late) in enumerate(tokens)]
    return [*spec()["added_tokens"], *more]


def assert_same_ids(definition, texts):
    Path("t.json").write_text(json.dumps(definition))
    assert encode("t.json", texts) == library_ids(definition, texts)
    assert encode("t.json", texts, "--special-tokens") == library_ids(definition, texts, spelled=False)


@pytest.mark.parametrize("names", ["NFC", "NFD", "NFKC", "NFKD", "NFKD NFC", "NFKC NFD"])
def test_unicode_normalizers(names):
    assert_same_ids(spec(normalizer=forms(*names.split())), UNNORMALIZED)


def test_added_tokens_are_matched_before_and_after_the_normalizer():
    tokens = literals(("ae\u0301", True), ("s\u0307", False), ("sea", True), ("a<", False), ("oftex", False))
    for normalizer in forms("NFC"), None:
        assert_same_ids(spec(normalizer=normalizer, added_tokens=tokens), [*UNNORMALIZED, "sea<", "aé ae\u0301"])


def test_an_added_token_does_not_take_the_place_of_the_same_bytes_in_a_word():
    prefixed = spec(pre_tokenizer=BYTE_LEVEL | {"add_prefix_space": True}, added_tokens=literals((" ", True)))
    assert_same_ids(prefixed, TEXTS)
    assert_same_ids(spec(added_tokens=[*spec()["added_tokens"], added("é", 0xE9, False)]), ["é 首"])


@pytest.mark.parametrize("regex", [QWEN_WORDS, r"\d{1,3}|\S\s|[\]\\s-]+|\\s"])
def test_white_space_in_a_regex_is_the_librarys(regex):
    # These merge U+180E with its neighbours, so that a cut beside it shows.
    definition = spec(pre_tokenizer=split(regex))
    for left, right in ("!", "á"), ("İ", "Ġ"):
        definition["model"]["vocab"][left + right] = len(definition["model"]["vocab"])
        definition["model"]["merges"].append(f"{left} {right}")
    assert_same_ids(definition, [*TEXTS, "!\u180e !\\s]"])


def test_a_file_as_the_library_saves_it():
    definition = spec(normalizer=forms("NFC"), pre_tokenizer=BYTE_LEVEL | {"add_prefix_space": True})
    assert_same_ids(json.loads(tokenizers.Tokenizer.from_str(json.dumps(definition)).to_str()), TEXTS + UNNORMALIZED)


def test_a_run_of_the_first_release_goes_on_with_the_ids_that_it_had():
    """That release passed over the normalizer, and recorded no order.split_rule."""
    Path("t.json").write_text(json.dumps(spec()))
    Path("notes.txt").write_text("".join(UNNORMALIZED), "utf-8")
    flags = "-e gpt2:l1,c8,h1,t8 -i notes.txt --tokenizer t.json -m 1 -s 0 -v 1"
    train(f"{flags} -x 4 -o whole")
    train(f"{flags} -x 2 -o run")
    Path("run/tokenizer.json").write_text(json.dumps(spec(normalizer=forms("NFC"))))
    entries, ranges = read_state("run/state_00000002_00000.bin")
    write_state("run/state_00000002_00000.bin", [entry for entry in entries if entry[0] != "order.split_rule"], ranges)
    for steps in 3, 4:
        train(f"-o run -y 1 -x {steps}")
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize(
    ("changes", "text", "words"),
    [
        *(
            ({"pre_tokenizer": split(regex)}, "", ["regex"])
            for regex in [r"\w+", r"\s+$", r"\p{Han}", r"[^(\s|[.,])]+", r"[a-z&&[^b]]", r"\d{1,3}+", "a{,2}", r"\d*"]
        ),
        ({"pre_tokenizer": {"type": "Sequence", "pretokenizers": [BYTE_LEVEL, {"type": "Digits"}]}}, "", ["after"]),
        ({"added_tokens": [*spec()["added_tokens"], added("zz", len(TOKENS) + 1, False)]}, "", ["added token"]),
        ({}, "\n\U0003fff0", ["notes.txt", "line 2", "U+3FFF0"]),
        ({"normalizer": forms("NFC")}, "\u0301\u0323" * 100_000, ["notes.txt", "1000 combining marks"]),
    ],
    ids=range(12),
)
def test_what_might_give_other_ids_is_refused(changes, text, words):
    Path("t.json").write_text(json.dumps(spec(**changes)))
    Path("notes.txt").write_text("some text " * 100 + text, "utf-8")
    refused("-e gpt2:l1,c8,h1,t8,v400 -i notes.txt --tokenizer t.json", "gpt2tool prepare", *words)
