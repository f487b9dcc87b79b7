"""The command line. A command's module is imported only when it runs, so --help is instant."""

import argparse
import importlib
import io
import os
import signal
import sys
from collections.abc import Callable, Sequence
from decimal import Decimal, InvalidOperation
from pathlib import Path
from types import FrameType

from gpt2tool import __version__
from gpt2tool.errors import ToolError
from gpt2tool.prepare.catalogue import NAMED_SETS, SAMPLES

DTYPES = ("fp32", "bf16")
GGUF_TYPES = ("f32", "f16", "bf16", "q8_0")
FILE_FORMATS = ("text", "jsonl", "json", "csv", "tsv", "parquet", "arrow", "npy", "uint16", "uint32")
MAX_CONTEXT = MAX_VOCABULARY = 1 << 20
MAX_SAMPLE_MIB = 2047  # The trainer of merges counts in 31 bits, and a pair can occur once for every byte.
TOKENIZER_FORMS = "a tokenizer.json, a gpt2_tokenizer.bin, a folder, a Hugging Face name, or `bytes`"


def whole_number(least: int, most: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        try:
            value = Decimal(text)
            if least <= value <= most and value == int(value):
                return int(value)
        except InvalidOperation:
            pass
        raise argparse.ArgumentTypeError(f"'{text}' is not a whole number from {least} to {most}")

    return parse


def file_stem(text: str) -> str:
    if not text or "/" in text:
        raise argparse.ArgumentTypeError(f"'{text}' cannot start a file's name; the folder belongs in -o")
    return text


def text_encoding(text: str) -> str:
    try:
        io.TextIOWrapper(io.BytesIO(), text)
    except LookupError:
        raise argparse.ArgumentTypeError(f"'{text}' is not a text encoding, such as cp1252 or shift_jis") from None
    return text


def add_reading_flags(add: Callable[..., object]) -> None:
    add("--format", choices=FILE_FORMATS, help="of every file [by its suffix, else text]")
    add("--field", action="append", help="the JSON key or the column that holds the text; repeat it to join [text]")
    add("--ignore-field", action="append", metavar="KEY", help="read records as if they lacked it; repeatable")
    add("--ignore-split-names", action="store_true", default=None, help="names such as test or val hold nothing out")
    add("--encoding", type=text_encoding, help="of files without a byte-order mark [utf-8]")
    add("--include", action="append", metavar="GLOB", help="in folders, read files of this name; repeatable")
    add("--special-tokens", action="store_true", default=None, help="<|endoftext|> and its like are real tokens")
    add("--skip-bad", action="store_true", default=None, help="leave out records that cannot be read, and count them")
    add("--no-quoting", action="store_true", default=None, help="in CSV and TSV, a quote is an ordinary character")


def add_prepare(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help=f"files and folders, or one of: {', '.join(NAMED_SETS)}")
    add("-o", "--output", type=Path, metavar="DIR", help="folder for the shards [a named set's, under dev/data]")
    add("--tokenizer", help=f"{TOKENIZER_FORMS} [gpt2_tokenizer.bin if it is here, else GPT-2's]")
    add(
        "--val-tokens",
        type=whole_number(0),
        metavar="N",
        help="the size of validation [a validation split, else a tenth, up to 2097152]",
    )
    add("--shard-tokens", type=whole_number(1), metavar="N", help="tokens in a training shard [1e8]")
    add = parser.add_argument_group("your own files").add_argument
    add("--name", type=file_stem, help="shards are NAME_val_000000.bin, NAME_train_000001.bin, ... [data]")
    add_reading_flags(add)
    add = parser.add_argument_group(
        "instruction records: prompt and completion, messages, ShareGPT or Alpaca"
    ).add_argument
    add("--seq-len", type=whole_number(1, MAX_CONTEXT), metavar="T", help="a row's tokens [to fit the records]")
    add("--no-pack", action="store_true", default=None, help="give each record a row of its own")
    add = parser.add_argument_group("named sets").add_argument
    add("--from", type=Path, metavar="PATH", help="a local copy of the raw download")
    add("--sample", choices=SAMPLES, help=f"the size of fineweb or fineweb-edu, in tokens [{SAMPLES[0]}]")


def add_tokenizer(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("inputs", nargs="+", metavar="INPUT", help="files and folders of text, as `prepare` reads them")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="a .json or a .bin")
    add(
        "--vocab", type=whole_number(257, MAX_VOCABULARY), required=True, metavar="N", help="with bytes and end-of-text"
    )
    add("--sample-mib", type=whole_number(1, MAX_SAMPLE_MIB), default=128, metavar="N", help="text to train on [128]")
    add("--seed", type=whole_number(0), default=0, metavar="N", help="chooses the sample [0]")
    add("--force", action="store_true", help="replace the file if it exists")
    add_reading_flags(parser.add_argument_group("reading the files").add_argument)


def add_import(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", metavar="MODEL", help="a folder, a ckpt.pt, or a Hugging Face name such as openai-community/gpt2")
    add("-o", "--output", type=Path, required=True, metavar="FILE", help="the .bin; its tokenizer goes beside it")
    add("--dtype", choices=DTYPES, help="of the weights [bf16 if the source is, else fp32]")
    add("--tokenizer", help=f"{TOKENIZER_FORMS} [the model's own]")


def add_export(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("model", type=Path, metavar="MODEL", help="a model file, a run folder for its newest, RUN@STEP or RUN@best")
    add("-o", "--output", type=Path, required=True, metavar="PATH", help="a new or empty folder, or a .gguf file")
    add("--gguf", choices=GGUF_TYPES, help="write one file for llama.cpp, and a Modelfile for Ollama")
    add("--adapter", action="store_true", help="write a LoRA run's adapters alone, for PEFT [merge them]")
    add("--base", type=Path, metavar="PATH", help="where the base model of the adapters is now, if it is not found")
    add("--dtype", choices=DTYPES, help="of the weights [the model file's; fp32 for a LoRA run]")
    add("--tokenizer", help=f"{TOKENIZER_FORMS} [the one beside the model]")
    add("--shard-mib", type=whole_number(1), metavar="N", help="size of a safetensors file [2048]")
    add("--force", action="store_true", help="replace the model that is there")


def add_plot(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("runs", nargs="+", type=Path, metavar="RUN", help="a run folder, a metrics.jsonl or a main.log")
    add("-o", "--output", type=Path, metavar="FILE", help="a .png or .svg [plot.png; none with --tensorboard]")
    add("--tensorboard", type=Path, metavar="DIR", help="write events there, in a folder for each run")
    add("--label", action="append", help="once for each run, in order [its folder's name]")
    add("--smooth", type=whole_number(1), metavar="N", help="steps to average over; 1 is off [1%% of the run]")


COMMANDS = {
    "prepare": ("prepare.command", add_prepare, "make shards from text, JSON, CSV, Parquet, Arrow or token ids"),
    "tokenizer": ("vocabulary.command", add_tokenizer, "train a byte-level BPE tokenizer on a corpus"),
    "import": ("convert.importer", add_import, "convert a Hugging Face or nanoGPT model into a model file"),
    "export": ("convert.exporter", add_export, "convert a model for transformers, PEFT, llama.cpp or Ollama"),
    "plot": ("plot.command", add_plot, "draw runs, or write them as TensorBoard events"),
}


def build_parser() -> argparse.ArgumentParser:
    epilog = "Defaults are in brackets. Exit status: 0 done, 1 failed, 2 bad usage."
    description = "Data, models and plots for the GPT-2 trainer, in llm.c's file formats."
    # An abbreviation that works today would break when a flag is added.
    parser = argparse.ArgumentParser("gpt2tool", description=description, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"gpt2tool {__version__}")
    commands = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, (_, add_flags, summary) in COMMANDS.items():
        add_flags(commands.add_parser(name, help=summary, description=summary, epilog=epilog, allow_abbrev=False))
    return parser


def _unwind(number: int, _: FrameType | None) -> None:
    """Exits by an exception, so that the `finally` blocks remove unfinished outputs."""
    raise SystemExit(128 + number)


def main(argv: Sequence[str] | None = None) -> int:
    args = build_parser().parse_args(argv)
    previous = signal.signal(signal.SIGTERM, _unwind)
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="surrogateescape")  # A path that is not UTF-8 prints unchanged.
    try:
        importlib.import_module(f"gpt2tool.{COMMANDS[args.command][0]}").run(args)
        sys.stdout.flush()
        return 0
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())  # Python flushes once more on its way out.
        return 128 + signal.SIGPIPE
    except ToolError as error:
        message, status = str(error), error.exit_status
    except OSError as error:
        place = f"'{error.filename}'" if error.filename else f"writing '{args.output}'"
        message, status = f"{place}: {error.strerror or error}; check the path, its permissions and the free space", 1
    finally:
        signal.signal(signal.SIGTERM, previous)
    print(f"gpt2tool {args.command}: error: {message}", file=sys.stderr)
    return status
