"""The collectives on tensors. Each function checks its arguments at once, and returns the job that does the rest."""

from __future__ import annotations

import functools
from typing import Any, Callable, Sequence

import torch
from torch.distributed import ReduceOp

from _rsrun.backend.executor import ALL_GATHER, ALL_REDUCE, BROADCAST, GATHER, REDUCE, REDUCE_SCATTER, SCATTER, Executor
from _rsrun.backend.tensors import (
    DATA_TYPES,
    Tensors,
    check,
    check_blocks,
    check_list,
    extent,
    joined,
    packed,
    unjoin,
    unpack,
)

Job = Callable[[Executor], None]

# In the order of ncclRedOp_t.
SUM, PRODUCT, MAX, MIN, AVERAGE = range(5)
OPERATORS = {"SUM": SUM, "PRODUCT": PRODUCT, "MAX": MAX, "MIN": MIN, "AVG": AVERAGE, "PREMUL_SUM": SUM}
ON_BOOLS = {"SUM": MAX, "PRODUCT": MIN, "MAX": MAX, "MIN": MIN, "BOR": MAX, "BAND": MIN}
ON_COMPLEX = {"SUM": SUM, "AVG": AVERAGE}
BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
OPERATOR_NAMES = {kind.value: name for name, kind in ReduceOp.RedOpType.__members__.items()}


def reduction(kind: int, source: torch.Tensor, into: torch.Tensor, operator: Any, root: int = 0) -> Job:
    name, dtype, width = OPERATOR_NAMES[int(operator.op)], into.dtype, 1
    code = OPERATORS.get(name)
    if dtype is torch.bool:
        dtype, code = torch.uint8, ON_BOOLS.get(name)
    elif dtype.is_complex:
        dtype, code, width = into.real.dtype, ON_COMPLEX.get(name), 2
    if code is None and name in BITWISE and not dtype.is_floating_point:
        return bitwise_reduction(kind, source, into, name, root)
    if code is None or dtype not in DATA_TYPES:
        raise ValueError(f"rsrun's CPU backend cannot reduce {into.dtype} by {name}")
    arguments = into.numel() * width, DATA_TYPES[dtype], code
    factor = torch.as_tensor(operator.__getstate__()[1], dtype=dtype, device="cpu") if name == "PREMUL_SUM" else None

    def job(executor: Executor) -> None:
        result = packed(into)
        data = result if source is into else packed(source)
        address = 0 if factor is None else factor.data_ptr()
        executor.perform(kind, root, data.data_ptr(), result.data_ptr(), *arguments, address)
        unpack(result, into)

    return job


def bitwise_reduction(kind: int, source: torch.Tensor, into: torch.Tensor, name: str, root: int) -> Job:
    """NCCL has no such operators, and so the library has none. Programs use them on a few flags."""

    def job(executor: Executor) -> None:
        # The library cannot see the operator, so the ranks compare it here.
        calls = gathered(executor, torch.tensor([kind, root, list(BITWISE).index(name)], device="cpu")).tolist()
        for rank, (their_kind, their_root, index) in enumerate(calls):
            if calls[rank] != calls[executor.rank]:
                ours, theirs = (kind, root, name), (their_kind, their_root, list(BITWISE)[index])
                difference = f"rank {executor.rank} is in {describe(*ours)}, but rank {rank} is in {describe(*theirs)}"
                raise RuntimeError(f"rsrun: {difference}")
        total = functools.reduce(BITWISE[name], gathered(executor, source))
        if kind == REDUCE_SCATTER:
            unjoin(total.view(executor.ranks, into.numel())[executor.rank], [into])
        elif kind == ALL_REDUCE or executor.rank == root:
            unjoin(total, [into])

    def describe(kind: int, root: int, name: str) -> str:
        kinds = {ALL_REDUCE: "AllReduce", REDUCE: f"Reduce {{ root: {root} }}", REDUCE_SCATTER: "ReduceScatter"}
        return f"{kinds[kind]} by {name}"

    return job


def gathered(executor: Executor, own: torch.Tensor) -> torch.Tensor:
    """A row for each rank."""
    rows = own.new_empty((executor.ranks, own.numel()))
    move(executor, ALL_GATHER, 0, own, rows, own)
    return rows


def move(
    executor: Executor, kind: int, root: int, source: torch.Tensor, into: torch.Tensor, block: torch.Tensor
) -> None:
    result = packed(into)
    data = result if source is into else packed(source)
    executor.perform(kind, root, data.data_ptr(), result.data_ptr(), *extent(block, block.numel()))
    unpack(result, into)


def in_turn(jobs: Sequence[Job]) -> Job:
    def job(executor: Executor) -> None:
        for each in jobs:
            each(executor)

    return jobs[0] if len(jobs) == 1 else job


def all_reduce(tensor: torch.Tensor, operator: Any) -> Job:
    if tensor.is_sparse:
        return sparse_sum(tensor, operator)
    check([tensor])
    return reduction(ALL_REDUCE, tensor, tensor, operator)


