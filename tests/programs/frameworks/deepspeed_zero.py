"""Trains with each stage of DeepSpeed's ZeRO in turn, and saves and loads a checkpoint on the way."""

import sys

import deepspeed
import torch
import torch.distributed as dist
from torch import nn

deepspeed.init_distributed()
weights = []
for stage in 1, 2, 3:
    torch.manual_seed(stage)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 1000},
    }
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.SGD(model.parameters(), lr=0.1), config=config)
    torch.manual_seed(dist.get_rank())
    for step in range(3):
        inputs = torch.randn(4, 8, device=engine.device)
        engine.backward(nn.functional.mse_loss(engine(inputs), inputs[:, :1]))
        engine.step()
        if step == 1:
            engine.save_checkpoint(f"{sys.argv[1]}.run/{stage}")
            engine.load_checkpoint(f"{sys.argv[1]}.run/{stage}")
    with deepspeed.zero.GatheredParameters(list(model.parameters())):
        weights.append(nn.utils.parameters_to_vector(model.parameters()).detach().cpu())
if dist.get_rank() == 0:
    torch.save(torch.cat(weights), sys.argv[1])
    print(f"ranks: {dist.get_world_size()}, device: {engine.device}")
dist.destroy_process_group()
