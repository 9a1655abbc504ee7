"""What it costs to watch a healthy job: CPU time on a node of 8 ranks, and the time of a DDP step.

Usage: .venv/bin/python benches/watching.py
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

RSRUN = str(Path(sys.executable).with_name("rsrun"))
IDLE_SECONDS = 20
STEP_SECONDS = 4
ROUNDS = 7


def cpu_seconds(threads: list[Path]) -> float:
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads) / 1e9


def idle_rank() -> None:
    """The hook's thread is the first that the process starts, and the agent is its parent."""
    threads = [thread for thread in Path("/proc/self/task").iterdir() if thread.name != str(os.getpid())]
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.barrier()
    if dist.get_rank() == 0:
        threads += Path(f"/proc/{os.getppid()}/task").iterdir()
    before, begun = cpu_seconds(threads), time.monotonic()
    for _ in range(IDLE_SECONDS * 5):
        dist.all_reduce(torch.ones(1))
        time.sleep(0.2)
    print((cpu_seconds(threads) - before) / (time.monotonic() - begun))
    dist.destroy_process_group()


def training_rank() -> None:
    """Prints the mean, since a median would hide a pause that comes once a second."""
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(512, 512))
    batch, ends, has_ended = torch.ones(256, 512), [], torch.zeros(1)
    while not has_ended:
        model(batch).sum().backward()
        ends.append(time.monotonic())
        dist.all_reduce(has_ended.fill_(ends[-1] - ends[0] > STEP_SECONDS))
    print((ends[-1] - ends[10]) / (len(ends) - 11))
    del model
    dist.destroy_process_group()


def figures(ranks: int, role: str, *wrapper: str) -> list[float]:
    command = [RSRUN, f"--nproc-per-node={ranks}", "--no-python", *wrapper, sys.executable, __file__, role]
    return [float(line) for line in subprocess.run(command, capture_output=True, check=True).stdout.split()]


def main() -> None:
    print(f"agent and 8 hooks: {sum(figures(8, 'idle')):.2%} of a core", flush=True)
    wrappers = {"watched": ["env"], "unwatched": ["env", "--unset=RSRUN_AGENT"]}
    rounds = [[figures(2, "train", *wrapper)[0] * 1000 for wrapper in wrappers.values()] for _ in range(ROUNDS)]
    for name, times in zip(wrappers, zip(*rounds, strict=True), strict=True):
        print(f"step, {name}: {statistics.median(times):.2f} ms ({min(times):.2f} to {max(times):.2f})")


if __name__ == "__main__":
    {"idle": idle_rank, "train": training_rank, "": main}["".join(sys.argv[1:])]()
