"""What the trainer chooses by itself: kernels by timing, and an unset -b or -r by memory."""

import re
import shutil
from pathlib import Path

import pytest
from harness import QUICK, assert_close, outcome, random_tokens, refused, train, write_shard
from ranks import SMALL, train_on
from state_format import read_state
from test_resume import rewind
from xxhash import xxh3_64_hexdigest

TUNED = f"{SMALL} -e gpt2:l1,c16,h1,t16,v257 -b 1 -v 0 --tune on"
TIMED = "timed the kernels"


def run_where_the_fastest_is(candidate, flags, cache="cache", **variables):
    machine = {"EMULATED_FASTEST": str(candidate), "XDG_CACHE_HOME": str(Path(cache).resolve()), **variables}
    return train(flags, "emulated-fp32", env=machine)


def product_choices(folder, words="products"):
    choices = dict(read_state(max(Path(folder).glob("state_*")))[0])["tuning.choices"]
    return {line[0] for line in choices.splitlines() if words in line}


def test_the_fastest_is_chosen_and_cached():
    assert TIMED in run_where_the_fastest_is(1, f"{TUNED} -o first").err
    assert TIMED not in run_where_the_fastest_is(0, f"{TUNED} -o cached").err
    assert TIMED in run_where_the_fastest_is(0, f"{TUNED} -o fresh", "empty").err
    assert [product_choices(name) for name in ["first", "cached", "fresh"]] == [{"1"}, {"1"}, {"0"}]
    assert outcome("first") == outcome("cached") != outcome("fresh")
    assert TIMED in run_where_the_fastest_is(0, f"{TUNED} -b 2 -x 0").err
    assert TIMED in run_where_the_fastest_is(0, f"{TUNED} -x 0", EMULATED_NAME="another GPU").err


def test_matrices_of_zeros_are_tuned_and_stay_zeros():
    flags = f"{TUNED} -e fast:l1,c16,h1,t16,v257 -x 3 --fp8"
    for name, fastest, tune in ("first", "1", "on"), ("plain", "0", "on"), ("untuned", "0", "off"):
        machine = {"EMULATED_FASTEST": fastest, "XDG_CACHE_HOME": str(Path(f"{name}_cache").resolve())}
        run = train(f"{flags} --tune {tune} -o {name}", "emulated-bf16/train_llama", env=machine)
        assert all(0 < norm < 100 for norm in run.norms)
    assert product_choices("first") == {"1"}
    assert outcome("plain") == outcome("untuned")


@pytest.mark.parametrize("fault", ["one-value", "unwritten", "nan", "unrepeatable", "overwrites"])
def test_a_fast_kernel_that_is_wrong_is_rejected(fault):
    run = run_where_the_fastest_is(1, f"{TUNED} -x 1 -d 32 -o run", EMULATED_BLAS_FAULT=fault)
    assert "is rejected" in run.err
    # Only the weights' gradients, whose second factor is transposed, add to their results.
    assert product_choices("run", "FP32' to" if fault == "overwrites" else "products") == {"0"}
    want = train(f"{TUNED} -x 1 -d 32")
    assert_close(run.losses + run.norms, want.losses + want.norms, 1e-4)


def test_a_wrong_gelu_epilogue_is_rejected():
    assert "is rejected" not in run_where_the_fastest_is(0, f"{TUNED} -x 1 -o right").err
    wrong = run_where_the_fastest_is(0, f"{TUNED} -x 1 -o wrong", "empty", EMULATED_BLAS_FAULT="epilogue")
    assert "'GELU fusion 1 16x64' is rejected" in wrong.err
    assert product_choices("right", "GELU fusion 1") == {"1"}
    assert product_choices("wrong", "GELU fusion") == {"0"}


def test_the_time_budget_never_lets_an_unchecked_kernel_through():
    run = run_where_the_fastest_is(1, f"{TUNED} -x 1 -o run", EMULATED_BLAS_FAULT="nan", EMULATED_STALL_MS="2000")
    assert run.err.count("is rejected") == 1
    assert product_choices("run") == {"0"}


