"""Today's build keeps what the last release promised. `make test-release` builds that release first."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import QUICK, ROOT, TINY, TINY_DATA, assert_close, random_tokens, train
from ranks import SMALL, train_on
from state_format import read_state

pytestmark = pytest.mark.release

RELEASE = ROOT / os.environ.get("RELEASE_FOLDER", "build/release")
EXACT = os.environ.get("EXACT") == "1"
BF16 = "emulated-bf16"
# Another order of summation can move a logit to the next BF16 value. Nearly all of the tiny model's logits are below
# 1, where those values lie at most 2^-8 apart, and a mean loss moves by far less than each of its logits may.
BF16_LOSS_TOLERANCE = 2**-8
# In FP32 that order follows the library and the CPU. Sums here have at most 384 terms, so it moves a result by about
# sqrt(384) 2^-24, which is 1.2e-6 of itself. Losses are below 6, and are printed to 1e-6.
FP32_LOSS_TOLERANCE = 6 * 1.2e-6 + 1e-6
FP32_NORM_TOLERANCE = 1.01e-4  # the last digit that is printed

NUMBER = r"[-+]?(?:\d[\d.]*(?:e[-+]?\d+)?|nan)"
TIMING = rf"{NUMBER}%? ?(?=(?:ms|s|tok/s|tokens/s|GB/s|bf16 MFU)\b)"
MEMORY = rf"{NUMBER} [KMGT]iB|(?<=largest -b) +\d+|(?<=the largest batch takes).*"
SUMMED = rf"\b(loss|norm|perplexity|trl|tel|per byte)\b[\": ]+{NUMBER}"
LIBRARIES = r"(?:oneDNN|OpenBLAS|our own AVX)[^;\n]*"
# Whether these lines appear at all depends on how long the work takes.
PROGRESS = r"(?m)^[a-z ]+ \d+% [\d.]+ \w+ of [\d.]+ \w+.*\n"
TIMED_METRICS = {"seconds", "tokens_per_second", "mfu"}

FP32_RUN = f"{QUICK} -x 6 -u 2 -q 0.1 -c 0.1 -v 3 -n 3 -o run"
BF16_RUN = f"{QUICK} -b 1 -x 2 -v 0 -n 1 -o run --tune off"
TRAINED = TINY / "llmc_run/model_00000015.bin"


@contextmanager
def inside(folder):
    """Each side has a folder of its own, which bears the same name while in use, because state files record it."""
    Path(folder).mkdir(exist_ok=True)
    Path(folder).rename("work")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir("work")
        yield
    Path("work").rename(folder)


def run_both(flags, build="cpu", ranks=1):
    """Runs the release in old/ and today's build in new/, and compares what they print."""
    outputs = []
    for folder, program in [("old", f"{RELEASE.name}/{build}"), ("new", build)]:
        with inside(folder):
            outputs.append(train(flags, program) if ranks == 1 else train_on(ranks, flags, program))
    old, new = outputs
    assert old.out or old.err
    assert_lines_kept(old.out, new.out, build)
    assert_lines_kept(old.err, new.err, build)
    if EXACT:
        assert_no_larger_plan(old.out, new.out)
    losses = rf'(?:^|^val |\| |")loss[": ]+({NUMBER})'
    if old.column(losses):
        assert_close(
            new.column(losses), old.column(losses), FP32_LOSS_TOLERANCE if build == "cpu" else BF16_LOSS_TOLERANCE
        )
    if build == "cpu" and old.val_losses:
        assert_close(bits_over_losses(new), bits_over_losses(old), relative=1e-6)
    if old.norms and build == "cpu":
        assert_close(new.norms, old.norms, FP32_NORM_TOLERANCE)
    return old, new


def bits_over_losses(run):
    """Bits per byte are the loss in another unit, so only the printed digits may move their ratio."""
    bits = re.findall(rf"val bits per byte ({NUMBER})", run.err)
    return [len(bits), *(float(each) / loss for each, loss in zip(bits, run.val_losses, strict=False))]


def assert_no_larger_plan(old, new):
    def sizes(text):
        rows = re.findall(rf"^  (?:total|offloaded) +({NUMBER}) ([KMGT])iB", text, re.MULTILINE)
        return [float(number) * 1024 ** "KMGT".index(unit) for number, unit in rows]

    assert all(now <= was for was, now in zip(sizes(old), sizes(new), strict=True)), old + new


