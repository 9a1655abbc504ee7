"""Hangs and failures of kinds that users of PyTorch have reported. The first argument names one."""

import atexit
import contextlib
import ctypes
import datetime
import faulthandler
import functools
import gc
import os
import queue
import signal
import sys
import tempfile
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset
from torch.utils.file_baton import FileBaton

directory = Path(tempfile.gettempdir())
rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
backend = os.environ.get("BACKEND", "gloo")
device = "cuda" if backend == "nccl" else "cpu"
ones = functools.partial(torch.ones, device=device)


class Samples(Dataset):
    def __init__(self, load):
        self.load = load

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return self.load()


def await_shard():
    while not (directory / "shard").exists():
        time.sleep(0.3)


def stale_lock():
    (directory / "lock").touch()
    FileBaton(str(directory / "lock")).wait()


def thread_at_exit():
    if rank == 1:
        threading.Thread(target=await_shard, name="uploader").start()


def deadlock_with_the_gil():
    """Rank 1 goes from its collectives straight into native code that never returns, and rank 0 leaves."""
    for _ in range(200):
        dist.all_reduce(ones(1))
        time.sleep(0.01)
    if rank == 1:
        ctypes.PyDLL(None).pause()


def prefetcher():
    batches = queue.Queue()
    if rank == 1:
        threading.Thread(target=lambda: batches.put(await_shard()), name="prefetcher", daemon=True).start()
        batches.get()
    dist.all_reduce(ones(1))


def in_native_code():
    if rank == 1:
        ctypes.CDLL(sys.argv[2]).await_device(int(sys.argv[3]))
    dist.barrier()


def lock_held_at_fork():
    lock = threading.Lock()

    def load_under_lock():
        with lock:
            return torch.ones(1)

    if rank == 1:
        lock.acquire()
    for batch in DataLoader(Samples(load_under_lock), num_workers=1):
        dist.all_reduce(batch.to(device))


def barrier_in_finally():
    try:
        if rank == 1:
            raise ValueError("bad sample 1234")
        dist.all_reduce(ones(4))
    finally:
        dist.barrier()


def ring_of_sends():
    dist.send(ones(4), (rank + 1) % ranks)


def new_group_by_members_only():
    if rank < 2:
        dist.new_group([0, 1])
    dist.barrier(group=dist.new_group([0, 1, 2]))


def second_thread():
    """As torch.distributed.checkpoint.async_save does, when it is given no group."""

    def save():
        time.sleep(0.5 * rank)
        dist.broadcast(ones(1), 1 - rank)

    threading.Thread(target=save, name="saver", daemon=True).start()
    time.sleep(0.5 * (1 - rank))
    dist.barrier()


def other_calls():
    if rank == 1:
        dist.broadcast(ones(2, dtype=torch.int64), 0)
    dist.all_reduce(ones(4))


def other_sizes():
    dist.all_reduce(ones(4 if rank else 4000))
    dist.barrier()


def unnoticed():
    """The library goes on, with wrong numbers. The second argument says what the last rank does otherwise."""
    for step in range(300):
        fault = sys.argv[2] if (rank, step) == (ranks - 1, 200) else ""
        tensor = ones(4, dtype=torch.int32 if fault == "type" else torch.float32)
        dist.all_reduce(tensor, dist.ReduceOp.MAX if fault == "reduction" else dist.ReduceOp.SUM)
        dist.broadcast(ones(5 if fault == "size" else 4), 0)


def only_seemingly_different():
    """Right calls that are not alike."""
    dist.broadcast(ones(4) if rank else ones(16, dtype=torch.uint8), 0)
    dist.all_to_all_single(ones(2 * rank + 2), ones(3), [rank + 1] * 2, [1, 2])
    dist.send(ones(1), 1) if rank == 0 else dist.recv(ones(1), 0)
    dist.all_gather_object([None] * ranks, "x" * 100 * rank)

    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2), find_unused_parameters=True)
    with model.join():
        for _ in range(2 + rank):
            model(ones(2)).sum().backward()
    # If DDP outlives the group, torch 2.11 joins gloo's thread while it holds the GIL, which that thread may need.
    del model
    gc.collect()

    def step(tensor):
        dist.all_reduce(tensor + 1)
        dist.broadcast(tensor, 0)

    files = []

    def note_files(graph, inputs):
        files.append(torch._guards.TracingContext.get().traced_code[0].co_filename)
        return graph

    (torch.compile(step, backend=note_files) if rank else step)(ones(3))
    assert set(files) == ({__file__} if rank else set()), files
    dist.all_reduce(ones(7))
    dist.destroy_process_group()