@pytest.mark.parametrize("flags", ["", "--state lean --fp8"])
def test_a_second_stream_is_chosen_where_it_is_faster_and_changes_no_bit(flags):
    for overlap in "01":
        machine = {"EMULATED_STREAMS_OVERLAP": overlap, "XDG_CACHE_HOME": str(Path(f"cache{overlap}").resolve())}
        assert (
            "is rejected"
            not in train(f"{TUNED} {flags} -ge 0 -x 2 -d 32 -o {overlap}", "emulated-bf16", env=machine).err
        )
        assert product_choices(overlap, "two streams") == {overlap}
    assert outcome("0") == outcome("1")


def test_hoppers_own_products_train_as_the_librarys_do():
    flags = f"{TUNED} -e gpt2:l1,c32,h1,t16,v257 -b 8 -d 256 -x 2 --state lean"
    machine = {"XDG_CACHE_HOME": str(Path("cache").resolve())}
    assert "is rejected" not in train(f"{flags} -x 0", "emulated-bf16", env=machine).err
    # A busy machine uses up the time for tuning before it has tried them all, so the cache is made to name them.
    (cached,) = Path("cache/train_gpt2").iterdir()
    choices = "\n" + cached.read_text().partition("\n")[2]
    own_kernels = {"GELU fusion": "2", "output layer": "1", "BF16 sum 128x32x128": "1"}
    for op, index in own_kernels.items():
        choices = re.sub(rf"(?m)^\d(?= {op})", index, choices)
    cached.write_text(f"checksum {xxh3_64_hexdigest(choices.encode())}{choices}")
    own, plain = (train(f"{flags} {more}", "emulated-bf16", env=machine) for more in ("-o own", "--tune off"))
    assert TIMED not in own.err
    assert all(product_choices("own", op) == {index} for op, index in own_kernels.items())
    assert own.losses != plain.losses
    assert_close(own.losses + own.norms, plain.losses + plain.norms, relative=2e-3)


@pytest.mark.parametrize("tune", ["on", "off"])
@pytest.mark.parametrize("fault", ["wrong-forward", "wrong-backward"])
def test_a_wrong_cudnn_gives_way_to_our_kernel_loudly(fault, tune):
    flags = f"{QUICK} -b 1 -x 1 -v 0 --tune {tune}"
    own = train(f"{flags} --attention own --tune off", "emulated-bf16")
    for _ in range(2 if tune == "on" else 1):  # the second run finds the verdict in the cache
        run = train(flags, "emulated-bf16", env={"EMULATED_CUDNN": fault})
        assert run.err.count("differs from ours") == 1
        assert "install another cuDNN" in run.err
        assert_close(run.losses + run.norms, own.losses + own.norms, relative=2e-3)


def test_wrong_tensor_cores_give_way_to_the_plain_attention_kernel_loudly():
    flags = f"{QUICK} -e gpt2:l1,c64,h1,t64,v257 -b 1 -t 64 -x 1 -v 0 --attention own --tune off"
    sound = train(flags, "emulated-bf16")
    assert "own attention on tensor cores" in sound.out
    assert "differs" not in sound.err
    faulty = train(flags, "emulated-bf16", env={"EMULATED_TENSOR_CORES": "wrong"})
    assert faulty.err.count("tensor cores differs from our own plain kernel's") == 1
    assert_close(faulty.losses + faulty.norms, sound.losses + sound.norms, relative=2e-3)


def test_a_checkpoint_pins_the_kernels():
    run_where_the_fastest_is(1, f"{TUNED} -n 1 -o unbroken")
    assert TIMED not in run_where_the_fastest_is(0, f"{rewind('unbroken', 1)} --tune on", "empty").err
    assert outcome("resumed") == outcome("unbroken")


def test_tune_off_needs_no_cache_and_tuning_leaves_no_trace():
    run_where_the_fastest_is(1, f"{TUNED} -ge 0 --tune off -o off")
    assert not Path("cache").exists()
    run_where_the_fastest_is(0, f"{TUNED} -ge 0 -o on")
    assert outcome("on") == outcome("off")


