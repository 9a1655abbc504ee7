"""A rank that times all_reduce on the "rsrun" backend and on gloo in turn, for collectives.py.

Its argument is the number of rounds. It prints each size with the two medians, in microseconds.
"""

import statistics
import sys
import time
from typing import Any

import torch
import torch.distributed as dist

SECONDS_PER_TURN = 0.04


def seconds_per_call(tensor: torch.Tensor, group: dist.ProcessGroup, calls: int) -> float:
    """Averaged over the ranks."""
    dist.barrier(group)
    start = time.perf_counter()
    for _ in range(calls):
        dist.all_reduce(tensor, group=group)
    seconds = torch.tensor((time.perf_counter() - start) / calls)
    dist.all_reduce(seconds, dist.ReduceOp.AVG)
    return seconds.item()


def main() -> None:
    dist.init_process_group("rsrun")
    groups: list[Any] = [dist.new_group(backend=backend) for backend in ("rsrun", "gloo")]
    for size in (8 << power for power in range(24)):
        tensor, calls = torch.empty(size // 4), []
        for group in groups:
            dist.all_reduce(tensor.fill_(1), group=group)
            assert tensor.eq(dist.get_world_size()).all()
            calls.append(1 + int(SECONDS_PER_TURN / seconds_per_call(tensor, group, 1 if size > 1 << 20 else 5)))
        turns = list(zip(groups, calls, strict=True))
        rounds = [[seconds_per_call(tensor, *turn) for turn in turns] for _ in range(int(sys.argv[1]))]
        if dist.get_rank() == 0:
            print(size, *(statistics.median(times) * 1e6 for times in zip(*rounds, strict=True)))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
