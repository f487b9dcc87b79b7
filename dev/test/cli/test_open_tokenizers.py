"""The tokenizers of SmolLM2, Qwen, Llama and Mistral: their ids, their BOS, and vocabularies past 16 bits."""

import json
import random
import re
from pathlib import Path

import numpy as np
import pytest
import tokenizers
from harness import ROOT, encode, gpt2tool, refused, train
from open_models import (
    FAMILIES,
    PREPEND,
    byte_fallback,
    metaspace,
    output_lines,
    read_records,
    write_folder,
    write_jsonl,
)
from test_tokenizer_parity import assert_same_ids
from test_tokenizers import TEXTS, library_ids, spec

RNG = random.Random(3)
SCRAPS = [
    *"  ▁ae\n🦙京\u0301",
    "the",
    "12345",
    "<s>",
    "</s>",
    "<0x41>",
    "<|im_end|>",
    "<|eot_id|>",
    "<think>",
    "<x>",
    "<y>",
]
MORE_TEXTS = [*TEXTS, *("".join(RNG.choices(SCRAPS, k=RNG.randrange(9))) for _ in range(800))]
LITERALS = [("<x>", False), ("<y>", True)]
MODEL = "-e gpt2:l1,c16,h2,t32 -b 2 -t 32 -s 0"
HELLASWAG = ROOT / "dev/test/fixtures/hellaswag_v2"


@pytest.mark.parametrize("family", ["smollm2", "qwen3", "llama3", "llama2", "mistral"])
def test_ids_bos_and_bytes(family):
    write_folder(family)
    definition = FAMILIES[family][0]
    with_bos = library_ids(definition, MORE_TEXTS)
    assert encode(family, MORE_TEXTS, "--prompt") == [ids or [definition["added_tokens"][0]["id"]] for ids in with_bos]
    assert_same_ids(definition | {"post_processor": None}, MORE_TEXTS)
    texts = [f"a{text}" for text in TEXTS]
    decoded = [bytes.fromhex(line).decode() for line in output_lines(family, texts, "--decode")]
    assert decoded == [" " * ("byte_fallback" in definition["model"]) + text for text in texts] or family == "qwen3"


@pytest.mark.parametrize(
    "changes",
    [
        {"normalizer": PREPEND},
        {"normalizer": PREPEND, "more_merges": [("e", "▁")]},
        {"normalizer": PREPEND, "pre_tokenizer": metaspace("first")},
        *(
            {"pre_tokenizer": metaspace(scheme, cuts)}
            for scheme in ("first", "always", "never")
            for cuts in (False, True)
        ),
    ],
)
def test_each_way_to_mark_spaces(changes):
    assert_same_ids(byte_fallback(LITERALS, **changes) | {"post_processor": None}, MORE_TEXTS)


def test_a_folder_as_the_installed_library_saves_it():
    write_folder("mistral")
    before = encode("mistral", MORE_TEXTS, "--prompt")
    Path("mistral/tokenizer.json").write_text(tokenizers.Tokenizer.from_file("mistral/tokenizer.json").to_str())
    assert encode("mistral", MORE_TEXTS, "--prompt") == before


@pytest.mark.parametrize("family", ["qwen3", "llama3", "llama2", "mistral"])
def test_shards_and_plain_text_frame_a_long_document_alike(family):
    ids, (definition, _, bos, *_) = write_folder(family), FAMILIES[family]
    text = " ".join(TEXTS).replace("\r", "").replace("\x1c", "").replace("\x0b", "")
    assert len(text) > 1 << 14  # Where `prepare` cuts a text into pieces.
    Path("a.txt").write_text(text)
    gpt2tool(f"prepare a.txt --tokenizer {family} --val-tokens 0 -o data")
    (own,) = library_ids(definition, [text])
    want = [*own, ids.get("</s>") or ids["<|end_of_text|>"]] if bos else [ids["<|endoftext|>"], *own]
    assert np.fromfile("data/data_train_000001.bin", "<u2", offset=1024).tolist() == want
    train(f"{MODEL} -i data -x 1 -v 0 -o run")
    assert train("eval -e run -i a.txt").out == train("eval -e run -i data").out


def test_exactly_one_bos_where_the_text_spells_it():
    ids = write_folder("llama3")
    bos, eos, a = ids["<|begin_of_text|>"], ids["<|end_of_text|>"], ord("a")
    assert encode("llama3", ["<|begin_of_text|>a", "a"], "--prompt", "--special-tokens") == [[bos, a]] * 2
    Path("a.txt").write_text("<|begin_of_text|>a<|end_of_text|>")
    gpt2tool("prepare a.txt --tokenizer llama3 --special-tokens --val-tokens 0 -o text")
    assert np.fromfile("text/data_train_000001.bin", "<u2", offset=1024).tolist() == [bos, a, eos]
    write_jsonl("a.jsonl", [{"prompt": prompt, "completion": "b"} for prompt in ("a", "<|begin_of_text|>a")])
    gpt2tool("prepare a.jsonl --tokenizer llama3 --special-tokens --val-tokens 0 --seq-len 8 -o masked")
    answer = [ord("b"), ids["<|eot_id|>"]]
    assert read_records("masked/data_train_000001.bin") == [([bos, a, *answer], answer)] * 2


def write_wide_tokenizer():
    """Its ordinary tokens come after 65,536 that no text reaches."""
    vocabulary = {f"unused{index}": index for index in range(1 << 16)}
    definition = spec()
    vocabulary |= {name: index + (1 << 16) for name, index in definition["model"]["vocab"].items()}
    definition["model"]["vocab"] = vocabulary
    definition["added_tokens"][0]["id"] += 1 << 16
    Path("t.json").write_text(json.dumps(definition))
    return definition


def test_hellaswag_past_16_bits():
    definition = write_wide_tokenizer()
    gpt2tool(f"prepare hellaswag --from {HELLASWAG / 'records.jsonl'} --tokenizer t.json -o h")
    assert Path("h/hellaswag_val.bin").read_bytes() == (HELLASWAG / "hellaswag_val.bin").read_bytes()
    write_jsonl("a.jsonl", [{"prompt": "the fox", "completion": " is quick"}] * 2)
    gpt2tool("prepare a.jsonl --tokenizer t.json --seq-len 32 --val-tokens 0 -o data")
    assert read_records("data/data_train_000001.bin")[0][1][:-1] == library_ids(definition, [" is quick"])[0]
    # More embedding rows than tokens, as Qwen has.
    train("-e gpt2:l1,c16,h2,t32,v66600 -i data -b 1 -t 32 -x 20 -l 0.05 -s 0 -v 0 -o run", "cpu")
    scored = train(f"eval -e run --hellaswag-data {HELLASWAG / 'hellaswag_val.bin'}", "cpu")
    assert re.fullmatch(r"HellaSwag: 3/4 = \S+\n", scored.out)  # The last record's label is another ending.
    refused(f"eval -e run --hellaswag-data {ROOT / 'dev/test/fixtures/seeds/hellaswag.bin'}", "at most 65536", "66600")
