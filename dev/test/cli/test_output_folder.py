import resource
from pathlib import Path

from harness import QUICK, read_until, refused, saved_steps, start, train


def contents(folder):
    return {path.name: path.read_bytes() for path in Path(folder).iterdir() if path.is_file() and path.name != ".lock"}


def test_folders_are_made_and_the_final_model_is_saved():
    train(f"{QUICK} -o a/b/c")
    assert saved_steps("a/b/c") == [3]


def test_pruning():
    train(f"{QUICK} -x 13 -o run -n 2 -nk 2 -nm 6")
    assert saved_steps("run") == [6, 10, 12, 13]


def test_an_earlier_run_is_set_aside_whole():
    train(f"{QUICK} -o run -n 1")
    earlier = contents("run")
    assert "run/previous_1" in train(f"{QUICK} -e run/model_00000003.bin -x 2 -o run -y 0").err
    assert contents("run/previous_1") == earlier
    assert saved_steps("run") == [2]
    train(f"{QUICK} -x 1 -o run")
    assert saved_steps("run/previous_2") == [2]


def test_a_refused_run_leaves_the_folder_alone():
    train(f"{QUICK} -o run")
    earlier = contents("run")
    refused(f"{QUICK} -o run -i missing.bin")
    train(f"{QUICK} -o run --dry-run")
    assert contents("run") == earlier


def test_a_second_run_on_one_folder_is_refused():
    with start(f"{QUICK} -x 1e6 -o run") as first:
        read_until(first.stdout, "step    1/")
        refused(f"{QUICK} -o run", "another run", "'run'")
        first.kill()
    train(f"{QUICK} -o run")


def test_a_file_in_the_folders_place():
    Path("run").touch()
    refused(f"{QUICK} -o run/a", "'run' is a file")


def test_failed_saves_do_not_stop_training_but_fail_the_run():
    def small_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    run = train(f"{QUICK} -o run -n 1", status=1, preexec_fn=small_disk)
    assert len(run.losses) == 3
    assert run.err.count("was not saved") == 2
    assert saved_steps("run") == []


def test_a_run_may_start_from_its_folders_initial_model():
    train(f"{QUICK} --init-only -o run")
    for resume in (0, 1):
        train(f"{QUICK} -e run/model_00000000.bin -o run -y {resume}")
    assert saved_steps("run") == [0, 3]


def test_a_folder_as_the_model_means_its_newest():
    run = train(f"{QUICK} -o run -n 1")
    assert train(f"{QUICK} -e run -x 0").val_losses == run.val_losses[-1:]
    Path("run/state_00000003_00000.bin").unlink()
    assert train(f"{QUICK} -e run/ -x 0").val_losses == run.val_losses[-1:]
    Path("empty").mkdir()
    refused(f"{QUICK} -e empty", "'empty' holds no model")


def test_a_small_disk_is_noted_at_the_start():
    with start(f"{QUICK} -x 2e9 -n 1 -o run") as run:
        read_until(run.stderr, "may fill up")
        run.kill()
    assert "may fill up" not in train(f"{QUICK} -n 1 -o run").err


def test_an_initial_model_and_a_lone_log_are_not_overwritten():
    train(f"{QUICK} --init-only -o run")
    Path("run/main.log").write_text("mine")
    earlier = contents("run")
    train("-e run --init-only -o run --save-precision bf16")
    assert contents("run/previous_1") == earlier
