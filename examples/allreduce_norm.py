"""Calls the kernel in allreduce_norm.cu from PyTorch, captures it in a graph, and compares it with PyTorch's result.

Usage: rsrun --nproc-per-node 2 allreduce_norm.py. It needs nvcc, and all ranks on one node.
"""

from __future__ import annotations

import ctypes
import os
import subprocess
import tempfile
from pathlib import Path

import rsrun_channels
import torch
import torch.distributed as dist

EPSILON = 1e-6
PACKET_BYTES = 32
PACKETS_PER_THREAD = 3


def compile_and_load(source: Path) -> ctypes.CDLL:
    """Rank 0 compiles for all."""
    with tempfile.TemporaryDirectory() as directory:
        paths = [os.path.join(directory, "kernel.so")]
        if dist.get_rank() == 0:
            flags = ["-shared", "-Xcompiler=-fPIC", "-arch=sm_{}{}".format(*torch.cuda.get_device_capability())]
            subprocess.run(["nvcc", *flags, "-I", rsrun_channels.INCLUDE_DIR, source, "-o", paths[0]], check=True)
        dist.broadcast_object_list(paths)
        library = ctypes.CDLL(paths[0])
        dist.barrier()
    return library


class FusedNorm:
    """Adds the sum of all ranks' `x` to `residual` in place, and returns the RMSNorm of that."""

    def __init__(self, library: ctypes.CDLL, weight: torch.Tensor, blocks: int = 16) -> None:
        if len(weight) not in range(256, 8193, 256):
            raise ValueError(f"the hidden size must be a multiple of 256 up to 8192, not {len(weight)}")
        if dist.get_world_size() > 32:
            raise ValueError("the kernel serves at most 32 ranks")
        self.launch, self.weight, self.blocks = library.launch_fused_norm, weight, blocks
        self.launch.argtypes = [*[ctypes.c_void_p] * 7, *[ctypes.c_int] * 3, ctypes.c_float]
        size = 2 * blocks * PACKETS_PER_THREAD * len(weight) // 8 * PACKET_BYTES
        self.channels = rsrun_channels.Channels(size)
        self.packets = self.channels.tensor(size, torch.uint8)

    def __call__(self, x: torch.Tensor, residual: torch.Tensor) -> torch.Tensor:
        output = torch.empty_like(x)
        tensors = self.packets, x, residual, self.weight, output
        is_bf16 = all(tensor.dtype == torch.bfloat16 and tensor.is_contiguous() for tensor in tensors[1:])
        if not (is_bf16 and x.shape == residual.shape == (len(x), len(self.weight))):
            raise ValueError("x and the residual must be contiguous bf16 tensors of tokens by the hidden size")
        pointers = self.channels.handle, *(tensor.data_ptr() for tensor in tensors)
        if error := self.launch(*pointers, torch.cuda.current_stream().cuda_stream, *x.shape, self.blocks, EPSILON):
            raise RuntimeError(f"the launch failed with CUDA error {error}")
        return output


def unfused(x: torch.Tensor, residual: torch.Tensor, weight: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    dist.all_reduce(total := x.float())
    residual = residual + total.bfloat16()
    scale = torch.rsqrt(residual.float().square().mean(-1, keepdim=True) + EPSILON)
    return (residual * scale * weight).bfloat16(), residual


def main() -> None:
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    torch.manual_seed(0)
    weight = torch.randn(4096, device="cuda").bfloat16()
    x, residual = torch.randn(2, 40, 4096, device="cuda").bfloat16()
    torch.manual_seed(1 + dist.get_rank())
    fused_norm = FusedNorm(compile_and_load(Path(__file__).with_suffix(".cu")), weight)

    # The first launch loads the kernel, which must not happen during the capture.
    fused_norm(x, residual)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = fused_norm(x, residual)
    for _ in range(5):
        expected = unfused(x.normal_(), residual, weight)
        graph.replay()
        torch.cuda.synchronize()
        torch.testing.assert_close((output, residual), expected, rtol=0.02, atol=0.05)
    print(f"rank {dist.get_rank()}: 5 replays match PyTorch's result")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
