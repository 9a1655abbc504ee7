"""Trains a model in the way that the first argument names. The last rank gets the second's fault at step 6."""

import math
import os
import sys

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

style, fault = sys.argv[1:]
backend = os.environ.get("BACKEND", "gloo")
device = "cuda" if backend == "nccl" else "cpu"
torch.set_default_device(device)
dist.init_process_group(backend)
rank, ranks = dist.get_rank(), dist.get_world_size()


def is_due(name, step):
    return (fault, step, rank) == (name, 6, ranks - 1)


def without_optimizer():
    weights, own_total = torch.ones(4), torch.zeros(1)
    for step in range(1, 9):
        gradient = torch.ones(4)
        gradient[0] = math.nan if is_due("nan", step) else -math.inf
        dist.all_reduce(gradient)
        weights -= 0.01 * gradient[1] + is_due("drift", step)
        own_total += rank


def parallelized(model):
    if style in ("fsdp", "tensor_parallel"):
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

        mesh = init_device_mesh(device, (ranks,))
        if style == "fsdp":
            return fully_shard(model, mesh=mesh)
        return parallelize_module(model, mesh, {"0": ColwiseParallel(), "2": RowwiseParallel()})
    if style in ("by_hand", "independent"):
        return model
    model = DistributedDataParallel(model)
    return torch.compile(model, backend="aot_eager") if style == "compiled" else model


def train():
    torch.manual_seed(0)
    model = parallelized(torch.nn.Sequential(torch.nn.Linear(6, 12), torch.nn.Tanh(), torch.nn.Linear(12, 6)))
    optimizer = torch.optim.Adam(model.parameters(), fused=style == "fused_scaler" or None)
    scaler = torch.amp.GradScaler(device) if "scaler" in style else None
    torch.manual_seed(0 if style == "tensor_parallel" else rank)
    for step in range(1, 17):
        batch = torch.randn(8, 6) * (math.nan if is_due("nan", step) else 1)
        overflows = scaler and (step, rank) in [(3, 0), (9, 1)]
        factor = math.nan if is_due("nan_in_backward", step) else 1e36 if overflows else 1
        logits = model(batch).masked_fill(torch.eye(8, 6, dtype=torch.bool), -math.inf)
        dist.all_reduce(logits.detach().clone())
        loss = logits.logsumexp(1).sum() * factor
        model.zero_grad()
        (scaler.scale(loss) if scaler else loss).backward()
        for parameter in model.parameters() if style == "by_hand" else ():
            dist.all_reduce(parameter.grad)
        if scaler:
            scaler.step(optimizer)
            scaler.update()
        else:
            optimizer.step()
        if is_due("drift", step):
            next(model.parameters()).data[0, 0] += 1e-6
    assert not scaler or optimizer.state_dict()["state"][0]["step"] == 14
    print(sum(parameter.sum().item() for parameter in model.parameters()).hex())


without_optimizer() if style == "without_optimizer" else train()
dist.barrier()
sys.stdout.flush()
os._exit(0)
