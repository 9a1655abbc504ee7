"""Where a rank is: its stage, its stack, and the call in which it waits for others. It only reads."""

from __future__ import annotations

import _thread
import gc
import os
import sys
import time

from _rsrun.records import Records, as_runs, in_group

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import Any

BUNDLE = os.path.dirname(os.path.dirname(__file__))
MAX_CHARS = 1000
MAX_CHAIN = 16
MAX_FRAMES = 64
# The main thread may be seen once more before the counters of a call that it has left come to rest.
MOVES_OF_A_SURVIVOR = 2

C10D = "torch.distributed.distributed_c10d"
# The functions of that module which wait for other ranks start with one of these.
WAITING_CALLS = tuple(
    "init_process_group new_group new_subgroups split_group destroy_process_group barrier monitored_barrier "
    "all_ broadcast reduce gather scatter send recv batch_isend_irecv".split()
)
# Reading the flight recorder's entries can take 0.1 s, so it is done only once nothing has moved for this long.
SECONDS_BEFORE_READING_ENTRIES = 1.5


class Whereabouts:
    def __init__(self) -> None:
        self.main_thread = _thread.get_ident()
        self.place: tuple[str | None, str | None] = None, None
        self.stage = "Started"
        self.counters: list[object] = []
        self.moved_at = time.monotonic()
        self.unfinished: dict[str, object] | None = None
        self.has_read_entries = False
        self.errors = Errors()

    def now(self) -> dict[str, object]:
        frames = []
        frame = of_thread("_current_frames", self.main_thread)
        while frame:
            frames.append((frame, frame.f_lineno))
            frame = frame.f_back
        counters, state = self.counters, self.describe(frames[::-1], ended=False)
        handled = of_thread("_current_exceptions", self.main_thread)
        # Before Python 3.12 it is what sys.exc_info() gives.
        error = handled[1] if isinstance(handled, tuple) else handled
        state["handling"] = self.errors.handling(error, has_moved=counters != self.counters)
        return state

    def at_exit(self, traceback: TracebackType | None) -> dict[str, object]:
        frames = []
        while traceback:
            frames.append((traceback.tb_frame, traceback.tb_lineno))
            traceback = traceback.tb_next
        return self.describe(frames, ended=True)

    def describe(self, frames: list[tuple[FrameType, int]], ended: bool) -> dict[str, object]:
        """`frames` has the outermost first."""
        shown = [(frame.f_code, line) for frame, line in frames if not is_machinery(frame)][-MAX_FRAMES:]
        stack = [{"file": code.co_filename, "line": line or 0, "function": code.co_name} for code, line in shown]
        state: dict[str, object] = {"stage": self.stage, "stack": stack, "moved": True}
        c10d: Any = sys.modules.get(C10D)
        if c10d is None or self.stage != "Imported":
            return state
        if c10d.is_initialized():
            if (str(c10d.get_rank()), str(c10d.get_world_size())) != self.place:
                # The program has made a world of its own, whose ranks are not the job's.
                return state
            state["stage"] = "Joined"

        records = Records(c10d)
        call = next((frame for frame, _ in frames if is_waiting_call(frame)), None)
        # A frame's address is reused at once, and to keep the frame would keep its tensors. So it gets a mark,
        # which matters only to a debugger that steps through this one call.
        state["moved"] = records.counters != self.counters or bool(call and call.f_trace_lines)
        if call:
            call.f_trace_lines = False
        if state["moved"]:
            self.counters, self.moved_at = records.counters, time.monotonic()
            self.unfinished, self.has_read_entries = None, False
        quiet_for = time.monotonic() - self.moved_at
        if not (call or ended or self.has_read_entries) and quiet_for > SECONDS_BEFORE_READING_ENTRIES:
            self.unfinished, self.has_read_entries = records.oldest_unfinished(), True
        state["call"] = self.describe_call(c10d, call) if call else self.unfinished
        state["is_waiting"] = bool(call or records.behind)
        state["collectives"] = records.collectives
        if records.collectives and not c10d.is_initialized():
            state["stage"] = "Left"
        return state

    def describe_call(self, c10d: Any, frame: FrameType) -> dict[str, object] | None:
        name, variables = frame.f_code.co_name, frame.f_locals
        if name == "init_process_group":
            if str(variables.get("world_size")) not in ("-1", self.place[1]):
                return None
            method = variables.get("init_method") or "env://"
            named = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
            return {"name": name, "store": named if method == "env://" else method.replace("tcp://", "")}
        if name.startswith(("send", "recv")):
            peer = variables.get("dst", variables.get("src"))
            return {"name": name, "members": as_runs([] if peer is None else [peer]), "is_pairwise": True}
        if name == "new_group" and variables.get("ranks") is not None:
            return {"name": name, "members": as_runs(sorted(variables["ranks"]))}
        return in_group(c10d, name, variables.get("group"))


