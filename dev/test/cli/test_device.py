"""What the trainer says about the machine it finds, and about what fits on it."""

import re
from pathlib import Path

import pytest
from harness import QUICK, ROOT, TINY, random_tokens, refused, train, write_shard

NO_GPU = {"EMULATED_DRIVER": "0"}


def plan(flags, build="emulated-bf16", **options):
    text = train(f"--dry-run {flags}", build, env=NO_GPU, **options).out
    units = {"GiB": 2**30, "MiB": 2**20, "KiB": 2**10, "": 1}
    rows = re.findall(r"^  (\S+(?: -b)?) +([\d.]+) ?(\w*)$", text, re.MULTILINE)
    return {name: float(number) * units[unit] for name, number, unit in rows}


@pytest.mark.parametrize(
    ("machine", "words"),
    [
        (NO_GPU, ["no GPU", "driver", "make train_gpt2"]),
        ({"EMULATED_GPUS": "0"}, ["no GPU", "make train_gpt2"]),
        ({"EMULATED_DRIVER": "12020"}, ["CUDA 12.2", "CUDA 13.0", "make train_gpt2"]),
        ({"EMULATED_CAPABILITY": "75"}, ["7.5", "PRECISION=FP32"]),
        ({"EMULATED_KERNELS_LOAD": "0"}, ["GPU_COMPUTE_CAPABILITY=90"]),
    ],
)
def test_a_machine_that_cannot_run_this_build(machine, words):
    refused(QUICK, *words, build="emulated-bf16", env=machine)


@pytest.mark.parametrize("build", ["cuda-bf16", "cuda-fp32"])
def test_the_real_cuda_build_without_a_gpu(build):
    if not (ROOT / "build" / build / "train_gpt2").exists():
        pytest.skip("needs nvcc")
    hidden = {"CUDA_VISIBLE_DEVICES": ""}
    refused(QUICK, "make train_gpt2", build=build, env=hidden)
    assert "memory plan" in train("-e d12 --dry-run --device-memory 16", build, env=hidden).out


def test_fp32_runs_on_a_gpu_older_than_ampere_without_tf32():
    flags = f"{QUICK} -x 0 -f 1"
    assert "TF32" not in train(flags, "emulated-fp32", env={"EMULATED_CAPABILITY": "75"}).out
    assert "TF32" in train(flags, "emulated-fp32").out
    assert "TF32" not in train(f"{flags} -f 0", "emulated-fp32").out


def test_attention_falls_back_and_says_so():
    run = train(f"{QUICK} -x 1", "emulated-bf16")
    assert run.err.count("using our own") == 1
    assert "cuDNN has no plan" in run.err
    assert "own attention" in run.out


@pytest.mark.parametrize(
    ("machine", "flags", "notice"),
    [
        ({"EMULATED_CUDNN_VERSION": "91400"}, "-b 1", "misaligned"),
        ({"EMULATED_CUDNN_VERSION": "91400"}, "-b 2 -t 30", None),
        ({"EMULATED_CUDNN_VERSION": "91001"}, "-b 1", "install 9.10.2"),
        ({"EMULATED_CUDNN_VERSION": "91700", "EMULATED_CAPABILITY": "100"}, "-b 2", "install cuDNN 9.18"),
    ],
)
def test_cudnn_is_used_wherever_its_version_allows(machine, flags, notice):
    run = train(f"{QUICK} -x 1 -v 0 {flags}", "emulated-bf16", env={"EMULATED_CUDNN": "works", **machine})
    assert notice in run.err if notice else "our own" not in run.err
    assert bool(re.search(r"cuDNN [\d.]+ attention", run.out)) == (notice is None)


@pytest.mark.parametrize(
    "command", ["eval -j tokens.bin -b 2 -t 48", f"generate --max-tokens 1 --prompt {'abcdefghij' * 7}"]
)
def test_cudnn_serves_evaluation_and_prompts(command):
    write_shard("tokens.bin", random_tokens(97))
    train("-e gpt2:l1,c64,h2,t80,v257 --init-only -o model", "cpu")
    assert "our own" not in train(f"{command} -e model", "emulated-bf16", env={"EMULATED_CUDNN": "works"}).err
    assert (
        "differs from ours"
        in train(f"{command} -e model", "emulated-bf16", env={"EMULATED_CUDNN": "wrong-forward"}).err
    )


