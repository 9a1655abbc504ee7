"""Notes the collectives that the program makes through torch.distributed, so that its agent can compare the ranks'.

PyTorch's flight recorder has them too, but takes 0.1 s to read.
"""

from __future__ import annotations

import sys
from _thread import get_ident

from _rsrun import BUNDLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

# The methods of ProcessGroup, each with its operation and the position of the argument that is alike on all ranks.
METHODS = {
    "allreduce": ("all_reduce", 0),
    "reduce": ("reduce", 0),
    "broadcast": ("broadcast", 0),
    **dict.fromkeys(["allgather", "_allgather_base", "all_gather_single"], ("all_gather", 0)),
    **dict.fromkeys(["reduce_scatter", "_reduce_scatter_base", "reduce_scatter_single"], ("reduce_scatter", 1)),
    **dict.fromkeys(["alltoall", "alltoall_base", "all_to_all_single"], ("all_to_all", -1)),
    **dict.fromkeys(["gather", "gather_single"], ("gather", -1)),
    "scatter": ("scatter", -1),
    "barrier": ("barrier", -1),
}
REDUCING = {"all_reduce", "reduce", "reduce_scatter"}
ROOTED = {"reduce", "broadcast", "gather", "scatter"}
# Between two readings. Later calls are only counted, which spares a tight loop the cost.
MAX_CALLS = 1024
MAX_KINDS = 200

calls: list[tuple[Any, ...]] = []
# How many calls each group has had, by its name.
counts: dict[str, int] = {}
# The names of groups whose backends do not number their calls.
unnumbered: set[str] = set()
# torch.compile must not take these for the program's.
own_code: list[Any] = []


def install(torch: Any) -> None:
    c10d = sys.modules.get("torch.distributed.distributed_c10d")
    for name in METHODS:
        if c10d and hasattr(c10d.ProcessGroup, name):
            setattr(c10d.ProcessGroup, name, NotedMethod(torch, c10d, name))


class NotedMethod:
    """To all but torch.distributed's functions, it is the original. C++ would take another for a subclass's own."""

    def __init__(self, torch: Any, c10d: Any, name: str) -> None:
        self.owner, self.callers = c10d.ProcessGroup, vars(c10d)
        self.original = vars(self.owner)[name]
        self.noted = with_note(torch, c10d._world, getattr(self.owner, name), *METHODS[name])
        own_code.extend([self.noted.__code__, NotedMethod.__get__.__code__])

    def __get__(self, group: object, owner: type | None = None) -> object:
        if type(group) is self.owner and sys._getframe(1).f_globals is self.callers:
            return self.noted.__get__(group)
        return self.original.__get__(group, owner)


def with_note(torch: Any, world: Any, method: Callable[..., object], operation: str, position: int) -> Any:
    names, members = world.pg_names, world.pg_group_ranks
    threads = sys.modules["threading"]._active
    libraries = (torch.__path__[0] + "/", BUNDLE)
    # A subclass could run the program's code.
    plain_types = (torch.Tensor, torch.nn.Parameter)

    def noted(group: Any, *arguments: Any, **keywords: object) -> object:
        name = names.get(group, "")
        count = counts[name] = counts.get(name, 0) + 1
        if len(calls) < MAX_CALLS and name not in unnumbered:
            try:
                tensors: Any = arguments[position] if position >= 0 else None
                tensors = tensors[0] if type(tensors) is list else tensors
                elements, data_type = 0, None
                tensor: Any
                for tensor in tensors if type(tensors) is list else (tensors,):
                    if type(tensor) in plain_types:
                        elements, data_type = elements + tensor.numel(), tensor.dtype
                frame = sys._getframe(1)
                while frame.f_back and frame.f_code.co_filename.startswith(libraries):
                    frame = frame.f_back
                place = frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name
                kind = name, operation, elements, data_type, place, threads.get(get_ident())
                options = arguments[-1] if operation in REDUCING or operation in ROOTED else None
                calls.append((count, group._get_sequence_number_for_group(), kind, options, members[group]))
            except Exception:
                unnumbered.add(name)
        return method(group, *arguments, **keywords)

    return noted


def take() -> dict[str, object] | None:
    """What has been noted since the last time, as `CallBatch` in rendezvous/proto/src/job/calls.rs."""
    taken = calls[:]
    del calls[: len(taken)]
    indices: dict[object, int] = {}
    kinds: list[dict[str, object]] = []
    numbered = []
    for count, sequence_number, kind, options, members in taken:
        operation = kind[1]
        key = kind, operation in REDUCING and hash(options.reduceOp), operation in ROOTED and options.rootRank
        if len(members) > 1 and key not in indices and len(kinds) < MAX_KINDS:
            indices[key] = len(kinds)
            kinds.append(describe(kind, options, members))
        if key in indices:
            numbered.append([count, sequence_number, indices[key]])
    return {"kinds": kinds, "calls": numbered} if kinds else None


def describe(kind: tuple[Any, ...], options: Any, members: dict[int, int]) -> dict[str, object]:
    name, operation, elements, data_type, (file, line, function), thread = kind
    ranks = list(members)
    data = data_type and {"elements": elements, "type_name": str(data_type)[6:], "bytes": elements * data_type.itemsize}
    # The threads of the backward pass work for the main one, and `threading` has not started them.
    is_second = thread and type(thread).__name__ not in ("_MainThread", "_DummyThread")
    return {
        "group": hash((*name.encode(), len(ranks), ranks[0], ranks[-1])) % 2**63,
        "span": [min(ranks), max(ranks)],
        "operation": operation,
        "reduction": options.reduceOp.op.name if operation in REDUCING else None,
        "root": ranks[options.rootRank] if operation in ROOTED else None,
        "data": data,
        "place": {"file": file, "line": line or 0, "function": function},
        "thread": str(thread.name)[:60] if is_second else None,
    }
