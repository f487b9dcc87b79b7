"""Which files the trainer reads, and on which side of the split each one falls."""

import os
import random
import re
import shutil
from pathlib import Path

import pytest
from harness import ROOT, Output, assert_close, outcome, random_tokens, refused, train, write_shard
from state_format import read_state
from xxhash import xxh3_64_intdigest

RUN = "-e gpt2:l1,c8,h1,t8,v257 -b 2 -x 4 -l 0.01 -s 0"


def prose(seed, length=200):
    return "".join(random.Random(seed).choices("abcdefgh ", k=length))


def write(name, text=None):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text or prose(name))


def shard(name, length=100):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    write_shard(name, random_tokens(length))


def run(flags):
    return train(f"{RUN} {flags}", "cpu")


def row(output, name):
    return "; ".join(re.findall(rf"^\| {name} +\| (.*)", output.out, re.MULTILINE))


def files_in(output, name):
    return {Path(path).name for path in re.findall("'(.*?)'", row(output, name))}


def tokens(output):
    return int(row(output, "data").split()[0])


def assert_same_run(one, other):
    assert_close(one.losses + one.val_losses, other.losses + other.val_losses)


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "validation.txt", "test.txt"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("Training set.txt", "DEV1.txt", "my-eval.txt"),
        ("books.txt", "val-00000-of-00001.txt", "evaluation_2.txt"),
        ("train/test of time.txt", "dev/a.txt", "testing/train.txt"),
        ("train/a.txt", "train/val.txt", "test.txt"),
        ("train_test_split/train.txt", "train_test_split/val.txt", "train_test_split/test.txt"),
    ],
)
def test_splits_go_where_their_names_say(names):
    for name in names:
        write(f"dev/{name}")
    got = train(f"{RUN} -i 'dev/**'")
    assert_same_run(got, train(f"{RUN} -i 'dev/{names[0]}' -j 'dev/{names[1]}'"))
    assert [row(got, side) for side in ("train", "validate", "left out")] == [f"'dev/{name}'" for name in names]


def test_a_folder_of_splits_serves_every_flag():
    for name in "train", "validation", "test":
        write(f"d/{name}.txt")
    apart = run("-i d/train.txt -j d/validation.txt -o model")
    assert_same_run(run("-i d"), apart)
    assert_same_run(run("-i d -j d"), apart)
    mixed = run("--mix d=1")
    assert (tokens(mixed), files_in(mixed, "validate")) == (201, {"validation.txt"})
    scored = train("eval -e model -i d")
    assert scored.out == train("eval -e model -i d/validation.txt").out
    assert "1 of the 3 files" in scored.err


def test_a_test_split_is_trained_on_only_if_it_is_named_alone():
    for name in "d/test_1.txt", "d/test_2.txt", "test/a.txt":
        write(name)
    for pattern in "d", "'d/*.txt'":
        refused(f"{RUN} -i {pattern}", "nothing to train on", "'d/test_1.txt'", "alone")
    for pattern, files in {"d/test_1.txt": 1, "'d/test_*'": 2, "test": 1}.items():
        assert len(files_in(run(f"-i {pattern}"), "train")) == files
    write("d/train.txt")
    assert_same_run(run("-i d"), run("-i d/train.txt"))


def test_words_inside_other_words_and_source_files_name_no_split():
    names = {"contest.txt", "device.txt", "eval.cpp", "test_a.py", "latest.txt"}
    for name in names:
        write(f"d/{name}")
    assert files_in(run("-i 'd/*'"), "train") == names


def test_the_demo_reads_the_whole_source():
    got = run(f"-i '{ROOT}/llmc/*/*'")
    sizes = [path.stat().st_size + 1 for path in ROOT.glob("llmc/*/*")]
    assert not row(got, "left out")
    assert tokens(got) == pytest.approx(0.9 * sum(sizes), rel=0.02)


def test_validation_is_drawn_by_content():
    texts = [prose(i, 50) for i in range(40)]
    shuffled = random.Random(1).sample(texts, len(texts))
    for i in range(40):
        write(f"sorted/{i:02}.txt", texts[i])
        write(f"shuffled/{i:02}.txt", shuffled[i])
        for copy in range(3):
            write(f"thrice/{copy}_{i:02}.txt", texts[i])
    once, thrice = train(f"{RUN} -i sorted"), run("-i thrice")
    assert row(once, "data").startswith(f"{36 * 51} tokens in 36 files")
    assert_same_run(run("-i shuffled"), run("-i sorted"))
    lowest = sorted(range(40), key=lambda i: xxh3_64_intdigest(texts[i].encode()))[:4]
    assert files_in(once, "validate") == {f"{i:02}.txt" for i in lowest}
    assert tokens(thrice) == 3 * tokens(once)
    assert_close(thrice.val_losses[:1], once.val_losses[:1], 1e-6)


@pytest.mark.parametrize("lengths", [[199, 199], [99, 199, 299], [9999, 9, 9], [1999, *[19] * 100]])
def test_few_or_unequal_files_each_give_their_share(lengths):
    for i, length in enumerate(lengths):
        write(f"d/{i}.txt", prose(i, length))
    got = train(f"{RUN} -i d")
    assert tokens(got) == pytest.approx(0.9 * (sum(lengths) + len(lengths)), abs=2)
    assert "the end of 'd/0.txt'" in row(got, "validate")


def test_one_validation_batch_reaches_every_long_text():
    write("d/a.txt", "a" * 799)
    write("d/b.txt", "b" * 799)
    both = run("-i d -m 1 -o model").val_losses[-1]
    for letter in "ab":
        write_shard(f"{letter}.bin", [ord(letter)] * 9)
    alone = [train(f"eval -e model -i {letter}.bin", "cpu").column(r"^loss (\S+)")[0] for letter in "ab"]
    assert abs(alone[0] - alone[1]) > 1e-3
    assert_close([both], [sum(alone) / 2], 1e-5)


