"""What the ranks of the PyTorch cases have in common."""

import os

import torch
import torch.distributed as dist

GPU = torch.device("cuda:0")


def start(**options):
    dist.init_process_group("nccl", **options)
    return dist.get_rank(), dist.get_world_size()


def job_store():
    return dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))


def start_anew(attempt):
    """PyTorch would find the earlier group's unique id in the store."""
    store = dist.PrefixStore(f"attempt {attempt}", job_store())
    return start(store=store, rank=int(os.environ["RANK"]), world_size=int(os.environ["WORLD_SIZE"]), device_id=GPU)


def meet(name):
    store = job_store()
    store.set(f"{name}/{os.environ['RANK']}", "")
    store.wait([f"{name}/{rank}" for rank in range(int(os.environ["WORLD_SIZE"]))])


def nccl_backend():
    return dist.group.WORLD._get_backend(GPU)


def failure_of(call):
    try:
        call()
    except RuntimeError as error:
        return str(error)
    return ""


def filled(count, value, dtype=torch.float32):
    return torch.full((count,), value, device=GPU).to(dtype)


def holds(tensor, value):
    return bool((tensor.float() == value).all())
