"""Cases with collectives in groups. torch_cases.py runs them."""

from collections import Counter

import torch
import torch.distributed as dist
from rank_helpers import GPU, filled, holds, start


def count_kernels(name, work):
    torch.cuda.synchronize()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        work()
        torch.cuda.synchronize()
    counts = Counter(event.name for event in profile.events() if event.name.startswith("rsrun_"))
    print(f"{name}:", dict(sorted(counts.items())), flush=True)


def counted_groups():
    rank, ranks = start(device_id=GPU)
    world, total = dist.group.WORLD, sum(range(ranks))
    for name, counts in ("biases", [1, 250, 1001] * 20), ("parameters", [250, 1 << 20, 3, 70_001] * 15):
        tensors = [filled(count, rank + index) for index, count in enumerate(counts)]
        count_kernels(name, lambda tensors=tensors: world.allreduce_coalesced(tensors).wait())
        assert all(holds(tensor, total + ranks * index) for index, tensor in enumerate(tensors))
    # For parts of different lengths, PyTorch makes a group with a broadcast or a reduce for each root.
    parts = [filled(7 + 300_000 * (root % 2) + root, -1) for root in range(ranks)]
    own = filled(len(parts[rank]), rank)
    count_kernels("uneven all-gather", lambda: dist.all_gather(parts, own))
    count_kernels("uneven reduce-scatter", lambda: dist.reduce_scatter(own, parts))
    assert all(holds(part, root) for root, part in enumerate(parts)) and holds(own, ranks * rank)
    dist.destroy_process_group()


def blocked_group_mismatch():
    """The last rank's counts differ, but have the same sum."""
    rank, ranks = start(device_id=GPU)
    dist.barrier()
    tensors = [filled(64 + extra * (rank == ranks - 1), 1) for extra in (-16, 0, 16)]
    dist.group.WORLD.allreduce_coalesced(tensors).wait()
    print(tensors[0].sum().item())
