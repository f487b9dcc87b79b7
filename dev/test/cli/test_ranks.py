"""Several ranks train as one would, and share the start-up."""

import re
from collections import Counter
from pathlib import Path

import pytest
from harness import TINY_LLAMA, assert_close, on_gpu, read_model, refused, train, with_faults
from ranks import SMALL, train_on
from test_eval import hellaswag  # noqa: F401

IDENTICAL = "ranks ended with identical weights"


def same_tokens_on_one_rank(flags, ranks, build):
    """A checkpoint of step 0 holds the data order of the ranks that wrote it."""
    train_on(ranks, f"{flags} -x 0 -v 0 -o one", build)
    return train_on(1, f"{flags} -v 20 -o one -y 1", build)


@pytest.mark.parametrize(
    ("build", "ranks", "flags", "tolerance"),
    [
        ("cpu", 2, "-b 3 -d 192", 1e-5),
        ("cpu/train_llama", 3, f"{TINY_LLAMA} -b 2 -d 192", 1e-5),
        ("cpu", 3, "-b 1 -d 96 --optimizer muon", 1e-5),
        ("cpu-bf16", 2, "-b 3 -d 192", 0.005),
        ("emulated-bf16/train_llama", 2, f"{TINY_LLAMA} -b 1 -d 32 -x 2 -m 1 --optimizer muon --state lean", 0.005),
        ("cpu-bf16", 3, "-b 1 -d 96 --optimizer muon --state lean", 0.005),
        ("emulated-bf16", 3, "-b 1 -d 96 -x 2 -m 1", 0.005),
        ("emulated-bf16", 2, "-b 1 -d 64 -x 2 -m 1 --optimizer muon --fp8 --state lean", 0.005),
        on_gpu("cuda-fp32", 2, "-b 3 -d 192", 1e-5),
        on_gpu("cuda-bf16", 2, "-b 3 -d 192", 0.005),
        on_gpu("cuda-bf16/train_llama", 2, f"{TINY_LLAMA} -b 3 -d 192", 0.005),
        on_gpu("cuda-bf16", 3, "-b 1 -d 96 --optimizer muon --state lean", 0.005),
    ],
)
def test_every_stage_matches_one_rank_on_the_same_tokens(build, ranks, flags, tolerance):
    flags = f"{SMALL} {flags}"
    want = same_tokens_on_one_rank(flags, ranks, build)
    for stage in range(3):
        got = train_on(ranks, f"{flags} -z {stage}", build)
        assert_close(got.losses, want.losses, tolerance)
        assert_close(got.val_losses[-1:], want.val_losses[-1:], tolerance)
        assert_close(got.norms, want.norms, 1e-4, 10 * tolerance)
        assert f"all {ranks} {IDENTICAL}" in got.err


@pytest.mark.parametrize("flags", ["-x 1", "-x 1 -o run", "-x 3 -n 1 -o run"])
def test_replicas_that_differ_end_the_run_unsaved(flags):
    run = train_on(3, f"{SMALL} -b 1 -v 0 -z 1 {flags}", "emulated-bf16", 1, env={"EMULATED_FAULTY_RANK": "2"})
    assert "rank 2 ended with other weights than rank 0 at step 1" in run.err
    assert not list(Path().glob("run/DONE*"))


def test_more_ranks_than_rows_or_matrices():
    flags = f"{SMALL} -e gpt2:l1,c8,h1,t16,v257 -d 32 -z 2 --optimizer muon"
    want = same_tokens_on_one_rank(flags, 5, "cpu")
    assert_close(train_on(5, f"{flags} -n 2 -o five").losses, want.losses, 1e-5)


def test_ranks_share_hellaswag_and_only_one_speaks(hellaswag):  # noqa: F811
    flags = f"{SMALL} -e gpt2:l1,c8,h1,t64,v257 -t 64 -b 2 -x 0 -s 1 -g 4 -h 1"
    one, three = train_on(1, f"{flags} -m 6"), train_on(3, f"{flags} -m 2")
    results = r"^(?:HellaSwag|val loss|generating).*"
    assert re.findall(results, three.out, re.MULTILINE) == re.findall(results, one.out, re.MULTILINE) != []
    assert three.err.count("start-up took") == 1


@pytest.mark.parametrize(
    ("build", "staging"), [("cpu", "auto"), ("emulated-bf16", "bulk"), ("emulated-bf16", "stream")]
)
def test_weights_that_were_drawn_and_read_in_shares_are_the_same(build, staging):
    flags = f"--init-only --staging {staging}"
    train_on(1, f"-e gpt2:l4,c72,h3,t37,v40003 {flags} -o one", build)
    train_on(3, f"-e gpt2:l4,c72,h3,t37,v40003 {flags} -o drawn", build)
    train_on(2, f"-e one {flags} -o read", build)
    assert len({Path(name, "model_00000000.bin").read_bytes() for name in ["one", "drawn", "read"]}) == 1


