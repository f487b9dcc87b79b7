"""The stage that looks for what a right answer can hide, and for where the time goes."""

import csv
import re
import statistics
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import goldens
import machine
import trainer
from session import KIT, TOY, TOY_MODEL, TOY_TESTS, TRAINER, Check, Session, Skipped
from stage_check import FALLBACK

PROFILER = KIT / "bin/profile_gpt2cu"
# Under the sanitizer a kernel takes up to a hundred times as long, so the long and the card-filling tests stay out.
SANITIZED_TESTS = "-*.MicroBatches*:*.LongAccumulation*:*.Init*:*TwoToThe32*:*Card*"
FP8_TOLERANCE, LISTED_KERNELS = 0.02, 25
# By the major compute capability. On Hopper, cuDNN has instructions that our kernel does not use.
ATTENTION_TARGETS = {8: 0.85, 9: 0.6}
ATTENTION_SHAPES = {
    size: f"-e gpt2:l1,c{heads * size},h{heads} -b 32 -t 1024"
    for size, heads in [(64, 12), (80, 16), (96, 16), (128, 16)]
}


def sanitize(session: Session, name: str, tool: str, command: trainer.Command) -> trainer.Output:
    # The libraries probe the driver with calls that fail on purpose, and their kernels' races are not ours to judge.
    options = ["--report-api-errors", "no"] if tool == "memcheck" else ["--kernel-name", "kns=llmc"]
    output = session.run(
        [session.need_tool("compute-sanitizer"), "--tool", tool, "--error-exitcode", "9", *options, *command]
    )
    summary = re.findall(r"SUMMARY: (.*)", output.text + output.messages)[-1]
    session.require(name, summary, "none", summary.startswith("0 "))
    return output


def sanitize_ops(tool: str, session: Session) -> None:
    tests = TOY_TESTS if session.toy else SANITIZED_TESTS
    sanitize(session, "found", tool, [KIT / "bin/test_gpt2cu", "--gtest_brief=1", f"--gtest_filter={tests}"])


def sanitize_training(session: Session) -> None:
    data = session.text_data(10_000, 10_000)
    for variant in "-r 0", "--optimizer muon --state lean -r 3", "--fp8":
        flags = f"-e gpt2:l2,c768,h12,t1024,v50257 -b 2 -d 4096 -x 2 -m 1 -g 8 --tune off {variant}"
        sanitize(
            session,
            f"found with {variant}",
            "memcheck",
            [TRAINER, *data, *session.flags(flags, f"{TOY} -d 64 -x 1 -v 0 -s 0")],
        )


def nccl(session: Session) -> None:
    """Two ranks, on two cards if there are two. NCCL lets them share one if they seem to be on different hosts."""
    cards = min(machine.card_count(), 2)
    session.record("cards", "two" if cards == 2 else "one, shared over the loopback interface")
    data = session.text_data(100_000, 10_000)
    run = "-e gpt2:l3,c256,h4,t128,v257 -b 2 -d 1024 -x 4 -l 0.001 -c 0.1 -v 0 -s 0 --tune off"
    flags = [*data, *session.flags(run, f"{TOY} -d 128 -x 2")]

    def on_two_ranks(name: str, *more: str) -> trainer.Output:
        def rank(number: int) -> trainer.Output:
            sharing = {"NCCL_HOSTID": f"rank{number}", "NCCL_IB_DISABLE": "1"} if cards == 1 else {}
            place = f"-pn 2 -pr {number} -pg {cards} -pi fs --timeout 30".split()
            command = [TRAINER, *flags, *place, "-pf", session.folder, "-o", session.folder / name, *more]
            return session.run(command, {"NCCL_SOCKET_IFNAME": "lo", **sharing})

        with ThreadPoolExecutor(2) as pool:
            first, _ = pool.map(rank, range(2))
        return first

    # A checkpoint of step 0 holds the two ranks' data order, so one rank that resumes it sees the same tokens.
    on_two_ranks("alone", "-x", "0")
    want = session.run([TRAINER, *flags, "-o", session.folder / "alone", "-y", "1"])
    for stage in "012":
        got = on_two_ranks(stage, "-z", stage)
        session.require_close(f"-z {stage}: losses beside one rank's", got.losses(), want.losses(), 0.005)
        same = "identical weights" in got.messages
        session.require(f"-z {stage}: the ranks' weights", "identical" if same else "differ", "identical", same)


