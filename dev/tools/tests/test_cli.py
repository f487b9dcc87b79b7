"""Usage, signals and terminals."""

import fcntl
import os
import pty
import re
import signal
import struct
import subprocess
import sys
import termios
from contextlib import suppress
from pathlib import Path

import pytest

from gpt2tool.cli import COMMANDS
from harness import PACKAGE, byte_tokens, random_tensors, read_shards, start_tool, write_checkpoint


@pytest.mark.parametrize(
    ("command", "phrase"),
    [
        ("", "COMMAND"),
        ("prepare a.txt", "-o must name a folder"),
        ("prepare a.txt -o out --shard-tokens 3e9", "not a whole number from 1 to 2147483647"),
        ("prepare a.txt -o out --shard-tokens nan", "not a whole number"),
        ("prepare a.txt -o out --val-tokens 0.1", "not a whole number"),
        ("prepare a.txt -o out --val 5", "unrecognized"),
        ("prepare a.txt -o out --encoding hex", "not a text encoding"),
        ("prepare a.txt -o out --name a/b", "--name"),
        ("prepare a.txt -o out --from b.txt", "--from applies only to the named sets"),
        ("prepare tinystories --val-tokens 5", "--val-tokens applies"),
        ("prepare fineweb --field body", "--field applies"),
        ("prepare fineweb --skip-bad", "--skip-bad applies"),
        ("prepare fineweb a.txt", "must be the only input"),
        ("import hf -o model", "ends in .bin"),
        ("export model.bin", "-o"),
        ("plot a -o plot.jpg", "must end in .png or .svg"),
        ("plot a b --label one", "one for each run"),
        ("plot a a", "the same name"),
    ],
)
def test_bad_usage_exits_2(tool, command, phrase):
    tool.refuses(command, phrase, status=2)


def test_help_imports_no_dependency():
    code = "import sys, gpt2tool.cli; gpt2tool.cli.build_parser(); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code], cwd=PACKAGE, text=True).split()
    assert {"numpy", "tokenizers", "pyarrow", "matplotlib", "huggingface_hub", "tqdm"}.isdisjoint(modules)


def test_the_manual_has_every_command_and_only_flags_that_exist(tool):
    manual = (PACKAGE.parents[1] / "docs" / "tools.md").read_text("utf-8")
    helps = "".join(tool.run(f"{command} --help").out for command in COMMANDS)
    named, known = (set(re.findall(r"--[a-z][a-z-]+", text)) for text in (manual, helps))
    assert [command for command in COMMANDS if f"\n## {command}\n" not in manual] == []
    assert named - known == set()


def test_a_pipe_is_an_input():
    process = start_tool("prepare", "/dev/stdin", "-o", "out", "--tokenizer", "bytes", stdin=subprocess.PIPE)
    process.communicate("piped".encode("utf-16"))
    assert read_shards("out") == byte_tokens("piped")


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_leaves_nothing_behind(number):
    os.mkfifo("a.txt")
    # A shell's background job would hand down an ignored SIGINT.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = start_tool("prepare", "a.txt", "-o", "out", "--tokenizer", "bytes")
    signal.signal(signal.SIGINT, previous)
    with open("a.txt", "wb"):  # Returns once the tool is reading.
        assert Path("out").exists()
        process.send_signal(number)
    assert process.communicate() == (b"", b"")
    assert process.returncode == 128 + number
    assert os.listdir() == ["a.txt"]


def test_a_terminal_gets_a_bar():
    write_checkpoint("hf", random_tensors(V=257))
    screen, terminal = pty.openpty()
    fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 24, 80, 0, 0))
    process = start_tool("import", "hf", "-o", "model.bin", stderr=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError), open(screen, "rb", buffering=0) as reader:  # Linux ends a terminal with an error.
        while block := reader.read(4096):
            shown += block
    assert process.communicate()[0] == b"model.bin: gpt2:l2,c16,h2,t12,v257 in fp32\n"
    assert b"\rshard 1/1:   0%|" in shown
