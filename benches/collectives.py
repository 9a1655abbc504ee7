"""The CPU library beside Open MPI and gloo: float32, 8 B to 64 MiB.

Usage, as root and with libopenmpi-dev: .venv/bin/python benches/collectives.py [COMPARISON...]. The two sides take
turns, and each figure is a median. A ratio is the peer's time over rsrun's.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

ROUNDS = 7
HERE = Path(__file__).resolve().parent
RSRUN = Path(sys.executable).with_name("rsrun")
TESTCLUSTER = HERE.parent / "tests/cluster/testcluster"
MPIRUN = "mpirun.openmpi --allow-run-as-root -n 2 --bind-to core --mca pml ob1".split()
TRANSPORTS = {
    "shm": "--mca btl self,vader".split(),
    "tcp": "--mca btl self,tcp --mca btl_tcp_if_include lo -x RSRUN_TRANSPORT=tcp".split(),
}
KIB, MIB = 1 << 10, 1 << 20
# The smallest size, the largest, and how many calls are timed through shared memory and over TCP.
BANDS = [(8, 8 * KIB, 20_000, 300), (16 * KIB, 2 * MIB, 200, 20), (4 * MIB, 64 * MIB, 4, 2)]
IN_PLACE = {"all_reduce", "broadcast"}

# For each size, microseconds of rsrun and of its peer.
Times = dict[int, tuple[float, float]]


def output(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600)
    if done.returncode:
        sys.exit(f"{command} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def table(text: str) -> dict[int, list[float]]:
    return {int(size): list(map(float, figures)) for size, *figures in map(str.split, text.splitlines())}


def beside_mpi(collective: str, transport: str, scratch: Path) -> Times:
    mpirun, place = [*MPIRUN, *TRANSPORTS[transport]], "in_place" if collective in IN_PLACE else "out_of_place"
    rounds: dict[int, list[tuple[float, float]]] = {}
    for smallest, largest, *counts in BANDS * ROUNDS:
        calls = counts[transport == "tcp"]
        warm_ups = 1 + calls // 10
        flags = ["-b", smallest, "-e", largest, "-n", calls, "-w", warm_ups, "-c", 1, "--json"]
        ours = json.loads(output(*mpirun, RSRUN, "bench", collective, *flags))["rows"]
        theirs = table(output(*mpirun, scratch / "mpi", collective, smallest, largest, calls, warm_ups))
        for row in ours:
            rounds.setdefault(row["size"], []).append((row[place]["time_us"], theirs[row["size"]][0]))
    return {size: middle(pairs) for size, pairs in rounds.items()}


def middle(pairs: list[tuple[float, float]]) -> tuple[float, float]:
    """The round with the median ratio. A virtual machine's cores move apart and together, which changes both sides."""
    return sorted(pairs, key=lambda pair: pair[1] / pair[0])[len(pairs) // 2]


def beside_gloo(*launch: object, rounds: int) -> Times:
    rows = table(output(*launch, HERE / "collectives_torch.py", rounds))
    return {size: (ours, theirs) for size, (ours, theirs) in rows.items()}


def beside_gloo_on_cluster(scratch: Path) -> Times:
    os.environ["TESTCLUSTER_DIR"] = str(scratch / "cluster")
    subprocess.run([TESTCLUSTER, "up", "3"], check=True, stdout=subprocess.DEVNULL)
    try:
        allocation = [TESTCLUSTER, "exec", "login", "salloc", "--quiet", "-N3"]
        return beside_gloo(*allocation, RSRUN, "--nproc-per-node=2", "--interface=ib0", rounds=3)
    finally:
        subprocess.run([TESTCLUSTER, "down"], check=True)


COMPARISONS: dict[str, Callable[[Path], Times]] = {
    **{
        f"shm:{collective}": partial(beside_mpi, collective, "shm")
        for collective in ("all_reduce", "all_gather", "reduce_scatter", "broadcast", "alltoall")
    },
    "tcp:all_reduce": partial(beside_mpi, "all_reduce", "tcp"),
    "gloo": lambda _: beside_gloo(RSRUN, "--nproc-per-node=2", rounds=ROUNDS),
    "gloo:cluster": beside_gloo_on_cluster,
}


def report(name: str, times: Times, copies: dict[int, list[float]]) -> None:
    print(f"\n{name:>18} {'rsrun, us':>12} {'peer, us':>12} {'ratio':>7} {'rsrun, GB/s':>12} {'copy, GB/s':>11}")
    ratios = {size: theirs / ours for size, (ours, theirs) in times.items()}
    for size, (ours, theirs) in times.items():
        speeds = f" {size / ours / 1e3:12.1f} {size / copies[size][0] / 1e3:11.1f}" if size in copies else ""
        print(f"{size:18} {ours:12.2f} {theirs:12.2f} {ratios[size]:7.2f}{speeds}")
    for title, smallest, largest in (
        ("all sizes", 0, 64 * MIB),
        ("to 64 KiB", 0, 64 * KIB),
        ("from 1 MiB", MIB, 64 * MIB),
    ):
        chosen = [ratio for size, ratio in ratios.items() if smallest <= size <= largest]
        print(
            f"{title:>18}: geometric mean {statistics.geometric_mean(chosen):.2f}, lowest {min(chosen):.2f}", flush=True
        )


def main() -> None:
    names = sys.argv[1:] or list(COMPARISONS)
    if not set(names) <= set(COMPARISONS):
        sys.exit(f"the comparisons are {', '.join(COMPARISONS)}")
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    with tempfile.TemporaryDirectory() as directory:
        scratch = Path(directory)
        output("mpicc.openmpi", "-O2", HERE / "collectives_mpi.c", "-o", scratch / "mpi")
        copies = table(output(*MPIRUN, *TRANSPORTS["shm"], scratch / "mpi", "copy", MIB, 64 * MIB, 20, 3))
        for name in names:
            report(name, COMPARISONS[name](scratch), copies)


if __name__ == "__main__":
    main()
