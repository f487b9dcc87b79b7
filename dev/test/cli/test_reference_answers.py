"""The whole way, for each kind of record: prepare, overfit, and ask through `generate` and through transformers."""

import json
import os
import pty
import shlex
from pathlib import Path

import numpy as np
import pytest
from harness import assert_close, gpt2tool, train

pytestmark = pytest.mark.reference


def chat(*texts, role="role", content="content", names=("user", "assistant")):
    return [{role: names[turn % 2], content: text} for turn, text in enumerate(texts)]


# Each kind's record, what to ask (a plain prompt, or the turns of a chat), and the answer.
KINDS = {
    "prompt": ({"prompt": "2+2=", "completion": "four"}, "2+2=", "four"),
    "alpaca": ({"instruction": "Sky?", "input": "", "output": "Blue."}, ["Sky?"], "Blue."),
    "messages": ({"messages": chat("Sun?", "Hot.")}, ["Sun?"], "Hot."),
    "sharegpt": (
        {"conversations": chat("Ice?", "Cold.", role="from", content="value", names=("human", "gpt"))},
        ["Ice?"],
        "Cold.",
    ),
    "trl": ({"prompt": chat("Sea?"), "completion": chat("", "Wet.")[1:]}, ["Sea?"], "Wet."),
    # These two differ only in their history, so neither can be answered without it.
    "history": ({"instruction": "Size?", "output": "Big.", "history": [["A", "Ox"]]}, ["A", "Ox", "Size?"], "Big."),
    "more history": (
        {"instruction": "Size?", "output": "Wee.", "history": [["B", "Ant"]]},
        ["B", "Ant", "Size?"],
        "Wee.",
    ),
}


def ask_on_a_terminal(questions):
    ours, theirs = pty.openpty()
    os.write(ours, "".join(f"{question}\n" for question in questions).encode() + b"\x04")
    try:
        return train("generate -e run --chat --temperature 0 --max-tokens 8", "cpu", stdin=theirs).out.splitlines()
    finally:
        os.close(ours)
        os.close(theirs)


def test_every_kind_of_record_is_answered_as_it_was_trained():
    from transformers import pipeline

    for number, (record, _, _) in enumerate(KINDS.values()):
        Path(f"{number}.jsonl").write_text(json.dumps(record))
    gpt2tool(
        f"prepare {' '.join(map(str, Path().glob('*.jsonl')))} --tokenizer bytes --seq-len 64 --val-tokens 0 -o data"
    )
    run = train("-e gpt2:l2,c64,h4,t128,v257 -i 'data/*train*' -b 4 -t 64 -x 250 -l 0.005 -q 0 -v 0 -s 0 -o run", "cpu")
    assert run.losses[-1] < 0.05
    gpt2tool("export run -o hf")
    generator = pipeline("text-generation", "hf")
    settings = {"do_sample": False, "max_new_tokens": 8, "return_full_text": False}

    (_, prompt, answer), *chats = KINDS.values()
    assert train(f"generate -e run --prompt {shlex.quote(prompt)} --temperature 0", "cpu").out == f"{answer}\n"
    assert generator(prompt, **settings)[0]["generated_text"] == answer
    for _, turns, answer in chats:
        assert ask_on_a_terminal(turns[::2]) == [*turns[1::2], answer]
    replies = generator([chat(*turns) for _, turns, _ in chats], batch_size=4, **settings)
    assert [reply[0]["generated_text"].strip() for reply in replies] == [answer for _, _, answer in chats]

    marked = generator.tokenizer.apply_chat_template(
        chat("A", "Ox", "Size?", "Big."), return_dict=True, return_assistant_tokens_mask=True
    )
    answers = np.compress(marked["assistant_masks"], marked["input_ids"])
    assert generator.tokenizer.decode(answers) == " Ox<|endoftext|> Big.<|endoftext|>"


def test_a_declared_end_of_text_reaches_the_trainer_and_transformers():
    from tokenizers import Tokenizer
    from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

    Path("text.txt").write_text("abab")
    gpt2tool("tokenizer text.txt --vocab 257 -o bytes.json")
    tokenizer = Tokenizer.from_file("bytes.json")
    tokenizer.add_special_tokens(["</s>"])
    sizes = {"vocab_size": 258, "n_positions": 8, "n_embd": 16, "n_layer": 1, "n_head": 2}
    model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=257, eos_token_id=257)).eval()
    model.save_pretrained("source")
    tokenizer.save("source/tokenizer.json")
    gpt2tool("import source -o run/model.bin")
    train("generate -e run/model.bin --prompt '' --max-tokens 1 --logits out.f32", "cpu")
    gpt2tool("export run/model.bin -o hf")
    ids = AutoTokenizer.from_pretrained("hf")("</s>", return_tensors="pt").input_ids
    assert ids.tolist() == [[AutoTokenizer.from_pretrained("hf").eos_token_id]] == [[257]]
    assert_close(np.fromfile("out.f32", "<f4"), model(ids).logits[0, 0].detach().numpy(), 1e-5)
