"""Programs whose ranks share one process, and so run on the GPU at the same time. It runs the one that is named."""

import os
import random
import sys
import threading
import time
from ctypes import CDLL, byref, c_int, c_size_t, c_uint64, c_void_p

import torch
from nccl_binding import (
    F32,
    INVALID_USAGE,
    MAX,
    REMOTE_ERROR,
    SUM,
    TYPES,
    Nccl,
    Ranks,
    check_every_collective,
    check_split_shrink_and_grow,
    reduced,
)

GPU = "cuda:0"
SMALL, LARGE = 1001, 3_000_001
FILE_COUNTS = [48, 1001, 2400, 1_200_000]
nccl = Nccl("libnccl.so.2")


def ranks_on_gpu(ranks):
    return Ranks(nccl, nccl.communicators(ranks), GPU)


def in_place(tensors, operator=SUM):
    return lambda rank: (tensors[rank], tensors[rank], c_size_t(tensors[rank].numel()), F32, operator)


def holds(tensor, value):
    return bool((tensor == value).all())


def await_failure(comm):
    while not (code := nccl.number("CommGetAsyncError", comm)):
        time.sleep(0.01)
    return code, nccl.last_error()


def collectives():
    for ranks in 1, 2, 3, 4, 8:
        with ranks_on_gpu(ranks) as group:
            for seed in range(12):
                check_every_collective(group, 120 * ranks + seed, [0, 1, 7, 1000, 7001, 15_003])
                check_every_collective(group, 120 * ranks + 12 + seed, [70_001, 300_000, 1_200_003])


def fp8_sums():
    every = torch.arange(256, dtype=torch.uint8)
    with ranks_on_gpu(2) as group:
        for code in 10, 11:
            inputs = torch.cartesian_prod(every, every).T.contiguous().view(TYPES[code])
            data = inputs.to(GPU)
            group.run("AllReduce", lambda rank, d=data, code=code: (d[rank], d[rank], c_size_t(1 << 16), code, SUM))
            expected = reduced(inputs.to(GPU), SUM).float().cpu()
            torch.testing.assert_close(data[1].cpu().float(), expected, rtol=0, atol=0, equal_nan=True)


