"""Describes a rank's exceptions for its agent, and tells those that only blame a peer from the rank's own."""

from __future__ import annotations

import sys

from _rsrun import BUNDLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import TracebackType

MAX_CHARS = 1000
MAX_CHAIN = 16
MAX_FRAMES = 64
# The main thread may be seen once more before the counters of a call that it has left come to rest.
MOVES_OF_A_SURVIVOR = 2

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
    return {"text": text[:MAX_CHARS], "origin": origin_of(error, text), "stack": stack, "python": sys.executable}
