"""The library's verbs beside ib_write_bw, on two emulated machines with software RoCE.

Usage, as root: .venv/bin/python benches/rdma.py. The two take turns, and each figure is a median. Emulated CPUs do all
the adapters' work, so the figures say nothing of real hardware.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

RDMAVM = Path(__file__).resolve().parent.parent / "tests/rigs/rdmavm"
RSRUN = Path(sys.executable).with_name("rsrun")
ROUNDS = 3
BYTES = 4 << 20
ONE_RAIL = "RSRUN_TRANSPORT=rdma NCCL_IB_HCA=rxe0 NCCL_IB_TIMEOUT=14"
# With as many bytes in a write, and as many writes in flight, as the library has.
WRITE_TEST = "ib_write_bw -d rxe0 -x 1 -s 32768 -t 32 -n 512 -u 14 -F --report_gbits"


def on(node: str, script: str) -> list[str]:
    surroundings = "env -i -C/run PATH=/usr/bin:/usr/sbin HOME=/run TMPDIR=/run".split()
    return [str(RDMAVM), "exec", node, *surroundings, "bash", "-ec", script]


def ours() -> float:
    flags = f"--hosts=node1,node2 --interface=eth0 -b {BYTES} -e {BYTES} -n 4 -w 1 --json"
    (row,) = json.loads(subprocess.check_output(on("node1", f"{ONE_RAIL} /run/rsrun bench broadcast {flags}")))["rows"]
    return float(BYTES / row["in_place"]["time_us"])


def theirs() -> float:
    with subprocess.Popen(on("node2", WRITE_TEST), stdout=subprocess.DEVNULL):
        table = subprocess.check_output(on("node1", f"until {WRITE_TEST} node2 2>&1; do sleep 1; done"), text=True)
    return float(next(line for line in table.splitlines() if line.startswith(" 32768")).split()[3]) * 125


with tempfile.TemporaryDirectory() as scratch:
    os.environ["RDMAVM_DIR"] = scratch
    subprocess.run([RDMAVM, "up", "2"], check=True)
    try:
        for name in "node1", "node2":
            subprocess.run(on(name, f"cp {RSRUN} rsrun"), check=True)
        own, peer = map(statistics.median, zip(*((ours(), theirs()) for _ in range(ROUNDS)), strict=True))
    finally:
        subprocess.run([RDMAVM, "down"], check=True)
print(f"broadcast: {own:.1f} MB/s, and ib_write_bw: {peer:.1f} MB/s, ratio {own / peer:.2f}")
