"""Calls of sizes that the sample algorithms fit and do not fit, alone and coalesced, on three ranks."""

import os
import sys
from ctypes import c_size_t
from pathlib import Path

import torch
import torch.distributed as dist
from forked_ranks import on_ranks
from nccl_binding import F32, SUM, Nccl, Ranks, check_every_collective

COUNTS = [6, 1001, 60_000, 7, 3000]


def inputs(count):
    """By rank and block."""
    return torch.arange(9 * count).reshape(3, 3, count).remainder(101).float()


def through_torch(rank):
    for count in COUNTS:
        every = inputs(count)
        dist.all_reduce(total := every[rank, 0].clone())
        assert torch.equal(total, every[:, 0].sum(0))
        dist.reduce_scatter_tensor(share := torch.empty(count), every[rank].flatten())
        assert torch.equal(share, every[:, rank].sum(0))
        dist.all_gather_into_tensor(blocks := torch.empty(3 * count), every[rank, 0])
        assert torch.equal(blocks, every[:, 0].flatten())
        dist.all_to_all_single(blocks, every[rank].flatten())
        assert torch.equal(blocks, every[:, rank].flatten())
    totals = [inputs(count)[rank, 0].clone() for count in COUNTS]
    with dist._coalescing_manager():
        for total in totals:
            dist.all_reduce(total)
    assert all(torch.equal(total, inputs(len(total))[:, 0].sum(0)) for total in totals)


def through_nccls_abi():
    nccl = Nccl(Path(os.environ["PYTHONPATH"].split(":")[0]) / "_rsrun/nccl/libnccl.so.2")
    with Ranks(nccl, nccl.communicators(3)) as group:
        checks = []
        with nccl.group():
            for count in COUNTS:
                every = inputs(count)
                for name, source, wanted, *operator in [
                    ("AllReduce", every[:, 0], every[:, 0].sum(0).expand(3, -1), SUM),
                    ("ReduceScatter", every, every.sum(0), SUM),
                    ("AllGather", every[:, 0], every[:, 0].expand(3, -1, -1)),
                    ("AlltoAll", every, every.transpose(0, 1)),
                ]:
                    result = torch.zeros(wanted.shape)
                    checks.append((source, result, wanted))
                    for rank, comm in enumerate(group.comms):
                        getattr(nccl, name)(source[rank], result[rank], c_size_t(count), F32, *operator, comm, None)
        assert all(torch.equal(result, wanted) for _, result, wanted in checks)
        # The first six types are the integers, whose results do not depend on the order.
        for seed in range(6):
            check_every_collective(group, seed, COUNTS)


os.chdir("/")
torch.set_num_threads(1)
assert on_ranks(3, through_torch) == [0] * 3
print("now NCCL's ABI", file=sys.stderr, flush=True)
through_nccls_abi()