def test_each_rank_stages_only_its_share():
    flags, report = "-e gpt2:l8,c128,h4,t16,v257 --init-only", {"EMULATED_REPORT": "1"}
    whole = train_on(1, flags, "emulated-bf16", env=report).emulated("uploaded")
    shares = [int(n) for n in re.findall(r"uploaded=(\d+)", train_on(4, flags, "emulated-bf16", env=report).err)]
    assert sum(shares) == whole
    assert max(shares) < 0.3 * whole


def bytes_read(ranks, flags):
    """By rank and file."""
    tracing = {rank: with_faults(read_log=f"reads_{rank}") for rank in range(ranks)}
    train_on(ranks, flags, env_of=tracing)
    counts = [Counter() for _ in range(ranks)]
    for rank in range(ranks):
        for line in Path(f"reads_{rank}").read_text().splitlines():
            counts[rank][line.split()[0]] += int(line.split()[1])
        Path(f"reads_{rank}").unlink()
    return counts


@pytest.mark.parametrize("stage", [0, 1])
def test_the_ranks_together_read_each_byte_once(stage):
    flags = f"{SMALL} -e gpt2:l8,c256,h4,t16,v257 -b 1 -x 1 -v 0 -z {stage} -o run"
    train_on(3, flags)
    sizes = {path.name: path.stat().st_size for path in Path("run").glob("*.bin")}
    counts = bytes_read(3, "-o run -y 1 -x 2")
    headers = 100_000  # rank 0 reads every file's header and manifest, and all read rank 0's
    for name, size in sizes.items():
        assert size <= sum(count[name] for count in counts) < size + headers
    for rank, count in enumerate(counts):
        assert count["model_00000001.bin"] < 0.5 * sizes["model_00000001.bin"]
        others = [name for name in sizes if name.startswith("state") and not name.endswith(f"{rank}.bin")]
        assert sum(count[name] for name in others) < headers
    assert counts[1]["state_00000001_00002.bin"] == counts[2]["state_00000001_00001.bin"] == 0


def test_threads_and_host_memory_are_divided_among_a_hosts_ranks():
    def threads(ranks):
        run = train_on(ranks, f"{SMALL} -x 0 -v 0", env={"OMP_NUM_THREADS": None})
        return int(re.search(r"(\d+) threads", run.out)[1])

    assert threads(2) == max(threads(1) // 2, 1)

    def free_gib(ranks):
        return float(re.search(r"and (\S+) GiB is free", train_on(ranks, "-e gpt3:c12288", status=1).err)[1])

    assert free_gib(2) == pytest.approx(free_gib(1) / 2, rel=0.3)


def test_zero_divides_the_planned_and_the_allocated_memory():
    def planned(flags):
        text = train(f"--dry-run --device-memory 200 --state full {flags}", "emulated-bf16").out
        return {name: float(size) for name, size in re.findall(r"^  (\w+) +(\S+) GiB", text, re.MULTILINE)}

    whole, first, second = (planned(f"-e d72 -b 1 --gpus 8 -z {stage}") for stage in range(3))
    assert first["optimizer"] == second["optimizer"] == pytest.approx(whole["optimizer"] / 8, rel=0.01)
    assert first["gradients"] == whole["gradients"] > 5 * second["gradients"]

    def peak(stage):
        flags = f"{SMALL} -e gpt2:l16,c64,h2,t16,v257 -b 1 -x 0 -v 0 -z {stage}"
        return train_on(2, flags, "emulated-bf16", env={"EMULATED_REPORT": "1"}).emulated("peak")

    assert peak(0) - peak(1) == pytest.approx(6 * 16 * 12 * 64**2, rel=0.1)
    assert peak(2) < peak(1) + 2**17


def test_sharded_masters_give_an_fp32_model_only_to_a_run_that_has_recorded_the_flag():
    flags = f"{SMALL} -b 1 -x 1 -v 0 -o run --save-precision fp32"
    refused(f"{flags} -z 1 --gpus 2 --dry-run", "--save-precision fp32", "-z 1", status=2, build="emulated-bf16")
    train(flags, "emulated-bf16")
    assert "holds BF16 values in FP32" in train_on(2, "-o run -y 1 -x 2 -z 1", "emulated-bf16").err
    assert read_model("run/model_00000002.bin")[0][1] == 3


def test_a_step_that_the_ranks_do_not_divide():
    refused(f"{SMALL} -b 2 -d 64 --gpus 3 --dry-run", "-d 64", "on 3 ranks", "-d 96", status=2)
