"""Folders with each open family's tokenizer pipeline on a tiny vocabulary, and a chat template with its habits."""

import json
import random
import subprocess
from collections import Counter
from functools import cache
from itertools import pairwise
from pathlib import Path

import numpy as np
from harness import ROOT
from test_tokenizers import BYTE_LEVEL, TEXTS, TOKENS, added, after, spec

WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

CHATML = r"""
{%- set turns = messages if messages[0].role == 'system' else [{'role': 'system', 'content': 'Be kind.'}] + messages %}
{%- for turn in turns %}
<|im_start|>{{ turn.role }}
{{ turn.content }}<|im_end|>
{% endfor %}
{% if add_generation_prompt %}<|im_start|>assistant
{% endif %}"""
THINKING = r"""
{%- set state = namespace(question=-1) %}
{%- for turn in messages[::-1] if turn.role != 'system' or true %}
    {%- if turn.role == 'user' %}{% set state.question = loop.revindex0 %}{% break %}{% endif %}
{%- endfor %}
{%- for turn in messages %}
    {%- set parts = turn.content.split('</think>') if turn.role == 'assistant' else [turn.content] %}
    {{- '<|im_start|>' ~ turn.role ~ '\n' }}
    {%- if loop.index0 > state.question and turn.role == 'assistant' %}
        {%- set thought = parts[0].split('<think>')[-1].strip('\n') if parts | length > 1 else '' %}
        {{- '<think>\n' + thought + '\n</think>\n\n' }}
    {%- endif %}
    {{- parts[-1].lstrip('\n') + '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt }}"""
HEADERS = r"""
{%- macro header(role) %}<|start_header_id|>{{ role }}<|end_header_id|>{{ '\n\n' }}{% endmacro %}
{%- set has_system = messages[0]['role'] == 'system' %}
{{- bos_token + header('system') + 'It is a year of ' + strftime_now('%Y') | length | string + ' digits. ' }}
{{- messages[0].content | trim if has_system }}<|eot_id|>
{%- if tools is not none %}{{ tools | a_filter_that_is_never_reached }}{% endif %}
{%- for turn in messages[1 if has_system else 0:] %}
    {{- header(turn.role) + turn.content | trim }}<|eot_id|>
{%- endfor %}
{%- if add_generation_prompt %}{{ header('assistant') }}{% endif %}"""
ALTERNATING = r"""
{%- set system = messages | selectattr('role', 'equalto', 'system') | map(attribute='content') | join %}
{%- for turn in messages | rejectattr('role', 'equalto', 'system') %}
    {%- if (turn.role == 'user') != (loop.index % 2 == 1) %}{{ raise_exception('roles must alternate') }}{% endif %}
    {%- if turn.role == 'assistant' %}
        {{- ' ' + turn.content.strip() + ' ' + eos_token }}
    {%- else %}
        {{- OPENING + '[INST] ' + (system + '\n\n' if system and WHERE else '') + turn.content.strip() + ' [/INST]' }}
    {%- endif %}
{%- endfor %}"""
LLAMA2 = ALTERNATING.replace("OPENING", "bos_token").replace("WHERE", "loop.first")
MISTRAL = ALTERNATING.replace("OPENING", "(bos_token if loop.first else '')").replace("WHERE", "loop.last")


def byte_level(specials, literals=(), **changes):
    tokens = [(name, True) for name in specials] + [(name, False) for name in literals]
    definition = spec(**changes)
    del definition["model"]["vocab"]["<|endoftext|>"]
    definition["added_tokens"] = [added(name, len(TOKENS) - 1 + i, special) for i, (name, special) in enumerate(tokens)]
    return definition


def split(digits):
    regex = WORDS.replace("DIGITS", digits)
    return after({"type": "Split", "pattern": {"Regex": regex}, "behavior": "Isolated", "invert": False})


