import shutil

import pytest

pytest.register_assert_rewrite("harness", "ranks")

# `make check` runs these files without their cases for the emulator, and the tests that are marked quick.
QUICK = {"architecture", "data", "eval", "flags", "fp8_and_muon", "generate", "inspect"}
QUICK |= {"llama", "lora", "models", "resume", "sampling", "training"}
# These start first, so that no core waits for one of them at the end.
LONGEST = ["programs", "changing_the_model", "golden", "crashes"]


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    def topic(item):
        return item.path.stem.removeprefix("test_")

    items.sort(key=lambda item: topic(item) not in LONGEST)
    for item in items:
        if topic(item) in QUICK and "emulated" not in item.name:
            item.add_marker("quick")


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / ".cache"))


@pytest.fixture(params=["train_gpt2", "train_llama"])
def story(request):
    """Leaves that story's base model at ./base."""
    # Not at the top, since pytest must be told of the harness before it is imported.
    from harness import TINY
    from test_llama import write_folder

    if request.param == "train_llama":
        write_folder(folder="base")
    else:
        shutil.copy(TINY / "model.bin", "base")
    return request.param
