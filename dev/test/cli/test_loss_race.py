"""The rules of the loss race in dev/bench, on a trainer whose losses and times are known."""

import math
import sys
from pathlib import Path

import pytest
from harness import ROOT

sys.path.append(str(ROOT / "dev/bench"))
from race_runs import BASELINE, Curve, Setup, Track, verdict
from trainer import Output, RunError


def track_with(loss_at, jobs=1):
    """Also returns the steps and the rate of each run that it makes."""
    runs = []

    def run(command, _):
        steps, rate = (float(command[command.index(flag) + 1]) for flag in ("-x", "-l"))
        runs.append((steps, rate))
        return Output(f"val loss 5.5\nval loss {loss_at(rate)}\n", cpu_seconds=1)

    Path("program").write_text("one build")
    setup = Setup("l1,c16,h1", 1, 16, 100, 16, 1, learning_rate=1)
    return Track({"gpt2": Path("program")}, "cpu", setup, [], Path("runs"), jobs, run), runs


@pytest.mark.parametrize("jobs", [1, 2])
@pytest.mark.parametrize("best", [0.25, 1, 8])
def test_the_sweep_brackets_the_best_rate_at_full_length(best, jobs):
    track, runs = track_with(lambda rate: math.nan if rate > best else best / rate, jobs)
    arm, losses = track.sweep(BASELINE)
    assert arm.learning_rate == best
    assert min(losses[best / 2], losses[best * 2]) > losses[best]
    assert sorted(runs) == [(100, rate) for rate in losses]


@pytest.mark.parametrize("loss_at", [lambda rate: 1 / rate, lambda _: math.nan])
def test_a_sweep_without_a_best_rate_fails(loss_at):
    with pytest.raises(RunError, match="rate from"):
        track_with(loss_at)[0].sweep(BASELINE)


def test_runs_serve_again_until_the_program_changes():
    track, runs = track_with(lambda rate: abs(rate - 1))
    assert track.sweep(BASELINE) == track.sweep(BASELINE)
    assert len(runs) == 3
    Path("program").write_text("another build")
    track.sweep(BASELINE)
    assert len(runs) == 6


@pytest.mark.parametrize(
    ("loss", "seconds", "goal", "met"),
    [(2, 5, 2, True), (2.01, 1, 2, False), (1, 5.1, 2, False), (math.nan, 1, 2, False), (1, 1, math.nan, False)],
)
def test_the_verdict_needs_both_the_loss_and_the_time(loss, seconds, goal, met):
    assert verdict(Curve([1], [seconds], [loss]), Curve([1], [10], [goal]))[1] == met