def assert_lines_kept(old, new, build):
    """The release's lines must all be there, in their order. New lines may stand between them."""

    def lines(text):
        text = re.sub(TIMING, "#", re.sub(PROGRESS, "", text))
        text = re.sub(MEMORY, "#", text)
        if not EXACT:
            text = (
                re.sub(LIBRARIES, "#", re.sub(SUMMED, r"\1 #", text)) if build == "cpu" else re.sub(NUMBER, "#", text)
            )
        kept = [" ".join(line.split()) for line in text.splitlines() if not line.startswith("emulator:")]
        return sorted(kept, key=lambda line: "training paused" in line)  # A save in the background ends when it will.

    if not EXACT:  # Since bb004cf, this row goes on to give the files and the epochs.
        old, new = (re.sub(r"(?m)^(\| data +\| \d+ tokens).*", r"\1", text) for text in (old, new))
    remaining = iter(lines(new))
    for line in lines(old):
        assert line in remaining, f"the release printed\n{line}\nand today's build printed\n{new}"


def assert_same_files(folder, build="cpu", trained=True):
    same_bits = not trained or EXACT
    names = [path.name for path in Path("old", folder).iterdir()]
    assert any(name.startswith("model_") for name in names)
    for name in names:
        old, new = Path("old", folder, name).read_bytes(), Path("new", folder, name).read_bytes()
        if name.startswith("model_") and not any(old[32:40]):  # bb004cf does not record how a model was trained.
            new = new[:32] + old[32:40] + new[40:]
        if name.startswith("DONE_") and not old:  # bb004cf does not name the best step there.
            continue
        if name == "metrics.jsonl":
            for was, now in zip(map(json.loads, old.splitlines()), map(json.loads, new.splitlines()), strict=True):
                assert was.keys() <= now.keys()
                if not same_bits and "val_bits_per_byte" in was:  # It moves only as the loss does, in nine digits.
                    unit = was.pop("val_bits_per_byte") / was["val_loss"]
                    assert now["val_bits_per_byte"] == pytest.approx(unit * now["val_loss"], rel=2e-8)
                if same_bits or build == "cpu":
                    for key in was.keys() - TIMED_METRICS:
                        tolerance = (
                            FP32_NORM_TOLERANCE if key == "norm" else FP32_LOSS_TOLERANCE if "loss" in key else 0
                        )
                        assert now[key] == pytest.approx(was[key], rel=0, abs=0 if same_bits else tolerance), key
        elif name == "main.log":
            assert_lines_kept(old.decode(), new.decode(), build)
        elif name.startswith("state_"):
            if EXACT and old != new:  # Today's file may record more settings.
                (settings, arrays), now = (read_state(Path(side, folder, name)) for side in ("old", "new"))
                assert set(settings) <= set(now[0])
                same = arrays == now[1]
                assert same, f"{name} differs from the release's"
        elif same_bits or not name.startswith("model_"):
            same = old == new  # kept out of the assertion, which would print both files
            assert same, f"{name} differs from the release's"
        else:
            assert (new[:32], len(new)) == (old[:32], len(old))


def rewind_both_to_the_releases_checkpoint():
    """Leaves in old/run and new/run what the release had saved before its last checkpoint."""
    last = max(Path("old/run").glob("DONE_*")).name[5:]
    for path in Path("old/run").glob(f"*_{last}*"):
        path.unlink()
    shutil.rmtree("new/run")
    shutil.copytree("old/run", "new/run")


def check_training_and_resuming(flags, build="cpu", ranks=1):
    assert run_both(flags, build, ranks)[0].losses
    assert_same_files("run", build)
    rewind_both_to_the_releases_checkpoint()
    old, _ = run_both(f"{flags} -y 1", build, ranks)
    assert old.losses
    assert "resuming from step" in old.err
    assert_same_files("run", build)


