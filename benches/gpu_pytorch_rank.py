"""A rank of gpu_pytorch.py. It times what it is told to, on ordinary tensors."""

import functools
import gc
import os
import sys
import time
from collections.abc import Callable
from multiprocessing.connection import Client

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

Work = Callable[[], object]
LARGEST = 1 << 30
CALLS_IN_A_GRAPH = 50


def zeros(*shape: int) -> torch.Tensor:
    return torch.zeros(shape, device="cuda", dtype=torch.bfloat16)


@functools.cache
def buffers() -> tuple[torch.Tensor, torch.Tensor]:
    return zeros(LARGEST // 2), zeros(LARGEST // 2)


def collective(name: str, size: int, is_async: bool = False) -> Work:
    """The size is that of the larger buffer."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    count = size // 2 // ranks
    whole, other = (buffer[: count * ranks] for buffer in buffers())
    part = other[:count]
    shift = [dist.P2POp(dist.isend, whole, (rank + 1) % ranks), dist.P2POp(dist.irecv, other, (rank - 1) % ranks)]
    calls: dict[str, Work] = {
        "all_reduce": lambda: dist.all_reduce(whole, async_op=is_async),
        "all_gather": lambda: dist.all_gather_into_tensor(whole, part, async_op=is_async),
        "reduce_scatter": lambda: dist.reduce_scatter_tensor(part, whole, async_op=is_async),
        "all_to_all": lambda: dist.all_to_all_single(other, whole, async_op=is_async),
        "broadcast": lambda: dist.broadcast(whole, 0, async_op=is_async),
        "send_recv": lambda: [is_async or work.wait() for work in dist.batch_isend_irecv(shift)],
    }
    return calls[name]


def captured(work: Work, repeats: int) -> Work:
    work()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(repeats):
            work()
    return graph.replay


def coalesced(size: int, other_size: int) -> Work:
    tensors = [zeros(each // 2) for each in [size, other_size] * 32]
    return lambda: dist.group.WORLD.allreduce_coalesced(tensors).wait()  # type: ignore[union-attr]


def decoding() -> Work:
    """All ranks together have the weights that one of 8 GPUs has of a model with 8 billion."""
    inner, tokens = 2048 // dist.get_world_size(), zeros(4, 4096)
    layers = [(zeros(4096, inner), zeros(inner, 4096)) for _ in range(64)]

    def step() -> None:
        for up, down in layers:
            dist.all_reduce(output := (tokens @ up).relu_() @ down)
            tokens.add_(output)

    return captured(step, 1)


def training(kind: str) -> Work:
    layers = [torch.nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True, device="cuda") for _ in range(8)]
    model: torch.nn.Module = torch.nn.Sequential(*layers).bfloat16()
    if kind == "fsdp":
        for module in [*layers, model]:
            fully_shard(module)
    elif kind == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model)
    inputs = torch.randn(8, 512, 1024, device="cuda", dtype=torch.bfloat16)
    return lambda: model(inputs).float().square().mean().backward()


def products_beside(name: str, size: int) -> Work:
    matrix, call = torch.randn(4096, 4096, device="cuda").bfloat16(), collective(name, size, True) if name else None

    def step() -> None:
        if call:
            call()
        for _ in range(4):
            matrix @ matrix

    return step


def prepare(name: str, size: int) -> Work:
    if name in ("decoding", "fsdp", "ddp", "ddp_without_sync"):
        buffers.cache_clear()
        gc.collect()
        torch.cuda.empty_cache()
        return decoding() if name == "decoding" else training(name)
    if name.startswith("beside"):
        return products_beside(name.partition(" ")[2], size)
    if name == "new_buffers":
        unused = iter(kept := [zeros(size // 2) for _ in range(16)])
        return lambda: dist.all_reduce(next(unused, kept[0]))
    if name == "graph":
        return captured(collective("all_reduce", size), CALLS_IN_A_GRAPH)
    if name in ("coalesced", "mixed"):
        return coalesced(size, 1024 if name == "mixed" else size)
    return collective(name, size)


def main() -> None:
    os.environ["NCCL_HOSTID"] = f"node{sys.argv[2][int(os.environ['RANK'])]}"
    dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
    timer, token, work = Client(sys.argv[1]), zeros(1), None
    while order := timer.recv():
        if isinstance(order, tuple):
            work = None
            work, order = prepare(*order), 2
        dist.all_reduce(token)
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(order):
            assert work
            work()
        torch.cuda.synchronize()
        timer.send((time.perf_counter() - start) / order * 1e6)
    os._exit(0)


if __name__ == "__main__":
    main()
