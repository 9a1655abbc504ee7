"""PyTorch programs for the GPU tests. Each rank runs the one that is named, and then says which library served."""

import gc
import itertools
import os
import runpy
import signal
import sys
import threading
import time
from datetime import timedelta

import demanding_cases
import group_cases
import mapping_cases
import torch
import torch.distributed as dist
from _rsrun.shim import served_by
from rank_helpers import GPU, failure_of, filled, holds, meet, nccl_backend, start, start_anew
from torch._C._distributed_c10d import ErrorType
from torch.distributed import distributed_c10d as c10d


def kernels():
    """Runs another case under the profiler, and prints the collective kernels that the GPU ran."""
    del sys.argv[1]
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        CASES[sys.argv[1]]()
    on_gpu = {event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA}
    print("kernels:", *sorted(name for name in on_gpu if name.startswith(("rsrun_", "ncclDevKernel", "ncclSymk"))))


def narrow_floats_and_factors():
    rank, ranks = start()
    for dtype in torch.float8_e4m3fn, torch.float8_e5m2:
        dist.all_reduce(tensor := filled(1001, 0.75, dtype))
        assert holds(tensor, 0.75 * ranks)
    # A running sum in bfloat16 would lose every 1.
    dist.all_reduce(tensor := filled(1001, 256 if rank == 0 else 1, torch.bfloat16))
    assert holds(tensor, torch.tensor(255.0 + ranks).bfloat16().item())
    for count in 1001, 1_000_001:
        for factor in rank + 1.0, torch.tensor([rank + 1.0], device=GPU):
            dist.all_reduce(tensor := filled(count, 2), dist._make_nccl_premul_sum(factor))
            assert holds(tensor, ranks * (ranks + 1))


def groups_and_messages():
    rank, ranks = start(device_id=GPU)
    dist.all_to_all_single(got := filled(ranks, -1), torch.arange(ranks, device=GPU) + 10.0 * rank)
    assert got.tolist() == [10 * other + rank for other in range(ranks)]
    sizes = [300_001 * (rank + other) for other in range(ranks)]
    dist.all_to_all_single(got := filled(sum(sizes), -1), filled(sum(sizes), rank), sizes, sizes)
    assert all(holds(part, other) for other, part in enumerate(got.split(sizes)))

    # As in a pipeline: one side groups its send and its receive, and the other does not.
    sent, got, peer = filled(3_000_001, rank), filled(3_000_001, -1), rank ^ 1
    operations = [dist.P2POp(dist.isend, sent, peer), dist.P2POp(dist.irecv, got, peer)]
    for batch in [operations] if rank % 2 else [[operation] for operation in reversed(operations)]:
        for work in dist.batch_isend_irecv(batch):
            work.wait()
    assert holds(got, peer)

    dist.gather(filled(5, rank), parts := [filled(5, -1) for _ in range(ranks)] if rank == 0 else None)
    dist.scatter(got := filled(5, -1), parts)
    assert holds(got, rank)

    # With a bound device, this is a split.
    halves = [dist.new_group(list(range(first, ranks, 2))) for first in range(2)]
    dist.all_reduce(tensor := filled(10, rank), group=halves[rank % 2])
    assert holds(tensor, sum(range(rank % 2, ranks, 2)))
    dist.destroy_process_group()


def streams_and_graphs():
    _, ranks = start(device_id=GPU)
    tensors = [filled(2_000_000, index) for index in range(6)]
    torch.cuda.synchronize()
    for tensor in tensors:
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.all_reduce(tensor)
    torch.cuda.synchronize()
    assert all(holds(tensor, index * ranks) for index, tensor in enumerate(tensors))

    small, large, other = filled(100, 1), filled(1_000_000, 1), filled(1_000_000, 1)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        dist.all_reduce(small)
        dist.all_reduce(large, async_op=True).wait()
    for _ in range(3):
        work = dist.all_reduce(other, async_op=True)
        graph.replay()
        work.wait()
    assert all(holds(tensor, ranks**3) for tensor in (small, large, other))
    del graph
    dist.destroy_process_group()


def coalesced():
    rank, ranks = start()
    for dtype in torch.float32, torch.float8_e4m3fn:
        tensors = [filled(60 + index, index % 3, dtype) for index in range(5)]
        dist.group.WORLD.allreduce_coalesced(tensors).wait()
        assert all(holds(tensor, index % 3 * ranks) for index, tensor in enumerate(tensors))
    tensors = [filled(60 + index, rank + index) for index in range(5)]
    with dist._coalescing_manager(device=GPU, async_ops=True) as manager:
        for tensor in tensors:
            dist.all_reduce(tensor)
    manager.wait()
    assert all(holds(tensor, index * ranks + sum(range(ranks))) for index, tensor in enumerate(tensors))
    tensors = [filled(60, rank, dtype) for dtype in (torch.float16, torch.float32, torch.float64) for _ in range(5)]
    dist._broadcast_coalesced(dist.group.WORLD, tensors, 256, ranks - 1)
    assert all(holds(tensor, ranks - 1) for tensor in tensors)


