"""Where gpt2tool and the trainer must agree."""

import json
import re
import struct
from itertools import islice, product
from pathlib import Path

from gpt2tool.convert.run_folder import find_model
from gpt2tool.formats.model_file import ModelFile, Shape, Traits, parameter_table
from gpt2tool.plot.run_log import read_run
from harness import TINY, assert_close, gpt2tool, train, write_tokenizer


def test_both_have_the_same_table_of_parameters(tmp_path):
    shape = Shape(maxT=20, V=300, L=3, H=2, C=48, Vp=384)
    model = ModelFile.create(tmp_path / "model.bin", shape, "fp32", Traits())
    rows = re.findall(r"^tensor +(\S+) (.*)$", train(f"inspect {model.path.name}", "cpu").out, re.MULTILINE)
    assert [(name, tuple(map(int, sizes.split(" x ")))) for name, sizes in rows] == list(parameter_table(shape).items())


def test_a_vocabulary_past_16_bits_from_text_to_an_export():
    filler = islice(product(range(128, 256), repeat=3), 65_536)
    words = [b" a", b" b", b" c"]
    write_tokenizer(
        "wide.bin", [*(bytes([byte]) for byte in range(256)), *map(bytes, filler), *words, b"<|endoftext|>"]
    )
    first_word, vocabulary = 256 + 65_536, 256 + 65_536 + 4
    Path("text.txt").write_text(" a b c" * 100)
    gpt2tool("prepare text.txt -o data --tokenizer wide.bin --val-tokens 31")
    shard = Path("data/data_train_000001.bin").read_bytes()
    assert struct.unpack_from("<3i", shard) == (20240801, 7, 270)
    assert struct.unpack_from("<3I", shard, 1024) == (first_word, first_word + 1, first_word + 2)

    data = "-i 'data/*_train_*.bin' -j 'data/*_val_*.bin'"
    train(f"-e gpt2:l1,c32,h2,t8,v{vocabulary} {data} -b 1 -x 100 -l 0.003 -m 1 -v 0 -s 0 -o run", "cpu")
    assert train("generate -e run --prompt ' a' --temperature 0 --max-tokens 4", "cpu").out == " b c a b\n"

    gpt2tool("export run -o exported")
    assert json.loads(Path("exported/config.json").read_text())["vocab_size"] == vocabulary
    gpt2tool("import exported -o back/model.bin")
    assert Path("back/model.bin").read_bytes() == Path("run/model_00000100.bin").read_bytes()
    assert Path("back/gpt2_tokenizer.bin").read_bytes() == Path("wide.bin").read_bytes()


def test_both_make_the_same_tokens_of_a_text():
    Path("text.txt").write_bytes("naïve\r\n<|endoftext|>東京\r<|endoftext|><|endoftext|> end".encode("utf-16") * 3)
    for flag in ("", "--special-tokens"):
        gpt2tool(f"prepare text.txt -o data --tokenizer bytes --val-tokens 0 {flag}")
        ours, theirs = (
            json.loads(train(f"eval -e '{TINY / 'model.bin'}' --json {data}", "cpu").out)
            for data in (f"-i text.txt {flag}", "-i data/data_train_000001.bin")
        )
        assert ours["tokens"] == theirs["tokens"]
        assert_close([ours["loss"]], [theirs["loss"]])


def test_from_a_corpus_and_its_questions_to_a_branch_that_answers():
    """Every file and name that the two programs pass to each other, in the order in which a user meets them."""
    answers = {"Sky?": "blue", "Grass?": "green", "Snow?": "white"}
    records = [json.dumps({"instruction": question, "output": answer}) for question, answer in answers.items()]
    Path("pairs.jsonl").write_text("\n".join(records * 20))
    gpt2tool("tokenizer pairs.jsonl --field instruction --field output --vocab 270 -o tokenizer.json")
    gpt2tool("prepare pairs.jsonl --tokenizer tokenizer.json --seq-len 32 --val-tokens 0 -o data")
    data = "--tokenizer tokenizer.json -i 'data/*_train_*.bin' -j 'data/*_train_*.bin'"
    train(
        f"-e gpt2:l1,c32,h2,t32 {data} -b 4 -x 200 -l 0.01 -q 0.1 --dropout 0.05 -v 100 -n 100 -nk 2 -s 0 -o main",
        "cpu",
    )
    train("--from main@100 -o runs/branch", "cpu")
    for question, answer in answers.items():
        assert train(f"generate -e runs/branch --chat --prompt {question} --temperature 0", "cpu").out == f"{answer}\n"

    branch = read_run(Path("runs/branch"), "")
    assert branch.fork == (Path("main").resolve(), 100)
    assert 0 < branch.metrics["val_bits_per_byte"][200] < read_run(Path("main"), "").metrics["val_bits_per_byte"][0]
    (best,) = train("inspect main@best", "cpu").column(r"^step +(\d+)")
    assert find_model(Path("main@best")).name == f"model_{best:08.0f}.bin"
    gpt2tool("export runs/branch@best -o exported")
    config = json.loads(Path("exported/config.json").read_text())
    assert (config["vocab_size"], config["resid_pdrop"]) == (270, 0.05)
