"""Reads the stacks of this process's threads."""

from __future__ import annotations

import gc
import sys

from _rsrun import BUNDLE
from _rsrun.errors import MAX_FRAMES

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType
    from typing import Any, List, Tuple

    # With their line numbers, and the outermost first.
    Frames = List[Tuple[FrameType, int]]


def by_thread(table: str) -> dict[int, Any]:
    """What that function of `sys` returns. Python 3.9 has only frames, and no exceptions."""
    read: Any = getattr(sys, table, dict)
    if not getattr(sys, "_is_gil_enabled", lambda: True)():
        # The frames of a thread that runs meanwhile may be freed while they are read.
        return {}
    # In Python 3.11 the call can start a collection while it holds the lock on the threads, which may deadlock.
    pauses_collector = sys.version_info[:2] == (3, 11) and gc.isenabled()
    if pauses_collector:
        gc.disable()
    try:
        return dict(read())
    finally:
        if pauses_collector:
            gc.enable()


def frames_up_to(frame: FrameType | None) -> Frames:
    frames = []
    while frame:
        frames.append((frame, frame.f_lineno))
        frame = frame.f_back
    return frames[::-1]


def describe_stack(frames: Frames) -> list[dict[str, object]]:
    shown = [(frame.f_code, line) for frame, line in frames if not is_machinery(frame)][-MAX_FRAMES:]
    return [{"file": code.co_filename, "line": line or 0, "function": code.co_name} for code, line in shown]


def is_machinery(frame: FrameType) -> bool:
    file = frame.f_code.co_filename
    return file.startswith(("<frozen ", BUNDLE)) or file.endswith("c10d_logger.py")


def thread_name(thread: int) -> str:
    """It takes none of the locks of `threading`, which the program may hold."""
    known = getattr(sys.modules.get("threading"), "_active", {}).get(thread)
    return str(known.name)[:60] if known else "without a name"
