"""Where a rank is: its stage, its stack, and the call in which it waits for others. It only reads."""

from __future__ import annotations

import _thread
import os
import sys
import time

from _rsrun import call_log
from _rsrun.errors import Errors
from _rsrun.hook import jax_state
from _rsrun.hook.records import Records, as_runs, in_group
from _rsrun.hook.stacks import by_thread, describe_stack, frames_up_to, thread_name

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType, TracebackType
    from typing import Any

    from _rsrun.hook.stacks import Frames


C10D = "torch.distributed.distributed_c10d"
# The functions of that module which wait for other ranks start with one of these.
WAITING_CALLS = tuple(
    "init_process_group new_group new_subgroups split_group destroy_process_group barrier monitored_barrier "
    "all_ broadcast reduce gather scatter send recv batch_isend_irecv".split()
)
# The functions' parameters for a tensor that has the same size and type on all ranks.
EQUAL_ARGUMENTS = {
    "all_reduce": "tensor",
    "broadcast": "tensor",
    "reduce": "tensor",
    "all_gather_into_tensor": "input_tensor",
    "reduce_scatter_tensor": "input",
}
MAX_THREADS = 24
MAX_FRAMES_OF_A_THREAD = 24
# Reading the flight recorder's entries can take 0.1 s, so it is done only once nothing has moved for this long.
SECONDS_BEFORE_READING_ENTRIES = 1.5


class RankState:
    def __init__(self) -> None:
        self.main_thread = _thread.get_ident()
        self.rank_and_size: tuple[str | None, str | None] = None, None
        self.own_world: tuple[int, int] | None = None
        self.stage = "Started"
        self.counters: list[object] = []
        self.moved_at = time.monotonic()
        self.unfinished: dict[str, object] | None = None
        self.has_read_entries = False
        self.errors = Errors()

    def now(self) -> dict[str, object]:
        frames = frames_up_to(by_thread("_current_frames").get(self.main_thread))
        counters, state = self.counters, self.describe(frames, ended=False)
        if frames and frames[0][0].f_code is getattr(sys.excepthook, "__code__", None):
            # The program's own frames have ended by now.
            state["stack"] = describe_stack([*frames_of(getattr(sys, "last_traceback", None)), *frames])
        handled = by_thread("_current_exceptions").get(self.main_thread)
        # Before Python 3.12 it is what sys.exc_info() gives.
        error = handled[1] if isinstance(handled, tuple) else handled
        state["handling"] = self.errors.handling(error, has_moved=counters != self.counters)
        return state

    def other_threads(self) -> list[dict[str, object]]:
        """One for each distinct stack."""
        c10d: Any = sys.modules.get(C10D)
        found: dict[str, dict[str, object]] = {}
        for thread, innermost in by_thread("_current_frames").items():
            frames = frames_up_to(innermost)
            stack = describe_stack(frames)[-MAX_FRAMES_OF_A_THREAD:]
            if thread in (self.main_thread, _thread.get_ident()) or not stack or len(found) == MAX_THREADS:
                continue
            call = next((self.describe_call(c10d, frame) for frame, _ in frames if is_waiting_call(frame)), None)
            found.setdefault(str(stack), {"name": thread_name(thread), "stack": stack, "call": call})
        return list(found.values())

    def at_exit(self, traceback: TracebackType | None) -> dict[str, object]:
        return self.describe(frames_of(traceback), ended=True)

    def describe(self, frames: Frames, ended: bool) -> dict[str, object]:
        state: dict[str, object] = {"stage": self.stage, "stack": describe_stack(frames), "moved": True}
        c10d: Any = sys.modules.get(C10D)
        if self.stage == "Imported" and not (c10d and c10d.is_initialized()):
            in_jax = jax_state.describe(frames)
            if in_jax:
                return {**state, **in_jax}
        if c10d is None or self.stage != "Imported":
            return state
        call = next((frame for frame, _ in frames if is_waiting_call(frame)), None)
        self.note_world(c10d, call)
        progress = {**state, **self.describe_progress(c10d, call, ended)}
        if self.own_world is None:
            return progress
        rank, size = self.own_world
        return (
            {**state, "own_world": {"rank": rank, "size": size, "state": progress}} if 0 <= rank < size > 1 else state
        )

    def note_world(self, c10d: Any, call: FrameType | None) -> None:
        """A program may make a world of its own, whose ranks are not the job's."""
        if c10d.is_initialized():
            rank, size = c10d.get_rank(), c10d.get_world_size()
            self.own_world = None if (str(rank), str(size)) == self.rank_and_size else (rank, size)
        elif call and call.f_code.co_name == "init_process_group":
            rank, size = (init_argument(call, name) for name in ("rank", "world_size"))
            self.own_world = None if size < 0 or str(size) == self.rank_and_size[1] else (rank, size)

    def describe_progress(self, c10d: Any, call: FrameType | None, ended: bool) -> dict[str, object]:
        state: dict[str, object] = {"stage": "Joined"} if c10d.is_initialized() else {}
        records = Records(c10d)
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
        state["groups"] = getattr(c10d._world, "group_count", None)
        if (records.collectives or call_log.counts) and not c10d.is_initialized():
            state["stage"] = "Left"
        return state

    def describe_call(self, c10d: Any, frame: FrameType) -> dict[str, object] | None:
        name, variables = frame.f_code.co_name, frame.f_locals
        if name == "init_process_group":
            method = variables.get("init_method") or "env://"
            named = f"{os.environ.get('MASTER_ADDR')}:{os.environ.get('MASTER_PORT')}"
            return {"name": name, "store": named if method == "env://" else method.replace("tcp://", "")}
        if name.startswith(("send", "recv")):
            peer = variables.get("dst", variables.get("src"))
            return {"name": name, "members": as_runs([] if peer is None else [peer]), "is_pairwise": True}
        if name == "new_group" and variables.get("ranks") is not None:
            return {"name": name, "members": as_runs(sorted(variables["ranks"]))}
        return {**in_group(c10d, name, variables.get("group")), "argument": argument_of(name, variables)}


def is_waiting_call(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == C10D and frame.f_code.co_name.startswith(WAITING_CALLS)


def init_argument(call: FrameType, name: str) -> int:
    """What `init_process_group` was given or takes from the environment, or -1."""
    texts = str(call.f_locals.get(name)), os.environ.get(name.upper(), "")
    return next((int(text) for text in texts if text.isdecimal()), -1)


def argument_of(name: str, variables: dict[str, Any]) -> str | None:
    """The size and type that must be the same on all ranks, as in `4 float32`."""
    tensor = variables.get(EQUAL_ARGUMENTS.get(name, ""))
    torch: Any = sys.modules["torch"]
    # A subclass could run the program's code.
    if tensor is None or type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        return None
    return f"{tensor.numel()} {str(tensor.dtype).replace('torch.', '')}"


def frames_of(traceback: TracebackType | None) -> Frames:
    frames = []
    while traceback:
        frames.append((traceback.tb_frame, traceback.tb_lineno))
        traceback = traceback.tb_next
    return frames