def all_to_all_beside_cuda_free():
    rank, ranks = start()
    for _ in range(5):
        garbage = [torch.empty(10 ** (3 + index), device=GPU) for index in range(5)]
        sizes = [1000 + rank + other for other in range(ranks)]
        got = filled(sum(sizes), -1)
        work = dist.all_to_all_single(got, filled(sum(sizes), rank), sizes, sizes, async_op=True)
        del garbage
        torch.cuda.empty_cache()
        work.wait()
        assert all(holds(part, other) for other, part in enumerate(got.split(sizes)))


def graphs_under_the_watchdog():
    _, ranks = start(device_id=GPU)
    # With expandable segments, this spans several mappings.
    eager, captured = filled(1, 0), filled(12_000_000, 1)
    for _ in range(3):
        for _ in range(10):
            dist.all_reduce(eager, async_op=True).wait()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
            dist.all_reduce(captured)
            time.sleep(0.15)
        graph.replay()
    assert holds(captured, ranks**3)


def subgroups():
    rank, ranks = start(device_id=GPU)
    half = dist.split_group(split_ranks=[list(range(first, ranks, 2)) for first in range(2)])
    dist.all_reduce(tensor := filled(10, rank), group=half)
    assert holds(tensor, sum(range(rank % 2, ranks, 2)))
    first_only = dist.new_group([0])
    if rank == 0:
        dist.broadcast(tensor, 0, group=first_only)
    dist.barrier()
    dist.destroy_process_group()


def shrink():
    rank, ranks = start(device_id=GPU)
    dist.barrier()
    if rank == ranks - 1:
        return dist.destroy_process_group()
    dist.all_reduce(tensor := filled(10, 1), group=dist.shrink_group([ranks - 1]))
    assert holds(tensor, ranks - 1)
    dist.destroy_process_group()


def registered_pool():
    _, ranks = start(device_id=GPU)
    pool = torch.cuda.MemPool()
    with torch.cuda.use_mem_pool(pool):
        tensor = torch.empty(1_000_000, device=GPU)
    nccl_backend().register_mem_pool(pool)
    # Peers map a buffer in the background.
    for _ in range(20):
        dist.all_reduce(tensor.fill_(1))
        assert holds(tensor, ranks)
        time.sleep(0.1)
    nccl_backend().deregister_mem_pool(pool)
    dist.all_reduce(tensor)
    assert holds(tensor, ranks**2)
    del tensor, pool
    dist.destroy_process_group()


def restarts():
    """Each way to end a group is followed by a new one."""
    for attempt, end in enumerate([dist.destroy_process_group, c10d._abort_process_group, abort_then_destroy] * 2):
        _, ranks = start_anew(attempt)
        groups = [dist.group.WORLD, dist.new_group()]
        for group in groups:
            dist.all_reduce(tensor := filled(1000, 1), group=group)
            assert holds(tensor, ranks)
        meet(f"end {attempt}")
        end()
        assert "aborted" in failure_of(lambda group=group, tensor=tensor: group.allreduce([tensor]))


def abort_then_destroy():
    nccl_backend().abort()
    dist.destroy_process_group()


def abort():
    rank, _ = start(device_id=GPU)
    if rank == 0:
        tensor = filled(1000, 1)
        work = dist.all_reduce(tensor, async_op=True)
        time.sleep(0.3)
        assert not work.is_completed()
        (timer := threading.Timer(0.3, c10d._abort_process_group)).start()
        torch.cuda.synchronize()
        assert filled(10, 1).sum().item() == 10
        timer.join()
    meet("aborted")


def abort_after_a_timeout():
    """Only rank 0 makes the call. PyTorch's watchdog aborts it."""
    rank, _ = start(device_id=GPU)
    if rank == 0:
        c10d._set_pg_timeout(timedelta(seconds=1))
        dist.all_reduce(tensor := filled(1000, 1))
        torch.cuda.synchronize()
        assert "aborted" in failure_of(lambda: dist.all_reduce(tensor))
        assert filled(10, 1).sum().item() == 10
    meet("aborted")


def restart_after_an_error():
    rank, ranks = start_anew(0)
    dist.barrier()
    assert nccl_backend().get_error() == ErrorType.SUCCESS
    if rank == 0:
        c10d._set_pg_timeout(timedelta(seconds=1))
        dist.all_reduce(filled(1000, 1), async_op=True)
    while nccl_backend().get_error() == ErrorType.SUCCESS:
        time.sleep(0.05)
    assert nccl_backend().get_error() == (ErrorType.REMOTE_ERROR if rank else ErrorType.TIMEOUT)
    meet("noticed")
    abort_then_destroy()
    start_anew(1)
    dist.all_reduce(tensor := filled(1000, 1))
    assert holds(tensor, ranks)
    dist.destroy_process_group()


