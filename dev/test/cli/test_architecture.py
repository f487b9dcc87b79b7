"""The rules of docs/architecture.md that no compiler checks."""

import graphlib
import re

from harness import ROOT

LIBRARY = sorted(path for path in (ROOT / "llmc").rglob("*") if path.is_file())
BACK_ENDS = {"cpu", "cuda"}


def code_of(path):
    return re.sub(r'//.*|"(\\.|[^"\\])*"', "", path.read_text())


def test_folders_include_each_other_one_way():
    uses = {}
    for path in LIBRARY:
        folder = path.parent.name if path.parent.name != "llmc" else path.stem
        included = set(re.findall(r'#include "llmc/(\w+)', path.read_text()))
        uses.setdefault(folder, set()).update(included - {folder})
    order = list(graphlib.TopologicalSorter(uses).static_order())
    assert order.index("base") < order.index("params") < order.index("train") < order.index("cli")


def test_code_that_is_compiled_once_does_not_name_the_builds_precision():
    shared = [path for path in LIBRARY if path.parent.name not in {"llmc", "model", *BACK_ENDS}]
    assert len(shared) > 50
    assert [path.name for path in shared if re.search(r"\b(kPrecision|floatX)\b", code_of(path))] == []


def test_the_library_does_not_know_gpt2s_tensors():
    pattern = r"\b(4|12) \* C\b|GPT2|\bgpt2_"
    assert [path.name for path in LIBRARY if re.search(pattern, code_of(path))] == []


def test_no_story_asks_which_back_end_or_precision_it_has():
    for story in "train_gpt2.cu", "train_llama.cu":
        assert not re.search(r"#if|<<<|reinterpret_cast|is_host|\bcuda|kPrecision|floatX", code_of(ROOT / story))
