"""Rank 0 trains a layer that lives on the last rank, with torch.distributed.rpc and distributed autograd."""

import os
import sys

import torch
from torch.distributed import autograd, rpc
from torch.distributed.optim import DistributedOptimizer


class Layer:
    def __init__(self):
        torch.manual_seed(1)
        self.weight = torch.randn(8, 1, requires_grad=True)

    def forward(self, inputs):
        return inputs @ self.weight

    def parameter(self):
        return rpc.RRef(self.weight)


rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
rpc.init_rpc(f"worker{rank}", rank=rank, world_size=ranks)
if rank == 0:
    layer = rpc.remote(f"worker{ranks - 1}", Layer)
    weight = layer.rpc_sync().parameter()
    optimizer = DistributedOptimizer(torch.optim.SGD, [weight], lr=0.1)
    inputs = torch.randn(4, 8, generator=torch.Generator().manual_seed(0))
    for _ in range(3):
        with autograd.context() as context:
            autograd.backward(context, [layer.rpc_sync().forward(inputs).square().mean()])
            optimizer.step(context)
    torch.save(weight.to_here().detach(), sys.argv[1])
    print(f"ranks: {ranks}, device: cpu")
rpc.shutdown()
