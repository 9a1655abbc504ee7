"""Programs whose ordinary tensors the peers come to map. torch_cases.py runs them."""

import os
import time

import torch
import torch.distributed as dist
from rank_helpers import GPU, filled, holds, meet, start


def every_large_call(rank, ranks, count, seed):
    def data(of):
        return (torch.arange(ranks * count, device=GPU) * (of + 1) + seed).remainder(251).float()

    def block(tensor, index):
        return tensor[index * count : (index + 1) * count]

    every, root = [data(of) for of in range(ranks)], seed % ranks
    total, whole, part = sum(every), filled(ranks * count, -1), filled(count, -1)
    dist.all_reduce(own := data(rank))
    assert holds(own, total)
    dist.reduce(own := data(rank), root)
    assert holds(own, total if rank == root else every[rank])
    dist.broadcast(own := data(rank), root)
    assert holds(own, every[root])
    dist.reduce_scatter_tensor(part, every[rank])
    assert holds(part, block(total, rank))
    dist.all_gather_into_tensor(whole, block(every[rank], 0))
    assert holds(whole, torch.cat([block(each, 0) for each in every]))
    dist.all_to_all_single(whole, every[rank])
    assert holds(whole, torch.cat([block(each, rank) for each in every]))
    sends = [
        dist.P2POp(dist.isend, tensor, (rank + 1) % ranks) for tensor in (every[rank], every[rank][:77], every[rank])
    ]
    got = [filled(len(send.tensor), -1) for send in sends]
    for work in dist.batch_isend_irecv(sends + [dist.P2POp(dist.irecv, tensor, (rank - 1) % ranks) for tensor in got]):
        work.wait()
    assert all(holds(tensor, every[rank - 1][: len(tensor)]) for tensor in got)


def large_calls():
    """The memory is freed now and then, and the next tensors get its addresses."""
    rank, ranks = start(device_id=GPU)
    for seed in range(12):
        every_large_call(rank, ranks, [3_000_001, 1 << 21][seed // 6], seed)
        time.sleep(0.05)
        if seed % 3 == 2 and rank != seed % ranks:
            torch.cuda.empty_cache()
    dist.destroy_process_group()


def large_groups():
    """Of each group's tensors, the peers have mapped some, and never map those that are new or short."""
    rank, ranks = start(device_id=GPU)
    world, kept = dist.group.WORLD, [filled(count, 0) for count in (4_000_001, 1 << 22, 6_000_000)]
    for seed in range(6):
        tensors = [*kept, *(filled(count, 0) for count in (70_001, 150_000, 3_000_000 + (seed << 20)) * 5)]
        values = [(torch.arange(len(each), device=GPU) + seed + index) % 251 for index, each in enumerate(tensors)]
        for tensor, value in zip(tensors, values, strict=True):
            tensor.copy_(value + rank)
        gathered = [filled(ranks * len(tensor), -1) for tensor in tensors]
        world.allgather_into_tensor_coalesced(gathered, tensors).wait()
        world.allreduce_coalesced(tensors).wait()
        shares = [torch.empty_like(tensor) for tensor in tensors]
        world.reduce_scatter_tensor_coalesced(shares, gathered).wait()
        for value, total, blocks, share in zip(values, tensors, gathered, shares, strict=True):
            assert holds(total, ranks * value + sum(range(ranks))) and holds(share, ranks * (value + rank))
            assert holds(blocks, torch.cat([value + other for other in range(ranks)]))
        time.sleep(0.05)
    dist.destroy_process_group()


def freed_memory():
    _, ranks = start(device_id=GPU)
    tensor = filled(1 << 28, 1)
    for _ in range(10):
        dist.all_reduce(tensor.fill_(1))
        time.sleep(0.05)
    assert tensor[-1].item() == ranks
    meet("mapped")
    free, _ = torch.cuda.mem_get_info()
    del tensor
    meet("measured")
    torch.cuda.empty_cache()
    meet("freed")
    time.sleep(0.3)
    print("returned", (torch.cuda.mem_get_info()[0] - free) >> 20)
    meet("measured again")


def one_of_each():
    start(device_id=GPU)
    tensor = filled(int(os.environ["BYTES"]) // 4, 0)
    for call in dist.all_reduce, lambda tensor: dist.broadcast(tensor, 1), lambda tensor: dist.reduce(tensor, 1):
        call(tensor)
    part = tensor.chunk(dist.get_world_size())[0].clone()
    dist.all_gather_into_tensor(tensor, part)
    dist.reduce_scatter_tensor(part, tensor)
    dist.all_to_all_single(torch.empty_like(tensor), tensor)
    dist.destroy_process_group()
