"""The loop: its lines, its flags, and what it does when the numbers go wrong."""

import re
import subprocess
from pathlib import Path

import numpy as np
import pytest
from harness import (
    QUICK,
    ROOT,
    TINY_LLAMA,
    assert_close,
    on_gpu,
    random_tokens,
    read_model,
    saved_steps,
    train,
    write_shard,
)

STEP_LINE = (
    r"step {3,4}\d+/10 \| loss \d\.\d{6} \(\+nanz\)\| norm \d\.\d{4} \(\+nanz\)\| lr \d\.\d\de-\d\d \| "
    r"\d+\.\d\d ms \| n/a bf16 MFU \| \d+ tok/s\n"
)


def test_lines_have_llmcs_format():
    out = train(f"{QUICK} -x 10").out
    assert re.search(
        rf"\nval loss \d\.\d{{6}}\n({STEP_LINE}){{10}}val loss \S+\ntotal average iteration time: \d+\.\d{{6}} ms\n$",
        out,
    )


def test_mfu_on_a_known_card():
    # A stand-in GPU is far too slow to show a share of the peak; what counts is that it is a number.
    out = train(f"{QUICK} -x 1 -v 0", "emulated-bf16", env={"EMULATED_NAME": "NVIDIA H200"}).out
    assert "| 0.0% bf16 MFU |" in out


@pytest.mark.parametrize("build", ["cpu", "emulated-bf16", on_gpu("cuda-bf16"), on_gpu("cuda-fp32")])
def test_awkward_shapes_run_and_repeat_bit_for_bit(build):
    write_shard("data.bin", random_tokens(3000, 1003))
    flags = "-e gpt2:l2,c72,h3,t40,v1003 -i data.bin -j data.bin -b 3 -t 37 -d 222 -x 2 -m 1 -g 4"
    runs = [train(f"{flags} -o run{threads}", build, env={"OMP_NUM_THREADS": threads}) for threads in "13"]
    assert_close(runs[0].losses, [np.log(1003)] * 2, 0.1)
    assert runs[0].samples == runs[1].samples
    assert Path("run1/model_00000002.bin").read_bytes() == Path("run3/model_00000002.bin").read_bytes()


@pytest.mark.gpu
def test_a_batch_whose_logits_pass_two_to_the_31_repeats_and_matches_smaller_ones():
    write_shard("data.bin", random_tokens(100_000, 50257))
    flags = "-e d12 -j data.bin -a 1 -t 1024 -d 49152 -x 3 -v 0 -s 0"
    large, small = train(f"{flags} -b 48 -o a", "cuda-bf16"), train(f"{flags} -b 4", "cuda-bf16")
    train(f"{flags} -b 48 -o b", "cuda-bf16")
    assert Path("a/model_00000003.bin").read_bytes() == Path("b/model_00000003.bin").read_bytes()
    assert_close(large.losses, small.losses, 0.02)


def test_accumulation_equals_a_larger_batch():
    whole, parts = (train(f"{QUICK} -a 1 -d 256 -b {batch}") for batch in (8, 2))
    assert_close(parts.losses, whole.losses, 1e-5)
    assert_close(parts.norms, whole.norms, 2e-4)


@pytest.mark.parametrize("build", ["cpu-checked", "emulated-bf16", on_gpu("cuda-bf16")])
def test_recomputation_changes_no_bit_of_llama(build):
    for level in range(4):
        train(f"{QUICK} {TINY_LLAMA} -b 1 -x 2 -v 0 -r {level} -o run{level}", f"{build}/train_llama")
    assert len({path.read_bytes() for path in Path().glob("run?/model_00000002.bin")}) == 1


def test_overfitting_trains_on_the_first_validation_batch():
    run = train(f"{QUICK} -a 1 -v 1 -x 4")
    assert_close(run.losses, run.val_losses[:4], 2e-6)
    assert run.losses[3] < run.losses[0] - 0.3


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ("linear", [1, 1, 0.75, 0.5, 0.25]),
        ("cosine", [1, 1, 0.854, 0.5, 0.146]),
        ("wsd", [1] * 9 + [0.293]),
    ],
)
def test_schedules(schedule, rates):
    run = train(f"{QUICK} -k {schedule} -l 1e-3 -u 1 -q 0 -x {len(rates)}", "cpu")
    assert_close(run.rates, np.array(rates) * 1e-3, 1e-9)


def test_default_steps_are_one_epoch():
    assert len(train(f"{QUICK} -x -1 -d 512", "cpu").losses) == 3300 // 512


def test_seed_changes_weights_and_order():
    assert train(f"{QUICK} --seed 42").losses == train(QUICK).losses != train(f"{QUICK} --seed 1").losses


@pytest.mark.parametrize(("flag", "kind"), [("-sl", "loss"), ("-sg", "grad")])
def test_an_outlier_leaves_the_weights_alone(flag, kind):
    run = train(f"{QUICK} -l 1e-5 -x 150 -v 1 {flag} 0.5 -o run -n 1", "cpu")
    skipped = [
        int(step) for step in re.findall(rf"skipping update due to {kind} z-score of \d\S+\nstep +(\d+)", run.out)
    ]
    assert skipped
    assert min(skipped) > 128
    models = [Path(f"run/model_{step:08}.bin").read_bytes() for step in range(128, 151)]
    assert [129 + i for i in range(22) if models[i] == models[i + 1]] == skipped


@pytest.mark.parametrize("build", ["cpu-checked", "emulated-bf16", on_gpu("cuda-bf16")])
def test_divergence_ends_the_run_and_keeps_the_last_good_model(build):
    run = train(f"{QUICK} -x 100 -l 1e30 -o d -n 1 -nk 1", build, status=1)
    assert run.out.count("skipping update due to non-finite") == 5
    assert "diverged" in run.err
    assert saved_steps("d") == [1]
    assert np.isfinite(read_model("d/model_00000001.bin")[1]).all()


def test_divergence_in_the_last_update_is_reported():
    assert "diverged" in train(f"{QUICK} -x 1 -l 1e30", status=1).err


def test_gpu_log_line():
    subprocess.run(["c++", "-shared", "-fPIC", ROOT / "dev/test/mock_nvml.cpp", "-o", "libnvidia-ml.so.1"], check=True)
    out = train(f"{QUICK} -v 0 -lg 2", "emulated-fp32", env={"LD_LIBRARY_PATH": str(Path.cwd())}).out
    line = "    compute 97% | memory 40% | fan n/a% | 1500 of 1980 MHz | 650 of 700 W | 61 C | throttled by: power\n"
    assert re.findall(r"step +(\d)/3 .*\n" + re.escape(line), out) == ["2"]
    assert train(f"{QUICK} -lg 1").err.count("-lg shows nothing") == 1


def test_learns_real_text():
    run = train(f"-e gpt2:l1,c32,h2,t32,v257 -i {ROOT / 'train_gpt2.cu'} -b 8 -x 200 -l 0.01 -v 200 -s 200", "cpu")
    assert run.val_losses[0] > 5.4
    assert run.val_losses[1] < 3.3
    assert len(run.samples) == 1
