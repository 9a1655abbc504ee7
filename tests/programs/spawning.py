"""Starts two processes that form a group. The second never comes to the barrier."""

import os
import time

import torch.distributed as dist
import torch.multiprocessing


def load_forever():
    time.sleep(1000)


def work(rank):
    dist.init_process_group("gloo", f"file://{os.environ['TMPDIR']}/store", rank=rank, world_size=2)
    if rank == 1:
        load_forever()
    dist.barrier()


if __name__ == "__main__":
    torch.multiprocessing.spawn(work, nprocs=2)
