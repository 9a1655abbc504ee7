"""The library's verbs beside ib_write_bw and Open MPI, on two emulated machines with software RoCE.

Usage, as root and with libopenmpi-dev: .venv/bin/python benches/rdma.py. The sides take turns, and each figure is a
median. Emulated CPUs do all the adapters' work, so the figures say nothing of real hardware.
"""

import json
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

HERE = Path(__file__).resolve().parent
sys.path.insert(0, str(HERE.parent / "tests"))

import rdma_machines  # noqa: E402
from harness import run  # noqa: E402

ROUNDS = 3
BYTES, CALLS = 4 << 20, 4
ONE_RAIL = {"RSRUN_TRANSPORT": "rdma", "NCCL_IB_HCA": "rxe0", "NCCL_IB_TIMEOUT": 14}


def ours(machines: rdma_machines.Machines, collective: str, variables: dict[str, object]) -> float:
    command = machines.rsrun("node1,node2", "-b", BYTES, "-e", BYTES, "-n", CALLS, "-w", 1, "--json", **variables)
    position = command.index("/run/rsrun") + 1
    (row,) = json.loads(run(*command[:position], "bench", collective, *command[position:]).stdout)["rows"]
    return float(BYTES / row["in_place"]["time_us"])


def write_test(machines: rdma_machines.Machines) -> float:
    """With as many bytes in a write, and as many writes in flight, as the library has."""
    test = "ib_write_bw -d rxe0 -x 1 -s 32768 -t 32 -n 512 -u 14 -F --report_gbits"
    with subprocess.Popen([*map(str, machines.on("node2")), *test.split()], stdout=subprocess.DEVNULL):
        table = machines.shell("node1", f"until {test} node2 2>/dev/null; do sleep 1; done")
    return float(next(line for line in table.splitlines() if line.startswith(" 32768")).split()[3]) * 125


def open_mpi(machines: rdma_machines.Machines, program: Path) -> float:
    mpirun = "mpirun.openmpi --allow-run-as-root -H node1,node2 --bind-to none --mca oob_tcp_if_include eth0"
    ucx = "--mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any -x UCX_NET_DEVICES=rxe0:1 -x UCX_TLS=rc_v,ud_v"
    table = machines.shell("node1", f"TMPDIR=/run {mpirun} {ucx} {program} all_reduce {BYTES} {BYTES} {CALLS} 1")
    return BYTES / float(table.split()[-1])


def compare(title: str, *sides: Callable[[], float]) -> None:
    rounds = [[side() for side in sides] for _ in range(ROUNDS)]
    own, peer = map(statistics.median, zip(*rounds, strict=True))
    print(f"{title}: {own:.1f} MB/s and {peer:.1f} MB/s, ratio {own / peer:.2f}", flush=True)


with tempfile.TemporaryDirectory() as scratch, rdma_machines.running(Path(scratch, "vm"), 2) as pair:
    built = Path(scratch, "mpi")
    run("mpicc.openmpi", "-O2", HERE / "collectives_mpi.c", "-o", built)
    compare("broadcast beside ib_write_bw", lambda: ours(pair, "broadcast", ONE_RAIL), lambda: write_test(pair))
    compare("all-reduce beside Open MPI", lambda: ours(pair, "all_reduce", ONE_RAIL), lambda: open_mpi(pair, built))
