"""The recipes and the launchers of scripts/."""

import json
import os
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest
from harness import ROOT, SHARD_MAGIC, done_steps, environment, header, read_until

SCRIPTS = ROOT / "scripts"
SMALL = SCRIPTS / "run_gpt2_124M.sh"
ALONE, MPIRUN, SLURM = [SMALL], [SCRIPTS / "mpirun.sh", "hosts", SMALL], ["spool/slurm_script", SMALL]
everywhere = pytest.mark.parametrize("launch", [ALONE, MPIRUN, SLURM], ids=["alone", "mpirun", "slurm"])

RECIPES = sorted(SCRIPTS.glob("run_*.sh"))

# One program plays the trainer, and srun or mpirun with their ranks. Launch N acts out word N of PLAN: "STEP:STATUS"
# saves that step, if any, and exits; "wait" trains until it is stopped; "hang" does too, but never saves.
MOCK = """
import json, os, signal, sys

def note(file, value):
    with open(file, "a") as out:
        print(json.dumps(value), file=out)

def save(step):
    os.makedirs("run", exist_ok=True)
    open(f"run/DONE_{step:08d}", "w").close()

name = os.path.basename(sys.argv[0])
note("launches", [name, *sys.argv[1:]])
action = os.environ["PLAN"].split()[len(open("launches").readlines()) - 1]
if ":" in action:
    step, status = action.split(":")
    if step:
        save(int(step))
    sys.exit(int(status))

heard = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM, signal.SIGUSR1, signal.SIGALRM}
signal.pthread_sigmask(signal.SIG_BLOCK, heard)
note("pid", os.getpid())
print("training", flush=True)
while (number := signal.sigwait(heard)) == signal.SIGUSR1:
    note("signals", number)
    if action == "wait":
        save(8)
    print("saved", flush=True)
note("signals", number)
if name == "mpirun":
    sys.exit(1)
print("saving", flush=True)
while (late := signal.sigwait(heard)) != signal.SIGALRM:
    note("signals", late)
for late in signal.sigpending():
    note("signals", late)
if action == "wait":
    save(9)
sys.exit(128 + number)
"""


@pytest.fixture(autouse=True)
def _mocks(_in_an_empty_folder):
    programs = dict.fromkeys(["trainer", "srun", "mpirun"], f"#!{sys.executable} -IS\n{MOCK}")
    programs["scontrol"] = '#!/bin/sh\necho "$@" $(ls run) >>scontrol.log\n'
    programs["scancel"] = '#!/bin/sh\n[ "$*" = "--signal=TERM ${JOB:-77}" ] && kill "$(cat pid)"\n'
    programs["squeue"] = '#!/bin/sh\necho "${TIME_LEFT:-23:59:58}"\n'
    Path("bin").mkdir()
    for name, text in programs.items():
        Path("bin", name).write_text(text)
        Path("bin", name).chmod(0o755)
    Path("hosts").write_text("# two nodes\none slots=8\n\ntwo slots=8 # spare\n")
    Path("spool").mkdir()
    shutil.copy(SCRIPTS / "slurm.sbatch", SLURM[0])


def settings(plan, **variables):
    ours = {"PLAN": plan, "TRAINER": "bin/trainer", "OUT_DIR": "run", "PAUSE": "0", "GPUS": "", "DATA_DIR": ""}
    slurm = {"SLURM_JOB_ID": "77", "SLURM_NTASKS": "16"}
    return environment({"PATH": f"{Path.cwd()}/bin:{os.environ['PATH']}", **ours, **slurm, **variables})


def run(launch, plan, flags="", status=0, **variables):
    env = settings(plan, **variables)
    done = subprocess.run([*launch, *flags.split()], env=env, capture_output=True, text=True, timeout=120)
    assert done.returncode == status, done.stderr
    assert len(notes("launches")) == len(plan.split()), done.stderr
    return done


def hear_signals():
    for number in (signal.SIGHUP, signal.SIGINT):
        signal.signal(number, signal.SIG_DFL)


@contextmanager
def started(launch, plan, until="training", **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True}
    env = settings(plan, **variables)
    with subprocess.Popen(launch, env=env, start_new_session=True, preexec_fn=hear_signals, **pipes) as script:
        try:
            read_until(script.stdout, until)
            yield script
            script.wait(60)
        finally:
            if script.poll() is None:
                script.kill()
                signal_trainer(signal.SIGKILL)
    assert len(notes("launches")) == len(plan.split())


def signal_trainer(number):
    for pid in notes("pid"):
        os.kill(pid, number)


def end_the_save(script):
    read_until(script.stdout, "saving")
    assert script.poll() is None
    signal_trainer(signal.SIGALRM)


def notes(file):
    return [json.loads(line) for line in Path(file).read_text().splitlines()] if Path(file).exists() else []


