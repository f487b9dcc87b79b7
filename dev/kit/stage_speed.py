"""The stage that measures training and generation, each beside its peer."""

import math
import re
import statistics
import sys
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import machine
import report
import trainer
import training
from session import KIT, TOY_MODEL, TRAINER, Check, Session, last_words
from stage_check import require_cudnn
from stage_startup import LIMITS
from training import Bench, Case, gibibytes

H200_RATES = {"d12": 655_000, "d48": 57_800, "d72": 13_000, "d48-fp8": 69_000, "d72-fp8": 16_500}
PLAN_TOLERANCE, GENERATION_TARGET, OPTION_TARGET = 0.03, 5, 0.03
OFFLOAD_STEP_TOKENS = 131_072
# A 24 GiB card has about 23 free.
OFFLOAD_CASES = [("in 24 GiB", "--offload all --device-memory 23", 0.65), ("optimizer", "--offload optimizer", 0.90)]


@cache
def bench_of(session: Session) -> Bench:
    """One for the stage, so that the checks share the runs that they have in common."""
    with trainer.random_shard(session.pick(2 * training.FULL_STEP_TOKENS, 1000), session.pick(50257, 257)) as shard:
        kept = session.scratch / shard.name
        kept.write_bytes(shard.read_bytes())
    return Bench(TRAINER, True, kept, session.run)


def case_of(session: Session, name: str) -> Case:
    case = training.GPU_CASES[name]
    if not session.toy:
        return case
    return replace(case, model=TOY_MODEL, step_tokens=64, flags=f"{case.flags} -b 1", peer_batch=1, seq_len=64, steps=2)


def beside_peer(session: Session, packages: list[str], name: str, target: float, ratio: Callable[[], float]) -> None:
    """A peer that is missing or fails says nothing about the trainer, so it costs only the ratio."""
    try:
        if missing := [package for package in packages if not machine.version_of(package)]:
            raise trainer.RunError(f"{sys.executable} lacks {' and '.join(missing)}; set PYTHON to one that has it")
        measured = ratio()
    except trainer.RunError as error:
        return session.record(name, last_words(error), f"at least {target:.2f}", report.SKIPPED)
    session.aim(name, f"{measured:.2f}", f"at least {target:.2f}", measured >= target)


def measure_rate(session: Session, bench: Bench, case: Case, peer_packages: list[str], h200_rate: int = 0) -> None:
    chosen, planned = bench.plan(case)
    ours = bench.ours(case)
    require_cudnn(session, ours.output)
    loss = ours.output.losses()[-1]
    session.require("last loss", f"{loss:.3f}", "finite", math.isfinite(loss))
    rate = case.step_tokens / ours.seconds
    value = f"{rate:,.0f}" + ("" if ours.mfu is None else f" ({ours.mfu:.1f}% MFU)")
    if h200_rate:
        session.aim_on_h200(f"tok/s with {chosen}", value, f"at least {h200_rate:,}", rate >= h200_rate)
    else:
        session.record(f"tok/s with {chosen}", value)
    within = f"within {PLAN_TOLERANCE:.0%}"
    if ours.peak_bytes:
        gap = planned / ours.peak_bytes - 1
        value = f"{gibibytes(planned)} and {gibibytes(ours.peak_bytes)}: {gap:+.1%}"
        session.aim("--dry-run and the measured peak", value, within, abs(gap) <= PLAN_TOLERANCE)
        if case.within_80_gb:
            most = training.GIB_OF_AN_80_GB_CARD * 2**30
            session.aim(
                "peak, for an 80 GB card",
                gibibytes(ours.peak_bytes),
                f"at most {gibibytes(most)}",
                ours.peak_bytes <= most,
            )
    else:
        session.record("--dry-run and the measured peak", "nvidia-smi shows no memory in use", within, report.SKIPPED)

    def ratio() -> float:
        peer = bench.peer(case, session.build.peer_device)
        session.record(
            "torch.compile's tok/s", f"{case.step_tokens / peer.seconds:,.0f}, in {gibibytes(peer.peak_bytes)}"
        )
        return peer.seconds / ours.seconds

    assert case.target
    beside_peer(session, peer_packages, "ours over torch.compile", case.target, ratio)


def training_rate(name: str, session: Session) -> None:
    measure_rate(session, bench_of(session), case_of(session, name), ["torch"], H200_RATES[name])


def muon(session: Session) -> None:
    added, share = bench_of(session).muon_cost(case_of(session, "d12"), case_of(session, "d12-muon"))
    value = f"{share:.2%} ({1000 * added:.1f} ms)"
    session.aim("added to a step", value, f"at most {training.MUON_TARGET:.0%}", share <= training.MUON_TARGET)


