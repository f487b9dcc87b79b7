import re
from pathlib import Path

import pytest
from harness import QUICK, ROOT, refused, train

LLMC_FLAGS = "i j e o n nk nm y b t d x k l u q c sl sg v m s g h a f w ge r z lg pi pm pf pp ps pn pr pg"


@pytest.mark.parametrize("flags", ["--help", "-h", "-h -b 4"])
def test_help_lists_every_flag_of_llmc(flags):
    text = train(flags).out
    assert [flag for flag in LLMC_FLAGS.split() if not re.search(rf" -{flag}\b", text)] == []
    assert "[0.0003]" in text


def test_the_manual_names_only_flags_that_exist():
    pages = "usage", "using-a-model", "checkpoints", "memory"
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in pages)
    helps = "".join(train(f"{command} --help").out for command in ("", "generate", "eval"))
    named, known = (set(re.findall(r"--[a-z][a-z0-9-]+", text)) for text in (manual, helps))
    assert named
    assert named - known == set()


def test_version():
    assert re.fullmatch(r"train_gpt2 \d+\.\d+\.\d+\n", train("--version").out)


def test_long_names_and_the_last_repeat():
    assert train(f"{QUICK} -l 9 --lr=0.001 --steps 2").losses == train(f"{QUICK} -l 1e-3 -x 2").losses


def test_whole_numbers_may_have_an_exponent():
    run = train(f"{QUICK} -e gpt2:l1,c8,h1,t2,v257 -b 1 -t 1 -v 0 -x 1e3", "cpu", env={"OMP_NUM_THREADS": "1"})
    assert "step 1000/1000" in run.out


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-wd 0.1", ["unknown flag -wd", "-c (--weight-decay)"]),
        ("--sed 1", ["--seed"]),
        ("--batch-size 1", ["-b (--batch)"]),
        ("a.bin", ["'a.bin' is not a flag", "quotes"]),
        ("-l abc", ["-l (--lr)", "'abc'"]),
        ("-l nan", ["'nan'"]),
        ("-l 1e99", ["'1e99'"]),
        ("-l ''", ["''"]),
        ("-l 0,001", ["'0,001'"]),
        ("-b 0", ["-b (--batch)", "from 1"]),
        ("-b 4x", ["'4x'"]),
        ("-b 2.5", ["whole number"]),
        ("-b 1e7", ["limit is 67108864"]),
        ("-u -2", ["-u (--warmup)", "'-2'"]),
        ("-x -2", ["or -1"]),
        ("-x", ["-x (--steps) needs a value"]),
        ("-o -x 5", ["-o (--output) needs a value"]),
        ("-o ''", ["-o (--output) is empty"]),
        ("-k cosin", ["'cosin'", "cosine|linear|constant|wsd"]),
        ("-z 3", ["-z", "'3'"]),
        ("--dry-run=1", ["takes no value"]),
        ("-t 65", ["-t 65", "-t 64"]),
        ("-d 200", ["-d 200", "128", "-d 256"]),
        ("-e d13", ["d13", "d12", "gpt3:c768"]),
        ("-e gpt3:c5140", ["gpt2:l40,c5120,h40,t2048"]),
        ("-e gpt2:l2,c64", ["'h' is missing"]),
        ("-e gpt2:l2,c64,h2,x5", ["'x5'"]),
        ("-e gpt2:l2,l3,c64,h2", ["'l3'"]),
        ("-e gpt2:l2,c64,h2,", ["''"]),
        ("-e gpt2:l2,c64,h3", ["3 heads do not divide 64"]),
        ("-e gpt2:l2,c60,h3", ["head size", "20"]),
        ("-e gpt2:l2,c256,h1", ["head size", "256"]),
        ("-e gpt2:l99999999999999999999,c64,h2", ["layers"]),
        ("--top-k 5", ["--top-k does not apply to training"]),
        ("-y 1", ["-y 1 needs -o"]),
        ("-y 1 -o run --init-only", ["--init-only", "-y 1"]),
        ("--timeout 0", ["--timeout", "'0'"]),
        ("--optimizer sgd", ["adamw|muon"]),
    ],
)
def test_bad_usage(flags, words):
    refused(f"{QUICK} {flags}", *words, status=2)
    assert not Path("run").exists()


@pytest.mark.parametrize("variable", ["OMPI_COMM_WORLD_SIZE", "WORLD_SIZE", "SLURM_STEP_NUM_TASKS"])
def test_half_a_launchers_environment_is_refused(variable):
    refused(QUICK, variable, "-pn 1", status=2, env={variable: "8"})


def test_one_process_takes_the_flags_of_llmcs_recipes():
    flags = "-z 1 -r 0 -ge 1 -w 1 -y 0 -pi tcp -pm fs -pf /x -pp /y -ps 127.0.0.1 -pn 1 -pr 0 -pg 8 -sl 7.0 -sg 7.0"
    assert train(f"{QUICK} {flags}").losses == train(QUICK).losses


@pytest.mark.parametrize("flags", ["-v 0", "-m 0"])
def test_validation_off(flags):
    run = train(f"{QUICK} {flags} -j missing.bin")
    assert (len(run.losses), run.val_losses) == (3, [])


def test_a_name_cannot_drive_the_terminal():
    refused(f"{QUICK} -i '\x1b[2J%s%n'", r"\x1b[2J%s%n")


@pytest.mark.parametrize(
    ("flag", "nearest"), [("--bacth", "--batch"), ("--frobnicate", None), ("-Q", None), ("--", None)]
)
def test_only_a_near_flag_is_suggested(flag, nearest):
    message = refused(f"{flag} 1", f"unknown flag {flag}", nearest or "", status=2)
    assert ("nearest" in message) == (nearest is not None)
