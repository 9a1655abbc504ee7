"""Brings the checks' results to the host without making the program wait for its GPU."""

from __future__ import annotations

from collections import deque
from typing import Any, Callable

import torch

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def local(tensor: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, and the stored values of a sparse one."""
    part: torch.Tensor = tensor if type(tensor) in PLAIN_TYPES else getattr(tensor, "_local_tensor", tensor)
    return part._values() if part.is_sparse else part


def is_checkable(tensor: torch.Tensor) -> bool:
    """A subclass, such as a quantised tensor, may lack the operations."""
    return (
        type(tensor) in PLAIN_TYPES and tensor.dtype in FLOATS and tensor.layout is torch.strided and tensor.numel() > 0
    )


def is_being_recorded() -> bool:
    """Whatever runs now would become part of a CUDA graph."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def gathered(scalars: list[torch.Tensor]) -> torch.Tensor:
    """As one tensor, on an accelerator if any of them is."""
    if len({scalar.get_device() for scalar in scalars}) > 1:
        device = next(scalar.device for scalar in scalars if not scalar.is_cpu)
        scalars = [scalar.to(device, non_blocking=True) for scalar in scalars]
    return torch.stack(scalars)


class Results:
    def __init__(self) -> None:
        self.pending: deque[tuple[Any, torch.Tensor, Callable[[list[Any]], None]]] = deque()

    def add(self, values: torch.Tensor, use: Callable[[list[Any]], None]) -> None:
        event = None
        if values.is_cuda:
            stream = torch.cuda.current_stream(values.device)
            values = values.to("cpu", non_blocking=True)
            event = stream.record_event()
        self.pending.append((event, values, use))
        self.use_finished()

    def use_finished(self) -> None:
        while self.pending and (self.pending[0][0] is None or self.pending[0][0].query()):
            _, values, use = self.pending.popleft()
            use(values.tolist())
