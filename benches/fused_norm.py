"""The fused kernel of examples/allreduce_norm.cu against NCCL's all-reduce followed by an add-and-norm kernel.

Usage: fused_norm.py RSRUN LIBNCCL. LIBNCCL names a libnccl.so.2 from 2.30 on. It needs nvcc and one GPU, on which it
starts and quits MPS. Both sides run from graphs and in turns, and may fill 128 multiprocessors over all ranks.
"""

import contextlib
import ctypes
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

RANKS = (2, 4, 8)
TOKENS = (1, 2, 4, 8, 16, 32, 64)
HIDDEN = 4096
BLOCKS = 128
CALLS = 50
ROUNDS = 15
PATIENCE = 60
NCCL_BFLOAT16, NCCL_SUM = 9, 0


class UniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 128),)


def succeed(code: int) -> None:
    if code != 0:
        raise RuntimeError(f"NCCL or CUDA has returned {code}")


def await_file(path: Path, may_wait: Callable[[], bool] = lambda: True) -> None:
    deadline = time.monotonic() + PATIENCE
    while not path.exists():
        if time.monotonic() > deadline or not may_wait():
            sys.exit(f"gave up waiting for {path.name}")
        time.sleep(0.02)


def run_rank(directory: Path) -> None:
    import torch
    import torch.distributed as dist

    sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "examples"))
    import allreduce_norm as example

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    torch.manual_seed(rank)
    weight = torch.ones(HIDDEN, device="cuda", dtype=torch.bfloat16)

    nccl, comm, unique_id = ctypes.CDLL(os.environ["LD_PRELOAD"]), ctypes.c_void_p(), UniqueId()
    if rank == 0:
        succeed(nccl.ncclGetUniqueId(ctypes.byref(unique_id)))
    dist.broadcast_object_list(ids := [bytes(unique_id)])
    succeed(nccl.ncclCommInitRank(ctypes.byref(comm), ranks, UniqueId.from_buffer_copy(ids[0]), rank))
    nccl.ncclAllReduce.argtypes = [ctypes.c_void_p] * 7
    await_file(directory / "kernels.so")
    kernels = ctypes.CDLL(str(directory / "kernels.so"))
    kernels.launch_norm.argtypes = [*[ctypes.c_void_p] * 5, ctypes.c_int, ctypes.c_int, ctypes.c_float]
    # Two of its blocks fit on a multiprocessor, and one of NCCL's.
    fused = example.FusedNorm(kernels, weight, 2 * BLOCKS // ranks)

    def unfused(x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        total, output, stream = torch.empty_like(x), torch.empty_like(x), torch.cuda.current_stream().cuda_stream
        succeed(nccl.ncclAllReduce(x.data_ptr(), total.data_ptr(), x.numel(), NCCL_BFLOAT16, NCCL_SUM, comm, stream))
        pointers = (tensor.data_ptr() for tensor in (total, residual, weight, output))
        succeed(kernels.launch_norm(*pointers, stream, *x.shape, example.EPSILON))
        return output

    def captured(call: Callable[..., torch.Tensor], x: torch.Tensor, residual: torch.Tensor) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.stream(torch.cuda.Stream()):
            graph.capture_begin(capture_error_mode="thread_local")
            for _ in range(CALLS):
                call(x, residual)
            graph.capture_end()
        return graph

    def microseconds(graph: torch.cuda.CUDAGraph) -> float:
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        dist.barrier()
        # These bring the ranks into step, and let the host get ahead.
        graph.replay()
        graph.replay()
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3 / CALLS

    data = {tokens: torch.randn(2, tokens, HIDDEN).bfloat16().cuda() for tokens in TOKENS}
    for x, residual in data.values():
        results = [call(x, residual.clone()).cpu() for call in (unfused, fused)]
        torch.testing.assert_close(results[0], results[1], rtol=0.05, atol=0.1)
    graphs = {tokens: [captured(call, *data[tokens]) for call in (unfused, fused)] for tokens in TOKENS}
    dist.barrier()
    (directory / f"{ranks} ranks are ready").touch()
    await_file(directory / f"the turn of {ranks} ranks")
    for tokens in TOKENS:
        rounds = [[microseconds(graph) for graph in graphs[tokens]] for _ in range(ROUNDS)]
        columns = [*zip(*rounds, strict=True), [theirs / ours for theirs, ours in rounds]]
        cells = ("{1:.2f} ({0:.2f} to {2:.2f})".format(*statistics.quantiles(column)) for column in columns)
        if rank == 0:
            print(f"| {ranks} | {tokens} | {' | '.join(cells)} |", flush=True)
    dist.barrier()
    (directory / f"{ranks} ranks are done").touch()
    # An exit would disturb the job that is being timed.
    await_file(directory / "the end")
    os._exit(0)


def main(rsrun: str, library: str) -> None:
    with tempfile.TemporaryDirectory(dir="/tmp") as name, contextlib.ExitStack() as stack:
        directory = Path(name)
        os.environ.update(CUDA_MPS_PIPE_DIRECTORY=name, CUDA_MPS_LOG_DIRECTORY=name)
        os.environ.update(NCCL_MULTI_RANK_GPU_ENABLE="1", NCCL_CGA_CLUSTER_SIZE="0", NCCL_SOCKET_IFNAME="lo")
        os.environ.update(NCCL_GRAPH_MIXING_SUPPORT="0")
        subprocess.run(["nvidia-cuda-mps-control", "-d"], check=True)
        stack.callback(subprocess.run, ["nvidia-cuda-mps-control"], input=b"quit -t 5\n", timeout=PATIENCE)

        # Starting takes longer than timing, so the jobs start together and are then timed one by one.
        jobs = []
        for ranks in RANKS:
            env = {"NCCL_MAX_CTAS": str(BLOCKS // ranks), "RSRUN_CLAIMS_DIR": tempfile.mkdtemp(dir=name)}
            command = [rsrun, f"--nproc-per-node={ranks}", "--comm=vendor", "--no-python", "env"]
            command += [f"LD_PRELOAD={os.path.abspath(library)}", sys.executable, __file__, "--rank", name]
            jobs.append(stack.enter_context(subprocess.Popen(command, env=os.environ | env)))
            stack.callback(jobs[-1].terminate)
        headers = subprocess.check_output([rsrun, "--print-include-dir"], text=True).strip()
        compiler = ["nvcc", "-shared", "-Xcompiler=-fPIC", "-arch=native", f"-I{headers}"]
        subprocess.run([*compiler, Path(__file__).with_suffix(".cu"), "-o", directory / "draft.so"], check=True)
        (directory / "draft.so").rename(directory / "kernels.so")

        def await_ranks(ranks: int, state: str) -> None:
            await_file(directory / f"{ranks} ranks are {state}", lambda: all(job.poll() is None for job in jobs))

        for ranks in RANKS:
            await_ranks(ranks, "ready")
        print("Medians, with their quartiles.\n\n| Ranks | Tokens | NCCL and norm, µs | Fused, µs | Ratio |")
        print("|---|---|---|---|---|", flush=True)
        for ranks in RANKS:
            (directory / f"the turn of {ranks} ranks").touch()
            await_ranks(ranks, "done")
        (directory / "the end").touch()
        for job in jobs:
            job.wait(PATIENCE)


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    run_rank(Path(sys.argv[2])) if sys.argv[1] == "--rank" else main(*sys.argv[1:])
