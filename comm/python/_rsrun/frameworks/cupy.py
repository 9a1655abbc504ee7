"""Gives CuPy the NCCL shim. It opens the wheel's NCCL by its path, unless one is loaded already."""

import os

from _rsrun.shim import serve_nccl


def before_import(directory: str) -> None:
    libraries = os.path.join(directory, "libs")
    for name in os.listdir(libraries) if os.path.isdir(libraries) else []:
        if name.startswith("nccl.") and name.endswith(".so"):
            serve_nccl(os.path.join(libraries, name))