@pytest.mark.parametrize(
    "flags",
    [
        "-r 0 -s 3 -g 24",
        "-r 1 -d 384 -k linear",
        "-r 2 -k wsd -sl 1 -sg 1",
        "-r 3 -k constant -u 0 -q 1 -a 1 --save-precision bf16",
        "--optimizer muon -d 256",
        "-e gpt2:l3,c48,h2,t21,v257 -t 16 --seed 7 -nk 2 -n 1 -nm 2",
        f"-h 1 --hellaswag-data {ROOT / 'dev/test/fixtures/seeds/hellaswag.bin'}",
    ],
    ids=lambda flags: flags[:20],
)
def test_fp32_training(flags):
    check_training_and_resuming(f"{FP32_RUN} {flags}")


def test_text_input():
    text = RELEASE / "README.md"
    check_training_and_resuming(f"-e gpt2:l2,c32,h2,t32,v257 -i {text} -x 4 -m 2 -s 2 -g 16 -n 2 -o run")


@pytest.mark.parametrize(("ranks", "flags"), [(2, "-z 0"), (3, "-z 1"), (2, "-z 2 -d 256 --optimizer muon")])
def test_ranks(ranks, flags):
    check_training_and_resuming(f"{SMALL} -n 2 -o run {flags}", ranks=ranks)


@pytest.mark.parametrize("flags", ["-r 0", "--state lean -r 3 -d 64", "--fp8 -w 0 -d 64"])
def test_bf16_training(flags):
    check_training_and_resuming(f"{BF16_RUN} {flags}", BF16)


# The defaults that CHANGELOG.md lists as changed since bb004cf, each with flags that meet it.
ON_TEXT = "-e gpt2:l1,c16,h1,t16,v257 -b 2 -x 6 -l 0.003 -v 3 -m 2 -s 0 -n 3 -o run"
CHANGED_DEFAULTS = {
    "a constant rate warms up": f"{FP32_RUN} -k constant -q 1 -u 5",
    "several texts validate on a draw from all": f"{ON_TEXT} -i '../texts/part_*'",
    "a file named as a split is held out": f"{ON_TEXT} -i '../texts/*'",
    "two stars reach every depth": f"{ON_TEXT} -i '../**/part_1.txt'",
}


@pytest.mark.parametrize("change", CHANGED_DEFAULTS)
def test_a_changed_default_does_not_reach_the_releases_own_runs(change):
    Path("texts").mkdir()
    Path("deep/er").mkdir(parents=True)
    names = ["texts/part_1.txt", "texts/part_2.txt", "texts/part_3.txt", "texts/test.txt", "deep/er/part_1.txt"]
    for seed, name in enumerate(names):
        Path(name).write_text(" ".join(map(str, random_tokens(400 + seed)[seed:] + seed)))
    with inside("old"):
        begun = train(CHANGED_DEFAULTS[change], f"{RELEASE.name}/cpu")
    with inside("new"):
        fresh = train(CHANGED_DEFAULTS[change], "cpu")
    assert (fresh.losses + fresh.val_losses != begun.losses + begun.val_losses) == RELEASE.name.endswith("bb004cf")
    rewind_both_to_the_releases_checkpoint()
    with inside("new"):
        resumed = train("-o run -y 1", "cpu")
    assert_close(resumed.losses, begun.losses[3:], FP32_LOSS_TOLERANCE)
    assert_close(resumed.val_losses[-1:], begun.val_losses[-1:], FP32_LOSS_TOLERANCE)


def test_a_run_goes_on_from_its_own_checkpoint_and_its_stored_settings():
    run_both(f"{FP32_RUN} --optimizer muon")
    assert len(run_both("-o run -y 1 -x 9")[1].losses) == 3
    assert_same_files("run")


def test_llmcs_checkpoint():
    for side in ["old", "new"]:
        shutil.copytree(TINY / "llmc_run", f"{side}/run")
    assert len(run_both(f"{QUICK} -d 256 -x 18 -o run -y 1")[1].losses) == 3
    assert_same_files("run")


@pytest.mark.parametrize("flags", ["-e gpt2:l3,c96,h4,t64,v257", "-e gpt2:l1,c24,h3,t5,v301 --seed 3 --staging stream"])
def test_init_only(flags):
    run_both(f"{flags} --init-only -o run")
    assert_same_files("run", trained=False)


