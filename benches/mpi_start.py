"""How long a job of 4 MPI ranks takes that only sums a number, under rsrun and under each MPI's own launcher.

Usage: .venv/bin/python benches/mpi_start.py, with Debian's Open MPI and MPICH. The launchers take turns.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RSRUN = [str(Path(sys.executable).with_name("rsrun")), "--nproc-per-node=4", "--no-python"]
PROGRAMS = Path(__file__).parent.parent / "tests/programs"
ROUNDS = 15
SETTINGS = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1", "OMPI_MCA_mpi_yield_when_idle": "1"}


def milliseconds(command: list[str]) -> float:
    begun = time.perf_counter()
    subprocess.run(command, env={**os.environ, **SETTINGS}, capture_output=True, check=True)
    return (time.perf_counter() - begun) * 1000


def compare(title: str, peer: list[str], program: list[str]) -> None:
    rounds = [[milliseconds([*launcher, *program]) for launcher in (RSRUN, peer)] for _ in range(ROUNDS)]
    ours, theirs = map(statistics.median, zip(*rounds, strict=True))
    print(f"{title}: {ours:.0f} ms under rsrun, {theirs:.0f} ms under {peer[0]}, ratio {theirs / ours:.2f}", flush=True)


if __name__ == "__main__":
    mpirun = ["mpirun.openmpi", "--oversubscribe", "--bind-to", "none", "-n", "4"]
    compare("Open MPI, mpi4py", mpirun, [sys.executable, str(PROGRAMS / "mpi_sum.py")])
    with tempfile.TemporaryDirectory() as directory:
        subprocess.run(["cc", PROGRAMS / "mpi_sum.c", "-l:libmpich.so.12", "-o", f"{directory}/sum"], check=True)
        compare("MPICH, C", ["mpiexec.mpich", "-n", "4"], [f"{directory}/sum"])
