"""NCCL's ABI on host memory, through the entry points that PyTorch calls. Ranks are threads."""

import contextlib
import json
import os
import resource
import socket
import struct
import threading
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from pathlib import Path

import pytest
import torch
from harness import rsrun, shell, wait_until
from nccl_binding import (
    F32,
    IN_PROGRESS,
    SUM,
    TYPES,
    Nccl,
    Ranks,
    UniqueId,
    check_every_collective,
    check_split_shrink_and_grow,
    config,
    reduced,
)


@pytest.fixture(scope="module")
def nccl():
    bundle = rsrun(*shell("echo ${PYTHONPATH%%:*}")).stdout.strip()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        patch.setenv("RSRUN_COMM", "bundled")
        torch.set_num_threads(1)
        yield Nccl(Path(bundle) / "_rsrun/nccl/libnccl.so.2")


@pytest.mark.parametrize("seed", range(48))
def test_random_collectives(nccl, seed):
    with Ranks(nccl, nccl.communicators(seed % 5 + 1)) as group:
        check_every_collective(group, seed, [0, 1, 7, 1000, 70_001, 150_001])


@pytest.mark.parametrize("code", [10, 11])
def test_every_sum_of_two_fp8_values(nccl, code):
    every = torch.arange(256, dtype=torch.uint8)
    inputs = torch.cartesian_prod(every, every).T.contiguous().view(TYPES[code])

    def work(rank, comm):
        nccl.AllReduce(inputs[rank], output := torch.empty_like(inputs[0]), c_size_t(1 << 16), code, SUM, comm, None)
        return output.float()

    torch.testing.assert_close(nccl.on_ranks(2, work)[0], reduced(inputs, SUM).float(), rtol=0, atol=0, equal_nan=True)


def test_a_factor_is_kept_although_its_operator_is_destroyed_before_the_group_ends(nccl):
    def work(rank, comm):
        data, operator = torch.ones(5), c_int()
        nccl.GroupStart()
        nccl.RedOpCreatePreMulSum(byref(operator), torch.tensor(rank + 2.0), F32, 1, comm)
        nccl.AllReduce(data, data, c_size_t(5), F32, operator, comm, None)
        nccl.RedOpDestroy(operator, comm)
        nccl.GroupEnd()
        return data.tolist()

    assert nccl.on_ranks(3, work) == [[9.0] * 5] * 3


def test_grouped_sends_and_receives_progress_together(nccl):
    count = 5_000_000

    def work(rank, comm):
        sent, received = torch.full((count,), float(rank)), torch.empty(3, count)
        nccl.GroupStart()
        for peer in range(3):
            nccl.Send(sent, c_size_t(count), F32, peer, comm, None)
            nccl.Recv(received[peer], c_size_t(count), F32, peer, comm, None)
        nccl.GroupEnd()
        return [*received.amin(1), *received.amax(1)]

    assert nccl.on_ranks(3, work) == [[0, 1, 2] * 2] * 3


def test_split_orders_by_key_and_leaves_out_the_colourless(nccl):
    def work(rank, comm):
        nccl.CommSplit(comm, [0, 1, 0, -1, 1][rank], -rank, byref(child := c_void_p()), None)
        if not child:
            return None
        nccl.AllGather(torch.tensor(float(rank)), members := torch.empty(2), c_size_t(1), F32, child, None)
        nccl.CommDestroy(child)
        return members.tolist()

    assert nccl.on_ranks(5, work) == [[2, 0], [4, 1], [2, 0], None, [4, 1]]


def test_split_shrink_and_grow(nccl):
    check_split_shrink_and_grow(nccl, "cpu")


def test_a_communicator_that_does_not_block_is_polled_and_can_be_aborted_while_it_is_made(nccl):
    unique_id, comms = nccl.unique_id(), [c_void_p(), c_void_p()]
    assert nccl.CommInitRankConfig(byref(comms[0]), 2, unique_id, 0, config(blocking=0, size=80)) == IN_PROGRESS
    assert nccl.number("CommGetAsyncError", comms[0]) == IN_PROGRESS
    nccl.CommInitRankConfig(byref(comms[1]), 2, unique_id, 1, config(blocking=0))
    wait_until(lambda: not any(nccl.number("CommGetAsyncError", comm) for comm in comms), "both are made")
    with Ranks(nccl, comms) as group:
        assert group.gathered([1, 2]) == [[1, 2]] * 2

    nccl.CommInitRankConfig(byref(lonely := c_void_p()), 2, nccl.unique_id(), 0, config(blocking=0))
    nccl.CommAbort(lonely)
    with pytest.raises(RuntimeError, match="aborted"):
        nccl.number("CommCount", lonely)


