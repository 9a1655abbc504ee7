"""Compiles cuda/ to ptx/ and cubin/ with CUDA 12.2, whose output every driver from 535 on accepts.

Usage: compile.py [--check]. It needs the packages that scripts/lint installs, and no GPU.
"""

import ctypes
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

HERE = Path(__file__).parent
NVIDIA = Path(sysconfig.get_paths()["purelib"]) / "nvidia"
COLLECTIVES = ["small", "packet_plan", "large", "group", "pack", "step", "exchange", "proxy"]
# Each file's headers, and whether its kernels can record. The driver compiles a whole module when it is
# loaded, so what few jobs need has one of its own.
MODULES = {
    "sm_70/collectives": (COLLECTIVES, False),
    "sm_70/collectives-traced": (COLLECTIVES, True),
    "sm_90/collectives": (COLLECTIVES, False),
    "sm_90/collectives-traced": (COLLECTIVES, True),
    "sm_70/plan": (["plan"], False),
    "sm_70/plan-traced": (["plan"], True),
    "sm_70/marks": (["marks"], True),
    "sm_70/tune": (["tune"], False),
}
PTXAS = NVIDIA / "cuda_nvcc/bin/ptxas"
# CUDA 12.8's is the first that knows Blackwell, as is its driver.
BLACKWELL_PTXAS = Path(sys.prefix) / "blackwell/nvidia/cuda_nvcc/bin/ptxas"
CUBINS = {
    "sm_80": (PTXAS, "sm_70/collectives"),
    "sm_90": (PTXAS, "sm_90/collectives"),
    "sm_100": (BLACKWELL_PTXAS, "sm_90/collectives"),
    "sm_120": (BLACKWELL_PTXAS, "sm_90/collectives"),
}
OPTIONS = [
    "--std=c++17",
    "--device-as-default-execution-space",
    # A fused multiply-add would give one rank other bits than its peers, which get the product rounded.
    "--fmad=false",
    f"-I{HERE / 'cuda'}",
    f"-I{HERE / 'include'}",
    f"-I{NVIDIA / 'cuda_runtime/include'}",
    f"-I{NVIDIA / 'cuda_nvcc/include'}",
]


def compile_ptx(module: str) -> bytes:
    headers, is_traced = MODULES[module]
    architecture = Path(module).parent.name.replace("sm_", "compute_")
    flags = [*OPTIONS, f"--gpu-architecture={architecture}", f"-DTRACED={int(is_traced)}"]
    source = "".join(f'#include "{name}.cuh"\n' for name in headers).encode()
    nvrtc = ctypes.CDLL(str(NVIDIA / "cuda_nvrtc/lib/libnvrtc.so.12"))
    program = ctypes.c_void_p()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source, b"kernels.cu", 0, None, None)

    def fetch(what: str) -> bytes:
        size = ctypes.c_size_t()
        getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
        text = ctypes.create_string_buffer(size.value)
        getattr(nvrtc, f"nvrtcGet{what}")(program, text)
        return text.value

    options = (ctypes.c_char_p * len(flags))(*(flag.encode() for flag in flags))
    if nvrtc.nvrtcCompileProgram(program, len(options), options) != 0:
        sys.exit(fetch("ProgramLog").decode())
    return fetch("PTX")


def assemble(architecture: str) -> bytes:
    ptxas, module = CUBINS[architecture]
    with tempfile.NamedTemporaryFile() as output:
        subprocess.run([ptxas, "-arch", architecture, HERE / f"ptx/{module}.ptx", "-o", output.name], check=True)
        return Path(output.name).read_bytes()


def save(target: Path, code: bytes) -> None:
    if sys.argv[1:] != ["--check"]:
        target.write_bytes(code)
    elif target.read_bytes() != code:
        sys.exit(f"{target} does not match its sources; run {sys.argv[0]}")


if __name__ == "__main__":
    for module in MODULES:
        save(HERE / f"ptx/{module}.ptx", compile_ptx(module))
    for architecture in CUBINS:
        save(HERE / f"cubin/{architecture}.cubin", assemble(architecture))
