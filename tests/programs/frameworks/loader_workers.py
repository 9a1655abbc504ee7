"""Reads a data set through DataLoader workers that are forked, and then through ones that are spawned."""

import sys

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Noisy(Dataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return index + torch.rand(4)


if __name__ == "__main__":
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    sums = []
    for method in "fork", "spawn":
        sampler = DistributedSampler(Noisy())
        loader = DataLoader(
            Noisy(), 2, sampler=sampler, num_workers=1, multiprocessing_context=method, persistent_workers=True
        )
        for epoch in range(2):
            sampler.set_epoch(epoch)
            for batch in loader:
                dist.all_reduce(batch)
                sums.append(batch)
    if dist.get_rank() == 0:
        torch.save(torch.cat(sums), sys.argv[1])
        print(f"ranks: {dist.get_world_size()}, device: cpu")
    dist.destroy_process_group()
