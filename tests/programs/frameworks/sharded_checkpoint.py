"""Saves a matrix that is sharded by rows with torch.distributed.checkpoint, and loads it sharded by columns."""

import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed._tensor import DeviceMesh, Shard, distribute_tensor

dist.init_process_group("gloo")
mesh = DeviceMesh("cpu", list(range(dist.get_world_size())))
torch.manual_seed(0)
matrix = torch.randn(8, 8)
saved = {"matrix": distribute_tensor(matrix, mesh, [Shard(0)])}
loaded = {"matrix": distribute_tensor(torch.zeros(8, 8), mesh, [Shard(1)])}
directory = f"{sys.argv[1]}.run"
if hasattr(dcp, "async_save"):
    # Its collectives come from another thread, so they need a group of their own.
    saving = dcp.async_save(saved, checkpoint_id=directory, process_group=dist.new_group(backend="gloo"))
    dist.barrier()
    saving.result()
    dcp.load(loaded, checkpoint_id=directory)
else:
    dcp.save_state_dict(saved, dcp.FileSystemWriter(directory))
    dcp.load_state_dict(loaded, dcp.FileSystemReader(directory))

# Kept in a variable: torch 2.1 can deadlock if gloo's thread frees a tensor while the group is being destroyed.
own = loaded["matrix"].to_local()
columns = [torch.empty_like(own) for _ in range(dist.get_world_size())]
dist.all_gather(columns, own)
assert torch.equal(torch.cat(columns, dim=1), matrix)
if dist.get_rank() == 0:
    torch.save(torch.cat(columns, dim=1), sys.argv[1])
    print(f"ranks: {dist.get_world_size()}, device: cpu")
dist.destroy_process_group()
