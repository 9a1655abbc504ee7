"""The seconds from each fault to the line that names it, with default options, on three nodes of the test cluster.

Usage, as root: .venv/bin/python benches/diagnosis.py [FAULT...]. Each figure is the median of three runs.
"""

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path

ROUNDS = 3
TESTS = Path(__file__).parent.parent / "tests"
TESTCLUSTER = str(TESTS / "cluster/testcluster")
RSRUN = str(Path(sys.executable).with_name("rsrun"))
FAULTY = str(TESTS / "programs/faulty.py")
IDLE = ["--no-python", "sh", "-c", "echo ready; sleep 1000"]

Job = subprocess.Popen[str]


def control(*arguments: str) -> None:
    subprocess.run([TESTCLUSTER, *arguments], check=True, stdout=subprocess.DEVNULL)


def start(host: str, *command: str) -> Job:
    line = [TESTCLUSTER, "exec", host, *command]
    return subprocess.Popen(line, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def in_allocation(*arguments: str) -> Job:
    return start("login", "salloc", "--quiet", "-N3", RSRUN, *arguments)


def by_hand(node: int, *flags: str) -> Job:
    place = ["--nnodes=3", f"--node-rank={node - 1}", "--master-addr=node1"]
    return start(f"node{node}", RSRUN, *place, *flags, *IDLE)


def seconds_until(job: Job, words: str) -> float:
    begun = time.monotonic()
    if not any(words in line for line in job.stdout or []):
        sys.exit(f"rsrun never said {words!r}")
    return time.monotonic() - begun


def while_forming(words: str, third: list[str] | None, prepare: list[str] | None = None) -> float:
    """The line is expected on node3, if that is started."""
    if prepare:
        control(*prepare)
    jobs = [by_hand(1), by_hand(2), *([] if third is None else [by_hand(3, *third)])]
    return seconds_until(jobs[-1], words)


def in_program(words: str, fault: str) -> float:
    job = in_allocation(FAULTY, fault)
    seconds_until(job, "fault\n")
    return seconds_until(job, words)


def after_import(words: str, *arguments: str) -> float:
    gate = Path(tempfile.mkdtemp(), "gate")
    job = in_allocation(FAULTY, *arguments, "--gate", str(gate))
    seconds_until(job, "imported")
    gate.touch()
    return seconds_until(job, words)


def with_closed_data_ports() -> float:
    control("block", "node3", "32768-60999")
    return seconds_until(in_allocation(*IDLE), "error: ")


def losing_node3(*damage: str) -> float:
    job = in_allocation(*IDLE)
    for _ in range(3):
        seconds_until(job, "ready")
    begun = time.monotonic()
    control(*damage)
    seconds_until(job, "node3")
    return time.monotonic() - begun


KILL_AGENT = f"for p in /proc/[0-9]*; do [ ! $p/exe -ef {RSRUN} ] || kill -KILL ${{p#/proc/}}; done; true"
FAULTS: dict[str, Callable[[], float]] = {
    "missing node": lambda: while_forming("missing: node rank 2", None),
    "wrong master": lambda: while_forming("refuses connections", ["--master-addr=node2"]),
    "store port dropped": lambda: while_forming("were dropped", [], ["block", "node1", "29500"]),
    "other node count": lambda: while_forming("has --nnodes 4", ["--nnodes=4"]),
    "duplicate node rank": lambda: while_forming("both have", ["--node-rank=1"]),
    "data ports dropped": with_closed_data_ports,
    "useless address": lambda: after_import("which other nodes have too", "none", "--interface=docker0"),
    "other store port": lambda: in_program("is calling", "other_port"),
    "stuck before init": lambda: in_program("for rank 2", "stuck"),
    "skips and waits": lambda: in_program("for rank 2", "skip_and_wait"),
    "skips and goes on": lambda: after_import("error: rank 2", "skip"),
    "stopped": lambda: in_program("is stopped", "stopped"),
    "uninterruptible": lambda: in_program("uninterruptible", "disk"),
    "exits with 0": lambda: in_program("error: rank 2", "exit"),
    "raises": lambda: in_program("error: rank 2", "raise"),
    "SIGKILL": lambda: in_program("error: rank 2", "sigkill"),
    "agent killed": lambda: losing_node3("exec", "node3", "sh", "-c", KILL_AGENT),
    "power lost": lambda: losing_node3("crash", "node3"),
}


@contextlib.contextmanager
def fresh_cluster() -> Iterator[None]:
    with tempfile.TemporaryDirectory() as directory:
        os.environ.update(TESTCLUSTER_DIR=f"{directory}/cluster", TMPDIR=directory)
        control("up", "3")
        try:
            yield
        finally:
            control("down")


def main() -> None:
    for name in sys.argv[1:] or FAULTS:
        times = []
        for _ in range(ROUNDS):
            with fresh_cluster():
                times.append(FAULTS[name]())
        print(f"{name:22} {statistics.median(times):5.1f} s", flush=True)


if __name__ == "__main__":
    main()
