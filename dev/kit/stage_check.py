"""The stage that asks whether the trainer computes the right thing on this card."""

import filecmp
import json
import math
import random
import re
from collections import Counter
from dataclasses import replace
from functools import partial
from pathlib import Path

import goldens
import trainer
import training
from session import KIT, TOY, TOY_MODEL, TOY_TESTS, TRAINER, Check, Session, TimedOut, last_words

SUITE_SECONDS = 120
FALLBACK = re.compile(r".*our own.*")


def require_cudnn(session: Session, output: trainer.Output) -> None:
    """Our own kernels give the same results more slowly, so a fallback would pass every other check."""
    fallback = FALLBACK.search(output.messages)
    libraries = output.setting("libraries")
    session.require("attention", fallback[0] if fallback else libraries, "cuDNN", not fallback and "cuDNN" in libraries)


def start(session: Session) -> None:
    with trainer.random_shard(1000, 257) as shard:
        output = session.run([TRAINER, *trainer.SMALLEST_RUN, "-i", shard, "--tune", "off"])
    session.record("device", output.setting("device"))
    session.report.machine["Libraries"] = output.setting("libraries")
    session.require_close("loss before training, beside ln V", output.losses(), [math.log(257)], 0.2)


def tiny_in_bf16(session: Session) -> None:
    for flags in "", "-w 0 --attention own", "--state lean -r 3 -ge 2":
        goldens.compare(session, goldens.TINY_BF16, flags)


def ops(program: Path, session: Session) -> None:
    """Each suite has a process of its own, because one fault on a GPU fails every later call in that process."""
    wanted = TOY_TESTS if session.toy else "*"
    listing = session.run([program, "--gtest_list_tests", f"--gtest_filter={wanted}"]).text
    suites = re.findall(r"^(\S+\.).*\n((?:  .*\n)+)", listing, re.MULTILINE)
    session.require("suites", str(len(suites)), "at least 1", bool(suites))
    for suite, names in suites:
        tests = [suite + line.split()[0] for line in names.splitlines()]
        try:
            text = session.run([program, f"--gtest_filter={':'.join(tests)}"], limit=SUITE_SECONDS).text
        except (trainer.RunError, TimedOut) as error:
            verdict, reason = session.explain(error)
            failed = re.findall(r"^\[  FAILED  \] \S+\.(\S+) \(", getattr(error, "printed", ""), re.MULTILINE)
            session.record(suite[:-1], ", ".join(failed) or reason, "all pass", verdict)
            continue
        passed, skipped = (len(re.findall(rf"^\[ +{word} \] \S+ \(", text, re.MULTILINE)) for word in ("OK", "SKIPPED"))
        value = f"{passed} passed" + (f", {skipped} skipped" if skipped else "")
        session.require(suite[:-1], value, "all pass", passed + skipped == len(tests))


def d12_on_text(session: Session) -> None:
    data = session.text_data(session.pick(200 * 16 * 1024, 1000), session.pick(16 * 1024, 64))
    run = session.folder / "run"
    flags = "-e d12 -b 16 -t 1024 -x 200 -l 0.0006 -u 20 -q 0.1 -c 0.1 -v 200 -m 1 -s 200 -g 32"
    output = session.train(flags, *data, "-o", run, toy=f"{TOY} -x 4 -u 0 -l 0.02 -g 2")
    require_cudnn(session, output)
    first, *_, last = output.validation_losses()
    # Only a model that uses its context can beat the entropy of the tokens. A toy only has to learn something.
    counts = Counter(Path(data[1]).read_bytes()[1024::2])
    entropy = -sum(count * math.log(count / counts.total()) for count in counts.values()) / counts.total()
    most = first - 0.2 if session.toy else entropy
    session.require("validation loss", f"{last:.3f}, from {first:.3f}", f"at most {most:.2f}", last <= most)
    # Another batch makes other products and another attention plan, and so rounds differently.
    scored = session.train("-b 3 --json", "eval", "-e", run, *data[:2])
    fallback = FALLBACK.search(scored.messages)
    session.require("attention in eval", fallback[0] if fallback else "no fallback", "no fallback", not fallback)
    session.require_close("eval's loss beside that", [json.loads(scored.text)["loss"]], [last], 0.01)