def of_thread(table: str, thread: int) -> Any:
    """The thread's entry in what that function of `sys` returns. Python 3.9 has only frames, and no exceptions."""
    read: Any = getattr(sys, table, dict)
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        # The frames of a thread that runs meanwhile may be freed while they are read.
        return None
    if sys.version_info[:2] != (3, 11) or not gc.isenabled():
        return read().get(thread)
    # There the call can start a collection while it holds the lock on the threads, which may deadlock.
    gc.disable()
    try:
        return read().get(thread)
    finally:
        gc.enable()


def is_waiting_call(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == C10D and frame.f_code.co_name.startswith(WAITING_CALLS)


def is_machinery(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith(("<frozen ", BUNDLE)) or file.endswith("c10d_logger.py")


lost_peer_messages: list[str] = []


def lost_peer(message: str) -> RuntimeError:
    """The error for a peer that has gone or is late. Its message is noted, because torch's futures keep only that."""
    lost_peer_messages[:] = [*lost_peer_messages[-7:], message]
    return RuntimeError(message)


def only_raises() -> None:
    raise ValueError


RAISE_OPCODE = only_raises.__code__.co_code[-2]


class Errors:
    """Follows the exception that the main thread is handling, in `finally`, `__exit__` or `except`."""

    def __init__(self) -> None:
        self.mark: tuple[object, ...] | None = None
        self.moves = 0

    def handling(self, error: BaseException | None, has_moved: bool) -> dict[str, object] | None:
        """A program that goes on with its collectives has survived the exception."""
        if error is None or not is_failure(error):
            self.mark = None
            return None
        mark = mark_of(first_in_chain(error))
        is_new, self.mark = mark != self.mark, mark
        self.moves = 0 if is_new else self.moves + has_moved
        if self.moves >= MOVES_OF_A_SURVIVOR:
            return None
        return {**describe(first_in_chain(error)), "was_seen": not is_new}

    def uncaught(self, error: BaseException) -> dict[str, object]:
        first = first_in_chain(error)
        was_seen = mark_of(first) == self.mark
        is_survived = was_seen and self.moves >= MOVES_OF_A_SURVIVOR
        described = describe(first)
        # torch.distributed handles errors of its own on the way to the one that it raises.
        matters = first is not error and not is_survived and (described["origin"] != "Program" or not in_c10d(first))
        return {**describe(error), "earlier": described if matters else None, "was_seen": was_seen and not is_survived}

    def has_seen_system_exit(self) -> bool:
        return self.mark is not None and self.mark[1] is SystemExit


def is_failure(error: BaseException) -> bool:
    if isinstance(error, SystemExit):
        return error.code not in (None, 0)
    return isinstance(error, Exception) and not isinstance(error, (StopIteration, StopAsyncIteration))


def first_in_chain(error: BaseException) -> BaseException:
    for _ in range(MAX_CHAIN):
        earlier = error.__cause__ or error.__context__
        if earlier is None:
            break
        error = earlier
    return error


def steps(error: BaseException) -> list[TracebackType]:
    """From where it has come so far to where it was raised."""
    found, step = [], error.__traceback__
    while step:
        found.append(step)
        step = step.tb_next
    return found


def mark_of(error: BaseException) -> tuple[object, ...]:
    return id(error), type(error), [(step.tb_frame.f_code, step.tb_lasti) for step in steps(error)[-1:]]


def in_c10d(error: BaseException) -> bool:
    modules = (str(step.tb_frame.f_globals.get("__name__")) for step in steps(error)[-1:])
    return any(module.startswith("torch.distributed") for module in modules)


def origin_of(error: BaseException, text: str) -> str:
    """gloo, NCCL and PyTorch's store raise RuntimeErrors, from native code or from torch.distributed."""
    if any(message in text for message in lost_peer_messages):
        return "LostPeer"
    by_statement = any(step.tb_frame.f_code.co_code[step.tb_lasti] == RAISE_OPCODE for step in steps(error)[-1:])
    return "Foreign" if isinstance(error, RuntimeError) and (in_c10d(error) or not by_statement) else "Program"


def describe(error: BaseException) -> dict[str, object]:
    try:
        text = f"{type(error).__name__}: {error}"
    except Exception:
        text = type(error).__name__
    places = [(step.tb_frame.f_code, step.tb_lineno) for step in steps(error)[-MAX_FRAMES:]]
    stack = [
        {"file": code.co_filename, "line": line or 0, "function": code.co_name}
        for code, line in places
        if not code.co_filename.startswith(BUNDLE)
    ]
    return {"text": text[:MAX_CHARS], "origin": origin_of(error, text), "stack": stack}
