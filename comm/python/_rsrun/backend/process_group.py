"""What init_process_group("rsrun") makes: PyTorch's interface to the library's collectives on CPU tensors."""

from __future__ import annotations

import contextlib
import time
import weakref
from collections.abc import Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

from _rsrun.backend import executor, operations
from _rsrun.backend.endpoint import Endpoint
from _rsrun.backend.operations import Job, in_turn
from _rsrun.backend.tensors import Tensors
from _rsrun.errors import lost_peer

# A torch without this cannot say which calls are asynchronous, and frees a Python work while C++ still waits for it.
OVERLAPS = hasattr(c10d.AllreduceOptions, "asyncOp")
DEFAULTS = c10d.AllreduceOptions()
NO_TIMEOUT = timedelta(0)
# Its stubs describe a torch that is too new to need a subclass.
ProcessGroup: Any = dist.ProcessGroup
# PyTorch's own tags are C ints.
MONITOR_TAG = 1 << 62


def create(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Calls:
    try:
        shell: Calls = Backend(rank, size)
    except TypeError:
        shell = Group(rank, size)
    # A program that makes its group anew may find the earlier id still in the store.
    key = f"rsrun/id/{store.add(f'rsrun/groups/{rank}', 1)}"
    if rank == 0:
        store.set(key, executor.unique_id())  # type: ignore[arg-type]
    seconds = timeout.total_seconds()
    shell.rank_and_size = rank, size
    shell.endpoint = Endpoint(executor.Executor(store.get(key), rank, size, seconds), seconds)
    # An old torch drops a group without shutting it down.
    weakref.finalize(shell, shell.endpoint.end_unattended).atexit = False
    return shell


def progress_of(group: Any) -> tuple[int, int, str] | None:
    """The collectives begun and finished, and the name of the oldest unfinished call, which may be a send or receive.

    It is None for a group that is not ours. Any thread may ask.
    """
    if not isinstance(group, Calls):
        with contextlib.suppress(AttributeError, RuntimeError):
            group = group._get_backend(torch.device("cpu"))
    return group.endpoint.progress() if isinstance(group, Calls) else None


class Calls:
    """The methods that a backend and a process group have in common."""

    endpoint: Endpoint
    rank_and_size: tuple[int, int]

    def getBackendName(self) -> str:  # noqa: N802
        return "rsrun"

    def shutdown(self) -> None:
        self.endpoint.end()

    def abort(self) -> None:
        self.endpoint.abort()
        with contextlib.suppress(RuntimeError):
            self.endpoint.end(0)

    def set_timeout(self, timeout: timedelta) -> None:
        self.endpoint.seconds = timeout.total_seconds()

    def _get_sequence_number_for_group(self) -> int:
        return self.endpoint.progress()[0]

    def allreduce(self, tensors: Tensors, opts: Any = DEFAULTS) -> Any:
        return self._call("all_reduce", operations.all_reduce(only(tensors), opts.reduceOp), tensors, opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = DEFAULTS) -> Any:
        jobs = [operations.all_reduce(tensor, opts.reduceOp) for tensor in tensors]
        return self._call("all_reduce", in_turn(jobs), tensors, opts)

    def reduce(self, tensors: Tensors, opts: Any) -> Any:
        return self._call("reduce", operations.reduce(only(tensors), opts.reduceOp, opts.rootRank), tensors, opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> Any:
        return self._call("broadcast", operations.broadcast(only(tensors), opts.rootRank), tensors, opts)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = DEFAULTS) -> Any:
        job = operations.all_gather_list(only(outputs), only(inputs), self.rank_and_size[1])
        return self._call("all_gather", job, outputs[0], opts)

    def allgather_coalesced(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = DEFAULTS) -> Any:
        jobs = [
            operations.all_gather_list(parts, own, self.rank_and_size[1])
            for parts, own in pairs([*zip(*outputs)], inputs)
        ]
        return self._call("all_gather", in_turn(jobs), [part for parts in outputs for part in parts], opts)

    def all_gather_single(self, output: torch.Tensor, own: torch.Tensor, opts: Any = DEFAULTS) -> Any:
        return self._call("all_gather", operations.all_gather(output, own, self.rank_and_size[1]), [output], opts)

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = DEFAULTS) -> Any:
        jobs = [operations.all_gather(output, own, self.rank_and_size[1]) for output, own in pairs(outputs, inputs)]
        return self._call("all_gather", in_turn(jobs), outputs, opts)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = DEFAULTS) -> Any:
        job = operations.reduce_scatter_list(only(outputs), only(inputs), opts.reduceOp, self.rank_and_size[1])
        return self._call("reduce_scatter", job, outputs, opts)

    def reduce_scatter_single(self, output: torch.Tensor, whole: torch.Tensor, opts: Any = DEFAULTS) -> Any:
        return Calls.reduce_scatter_single_coalesced(self, [output], [whole], opts)

    def reduce_scatter_single_coalesced(self, outputs: Tensors, inputs: Tensors, opts: Any = DEFAULTS) -> Any:
        jobs = [
            operations.reduce_scatter(*pair, opts.reduceOp, self.rank_and_size[1]) for pair in pairs(outputs, inputs)
        ]
        return self._call("reduce_scatter", in_turn(jobs), outputs, opts)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Any:
        parts = only(outputs) if outputs else []
        return self._call("gather", operations.gather_list(parts, only(inputs), *self._root(opts)), parts, opts)

    def gather_single(self, output: torch.Tensor, own: torch.Tensor, opts: Any) -> Any:
        return self._call("gather", operations.gather(output, own, *self._root(opts)), [output], opts)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Any:
        job = operations.scatter(only(outputs), only(inputs) if inputs else [], *self._root(opts))
        return self._call("scatter", job, outputs, opts)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = DEFAULTS) -> Any:
        return self._call(
            "all_to_all", operations.all_to_all_list(outputs, inputs, self.rank_and_size[1]), outputs, opts
        )

    def all_to_all_single(
        self, output: torch.Tensor, whole: torch.Tensor, received: list[int], sent: list[int], opts: Any = DEFAULTS
    ) -> Any:
        job = operations.all_to_all(output, whole, received, sent, self.rank_and_size[1])
        return self._call("all_to_all", job, [output], opts)

    def barrier(self, opts: Any = DEFAULTS) -> Any:
        return self._call("barrier", executor.Executor.barrier, [], opts)

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Any:
        return self.endpoint.post(only(tensors), True, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Any:
        return self.endpoint.post(only(tensors), False, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Any:
        return self.endpoint.post(only(tensors), False, executor.ANY_RANK, tag)

    def monitored_barrier(self, limit: Any, wait_all_ranks: bool = False) -> None:
        """Rank 0 names all who are late. A backend is given options, and a process group the timeout itself."""
        (rank, ranks), timeout = self.rank_and_size, getattr(limit, "timeout", limit)
        deadline = time.monotonic() + timeout.total_seconds()

        def post(is_send: bool, peer: int) -> Any:
            return self.endpoint.post(torch.empty(0, device="cpu"), is_send, peer, MONITOR_TAG)

        if rank != 0:
            works = [post(True, 0), post(False, 0)]
        else:
            works = [post(False, peer) for peer in range(1, ranks)]
            late = [peer for peer, work in enumerate(works, 1) if not work.done.wait(deadline - time.monotonic())]
            if late:
                self.endpoint.abort()
                waited = f"{timeout.total_seconds():g}s"
                raise lost_peer(f"rsrun: timed out after {waited} waiting for ranks {late} in monitored_barrier")
            works += [post(True, peer) for peer in range(1, ranks)]
        for work in works:
            work.wait()

    def _root(self, opts: Any) -> tuple[int, int]:
        """With how many blocks this rank has."""
        return opts.rootRank, self.rank_and_size[1] if opts.rootRank == self.rank_and_size[0] else 0

    def _call(self, name: str, job: Job, outputs: Tensors, opts: Any) -> dist.Work | None:
        timeout = opts.timeout
        seconds = timeout.total_seconds() if timeout > NO_TIMEOUT else self.endpoint.seconds
        if OVERLAPS and opts.asyncOp:
            return self.endpoint.start(name, job, seconds, outputs)
        self.endpoint.run(name, job, seconds)
        if OVERLAPS:
            return None
        future: torch.futures.Future[list[torch.Tensor]] = torch.futures.Future()
        future.set_result(list(outputs))
        return c10d._create_work_from_future(future)


class Backend(Calls, c10d.Backend):
    """Where Python can define a backend, PyTorch's own process group holds it, perhaps beside one for GPUs."""


class Group(Calls, ProcessGroup):  # type: ignore[misc]
    """Before that, it has to be the whole group."""

    _name = _description = ""

    # PyTorch keeps these in a group's backends. Functional collectives find a group by its name.
    def setGroupName(self, name: str) -> None:  # noqa: N802
        self._name = name

    def getGroupName(self) -> str:  # noqa: N802
        return self._name

    def setGroupDesc(self, description: str) -> None:  # noqa: N802
        self._description = description

    def getGroupDesc(self) -> str:  # noqa: N802
        return self._description

    _set_group_name, _set_group_desc = setGroupName, setGroupDesc
    group_name, group_desc = property(getGroupName), property(getGroupDesc)

    # The group stands in for its own backend.
    supports_splitting = supports_coalescing = False
    _device_types = (torch.device("cpu"),)

    def _get_backend(self, device: torch.device) -> Any:
        return self

    def allreduce(self, tensors: Any, opts: Any = DEFAULTS) -> Any:
        """Programs also call this directly, with a lone tensor or a bare operator."""
        if not hasattr(opts, "reduceOp"):
            operator, opts = opts, c10d.AllreduceOptions()
            opts.reduceOp = operator
        return Calls.allreduce(self, [tensors] if isinstance(tensors, torch.Tensor) else tensors, opts)

    _set_default_timeout = Calls.set_timeout
    _allgather_base = Calls.all_gather_single
    _reduce_scatter_base = Calls.reduce_scatter_single
    allgather_into_tensor_coalesced = Calls.all_gather_single_coalesced
    reduce_scatter_tensor_coalesced = Calls.reduce_scatter_single_coalesced
    alltoall_base = Calls.all_to_all_single


def only(items: Sequence[Any]) -> Any:
    if len(items) != 1:
        raise ValueError(f"rsrun's CPU backend takes one tensor from each rank, not {len(items)}")
    return items[0]


def pairs(outputs: Sequence[Any], inputs: Tensors) -> list[tuple[Any, torch.Tensor]]:
    if len(outputs) != len(inputs):
        raise ValueError(f"{len(outputs)} outputs do not go with {len(inputs)} inputs")
    return list(zip(outputs, inputs))
