"""rsrun's GPU collectives beside NCCL's, through PyTorch, in processes that run together on one GPU under MPS.

Usage: gpu_pytorch.py RSRUN LIBNCCL [LAYOUT...]. LIBNCCL is a libnccl.so.2 from 2.32 on. A layout is a number of ranks,
or the ranks of pretended nodes, such as 3+1. The default is 2 4 8 2+2 4+4 3+1.

Each library runs in a job of its own, and the jobs take turns. NCCL has two, and its better time counts.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from multiprocessing.connection import Listener
from pathlib import Path
from statistics import geometric_mean, median

KIB, MIB = 1 << 10, 1 << 20
SIZES = [4 * KIB << shift for shift in range(0, 19, 2)]
COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "send_recv"]
SAMPLES, SAMPLE_MICROSECONDS, CALLS_IN_A_GRAPH = 9, 5000, 50


class Job:
    def __init__(self, directory: str, name: str, nodes: str, comm: str, **settings: object) -> None:
        self.ranks, self.listener = len(nodes), Listener(f"{directory}/{name}-{nodes}", backlog=len(nodes))
        launch = [sys.argv[1], f"--comm={comm}", "--share-gpus", f"--nproc-per-node={self.ranks}", "--no-python", "env"]
        program = [
            sys.executable,
            str(Path(__file__).with_name("gpu_pytorch_rank.py")),
            str(self.listener.address),
            nodes,
        ]
        self.process = subprocess.Popen([*launch, *(f"{name}={value}" for name, value in settings.items()), *program])

    def connect(self) -> None:
        self.connections = [self.listener.accept() for _ in range(self.ranks)]

    def send(self, order: object) -> None:
        for connection in self.connections:
            connection.send(order)

    def microseconds(self, order: object) -> float:
        """The slowest rank's."""
        self.send(order)
        if not all(connection.poll(60) for connection in self.connections):
            raise TimeoutError(f"{self.listener.address} hangs in {order}")
        return float(max(connection.recv() for connection in self.connections))