def with_bos(definition, name):
    (index,) = (token["id"] for token in definition["added_tokens"] if token["content"] == name)
    single = [{"SpecialToken": {"id": name, "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}]
    template = {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {name: {"id": name, "ids": [index], "tokens": [name]}},
    }
    return definition | {"post_processor": {"type": "Sequence", "processors": [template]}}


@cache
def character_merges():
    words = [["▁", *word] for word in " ".join(TEXTS[:40]).split(" ") if not {*word} & {*"🦙京\n<"}]
    characters, merges = sorted({character for word in words for character in word}), [("▁", "▁")]
    for _ in range(60):
        merges.append(Counter(pair for word in words for pair in pairwise(word)).most_common(1)[0][0])
        for word in words:
            for i in range(len(word)):
                if tuple(word[i : i + 2]) == merges[-1]:
                    word[i : i + 2] = ["".join(merges[-1])]
    return characters, merges


def byte_fallback(literals=(), more_merges=(), **changes):
    characters, merges = character_merges()
    merges = [*more_merges, *merges]
    specials = ["<unk>", "<s>", "</s>"]
    names = dict.fromkeys([*specials, *(f"<0x{byte:02X}>" for byte in range(256)), *characters, *map("".join, merges)])
    model = {"type": "BPE", "byte_fallback": True, "fuse_unk": True, "unk_token": "<unk>"}
    model |= {"vocab": {name: index for index, name in enumerate(names)}, "merges": [list(pair) for pair in merges]}
    tokens = [added(name, index, True) for index, name in enumerate(specials)]
    tokens += [added(name, len(names) + i, False) | {"normalized": late} for i, (name, late) in enumerate(literals)]
    return with_bos({"version": "1.0", "added_tokens": tokens, "model": model, **changes}, "<s>")


def metaspace(scheme, split=False):
    return {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": split}


PREPEND = {
    "type": "Sequence",
    "normalizers": [
        {"type": "Prepend", "prepend": "▁"},
        {"type": "Replace", "pattern": {"String": " "}, "content": "▁"},
    ],
}
IM = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
HEADER_TOKENS = ["<|begin_of_text|>", "<|end_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"]
QWEN = byte_level(IM, ["<think>", "</think>"], normalizer={"type": "NFC"}, pre_tokenizer=split(r"\p{N}"))
SMOL = byte_level(IM, pre_tokenizer=after({"type": "Digits", "individual_digits": True}), post_processor=BYTE_LEVEL)
LLAMA3 = byte_level(HEADER_TOKENS, model={"ignore_merges": True}, pre_tokenizer=split(r"\p{N}{1,3}"))

# Each family's tokenizer.json, template, bos_token, eos_token and other stop tokens.
FAMILIES = {
    "smollm2": (SMOL, CHATML, "<|im_start|>", "<|im_end|>", []),
    "qwen_base": (QWEN, CHATML, None, "<|endoftext|>", []),
    "qwen3": (QWEN, THINKING, None, "<|im_end|>", ["<|endoftext|>"]),
    "llama3": (with_bos(LLAMA3, HEADER_TOKENS[0]), HEADERS, HEADER_TOKENS[0], "<|eot_id|>", ["<|end_of_text|>"]),
    "llama2": (byte_fallback(normalizer=PREPEND), LLAMA2, "<s>", "</s>", []),
    "mistral": (byte_fallback(pre_tokenizer=metaspace("first")), MISTRAL, "<s>", "</s>", []),
    "mistral_base": (byte_fallback(pre_tokenizer=metaspace("first")), None, "<s>", "</s>", []),
}


def write_folder(family, template=None):
    """Returns the ids of its added tokens."""
    definition, own_template, bos, eos, stops = FAMILIES[family]
    ids = {token["content"]: token["id"] for token in definition["added_tokens"]}
    config = {"bos_token": bos, "eos_token": {"content": eos, "__type": "AddedToken"}, "pad_token": eos}
    config |= {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": template or own_template}
    Path(family).mkdir(exist_ok=True)
    Path(family, "tokenizer.json").write_text(json.dumps(definition))
    Path(family, "tokenizer_config.json").write_text(json.dumps(config))
    Path(family, "config.json").write_text(json.dumps({"eos_token_id": [ids[name] for name in [*stops, eos]]}))
    return ids


def chat(*texts, system=None):
    turns = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
    return turns if system is None else [{"role": "system", "content": system}, *turns]


def random_chats(count, turns=(2, 4, 6)):
    rng = random.Random(2)
    texts = [text[:30] + "a" + text[-1:] for text in TEXTS if not {*text} & {*"<\x1c\r"}] + [
        " so \n",
        "<think>a</think>b",
    ]
    systems = (rng.choice([None, rng.choice(texts[:-1])]) for _ in range(count))
    return [chat(*rng.choices(texts, k=rng.choice(turns)), system=system) for system in systems]


def as_input(messages):
    return "".join(f"{message['role']}\x1f{message['content']}\x1e" for message in messages)


def output_lines(tokenizer, texts, *flags):
    data = "".join(f"{text}\0" for text in texts).encode()
    done = subprocess.run([ROOT / "build/encode", tokenizer, *flags], input=data, capture_output=True, timeout=300)
    assert done.returncode == 0, done.stderr
    return done.stdout.decode().split("\n")[:-1]


def write_jsonl(path, records):
    Path(path).write_text("".join(json.dumps(record) + "\n" for record in records))


def read_records(path):
    """Each record of a masked shard, as its ids and those of them that are targets. Padding has none."""
    words = np.fromfile(path, "<u4", offset=1024).astype(int)
    records = np.split(words, np.flatnonzero(words & 2**30)[1:])
    return sorted(
        ((run % 2**30).tolist(), (run[run >= 2**31] % 2**30).tolist()) for run in records if run.max() >= 2**31
    )
