"""--offload: the same bytes as a resident run, and plans that fit."""

import re
import shutil
from pathlib import Path

import pytest
from harness import TINY_DATA, TINY_LLAMA, on_gpu, outcome, refused, train, with_faults
from ranks import launch, train_on
from test_device import NO_GPU, plan

# Four buckets of layers take turns in the ring's three slots. A step has two micro-batches, and is clipped.
RUN = f"-e gpt2:l4,c16,h1,t16,v257 {TINY_DATA} -b 1 -d 32 -x 2 -l 0.01 -c 0.1 -v 0 -s 0"
CUDNN = {"EMULATED_CUDNN": "works"}


def result(flags, build="emulated-bf16", ranks=1, **machine):
    """The run's model, logs and optimizer state. A state file ends with its settings, which are left out."""
    shutil.rmtree("run", ignore_errors=True)
    train_on(ranks, f"{RUN} -o run {flags}", build, env={f"EMULATED_{k.upper()}": v for k, v in machine.items()})
    return *outcome("run"), [arrays_of(path) for path in sorted(Path("run").glob("state_*"))]


def arrays_of(state_file):
    data = state_file.read_bytes()
    return data[1024 : int.from_bytes(data[8:16], "little")]


@pytest.mark.parametrize("build", ["emulated-bf16", on_gpu("cuda-bf16")])
@pytest.mark.parametrize("flags", ["", "--state lean --optimizer muon", "--optimizer muon --fp8 --save-precision fp32"])
def test_the_same_bytes_as_a_resident_run(build, flags):
    resident = result(flags, build)
    assert float(re.search(r"norm:(\S+)", resident[1])[1]) > 1
    assert result(f"{flags} --offload optimizer", build, early="uploads") == resident
    assert result(f"{flags} --offload all", build, early="downloads") == resident


@pytest.mark.parametrize("build", ["emulated-bf16/train_llama", on_gpu("cuda-bf16/train_llama")])
@pytest.mark.parametrize("flags", ["", "--state lean --optimizer muon --fp8"])
def test_the_same_bytes_with_an_untied_head(build, flags):
    flags = f"{TINY_LLAMA.replace('l2', 'l4')} -t 16 {flags}"
    assert result(f"{flags} --offload all", build, early="uploads") == result(flags, build)


def test_the_same_bytes_in_fp32():
    assert result("--offload all", "emulated-fp32") == result("", "emulated-fp32")


@pytest.mark.parametrize(("stage", "flags"), [(0, "--state lean"), (1, ""), (2, "--state lean --optimizer muon")])
def test_ranks_offload_and_resume_to_the_same_bytes(stage, flags):
    flags = f"-z {stage} -d 64 -n 1 {flags}"
    resident = result(flags, ranks=2)
    assert result(f"{flags} --offload all", ranks=2) == resident
    for path in Path("run").glob("*_00000002*"):
        path.unlink()
    train_on(2, "-o run -y 1 --offload optimizer", "emulated-bf16")
    assert outcome("run") == resident[:3]


def test_a_checkpoint_resumes_under_any_other_offload_and_state():
    train(f"{RUN} -x 1 -o start --offload all", "emulated-bf16", env=CUDNN)
    for state in "full", "lean":
        ends = []
        for offload in "none", "all":
            shutil.copytree("start", f"{state}_{offload}")
            train(f"-o {state}_{offload} -y 1 -x 2 --state {state} --offload {offload}", "emulated-bf16", env=CUDNN)
            ends.append(outcome(f"{state}_{offload}"))
        assert ends[0] == ends[1]


def test_a_skipped_update_leaves_the_offloaded_state_alone():
    """A long first run on the CPU fills the window of losses, after which half of the steps count as outliers."""
    train(f"{RUN} -x 130 -l 1e-5 -o start", "cpu-bf16")
    ends = []
    for offload in "none", "all":
        shutil.copytree("start", offload)
        run = train(f"-o {offload} -y 1 -x 136 -sg 0.001 --offload {offload}", "emulated-bf16", env=CUDNN)
        assert 0 < run.out.count("skipping update") < 6
        ends.append(outcome(offload))
    assert ends[0] == ends[1]


@pytest.mark.parametrize(
    ("wait", "early"),
    [
        ("uploads>downloads", "uploads"),
        ("compute>uploads", "none"),
        ("downloads>compute", "downloads"),
        ("host>downloads", "none"),
    ],
)
def test_a_missing_wait_would_be_noticed(wait, early):
    """The run then reads the wrong bytes, and ends in another model or diverges."""
    model = result("--offload all", early=early)[0]
    machine = {"EMULATED_EARLY": early, "EMULATED_IGNORED_WAIT": wait}
    broken = launch(f"{RUN} -o broken --offload all", 1, "emulated-bf16", machine)
    errors = broken.communicate()[1]
    assert "diverged" in errors if broken.returncode else outcome("broken")[0] != model, errors


