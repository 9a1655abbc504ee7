"""Gets the main thread into pdb when `rsrun debug` connects, and has `breakpoint()` wait for that in a batch job."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import os
import sys
import time

from _rsrun.hook.stacks import by_thread

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from types import FrameType

    from _rsrun.hook.pdb_session import Session

DEBUG_SIGNAL = _signal.SIGRTMAX - 4
# A main thread that has not come back to Python by then is looked at from outside.
SECONDS_TO_COME_BACK = 2.0
POLL_SECONDS = 0.1


class Debugger:
    def __init__(self, announce: Callable[[dict[str, object]], None]) -> None:
        self.announce = announce
        self.main_thread, self.pid = _thread.get_ident(), os.getpid()
        self.connections: list[int] = []
        self.session: Session | None = None
        # Held while another thread looks at the main one, which must then not go on.
        self.inspecting = _thread.allocate_lock()
        self.waiting = 0
        self.reads_stdin = False

    def install(self) -> None:
        try:
            _signal.signal(DEBUG_SIGNAL, self.on_signal)
        except ValueError:
            # This is not the main thread.
            return
        # Another debugger must be called by the program itself, to stop in the right frame.
        if sys.breakpointhook is sys.__breakpointhook__ and not os.environ.get("PYTHONBREAKPOINT") and not os.isatty(0):
            sys.breakpointhook = self.on_breakpoint

    def attach(self, connection: int) -> None:
        """It runs on a thread of its own."""
        if self.session and not self.session.is_closed:
            os.write(connection, b"Another debugger is attached to this rank.\n")
            os.close(connection)
            return
        self.connections.append(connection)
        # A program that has reset the signal would die of it.
        if not self.waiting and _signal.getsignal(DEBUG_SIGNAL) == self.on_signal:
            _signal.pthread_kill(self.main_thread, DEBUG_SIGNAL)
        time.sleep(SECONDS_TO_COME_BACK)
        with self.inspecting:
            self.open(by_thread("_current_frames").get(self.main_thread), can_step=False)

    def on_signal(self, number: int, frame: FrameType | None) -> None:
        with self.inspecting:
            pass
        self.open(frame, can_step=True)

    def open(self, frame: FrameType | None, can_step: bool) -> bool:
        """Returns whether there was a connection."""
        try:
            connection = self.connections.pop(0)
        except IndexError:
            return False
        from _rsrun.hook.pdb_session import Session

        self.session = Session(connection)
        self.session.stop_at(frame, can_step)
        return True

    def on_breakpoint(self, *arguments: object, **keywords: object) -> object:
        frame = sys._getframe(1)
        if os.environ.get("PYTHONBREAKPOINT"):
            return sys.__breakpointhook__(*arguments, **keywords)
        if self.session and not self.session.is_closed:
            self.session.stop_at(frame, can_step=True)
        elif self.reads_stdin or os.getpid() != self.pid or not has_stdin_ended():
            import pdb

            self.reads_stdin = True
            pdb.Pdb().set_trace(frame)
        else:
            self.wait_at(frame)
        return None

    def wait_at(self, frame: FrameType) -> None:
        code = frame.f_code
        self.waiting += 1
        self.announce({"Breakpoint": {"file": code.co_filename, "line": frame.f_lineno, "function": code.co_name}})
        try:
            while not self.connections:
                time.sleep(POLL_SECONDS)
        finally:
            self.waiting -= 1
        if not self.open(frame, can_step=True):
            self.wait_at(frame)


def has_stdin_ended() -> bool:
    """Nothing has come or will come, as from /dev/null."""
    import fcntl
    import select
    import termios

    try:
        is_ready = bool(select.select([0], [], [], 0)[0])
        return is_ready and fcntl.ioctl(0, termios.FIONREAD, bytes(4)) == bytes(4)
    except OSError:
        return True