def fp8_loss(session: Session) -> None:
    """Paired runs on text that none sees twice. One seed's luck can exceed the tolerance, so there are three."""
    goldens.compare(session, goldens.TINY_BF16, "--fp8")
    steps, step_tokens, batches = session.pick(1221, 2), session.pick(16384, 64), session.pick(32, 1)
    data = session.text_data(steps * step_tokens, batches * step_tokens)
    flags = (
        f"-e gpt2:l6,c768,h12,t512,v257 -b 32 -x {steps} -k linear -l 0.0005 -u {steps // 10} -q 0 -c 0.1 "
        f"-v {steps} -m {batches} -s 0"
    )
    gaps = []
    for seed in range(1, 1 + session.pick(3, 1)):
        bf16, fp8 = (
            session.train(f"{flags} --seed {seed} {precision}", *data, toy=TOY).validation_losses()[-1]
            for precision in ("", "--fp8")
        )
        session.record(f"seed {seed}: validation loss in BF16 and FP8", f"{bf16:.4f} and {fp8:.4f}")
        gaps.append(fp8 - bf16)
    gap = statistics.mean(gaps)
    name = f"FP8 less BF16, after {steps * step_tokens:,} tokens"
    session.require(name, f"{gap:+.4f}", f"within {FP8_TOLERANCE}", abs(gap) <= FP8_TOLERANCE)


def profiled_step(session: Session) -> trainer.Command:
    """A run outside the profiler fills the tuning cache, so that the kernels are chosen by their true times."""
    command: trainer.Command = [PROFILER, *session.flags("-e d12 -b 64 -r 0", TOY)]
    session.record("without a profiler", session.run(command).text.splitlines()[-1])
    return command


def csv_rows(text: str, column: str) -> list[dict[str, str]]:
    """The rows below the header that names `column`. NVIDIA's tools print their progress above it."""
    lines = text.splitlines()
    header = next(number for number, line in enumerate(lines) if column in line)
    return [row for row in csv.DictReader(lines[header:]) if row[column]]


def nsight_compute(session: Session) -> None:
    # One pass gathers these three metrics, so no kernel is replayed. The card's clocks are left alone.
    time, read, written = "gpu__time_duration.sum", "dram__bytes_read.sum", "dram__bytes_write.sum"
    options = "--nvtx --nvtx-include profiled/ --clock-control none --cache-control none --csv --print-units base"
    options += " --print-metric-name name"
    command = [session.need_tool("ncu"), *options.split(), "--metrics", f"{time},{read},{written}"]
    totals: dict[str, defaultdict[str, float]] = {metric: defaultdict(float) for metric in (time, read, written)}
    calls: Counter[str] = Counter()
    # ncu writes numbers in the locale's way, and "n/a" for what a card does not count.
    for row in csv_rows(session.run([*command, *profiled_step(session)], {"LC_ALL": "C"}).text, "Metric Name"):
        kernel = row["Kernel Name"].removeprefix("void ").replace("<unnamed>::", "").partition("(")[0]
        totals[row["Metric Name"]][kernel] += float(row["Metric Value"].replace(",", "").replace("n/a", "nan"))
        calls[kernel] += row["Metric Name"] == time
    nanoseconds, total = totals[time], sum(totals[time].values())
    session.require("kernels in a step", f"{calls.total()}, taking {total / 1e6:.2f} ms", "at least 1", total > 0)
    lines = [f"{'ms':>9} {'share':>6} {'calls':>6} {'GB/s':>6}  kernel"]
    for kernel in sorted(calls, key=lambda name: -nanoseconds[name])[:LISTED_KERNELS]:
        spent, moved = nanoseconds[kernel], totals[read][kernel] + totals[written][kernel]
        lines.append(f"{spent / 1e6:9.3f} {spent / total:6.1%} {calls[kernel]:6} {moved / spent:6.0f}  {kernel[:90]}")
    session.result.listing = "\n".join(lines)