def peer_exits():
    rank, ranks = start()
    dist.barrier()
    if rank == ranks - 1:
        os._exit(0)
    dist.all_reduce(filled(1000, 1))
    threading.Event().wait()


def mismatch():
    rank, _ = start()
    dist.all_reduce(filled(1000, 1, torch.int32 if rank else torch.float32))
    torch.cuda.synchronize()
    threading.Event().wait()


def no_destroy(attempt=0):
    _, ranks = start_anew(attempt)
    dist.all_reduce(tensor := filled(1000, 1))
    assert holds(tensor, ranks)


def exits_without_destroy():
    """Each child ends through the interpreter's usual exit. To save time, the next few start CUDA meanwhile."""
    count, ahead, children = int(sys.argv[2]), 3, []
    gc.freeze()
    for attempt in range(count + ahead):
        if attempt < count:
            turn, give_turn = os.pipe()
            if (child := os.fork()) == 0:
                holds(filled(1, 1), 1)
                os.read(turn, 1)
                return no_destroy(attempt)
            children.append((child, give_turn))
        if attempt >= ahead:
            child, give_turn = children.pop(0)
            os.write(give_turn, b"!")
            assert os.waitpid(child, 0)[1] == 0
    os._exit(0)


def small_and_large():
    _, ranks = start()
    for count in 100, 1_000_000:
        dist.all_reduce(tensor := filled(count, 1))
        assert holds(tensor, ranks)
    dist.destroy_process_group()


def mixed_sizes():
    rank, ranks = start()
    counts = [48, 1001, 2_400_000, 7, 2400]
    inputs = [torch.arange(ranks * ranks * count, device=GPU).reshape(ranks, ranks, -1) % 101.0 for count in counts]
    for every in inputs:
        dist.all_reduce(total := every[rank, 0].clone())
        dist.reduce_scatter_tensor(share := torch.empty_like(total), every[rank].flatten())
        assert holds(total, every[:, 0].sum(0)) and holds(share, every[:, rank].sum(0))
        dist.all_gather_into_tensor(blocks := torch.empty_like(every[0]), every[rank, 0])
        assert holds(blocks, every[:, 0])
    small = [every for every in inputs if every.shape[2] < 2000] * 3
    shares, gathered = (
        [torch.empty_like(every[0, 0]) for every in small],
        [torch.empty_like(every[0]) for every in small],
    )
    dist.group.WORLD.reduce_scatter_tensor_coalesced(shares, [every[rank] for every in small]).wait()
    dist.group.WORLD.allgather_into_tensor_coalesced(gathered, [every[rank, 0] for every in small]).wait()
    for every, share, blocks in zip(small, shares, gathered, strict=True):
        assert holds(share, every[:, rank].sum(0)) and holds(blocks, every[:, 0])
    totals = [every[rank, 0].clone() for every in inputs]
    with dist._coalescing_manager(device=GPU):
        for total in totals:
            dist.all_reduce(total)
    assert all(holds(total, every[:, 0].sum(0)) for total, every in zip(totals, inputs, strict=True))
    dist.destroy_process_group()


def straggler():
    """Rank 1's GPU is late for each all-reduce, until the named file exists. Then the job ends in the named way."""
    rank, _ = start(device_id=GPU)
    group, has_ended, data = dist.new_group(list(range(dist.get_world_size()))), filled(1, 0), filled(1 << 18, 0)
    print("training", flush=True)
    for step in itertools.count():
        time.sleep(0.25 if rank == 1 else 0)
        dist.all_reduce(data, group=group)
        dist.all_reduce(has_ended.fill_(step >= 20 and os.path.exists(sys.argv[2])))
        if has_ended.item():
            break
    meet("ended")
    if sys.argv[3] == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    c10d._abort_process_group()


def program():
    del sys.argv[:2]
    runpy.run_path(sys.argv[0], run_name="__main__")


CASES = vars(demanding_cases) | vars(group_cases) | vars(mapping_cases) | globals()
if "RANKS_PER_NODE" in os.environ:
    os.environ["NCCL_HOSTID"] = f"node{int(os.environ['RANK']) // int(os.environ['RANKS_PER_NODE'])}"
if "NODES" in os.environ:
    os.environ["NCCL_HOSTID"] = f"node{os.environ['NODES'][int(os.environ['RANK'])]}"
CASES[sys.argv[1]]()
print("served by", served_by())
