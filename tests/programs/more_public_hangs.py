"""More hangs that have been reported in public, rebuilt on gloo. The first argument names one."""

import ctypes
import os
import queue
import subprocess
import sys
import threading

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

rank = int(os.environ["RANK"])


def model():
    return DistributedDataParallel(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.BatchNorm1d(4)))


def early_stopping():
    """pytorch/pytorch#134920: each rank decides by its own loss, and rank 0 then shows a plot."""
    network = model()
    for epoch in range(4):
        network(torch.randn(2, 4)).sum().backward()
        if (rank, epoch) == (0, 1):
            break
    show_plot()


def show_plot():
    threading.Event().wait()


def validation_on_one_rank():
    """pytorch/pytorch#54059: DDP's forward pass broadcasts the buffers."""
    network = model()
    network(torch.randn(2, 4)).sum().backward()
    if rank == 0:
        network(torch.randn(2, 4))
    dist.barrier()


def login_prompt():
    """s-JoL/Open-Llama#47: a logger holds rank 0 up before the groups are made."""
    if rank == 0:
        os.read(os.pipe()[0], 1)
    dist.new_group([0, 1])


def callback_on_rank_0():
    """Lightning-AI/pytorch-lightning#8394: a callback that only rank 0 runs asks for a shared value."""
    if rank == 0:
        dist.broadcast_object_list(["logs"])
    model()


def openmp_after_fork():
    """pytorch/pytorch#50669: the child waits for threads that the fork has not copied."""
    torch.set_num_threads(2)

    def copy_weights():
        torch.ones(1 << 22).clone()

    copy_weights()
    child = torch.multiprocessing.get_context("fork").Process(target=copy_weights)
    child.start()
    child.join()


def native_lock_at_fork():
    """pytorch/pytorch#75147: a worker inherits a native mutex that is locked."""
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)

    def decode(batch):
        libc.pthread_mutex_lock(mutex)

    if rank == 1:
        libc.pthread_mutex_lock(mutex)
    next(iter(DataLoader([0], num_workers=1, collate_fn=decode)))
    dist.barrier()


def unfinished_line():
    """mlcommons/storage#391: a child's progress bar has no line end."""
    if rank == 1:
        subprocess.Popen("printf 50%%; exec sleep 1000", shell=True, stdout=subprocess.PIPE).stdout.readline()
    dist.barrier()


def dead_thread():
    """vacancy/Synchronized-BatchNorm-PyTorch#46: a thread runs out of memory, and its peer waits for its result."""

    def replica():
        raise MemoryError("cannot allocate 2 GiB")

    if rank == 1:
        threading.Thread(target=replica, name="replica").start()
        queue.Queue().get()
    dist.barrier()


def validation_in_wrapper():
    """LibreYOLO/libreyolo#594: the others wait for rank 0's result, while that is in DDP's collectives."""
    network = model()
    network(torch.randn(2, 4)).sum().backward()
    if rank == 0:
        network(torch.randn(2, 4)).sum().backward()
    dist.broadcast(torch.ones(1000), 1)
    dist.barrier()


def fork_under_cache_lock():
    """pytorch/pytorch#25158: a child inherits a Python lock that another thread has held."""
    lock = threading.Lock()

    def look_up():
        lock.acquire()

    if rank == 1:
        lock.acquire()
        child = torch.multiprocessing.get_context("fork").Process(target=look_up)
        child.start()
        child.join()
    dist.barrier()


dist.init_process_group("gloo")
dist.barrier()
globals()[sys.argv[1]]()
