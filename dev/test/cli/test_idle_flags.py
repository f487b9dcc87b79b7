"""A flag takes effect or is refused, and a run that has stored an idle one goes on as it was."""

import shutil

import pytest
from harness import QUICK, ROOT, TINY, TINY_DATA, assert_close, outcome, refused, train

# Version 0.1.0 saved step 2 of this run. It ignored every flag from -u on, and trained at a level 0.01.
OLD_RUN = ROOT / "dev/test/fixtures/constant_v1"
OLD_COMMAND = "-e gpt2:l1,c8,h1,t8,v257 -b 1 -l 0.01 -m 1 -s 0 -k constant -u 100 -q 0.1 --cooldown 0.5 --state lean"
OLD_DATA = f"-i '{TINY}/val.bin' -j '{TINY}/val.bin'"
OLD_LOSSES = [5.544190, 5.501598, 5.538816, 5.518445]  # of its steps 3 to 6


def test_the_constant_schedule_warms_up_also_across_a_resume():
    flags = f"{QUICK} -k constant -u 4 -l 0.004 -v 2"
    assert_close(train(f"{flags} -x 6 -o whole").rates, [0.001, 0.002, 0.003, 0.004, 0.004, 0.004], 1e-9)
    train(f"{flags} -x 2 -o run")
    train("-o run -y 1 -x 6")
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize("command", ["", OLD_COMMAND])
def test_a_run_of_the_first_release_keeps_its_level_rate_through_every_restart(command):
    shutil.copytree(OLD_RUN, "run")
    first, second = (train(f"{command} {OLD_DATA} -o run -y 1 -x {steps}") for steps in (4, 6))
    assert first.rates + second.rates == [0.01] * 4
    assert_close(first.losses + second.losses, OLD_LOSSES, 1e-5)
    assert "jumps" not in first.err + second.err
    assert_close(train("-o run -y 1 -x 7 -u 10").rates, [0.007], 1e-9)


def test_a_run_of_llmc_keeps_its_level_rate():
    shutil.copytree(TINY / "llmc_run", "run")
    flags = f"{TINY_DATA} -b 4 -t 32 -d 256 -m 1 -s 0 -l 0.003 -k constant -u 100 -q 0.1 -o run -y 1"
    assert [train(f"{flags} -x {steps}").rates for steps in (16, 17)] == [[0.003]] * 2


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("-k constant -q 0.1", ["-q 0.1", "-q 1"]),
        ("--cooldown 0.5 -q 0", ["--cooldown", "cosine", "-k wsd"]),
        ("-k wsd --cooldown 0.5", ["--cooldown 0.5", "-q"]),
        ("--state lean", ["--state lean", "BF16"]),
        *(
            (flag, [flag.split()[0], "-o DIR"])
            for flag in ["-n 1", "-nk 1", "-nm 1", "--keep-best 1", "--save-minutes 1", "--save-precision bf16"]
        ),
    ],
)
def test_a_flag_that_would_do_nothing_is_refused(flags, words):
    refused(f"{QUICK} {flags}", *words, status=2)


def test_a_resume_may_leave_a_recorded_flag_idle_but_not_a_new_one():
    train("-e gpt2:l1,c8,h1,t8,v257 -x 2 -s 0 -m 1 -l 0.01 -k wsd -q 0 --cooldown 0.5 -o run " + TINY_DATA)
    assert train("-o run -y 1 -x 3 -k constant").rates == [0.01]
    refused("-o run -y 1 -x 4 -q 0.5", "-q 0.5", status=2)
    refused("-o run -y 1 -x 4 -e d12", "-e d12", "gpt2:l1,c8,h1", status=2)
    refused("--from run -o new -x 4 -e gpt2:l2,c8,h1", "gpt2:l2,c8,h1", status=2)


def test_naming_the_hellaswag_file_asks_for_its_score():
    refused(f"{QUICK} --hellaswag-data none.bin", "none.bin")
    refused(f"eval -e '{TINY}/model.bin' -i '{TINY}/val.bin' --hellaswag-data none.bin", "none.bin")
    assert len(train(f"{QUICK} --hellaswag-data none.bin -h 0").losses) == 3
