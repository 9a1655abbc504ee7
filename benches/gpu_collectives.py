"""What algorithm files and traces cost on the GPU, with 2, 4 and 8 ranks as threads of one process on one GPU.

Usage: gpu_collectives.py RSRUN NCCL_HOME. That directory has include/ and lib/ of NCCL 2.30 or later. It needs nvcc.
"""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

KIB, MIB = 1 << 10, 1 << 20
SMALL, LARGE = [KIB, 4 * KIB, 16 * KIB, 64 * KIB], [MIB, 4 * MIB, 16 * MIB, 64 * MIB]
Times = dict[tuple[str, int], float]


def measure(*arguments: object, **env: object) -> Times:
    """Runs a job that prints lines of a name, a size and microseconds."""
    settings = {**os.environ, **{name: str(value) for name, value in env.items()}}
    command = [sys.argv[1], *map(str, arguments)]
    output = subprocess.run(command, env=settings, stdout=subprocess.PIPE, text=True, check=True, timeout=60).stdout
    rows = [line.split() for line in output.splitlines()]
    return {(row[0], int(row[1])): float(row[2]) for row in rows if len(row) == 3 and row[1].isdigit()}


def report(program: Path, library: Path, ranks: int) -> None:
    def run(*flags: object, sizes: list[int] = SMALL + LARGE, **env: object) -> Times:
        path = f"{library.parent}:{os.environ.get('LD_LIBRARY_PATH', '/usr/lib')}"
        arguments = [*flags, "--no-python", program, ranks, *sizes]
        return measure(*arguments, CUDA_DEVICE_MAX_CONNECTIONS=32, LD_LIBRARY_PATH=path, **env)

    def ratios(one: Times, other: Times, sizes: list[int]) -> str:
        return " ".join(f"{one['all_reduce', size] / other['all_reduce', size]:.2f}" for size in sizes)

    built_in = run("--comm=bundled", TIME_ABORT=1, CUDA_CACHE_DISABLE=1)
    # With its defaults NCCL is slower on a shared GPU, or hangs.
    shared = {"NCCL_MULTI_RANK_GPU_ENABLE": 1, "NCCL_CGA_CLUSTER_SIZE": 0, "NCCL_MAX_CTAS": 128 // ranks}
    nccl = run("--comm=vendor", sizes=SMALL + LARGE, NCCL_GRAPH_MIXING_SUPPORT=0, **shared)
    print(f"\n{ranks} ranks, all-reduce of", *(size // KIB for size in SMALL + LARGE), "KiB")
    print("NCCL's time over the built-in kernel's:", ratios(nccl, built_in, SMALL + LARGE))
    for name, sizes, flags in [
        ("one-shot.xml", SMALL, ["--algorithm=one-shot"]),
        ("one-shot.json", SMALL, ["--algorithm=one-shot"]),
        ("two-shot.xml", LARGE, ["--algorithm=tree-per-rank-2"]),
        ("two-shot.json", LARGE, ["--algorithm=tree-per-rank-2"]),
        ("halving.xml", SMALL + LARGE, ["--algorithm=tree-per-rank-2", f"--nodes={ranks}"]),
    ]:
        measure("algo", "export", "allreduce", f"--ranks={ranks}", *flags, "-o", file := program.parent / name)
        times = run("--comm=bundled", "--algo", file, sizes=sizes)
        print(f"{name}: {ratios(times, built_in, sizes)} of the built-in time, NCCL {ratios(nccl, times, sizes)}")
    traced = run("--comm=bundled", "--trace", program.parent / "trace")
    print("traced, of the built-in time:", ratios(traced, built_in, SMALL + LARGE))
    print(f"creating a communicator: {built_in['create', 0] / 1e3:.0f} ms, NCCL {nccl['create', 0] / 1e3:.0f} ms")
    print(f"abort: {built_in['abort', 0] / 1e3:.1f} ms", flush=True)


def main() -> None:
    home = Path(sys.argv[2]).absolute()
    with tempfile.TemporaryDirectory() as directory:
        source, program = Path(__file__).with_name("gpu_threads.cpp"), Path(directory, "gpu_threads")
        flags = ["-O2", f"-I{home}/include", f"-L{home}/lib", "-l:libnccl.so.2"]
        subprocess.run(["nvcc", str(source), *flags, "-o", str(program)], check=True)
        for ranks in 2, 4, 8:
            report(program, home / "lib/libnccl.so.2", ranks)


if __name__ == "__main__":
    main()
