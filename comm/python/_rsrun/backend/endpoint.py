"""A rank's calls in one group: their order, the threads that overlap them with the program, and their end."""

from __future__ import annotations

import itertools
import os
import sys
import threading
import time
from collections import deque

import torch

from _rsrun.backend import tensors
from _rsrun.backend.executor import ANY_RANK, Executor, fail_at_exit
from _rsrun.backend.operations import Job
from _rsrun.backend.work import Work
from _rsrun.backend.worker import Worker

# How long a rank that ends waits for calls that the program did not wait for.
GRACE_SECONDS = 2.0
DESTROYED = "rsrun: the process group has been destroyed"

open_endpoints: set[Endpoint] = set()


class Endpoint:
    def __init__(self, executor: Executor, seconds: float) -> None:
        self.seconds = seconds
        self._executor: Executor | None = executor
        # Reentrant, because the garbage collector may end the endpoint from any thread.
        self._pid, self._lock = os.getpid(), threading.RLock()
        # The first is running. Whoever finishes it gives the next to the worker.
        self._collectives: deque[tuple[str, Job, float, Work | None]] = deque()
        self._begun = 0
        self._messages: dict[int, tuple[Work, torch.Tensor, torch.Tensor | None]] = {}
        self._message_ids = itertools.count(1)
        self._worker, self._p2p_worker = Worker("rsrun-collectives"), Worker("rsrun-messages")
        self._first_failed: Work | None = None
        open_endpoints.add(self)

    def progress(self) -> tuple[int, int, str]:
        with self._lock:
            names = [call[0] for call in self._collectives]
            waits = [work.name for work, *_ in self._messages.values()]
            return self._begun, self._begun - len(names), [*names, *waits, ""][0]

    def run(self, name: str, job: Job, seconds: float) -> None:
        """In the calling thread, if no call is ahead of it."""
        with self._lock:
            is_first = not self._collectives
            if is_first:
                self._collectives.append((name, job, seconds, None))
                self._begun += 1
        if not is_first:
            self.start(name, job, seconds, []).wait()
            return
        try:
            self._perform(job, seconds)
        finally:
            self._pass_turn()

    def start(self, name: str, job: Job, seconds: float, outputs: tensors.Tensors) -> Work:
        work = Work(name, outputs)
        self._open_executor()
        with self._lock:
            self._collectives.append((name, job, seconds, work))
            self._begun += 1
            is_first = len(self._collectives) == 1
        if is_first:
            self._worker.give(self._run_first)
        # A future's callback may wait for a call that it makes, as PowerSGD's does, and it is on the worker's thread.
        while self._worker.is_current() and not work.done.is_set() and self._worker.do_next():
            pass
        return work

    def post(self, tensor: torch.Tensor, is_send: bool, peer: int, tag: int) -> Work:
        tensors.check([tensor])
        whom = "any rank" if peer == ANY_RANK else f"rank {peer}"
        work = Work(f"send to {whom}" if is_send else f"recv from {whom}", [tensor], (self.seconds, self.abort))
        executor, message_id, data = self._open_executor(), next(self._message_ids), tensors.packed(tensor)
        with self._lock:
            executor.post(message_id, is_send, peer, tag, data.data_ptr(), *tensors.extent(data, data.numel()))
            self._messages[message_id] = work, data, None if is_send else tensor
        self._p2p_worker.give(lambda: self._deliver(executor))
        return work

    def abort(self) -> None:
        if self._executor:
            self._executor.abort()

    def end(self, grace: float | None = None) -> None:
        """Waits for unfinished calls, and raises any error that the program would otherwise never hear of."""
        executor = self._executor
        if executor is None or os.getpid() != self._pid:
            return
        with self._lock:
            calls = [call[3] for call in self._collectives if call[3]]
            sends = [work for work, _, into in self._messages.values() if into is None]
        wait_for(calls, grace)
        wait_for(sends, GRACE_SECONDS if grace is None else grace)
        with self._lock:
            unfinished = list(self._collectives)
        abandoned = [name for name, _, _, work in unfinished if not (work and work.was_waited_for)]
        if unfinished:
            executor.abort()
        self._executor = None
        open_endpoints.discard(self)
        try:
            executor.close()
        finally:
            failed = self._first_failed
            self._worker.stop()
            self._p2p_worker.stop()
        if abandoned:
            raise RuntimeError(f"rsrun: rank {executor.rank} ended while its {abandoned[0]} waited for other ranks")
        if failed and not failed.was_waited_for:
            failed.result()

    def end_unattended(self) -> None:
        """No caller is there to raise an error to, so one is printed, and fails the process when that ends."""
        has_failed = hasattr(sys, "last_value")
        try:
            self.end(0 if has_failed else GRACE_SECONDS)
        except Exception as error:
            if not has_failed:
                fail_at_exit()
                print(error, file=sys.stderr)

    def _open_executor(self) -> Executor:
        executor = self._executor
        if executor is None:
            raise RuntimeError(DESTROYED)
        return executor

    def _perform(self, job: Job, seconds: float) -> None:
        executor = self._open_executor()
        executor.set_timeout(seconds)
        job(executor)

    def _pass_turn(self) -> None:
        with self._lock:
            self._collectives.popleft()
            is_awaited = bool(self._collectives)
        if is_awaited:
            self._worker.give(self._run_first)

    def _run_first(self) -> None:
        _, job, seconds, work = self._collectives[0]
        assert work, "a call without a work is run by its caller"
        error = None
        try:
            self._perform(job, seconds)
        except Exception as raised:
            # Its traceback would keep the executor's connections open.
            error, self._first_failed = raised.with_traceback(None), self._first_failed or work
        self._pass_turn()
        work.finish(error)

    def _deliver(self, executor: Executor) -> None:
        """Finishes one message, or fails all."""
        message_id, peer, error = executor.deliver()
        with self._lock:
            ended = [self._messages.pop(each) for each in ([message_id] if message_id else list(self._messages))]
        for work, data, into in ended:
            work.peer = peer
            if error and into is None:
                self._first_failed = self._first_failed or work
            elif message_id and not error and into is not None:
                try:
                    tensors.unpack(data, into)
                except RuntimeError as raised:
                    error = raised
            work.finish(error if message_id or error else RuntimeError(DESTROYED))


def wait_for(works: list[Work], seconds: float | None) -> None:
    start = time.monotonic()
    for work in works:
        work.done.wait(None if seconds is None else start + seconds - time.monotonic())


# Peers must not lose this rank before the launcher has heard that it was the first to end.
kept_until_exit: list[Executor | None] = []


def end_all() -> None:
    for endpoint in list(open_endpoints):
        kept_until_exit.append(endpoint._executor)
        endpoint.end_unattended()