def pairs(words):
    return dict(zip(words[::2], words[1::2], strict=True))


def trainer_flags():
    words = notes("launches")[-1]
    return pairs(words[words.index("-i") :])


def requeues():
    return Path("scontrol.log").read_text().splitlines() if Path("scontrol.log").exists() else []


def write_empty_shards(prefix, tokens=1 << 22):
    Path(prefix).parent.mkdir(parents=True)
    for part in ("val_000000", "train_000001", "train_000002"):
        with open(f"{prefix}_{part}.bin", "wb") as file:
            file.write(header(SHARD_MAGIC, 1, tokens))
            file.truncate(1024 + 2 * tokens)


@pytest.mark.parametrize("recipe", RECIPES, ids=lambda path: path.stem)
def test_a_recipe_passes_a_dry_run(recipe):
    for shards in "fineweb10B/fineweb", "fineweb100B/fineweb", "edu_fineweb100B/edu_fineweb":
        write_empty_shards(f"my data/{shards}")
    real = {"TRAINER": str(ROOT / "build/emulated-bf16/train_gpt2"), "EMULATED_DRIVER": "0", "DATA_DIR": "my data"}
    done = run([recipe], "", "--dry-run --device-memory 80", **real)
    assert done.stdout.count("memory plan:") == 1
    assert "--state lean" not in done.stderr


@everywhere
def test_patterns_and_extra_flags_reach_the_trainer(launch):
    write_empty_shards("my data/fineweb10B/fineweb")
    hellaswag = Path("my data/hellaswag/hellaswag_val.bin")
    hellaswag.parent.mkdir()
    hellaswag.touch()
    run(launch, ":0", "-l 1e-3 -k constant", DATA_DIR="my data")
    flags = trainer_flags()
    assert (flags["-k"], flags["-q"]) == ("constant", "1")
    assert flags["-i"] == "my data/fineweb10B/fineweb_train_*.bin"
    assert (flags["-l"], flags["--hellaswag-data"]) == ("1e-3", str(hellaswag))
    assert (flags.get("--gpus"), flags["-b"]) == (("8", "64") if launch is ALONE else (None, "32"))


@pytest.mark.parametrize(("flags", "batch"), [("", "16"), ("--total-batch 2097152", "64"), ("-b 2", "2")])
def test_more_ranks_share_the_same_step(flags, batch):
    run(SLURM, ":0", flags, SLURM_NTASKS="32")
    assert trainer_flags()["-b"] == batch


@everywhere
def test_crashes_restart_while_there_is_progress(launch):
    run(launch, ":1 :137 8:1 :1 :134 9:139 10:0")
    assert not requeues()


@everywhere
def test_failures_without_progress_give_up(launch):
    assert "giving up" in run(launch, "8:1 :1 7:1 :137", status=137).stderr
    assert not requeues()


def test_progress_is_looked_for_where_the_flags_say():
    run(ALONE, "1:1 2:1 :1", "--output=run", status=1, OUT_DIR="elsewhere", TRIES="1")


@everywhere
@pytest.mark.parametrize(("flags", "status"), [("", 2), ("", 127), ("--dry-run", 1)])
def test_what_a_restart_cannot_mend_ends_at_once(launch, flags, status):
    run(launch, f":{status}", flags, status)
    assert not requeues()


@pytest.mark.parametrize(("flags", "variables"), [("-y 0", {}), ("", {"TRIES": "many"}), ("", {"PAUSE": "-1"})])
def test_bad_usage_launches_nothing(flags, variables):
    assert "error: " in run(ALONE, "", flags, 2, **variables).stderr


@pytest.mark.parametrize("status", [0, 129, 130, 143])
def test_a_recipe_does_not_restart_after_a_stop(status):
    run(ALONE, f"8:{status}", "--max-minutes 5", status)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGHUP])
def test_a_recipe_passes_a_stop_on_once_and_waits(number):
    with started(ALONE, "wait") as script:
        os.killpg(script.pid, number)  # as a terminal does
        read_until(script.stdout, "saving")
        os.killpg(script.pid, number)
        signal_trainer(signal.SIGALRM)
    assert (script.returncode, notes("signals"), done_steps("run")) == (128 + number, [number], [9])


@pytest.mark.parametrize("launch", [ALONE, SLURM], ids=["alone", "slurm"])
def test_sigusr1_saves_and_goes_on(launch):
    with started(launch, "wait") as script:
        script.send_signal(signal.SIGUSR1)
        read_until(script.stdout, "saved")
        signal_trainer(signal.SIGTERM)
        end_the_save(script)
    assert (notes("signals"), done_steps("run")) == ([signal.SIGUSR1, signal.SIGTERM], [8, 9])