@pytest.mark.gpu
def test_a_real_gpu_takes_every_fast_path():
    write_shard("tokens.bin", random_tokens(20000, 50257))
    run = train("-e d12 -i tokens.bin -j tokens.bin -b 8 -x 2 -m 1 -s 2 -g 8", "cuda-bf16")
    assert re.search(r"cuDNN [\d.]+ attention", run.out)
    assert not re.search("our own|is rejected|without a CUDA graph", run.err)


GENERATE = f"generate -e {TINY}/llmc_run/model_00000015.bin --prompt ab --max-tokens 6 --keep-going --logits"


@pytest.mark.parametrize("fault", ["refused", "incomplete"])
def test_tokens_replay_a_graph_unless_it_fails(fault):
    run = train(f"{GENERATE} replayed.f32", "emulated-bf16", env={"EMULATED_REPORT": "1"})
    assert run.emulated("graph_launches") == 2 + 5  # twice to check it, then each token after the prompt
    assert "without a CUDA graph" not in run.err
    run = train(f"{GENERATE} launched.f32", "emulated-bf16", env={"EMULATED_GRAPHS": fault})
    assert run.err.count("without a CUDA graph") == 1
    assert Path("replayed.f32").read_bytes() == Path("launched.f32").read_bytes()


def test_too_large_a_batch_is_refused_with_flags_that_fit():
    flags = "-e d12 -b 64 -r 0"
    message = refused(flags, "GiB", "15.50 GiB is free", build="emulated-bf16", env={"EMULATED_MEMORY_MIB": "16384"})
    suggestion = message.rpartition(": ")[2]
    assert suggestion == "-b 32 -d 65536 -r 0\n"
    assert plan(f"{flags} {suggestion} --device-memory 16")["total"] < 16 * 2**30


@pytest.mark.parametrize("flags", ["", "--init-only"])
@pytest.mark.parametrize("build", ["cpu", "emulated-bf16"])
def test_too_large_a_model_is_refused(build, flags):
    refused(f"-e gpt3:c12288 {flags}", "need", "is free", "smaller model", build=build)


def test_the_largest_batch_is_the_largest():
    largest = int(plan("-e d24 --device-memory 40")["largest -b"])
    plan(f"-e d24 --device-memory 40 -b {largest}")
    plan(f"-e d24 --device-memory 40 -b {largest + 1}", status=1)


def test_lean_state_is_chosen_only_when_full_cannot_fit():
    d72 = plan("-e d72 --device-memory 79 -b 2")
    assert d72["weights"] + d72["gradients"] + d72["optimizer"] == pytest.approx(8 * 7316887680, rel=1e-3)
    plan("-e d72 --device-memory 79 -b 2 --state full --offload none", status=1)
    plan("-e d72 --device-memory 79 -b 2 -w 1 --offload none", status=1)
    d12 = plan("-e d12 --device-memory 79")
    assert d12["weights"] + d12["gradients"] + d12["optimizer"] == pytest.approx(18 * 124475904, rel=3e-3)


@pytest.mark.parametrize(
    "flags", ["-r 0", "-r 2 -w 0", "-r 3 --state lean", "--offload optimizer", "--offload all --optimizer muon"]
)
def test_the_plan_is_what_is_allocated(flags):
    flags = f"{QUICK} -e gpt2:l4,c128,h4,t32,v257 -b 1 -t 8 -x 1 -s 1 -g 2 {flags}"
    peak = train(flags, "emulated-bf16", env={"EMULATED_REPORT": "1"}).emulated("peak")
    assert peak == pytest.approx(plan(f"{flags} --device-memory 1")["total"], abs=0.06 * 2**20)


@pytest.mark.parametrize("flags", ["-r 0", "-r 1 --optimizer muon", "-r 3 --state lean --offload all"])
def test_llamas_plan_is_what_is_allocated(flags):
    flags = f"{QUICK} -e qwen3:l4,c64,h4,kv2,f96,t32,v257 -b 1 -x 1 -v 0 -s 1 -g 2 {flags}"
    peak = train(flags, "emulated-bf16/train_llama", env={"EMULATED_REPORT": "1"}).emulated("peak")
    total = plan(f"{flags} --device-memory 1", "emulated-bf16/train_llama")["total"]
    assert peak == pytest.approx(total, abs=0.06 * 2**20)
