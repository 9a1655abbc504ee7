"""What forwarding to NVIDIA's library adds to a call and to a training step.

Usage: forwarding.py RSRUN LIBNCCL, under MPS. LIBNCCL names a libnccl.so.2 from 2.30 on. Two ranks make each
measurement through rsrun and straight in NVIDIA's library, in turns and on the same communicator.
"""

import ctypes
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

CALLS = 400
ROUNDS = 60
STEP_RUNS = 4


def time_calls() -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
    comm = dist.group.WORLD._get_backend(torch.device("cuda:0"))._comm_ptr()  # type: ignore[union-attr]
    data, stream = torch.zeros(256, device="cuda"), torch.cuda.Stream()
    words = [ctypes.c_void_p(word) for word in (data.data_ptr(), data.data_ptr(), 256, 7, 0, comm, stream.cuda_stream)]

    def microseconds(function: Callable[..., int]) -> tuple[float, float]:
        dist.barrier()
        start = time.perf_counter()
        for _ in range(CALLS):
            function(*words)
        enqueued = time.perf_counter()
        stream.synchronize()
        return (enqueued - start) / CALLS * 1e6, (time.perf_counter() - start) / CALLS * 1e6

    functions = [ctypes.CDLL(name).ncclAllReduce for name in ("libnccl.so.2", os.environ["RSRUN_NCCL_LIBRARY"])]
    rounds = [[microseconds(function) for function in functions] for _ in range(ROUNDS)]
    for index, what in enumerate(["until it returns", "until the GPU has run it"] if dist.get_rank() == 0 else []):
        low, middle, high = statistics.quantiles(ours[index] - theirs[index] for ours, theirs in rounds)
        alone = statistics.median(theirs[index] for _, theirs in rounds)
        print(f"1 KiB all-reduce, {what}: {alone:.2f} us, plus {middle:.2f} us (quartiles {low:.2f} and {high:.2f})")
    dist.destroy_process_group()


def time_steps() -> None:
    import torch
    import torch.distributed as dist
    from torch import nn

    dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
    layers = [nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(8)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).cuda().bfloat16())
    batch, seconds = torch.randn(16, 512, 1024, device="cuda", dtype=torch.bfloat16), []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        model(batch).float().square().mean().backward()
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    if dist.get_rank() == 0:
        print(statistics.median(seconds) * 1e3)
    dist.destroy_process_group()


def launch(comm: str, measurement: str) -> str:
    library = os.path.abspath(sys.argv[2])
    env = {"NCCL_MULTI_RANK_GPU_ENABLE": "1", "NCCL_CGA_CLUSTER_SIZE": "0", "NCCL_MAX_CTAS": "16"}
    env |= {"RSRUN_NCCL_LIBRARY": library, "RSRUN_TUNING": "/nonexistent", "NCCL_SOCKET_IFNAME": "lo"}
    preload = [f"LD_PRELOAD={library}"] if comm == "vendor" else []
    command = [sys.argv[1], "--nproc-per-node=2", f"--comm={comm}", "--no-python", "env", *preload]
    command += [sys.executable, __file__, measurement]
    return subprocess.run(command, env={**os.environ, **env}, stdout=subprocess.PIPE, text=True, check=True).stdout


def main() -> None:
    print(launch("auto", "time_calls"), end="", flush=True)
    runs = [[float(launch(comm, "time_steps")) for comm in ("auto", "vendor")] for _ in range(STEP_RUNS)]
    for name, times in zip(("--comm auto", "--comm vendor"), zip(*runs, strict=True), strict=True):
        print(f"DDP step, {name}:", *(f"{each:.2f}" for each in times), "ms")


if __name__ == "__main__":
    {"time_calls": time_calls, "time_steps": time_steps}.get(sys.argv[1], main)()
