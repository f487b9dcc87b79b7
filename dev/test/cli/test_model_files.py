"""Model files that describe themselves: those that every release must open, and their exports."""

import io
import json
import shlex
import shutil
from contextlib import redirect_stderr
from pathlib import Path

import pytest
from gpt2tool.cli import main
from gpt2tool.formats.model_file import ModelFile
from harness import ROOT, TINY, TINY_DATA, assert_close, flip_bit, gpt2tool, refused, train
from test_lora import loss_of

FIXTURES = ROOT / "dev/test/fixtures"
LLAMA = "cpu/train_llama"


def export(arguments):
    assert main(["export", *shlex.split(arguments)]) == 0


def refused_export(arguments, *words, status=1):
    before = sorted(Path().rglob("*"))
    with redirect_stderr(io.StringIO()) as errors:
        assert main(["export", *shlex.split(arguments)]) == status
    assert [word for word in words if word not in errors.getvalue()] == [], errors.getvalue()
    assert sorted(Path().rglob("*")) == before


@pytest.fixture(params=["llama_v13", "lora_v13"])
def expected(request):
    """Leaves the checkpoint in ./run."""
    shutil.copytree(FIXTURES / request.param, ".", dirs_exist_ok=True)
    return json.loads(Path("expected.json").read_text())


def test_a_stored_checkpoint_resumes(expected):
    assert_close(train(f"-o run -y 1 -x 5 {TINY_DATA}", LLAMA).losses, expected["next_losses"], 1e-5)


def test_its_best_step_is_named_by_its_done_file_and_exports(expected):
    assert_close([loss_of("run@best", LLAMA)], [expected["loss"]], 1e-5)
    export("run@best -o exported")
    assert_close([loss_of("exported", LLAMA)], [expected["loss"]], 1e-5)


@pytest.mark.parametrize(("offset", "words"), [(2000, "checksums"), (-5, "description")])
def test_damage_is_noticed(expected, offset, words):
    flip_bit("run/model_00000002.bin", offset)
    refused_export("run -o exported", "model_00000002.bin", words)


def test_a_variant_opens_and_is_refused_by_its_name():
    path = FIXTURES / "variant_v13/model.bin"
    model = ModelFile.open(path)
    (gain,) = (parameter for parameter in model.parameters if parameter.name == "h.0.ln_3.weight")
    assert model.read(gain).tolist() == [1] * 8
    refused(f"inspect {path}", "the variant 'subnorm'", build="cpu")
    for flags in "-o exported", "--gguf f16 -o model.gguf":
        refused_export(f"{path} {flags}", "the variant 'subnorm'")


def test_export_finds_the_base_by_its_content():
    shutil.copytree(FIXTURES / "lora_v13", "project")
    Path("project/base").rename("project/renamed")
    export("project/run --adapter -o adapter")
    config = json.loads(Path("adapter/adapter_config.json").read_text())
    assert config["base_model_name_or_path"] == str(Path("project/renamed").resolve())
    refused_export("project/run -o project/renamed --force", "holds the base")

    shutil.copytree("project/renamed", "far/away")
    flip_bit("project/renamed/model.safetensors", -4)
    refused_export("project/run -o merged", "--base PATH")
    refused_export("project/run -o merged --base project/renamed", "is not the model")
    export("project/run -o merged --base far/away")
    assert loss_of("merged", LLAMA) == pytest.approx(loss_of("project/run --base far/away", LLAMA), abs=1e-5)


def test_adapters_merge_into_a_bf16_model_file_in_fp32():
    flags = f"{TINY_DATA} -t 16 -x 3 -l 0.01 -v 0 -s 0"
    train(f"-e {TINY / 'model.bin'} {flags} -o whole", "cpu-bf16")
    train(f"-e whole --lora 3 --lora-alpha 2.5 {flags} -o run", "cpu")
    Path("whole").rename("moved")
    export("run -o merged --base moved@3")
    gpt2tool("import merged -o back/model.bin")
    assert ModelFile.open(Path("back/model.bin")).dtype == "fp32"
    assert_close([loss_of("back/model.bin", "cpu")], [loss_of("run --base moved", "cpu")], 1e-5)
    for flag in "--adapter", "--base moved":
        refused_export(f"moved -o other {flag}", "is a whole model", status=2)


@pytest.mark.parametrize(("shape", "words"), [("mistral:c16,h2,mlpbias1", "mlpbias"), ("llama:c40,h3,d8", "3 heads")])
def test_a_model_that_transformers_lacks_is_refused(shape, words):
    train(f"-e {shape},l1,t16,v257 --init-only -o run", LLAMA)
    refused_export("run -o exported", "transformers", words)