def nsight_systems(session: Session) -> None:
    nsys, trace = session.need_tool("nsys"), session.folder / "trace.nsys-rep"
    session.run(
        [nsys, "profile", "--trace=cuda,nvtx", "--sample=none", "--cpuctxsw=none", "-o", trace, *profiled_step(session)]
    )
    if not trace.exists():
        raise Skipped("this nsys cannot turn its recording into a report")
    text = session.run([nsys, "stats", "--report", "cuda_gpu_kern_sum", "--format", "csv", trace]).text
    rows = csv_rows(text, "Total Time (ns)")
    session.require("kinds of kernel", str(len(rows)), "at least 1", bool(rows))
    lines = [f"{'share':>6} {'calls':>6}  kernel, over both steps"]
    lines += [f"{row['Time (%)']:>5}% {row['Instances']:>6}  {row['Name'][:100]}" for row in rows[:LISTED_KERNELS]]
    session.result.listing = "\n".join(lines)


def rooflines(session: Session) -> None:
    flags = session.flags("-e d12 -b 64", f"-e {TOY_MODEL} -b 1")
    session.result.listing = session.run([KIT / "bin/bench_kernels", *flags]).text


def attention(session: Session) -> None:
    """A rate is that of a forward and a backward pass together."""
    target = ATTENTION_TARGETS.get(machine.generation() or 0)

    def milliseconds(shape: str, kernel: str) -> list[float]:
        flags = session.flags(f"{shape} --attention {kernel}", f"-e {TOY_MODEL} -b 1")
        output = session.run([KIT / "bin/bench_kernels", "attention", *flags])
        session.result.listing += output.text
        if not session.toy:
            fallback, wanted = FALLBACK.search(output.messages), "tensor cores" if kernel == "own" else "cuDNN"
            found = fallback[0] if fallback else output.text.splitlines()[0]
            session.require(f"kernel with --attention {kernel}", found, wanted, not fallback and wanted in found)
        return [float(a) + float(b) for a, b in re.findall(r"forward (\S+) ms, backward (\S+) ms", output.text)]

    for size, shape in list(ATTENTION_SHAPES.items())[: session.pick(len(ATTENTION_SHAPES), 1)]:
        (ours, records), (cudnn, _) = milliseconds(shape, "own"), milliseconds(shape, "auto")
        name, value = f"ours over cuDNN, heads of {size}", f"{cudnn / ours:.2f} ({ours:.3g} ms, and {cudnn:.3g} ms)"
        if target:
            session.aim(name, value, f"at least {target:.2f}", cudnn / ours >= target)
        else:
            session.record(name, value)
        session.aim("our time for records over text", f"{records / ours:.2f}", "at most 1", records <= ours)


CHECKS = [
    Check("nccl", "two ranks match one, at each -z", nccl, 30, 100),
    Check("memcheck-train", "compute-sanitizer's memcheck on training steps", sanitize_training, 40, 100),
    Check("fp8-loss", "FP8 learns as well as BF16", fp8_loss, 80, 160),
    Check("rooflines", "each op of d12 beside its roofline", rooflines, 20, 60),
    Check("attention", "our attention beside cuDNN's", attention, 30, 90),
    Check("ncu", "a d12 step's kernels, by Nsight Compute", nsight_compute, 40, 100),
    Check("nsys", "a d12 step's kernels, by Nsight Systems", nsight_systems, 20, 60),
    Check("racecheck", "compute-sanitizer's racecheck on the op tests", partial(sanitize_ops, "racecheck"), 60, 180),
    Check("memcheck", "compute-sanitizer's memcheck on the op tests", partial(sanitize_ops, "memcheck"), 60, 180),
    Check("synccheck", "compute-sanitizer's synccheck on the op tests", partial(sanitize_ops, "synccheck"), 40, 120),
]
