"""Reads what --trace has written, by the format in docs/traces.md."""

import json
import struct
from collections import namedtuple

Record = namedtuple("Record", "communicator call member kind operation venue peer bytes begin end busy")
LAYOUT = "<QIIBBBxIQQQQ"
KINDS = "began ended send receive reduce wait".split()
OPERATIONS = "all_reduce reduce broadcast all_gather reduce_scatter all_to_all gather scatter barrier send_recv".split()
VENUES = "host gpu relay forwarded gloo".split()


class Rank:
    def __init__(self, heading):
        self.heading = json.loads(heading.read_text())
        rows = struct.iter_unpack(LAYOUT, heading.with_suffix(".records").read_bytes())
        records = (Record(*row[:3], KINDS[row[3]], OPERATIONS[row[4]], VENUES[row[5]], *row[6:]) for row in rows)
        self.records = sorted(records, key=lambda record: record.begin)

    def having(self, **fields):
        return [each for each in self.records if all(getattr(each, name) == value for name, value in fields.items())]


def read_trace(directory):
    """The ranks of its only attempt, in order."""
    (attempt,) = directory.glob("run-*")
    return sorted(map(Rank, attempt.glob("*.json")), key=lambda rank: rank.heading["rank"])
