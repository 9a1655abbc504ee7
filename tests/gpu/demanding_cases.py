"""The programs of test_demanding_clients.py and test_forwarding.py. torch_cases.py runs them."""

import ctypes
import os
import random
import resource
import subprocess
import sys

import pair
import torch
import torch.distributed as dist
from rank_helpers import GPU, filled, holds, meet, nccl_backend, start
from torch.distributed import distributed_c10d as c10d


def exchange(sends, receives, shuffle=lambda operations: None):
    """Both map a peer to its tensors, in order."""
    kinds = [(dist.isend, sends), (dist.irecv, receives)]
    queues = {(kind, peer): iter(tensors) for kind, lists in kinds for peer, tensors in lists.items()}
    shuffle(order := [(kind, peer) for kind, lists in kinds for peer, tensors in lists.items() for _ in tensors])
    operations = [dist.P2POp(kind, next(queues[kind, peer]), peer) for kind, peer in order]
    for work in dist.batch_isend_irecv(operations) if operations else []:
        work.wait()


def exchange_and_check(rank, ranks, counts, **options):
    """`counts[sender][receiver]` lists the lengths of that pair's messages."""
    peers = [peer for peer in range(ranks) if peer != rank]
    sends = {peer: [filled(count, rank * 100 + n) for n, count in enumerate(counts[rank][peer])] for peer in peers}
    receives = {peer: [filled(count, -1) for count in counts[peer][rank]] for peer in peers}
    exchange(sends, receives, **options)
    assert all(holds(got, peer * 100 + n) for peer in peers for n, got in enumerate(receives[peer]))


def many_messages():
    """One group has 19 large messages to each peer, all sends first, as an expert rebalancing posts them."""
    rank, ranks = start(device_id=GPU)
    exchange_and_check(rank, ranks, [[[3 << 18] * 19] * ranks] * ranks)


