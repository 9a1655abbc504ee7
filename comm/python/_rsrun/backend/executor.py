"""One rank's end of a communicator on host memory: the functions of comm/ffi/src/host.rs."""

from __future__ import annotations

import ctypes
import os
import weakref
from collections.abc import Callable, Sequence
from ctypes import c_bool, c_double, c_size_t, c_ssize_t, c_uint64, c_void_p

from _rsrun import BUNDLE
from _rsrun.errors import lost_peer

ALL_REDUCE, REDUCE, BROADCAST, ALL_GATHER, REDUCE_SCATTER, GATHER, SCATTER = range(7)
ANY_RANK = -1
fails_at_exit = False

UniqueId = ctypes.c_char * 128
# ctypes releases the interpreter lock while a call blocks.
_library = ctypes.CDLL(os.path.join(BUNDLE, "_rsrun", "librsrun.so"))
_library.rsrunHostHasLostPeer.restype = c_bool


def bind(name: str, *types: type) -> Callable[..., None]:
    """The first parameter is always a pointer, and is not among `types`."""
    function = _library[f"rsrunHost{name}"]
    function.argtypes, function.restype = [c_void_p, *types], ctypes.c_char_p

    def call(*arguments: object) -> None:
        complaint = function(*arguments)
        if complaint is not None:
            message = f"rsrun: {complaint.decode(errors='replace')}"
            raise lost_peer(message) if _library.rsrunHostHasLostPeer() else RuntimeError(message)

    return call


_unique_id = bind("UniqueId")
_join = bind("Join", c_void_p, c_size_t, c_size_t, c_double)
_set_timeout = bind("SetTimeout", c_double)
_perform = bind("Perform", *[c_void_p] * 8)
_all_to_all = bind("AllToAll", c_void_p, c_void_p, c_void_p, c_size_t)
_barrier = bind("Barrier")
_post = bind("Post", c_uint64, c_bool, c_ssize_t, c_uint64, c_void_p, c_size_t, c_size_t)
_deliver = bind("Deliver", c_void_p)
_abort, _close, _drop = bind("Abort"), bind("Close"), bind("Drop")


def unique_id() -> bytes:
    _unique_id(made := UniqueId())
    return made.raw


def fail_at_exit() -> None:
    """Turns an exit code of 0 into 1. Python's exit handlers cannot. C's can, and run after Python's files are shut."""
    global fails_at_exit
    fails_at_exit = True
    ctypes.CDLL(None).on_exit(_library.rsrunHostExitUnsuccessfully, None)


class Executor:
    """Its connections end with the last reference to it, so no thread can be in a call then."""

    def __init__(self, unique_id: bytes, rank: int, ranks: int, seconds: float) -> None:
        self.rank, self.ranks, self._seconds, self._handle = rank, ranks, seconds, c_void_p()
        _join(ctypes.byref(self._handle), UniqueId.from_buffer_copy(unique_id), rank, ranks, seconds)
        weakref.finalize(self, _drop, self._handle).atexit = False

    def set_timeout(self, seconds: float) -> None:
        if seconds != self._seconds:
            _set_timeout(self._handle, seconds)
            self._seconds = seconds

    def perform(
        self,
        kind: int,
        root: int,
        source: int,
        into: int,
        count: int,
        data_type: int,
        operator: int = 0,
        factor: int = 0,
    ) -> None:
        _perform(self._handle, kind, root, source, into, count, data_type, operator, factor)

    def all_to_all(self, source: int, into: int, sent: Sequence[int], received: Sequence[int], data_type: int) -> None:
        _all_to_all(self._handle, source, into, (c_size_t * (2 * self.ranks))(*sent, *received), data_type)

    def barrier(self) -> None:
        _barrier(self._handle)

    def post(
        self, message_id: int, is_send: bool, peer: int, tag: int, buffer: int, count: int, data_type: int
    ) -> None:
        _post(self._handle, message_id, is_send, peer, tag, buffer, count, data_type)

    def deliver(self) -> tuple[int, int, Exception | None]:
        """The id, the peer and the error of a finished message. With id 0, no message will ever finish."""
        delivery, error = (c_uint64 * 2)(), None
        try:
            _deliver(self._handle, delivery)
        except RuntimeError as raised:
            # Its traceback would keep this executor alive.
            error = raised.with_traceback(None)
        return delivery[0], delivery[1], error

    def abort(self) -> None:
        _abort(self._handle)

    def close(self) -> None:
        _close(self._handle)
