"""What PyTorch's flight recorders and the process groups have counted."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

EQUAL_INPUTS = {"all_reduce", "allreduce", "broadcast", "_all_gather_base", "_reduce_scatter_base"}
# The recorder's names, where Python's differ by more than case.
TYPE_NAMES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
}
# From torch 2.16 on, each implementation of "nccl" but the legacy one has a recorder of its own.
NAMED_RECORDERS = ("nccl2", "nccl-lazy")


def recorders(c10d: Any) -> list[tuple[Any, int]]:
    """The function that dumps each flight recorder, and the number of the first collective there."""
    native = sys.modules["torch"]._C._distributed_c10d
    general = getattr(native, "_dump_fr_trace_json", None)
    found = [(general, 0), (getattr(native, "_dump_nccl_trace_json", None), 1)]
    found.append((getattr(native, "_dump_xccl_trace_json", None), 1))
    if general and hasattr(c10d, "FlightRecorderHook"):
        found += [(lambda *flags, name=name: general(*flags, name), 0) for name in NAMED_RECORDERS]
    return [(dump, first_number) for dump, first_number in found if dump]


class Records:
    def __init__(self, c10d: Any) -> None:
        self.c10d = c10d
        self.counters: list[object] = []
        # How many collectives the default group has begun.
        self.collectives: int | None = None
        self.behind = []
        self.in_backend: dict[str, object] | None = None
        for dump, first_number in recorders(c10d):
            if self.read_summary(sys.modules["json"].loads(dump(False, True)), first_number):
                self.behind.append(dump)
        backend: Any = sys.modules.get("_rsrun.backend.process_group")
        has_recorder = bool(self.counters)
        for group in list(c10d._world.pg_map):
            progress = getattr(backend, "progress_of", lambda group: None)(group)
            if progress:
                self.read_progress(group, *progress)
            elif not has_recorder:
                self.read_sequence_number(group)

    def read_summary(self, summary: dict[str, Any], first_number: int) -> bool:
        """Returns whether a group seems to have a collective to finish."""
        groups = summary.get("pg_status", {})
        begun = {number: int(group["last_enqueued_collective"]) for number, group in groups.items()}
        finished = {number: int(group["last_completed_collective"]) for number, group in groups.items()}
        if groups:
            self.counters += [begun, finished]
        # A recorder numbers its groups as they are made, and a default group that was made anew has a later number.
        names = summary.get("pg_config", {})
        # NCCL's count is -1 until the first collective has been launched, which can take seconds.
        if "0" in names and begun.get("0", -1) >= first_number and all(int(number) < len(names) for number in groups):
            self.collectives = begun["0"] + 1 - first_number
        return begun != finished

    def read_progress(self, group: object, begun: int, finished: int, oldest: str) -> None:
        self.counters.append((begun, finished))
        if group is self.c10d._world.default_pg:
            self.collectives = begun
        if oldest:
            self.in_backend = in_group(self.c10d, oldest, group)

    def read_sequence_number(self, group: Any) -> None:
        try:
            self.counters.append(group._get_sequence_number_for_group())
        except RuntimeError:
            return

    def oldest_unfinished(self) -> dict[str, object] | None:
        groups = {name: group for group, name in list(self.c10d._world.pg_names.items())}
        for dump in self.behind:
            # The summary can be wrong, since collectives may finish out of order.
            for entry in sys.modules["json"].loads(dump(True, True)).get("entries", []):
                group = groups.get(entry["process_group"][0])
                if group is not None and not entry["retired"]:
                    name = entry["profiling_name"].rpartition(":")[2]
                    return {**in_group(self.c10d, name, group), "argument": recorded_argument(name, entry)}
        return self.in_backend


def recorded_argument(name: str, entry: dict[str, Any]) -> str | None:
    """The size and type of a collective's input, if those must be the same on all ranks."""
    if name not in EQUAL_INPUTS or len(entry["input_sizes"]) != 1:
        return None
    count = 1
    for length in entry["input_sizes"][0]:
        count *= length
    data_type = entry["input_dtypes"][0]
    return f"{count} {TYPE_NAMES.get(data_type, data_type.lower())}"


def in_group(c10d: Any, name: str, group: object) -> dict[str, object]:
    if group is None or group is c10d._world.default_pg or group not in c10d._world.pg_group_ranks:
        return {"name": name}
    members = as_runs(sorted(c10d._world.pg_group_ranks[group]))
    return {"name": name, "group": c10d._world.pg_names[group], "members": members}


def as_runs(ranks: list[int]) -> list[list[int]]:
    """As lists of first, step and count."""
    runs: list[list[int]] = []
    for rank in map(int, ranks):
        first, step, count = runs[-1] if runs else (0, 0, 0)
        if count == 1 or (count > 1 and rank == first + step * count):
            runs[-1] = [first, (rank - first) // count, count + 1]
        else:
            runs.append([rank, 1, 1])
    return runs
