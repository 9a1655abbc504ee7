"""An ordinary FSDP2 program for GPUs. Nothing in it knows about rsrun.

Every step's batch is the same however many ranks share it, so any launch ends with the same weights, up to rounding.
"""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor

BATCH = 48
TOKENS = 32
WIDTH = 256


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=10)
    parser.add_argument("--save", metavar="FILE", help="where to write the final weights")
    args = parser.parse_args()

    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
    torch.cuda.set_device(device)
    torch.manual_seed(0)
    layers = [nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, "gelu", batch_first=True) for _ in range(4)]
    model = nn.Sequential(*layers).to(device)

    rank, ranks = 0, 1
    if "RANK" in os.environ:
        dist.init_process_group("nccl", device_id=device)
        rank, ranks = dist.get_rank(), dist.get_world_size()
        for module in [*layers, model]:
            fully_shard(module)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    for _ in range(args.steps):
        share = torch.randn(BATCH, TOKENS, WIDTH)[rank::ranks].to(device)
        optimizer.zero_grad()
        # FSDP averages over ranks, whose shares need not be equal.
        loss = (model(share) - share.roll(1, -1)).square().mean() * len(share) * ranks / BATCH
        loss.backward()
        optimizer.step()

    weights = [each.full_tensor() if isinstance(each, DTensor) else each for each in model.parameters()]
    if rank == 0:
        print(f"ranks: {ranks}, loss: {loss.item():.5f}")
        if args.save:
            torch.save(nn.utils.parameters_to_vector(weights).detach().cpu(), args.save)
    if dist.is_initialized():
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
