"""A thread that starts when it is first needed."""

from __future__ import annotations

import threading
from collections.abc import Callable
from queue import SimpleQueue


class Worker:
    def __init__(self, name: str) -> None:
        self._name, self._lock = name, threading.Lock()
        self._tasks: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._thread: threading.Thread | None = None

    def give(self, task: Callable[[], None]) -> None:
        self._tasks.put(task)
        with self._lock:
            if not (self._thread and self._thread.is_alive()):
                # A daemon, because Python would otherwise wait for it before anything could tell it to stop.
                self._thread = threading.Thread(target=self._serve, name=self._name, daemon=True)
                self._thread.start()

    def is_current(self) -> bool:
        return threading.current_thread() is self._thread

    def do_next(self) -> bool:
        task = self._tasks.get()
        if task:
            task()
        return task is not None

    def stop(self) -> None:
        if self._thread:
            self._tasks.put(None)
            if not self.is_current():
                self._thread.join()

    def _serve(self) -> None:
        while self.do_next():
            pass
