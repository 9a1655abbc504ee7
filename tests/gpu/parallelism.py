"""Trains a model in each of PyTorch's ways to spread one, and compares the weights with those of one process."""

import copy
import os

import torch
import torch.distributed as dist
from _rsrun.shim import served_by
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.pipelining import PipelineStage, Schedule1F1B
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

GPU = torch.device("cuda:0")
WIDTH, BATCH, STEPS = 512, 32, 3

if "NODES" in os.environ:
    os.environ["NCCL_HOSTID"] = f"node{os.environ['NODES'][int(os.environ['RANK'])]}"
dist.init_process_group("nccl")
rank, ranks = dist.get_rank(), dist.get_world_size()
mesh = init_device_mesh("cuda", (ranks,))
torch.manual_seed(0)
blocks = [nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Tanh(), nn.Linear(WIDTH, WIDTH)) for _ in range(ranks)]
# With the default weights, the gradient of eight blocks all but vanishes on its way to the first.
for layer in (layer for block in blocks for layer in block[::2]):
    nn.init.xavier_uniform_(layer.weight)
initial = nn.Sequential(*blocks).to(GPU)
batches = torch.randn(STEPS, 2, BATCH, WIDTH, device=GPU)
loss_of = nn.MSELoss()


def train(model, backward):
    optimizer = torch.optim.SGD(model.parameters(), lr=1.0)
    for inputs, targets in batches:
        optimizer.zero_grad()
        backward(inputs, targets)
        optimizer.step()
    return model


def train_on(model, rows=slice(None)):
    return train(model, lambda inputs, targets: loss_of(model(inputs[rows]), targets[rows]).backward())


def check(model, expected):
    for got, wanted in zip(model.parameters(), expected.parameters(), strict=True):
        torch.testing.assert_close(got.full_tensor() if isinstance(got, DTensor) else got, wanted, rtol=0, atol=1e-5)


reference, own_rows = train_on(copy.deepcopy(initial)), slice(rank, None, ranks)
assert (reference[0][0].weight - initial[0][0].weight).abs().max() > 5e-5

check(train_on(nn.parallel.DistributedDataParallel(copy.deepcopy(initial)), own_rows), reference)

sharded = copy.deepcopy(initial)
for module in [*sharded, sharded]:
    fully_shard(module, mesh=mesh)
check(train_on(sharded, own_rows), reference)

split = copy.deepcopy(initial)
for block in split:
    parallelize_module(block, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
check(train_on(split), reference)

stage = copy.deepcopy(initial[rank])
schedule = Schedule1F1B(PipelineStage(stage, rank, ranks, GPU), n_microbatches=max(4, ranks), loss_fn=loss_of)
train(stage, lambda inputs, targets: schedule.step(*[inputs][: rank == 0], target=targets))
check(stage, reference[rank])

dist.destroy_process_group()
print("served by", served_by())
