"""Times `rsrun trace` on a made-up trace of a ring, in which one rank is late and the second node sends slowly.

Usage: .venv/bin/python benches/trace_summary.py [RANKS [RECORDS [DIR]]], with a release build. DIR keeps the files.
"""

import json
import random
import resource
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RSRUN = Path(sys.executable).with_name("rsrun")
ROUNDS = 3
RANKS_PER_NODE = 8
LATE_RANK = 37
RECORD = struct.Struct("<QIIBBBxIQQQQ")
KINDS = BEGAN, ENDED, SEND, RECEIVE, REDUCE, WAIT = range(6)


def transfer_time(size: int, sender: int, receiver: int) -> int:
    nodes = sender // RANKS_PER_NODE, receiver // RANKS_PER_NODE
    bytes_per_nanosecond = 20 if nodes[0] == nodes[1] else 1 if nodes[0] == 1 else 10
    return int((20_000 + size / bytes_per_nanosecond) * random.uniform(0.9, 1.1))


def write_trace(directory: Path, ranks: int, records: int) -> None:
    files = [bytearray() for _ in range(ranks)]
    now = 1_700_000_000 * 10**9
    for call in range(-(-records // (ranks * len(KINDS)))):
        size = 1 << 12 + 4 * (call % 4)
        delay = 8_000_000 if call % 4 == 0 else 0
        arrivals = [now + random.randrange(2_000_000, 2_400_000) + delay * (rank == LATE_RANK) for rank in range(ranks)]
        transfers = [transfer_time(size, (rank - 1) % ranks, rank) for rank in range(ranks)]
        start = max(arrivals)
        now = start + max(transfers) + size // 10
        for rank, file in enumerate(files):
            before, after, received = (rank - 1) % ranks, (rank + 1) % ranks, start + transfers[rank]
            for kind, peer, begin, end in [
                (BEGAN, ranks, arrivals[rank], arrivals[rank]),
                (WAIT, before, arrivals[rank], start),
                (SEND, after, start, start + transfers[after]),
                (RECEIVE, before, start, received),
                (REDUCE, before, received, received + size // 10),
                (ENDED, ranks, arrivals[rank], now),
            ]:
                file += RECORD.pack(1, call, rank, kind, 0, 0, peer, size, begin, end, end - begin)
    for rank, file in enumerate(files):
        place = {"host": f"node{rank // RANKS_PER_NODE + 1}", "rank": rank, "world_size": ranks}
        errors = {"dropped_in_memory": 0, "dropped_on_disk": 0, "clock_error": 50_000}
        (directory / f"rank-{rank}.json").write_text(json.dumps({"version": 1, "job": "made up", **place, **errors}))
        (directory / f"rank-{rank}.records").write_bytes(file)


def main(ranks: str = "64", records: str = "1000000", kept: str | None = None) -> None:
    random.seed(1)
    with tempfile.TemporaryDirectory() as scratch:
        directory = Path(kept or scratch)
        directory.mkdir(exist_ok=True)
        write_trace(directory, int(ranks), int(records))
        times = []
        for _ in range(ROUNDS):
            begun = time.monotonic()
            summary = subprocess.run([RSRUN, "trace", directory], check=True, capture_output=True, text=True).stdout
            times.append(time.monotonic() - begun)
        memory = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 1e3
        page, chrome_trace = ((directory / name).stat().st_size / 1e6 for name in ["report.html", "trace.json"])
    print(summary)
    print(f"{statistics.median(times):.2f} s, {memory:.0f} MB of memory")
    print(f"report.html {page:.2f} MB, trace.json {chrome_trace:.0f} MB")


if __name__ == "__main__":
    main(*sys.argv[1:])