def test_a_copy_of_held_out_text_is_held_out():
    for name in "a.txt", "val.txt", "test.txt":
        write(f"d/{name}")
    write("other.txt")
    for i, name in enumerate(["d/val.txt", "d/test.txt", "other.txt"]):
        Path(f"d/copy{i}.txt").write_text(prose(name), "utf-8-sig")
    assert files_in(run("-i d -j other.txt"), "train") == {"a.txt"}
    refused(f"{RUN} -i 'd/[cv][oa][pl][y.][0t]*'", "'d/copy0.txt' has the same text as a held-out file")


def test_a_text_in_two_sources_is_split_once():
    for i in range(40):
        write(f"d/{i:02}.txt", prose(i, 49))
    alone = run("--mix d=1")
    trained = min({f"{i:02}.txt" for i in range(40)} - files_in(alone, "validate"))
    both = run(f"--mix d=1 --mix d/{trained}=1")
    assert both.column(r"of the rows, (\d+) tokens") == [tokens(alone) - 5, 45]


def test_shards_are_left_out_of_the_wider_pattern():
    for name, length in {"a": 100, "b": 200, "c": 400}.items():
        shard(f"d/{name}.bin", length)
    apart = run("-i 'd/[ab].bin' -j d/c.bin")
    assert_same_run(train(f"{RUN} -i 'd/*.bin' -j ./d/c.bin"), apart)
    assert_same_run(run("-i 'd/[ab].bin' -j 'd/*.bin'"), apart)
    assert_same_run(run("-i 'd/[abc].bin' -j 'd/[c-z].bin'"), apart)
    assert tokens(run("-i 'd/*.bin' -j d/c.bin -v 0")) == tokens(run("--mix 'd/*.bin=1' -j d/c.bin")) == 300


def test_shards_go_where_their_names_say():
    for name, length in {"test_train_000001": 100, "test_val_000000": 200}.items():
        shard(f"d/{name}.bin", length)
    write("d/README.md")
    apart = run("-i 'd/*_train_*.bin' -j 'd/*_val_*.bin'")
    for flags in "-i 'd/*.bin' -j 'd/*_val_*.bin'", "-i 'd/*.bin'", "-i d", "-i d -j d":
        assert_same_run(run(flags), apart)
    assert tokens(run("-i 'd/*.bin' -j 'd/*.bin'")) == 300


def test_folders_are_read_to_every_depth():
    names = ["t [1]/a.txt", "t [1]/x/b.txt", "t [1]/x/y [2]/z/c.txt"]
    for name in [*names, "t [1]/.git/d.txt", "t [1]/x/.e.txt", "t [1]/f.png", "v.md"]:
        write(name)
    os.symlink("..", "t [1]/x/up")
    for pattern in "t [1]", "t [1]/", "t*/**/*.txt", "t*/**.txt", "**/*.txt", "**/**/?.txt":
        got = train(f"{RUN} -i '{pattern}' -j v.md")
        assert row(got, "data") == "603 tokens in 3 files, 0.106 epochs"
        assert row(got, "train") == ", ".join(f"'{name}'" for name in names)
    assert files_in(run("-i 't [1]'"), "skipped") == {"f.png"}
    assert "'t [1]/a.txt'" in run("-i 't [1]' --dry-run").out


@pytest.mark.parametrize("name", ["t.csv", "T.CSV", "t.tsv", "t.json", "t.jsonl", "t.ndjson"])
def test_records_are_refused_with_the_command_that_reads_them(name):
    write(f"d/{name}", '{"text": "a, b"}\n' * 50)
    write("d/a.txt")
    for flags in f"{RUN} -i 'd/*'", f"{RUN} -i d/a.txt -j d/{name}", f"{RUN} --mix d/{name}=1":
        refused(flags, f"`gpt2tool prepare 'd/{name}' -o data`", build="cpu")
    refused("eval -e gpt2:l1,c8,h1,t8,v257 -i d", "`gpt2tool prepare 'd' -o data`")


def test_a_drawn_split_resumes_after_its_files_are_renamed():
    for i in range(30):
        write(f"d/{i}.txt")
    run("-i d -n 2 -o whole")
    shutil.copytree("whole", "run", ignore=shutil.ignore_patterns("*_00000004*"))
    for path in list(Path("d").iterdir()):
        path.rename(f"d/{99 - int(path.stem)}.txt")
    train("-o run -y 1", "cpu")
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize("name", ["text", "mix"])
def test_a_run_of_the_first_release_keeps_its_split_and_its_rows(name):
    """That release wrote these checkpoints of step 2, and printed expected.txt for the steps after it."""
    shutil.copytree(ROOT / "dev/test/fixtures/split_v1", ".", dirs_exist_ok=True)
    expected = Output(Path(name, "expected.txt").read_text())
    first = train(f"-o {name} -y 1")
    for step in range(8, 13, 2):
        Path(name, f"DONE_{step:08}").unlink()
    second = train(f"-o {name} -y 1")
    assert_close(first.losses + first.val_losses, expected.losses + expected.val_losses, 1e-5)
    assert_close(second.losses + second.val_losses, expected.losses[4:] + expected.val_losses[1:], 1e-5)
    then, now = (dict(read_state(f"{name}/state_{step:08}_00000.bin")[0]) for step in (2, 12))
    order = [key for key in then if key.startswith("order.")]
    assert [now[key] for key in order] == [then[key] for key in order]

    other_data = train(f"-o {name} -y 1 -x 14 -i 'texts/[ab]/*.txt' -j texts/b/two.txt")
    assert files_in(other_data, "train") == {"one.txt"}
