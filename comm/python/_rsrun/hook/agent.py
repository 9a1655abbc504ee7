"""The rank's line to its agent: a thread that says where the program is, and a notice when it begins to end.

Nothing is imported after the start, so that answers still come when the file system hangs.
"""

from __future__ import annotations

import _json
import _signal  # type: ignore[import-not-found]
import _socket
import _thread
import atexit
import faulthandler
import os
import sys

from _rsrun import BUNDLE, call_log
from _rsrun.hook.debugger import Debugger
from _rsrun.hook.gloo_calls import GlooCalls
from _rsrun.hook.rank_state import RankState
from _rsrun.hook.worker import WorkerState, is_torchs_worker

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import TracebackType

# The agent folds what stands between these on stderr with the other ranks' tracebacks.
TRACEBACK_BEGINS = b"\x1b]rsrun;traceback\x07"
TRACEBACK_ENDS = b"\x1b]rsrun;end\x07"
STACK_SIGNAL = _signal.SIGRTMAX - 3
# Asks also for the other threads.
FULL_QUESTION = b"!"
# It comes with a connection, unless this process has no descriptor left.
DEBUG_REQUEST = b"d"

to_json = _json.make_encoder(None, repr, _json.encode_basestring, None, ":", ",", False, False, False)


def identity(descriptor: int) -> str:
    try:
        status = os.fstat(descriptor)
    except OSError:
        return ""
    return f"{status.st_dev}:{status.st_ino}"


def first_thing_at_exit(action: Callable[[], object]) -> None:
    """Python waits for the program's threads before it runs exit handlers, but has earlier ones for `threading`. Of
    either kind, the newest is the first to run."""
    getattr(sys.modules.get("threading"), "_register_atexit", atexit.register)(action)


def start_thread(function: Callable[[], None], *signals: int) -> None:
    """The thread inherits a mask, and so never takes a signal that is meant for the program."""
    mask = _signal.pthread_sigmask(_signal.SIG_SETMASK, _signal.valid_signals() - set(signals))
    try:
        _thread.start_new_thread(function, ())
    finally:
        _signal.pthread_sigmask(_signal.SIG_SETMASK, mask)


class Line:
    """One process's socket."""

    def __init__(self, address: str, key: str) -> None:
        self.address, self.key, self.pid = address, key, os.getpid()
        self.socket = _socket.socket(_socket.AF_UNIX, _socket.SOCK_DGRAM)
        self.socket.bind("")
        # From now on the kernel lets nobody else send to this socket.
        self.socket.connect("\0" + address)
        self.socket_identity = identity(self.socket.fileno())

    def is_connected(self) -> bool:
        """A program that closes all descriptors may have reused ours."""
        return identity(self.socket.fileno()) == self.socket_identity

    def send(self, news: dict[str, object]) -> None:
        message = "".join(to_json({"key": self.key, "pid": self.pid, "news": news}, 0))
        try:
            if self.is_connected():
                self.socket.send(message.encode(errors="replace"), _socket.MSG_NOSIGNAL)
        except OSError:
            pass

    def questions(self) -> Iterator[bytes]:
        while self.is_connected():
            try:
                question, rights, _, _ = self.socket.recvmsg(1, _socket.CMSG_SPACE(4), _socket.MSG_CMSG_CLOEXEC)
            except OSError:
                return
            if rights:
                self.take_connection(int.from_bytes(rights[0][2], sys.byteorder))
            elif question != DEBUG_REQUEST:
                yield question

    def take_connection(self, descriptor: int) -> None:
        os.close(descriptor)


def answer_as_worker(line: Line, state: WorkerState) -> None:
    line.send({"WorkerStack": []})
    for _ in line.questions():
        line.send({"WorkerStack": state.stack()})