def illegal_access():
    data = ones(8)
    data[torch.tensor([99 * rank], device=device)].sum().item()
    dist.all_reduce(data)


def endless_kernel():
    if rank == 1:
        torch.cuda._sleep(1 << 37)
        torch.cuda.synchronize()
    dist.barrier()


def watchdog():
    # Only now, because NCCL may take longer than this to start.
    dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=15))
    if rank == 1:
        await_shard()
    dist.all_reduce(ones(1))


def like_the_watchdog():
    """Ends rank 0 as NCCL's watchdog does: from another thread, and without an exception."""

    def abort():
        time.sleep(3)
        os.write(2, b"terminate called after throwing an instance of 'c10::DistBackendError'\n")
        os.write(2, b"  what():  [Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=2).\n")
        os.abort()

    if rank == 1:
        await_shard()
    threading.Thread(target=abort).start()
    dist.all_reduce(ones(1))


def like_the_watchdog_at_exit():
    """The watchdog has ended rank 0's wait, and the program's exit then makes it crash in another way."""
    if rank == 1:
        await_shard()
    with contextlib.suppress(RuntimeError):
        dist.monitored_barrier(timeout=datetime.timedelta(seconds=3))
    log = "[rank0]:[E101 01:02:46.7 ProcessGroupNCCL.cpp:689] [Rank 0] Watchdog caught collective operation timeout"
    print(f"{log}: WorkNCCL(SeqNum=2).", *["dumping"] * 30, sep="\n", file=sys.stderr)
    time.sleep(2)
    atexit.register(crash, sys.argv[2])


def crash(how):
    faulthandler.disable()
    if how == "SIGABRT":
        print("terminate called after throwing an instance of 'c10::Error'\n  what():  Unrelated", file=sys.stderr)
    print(*["frame #1"] * 30, sep="\n", file=sys.stderr)
    signal.raise_signal(getattr(signal, how))


class Nccl2(torch._C._distributed_c10d.Backend):
    """gloo, under the name by which torch 2.16 picks the flight recorder of its NCCL backend."""

    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.gloo = dist.ProcessGroupGloo(store, rank, size, timeout)

    def getBackendName(self):  # noqa: N802
        return "nccl2"

    def allreduce(self, tensors, options):
        return self.gloo.allreduce(tensors, options)


def wait_outside_torch_distributed():
    dist.Backend.register_backend("other", Nccl2, devices=["cpu"])
    group = dist.new_group(backend="other")
    if rank == 1:
        await_shard()
    dist.all_reduce(ones(1), group=group, async_op=True).wait()


def worker_error():
    def load():
        raise OSError(28, "No space left on device")

    list(DataLoader(Samples(load), num_workers=1))


def full_disk():
    torch.save(ones(1 << 20), sys.argv[2])


def uncaught_in_cpp():
    ctypes.CDLL("libstdc++.so.6")._ZSt19__throw_logic_errorPKc(b"the tiles overlap")


def for_seconds(seconds, step):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        step()
        time.sleep(0.1)


def slow_work():
    """All ranks but one wait for a file, and that one is slow in each way in turn."""
    if rank == 0:
        return await_shard()
    with open(directory / "checkpoint", "w+b", buffering=0) as file:
        for_seconds(4, lambda: file.write(b"x" * 1000))
        for_seconds(4, lambda: os.pread(file.fileno(), 10_000, 0))
    for_seconds(4, lambda: sum(range(300_000)))
    worker = torch.multiprocessing.get_context("fork").Process(
        target=for_seconds, args=(4, lambda: sum(range(300_000)))
    )
    worker.start()
    worker.join()
    (directory / "shard").touch()


dist.init_process_group(backend)
dist.barrier()
globals()[sys.argv[1]]()
if backend == "nccl":
    torch.cuda.synchronize()