@contextlib.contextmanager
def started(directory: str, nodes: str) -> Iterator[list[Job]]:
    """rsrun's job comes first, and NCCL's two are next."""
    shared = {"LD_PRELOAD": os.path.abspath(sys.argv[2]), "NCCL_MULTI_RANK_GPU_ENABLE": 1, "NCCL_CGA_CLUSTER_SIZE": 0}
    shared |= {"NCCL_GRAPH_MIXING_SUPPORT": 0, "NCCL_SOCKET_IFNAME": "lo", "NCCL_MAX_CTAS": 128 // len(nodes)}
    spans_nodes = len(set(nodes)) > 1
    other = (
        {"NCCL_SOCKET_NTHREADS": 2, "NCCL_NSOCKS_PERTHREAD": 1} if spans_nodes else {"NCCL_MAX_CTAS": 64 // len(nodes)}
    )
    jobs = [Job(directory, "rsrun", nodes, "bundled"), Job(directory, "nccl", nodes, "vendor", **shared)]
    jobs.append(Job(directory, "other-nccl", nodes, "vendor", **shared | other))
    if nodes == "0000":
        jobs.append(Job(directory, "copy-engines", nodes, "bundled", NCCL_CTA_POLICY=2, RSRUN_GPU_DIRECT=0))
    try:
        for job in jobs:
            job.connect()
        yield jobs
        for job in jobs:
            job.send(None)
            job.process.wait(30)
    finally:
        for job in jobs:
            job.listener.close()
            job.process.terminate()
            job.process.wait()


def sample(jobs: list[Job], name: str, size: int = 0) -> list[list[float]]:
    for job in jobs:
        job.microseconds((name, size))
    # rsrun maps new buffers in the background, and a group has dozens.
    time.sleep(0.3 if name in ("coalesced", "mixed") else 0.02)
    calls = min(200, max(2, int(SAMPLE_MICROSECONDS / jobs[1].microseconds(2))))
    rounds = [[job.microseconds(calls) for job in jobs] for _ in range(SAMPLES)]
    return [list(times) for times in zip(*rounds, strict=True)]


def compare(jobs: list[Job], name: str, size: int = 0, calls: int = 1) -> float:
    ours, *others = sample(jobs[:3], name, size)
    theirs = min(others, key=median)
    ratio, each = median(theirs) / median(ours), [other / own for own, other in zip(ours, theirs, strict=True)]
    times = f"{median(ours) / calls:10.1f} {median(theirs) / calls:10.1f}"
    print(f"{name:15}{size // KIB or '':>8} {times} {ratio:6.2f}  {min(each):.2f} to {max(each):.2f}", flush=True)
    return ratio


def sweep(jobs: list[Job], name: str, sizes: list[int]) -> None:
    ratios = {size: compare(jobs, name, size) for size in sizes}
    large = min(ratio for size, ratio in ratios.items() if size >= 16 * MIB)
    mean, least = geometric_mean(ratios.values()), min(ratios.values())
    print(f"= {name}: geometric mean {mean:.2f}, least {least:.2f}, least from 16 MiB {large:.2f}")


def within_a_node(jobs: list[Job]) -> None:
    for name in COLLECTIVES:
        sweep(jobs, name, SIZES)
    ratios = [compare(jobs, "graph", size * KIB, CALLS_IN_A_GRAPH) for size in (1, 4, 16, 64)]
    print(f"= all_reduce from a graph: geometric mean {geometric_mean(ratios):.2f}, least {min(ratios):.2f}")
    for size in KIB, MIB:
        compare(jobs, "coalesced", size)
    compare(jobs, "mixed", MIB)
    print("= With empty tensors neither library launches anything, which leaves PyTorch's own time:")
    for name in "all_reduce", "coalesced":
        compare(jobs, name)
    alone = median(sample(jobs[:1] * 2, "beside")[0])
    for name in COLLECTIVES:
        ours, first, second, *engines = (
            median(times) / alone - 1 for times in sample(jobs, f"beside {name}", 64 * MIB)
        )
        by_engines = "".join(f", on copy engines {slowdown:.0%}" for slowdown in engines)
        theirs = min(first, second)
        print(f"= {name} of 64 MiB slows 4 matrix products by {ours:.0%}{by_engines}, and NCCL's by {theirs:.0%}")
    if jobs[3:]:
        for job in (both := [jobs[0], jobs[3]]):
            job.microseconds(("new_buffers", 64 * MIB))
        mapping, staging = map(
            median, zip(*([job.microseconds(1) for job in both] for _ in range(SAMPLES)), strict=True)
        )
        print(f"= a first all_reduce of a 64 MiB buffer takes {mapping:.0f} us, and {staging:.0f} us if none is mapped")
    for name in "decoding", "fsdp", "ddp", "ddp_without_sync":
        compare(jobs, name)


def main() -> None:
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.environ.update(CUDA_MPS_PIPE_DIRECTORY=directory, CUDA_MPS_LOG_DIRECTORY=directory)
        subprocess.run(["nvidia-cuda-mps-control", "-d"], check=True)
        try:
            for layout in sys.argv[3:] or ["2", "4", "8", "2+2", "4+4", "3+1"]:
                nodes = "".join(str(node) * int(ranks) for node, ranks in enumerate(layout.split("+")))
                with started(directory, nodes) as jobs:
                    print(f"\n{layout + ' ranks':20}KiB  rsrun, us   NCCL, us  ratio  of single samples")
                    if "+" in layout:
                        for name in COLLECTIVES[:3]:
                            sweep(jobs, name, SIZES[:-1])
                        compare(jobs, "coalesced", KIB)
                    else:
                        within_a_node(jobs)
        finally:
            subprocess.run(["nvidia-cuda-mps-control"], input=b"quit -t 5\n", check=True, timeout=60)


if __name__ == "__main__":
    main()
