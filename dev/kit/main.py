"""Tests and measures this machine's GPU with the trainers, one stage at a time."""

import argparse
import math
import signal
import sys
import tempfile
import time
from pathlib import Path

import machine
import report
import stage_check
import stage_deep
import stage_llama
import stage_speed
import stage_startup
from session import TRAINER, Build, Check, Session

STAGES = dict(zip(report.STAGES, [stage_check, stage_speed, stage_startup, stage_deep, stage_llama], strict=True))


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise ValueError(text)
    return float(text)


def parse_arguments() -> tuple[argparse.Namespace, list[Check]]:
    listing = [
        f"{stage}:\n" + "".join(f"  {check.name:18}{check.about}\n" for check in module.CHECKS)
        for stage, module in STAGES.items()
    ]
    parser = argparse.ArgumentParser(
        prog="./run",
        description=__doc__,
        epilog="\n".join(
            [*listing, "Exit status: 0 all is well, 1 a check failed, 2 bad usage, 3 a target was missed."]
        ),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("stage", choices=STAGES)
    add("checks", nargs="*", default=[], metavar="CHECK", help="only these, in this order")
    add("-o", "--output", type=Path, metavar="DIR", help="for report.md and the logs [report, or toy-report]")
    add("--scratch", type=Path, default=".", metavar="DIR", help="for model files, on the disk to be measured [.]")
    add("--minutes", type=positive, default=9.0, metavar="M", help="for the whole stage [9]")
    add("--timeout", type=positive, metavar="SECONDS", help="for each check, in place of its own limit")
    add("--toy", action="store_true", help="rehearse with tiny models, whose speeds mean nothing")
    options = parser.parse_intermixed_args()
    options.output = options.output or Path("toy-report" if options.toy else "report")
    known: dict[str, Check] = {check.name: check for check in STAGES[options.stage].CHECKS}
    if unknown := [name for name in options.checks if name not in known]:
        parser.error(f"{options.stage} has no check {', '.join(unknown)}; it has {', '.join(known)}")
    if not options.scratch.is_dir():
        parser.error(f"--scratch '{options.scratch}' is not a folder")
    return options, [known[name] for name in options.checks or known]


def main() -> int:
    start = time.monotonic()
    options, checks = parse_arguments()
    # As exceptions, these signals end the running program and remove the scratch files on their way out.
    for number in signal.SIGTERM, signal.SIGHUP, signal.SIGINT:
        signal.signal(number, lambda received, _: sys.exit(128 + received))
    build = Build()
    rows = {"Kit": build.name + (", at toy size: its speeds mean nothing" if options.toy else "")}
    rows |= machine.describe(TRAINER, build.environment)
    try:
        results = report.Report(options.output, rows)
        results.save()
        scratch = tempfile.TemporaryDirectory(prefix="gpu-kit-", dir=options.scratch)
    except (OSError, ValueError) as error:
        print(f"./run: error: {error}", file=sys.stderr)
        return 2
    print("".join(f"{name}: {value}\n" for name, value in rows.items()), flush=True)
    with scratch:
        session = Session(options.stage, build, results, Path(scratch.name).resolve(), options.toy)
        done = [session.run_check(check, start + 60 * options.minutes, options.timeout) for check in checks]

    print(f"\n{options.stage}: {report.tally(done)}, in {time.monotonic() - start:.0f} s. See {results.markdown}")
    for result in done:
        if result.status != report.PASSED:
            print(f"  {result.check}: {result.status} {result.reason}".rstrip())
    statuses = {result.status for result in done}
    return 1 if statuses & {*report.FAILURES} else 3 if report.MISSED in statuses else 0


if __name__ == "__main__":
    sys.exit(main())
