"""For --trace, reads stock gloo's calls from PyTorch's flight recorder. The agent's recorder takes them."""

from __future__ import annotations

import sys
import time

from _rsrun.hook.rank_state import C10D

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

# Reading a full recorder takes 0.1 s, so each reading is followed by a pause this many times as long.
PAUSE = 40
CALLS_PER_MESSAGE = 1000
ELEMENT_BYTES = {"Double": 8, "Long": 8, "Float": 4, "Int": 4, "Half": 2, "BFloat16": 2, "Short": 2}


class GlooCalls:
    def __init__(self) -> None:
        self.next_reading = 0.0
        self.next_entry = self.lost = 0
        # The ranks of each group by its name. Before torch 2.16, the recorder does not know them.
        self.groups: dict[str, list[int]] = {}

    def read(self, rank_and_size: tuple[str | None, str | None], is_last: bool) -> Iterator[dict[str, object]]:
        """`rank_and_size` is the rank and the size of the job."""
        began, c10d, json = time.monotonic(), sys.modules.get(C10D), sys.modules["json"]
        dump = c10d and getattr(sys.modules["torch"]._C._distributed_c10d, "_dump_fr_trace_json", None)
        if not (c10d and dump and (is_last or began > self.next_reading)):
            return
        recorded = json.loads(dump(True, False))
        self.groups.update((name, json.loads(group["ranks"])) for name, group in recorded.get("pg_config", {}).items())
        for group, name in list(c10d._world.pg_names.items()):
            self.groups[name] = list(c10d._world.pg_group_ranks.get(group, ()))
        rank, size = (int(number or 0) for number in rank_and_size)
        self.groups.setdefault("0", list(range(size)))

        by_group: dict[str, list[object]] = {}
        to_monotonic = time.monotonic_ns() - time.time_ns()
        for entry in recorded.get("entries", []):
            if entry["record_id"] >= self.next_entry:
                name = entry["process_group"][0]
                is_placed = rank in self.groups.get(name, ())
                self.lost += entry["record_id"] - self.next_entry + (not is_placed)
                self.next_entry = entry["record_id"] + 1
                if is_placed and entry["profiling_name"].startswith("gloo:"):
                    by_group.setdefault(name, []).append(describe(entry, to_monotonic))
        self.next_reading = began + PAUSE * (time.monotonic() - began)
        for name, calls in by_group.items():
            ranks = self.groups[name]
            group = {"group": f"{name} {hash(tuple(ranks))}", "rank": ranks.index(rank), "ranks": len(ranks)}
            for first in range(0, len(calls), CALLS_PER_MESSAGE):
                lost, self.lost = self.lost, 0
                yield {**group, "lost": lost, "calls": calls[first : first + CALLS_PER_MESSAGE]}


def describe(entry: dict[str, Any], to_monotonic: int) -> list[object]:
    total = 0
    for shape, data_type in zip(entry["input_sizes"], entry["input_dtypes"]):
        size = ELEMENT_BYTES.get(data_type, 1)
        for length in shape:
            size *= length
        total += size
    begin, end = entry["time_created_ns"], entry.get("time_discovered_completed_ns")
    times = [begin + to_monotonic, end + to_monotonic if end else None]
    return [entry["collective_seq_id"], entry["profiling_name"], total, *times]
