"""Finds the weights of a program that has no optimizer, among the variables of the function that sums."""

from __future__ import annotations

import weakref
import zlib
from typing import Any, Callable

import torch

from _rsrun.numerics.results import Results
from _rsrun.numerics.weights import FIRST_STEPS, Weights

MAX_VARIABLES = 8
# Apart from the numbers of optimizers.
FIRST_NUMBER = 1 << 31


class Variables:
    """Weights are the modules and tensors that outlast the first sums, and that the program does not sum themselves."""

    def __init__(self, results: Results, send: Callable[[dict[str, object]], None]) -> None:
        self.results, self.send = results, send
        self.candidates: dict[str, tuple[weakref.ref[Any], Weights]] = {}
        self.sums = 0

    def check_sum(self, summed: torch.Tensor, read_variables: Callable[[], dict[str, object]]) -> None:
        self.sums += 1
        if self.sums == 1:
            variables = read_variables()
            names = sorted(name for name in variables if isinstance(variables[name], (torch.nn.Module, torch.Tensor)))
            for name in names[:MAX_VARIABLES]:
                weights = Weights(FIRST_NUMBER | zlib.crc32(name.encode()), self.results, self.send)
                self.candidates[name] = weakref.ref(variables[name]), weights
        for name, (reference, weights) in list(self.candidates.items()):
            value = reference()
            is_replaced = self.sums <= FIRST_STEPS and read_variables().get(name) is not value
            if value is None or value is summed or is_replaced:
                del self.candidates[name]
            else:
                weights.check_step(
                    self.sums, list(value.parameters()) if isinstance(value, torch.nn.Module) else [value]
                )
