"""Starts several ranks on this host, as the launchers would."""

import os
import re
import shlex
import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import pytest
from harness import ROOT, TINY_DATA, Output, command, environment, start

# Four buckets, sizes that no rank count divides, and T below the context.
SMALL = f"-e gpt2:l3,c48,h2,t21,v257 {TINY_DATA} -t 16 -x 3 -l 0.003 -c 0.1 -m 2 -s 0 -f 0"
EMULATED = {"EMULATED_GPUS": "8", "EMULATED_CUDNN": "works"}

MPIRUN = shlex.split(
    "mpirun --allow-run-as-root --oversubscribe --bind-to none --mca odls_base_sigkill_timeout 0 --mca plm isolated"
    " --mca pml ob1 --mca btl self,tcp --mca btl_tcp_if_include lo --mca oob_tcp_if_include lo"
)


def under_mpirun(flags, ranks, build, flags_of=None, env_of=None):
    """`flags_of` and `env_of` hold what some ranks get besides."""
    if "LIBRARIES=" not in (ROOT / "build/mpi.found").read_text():
        pytest.skip("needs a build with MPI")
    words = [*MPIRUN]
    for rank in range(ranks):
        # NCCL lets ranks share a GPU if they seem to be on different hosts.
        variables = {"NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}
        variables.update((env_of or {}).get(rank, {}))
        words += ["-np", "1", "env", *(f"{name}={value}" for name, value in variables.items())]
        words += [*command(f"{flags} {(flags_of or {}).get(rank, '')}", build), ":"]
    return words[:-1]


def launch(flags, ranks, build="cpu", env=None, **differences):
    """The emulated builds start their own ranks; the others go through mpirun."""
    variables = environment({"OMP_NUM_THREADS": "1", **EMULATED, **(env or {})})
    if ranks == 1 or (build.startswith("emulated") and not differences):
        words = command(f"{flags} --gpus {ranks}", build)
    else:
        words = under_mpirun(flags, ranks, build, **differences)
    pipes = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(words, text=True, env=variables, **pipes)


def finish(process, status=0):
    try:
        result = Output(*process.communicate(timeout=120))
    finally:
        process.kill()
    assert process.returncode == status, result.out[-1000:] + result.err
    assert not re.search("Sanitizer|runtime error", result.err), result.err
    return result


def train_on(ranks, flags, build="cpu", status=0, **options):
    return finish(launch(flags, ranks, build, **options), status)


def children_of(process):
    """In the order that they were started, which is the ranks'."""
    lists = Path(f"/proc/{process.pid}/task").glob("*/children")
    return [int(pid) for path in lists for pid in path.read_text().split()]


@contextmanager
def by_hand():
    """Gives a function that starts one emulated process. None outlives the test."""
    with ExitStack() as stack:

        def start_one(flags, **variables):
            process = stack.enter_context(start(flags, "emulated-bf16", {**EMULATED, **variables}))
            stack.callback(process.kill)
            return process

        yield start_one


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def listening_addresses(process):
    sockets = set()
    for link in Path(f"/proc/{process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # closed meanwhile
            sockets.add(os.readlink(link))
    rows = [line.split() for line in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    found = [row[1].split(":") for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets]
    return [(socket.inet_ntoa(bytes.fromhex(host)[::-1]), int(port, 16)) for host, port in found]