def test_a_damaged_or_unwritable_cache_is_only_a_notice():
    run_where_the_fastest_is(1, f"{TUNED} -x 0")
    (cached,) = Path("cache/train_gpt2").iterdir()
    cached.write_text(cached.read_text().replace("\n1 ", "\n0 ", 1))
    assert "is damaged" in run_where_the_fastest_is(1, f"{TUNED} -x 0").err
    Path("a_file").touch()
    assert "is not cached" in run_where_the_fastest_is(1, f"{TUNED} -x 0", "a_file").err


def test_rank_0_tunes_for_all():
    cache = {"XDG_CACHE_HOME": str(Path("cache").resolve()), "EMULATED_FASTEST": "1"}
    run = train_on(2, f"{TUNED} -z 2 -o run", "emulated-bf16", env=cache)
    assert "identical" in run.err
    assert product_choices("run") == {"1"}


def settled(flags):
    text = train(f"--dry-run {flags}", "emulated-bf16", env={"EMULATED_DRIVER": "0"}).out
    return re.search(r"planned for (.*) on", text)[1], float(re.search(r"total +(\S+) GiB", text)[1])


@pytest.mark.parametrize(
    ("flags", "chosen"),
    [
        ("-e d72 --device-memory 78.5", "-b 4 -r 1 --state lean"),
        ("-e d72 --device-memory 74.2", "-b 4 -r 2 --state lean"),
        ("-e d72 --device-memory 78.5 -d 32768", "-b 4 -r 1 --state lean"),
        ("-e d72 --device-memory 78.5 -d 32768 -r 0", "-b 3 -r 0 --state lean"),
        ("-e d12 --device-memory 78.5 -d 524288", "-b 64 -r 0"),
        ("-e d12 --device-memory 15 -d 524288", "-b 32 -r 0"),
        ("-e d12 --device-memory 15 -d 524288 -b 64", "-b 64 -r 3"),
        ("-e d12 --device-memory 78.5 -b 8 -r 2", "-b 8 -r 2"),
    ],
)
def test_unset_flags_are_chosen_and_set_ones_are_kept(flags, chosen):
    assert settled(flags)[0] == chosen


def test_the_memory_of_d12_and_of_d72_in_fp8():
    assert settled("-e d12 -b 64 -r 0 --device-memory 79")[1] < 23 - 0.5  # the rest is the CUDA context's
    assert settled("-e d12 -b 64 -r 1 --device-memory 79")[1] < 19 - 0.5
    assert settled("-e d72 -d 32768 --fp8 --optimizer muon --device-memory 78.5")[0].endswith("lean")


def test_an_unset_b_keeps_the_data_of_b_4():
    flags = QUICK.replace("-b 4 ", "") + " -d 512 -m 3"
    chosen, four = train(flags), train(f"{flags} -b 4")
    assert "1 x (B 16, T 32)" in chosen.out
    assert_close(chosen.losses + chosen.val_losses, four.losses + four.val_losses, 1e-5)
    assert "1 x (B 3, T 32)" in train(f"{flags} -d 96").out
    refused(f"{flags} -d 100", "-d 100", "-d 128", status=2)


def test_a_resume_says_when_it_cannot_fill_the_b_that_was_given():
    train(f"{QUICK} -b 2 -x 1 -o run")
    assert "-b 8 does not divide a rank's 2 sequences" in train("-o run -y 1 -x 2 -b 8").err


def test_a_resume_keeps_the_chosen_batch_while_it_fits():
    def batch(flags):
        return int(re.search(r"\(B (\d+),", train(flags, "cpu").out)[1])

    small = batch(QUICK.replace("-b 4 ", "") + " -d 1024 -n 1 -o unbroken --device-memory 0.005")
    assert batch(rewind("unbroken", 1)) == small < 32
    assert outcome("resumed") == outcome("unbroken")
    assert batch(f"{rewind('unbroken', 1)} --device-memory 0.0025") < small


@pytest.mark.gpu
def test_d72_trains_saves_and_resumes_with_no_flags_but_the_data():
    if shutil.disk_usage(".").free < 120e9:
        pytest.skip("needs 120 GB of disk for two checkpoints")
    write_shard("tokens.bin", random_tokens(4097, 50257))
    first = train("-e d72 -i tokens.bin -o run --device-memory 79", "cuda-bf16")
    assert "using --state lean" in first.err
    assert len(train("-o run -y 1 -x 2 -nk 1", "cuda-bf16").losses) == 1
