"""Puts rsrun's library in the place of NCCL."""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

LIBRARY = os.path.join(os.path.dirname(__file__), "nccl", "libnccl.so.2")

_served_by: Callable[[], bytes] = bytes


def serve_nccl(client: str) -> None:
    """`client` is a shared library that the program is about to load, or is empty if that opens NCCL by name."""
    global _served_by
    if os.environ.get("RSRUN_COMM", "vendor") == "vendor" or (client and not os.path.exists(client)):
        return
    try:
        import ctypes

        library = ctypes.CDLL(LIBRARY)
        library.ncclGetLastError.restype = library.rsrunServedBy.restype = ctypes.c_char_p
        if library.rsrunServeNccl(os.fsencode(client), os.fsencode(wheel_directory())) != 0:
            raise OSError(library.ncclGetLastError(None).decode(errors="replace").replace("rsrun: ", "", 1))
        _served_by = library.rsrunServedBy
    except (ImportError, OSError) as error:
        # A container may be unable to load the library. NVIDIA's then serves, which is no reason to fail.
        if os.environ.get("RANK") == "0":
            print(f"rsrun: NCCL calls go to NVIDIA's library, not to rsrun's: {error}", file=sys.stderr)


def served_by() -> str:
    """Which library has made this process's communicators. It never blocks."""
    return _served_by().decode(errors="replace")


def wheel_directory() -> str:
    directories = (os.path.abspath(os.path.join(entry, "nvidia", "nccl", "lib")) for entry in sys.path)
    return next(filter(os.path.isdir, directories), "")
