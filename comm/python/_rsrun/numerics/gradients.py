"""Finds the first value that is not finite, before the ranks have summed theirs and so all have it."""

from __future__ import annotations

import math
from typing import Callable

import torch

from _rsrun.numerics.results import Results, gathered, is_checkable, local

# A program may sum for a long time without a step, as when it evaluates.
MAX_SOURCES = 4096


class Gradients:
    def __init__(self, results: Results, send: Callable[[dict[str, object]], None]) -> None:
        self.results, self.send = results, send
        # For each tensor that went into this step, in order, a number that is finite if the tensor is.
        self.sources: list[tuple[str, torch.Tensor]] = []
        self.parameters: set[int] = set()
        self.sources_are_used = False
        self.has_reported = False

    def start_again(self) -> None:
        self.sources, self.parameters, self.sources_are_used = [], set(), False

    def add_gradient(self, parameter: torch.Tensor, description: str, summary: torch.Tensor) -> None:
        # Its last gradient has been cleared without a step, as after loss scaling's overflow.
        if id(parameter) in self.parameters and parameter.grad is None:
            self.start_again()
        self.add_source(description, summary)
        self.parameters.add(id(parameter))

    def add_source(self, description: str, summary: torch.Tensor) -> None:
        if self.sources_are_used or len(self.sources) >= MAX_SOURCES:
            self.start_again()
        self.sources.append((description, summary))

    def check_step(self, step: int, parameters: list[torch.Tensor], was_skipped: torch.Tensor | None) -> None:
        """A fused optimizer learns on the GPU whether loss scaling skips its step."""
        present = (parameter.grad for parameter in parameters)
        gradients = list(filter(is_checkable, (local(gradient) for gradient in present if gradient is not None)))
        if not gradients:
            return
        # The norm of halves may overflow although each of them is finite.
        halves = [gradient.sum(dtype=torch.float32) for gradient in gradients if gradient.dtype == torch.float16]
        others = [gradient for gradient in gradients if gradient.dtype != torch.float16]
        applied = gathered([*halves, *(torch._foreach_norm(others, 1) if others else ())]).sum()
        sources, self.sources_are_used = self.sources, True
        values = gathered([applied, *(summary for _, summary in sources)])
        if was_skipped is not None:
            values = torch.where(was_skipped.to(values.device) != 0, 0, values)
        descriptions = [description for description, _ in sources]
        self.results.add(values, lambda values: self.report(step, values[0], descriptions, values[1:]))

    def check_sum(self, number: int, description: str, largest: torch.Tensor) -> None:
        """For a program without an optimizer. An infinity may be meant, but a NaN is not."""

        def use(values: list[float]) -> None:
            if math.isnan(values[0]):
                self.report(number, values[0], [description], values)

        self.results.add(largest.reshape(1), use)

    def report(self, step: int, applied: float, descriptions: list[str], summaries: list[float]) -> None:
        position = next((index for index, summary in enumerate(summaries) if not math.isfinite(summary)), None)
        was_applied = not math.isfinite(applied)
        if (was_applied or position is not None) and not self.has_reported:
            self.has_reported = was_applied
            source = None if position is None else {"position": position, "description": descriptions[position]}
            self.send({"NotFinite": {"step": step, "was_applied": was_applied, "source": source}})