def random_messages():
    rank, ranks = start(device_id=GPU)
    for seed in range(6):
        rng, most = random.Random(seed), [2, 24, 200 // ranks][seed % 3]
        lengths = [1, 1001, 40_000, 600_001]
        counts = [[rng.choices(lengths, k=rng.randint(0, most)) for _ in range(ranks)] for _ in range(ranks)]
        exchange_and_check(rank, ranks, counts, **{"shuffle": random.Random(seed + rank).shuffle} if seed % 2 else {})
    dist.barrier()


def unmatched_sends():
    """NCCL promises no buffering, but has some."""
    rank, _ = start(device_id=GPU)
    exchange({rank ^ 1: [filled(1, 0)]}, {rank ^ 1: [filled(1, 0)]})
    for value in range(3):
        exchange({rank ^ 1: [filled(8, value)]}, {})
    for value in range(3):
        exchange({}, {rank ^ 1: [got := filled(8, -1)]})
        assert holds(got, value)


def early_receive():
    rank, _ = start()
    first, second = dist.new_group(), dist.new_group()
    question, answer = filled(1000, 1 - rank), filled(1000, 0)
    for group in first, second:
        dist.send(answer, 1, group) if rank == 0 else dist.recv(answer, 0, group)
    torch.cuda.synchronize()
    if rank == 0:
        for work in [dist.irecv(answer, 1, first), dist.isend(question, 1, second)]:
            work.wait()
        assert holds(answer, 1)
    else:
        dist.recv(question, 0, second)
        dist.send(question, 0, first)
    dist.barrier()


def destroy_beside_a_receive():
    rank, _ = start(device_id=GPU)
    dist.all_reduce(tensor := filled(10, 1), group=(other := dist.new_group()))
    assert holds(tensor, 2)
    pending = dist.irecv(tensor, 1) if rank == 0 else None
    dist.destroy_process_group(other)
    meet("destroyed")
    (pending or dist.isend(tensor.fill_(5), 0)).wait()
    assert holds(tensor, 5)
    meet("received")


def abort_before_reuse():
    start(device_id=GPU)
    tensor = filled(64 << 20, 1)
    dist.barrier()
    for _ in range(20):
        dist.all_reduce(tensor, async_op=True)
    c10d._abort_process_group()
    tensor.fill_(7)
    torch.cuda.synchronize()
    assert holds(tensor, 7)
    meet("aborted")


def same_bytes():
    rank, _ = start()
    tensor = filled(64, 1) if rank == 0 else filled(256, 0, torch.uint8)
    dist.broadcast(tensor, 0)
    dist.all_gather_into_tensor(both := tensor.new_zeros(2 * len(tensor)), tensor)
    assert holds(both.view(torch.float32), 1)
    dist.send(tensor.fill_(2), 1) if rank == 0 else dist.recv(tensor, 0)
    assert holds(tensor.view(torch.float32), 2)
    dist.barrier()


def graph_that_allocates():
    _, ranks = start()
    dist.all_reduce(filled(1024, 1))
    tensor = filled(1024, 1)
    torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        # CUDA stops removing edges only once the graph has allocated.
        dist.all_reduce(tensor)
        dist.all_reduce(tensor)
        dist.all_reduce(doubled := tensor * 2)
        dist.all_reduce(raised := doubled + 1)
        tensor.copy_(raised)
        del doubled, raised
    graph.replay()
    assert holds(tensor, (2 * ranks**3 + 1) * ranks)
    meet("replayed")


def few_descriptors():
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    _, ranks = start()
    for _ in range(40):
        dist.all_reduce(tensor := filled(8, 1), group=dist.new_group())
    assert holds(tensor, ranks)
    meet("made")


def blocked_mismatch():
    rank, _ = start(device_id=GPU)
    dist.barrier()
    print("calling", flush=True)
    dist.all_reduce(tensor := filled(64 + rank, 1))
    print(tensor.sum().item())


def blocked_peer_exits():
    rank, _ = start(device_id=GPU)
    dist.barrier()
    meet("ready")
    print("calling", flush=True)
    if rank == 1:
        os._exit(0)
    dist.all_reduce(tensor := filled(64, 1))
    print(tensor.sum().item())


def handles_and_windows():
    start(device_id=GPU)
    nvidias, comm = ctypes.CDLL(os.environ["RSRUN_NCCL_LIBRARY"]), ctypes.c_void_p(nccl_backend()._comm_ptr())
    nvidias.ncclCommCount(comm, ctypes.byref(count := ctypes.c_int()))
    print("by path", count.value)
    nccl, size = ctypes.CDLL("libnccl.so.2"), ctypes.c_size_t(1 << 21)
    if dist.get_rank() == 0:
        properties = (ctypes.c_uint * 64)(56, 0, 0xCAFEBEEF, 23007)
        assert nccl.ncclCommQueryProperties(comm, properties) == 0 and properties[5] == 2
    assert nccl.ncclMemAlloc(ctypes.byref(buffer := ctypes.c_void_p()), size) == 0
    assert nccl.ncclCommWindowRegister(comm, buffer, size, ctypes.byref(ctypes.c_void_p()), 0) == 0
    dist.all_reduce(tensor := filled(1000, 1))
    assert holds(tensor, 2)
    meet("reduced")


def with_outsider():
    """Rank 0 sends to a process that rsrun did not start, as a trainer sends weights to an inference server."""
    if os.environ["RANK"] == "0":
        env = {name: value for name, value in os.environ.items() if name.startswith(("PATH", "CUDA", "NCCL"))}
        env |= {"LD_PRELOAD": os.environ["OUTSIDER_LIBRARY"], "LD_LIBRARY_PATH": os.environ["OUTSIDER_PATH"]}
        env |= {"NCCL_HOSTID": os.environ["OUTSIDER_HOSTID"]} if "OUTSIDER_HOSTID" in os.environ else {}
        with subprocess.Popen([sys.executable, pair.__file__, (made := torch.cuda.nccl.unique_id()).hex()], env=env):
            print("sum", pair.sum_of_ones(made, 0))
