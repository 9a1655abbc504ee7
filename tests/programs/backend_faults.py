"""What the "rsrun" backend does when ranks are late, dead or wrong. Each case prints its name and its outcome."""

import contextlib
import os
import re
import signal
import sys
import threading
import time
from datetime import timedelta

import torch
import torch.distributed as dist
from forked_ranks import on_ranks

SHORT = timedelta(seconds=0.2)


def case(ranks, codes=None):
    def run(work):
        print(work.__name__, "passed" if on_ranks(ranks, work) == (codes or [0] * ranks) else "failed", flush=True)

    return run


@contextlib.contextmanager
def raises(pattern, kind=RuntimeError):
    try:
        yield
    except kind as error:
        assert re.search(pattern, str(error)), error
    else:
        raise AssertionError(f"no error like {pattern}")


def progress_of(group):
    return sys.modules["_rsrun.backend.process_group"].progress_of(group)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


@case(2)
def different_calls(rank):
    groups = [dist.new_group() for _ in range(3)]
    with raises(r"AllReduce of 4 .32 by Sum, but rank . is in call 1, AllReduce of 4 .32 by Sum"):
        dist.all_reduce(torch.ones(4, dtype=[torch.float32, torch.int32][rank]), group=groups[0])
    with raises(r"AllReduce by B\w+, but rank . is in AllReduce by B\w+"):
        dist.all_reduce(torch.tensor([1]), [dist.ReduceOp.BOR, dist.ReduceOp.BAND][rank], groups[1])
    model = torch.nn.Linear(2, 2)
    with raises(r"Broadcast \{ root: . \} of 4 f32, but"):
        dist.broadcast(model.weight, rank, groups[2], async_op=True).get_future().wait()
    dist.destroy_process_group()


@case(2)
def bad_arguments(rank):
    for pattern, call in {
        "cannot reduce torch.float32 by BXOR": lambda: dist.all_reduce(torch.ones(1), dist.ReduceOp.BXOR),
        "5 elements of torch.float32 are not 2 blocks": lambda: dist.all_gather_into_tensor(
            torch.ones(5), torch.ones(2)
        ),
        "list of 1 tensors": lambda: dist.all_gather([torch.ones(1)], torch.ones(1)),
        "3 rows cannot be split": lambda: dist.all_to_all_single(torch.ones(3), torch.ones(3)),
        "sparse tensors by MAX": lambda: dist.all_reduce(torch.ones(1).to_sparse(), dist.ReduceOp.MAX),
    }.items():
        with raises(pattern, ValueError):
            call()
    dist.barrier()


@case(2)
def overlap(rank):
    """Rank 1 joins the call only after rank 0 has gone on, and rank 0's half needs no wait to finish."""
    tensor, signals = torch.ones(500_000), dist.new_group()
    if rank == 0:
        work = dist.all_reduce(tensor, async_op=True)
        assert not work.is_completed() and progress_of(dist.group.WORLD) == (1, 0, "all_reduce")
        with raises("timed out after 0.2s waiting for all_reduce"):
            work.wait(SHORT)
        dist.barrier(signals)
        wait_until(work.is_completed)
    else:
        dist.barrier(signals)
        dist.all_reduce(tensor)
    assert tensor.eq(2).all() and progress_of(dist.group.WORLD) == (1, 1, "")
    assert progress_of(dist.new_group(backend="gloo")) is None
    dist.barrier()


@case(2)
def timeouts(rank):
    groups = [dist.new_group() for _ in range(2)]
    if rank == 0:
        for group in groups:
            group.set_timeout(SHORT)
        with raises("timed out after 200ms waiting for rank 1 in call 1, Barrier"):
            dist.barrier(groups[0])
        with raises("timed out after 0.2s waiting for recv from rank 1"):
            dist.recv(torch.ones(1), 1, groups[1])
    dist.barrier()


@case(4, codes=[0, 0, -signal.SIGKILL, 0])
def killed_rank_with_a_worker(rank):
    """The worker outlives all ranks, so they cannot learn of the death from its end."""
    tensor, parent = torch.ones(1_000_000), os.getppid()
    dist.all_reduce(tensor)
    if rank == 2:
        with open(f"/proc/{parent}/task/{parent}/children") as children:
            ranks = children.read().split()
        if os.fork() == 0:
            wait_until(lambda: not any(os.path.exists(f"/proc/{pid}") for pid in ranks))
            os._exit(0)
        threading.Timer(0.05, os.kill, [os.getpid(), signal.SIGKILL]).start()
    with raises("rank 2 closed its connection"):
        while True:
            dist.all_reduce(tensor)


@case(2)
def call_that_nobody_waits_for(rank):
    if rank == 0:
        dist.all_reduce(torch.ones(1), async_op=True)
        with raises("rank 1 closed its connection after 0 calls, but rank 0 is in call 1"):
            dist.destroy_process_group()
    else:
        dist.destroy_process_group()


@case(2)
def call_from_a_forked_child(rank):
    dist.barrier()
    if (child := os.fork()) == 0:
        with raises("belongs to the process that this one was forked from"):
            dist.barrier(async_op=rank == 1).wait()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    dist.barrier()


@case(3)
def receive_that_is_left_open(rank):
    works = [dist.irecv(torch.ones(1), (rank + 1) % 3), dist.irecv(torch.ones(1), tag=1)]
    dist.barrier()
    if rank == 1:
        wait_until(works[0].is_completed)
    dist.destroy_process_group()
    with raises("rank . closed its connection|has been destroyed"):
        works[0].wait()


@case(2)
def nothing_left_after_destroy(rank):
    def held():
        with open("/proc/self/maps") as maps:
            return (
                len(os.listdir("/proc/self/fd")),
                len(os.listdir("/proc/self/task")),
                maps.read().count("memfd:rsrun"),
            )

    def use(group):
        dist.all_reduce(torch.ones(1), group=group, async_op=True).wait()
        (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank, group)
        dist.barrier()

    dist.barrier()
    descriptors, threads, mappings = held()
    # One connection of the default group may still be waiting to be accepted.
    before = descriptors + 1, threads, mappings
    for _ in range(3):
        use(group := dist.new_group())
        assert held()[2] > before[2]
        dist.destroy_process_group(group)
    wait_until(lambda: all(now <= then for now, then in zip(held(), before, strict=True)))
    dist.barrier()