def masks_and_dropout(session: Session) -> None:
    bench, case = bench_of(session), case_of(session, "d12")
    masked = session.scratch / "masked.bin"
    trainer.write_masked_shard(masked, case.step_tokens // case.seq_len, case.seq_len, session.pick(50257, 257))
    for name, flags in ("a loss mask", ["-i", str(masked)]), ("dropout", ["--dropout", "0.1"]):
        share = bench.measure([*bench.command(case), *flags]).seconds / bench.ours(case).seconds - 1
        session.aim(f"added by {name}", f"{share:+.2%}", f"at most {OPTION_TARGET:.0%}", share <= OPTION_TARGET)


def packed_records(session: Session) -> None:
    """Short records have less attention to compute than a row of text, so their step should take no longer."""
    bench, case = bench_of(session), case_of(session, "d12")
    packed, rows = session.folder / "packed.bin", case.step_tokens // case.seq_len
    trainer.write_masked_shard(packed, rows, case.seq_len, session.pick(50257, 257), mean_length=case.seq_len // 8)
    ours, text = bench.measure([*bench.command(case), "-i", packed]), bench.ours(case)
    require_cudnn(session, ours.output)
    share = ours.seconds / text.seconds - 1
    value = f"{share:+.2%} ({1000 * ours.seconds:.0f} ms, and {1000 * text.seconds:.0f} ms)"
    session.aim("a step of records beside one of text", value, "at most 0%", share <= 0)


def offload(session: Session) -> None:
    """All three runs have lean state, as d72 has on a 24 GB card. The first of their two steps warms up."""
    bench = bench_of(session)
    case = replace(case_of(session, "d72"), within_80_gb=False, steps=2)
    case = replace(case, step_tokens=session.pick(OFFLOAD_STEP_TOKENS, case.step_tokens)).plus("--state lean")

    def rate(flags: str) -> float:
        return case.step_tokens / bench.ours(case.plus(flags)).output.step_seconds()[-1]

    resident = rate("--offload none")
    session.record("resident tok/s", f"{resident:,.0f}")
    for name, flags, target in OFFLOAD_CASES:
        share = rate(flags) / resident
        value = f"{share:.2f} ({share * resident:,.0f} tok/s with {bench.plan(case.plus(flags))[0]})"
        session.aim(f"{name}, over resident", value, f"at least {target:.2f}", share >= target)
    bus = float(session.run([LIMITS, "duplex"]).text)
    session.record("the bus, each way while both are busy", f"{bus / 1e9:.1f} GB/s")


def generation(session: Session) -> None:
    """Random weights take as long as trained ones. Both sides draw greedily from the end-of-text token, in BF16."""
    model = TOY_MODEL if session.toy else "d12"
    tokens, rounds = session.pick(256, 2), session.pick(6, 2)

    def median_rate(printed: str) -> float:
        """The first round warms up."""
        return statistics.median(map(float, re.findall(r"([\d.]+) tok/s", printed)[1:]))

    flags = f"-e {model} --max-tokens {tokens} --temperature 0 --keep-going"
    ours = median_rate("".join(session.train(flags, "generate", "--prompt", "").messages for _ in range(rounds)))
    session.record("tok/s", f"{ours:,.0f}")

    def ratio() -> float:
        sizes = map(str, (*training.shape_of(model), tokens, rounds))
        command = [sys.executable, str(KIT / "python/torch_generate.py"), *sizes, session.build.peer_device]
        theirs = median_rate(session.run(command).text)
        session.record("transformers' tok/s", f"{theirs:,.0f}")
        return ours / theirs

    beside_peer(session, ["torch", "transformers"], "ours over transformers", GENERATION_TARGET, ratio)


CHECKS = [
    Check("d12", "d12's training rate", partial(training_rate, "d12"), 80, 200),
    Check("d48", "d48's training rate", partial(training_rate, "d48"), 100, 240),
    Check("d72", "d72's training rate, within 80 GB", partial(training_rate, "d72"), 110, 260),
    Check("d12-muon", "Muon's share of a d12 step", muon, 15, 80),
    Check("d48-fp8", "d48's training rate in FP8", partial(training_rate, "d48-fp8"), 35, 240),
    Check("d72-fp8", "d72's training rate in FP8, within 80 GB", partial(training_rate, "d72-fp8"), 40, 260),
    Check("d72-offload", "d72 with its state in host memory", offload, 100, 300),
    Check("d12-options", "what a loss mask and dropout add to a d12 step", masks_and_dropout, 20, 80),
    Check("d12-packed", "a d12 step of packed records beside one of text", packed_records, 15, 80),
    Check("generate", "one stream of d12", generation, 40, 120),
]