def factors():
    with ranks_on_gpu(3) as group:
        on_device = torch.tensor([2.0, 3.0, 4.0], device=GPU)
        for count, residence in (SMALL, 0), (SMALL, 1), (LARGE, 0), (LARGE, 1):
            operators = [c_int() for _ in group.comms]
            for rank, comm in enumerate(group.comms):
                factor = on_device[rank].cpu() if residence else on_device[rank]
                nccl.RedOpCreatePreMulSum(byref(operators[rank]), factor, F32, residence, comm)
            data, shares = torch.ones(3, count, device=GPU), torch.zeros(3, count // 3, device=GPU)
            group.run("AllReduce", lambda rank, d=data, op=operators: in_place(d, op[rank])(rank))
            group.run("ReduceScatter", lambda r, d=data, s=shares, op=operators: (d[r], *in_place(s, op[r])(r)[1:]))
            assert holds(data, 9) and holds(shares, 81)


def more_than_two_billion_elements():
    count = 2**31 + 1001
    data = torch.ones(2, count, dtype=torch.uint8, device=GPU)
    with ranks_on_gpu(2) as group:
        group.run("AllReduce", lambda rank: (data[rank], data[rank], c_size_t(count), 1, SUM))
    assert holds(data, 2)


def messages():
    sizes = [1, 5_000_001, 0, 1000] + [3] * 60
    sent = torch.randn(3, 3, sum(sizes), device=GPU)
    received = torch.zeros_like(sent)
    with ranks_on_gpu(3) as group:
        group.wait()
        with nccl.group():
            for rank, (comm, stream) in enumerate(zip(group.comms, group.streams, strict=True)):
                for name, buffers in ("Send", sent), ("Recv", received):
                    for peer in range(3):
                        for part in buffers[rank, peer].split(sizes):
                            getattr(nccl, name)(part, c_size_t(len(part)), F32, peer, comm, stream)
        group.wait()
    assert torch.equal(received, sent.transpose(0, 1))


def several_streams_and_communicators():
    data = torch.ones(2, 2, LARGE, device=GPU)
    with ranks_on_gpu(2) as first, ranks_on_gpu(2) as second:
        first_again = Ranks(nccl, first.comms, GPU)
        first.wait()
        for _ in range(5):
            with nccl.group():
                first.start("AllReduce", in_place(data[0]))
                second.start("AllReduce", in_place(data[1]))
            first_again.start("AllReduce", in_place(data[0]))
        first.wait()
    assert holds(data[0], 2**10) and holds(data[1], 2**5)


def long_group():
    """It has more calls than the GPU's queue holds."""
    data = torch.zeros(2, 2000, device=GPU) + torch.arange(2000, device=GPU)
    with ranks_on_gpu(2) as group:
        group.wait()
        with nccl.group():
            for rank, (comm, stream) in enumerate(zip(group.comms, group.streams, strict=True)):
                for element in data[rank]:
                    nccl.AllReduce(element, element, c_size_t(1), F32, SUM, comm, stream)
        group.wait()
    assert holds(data, 2 * torch.arange(2000, device=GPU))


def mixed_groups():
    """Each group has every collective at many sizes, in a random order."""
    for ranks in 2, 3, 8:
        rng, calls, checks = random.Random(ranks), [], []
        for count in [5, 3001, 600_000, *(rng.randrange(17_000, 100_000) for _ in range(17))]:
            every, size = torch.randint(99, (ranks, ranks, count), device=GPU).float(), c_size_t(count)
            firsts, root = every[:, 0], ranks - 2
            for name, extra, receivers, expected in [
                ("AllReduce", [SUM], slice(None), firsts.sum(0)[None]),
                ("Reduce", [SUM, root], [root], firsts.sum(0)[None]),
                ("Broadcast", [root], slice(None), firsts[root][None]),
                ("ReduceScatter", [SUM], slice(None), every.sum(0)),
                ("AllGather", [], slice(None), firsts.reshape(1, -1)),
                ("AlltoAll", [], slice(None), every.transpose(0, 1).reshape(ranks, -1)),
                ("Gather", [root], [root], firsts.reshape(1, -1)),
                ("Scatter", [root], slice(None), every[root]),
            ]:
                outputs = torch.full((ranks, expected.shape[1] + 1), -1.0, device=GPU)
                calls.append((name, every, outputs, (size, F32, *extra)))
                checks.append((name, outputs, receivers, expected))
        rng.shuffle(calls)
        with ranks_on_gpu(ranks) as group:
            group.wait()
            with nccl.group():
                for name, every, outputs, rest in calls:
                    group.start(name, lambda rank, i=every, o=outputs, rest=rest: (i[rank], o[rank], *rest))
            group.wait()
        for name, outputs, receivers, expected in checks:
            assert holds(outputs[receivers, :-1], expected) and holds(outputs[:, -1], -1), (name, expected.shape)


def groups_of_every_type():
    """Many calls are too short to share, and together they do not fit into the packets."""
    for ranks in 1, 3, 8:
        rng, calls, checks = random.Random(ranks), [], []
        with ranks_on_gpu(ranks) as group:
            doubling = [c_int() for _ in group.comms]
            for operator, comm in zip(doubling, group.comms, strict=True):
                nccl.RedOpCreatePreMulSum(byref(operator), torch.tensor(2.0), F32, 1, comm)
            for _ in range(300):
                count, operator = rng.choice([1, 2, 3, 9, 33, 250, 1001, 40_001]), rng.choice([SUM, MAX, None])
                code = F32 if operator is None else rng.choice([0, 2, 4, 6, F32, 8, 9])
                data = torch.randint(9, (ranks, count + 1), device=GPU).to(TYPES[code])
                sums = data.amax(0) if operator == MAX else data.sum(0) * (2 if operator is None else 1)
                calls.append((data, c_size_t(count), code, doubling if operator is None else [operator] * ranks))
                checks.append((data, sums[:-1], data[:, -1].clone()))
            group.wait()
            with nccl.group():
                for data, *rest, operators in calls:
                    group.start("AllReduce", lambda r, d=data, rest=rest, o=operators: (d[r], d[r], *rest, o[r]))
            group.wait()
        for data, sums, beyond in checks:
            assert holds(data[:, :-1], sums) and holds(data[:, -1], beyond), (ranks, data.dtype, data.shape)


def groups_that_differ():
    """The ranks' counts have the same sum."""
    data = torch.ones(2, 3, LARGE, device=GPU)
    # Where streams wait, long calls run one by one.
    for count in [64] if "RSRUN_GPU_WAIT" in os.environ else [64, LARGE - 16]:
        group = ranks_on_gpu(2)
        group.wait()
        with nccl.group():
            for index, extra in enumerate([-16, 0, 16]):
                group.start("AllReduce", lambda r, i=index, n=count, e=extra: in_place(data[:, i, : n + r * e])(r))
        assert "a group of 3 calls" in await_failure(group.comms[0])[1]
        for comm in group.comms:
            nccl.CommAbort(comm)
        group.wait()
        assert count == 64 or holds(data, 1)
        data.fill_(1)


def streams_of_a_group():
    """A group's calls begin after the work in all of its streams, and each stream goes on after all calls."""
    first, second, seen = (torch.zeros(2, LARGE, device=GPU) for _ in range(3))
    with ranks_on_gpu(2) as group:
        others = Ranks(nccl, group.comms, GPU)
        # A kernel's first launch waits for the whole GPU.
        torch.cuda._sleep(1), seen[0].fill_(0), seen[0].copy_(first[0])
        group.wait()
        for rank in range(2):
            with torch.cuda.stream(torch.cuda.ExternalStream(others.streams[rank].value)):
                torch.cuda._sleep(100_000_000)
                first[rank].fill_(1), second[rank].fill_(2)
        with nccl.group():
            group.start("AllReduce", in_place(first))
            others.start("AllReduce", in_place(second))
        for rank in range(2):
            with torch.cuda.stream(torch.cuda.ExternalStream(group.streams[rank].value)):
                seen[rank].copy_(second[rank])
        group.wait()
    assert holds(first, 2) and holds(seen, 4)


def abort_with_calls_queued():
    """The peer keeps up, so no kernel ever waits long enough to look for an abort."""
    data = torch.zeros(2, 64 << 20, device=GPU)
    for end in nccl.CommAbort, lambda comm: nccl.CommRevoke(comm, 0):
        group = ranks_on_gpu(2)
        group.wait()
        for _ in range(10):
            group.start("AllReduce", in_place(data))
        end(group.comms[0])
        assert torch.cuda.ExternalStream(group.streams[0].value).query()
        nccl.CommAbort(group.comms[1])
        group.wait()


def graphs():
    small, large, passed = (torch.ones(2, count, device=GPU) for count in (SMALL, LARGE, LARGE))
    with ranks_on_gpu(2) as group:
        streams = [torch.cuda.ExternalStream(stream.value) for stream in group.streams]
        captured = [torch.cuda.CUDAGraph() for _ in streams]
        for rank, (comm, stream) in enumerate(zip(group.comms, group.streams, strict=True)):
            with torch.cuda.graph(captured[rank], stream=streams[rank]):
                for tensors in small, small, large:
                    nccl.AllReduce(*in_place(tensors)(rank), comm, stream)
                with nccl.group():
                    nccl.Send(large[rank], c_size_t(LARGE), F32, 1 - rank, comm, stream)
                    nccl.Recv(passed[rank], c_size_t(LARGE), F32, 1 - rank, comm, stream)
        elsewhere = Ranks(nccl, group.comms, GPU)
        group.wait()
        for _ in range(3):
            for graph, stream in zip(captured, streams, strict=True):
                with torch.cuda.stream(stream):
                    graph.replay()
            elsewhere.start("AllReduce", in_place(small))
        group.wait()
    assert holds(small, 2**9) and holds(large, 8) and holds(passed, 8)


def algorithm_files():
    with ranks_on_gpu(int(os.environ["RANKS"])) as group:
        for seed in range(36):
            check_every_collective(group, seed, FILE_COUNTS, in_any_order=True)


def algorithm_files_in_a_group():
    ranks, counts = int(os.environ["RANKS"]), FILE_COUNTS
    with ranks_on_gpu(ranks) as group:
        inputs = [torch.randint(99, (ranks, ranks, count), device=GPU).float() for count in counts]
        sums, swapped = [each[:, 0].clone() for each in inputs], [each.clone() for each in inputs]
        gathered, scattered = [each.clone() for each in inputs], [each.clone() for each in inputs]
        halving = [c_int() for _ in group.comms]
        for operator, comm in zip(halving, group.comms, strict=True):
            nccl.RedOpCreatePreMulSum(byref(operator), torch.tensor(0.5), F32, 1, comm)
        group.wait()
        with nccl.group():
            for count, total, blocks, rows in zip(counts, sums, swapped, gathered, strict=True):
                group.start("AllReduce", lambda rank, total=total: in_place(total, halving[rank])(rank))
                group.start("AlltoAll", lambda rank, b=blocks, n=count: (b[rank], b[rank], c_size_t(n), F32))
                group.start("AllGather", lambda rank, b=rows, n=count: (b[rank, rank], b[rank], c_size_t(n), F32))
            for count, b in zip(counts, scattered, strict=True):
                group.start("ReduceScatter", lambda rank, b=b, n=count: (b[rank], b[rank, rank], c_size_t(n), F32, 0))
        group.wait()
        for each, total, blocks, rows, parts in zip(inputs, sums, swapped, gathered, scattered, strict=True):
            assert torch.equal(parts.diagonal().T, each.sum(0))
            assert holds(rows, each.diagonal().T)
            assert holds(total, each[:, 0].sum(0) / 2) and torch.equal(blocks, each.transpose(0, 1))


def late_rank():
    """Rank 2 comes 20 ms late to a small call and a large one, which are replayed five times."""
    small, large = torch.ones(3, SMALL, device=GPU), torch.ones(3, LARGE, device=GPU)
    with ranks_on_gpu(3) as group:
        streams = [torch.cuda.ExternalStream(stream.value) for stream in group.streams]
        for tensors in small, large:
            graphs = [torch.cuda.CUDAGraph() for _ in streams]
            for rank, comm in enumerate(group.comms):
                with torch.cuda.graph(graphs[rank], stream=streams[rank]):
                    nccl.AllReduce(*in_place(tensors)(rank), comm, group.streams[rank])
            for _ in range(5):
                print("launched", time.time_ns())
                for rank, stream in enumerate(streams):
                    time.sleep(0.02 if rank == 2 else 0)
                    with torch.cuda.stream(stream):
                        graphs[rank].replay()
                group.wait()
                print("finished", time.time_ns())
        with nccl.group():
            nccl.Send(small[0], c_size_t(SMALL), F32, 1, group.comms[0], group.streams[0])
            nccl.Recv(small[1], c_size_t(SMALL), F32, 0, group.comms[1], group.streams[1])
        group.wait()


def life_cycle():
    check_split_shrink_and_grow(nccl, GPU)
    nccl.CommInitAll(comms := (c_void_p * 2)(), 2, (c_int * 2)(0, 0))
    with Ranks(nccl, [c_void_p(comm) for comm in comms], GPU) as group:
        assert group.gathered([1, 2]) == [[1, 2]] * 2
        nccl.CommMemStats(group.comms[0], 3, byref(total := c_uint64()))
        assert 0 < total.value < 80 << 20


def abort():
    data = torch.ones(LARGE, device=GPU)
    for name, arguments in [
        ("AllReduce", (data, data, c_size_t(SMALL), F32, SUM)),
        ("AllReduce", (data, data, c_size_t(LARGE), F32, SUM)),
        ("Recv", (data, c_size_t(LARGE), F32, 1)),
    ]:
        group = ranks_on_gpu(2)
        for _ in range(20):
            getattr(nccl, name)(*arguments, group.comms[0], group.streams[0])
        assert not torch.cuda.ExternalStream(group.streams[0].value).query()
        (timer := threading.Timer(0.2, nccl.CommAbort, [group.comms[0]])).start()
        torch.cuda.synchronize()
        timer.join()
        assert holds(data, 1)
        # The peer comes late, and finds nobody.
        nccl.Recv(data, c_size_t(SMALL), F32, 0, group.comms[1], group.streams[1])
        code, text = await_failure(group.comms[1])
        assert code == REMOTE_ERROR and "rank 0 closed its connection" in text, text
        nccl.CommAbort(group.comms[1])
        torch.cuda.synchronize()


def mismatches():
    data = torch.ones(2, LARGE, device=GPU)
    for counts, codes, shown in [
        ((SMALL, SMALL), (F32, 2), "AllReduce of 1001 i32"),
        ((SMALL, LARGE), (F32, F32), "AllReduce of 3000001 f32"),
        ((LARGE - 1, LARGE), (F32, F32), "AllReduce of 3000001 f32"),
        ((LARGE, LARGE - 1), (F32, F32), "AllReduce of 3000000 f32"),
    ]:
        group = ranks_on_gpu(2)
        group.start(
            "AllReduce", lambda rank, n=counts, t=codes: (data[rank], data[rank], c_size_t(n[rank]), t[rank], SUM)
        )
        code, text = await_failure(group.comms[0])
        assert code == INVALID_USAGE and f"but rank 1 is in {shown}" in text, text
        # Nothing that follows in the stream may see the output.
        assert not torch.cuda.ExternalStream(group.streams[0].value).query()
        for comm in group.comms:
            nccl.CommAbort(comm)
        group.wait()


def reset():
    """PyTorch does not survive a reset of the device, so this uses the runtime alone, and comes last."""
    runtime, count = CDLL(f"libcudart.so.{torch.version.cuda.partition('.')[0]}"), c_size_t(SMALL)
    for comm in nccl.communicators(2):
        nccl.CommMemStats(comm, 3, byref(total := c_uint64()))
        nccl.CommDestroy(comm)
    for resets, ending in enumerate([nccl.CommDestroy, nccl.CommAbort, nccl.CommDestroy]):
        assert runtime.cudaDeviceReset() == runtime.cudaSetDevice(0) == 0
        # More each time, and of the sizes that a communicator takes, so that they get the last one's addresses.
        sizes, streams = [4 * SMALL] * 2 + [784, total.value] * 4 * resets, [c_void_p(), c_void_p()]
        buffers, data = [c_void_p() for _ in sizes], torch.ones(SMALL)
        assert not any(runtime.cudaMalloc(byref(b), c_size_t(size)) for b, size in zip(buffers, sizes, strict=True))
        assert not any(runtime.cudaStreamCreateWithFlags(byref(stream), 1) for stream in streams)
        assert not any(runtime.cudaMemcpy(b, c_void_p(data.data_ptr()), c_size_t(4 * SMALL), 4) for b in buffers[:2])
        comms = nccl.communicators(2)
        with nccl.group():
            for buffer, comm, stream in zip(buffers[:2], comms, streams, strict=True):
                nccl.AllReduce(buffer, buffer, count, F32, SUM, comm, stream)
        assert runtime.cudaDeviceSynchronize() == 0
        assert runtime.cudaMemcpy(c_void_p(data.data_ptr()), buffers[0], c_size_t(4 * SMALL), 4) == 0
        assert holds(data, 2) and not any(map(runtime.cudaFree, buffers))
        for comm in comms:
            ending(comm)


torch.cuda.init()
for case in sys.argv[1:]:
    globals()[case]()
print("checked")
