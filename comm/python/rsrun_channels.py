"""Channels for your own CUDA kernels, made from a PyTorch process group. docs/channels.md is the manual.

A program that rsrun has started can import this module.
"""

from __future__ import annotations

import atexit
import ctypes
import math
import os
import weakref
from collections.abc import Sequence
from ctypes import byref, c_int, c_size_t, c_uint64, c_void_p
from typing import Any

import torch
import torch.distributed as dist
from _rsrun import BUNDLE
from _rsrun.errors import lost_peer

__all__ = ["INCLUDE_DIR", "Channels"]

INCLUDE_DIR = os.path.join(BUNDLE, "include")
_ALIGNMENT = 256
_REMOTE_ERROR = 6

# The copy that serves NCCL's calls, and so sees a communicator's abort.
_library = ctypes.CDLL(os.path.join(BUNDLE, "_rsrun", "nccl", "librsrun.so"))
_library.rsrunChannelsLastError.restype = ctypes.c_char_p
_library.rsrunChannelsJoin.argtypes = [c_void_p, c_void_p, c_size_t, c_size_t, c_int, c_void_p, c_size_t]


class _Info(ctypes.Structure):
    _fields_ = (
        *((name, c_uint64) for name in ("handle", "buffer", "bytes", "memory_peers")),
        *((name, c_int) for name in ("rank", "ranks")),
    )


def _check(code: int) -> None:
    if code != 0:
        message = _library.rsrunChannelsLastError().decode(errors="replace")
        raise lost_peer(message) if code == _REMOTE_ERROR else RuntimeError(message)


def _communicator(group: Any, device: torch.device) -> int:
    """The group's ncclComm_t, or 0 if it has none or PyTorch does not tell."""
    try:
        return int(group._get_backend(device)._comm_ptr())
    except (AttributeError, RuntimeError):
        return 0


class _Owner:
    """The channels and each of their tensors refer to this. The library's part ends with the last of them."""

    def __init__(self, key: c_void_p) -> None:
        self.key = key
        _check(_library.rsrunChannelsGetInfo(key, byref(info := _Info())))
        self.info = info
        weakref.finalize(self, _library.rsrunChannelsDestroy, key).atexit = False
        atexit.register(_library.rsrunChannelsClose, key)

    @property
    def __cuda_array_interface__(self) -> dict[str, object]:
        return {"shape": (self.info.bytes,), "typestr": "|u1", "data": (self.info.buffer, False), "version": 2}

    def as_tensor(self, device: torch.device) -> torch.Tensor:
        if device.type == "cuda":
            return torch.as_tensor(self, device=device)
        array: Any = (ctypes.c_char * self.info.bytes).from_address(self.info.buffer)
        array.owner = self
        return torch.frombuffer(array, dtype=torch.uint8)


class Channels:
    """This rank's channels to the other ranks of `group`, and a buffer of `size` bytes that they can reach.

    All ranks of the group make it together. It is on the current GPU, or in host memory if there is none.
    """

    def __init__(self, size: int, group: dist.ProcessGroup | None = None) -> None:
        if not 0 < size < 2**63:
            raise ValueError(f"rsrun: the buffer of channels cannot have {size} bytes")
        group = group or dist.distributed_c10d._get_default_group()
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)
        if self.rank < 0:
            raise ValueError("rsrun: this rank is not in the group, so it cannot make channels from it")
        number = torch.cuda.current_device() if torch.cuda.is_available() else -1
        self.device = torch.device("cuda", number) if number >= 0 else torch.device("cpu")

        unique_id = ctypes.create_string_buffer(128)
        if self.rank == 0:
            _check(_library.rsrunChannelsGetUniqueId(unique_id))
        dist.broadcast_object_list(passed := [unique_id.raw], dist.get_global_rank(group, 0), group)
        key, comm = c_void_p(), _communicator(group, self.device)
        _check(_library.rsrunChannelsJoin(byref(key), passed[0], self.rank, self.ranks, number, comm, size))
        self._owner = _Owner(key)
        self._buffer, self._used = self._owner.as_tensor(self.device), 0

        #: The address that a kernel takes as its `rsrun::Channels*`.
        self.handle: int = self._owner.info.handle
        #: The ranks to which there are memory channels, with this one.
        self.memory_peers = [peer for peer in range(self.ranks) if self._owner.info.memory_peers >> peer & 1]

    def tensor(self, shape: int | Sequence[int], dtype: torch.dtype = torch.float32) -> torch.Tensor:
        """The next part of the buffer, which starts as zeros. All ranks must take the same parts in the same order."""
        lengths = (shape,) if isinstance(shape, int) else tuple(shape)
        size = math.prod(lengths) * dtype.itemsize
        start, left = self._used, max(len(self._buffer) - self._used, 0)
        if min(lengths, default=0) < 0 or size > left:
            raise ValueError(f"rsrun: {dtype} of shape {lengths} does not fit the {left} bytes left in the buffer")
        self._used += size + -size % _ALIGNMENT
        return self._buffer[start : start + size].view(dtype).view(lengths)

    def check(self) -> None:
        """Raises if a kernel has made a bad call or waits for a lost peer, and after an abort. It never blocks."""
        _check(_library.rsrunChannelsCheck(self._owner.key))

    def abort(self) -> None:
        """Ends every wait on these channels for good. Any thread may call it."""
        _check(_library.rsrunChannelsAbort(self._owner.key))
