"""The checks of `rsrun doctor` that need the job's own Python. Each prints its answer as JSON."""

from __future__ import annotations

import ctypes
import importlib.util
import json
import os
import platform
from datetime import timedelta
from pathlib import Path

from _rsrun.shim import served_by


def describe() -> None:
    facts: dict[str, object] = {"version": platform.python_version()}
    if importlib.util.find_spec("torch"):
        import torch

        facts.update(torch=torch.__version__, nccl=loaded_nccl())
        try:
            # A build that has no kernels for this GPU shows only when one runs.
            torch.ones(1, device=device_type()).add(1).item()
        except Exception as error:
            facts["cuda_trouble"] = str(error).strip().partition("\n")[0]
    print(json.dumps(facts))


def device_type() -> str:
    """A build for AMD's GPUs calls them cuda too."""
    import torch

    return "xpu" if getattr(torch.version, "xpu", None) else "cuda"


def loaded_nccl() -> tuple[str, str] | None:
    """Its version and its file. Older builds of torch have it linked in."""
    import torch

    files = [line.split(maxsplit=5)[-1] for line in Path("/proc/self/maps").read_text().splitlines()]
    for file in files:
        if os.path.basename(file).startswith("libnccl.so"):
            code = ctypes.c_int()
            ctypes.CDLL(file).ncclGetVersion(ctypes.byref(code))
            return f"{code.value // 10000}.{code.value // 100 % 100}.{code.value % 100}", file
    if hasattr(torch._C, "_nccl_version"):
        return ".".join(map(str, torch.cuda.nccl.version())), "torch itself"
    return None


def all_reduce_on_gpu() -> None:
    import torch
    import torch.distributed as dist

    is_intels, devices = device_type() == "xpu", getattr(torch, device_type())
    device = torch.device(device_type(), int(os.environ["LOCAL_RANK"]) % devices.device_count())
    devices.set_device(device)
    dist.init_process_group("xccl" if is_intels else "nccl", timeout=timedelta(seconds=120))
    ranks, indices = dist.get_world_size(), torch.arange(1 << 22, device=device)
    numbers = indices * (dist.get_rank() + 1)
    dist.all_reduce(numbers)
    if not torch.equal(numbers, indices * (ranks * (ranks + 1) // 2)):
        raise ArithmeticError("the sum is wrong")
    dist.destroy_process_group()
    makers_library = "XCCL" if is_intels else "RCCL" if torch.version.hip else "NVIDIA's NCCL"
    print(json.dumps(served_by() or makers_library))
