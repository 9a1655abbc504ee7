"""Starts its own two workers, which meet on the port given."""

import os
import sys

import torch.distributed as dist
import torch.multiprocessing as mp


def work(rank):
    os.environ["MASTER_PORT"] = str(int(sys.argv[1]) + int(os.environ["RANK"]))
    dist.init_process_group("gloo", rank=rank, world_size=2)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    mp.start_processes(work, nprocs=2, start_method=sys.argv[2])