@pytest.mark.parametrize(
    "flags",
    [
        f"generate -e {TRAINED} --prompt 'Once upon' --max-tokens 80 --keep-going --temperature 0",
        f"generate -e {TRAINED} --prompt a --max-tokens 30 --temperature 0.8 --top-k 50 --top-p 0.9 --seed 5",
        f"eval -e {TRAINED} -j {TINY / 'val.bin'} -t 30 -b 7",
        f"eval -e {TRAINED} -i {RELEASE / 'LICENSE'} --json",
        f"inspect {TINY / 'llmc_run'}",
        f"inspect {TINY / 'val.bin'}",
        f"-e d12 {TINY_DATA} -t 64 --dry-run --device-memory 16",
        "-e d48 -d 524288 --optimizer muon --dry-run --device-memory 80",
    ],
    ids=lambda flags: flags.split()[0],
)
def test_commands_that_only_print(flags):
    run_both(flags)


@pytest.mark.parametrize(
    "flags",
    [
        *(f"-e d12 -b 32 -r {level}" for level in range(4)),
        "-e d12 -b 32 --dropout 0.1",
        "-e d48 -b 16 --fp8",
        "-e d48 -b 16 --optimizer muon --gpus 8 -z 2",
        "-e d72 -b 4 -r 3 --state lean --offload all",
    ],
)
def test_a_gpus_memory_plan(flags):
    assert "memory plan" in run_both(f"{flags} --dry-run --device-memory 80 --host-memory 128", BF16)[0].out


def test_inspect_reads_the_releases_files():
    with inside("old"):
        train(FP32_RUN, f"{RELEASE.name}/cpu")
    shutil.copytree("old", "new")
    for path in ["run", "run/model_00000006.bin", "run/state_00000003_00000.bin"]:
        run_both(f"inspect {path}")


def flags_in_help(command, build):
    """Maps each flag in --help to its value's description and its default, either of which may be empty."""
    text = train(f"{command} --help", build).out
    flags = {}
    for short, long, value, rest in re.findall(r"^  (-\w+)? +(--[\w-]+)( \S+)?(.*(?:\n {8,}.*)*)", text, re.MULTILINE):
        default = re.search(r"\[(\S+)\]$", rest)
        for name in [long, *filter(None, [short]), *re.findall(r"also\s+(-\w+)", rest)]:
            flags[name] = (value.strip(), default[1] if default else "")
    return flags


@pytest.mark.parametrize("command", ["", "generate", "eval"])
def test_every_flag_is_still_taken_with_its_choices_and_default(command):
    old, new = flags_in_help(command, f"{RELEASE.name}/cpu"), flags_in_help(command, "cpu")
    assert len(old) > 15
    words = []
    for flag, (value, default) in old.items():
        # eval has always scored every batch, though the release's help shows training's default.
        assert new[flag][1] == ("-1" if command == "eval" and flag in ("-m", "--val-batches") else default), flag
        if "|" in value:
            words += [f"{flag} {choice}" for choice in value.split("|")]
        elif flag == "--mix":
            words.append("--mix name=1")
        elif flag not in ("--help", "--version"):
            words.append(f"{flag} {default or ('name' if value else '')}")
    # Flags are read from left to right, so a complaint about the last shows that the others were taken.
    assert "unknown flag --last-of-all" in train(f"{command} {' '.join(words)} --last-of-all", "cpu", status=2).err


def make_targets(folder):
    env = {name: value for name, value in os.environ.items() if not name.startswith("MAKE")}
    database = subprocess.run(["make", "-pq", "FORCE"], cwd=folder, env=env, capture_output=True, text=True).stdout
    return set(re.findall(r"(?<!# Not a target:\n)^([a-z][\w-]*):(?!=)", database, re.MULTILINE))


def test_every_make_target_still_exists():
    old = make_targets(RELEASE)
    assert {"run", "train_gpt2cu", "bench-startup"} <= old
    assert old - make_targets(ROOT) == set()


@pytest.mark.parametrize("command", ["prepare", "import", "export", "plot", "tokenizer"])
def test_gpt2tool_still_takes_its_flags(command):
    def flags(root):
        words = [sys.executable, "-m", "gpt2tool", command, "--help"]
        env = {**os.environ, "PYTHONPATH": str(root / "dev/tools")}
        options = re.findall(r"^  (-.*?)(?:  |$)", subprocess.check_output(words, env=env, text=True), re.MULTILINE)
        assert options
        return set(re.findall(r"(?<![\w-])--?[a-z][\w-]*", " ".join(options)))

    assert flags(RELEASE) - flags(ROOT) == set()
