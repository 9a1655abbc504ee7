"""Compiles cuda/ to kernels.ptx with NVRTC 12.2, whose output every driver from 535 on accepts.

Usage: compile.py [--check]. It needs the packages in requirements.txt beside it, and no GPU.
"""

import ctypes
import sys
import sysconfig
from pathlib import Path

HERE = Path(__file__).parent
NVIDIA = Path(sysconfig.get_paths()["purelib"]) / "nvidia"
SOURCE = "".join(f'#include "{name}.cuh"\n' for name in ["small", "large", "step", "exchange"]).encode()
OPTIONS = [
    "--gpu-architecture=compute_70",
    "--std=c++17",
    "--device-as-default-execution-space",
    # A fused multiply-add would give one rank other bits than its peers, which get the product rounded.
    "--fmad=false",
    f"-I{HERE / 'cuda'}",
    f"-I{NVIDIA / 'cuda_runtime/include'}",
    f"-I{NVIDIA / 'cuda_nvcc/include'}",
]


def compile_ptx() -> bytes:
    nvrtc = ctypes.CDLL(str(NVIDIA / "cuda_nvrtc/lib/libnvrtc.so.12"))
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), SOURCE, b"kernels.cu", 0, None, None)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value

    options = (ctypes.c_char_p * len(OPTIONS))(*(option.encode() for option in OPTIONS))
    if nvrtc.nvrtcCompileProgram(program, len(options), options) != 0:
        sys.exit(fetch("ProgramLog").decode())
    return fetch("PTX")


if __name__ == "__main__":
    target = HERE / "kernels.ptx"
    if sys.argv[1:] != ["--check"]:
        target.write_bytes(compile_ptx())
    elif target.read_bytes() != compile_ptx():
        sys.exit(f"{target} does not match its sources; run {sys.argv[0]}")
