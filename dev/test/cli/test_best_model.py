"""The best validated step: kept by --keep-best, named by the run and by inspect, and never stood in for."""

import shutil
from pathlib import Path

import pytest
from gpt2tool.convert.run_folder import find_model
from gpt2tool.errors import ToolError
from harness import assert_close, done_steps, outcome, refused, train
from ranks import train_on
from test_history import val_losses

# Its validation loss falls and then rises, because it trains on one short text over and over.
OVERFITS = "-e gpt2:l1,c32,h2,t16,v257 -i train.txt -j val.txt -b 2 -x 60 -l 0.01 -v 4 -m 2 -s 0"


@pytest.fixture(autouse=True)
def _texts(_in_an_empty_folder):
    Path("train.txt").write_text("the cat sat on the mat and ate a rat. " * 3)
    Path("val.txt").write_text("a man can eat ham, and then he has tea or cream. " * 3)


def ranked(folder):
    losses = val_losses(folder)
    return sorted(losses, key=losses.get)


def assert_best_is(folder, step):
    assert train(f"inspect {folder}@best").column(r"^step +(\d+)") == [step]
    assert find_model(Path(f"{folder}@best")).name == f"model_{step:08}.bin"


@pytest.mark.parametrize(
    ("flags", "others"), [("", [60]), ("-n 100", [60]), ("-n 25", [25, 50, 60]), ("-n 25 -nk 1", [50, 60])]
)
def test_the_best_step_is_kept_whatever_else_is_saved(flags, others):
    run = train(f"{OVERFITS} --keep-best 1 {flags} -o run")
    best = ranked("run")[0]
    loss = val_losses("run")[best]
    assert 0 < best < 50
    assert done_steps("run") == sorted({best, *others})
    assert run.err.splitlines()[-1].startswith(f"best val loss {loss:f} at step {best}, and the run ended at")
    assert run.err.endswith("'run@best'\n")
    assert f"step {best}: val loss {loss:f}\n" in train("inspect run").out
    assert_best_is("run", best)
    assert_close(train("eval -e run@best -i val.txt -b 2 -m 2").column(r"^loss (\S+)"), [loss], 2e-6)


@pytest.mark.parametrize("as_the_first_release", [False, True])
def test_a_best_step_that_was_not_kept_has_no_stand_in(as_the_first_release):
    run = train(f"{OVERFITS} -o run")
    words = f"step {ranked('run')[0]}"
    assert words in run.err.splitlines()[-1]
    assert "not kept" in run.err.splitlines()[-1]
    if as_the_first_release:
        Path("run/DONE_00000060").write_text("")
    assert ", not kept" in train("inspect run").out
    for command in "generate --prompt a -e run@best", "inspect run@best", "--from run@best -o new":
        refused(command, words, "not kept", "--keep-best 1", "60")
    with pytest.raises(ToolError, match=f"{words}, which was not kept"):
        find_model(Path("run@best"))


@pytest.mark.parametrize(("ranks", "stop"), [(1, 5), (1, 40), (2, 5)])
def test_a_resumed_run_keeps_the_same_steps(ranks, stop):
    flags = f"{OVERFITS} -b {2 // ranks} --keep-best 2 -n 5 -nk 1"
    train_on(ranks, f"{flags} -o whole")
    train_on(ranks, f"{flags} -x {stop} -o run")
    train_on(ranks, "-o run -y 1 -x 60")
    assert outcome("run") == outcome("whole")
    assert done_steps("run") == done_steps("whole") == sorted([*ranked("whole")[:2], 60])
    assert Path("run/DONE_00000060").read_text() == Path("whole/DONE_00000060").read_text()


def test_a_crash_after_a_best_step_resumes_from_it():
    train(f"{OVERFITS} --keep-best 1 -o whole")
    shutil.copytree("whole", "run", ignore=shutil.ignore_patterns("*_00000060*"))
    assert len(train("-o run -y 1").losses) == 60 - ranked("whole")[0]
    assert outcome("run") == outcome("whole")
    assert done_steps("run") == done_steps("whole")


def test_the_starting_model_may_be_the_best():
    train(f"{OVERFITS} --keep-best 1 -o first")
    train(f"{OVERFITS} -e first@best -l 0.3 -x 8 --keep-best 1 -o run")
    assert done_steps("run") == [0, 8]
    assert_best_is("run", 0)


def test_losses_on_other_data_are_not_compared():
    train(f"{OVERFITS} --keep-best 1 -j train.txt -o run")
    before = done_steps("run")
    assert "do not compare" in train("-o run -y 1 -x 72 -j val.txt").err
    best = next(step for step in ranked("run") if step > 60)
    assert val_losses("run")[best] > val_losses("run")[60]
    assert_best_is("run", best)
    assert {*before} < {*done_steps("run")}
    Path("val.txt").rename("moved.txt")
    assert "do not compare" not in train("-o run -y 1 -x 73 -j moved.txt").err
