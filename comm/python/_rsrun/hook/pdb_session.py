"""pdb on a connection from `rsrun debug`. However that ends, the program goes on."""

from __future__ import annotations

import contextlib
import ctypes
import io
import pdb
import socket
import sys
from types import FrameType

from _rsrun.hook.stacks import frames_up_to


class Stream(io.TextIOBase):
    """A connection that has broken reads as ended, and takes all that is written."""

    def __init__(self, descriptor: int) -> None:
        self.socket = socket.socket(fileno=descriptor)
        self.socket.settimeout(None)
        self.lines = self.socket.makefile("r", encoding="utf-8", errors="replace")

    def readline(self, size: int = -1) -> str:  # type: ignore[override]
        with contextlib.suppress(OSError, ValueError):
            return self.lines.readline()
        return ""

    def write(self, text: str) -> int:
        with contextlib.suppress(OSError):
            self.socket.sendall(text.encode(errors="replace"), socket.MSG_NOSIGNAL)
        return len(text)

    def disconnect(self) -> None:
        # A child that was forked meanwhile has the descriptor too.
        with contextlib.suppress(OSError):
            self.socket.shutdown(socket.SHUT_RDWR)
        self.lines.close()
        self.socket.close()


class Session(pdb.Pdb):
    def __init__(self, connection: int) -> None:
        self.stream = Stream(connection)
        super().__init__(stdin=self.stream, stdout=self.stream, nosigint=True, readrc=False)  # type: ignore[arg-type]
        self.is_closed = False

    def stop_at(self, frame: FrameType | None, can_step: bool) -> None:
        """Unlike `set_trace`, it gives a prompt at once, also in the middle of a `sleep`."""
        frames = [its for its, _ in frames_up_to(frame)]
        if not can_step:
            self.message("The rank is in native code. You can look at its frames, but not step.")
        self.reset()
        self.botframe = frames[0] if frames else None
        if frames:
            self.interaction(frame, None)
        if can_step and frames and sys.version_info < (3, 13):
            # Python stores what was assigned to local variables only after a trace function.
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(frame), 0)
        if not (can_step and frames):
            self.set_quit()
        if not self.is_closed:
            for its in frames:
                its.f_trace = self.trace_dispatch
            sys.settrace(self.trace_dispatch)

    def set_continue(self) -> None:
        super().set_continue()
        if not self.breaks:
            self.is_closed = True
            self.stream.disconnect()

    def set_quit(self) -> None:
        self.clear_all_breaks()
        self.set_continue()