def test_a_slow_save_takes_no_copy_and_sees_no_later_update():
    machine = {**CUDNN, "EMULATED_REPORT": "1"}
    flags = f"{RUN} -e gpt2:l4,c32,h1,t16,v257 -d 16 -n 1"
    train(f"{flags} -o resident", "emulated-bf16", env=machine)
    slow = {**machine, **with_faults(write_ms=20), "ASAN_OPTIONS": "verify_asan_link_order=0"}
    saving = train(f"{flags} -o offloaded --offload all", "emulated-bf16", env=slow)
    for read, name in (Path.read_bytes, "model_00000001.bin"), (arrays_of, "state_00000001_00000.bin"):
        assert read(Path("offloaded", name)) == read(Path("resident", name))
    last_only = train(f"{flags} -n 0 -o last --offload all", "emulated-bf16", env=machine)
    assert saving.emulated("peak_pinned") == last_only.emulated("peak_pinned")


def test_a_failed_pin_is_slower_and_still_right():
    run = train(f"{RUN} -o unpinned --offload all", "emulated-bf16", env={**CUDNN, "EMULATED_PINNING": "0"})
    assert "would not pin" in run.err
    assert outcome("unpinned") == result("")[:3]


@pytest.mark.parametrize(("build", "machine"), [("cpu", {}), ("emulated-bf16", {"EMULATED_INTEGRATED": "1"})])
def test_a_device_in_host_memory_does_not_offload(build, machine):
    run = train(f"{RUN} -x 1 --offload all", build, env=machine)
    assert "--offload does nothing here" in run.err
    assert "| offload" not in run.out


def planned(flags, status=0):
    run = train(f"--dry-run {flags}", "emulated-bf16", status, env=NO_GPU)
    return re.search("^planned for -b . -r .(.*) on", run.out, re.MULTILINE)[1], run


@pytest.mark.parametrize(
    ("flags", "device", "host", "chosen"),
    [
        ("-e d72", 23, 64, " --state lean --offload all"),
        ("-e d72 --optimizer muon", 23, 64, " --state lean --offload all"),
        ("-e d72", 23, 192, " --offload all"),
        ("-e d72", 39, 64, " --state lean --offload optimizer"),
        ("-e d72", 79, 192, " --state lean"),
        ("-e d72 --state full", 79, 192, " --offload optimizer"),
        ("-e d84", 79, 192, " --offload optimizer"),
        ("-e d48", 11, 32, " --offload optimizer"),
        ("-e d72 --gpus 8", 79, 512, " -z 1"),
        ("-e d72 --gpus 8 -z 0", 79, 512, " --state lean"),
        ("-e d72 --gpus 8", 39, 512, " -z 2"),
        ("-e d72 --gpus 2", 23, 96, " --state lean --offload all -z 1"),
        ("-e d72 --gpus 2", 23, 48, " --state lean --offload all -z 2"),
    ],
)
def test_the_plan_offloads_no_more_than_it_must(flags, device, host, chosen):
    flags, run = planned(f"{flags} --device-memory {device} --host-memory {host}")
    assert flags == chosen
    assert ("each way" in run.err) == ("--offload" in chosen)


def test_a_dry_run_shows_the_host_the_traffic_and_the_size():
    flags = "-e d72 --device-memory 23 --host-memory 64 -d 131072 -b 8 -x 1000"
    parameters, rows, run = 7316887680, plan(flags), planned(flags)[1]
    assert rows["offloaded"] == pytest.approx(6 * parameters, rel=1e-3)
    assert rows["limit"] == 60 * 2**30
    traffic = float(re.search(r"a step moves ([\d.]+) GiB each way", run.err)[1]) * 2**30
    assert traffic == pytest.approx((4 + 16 * 2) * parameters, rel=1e-3)
    assert f"{parameters} parameters; 131072 tokens a step; 1000 steps, 131072000 tokens in all" in run.out


def test_the_default_batch_is_split_before_anything_else_changes():
    least = plan("-e d48 -b 1 -r 3 --device-memory 79")["total"] / 2**30
    run = planned(f"-e d48 --device-memory {least + 0.1} --host-memory 64")[1]
    assert "planned for -b 1 -r 3 on 1 rank" in run.out
    assert "4096 tokens a step" in run.out


@pytest.mark.parametrize(
    "flags",
    [
        "-e d72 --device-memory 23 --host-memory 64 -b 64",
        "-e d72 --device-memory 23 --host-memory 64 --offload none",
        "-e d72 --device-memory 23 --host-memory 64 -w 1",
        "-e d72 --device-memory 79 --host-memory 8 --offload all",
        "-e d72 --device-memory 79 --host-memory 8 --gpus 8 -z 0 --state full",
        "-e d48 --device-memory 23 --host-memory 8 --fp8 -b 32 -r 0",
    ],
)
def test_every_suggestion_is_a_whole_set_of_flags_that_fits(flags):
    message = refused(f"--dry-run {flags}", "these flags fit", build="emulated-bf16", env=NO_GPU)
    run = planned(f"{flags} {message.rpartition(': ')[2]}")[1]
    largest = re.search("^the largest batch takes (.*)", run.out, re.MULTILINE)[1]
    assert re.match(r"-b \d+ -r \d", largest)
    plan(f"{flags} {message.rpartition(': ')[2]} {largest} -d -1")


def test_too_small_a_host_is_named():
    flags = "--dry-run -e d72 --device-memory 23 --host-memory 32"
    refused(flags, "no flags fit", "40.89 GiB of host memory", "30.00 GiB", build="emulated-bf16", env=NO_GPU)
