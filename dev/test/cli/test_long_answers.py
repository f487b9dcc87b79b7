"""An answer is drawn only while its whole question is in the context, and one that is cut short says so."""

import os
import pty

from harness import TINY, random_masked_shard, refused, start, train

# This model never draws the end-of-text token when it is greedy. Its context is 64, and the template takes 18.
CHAT = f"generate -e '{TINY}/llmc_run/model_00000015.bin' --chat --temperature 0"


def test_a_question_longer_than_the_context_is_refused():
    refused(CHAT, "the prompt has 65 tokens", "context is 64", input=b"a" * 47)
    assert "cut short at 1 tokens" in train(CHAT, input=b"a" * 46).err


def test_an_answer_that_is_cut_short_says_why():
    assert "cut short by --max-tokens 5" in train(f"{CHAT} --prompt a --max-tokens 5").err
    assert "cut short at 46 tokens, where it fills the context of 64" in train(f"{CHAT} --prompt a").err
    assert "cut short" not in train(f"{CHAT} --prompt a --keep-going --max-tokens 70").err


def test_a_model_tuned_on_prompts_is_not_given_half_of_one():
    random_masked_shard("masked.bin", 8, 16)
    train("-e gpt2:l1,c8,h1,t16,v257 -i masked.bin -x 1 -v 0 -s 0 -o run")
    refused(f"generate -e run --prompt {'a' * 16}", "17 tokens", "context is 16")


def test_a_conversation_outlives_a_long_question_and_says_when_it_forgets():
    keyboard, terminal = pty.openpty()
    with start(f"{CHAT} --max-tokens 20", "cpu-checked", stdin=terminal) as run:
        os.write(keyboard, b"a" * 60 + b"\nb\nc\nd\n\x04")
        err = run.communicate(timeout=60)[1]
    assert run.returncode == 0
    assert (err.count("has 78 tokens"), err.count("oldest turns"), err.count("--max-tokens 20")) == (1, 1, 3)