class Agent(Line):
    def __init__(self, address: str, key: str, stderr: str, rank_state: RankState) -> None:
        super().__init__(address, key)
        self.stderr, self.rank_state = stderr, rank_state
        # In a forked worker, the worker's own.
        self.open_line: Line = self
        self.answering = _thread.allocate_lock()
        self.debugger = Debugger(self.send)
        self.gloo_calls = GlooCalls() if "RSRUN_TRACE" in os.environ else None

    def start(self) -> None:
        self.rank_state.rank_and_size = os.environ.get("RANK"), os.environ.get("WORLD_SIZE")
        self.print_exception, sys.excepthook = sys.excepthook, self.mark_exception
        atexit.register(self.on_exit)
        self.debugger.install()
        os.register_at_fork(after_in_child=self.after_fork)
        if sys.stderr and not faulthandler.is_enabled():
            faulthandler.enable(2)
        # The agent opens the other end through /proc when it wants the stack of a rank that holds the GIL.
        unused, stack_pipe = os.pipe()
        os.close(unused)
        faulthandler.register(STACK_SIGNAL, stack_pipe)
        start_thread(lambda: self.answer_questions(stack_pipe), STACK_SIGNAL)

    def take_connection(self, descriptor: int) -> None:
        start_thread(lambda: self.debugger.attach(descriptor))

    def after_fork(self) -> None:
        # The agent takes a process for alive as long as any holds its socket.
        if self.open_line.is_connected():
            self.open_line.socket.close()
        if is_torchs_worker(sys._getframe().f_back):
            try:
                line, state = Line(self.address, self.key), WorkerState()
                self.open_line = line
                start_thread(lambda: answer_as_worker(line, state))
            except (OSError, RuntimeError):
                return

    def answer_questions(self, stack_pipe: int) -> None:
        thread = _thread.get_native_id()
        self.send({"Hello": {"thread": thread, "signal": STACK_SIGNAL, "pipe": [stack_pipe, identity(stack_pipe)]}})
        for question in self.questions():
            with self.answering:
                try:
                    if question == FULL_QUESTION:
                        self.send({"Threads": self.rank_state.other_threads()})
                    self.send({"Answer": self.rank_state.now()})
                except Exception:
                    # The program has changed a group while it was being read. The next question follows soon.
                    self.send({"Answer": None})
                self.send_calls()
                self.send_gloo_calls(is_last=False)

    def send_calls(self) -> None:
        try:
            batch = call_log.take()
        except Exception:
            # A call with wrong arguments was noted before it failed.
            return
        if batch and self.rank_state.own_world is None:
            self.send({"Calls": batch})

    def send_gloo_calls(self, is_last: bool) -> None:
        if self.gloo_calls and "torch" in sys.modules and self.rank_state.stage == "Imported":
            for calls in self.gloo_calls.read(self.rank_state.rank_and_size, is_last):
                self.send({"GlooCalls": calls})

    def mark_exception(self, kind: type[BaseException], error: BaseException, traceback: TracebackType | None) -> None:
        # A program may also call the hook for an exception that it survives.
        if os.getpid() == self.pid and error is getattr(sys, "last_value", None) and not hasattr(sys, "ps1"):
            self.send_exit_notice()
            if identity(2) == self.stderr:
                os.write(2, TRACEBACK_BEGINS)
                # torch's hook prints after this one has returned.
                first_thing_at_exit(lambda: os.write(2, TRACEBACK_ENDS))
        # Under --preload, the outermost frames are ours.
        while traceback and traceback.tb_frame.f_code.co_filename.startswith(BUNDLE):
            traceback = error.__traceback__ = traceback.tb_next
        self.print_exception(kind, error, traceback)

    def on_exit(self) -> None:
        if os.getpid() == self.pid:
            # For good: a thread that is inside torch when the interpreter ends would abort the process.
            self.answering.acquire(timeout=2)
            self.send_exit_notice()
            self.send_calls()
            self.send_gloo_calls(is_last=True)

    def send_exit_notice(self) -> None:
        """Tells the agent when this rank began to end, which is before its peers can fail because of it."""
        error, errors = getattr(sys, "last_value", None), self.rank_state.errors
        try:
            raised = None if error is None else errors.uncaught(error)
            was_seen = raised["was_seen"] if raised else errors.has_seen_system_exit()
            state = self.rank_state.at_exit(getattr(sys, "last_traceback", None))
        except Exception:
            return
        self.send({"Exiting": {"raised": raised, "was_seen": was_seen, "state": state}})

    def report_missing_bundle(self) -> None:
        self.send({"BundleIsMissing": None})