def save_and_resume(variant: str, session: Session, toy: str = TOY, program: Path = TRAINER) -> None:
    data = session.text_data(session.pick(20 * 16 * 1024, 1000), 1000)
    steps = session.pick(20, 2)
    model = f"model_{steps:08}.bin"
    unbroken, again = session.folder / "unbroken", session.folder / "again"
    flags = f"-e d12 -b 16 -t 1024 -x {steps} -l 0.0006 -v 0 -s 0 {variant}"
    session.train(f"{flags} -n {steps // 2}", *data, "-o", unbroken, toy=toy, program=program)
    session.train(flags, *data, "-o", again, toy=toy, program=program)
    for path in unbroken.glob(f"*_{steps:08}*"):
        path.rename(session.folder / path.name)
    resumed = len(session.train("-y 1", "-o", unbroken, program=program).losses())
    session.require("steps after resuming", str(resumed), str(steps // 2), resumed == steps // 2)
    for name, folder in ("a second run's model", again), ("the resumed run's model", unbroken):
        same = filecmp.cmp(session.folder / model, folder / model, shallow=False)
        session.require(name, "the same bytes" if same else "other bytes", "the same bytes", same)


def d72_first_step(session: Session) -> None:
    case, vocabulary = training.D72_FIRST_STEP, session.pick(50257, 257)
    if session.toy:
        case = replace(case, model=TOY_MODEL, step_tokens=64, seq_len=64)
    with trainer.random_shard(4096, vocabulary) as shard:
        output = training.Bench(TRAINER, True, shard, session.run).first_step(case)
    require_cudnn(session, output)
    # Each logit sums C weights of deviation 0.02 times a normalised vector, and half its variance adds to the loss.
    # The mean over 1,024 random targets has a deviation of 0.034.
    expected = math.log(vocabulary) + training.shape_of(case.model)[1] * 0.02**2 / 2
    session.require_close(f"loss beside the expected {expected:.2f}", output.losses(), [expected], 0.15)
    session.require("gradient norm", str(output.norms()[0]), "finite, and not 0", 0 < output.norms()[0] < math.inf)
    assert output.first_step_seconds is not None
    session.aim_seconds("launch to end of first step, untuned", output.first_step_seconds, training.FIRST_STEP_TARGET)


def packed_records(session: Session) -> None:
    """A model that has learnt to use its context scores the same records packed into rows, and each in its own row."""
    seq_len, rows, model = session.pick(1024, 64), session.pick(8, 1), session.folder / "model"
    data = session.text_data(session.pick(100 * 16 * 1024, 1000), rows * (seq_len + 1))
    training_flags = "-e d12 -b 16 -t 1024 -x 100 -l 0.0006 -u 20 -v 0 -s 0"
    session.train(training_flags, *data, "-o", model, toy=f"{TOY} -x 2 -u 0 -l 0.02")
    text, draws = Path(data[1]).read_bytes()[1024::2], random.Random(0)
    packed = [
        trainer.cut_into_records(text[row * (seq_len + 1) :][: seq_len + 1], seq_len // session.pick(8, 2), draws)
        for row in range(rows)
    ]
    steps = []
    alone = [[record] for row in packed for record in row]
    for name, shard_rows, kernel in ("packed", packed, "auto"), ("packed", packed, "own"), ("alone", alone, "auto"):
        shard = session.folder / f"{name}.bin"
        trainer.write_records(shard, shard_rows, seq_len)
        flags = f"-b {len(shard_rows)} -t {seq_len} -x 1 -v 0 -s 0 --tune off --attention {kernel}"
        steps.append(session.train(flags, "-e", model, "-i", shard))
    require_cudnn(session, steps[0])
    fallback = FALLBACK.search(steps[1].messages)
    session.require("--attention own", fallback[0] if fallback else "no fallback", "no fallback", not fallback)
    for step, label in (steps[0], ""), (steps[1], " with --attention own"):
        session.require_close(f"loss{label} beside that of the records alone", step.losses(), steps[2].losses(), 0.005)
        session.require_close(
            f"gradient norm{label} beside theirs", step.norms(), steps[2].norms(), 0.02, relative=True
        )


def odd_batch(session: Session) -> None:
    """A weight's gradient sums over the tokens, and cuBLASLt has had faults in splitting such a sum unevenly.

    Only a row's last token is a target, so a sum that lost its remainder would lose much of the gradient.
    """
    seq_len, shard, draws = session.pick(683, 11), session.folder / "rows.bin", random.Random(0)
    trainer.write_records(shard, [[draws.randbytes(seq_len + 1)] for _ in range(3)], seq_len, targets=1)
    flags = f"-e {TOY_MODEL if session.toy else 'd12'} -t {seq_len} -d {3 * seq_len} -x 1 -v 0 -s 0"
    whole, in_parts = (session.train(f"{flags} -b {batch}", "-i", shard) for batch in (3, 1))
    # The mean of three losses keeps most of the rounding of their BF16 logits.
    session.require_close("loss beside three micro-batches'", whole.losses(), in_parts.losses(), 0.03)
    session.require_close("gradient norm beside theirs", whole.norms(), in_parts.norms(), 0.02, relative=True)


def fp8_accumulation(session: Session) -> None:
    """Only a step of several micro-batches has FP8 products that add to their results, which have hung on Hopper."""
    data = session.text_data(session.pick(3 * 65536, 1000), 1000)
    flags, toy = "-e d12 -b 16 -t 1024 -d 65536 -x 3 --state full -v 0 -s 0", f"{TOY} -d 128 -x 1"
    fp8, bf16 = (session.train(f"{flags} {precision}", *data, toy=toy) for precision in ("--fp8", ""))
    session.require_close("losses beside BF16's", fp8.losses(), bf16.losses(), 0.1)
    session.require_close("first gradient norm beside BF16's", fp8.norms()[:1], bf16.norms()[:1], 0.1, relative=True)


def full_memory(session: Session) -> None:
    flags = "-e d24 -r 0 -x 1 -v 0 -s 1 -g 8"
    plan = session.train(f"{flags} -b 1 --dry-run", toy=TOY)
    taken = (f"{row} {plan.planned_bytes(row) / 2**20:.0f} MiB" for row in ("context", "libraries"))
    session.record("before the plan", ", ".join(taken))
    largest = int(re.findall(r"largest -b +(\d+)", plan.text)[0])
    data = session.text_data(session.pick(largest * 1024, 1000), 1000)
    try:
        output = session.train(f"{flags} -b {largest}", *data, toy=f"{TOY} -g 2")
    except trainer.RunError as error:  # even a refusal, which elsewhere only means that the card is small
        return session.require(f"a step with -b {largest}", last_words(error), "runs", False)
    whole = "cut short" not in output.messages and all(map(math.isfinite, output.losses()))
    session.require(f"a step and a sample with -b {largest}", "ran" if whole else "failed", "runs", whole)
    require_cudnn(session, output)


# The first four are the main job. Their limits add up to three minutes, so that not even a hang delays its verdict.
CHECKS = [
    Check("start", "the smallest run", start, 2, 20),
    Check("d12-text", "d12 learns from real text", d12_on_text, 25, 55),
    Check("resume", "d12 repeats and resumes bit for bit", partial(save_and_resume, "--optimizer adamw"), 25, 60),
    Check("d72-first-step", "d72's first step, within 80 GB", d72_first_step, 15, 45),
    Check("tiny-fp32", "llm.c's tiny run, in FP32", partial(goldens.compare, golden=goldens.TINY_FP32), 3, 30),
    Check("tiny-bf16", "llm.c's tiny run, in BF16", tiny_in_bf16, 10, 60),
    Check("ops-bf16", "every op and the model against FP64, in BF16", partial(ops, KIT / "bin/test_gpt2cu"), 30, 200),
    Check("d12-bf16", "llm.c's d12 run, in BF16", partial(goldens.compare, golden=goldens.D12_BF16), 15, 60),
    Check("d12-fp32", "llm.c's d12 run, in FP32", partial(goldens.compare, golden=goldens.D12_FP32), 5, 30),
    Check("packed", "packed records score as they do alone", packed_records, 25, 80),
    Check("odd-batch", "a batch that no tile divides", odd_batch, 12, 40),
    Check("fp8-accumulate", "FP8 over several micro-batches", fp8_accumulation, 15, 45),
    Check("full-memory", "the largest batch that the plan allows runs", full_memory, 20, 80),
    Check(
        "resume-muon",
        "Muon in lean state repeats and resumes",
        partial(save_and_resume, "--optimizer muon --state lean"),
        25,
        80,
    ),
    Check(
        "ops-fp32", "every op and the model against FP64, in FP32", partial(ops, KIT / "bin/test_gpt2fp32cu"), 30, 200
    ),
]
