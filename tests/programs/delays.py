"""Spends 60 s on starting, 40 s on training, 40 s on a straggler, 60 s in a hang and 40 s on a restart."""

import os
import time

import torch
import torch.distributed as dist

rank, is_restart = int(os.environ["RANK"]), os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"


def train(seconds, delay=0.0):
    for _ in range(seconds * 5):
        time.sleep(0.2 + delay * rank)
        dist.all_reduce(torch.ones(1))


if rank == 1:
    time.sleep(40 if is_restart else float(os.environ["LAUNCHED"]) + 60 - time.time())
dist.init_process_group("gloo")
train(10)
if not is_restart:
    train(10, delay=0.8)
    train(10)
    time.sleep(1000 * rank)
    dist.barrier()
