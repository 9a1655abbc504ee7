"""What an asynchronous call returns."""

from __future__ import annotations

import threading
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist

from _rsrun.backend.tensors import Tensors
from _rsrun.errors import lost_peer


class Work(dist.Work):
    def __init__(self, name: str, outputs: Tensors, timeout: tuple[float, Callable[[], None]] | None = None) -> None:
        """`timeout` has the seconds after which a wait gives up, and how. A collective's timeout is the library's."""
        super().__init__()
        self.name, self._outputs, self._timeout = name, list(outputs), timeout
        self.done, self.peer = threading.Event(), -1
        self.error: BaseException | None = None
        self.was_waited_for = False
        self._futures: list[torch.futures.Future[None]] = []
        self._lock = threading.Lock()

    def finish(self, error: BaseException | None) -> None:
        """Runs the callbacks of the futures."""
        with self._lock:
            self.error = error
            self.done.set()
        while self._futures:
            self._futures.pop(0).set_result(None)

    def wait(self, timeout: timedelta | None = None) -> bool:
        seconds, give_up = (timeout.total_seconds(), None) if timeout else self._timeout or (None, None)
        if not self.done.wait(seconds):
            self.was_waited_for = True
            if give_up:
                give_up()
            raise lost_peer(f"rsrun: timed out after {seconds:g}s waiting for {self.name}")
        self.result()
        return True

    def result(self) -> list[torch.Tensor]:
        self.was_waited_for = True
        if self.error:
            raise self.error
        return self._outputs

    def get_future(self) -> torch.futures.Future[list[torch.Tensor]]:
        ended: torch.futures.Future[None] = torch.futures.Future()
        with self._lock:
            if self.done.is_set():
                ended.set_result(None)
            else:
                self._futures.append(ended)
        # Only an error that a callback raises is one for C++, where DDP waits.
        return ended.then(lambda _: self.result())

    def is_completed(self) -> bool:
        return self.done.is_set()

    def is_success(self) -> bool:
        return self.exception() is None

    def exception(self) -> BaseException | None:
        self.was_waited_for |= self.error is not None
        return self.error

    def source_rank(self) -> int:
        return self.peer

    _source_rank = source_rank
