"""Trains until the file that the first argument names exists. Rank 0 first works alone for as many seconds as the
second says."""

import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
model = torch.nn.Linear(64, 64)
dist.barrier()
if dist.get_rank() == 0:
    time.sleep(float(sys.argv[2]))
dist.barrier()
print("training", flush=True)
has_ended = torch.zeros(1)
while not has_ended:
    model.zero_grad()
    model(torch.full((1, 64), dist.get_rank() + 1.0)).sum().backward()
    dist.all_reduce(model.weight.grad)
    assert model.weight.grad.eq(sum(range(dist.get_world_size() + 1))).all()
    has_ended.fill_(Path(sys.argv[1]).exists())
    dist.all_reduce(has_ended)
dist.destroy_process_group()
