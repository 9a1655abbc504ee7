"""Says itself where the ranks meet. The second argument is the HOST:PORT for that, and may name variables.

With --through-variables it overwrites MASTER_ADDR and MASTER_PORT, as programs that were written for srun do.
"""

import os
import sys

import torch
import torch.distributed as dist

endpoint = sys.argv[2].format_map(os.environ)
if "--through-variables" in sys.argv:
    os.environ["MASTER_ADDR"], os.environ["MASTER_PORT"] = endpoint.split(":")
    dist.init_process_group("gloo")
else:
    rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
    dist.init_process_group("gloo", init_method=f"tcp://{endpoint}", rank=rank, world_size=ranks)

total = torch.tensor([dist.get_rank() + 1.0])
dist.all_reduce(total)
if dist.get_rank() == 0:
    torch.save(total, sys.argv[1])
    print(f"ranks: {dist.get_world_size()}, device: cpu")
dist.destroy_process_group()
