"""Races the recipe against GPT-2 with AdamW, or compares precisions, on real text that no run sees twice."""

import argparse
import statistics
import sys
from dataclasses import replace
from pathlib import Path

import corpus
import loss_figure
import trainer
from gpt2tool.formats.shard_file import tokens_in_shard
from race_runs import BASELINE, RECIPE, TARGET, Arm, Curve, Setup, Track, verdict
from tables import print_table

TOLERANCE = 0.02
SETUPS = {
    "gpu": Setup("l12,c768,h12,t1024,v257", 16, 1024, 3000, 2**19, 20, 5e-4),
    "cpu": Setup("l4,c128,h2,t128,v257", 8, 128, 3000, 2**16, 10, 4e-3),
    "cpu-small": Setup("l2,c64,h1,t64,v257", 16, 64, 1500, 2**15, 10, 8e-3),
    "emulator": Setup("l2,c32,h1,t16,v257", 8, 16, 500, 2**13, 1, 4e-3),
}
Results = dict[Arm, list[Curve]]  # a curve for each seed; the first arm is the one to compare with


def mean_loss(curves: list[Curve]) -> float:
    return statistics.mean(curve.final_loss for curve in curves)


def time_label(track: Track) -> str:
    return "Seconds of training" if track.device == "gpu" else "CPU seconds, one thread"


def tuned_baseline(track: Track) -> Arm:
    best, losses = track.sweep(BASELINE)
    print_table(
        ["`-l`, first seed", *(f"{rate:g}" for rate in losses)],
        [[best.name, *(f"{loss:.4f}" for loss in losses.values())]],
    )
    return best


def run_and_print(track: Track, arms: list[Arm]) -> Results:
    results = dict(zip(arms, track.side_by_side(track.curves, arms), strict=True))
    header = ["Run", "Tokens", *(f"Seed {seed}" for seed in track.setup.seeds), "Mean", time_label(track)]
    rows = [
        [
            arm.name,
            f"{track.steps(arm) * track.setup.step_tokens:,}",
            *(f"{curve.final_loss:.4f}" for curve in curves),
            f"{mean_loss(curves):.4f}",
            f"{statistics.mean(curve.seconds[-1] for curve in curves):.1f}",
        ]
        for arm, curves in results.items()
    ]
    shown = slice(-1 if track.device == "emulator" else None)  # The emulator's times say nothing about a GPU's.
    print_table(header[shown], [row[shown] for row in rows])
    return results


def race_recipe(track: Track) -> Results:
    results = run_and_print(track, [tuned_baseline(track), RECIPE])
    print(f"The target is {TARGET}.\n")
    for seed, baseline, recipe in zip(track.setup.seeds, *results.values(), strict=True):
        words, met = verdict(recipe, baseline)
        print(f"- Seed {seed}: {words}: {'met' if met else 'MISSED'}")
    print()
    return results


def race_precisions(track: Track) -> Results:
    precisions = {"lean": "--state lean"}
    if trainer.has_fp8(str(track.programs[BASELINE.family])):
        precisions["FP8"] = "--fp8"
    results: Results = {}
    # At too high a rate a run stalls, and chance then outweighs the precision.
    for full in tuned_baseline(track), RECIPE:
        others = [
            replace(full, name=f"{full.name}, {name}", flags=f"{full.flags} {flags}")
            for name, flags in precisions.items()
        ]
        results |= run_and_print(track, [full, *others])
        for arm in others:
            met = mean_loss(results[arm]) - mean_loss(results[full]) <= TOLERANCE
            print(f"- {arm.name}: a mean loss at most {TOLERANCE} higher: {'met' if met else 'MISSED'}")
        print()
    return results


def main() -> None:
    races = {"recipe": race_recipe, "precisions": race_precisions}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("build", type=Path, help="the folder that has train_gpt2 and train_llama")
    parser.add_argument("experiment", choices=races)
    parser.add_argument(
        "--folder",
        type=Path,
        default=Path("build/loss_race"),
        help="keeps the corpus, and in runs/ the finished runs, which serve again until their program changes",
    )
    parser.add_argument("--jobs", type=int, choices=range(1, 33), default=1, metavar="N", help="runs at once on a CPU")
    parser.add_argument("--figure", type=Path, help="an .svg or .png of validation loss against time")
    parser.add_argument("--small", action="store_true", help="on a CPU: a smaller model, in about a tenth of the time")
    options = parser.parse_args()

    build = options.build.absolute()
    programs = {BASELINE.family: build / "train_gpt2", RECIPE.family: build / "train_llama"}
    if not programs[RECIPE.family].exists():
        parser.error(f"'{options.build}' has no train_llama; run make {options.build / 'train_llama'}")
    device, device_name = trainer.device_of(str(programs[BASELINE.family]))
    setup = SETUPS["cpu-small" if device == "cpu" and options.small else device]
    if device == "emulator" and (options.experiment == "recipe" or options.figure):
        parser.error("the emulator's times mean nothing, so it has no race and no figure; use a CPU or GPU build")
    train, validation = corpus.build(options.folder / "corpus")
    # An epoch visits each micro-batch of the shard once.
    for shard, needed in (train, setup.steps * setup.step_tokens), (validation, setup.validation_tokens):
        if needed >= tokens_in_shard(shard):
            sys.exit(f"{shard} is too short for {needed:,} tokens: some would be seen twice")
    jobs = 1 if device == "gpu" else options.jobs
    track = Track(programs, device, setup, ["-i", train, "-j", validation], options.folder / "runs", jobs)
    print(
        f"`{setup.sizes}` with `-b {setup.batch}` on {device_name}; "
        f"final loss on {setup.validation_tokens:,} held-out tokens\n",
        flush=True,
    )
    try:
        results = races[options.experiment](track)
    except trainer.RunError as error:
        sys.exit(str(error))
    if options.figure:
        curves = {arm.name: each for arm, each in results.items()}
        loss_figure.draw(curves, setup, time_label(track), options.figure)


if __name__ == "__main__":
    main()
