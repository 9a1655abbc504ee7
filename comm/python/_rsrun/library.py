"""Calls into librsrun.so. ctypes releases the interpreter lock while a call blocks."""

from __future__ import annotations

import ctypes
import os

shared_object = ctypes.CDLL(os.path.join(os.path.dirname(__file__), "librsrun.so"))
shared_object.ncclGetLastError.restype = ctypes.c_char_p

UniqueId = ctypes.c_char * 128


def call(name: str, *arguments: object) -> None:
    """Plain ints are passed as C ints, so addresses and sizes must be wrapped."""
    if getattr(shared_object, name)(*arguments) != 0:
        raise RuntimeError(shared_object.ncclGetLastError(None).decode(errors="replace"))