def test_a_stop_during_the_pause_starts_nothing():
    with started(ALONE, "8:1", until="starting it again", PAUSE="600") as script:
        script.terminate()
    assert script.returncode == 143


def test_mpirun_gets_its_options():
    run(MPIRUN, ":0", GPUS="4", NCCL_DEBUG="INFO")
    line = " ".join(notes("launches")[0])
    assert line.startswith("mpirun --hostfile hosts -np 8 --map-by ppr:4:node --bind-to none --mca odls_base_sigkill")
    assert "-x NCCL_DEBUG" in line.partition(" bin/trainer ")[0]


def test_mpirun_relaunches_until_the_run_is_finished():
    run(MPIRUN, "7:143 8:0 9:0 :0", "--max-minutes 5")


@pytest.mark.parametrize(("plan", "patience", "steps"), [("wait", "600", [8]), ("hang", "1", [])])
def test_mpirun_is_stopped_only_after_a_save(plan, patience, steps):
    with started(MPIRUN, plan, SAVE_SECONDS=patience) as script:
        os.killpg(script.pid, signal.SIGINT)
    assert (script.returncode, notes("signals"), done_steps("run")) == (130, [signal.SIGUSR1, signal.SIGTERM], steps)


@pytest.mark.parametrize("left", ["40:00", "1:00:00", "1-00:00:00", "UNLIMITED"])
@pytest.mark.parametrize(("plan", "status", "calls"), [("wait", 0, ["requeue 77 DONE_00000009"]), ("hang", 1, [])])
def test_slurms_warning_saves_and_requeues_if_there_was_progress(plan, status, calls, left):
    with started(SLURM, plan, TIME_LEFT=left) as script:
        script.send_signal(signal.SIGUSR2)
        end_the_save(script)
    assert (script.returncode, notes("signals"), requeues()) == (status, [signal.SIGTERM], calls)


def test_an_array_s_element_signals_and_requeues_only_itself():
    element = {"SLURM_ARRAY_JOB_ID": "77", "SLURM_ARRAY_TASK_ID": "3", "JOB": "77_3"}
    with started(SLURM, "wait", **element) as script:
        script.send_signal(signal.SIGUSR2)
        end_the_save(script)
    assert requeues() == ["requeue 77_3 DONE_00000009"]


@pytest.mark.parametrize(("setting", "folder"), [("", "log_gpt2_124M_3"), ("runs/%a", "runs/3")])
def test_an_array_s_element_has_its_own_folder_and_flags(setting, folder):
    run(SLURM, ":0", "-l %ae-4", SLURM_ARRAY_JOB_ID="77", SLURM_ARRAY_TASK_ID="3", OUT_DIR=setting)
    assert (trainer_flags()["-o"], trainer_flags()["-l"]) == (folder, "3e-4")


@pytest.mark.parametrize(("layout", "tasks", "batch"), [("8(x4)", 32, "16"), ("4(x2),6,2", 16, "32"), ("8", 8, "64")])
def test_slurm_s_tasks_are_counted_without_slurm_ntasks(layout, tasks, batch):
    run(SLURM, ":0", SLURM_NTASKS=None, SLURM_TASKS_PER_NODE=layout)
    assert (notes("launches")[0][1], trainer_flags()["-b"]) == (f"--ntasks={tasks}", batch)


def test_a_short_job_ignores_the_early_warning():
    with started(SLURM, "wait", TIME_LEFT="9:58") as script:
        script.send_signal(signal.SIGUSR2)
        for _ in range(2):  # The script has dealt with the warning by the time it passes the second of these on.
            script.send_signal(signal.SIGUSR1)
            read_until(script.stdout, "saved")
        signal_trainer(signal.SIGHUP)
        end_the_save(script)
    assert notes("signals") == [signal.SIGUSR1, signal.SIGUSR1, signal.SIGHUP]


def test_a_short_job_stops_by_its_own_clock_and_requeues():
    with started(SLURM, "wait", TIME_LEFT="0:04") as script:
        end_the_save(script)
    assert (notes("signals"), requeues()) == ([signal.SIGTERM], ["requeue 77 DONE_00000009"])


def test_a_cancelled_job_saves_and_is_not_requeued():
    with started(SLURM, "wait") as script:
        script.terminate()
        signal_trainer(signal.SIGTERM)
        end_the_save(script)
    assert (script.returncode, notes("signals"), done_steps("run"), requeues()) == (143, [signal.SIGTERM], [9], [])


@pytest.mark.parametrize(
    ("plan", "flags", "count"), [("8:143", "", 1), ("8:0", "--max-minutes=5", 1), (":0", "--max-minutes=5", 0)]
)
def test_slurm_requeues_an_unfinished_run(plan, flags, count):
    run(SLURM, plan, flags)
    assert len(requeues()) == count
