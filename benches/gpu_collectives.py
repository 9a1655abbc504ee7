"""rsrun's GPU collectives beside NCCL's, with 2, 4 and 8 ranks on one GPU.

Usage: gpu_collectives.py RSRUN NCCL_HOME. That directory has include/ and lib/ of NCCL 2.30 or later. It needs nvcc.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import geometric_mean

KIB, MIB = 1 << 10, 1 << 20
SIZES = [KIB << shift for shift in range(0, 17, 2)]
PROCESS_SIZES = [KIB, MIB, 16 * MIB, 64 * MIB]
COLLECTIVES = ["all_reduce", "all_gather", "reduce_scatter", "all_to_all", "send_recv"]
Times = dict[tuple[str, int], float]


def measure(*arguments: object, **env: object) -> Times:
    """Runs a job that prints lines of a name, a size and microseconds."""
    settings = {**os.environ, **{name: str(value) for name, value in env.items()}}
    command = [sys.argv[1], *map(str, arguments)]
    output = subprocess.run(command, env=settings, stdout=subprocess.PIPE, text=True, check=True, timeout=60).stdout
    rows = [line.split() for line in output.splitlines()]
    return {(row[0], int(row[1])): float(row[2]) for row in rows if len(row) == 3 and row[1].isdigit()}


def as_threads(program: Path, library: Path, ranks: int) -> None:
    def run(comm: str, names: list[str], *flags: object, **env: object) -> Times:
        arguments = [f"--comm={comm}", *flags, "--no-python", program, ranks, ",".join(names), *SIZES]
        path = f"{library.parent}:{os.environ.get('LD_LIBRARY_PATH', '/usr/lib')}"
        return measure(*arguments, CUDA_DEVICE_MAX_CONNECTIONS=32, LD_LIBRARY_PATH=path, **env)

    # The first run also fills the driver's kernel cache.
    staged = run("bundled", COLLECTIVES, RSRUN_GPU_DIRECT=0)
    direct = run("bundled", [*COLLECTIVES, "abort"])
    traced = run("bundled", ["all_reduce"], "--trace", program.parent / "trace")
    file = program.with_suffix(".xml")
    measure("algo", "export", "allreduce", f"--ranks={ranks}", "--algorithm=tree-per-rank-2", "-o", file)
    imported = run("bundled", ["all_reduce"], "--algo", file)
    # With its defaults NCCL is slower on a shared GPU, or hangs.
    nccl = run("vendor", COLLECTIVES, NCCL_MULTI_RANK_GPU_ENABLE=1, NCCL_CGA_CLUSTER_SIZE=0, NCCL_MAX_CTAS=128 // ranks)

    def ratios(ours: Times, name: str, smallest: int = 0, largest: int = SIZES[-1]) -> list[float]:
        return [nccl[name, size] / ours[name, size] for size in SIZES if smallest <= size <= largest]

    print(f"\n{ranks} ranks as threads, in us: NCCL / on peers' buffers / through inboxes")
    for size in SIZES:
        cells = [" /".join(f"{times[name, size]:7.1f}" for times in (nccl, direct, staged)) for name in COLLECTIVES]
        print(f"{size // KIB:7} KiB", *(f"  {name} {cell}" for name, cell in zip(COLLECTIVES, cells, strict=True)))
    copied, copy_time = next((size, times) for (name, size), times in direct.items() if name == "copy")
    limits = [ranks * size / copied * copy_time / direct["all_reduce", size] for size in SIZES if size >= 16 * MIB]
    print(f"all-reduce to 64 KiB, geometric mean: {geometric_mean(ratios(direct, 'all_reduce', 0, 64 * KIB)):.2f}x")
    print("all-reduce from 16 MiB, peers' buffers:", *(f"{r:.2f}x" for r in ratios(direct, "all_reduce", 16 * MIB)))
    print(f"  of the limit of {2 * copied / copy_time / 1e6:.2f} TB/s:", *(f"{limit:.0%}" for limit in limits))
    print("all-reduce from 1 MiB, inboxes:", *(f"{ratio:.2f}x" for ratio in ratios(staged, "all_reduce", MIB)))
    for name in COLLECTIVES[1:]:
        on_peers, through_inboxes = (geometric_mean(ratios(ours, name)) for ours in (direct, staged))
        print(f"{name}, geometric mean: {on_peers:.2f}x on peers' buffers, {through_inboxes:.2f}x through inboxes")
    for title, other, plain in ("traced", traced, direct), ("from a file, over inboxes", imported, staged):
        slowdowns = (other["all_reduce", size] / plain["all_reduce", size] for size in SIZES)
        print(f"all-reduce's time {title}, by size:", *(f"{slowdown:.2f}" for slowdown in slowdowns))
    ours, theirs = direct["create", 0] / 1e3, nccl["create", 0] / 1e3
    print(f"creating a communicator: {theirs / ours:.1f}x ({ours:.0f} ms and {theirs:.0f} ms)")
    print(f"abort: {direct['abort', 0] / 1e3:.1f} ms", flush=True)


def as_processes(library: Path, ranks: int, title: str, settings: str = "") -> None:
    def run(comm: str, more: str) -> Times:
        job = [f"--comm={comm}", "--share-gpus", f"--nproc-per-node={ranks}", "--no-python"]
        return measure(*job, "sh", "-c", f'{settings} {more} exec "$0" "$1"', sys.executable, __file__, PEER=library)

    ours, nccl = run("bundled", ""), run("vendor", 'LD_PRELOAD="$PEER" NCCL_MULTI_RANK_GPU_ENABLE=1')
    cells = [
        f"{key[1] // KIB} KiB {nccl[key] / us:.1f}x ({us:.0f} us and {nccl[key]:.0f} us)" for key, us in ours.items()
    ]
    print(f"{title}, through PyTorch:", ", ".join(cells), flush=True)


def time_pytorch() -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("nccl")
    calls = 10
    for size in PROCESS_SIZES:
        dist.all_reduce(tensor := torch.ones(size // 4, device="cuda"))
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(calls):
            dist.all_reduce(tensor)
        torch.cuda.synchronize()
        seconds = time.perf_counter() - start
        dist.barrier()
        assert bool((tensor == float(dist.get_world_size() ** (calls + 1))).all())
        if dist.get_rank() == 0:
            print("all_reduce", size, seconds / calls * 1e6)
        dist.barrier()
    dist.destroy_process_group()


def main() -> None:
    home = Path(sys.argv[2]).absolute()
    library = home / "lib/libnccl.so.2"
    with tempfile.TemporaryDirectory() as directory:
        source, program = Path(__file__).with_name("gpu_threads.cpp"), Path(directory, "gpu_threads")
        flags = ["-O2", f"-I{home}/include", f"-L{home}/lib", "-l:libnccl.so.2"]
        subprocess.run(["nvcc", str(source), *flags, "-o", str(program)], check=True)
        for ranks in 2, 4, 8:
            as_threads(program, library, ranks)
            as_processes(library, ranks, "processes")
    as_processes(library, 2, "\n2 pretend nodes over TCP", "NCCL_HOSTID=$RANK")


if __name__ == "__main__":
    time_pytorch() if len(sys.argv) == 1 else main()