def test_the_calls_of_torch_2_16_in_its_order(nccl):
    """It registers segments, configures each call, revokes to reconfigure, and destroys without finalizing."""
    ids = (UniqueId * 2)(nccl.unique_id(), nccl.unique_id())
    per_call = struct.pack("<QII", 72, 0xCAFEBEEF, 23203).ljust(72, b"\0")
    comms, survivors, data = [c_void_p(), c_void_p()], [c_void_p(), c_void_p()], torch.ones(2, 4)
    nccl.GetVersion(byref(version := c_int()))
    assert version.value >= 23100
    with nccl.group():
        for rank, comm in enumerate(comms):
            nccl.CommInitRankScalable(byref(comm), 2, rank, 2, ids, config(blocking=1))
    registrations = [c_void_p(), c_void_p()]
    with nccl.group():
        for rank, comm in enumerate(comms):
            nccl.CommRegister(comm, data[rank], c_size_t(16), byref(registrations[rank]))
            nccl.AllReduceConfig(data[rank], data[rank], c_size_t(4), F32, SUM, comm, None, per_call)
    assert data.tolist() == [[2] * 4] * 2
    for comm, registration in zip(comms, registrations, strict=True):
        assert nccl.number("CommGetAsyncError", comm) == 0
        nccl.CommSuspend(comm, 1)
        nccl.CommMemStats(comm, 0, byref(c_uint64()))
        nccl.CommResume(comm)
        nccl.CommRevoke(comm, 0)
        nccl.CommDeregister(comm, registration)
    with pytest.raises(RuntimeError, match="revoked"):
        nccl.AllReduce(data, data, c_size_t(4), F32, SUM, comms[0], None)
    with nccl.group():
        for comm, survivor in zip(comms, survivors, strict=True):
            nccl.CommShrink(comm, None, 0, byref(survivor), config(), 1)
    with Ranks(nccl, comms), Ranks(nccl, survivors) as group:
        assert group.gathered([1, 2]) == [[1, 2]] * 2


def test_abort_ends_a_wait_and_the_peer_is_told_who_left(nccl):
    comms, data = nccl.communicators(2), torch.ones(1)
    threading.Timer(0.2, nccl.CommAbort, [comms[0]]).start()
    with pytest.raises(RuntimeError, match="aborted"):
        nccl.Recv(data, c_size_t(1), F32, 1, comms[0], None)
    with pytest.raises(RuntimeError, match="rank 0 closed its connection"):
        nccl.AllReduce(data, data, c_size_t(1), F32, SUM, comms[1], None)
    nccl.CommGetAsyncError(comms[1], byref(state := c_int()))
    assert state.value == 6
    nccl.CommAbort(comms[1])


def test_bad_arguments_are_errors_that_leave_the_communicator_usable(nccl):
    (comm,), data, one = nccl.communicators(1), torch.ones(2), c_size_t(1)
    for call, named in [
        (lambda: nccl.AllReduce(data, data, one, 99, SUM, comm, None), "data type 99"),
        (lambda: nccl.AllReduce(data, data, one, F32, 77, comm, None), "operator 77"),
        (lambda: nccl.AllReduce(None, data, one, F32, SUM, comm, None), "null"),
        (lambda: nccl.AllReduce(data, data, c_size_t(-1), F32, SUM, comm, None), "count"),
        (lambda: nccl.AllReduce(data, data, one, F32, SUM, None, None), "communicator"),
        (lambda: nccl.Bcast(data, one, F32, 1, comm, None), "root 1"),
        (lambda: nccl.Send(data, one, F32, 0, comm, None), "oneself"),
        (lambda: nccl.GroupEnd(), "without ncclGroupStart"),
        (lambda: nccl.CommInitRank(byref(c_void_p()), 1, UniqueId(), 0), "unique id"),
        (lambda: nccl.CommSplit(comm, 0, 0, byref(c_void_p()), bytes(120)), "initializer"),
        (lambda: nccl.CommShrink(comm, byref(c_int(0)), 1, byref(c_void_p()), None, 0), "rank 0 is excluded"),
    ]:
        with pytest.raises(RuntimeError, match=named):
            call()
    nccl.AllReduce(data, data, one, F32, SUM, comm, None)
    nccl.CommDestroy(comm)


def test_a_bad_call_fails_its_whole_group(nccl):
    (comm,), source, result, one = nccl.communicators(1), torch.ones(1), torch.zeros(1), c_size_t(1)
    for bad, named in [((one, 99, 0), "data type 99"), ((one, F32, 1), "root 1")]:
        nccl.GroupStart()
        nccl.AllReduce(source, result, one, F32, SUM, comm, None)
        for call in lambda bad=bad: nccl.Bcast(source, *bad, comm, None), nccl.GroupEnd:
            with pytest.raises(RuntimeError, match=named):
                call()
        assert result.item() == 0
    nccl.AllReduce(source, result, one, F32, SUM, comm, None)
    assert result.item() == 1


def test_calls_that_only_move_bytes_need_only_equal_sizes(nccl):
    def work(rank, comm):
        own, gathered = torch.full((4,), rank + 1.0), torch.zeros(8)
        amount = (c_size_t(16), TYPES.index(torch.uint8)) if rank else (c_size_t(4), F32)
        nccl.AllGather(own, gathered, *amount, comm, None)
        nccl.Bcast(own, *amount, 1, comm, None)
        return [*gathered.tolist(), *own.tolist()]

    assert nccl.on_ranks(2, work) == [[1] * 4 + [2] * 8] * 2


def test_a_low_soft_limit_on_descriptors_does_not_limit_communicators(nccl):
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (len(os.listdir("/proc/self/fd")) + 20, hard))
    with contextlib.ExitStack() as stack:
        groups = [stack.enter_context(Ranks(nccl, nccl.communicators(4))) for _ in range(5)]
        assert all(group.gathered([1, 2, 3, 4]) == [[1, 2, 3, 4]] * 4 for group in groups)


def test_strangers_at_the_meeting_point_harm_nothing(nccl):
    unique_id = nccl.unique_id()
    host, port = json.loads(unique_id.data)["root"].split(":")
    with socket.create_connection((host, port)), socket.create_connection((host, port)) as noisy:
        noisy.sendall(b"x" * 1000)
        comms = nccl.communicators(2, unique_id)
    nccl.CommCount(comms[1], byref(count := c_int()))
    assert count.value == 2
