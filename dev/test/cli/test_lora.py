"""--lora, on both stories."""

import json
import shutil
from pathlib import Path

import pytest
from harness import TINY, TINY_DATA, assert_close, on_gpu, outcome, refused, train
from ranks import train_on
from test_llama import write_folder

FLAGS = f"{TINY_DATA} -t 16 -d 96 -l 0.01 -u 0 -q 1 -m 1 -s 0 -f 0"


def loss_of(model, program):
    return json.loads(train(f"eval -e {model} -j {TINY / 'val.bin'} -t 16 -m 2 --json", program).out)["loss"]


def test_training_starts_from_the_base_and_saves_only_the_adapters(story):
    program = f"cpu-checked/{story}"
    whole = train(f"-e base {FLAGS} -x 1 -o whole", program)
    run = train(f"-e base {FLAGS} --lora 3 -x 8 -a 1 -o run", program)
    assert_close(run.val_losses[:1], whole.val_losses[:1], 1e-6)
    assert run.losses[-1] < run.losses[0] - 0.05
    assert loss_of("run", program) < loss_of("base", program)
    assert Path("run/model_00000008.bin").stat().st_size < Path("whole/model_00000001.bin").stat().st_size / 2
    assert train("generate -e run --prompt a --max-tokens 4", program).out


def test_a_resume_is_exact_and_takes_any_number_of_ranks(story):
    program = f"cpu/{story}"
    whole = train(f"-e base {FLAGS} --lora 8 -b 2 -x 6 -n 3 --dropout 0.1 -o whole", program)
    for name in "resumed", "ranks":
        shutil.copytree("whole", name, ignore=shutil.ignore_patterns("*_00000006*"))
    train("-o resumed -y 1", program)
    assert outcome("resumed") == outcome("whole")
    assert_close(train_on(3, "-o ranks -y 1 -z 2", program).losses, whole.losses[3:], 1e-5)


@pytest.mark.parametrize(
    ("build", "flags", "tolerance"),
    [
        ("cpu", "-r 3", 1e-6),
        ("cpu-bf16", "--state lean", 2**-8),
        ("emulated-fp32", "--tune on", 1e-5),
        ("emulated-bf16", "--offload all", 2**-8),
        on_gpu("cuda-bf16", "", 2**-8),
    ],
)
def test_every_build_trains_the_same_adapters(story, build, flags, tolerance):
    run = f"-e base {FLAGS} --lora 8 -b 3 -x 3 -v 0"
    want, got = train(f"{run} -r 0", f"cpu/{story}"), train(f"{run} {flags}", f"{build}/{story}")
    assert_close(got.losses, want.losses, relative=tolerance)
    assert_close(got.norms, want.norms, 1e-4, relative=8 * tolerance)


def test_the_base_is_found_by_its_content():
    program = "cpu-checked/train_llama"
    write_folder(folder="base")
    train(f"-e base {FLAGS} --lora 8 -x 2 -o run", program)
    loss = loss_of("run", program)
    Path("base").rename("renamed")
    assert loss_of("run", program) == loss

    Path("far").mkdir()
    Path("renamed").rename("far/away")
    write_folder(folder="base")
    weights = Path("base/model.safetensors")
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    refused("-o run -y 1 -x 3", "other content", "--base", build=program)
    refused("-o run -y 1 -x 3 --base base", "is not the model", build=program)
    assert loss_of("run --base far/away", program) == loss
    assert train("-o run -y 1 -x 3 -e far/away", program).losses


def test_flags_that_do_not_fit():
    base = f"-e {TINY / 'model.bin'} {FLAGS} -x 1"
    refused(f"{base} --lora-alpha 4", "--lora-alpha", status=2)
    refused(f"{base} -e gpt2:l1,c16,h1,t16,v257 --lora 4 -o run", "no file holds", status=2)
    train(f"{base} --lora 4 -o run")
    refused("-o run -y 1 -x 2 --lora 8", "--lora", "lora4", status=2)
