"""Checksums of an optimizer's weights, by which the coordinator sees replicas drift apart."""

from __future__ import annotations

import time
import weakref
from typing import Any, Callable

import torch

from _rsrun.numerics.results import Results, gathered, is_checkable, local

# Each of the first steps is checked, so that the coordinator learns soon which ranks are replicas.
FIRST_STEPS = 4
# After those, the interval doubles until it takes this long. Ranks whose intervals differ still meet at the longer.
LEAST_INTERVAL = 8
LEAST_SECONDS = 0.5
INTEGERS = {2: torch.int16, 4: torch.int32, 8: torch.int64}

replicated_modules: weakref.WeakSet[Any] = weakref.WeakSet()


class Weights:
    def __init__(self, number: int, results: Results, send: Callable[[dict[str, object]], None]) -> None:
        self.number, self.results, self.send = number, results, send
        self.interval = LEAST_INTERVAL
        self.checked_at = 0.0

    def check_step(self, step: int, parameters: list[torch.Tensor]) -> None:
        if step > FIRST_STEPS and step % self.interval:
            return
        if step > LEAST_INTERVAL and time.monotonic() - self.checked_at < LEAST_SECONDS:
            self.interval *= 2
        self.checked_at = time.monotonic()
        # With uneven inputs, the same step has different numbers on different ranks.
        if any(module._join_config.enable for module in replicated_modules):
            return
        parts = [part.detach() for part in map(local, parameters) if is_checkable(part)]
        # Sums of the bits, which wrap around, are exact in any order.
        sums = [part.view(INTEGERS[part.element_size()]).sum(dtype=INTEGERS[part.element_size()]) for part in parts]
        reading = {"optimizer": self.number, "step": step, "replica_set": replica_set(parameters)}
        if sums:
            self.results.add(gathered(sums), lambda sums: self.send({"Weights": {**reading, "checksum": digest(sums)}}))


def digest(numbers: list[int]) -> int:
    """Unlike that of a string, the hash of integers is the same in every process."""
    return hash(tuple(numbers)) % 2**63


def replica_set(parameters: list[torch.Tensor]) -> int | None:
    """Equal on the ranks among which DDP replicates just these parameters."""
    for module in replicated_modules:
        named = module.module.named_parameters()
        positions = {
            id(its): index for index, (name, its) in enumerate(named) if name not in module.parameters_to_ignore
        }
        is_plain = all(type(parameter) is torch.nn.Parameter for parameter in parameters)
        if is_plain and all(id(parameter) in positions for parameter in parameters):
            ranks = torch.distributed.get_process_group_ranks(module.process_group)
            return digest([*ranks, -1, *(positions[id(parameter)] for parameter in parameters)])
    return None
