"""--fp8 and --optimizer muon, as a user meets them."""

import pytest
from harness import GOLDEN, QUICK, TINY_LLAMA, assert_close, on_gpu, outcome, read_model, refused, train
from test_golden import EXPECTED
from test_resume import rewind


@pytest.mark.parametrize("build", ["emulated-bf16", on_gpu("cuda-bf16")])
def test_fp8_follows_llmcs_run(build):
    got = train(f"{GOLDEN} -x 6 -u 5 -v 0 --fp8", build, env={"EMULATED_CUDNN": "works"})
    assert "FP8 products" in got.out
    assert_close(got.losses, EXPECTED.losses[:6], 0.02)


@pytest.mark.parametrize("build", ["emulated-bf16", on_gpu("cuda-bf16")])
@pytest.mark.parametrize(("flags", "tolerance"), [("--fp8", 0.02), ("--optimizer muon -l 0.01", 0.01)])
def test_llama_follows_its_run_in_fp32(build, flags, tolerance):
    run = f"{QUICK} {TINY_LLAMA} -b 2 -v 0 -a 1 {flags}"
    want = train(f"{run} --fp8=0", "cpu/train_llama").losses
    assert want[-1] < want[0] - 4 * tolerance
    assert_close(train(run, f"{build}/train_llama").losses, want, tolerance)


@pytest.mark.parametrize(
    ("flags", "build", "machine", "status", "words"),
    [
        ("", "cpu", {}, 2, ["make train_gpt2cu"]),
        ("", "emulated-fp32", {}, 2, ["BF16"]),
        ("", "emulated-bf16", {"EMULATED_CAPABILITY": "86"}, 1, ["8.9", "has 8.6"]),
        ("-t 24", "emulated-bf16", {}, 2, ["multiples of 16", "64 and 24"]),
        ("--fp8=maybe", "emulated-bf16", {}, 2, ["'maybe'", "--fp8=0"]),
    ],
)
def test_fp8_is_refused_where_it_cannot_run(flags, build, machine, status, words):
    refused(f"{QUICK} --fp8 {flags}", "--fp8", *words, build=build, env=machine, status=status)


def test_an_fp8_run_is_an_ordinary_model_and_may_go_on_without_fp8():
    run = train(f"{QUICK} -b 1 -x 1 --fp8 -o run", "emulated-bf16")
    assert read_model("run/model_00000001.bin")[0][1] == 5
    assert_close(train(f"{QUICK} -b 1 -x 0 -e run", "emulated-bf16").val_losses, run.val_losses[1:])
    refused("-o run -y 1 -x 2", "--fp8=0", status=2)
    assert len(train("-o run -y 1 -x 2 --fp8=0").losses) == 1


@pytest.mark.parametrize(
    ("build", "tolerance"), [("emulated-fp32", 1e-4), ("emulated-bf16", 0.01), on_gpu("cuda-bf16", 0.01)]
)
def test_muon_agrees_between_the_back_ends(build, tolerance):
    flags = f"{QUICK} -b 1 -v 0 -l 0.01 -c 0.1 --optimizer muon"
    assert_close(train(flags, build).losses, train(flags).losses, tolerance)


def test_muon_resumes_exactly_and_either_optimizer_can_take_over():
    muon = train(f"{GOLDEN} --optimizer muon -n 10 -o unbroken", "cpu")
    assert muon.val_losses[-1] < EXPECTED.val_losses[-1]
    train(rewind("unbroken", 10), "cpu")
    assert outcome("resumed") == outcome("unbroken")
    adamw = train(f"{rewind('unbroken', 20)} --optimizer adamw -x 25", "cpu")
    assert adamw.val_losses[-1] < muon.val_losses[2]
    assert train("-o resumed -y 1 --optimizer muon -x 30", "cpu").val_losses[-1] < adamw.val_losses[-1]
