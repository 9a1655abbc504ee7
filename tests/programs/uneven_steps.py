"""Trains a layer of 4 MiB by hand, which needs less imported than DDP. One rank may be slow to load its data."""

import argparse
import time

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("--steps", type=int, default=40)
parser.add_argument("--late-rank", type=int)
parser.add_argument("--delay", type=float, default=0.05, help="in seconds")
options = parser.parse_args()

dist.init_process_group("gloo")
layer = torch.nn.Linear(1024, 1024)
dist.broadcast(layer.weight.data, 0)
for _ in range(options.steps):
    time.sleep(0.01 + (options.delay if dist.get_rank() == options.late_rank else 0))
    layer.zero_grad()
    loss = layer(torch.randn(16, 1024)).square().mean()
    loss.backward()
    for parameter in layer.parameters():
        dist.all_reduce(parameter.grad, dist.ReduceOp.SUM)
        parameter.data.sub_(parameter.grad, alpha=0.01)
    dist.all_reduce(loss.detach())
dist.destroy_process_group()
