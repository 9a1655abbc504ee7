"""What --check-numerics adds to a transformer's step on a GPU, and what noting a collective adds to the call.

Usage: numerics.py RSRUN. One rank has the GPU to itself, so that no wait for a peer hides the cost.
"""

import os
import statistics
import subprocess
import sys
import time

# Sequences and their length. With the first, the GPU has nothing to do, so the step's time is the host's.
BATCHES = [(1, 8), (16, 1024), (64, 1024)]
STEPS = 16


def time_steps() -> None:
    import torch
    import torch.distributed as dist
    from torch import nn

    dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
    layers = [nn.TransformerEncoderLayer(1024, 16, 4096, batch_first=True) for _ in range(12)]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers).cuda())
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def milliseconds(batch: torch.Tensor, steps: int) -> float:
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            with torch.autocast("cuda", torch.bfloat16):
                loss = model(batch).square().mean()
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps * 1e3

    for shape in BATCHES:
        batch = torch.randn(*shape, 1024, device="cuda")
        milliseconds(batch, STEPS // 2)
        print(milliseconds(batch, STEPS))
    dist.destroy_process_group()


def time_calls() -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("nccl", device_id=torch.device("cuda:0"))
    tensor, noted = torch.ones(256, device="cuda"), vars(dist.ProcessGroup)["allreduce"]

    def microseconds(method: object) -> float:
        dist.ProcessGroup.allreduce = method  # type: ignore[assignment]
        time.sleep(0.2)
        start = time.perf_counter()
        for _ in range(100):
            dist.all_reduce(tensor)
        return (time.perf_counter() - start) * 1e4

    rounds = [(microseconds(noted), microseconds(noted.original)) for _ in range(15)]
    ours, plain = map(statistics.median, zip(*rounds, strict=True))
    print(f"dist.all_reduce returns after {plain:.1f} us, and after {ours:.1f} us if it is noted")
    dist.destroy_process_group()


def launch(measurement: str, *flags: str) -> str:
    env = {**os.environ, "PYTHON_EXEC": sys.executable}
    return subprocess.run(
        [sys.argv[1], *flags, __file__, measurement], env=env, stdout=subprocess.PIPE, text=True, check=True
    ).stdout


def main() -> None:
    runs = [map(float, launch("time_steps", *flags).split()) for flags in ([], ["--check-numerics"])]
    for (sequences, length), plain, checked in zip(BATCHES, *runs, strict=True):
        cost = f"{checked:.2f} ms with --check-numerics ({checked / plain - 1:+.1%})"
        print(f"a step of {sequences * length} tokens: {plain:.2f} ms, and {cost}", flush=True)
    print(launch("time_calls"), end="")


if __name__ == "__main__":
    {"time_calls": time_calls, "time_steps": time_steps}.get(sys.argv[1], main)()
