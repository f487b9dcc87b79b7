"""A run as a history: the best checkpoints, steps by name, branches, and the schedule as it really runs."""

import json
import re
import shutil
from pathlib import Path

import pytest
from harness import QUICK, assert_close, done_steps, flip_bit, outcome, refused, train
from ranks import train_on

# Its validation loss falls and then rises, because it trains on one short text over and over.
OVERFITS = "-e gpt2:l1,c32,h2,t16,v257 -i train.txt -j val.txt -b 2 -x 60 -l 0.01 -n 5 -v 1000 -m 4 -s 0"
WSD = f"{QUICK} -k wsd -q 0 -u 2 -n 4 -v 4 -d 256"


def files_in(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir()}


def val_losses(folder):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return {line["step"]: line["val_loss"] for line in lines if "val_loss" in line}


def test_the_best_checkpoints_stay_across_a_resume_and_have_a_name():
    Path("train.txt").write_text("the cat sat on the mat and ate a rat. " * 3)
    Path("val.txt").write_text("a man can eat ham, and then he has tea or cream. " * 3)
    train(f"{OVERFITS} -x 40 -nk 1 --keep-best 2 -o run")
    train("-o run -y 1 -x 60")
    losses = val_losses("run")
    best = sorted(losses, key=losses.get)[:2]
    assert max(best) < 40
    assert done_steps("run") == sorted([*best, 60])
    assert re.search(f"^step +{best[0]}\\b", train("inspect run@best").out, re.MULTILINE)
    for name, step in ("best", best[0]), (best[1], best[1]):
        assert_close(
            train(f"-e run@{name} -i train.txt -j val.txt -t 16 -b 2 -m 4 -x 0 -s 0").val_losses, [losses[step]], 1e-6
        )


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_branch_is_the_run_that_was_planned_so_from_the_start(ranks):
    train_on(ranks, f"{WSD} -z 1 -x 16 -o main")
    parent = files_in("main")
    branch = train_on(ranks, "--from main@8 -x 12 --cooldown 0.3333333 -o runs/short")
    train_on(ranks, f"{WSD} -z 1 -x 12 --cooldown 0.3333333 -o direct")
    assert len(branch.losses) == 4
    assert branch.rates[-1] < branch.rates[0]
    assert "jumps" not in branch.err
    assert outcome("runs/short")[0] == outcome("direct")[0]
    assert files_in("main") == parent
    first_line = Path("runs/short/metrics.jsonl").read_text().splitlines()[0]
    assert json.loads(first_line) == {"step": 8, "parent": "../../main"}


def test_a_preempted_branch_goes_on_from_its_own_checkpoint():
    train(f"{WSD} -x 4 --cooldown 0 -o main", "cpu")
    command = "--from main -x 12 --cooldown 0.5 -y 1"
    train(f"{command} -o whole")
    shutil.copytree("whole", "stopped", ignore=shutil.ignore_patterns("*_00000012*"))
    shutil.rmtree("main")
    assert len(train(f"{command} -o stopped").losses) == 4
    assert outcome("stopped") == outcome("whole")


def test_steps_that_the_run_does_not_have():
    train(f"{WSD} -x 12 -v 0 -o main", "cpu")
    for flags in "-e main@5 --init-only", "generate -e main@5 --prompt a", "inspect main@5", "--from main@5 -o new":
        refused(flags, "main@5", "4, 8, 12")
    refused("--from main@latest -o new", "'latest'", "4, 8, 12")
    refused("--from main@best -o new", "validation loss", "4, 8, 12")
    refused("--from other@4 -o new", "other@4", "no run")
    refused("--from main@4 -o ./main", "another folder", status=2)
    refused("--from main@12 -o new", "step 12", "-x is 12", status=2)
    refused(f"{QUICK} -v 0 --keep-best 1 -n 1 -nk 1 -o new", "--keep-best", "-j", status=2)
    assert done_steps("main") == [4, 8, 12]


def test_a_folder_may_have_an_at_sign_in_its_name():
    train(f"{WSD} -x 8 -o me@4", "cpu")
    assert "run folder" in train("inspect me@4").out
    assert re.search(r"^step +4\b", train("inspect me@4@4").out, re.MULTILINE)


def test_falling_back_keeps_the_dropped_lines():
    train(f"{WSD} -x 8 -o run", "cpu")
    before = {name: Path("run", name).read_text() for name in ("main.log", "metrics.jsonl")}
    flip_bit("run/model_00000008.bin", 5000)
    train("-o run -y 1 -l 0.001")
    for name, text in before.items():
        dropped = Path("run", f"{name}.dropped").read_text()
        assert len(dropped.splitlines()) == 5
        assert text.endswith(dropped)
        assert dropped not in Path("run", name).read_text()


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-k constant -u 3", "rises to 0.003 by step 3, and stays there"),
        ("", "0.003 throughout (-q below 1 makes it fall)"),
        ("-u 2 -q 0.1", "rises to 0.003 by step 2, then falls to {last} by step 10"),
        ("-u 20", "rises to {last} by the last step"),
        ("-k wsd -q 0 --cooldown 0.5", "0.003 until step 5, then falls to {last} by step 10"),
    ],
)
def test_the_table_shows_the_schedule_that_runs(flags, words):
    run = train(f"{QUICK} -x 10 -v 0 {flags}", "cpu")
    found = re.search(re.escape(words).replace(r"\{last\}", r"(\S+)") + " *\\|?$", run.out, re.MULTILINE)
    assert found
    assert_close([float(found[1]) if found.groups() else 0.003], run.rates[-1:], relative=5e-3)


def test_a_rate_that_jumps_is_announced():
    train(f"{QUICK} -x 4 -q 0.1 -o run", "cpu")
    run = train("-o run -y 1 -x 12", "cpu")
    assert f"to {run.rates[0]:.2e} at step 5" in run.err.partition("jumps")[2]