def sparse_sum(tensor: torch.Tensor, operator: Any) -> Job:
    check([tensor], torch.sparse_coo)
    if operator.op != ReduceOp.SUM:
        raise ValueError(f"rsrun's CPU backend cannot reduce sparse tensors by {operator.op.name}")

    def job(executor: Executor) -> None:
        own = tensor.detach().coalesce()
        facts = gathered(executor, torch.tensor([own._nnz(), own.sparse_dim(), *own.shape], device="cpu"))
        if (facts[:, 1:] != facts[0, 1:]).any():
            raise RuntimeError(
                f"rsrun: the ranks' sparse tensors differ in shape; rank {executor.rank} has {own.shape}"
            )
        counts = facts[:, 0].tolist()

        def from_all(rows: torch.Tensor) -> torch.Tensor:
            padded = rows.new_zeros((max(counts), *rows.shape[1:]))
            padded[: len(rows)] = rows
            parts = gathered(executor, padded).view(executor.ranks, *padded.shape)
            return torch.cat([part[:count] for part, count in zip(parts, counts)])

        indices, values = from_all(own.indices().T).T, from_all(own.values())
        total = torch.sparse_coo_tensor(indices, values, own.shape, device="cpu", check_invariants=False)
        with torch.no_grad():
            tensor.copy_(total.coalesce())

    return job


def reduce(tensor: torch.Tensor, operator: Any, root: int) -> Job:
    check([tensor])
    return reduction(REDUCE, tensor, tensor, operator, root)


def reduce_scatter(into: torch.Tensor, whole: torch.Tensor, operator: Any, ranks: int) -> Job:
    check_blocks(whole, into, ranks)
    return reduction(REDUCE_SCATTER, whole, into, operator)


def reduce_scatter_list(into: torch.Tensor, parts: Tensors, operator: Any, ranks: int) -> Job:
    check_list(parts, into, ranks)
    whole = into.new_empty(ranks * into.numel())
    return in_turn([lambda _: unpack(joined(parts), whole), reduction(REDUCE_SCATTER, whole, into, operator)])


def broadcast(tensor: torch.Tensor, root: int) -> Job:
    check([tensor])
    return lambda executor: move(executor, BROADCAST, root, tensor, tensor, tensor)


def all_gather(whole: torch.Tensor, own: torch.Tensor, ranks: int) -> Job:
    check_blocks(whole, own, ranks)
    return lambda executor: move(executor, ALL_GATHER, 0, own, whole, own)


def all_gather_list(parts: Tensors, own: torch.Tensor, ranks: int) -> Job:
    check_list(parts, own, ranks)
    return lambda executor: unjoin(gathered(executor, own).view(-1), parts)


def gather(whole: torch.Tensor, own: torch.Tensor, root: int, ranks_here: int) -> Job:
    """`ranks_here` is 0 except on the root."""
    whole = whole if ranks_here else own.new_empty(0)
    check_blocks(whole, own, ranks_here)
    return lambda executor: move(executor, GATHER, root, own, whole, own)


def gather_list(parts: Tensors, own: torch.Tensor, root: int, ranks_here: int) -> Job:
    check_list(parts, own, ranks_here)
    whole = own.new_empty(ranks_here * own.numel())
    return in_turn([gather(whole, own, root, ranks_here), lambda _: unjoin(whole, parts)])


def scatter(own: torch.Tensor, parts: Tensors, root: int, ranks_here: int) -> Job:
    check_list(parts, own, ranks_here)
    return lambda executor: move(executor, SCATTER, root, joined(parts) if parts else own, own, own)


def all_to_all(
    into: torch.Tensor, source: torch.Tensor, received: Sequence[int], sent: Sequence[int], ranks: int
) -> Job:
    """The sizes count rows. Without them the blocks are equal."""
    check([into, source])
    if into.dtype != source.dtype:
        raise ValueError(f"the input is {source.dtype}, but the output is {into.dtype}")
    counts = block_counts(source, sent, ranks), block_counts(into, received, ranks)

    def job(executor: Executor) -> None:
        data, result = packed(source), packed(into)
        executor.all_to_all(data.data_ptr(), result.data_ptr(), *counts, extent(data, 0)[1])
        unpack(result, into)

    return job


def block_counts(tensor: torch.Tensor, sizes: Sequence[int], ranks: int) -> list[int]:
    rows = len(tensor)
    sizes = sizes or [rows // ranks] * ranks
    if len(sizes) != ranks or sum(sizes) != rows or min(sizes) < 0:
        raise ValueError(f"{rows} rows cannot be split into blocks of {list(sizes)} for {ranks} ranks")
    return [extent(tensor, size * tensor.shape[1:].numel())[0] for size in sizes]


def all_to_all_list(outputs: Tensors, inputs: Tensors, ranks: int) -> Job:
    check([*outputs, *inputs])
    if len(outputs) != ranks or len(inputs) != ranks or len({part.dtype for part in (*outputs, *inputs)}) > 1:
        raise ValueError(f"an all-to-all needs {ranks} inputs and {ranks} outputs, all of one type")
    received, sent = ([part.numel() for part in parts] for parts in (outputs, inputs))

    def job(executor: Executor) -> None:
        whole = outputs[0].new_empty(sum(received))
        all_to_all(whole, joined(inputs), received, sent, ranks)(executor)
        unjoin(whole, outputs)

    return job
