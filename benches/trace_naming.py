"""How often `rsrun trace` names the right culprit and no other, with 6 ranks on three nodes of the test cluster.

Usage, as root: .venv/bin/python benches/trace_naming.py [CASE...]. The culprit changes from run to run.
"""

import subprocess
import sys
import tempfile
from collections.abc import Callable

from diagnosis import RSRUN, TESTCLUSTER, TESTS, control, fresh_cluster

RUNS = 10
NOTHING = "nothing stands out"


def answers(*arguments: str) -> list[str]:
    """The two headlines."""
    with tempfile.TemporaryDirectory() as trace:
        flags = ["--nproc-per-node=2", "--comm=bundled", "--preload=torch", "--interface=ib0", f"--trace={trace}"]
        job = ["salloc", "--quiet", "-N3", RSRUN, *flags, str(TESTS / "programs/uneven_steps.py"), *arguments]
        subprocess.run([TESTCLUSTER, "exec", "login", *job], check=True, capture_output=True)
        summary = subprocess.run([RSRUN, "trace", trace], check=True, capture_output=True, text=True).stdout
    return [line.split(": ", 1)[1] for line in summary.splitlines() if line.startswith(("arrivals:", "links:"))]


def healthy(run: int) -> tuple[list[str], list[str]]:
    return answers(), [NOTHING, NOTHING]


def late_rank(run: int) -> tuple[list[str], list[str]]:
    rank = run % 6
    return answers(f"--late-rank={rank}"), [f"rank {rank} (node{rank // 2 + 1}) arrives late", NOTHING]


def slow_node(run: int) -> tuple[list[str], list[str]]:
    node = f"node{run % 3 + 1}"
    control("exec", node, *"tc qdisc add dev ib0 root tbf rate 400mbit burst 256k latency 50ms".split())
    found = answers()
    control("exec", node, *"tc qdisc del dev ib0 root".split())
    return found, [NOTHING, f"{node} sends "]


CASES: dict[str, Callable[[int], tuple[list[str], list[str]]]] = {
    "healthy": healthy,
    "late": late_rank,
    "slow": slow_node,
}


def main() -> None:
    with fresh_cluster():
        for name in sys.argv[1:] or CASES:
            right = 0
            for run in range(RUNS):
                found, expected = CASES[name](run)
                is_right = all(text.startswith(start) for text, start in zip(found, expected, strict=True))
                right += is_right
                print(f"  {'right' if is_right else 'WRONG'}: {'; '.join(found)}", flush=True)
            print(f"{name}: {right} of {RUNS}", flush=True)


if __name__ == "__main__":
    main()
