"""What a process that torch has forked from a rank, such as a DataLoader's worker, says of itself.

It leaves torch alone, whose locks another thread may have held at the fork.
"""

from __future__ import annotations

import _thread

from _rsrun.hook.stacks import by_thread, describe_stack, frames_up_to

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType


def is_fork(frame: FrameType) -> bool:
    return frame.f_globals.get("__name__") == "multiprocessing.popen_fork"


def is_torchs_worker(caller: FrameType | None) -> bool:
    """Other children get no thread, because they may need to have just one, as for `unshare`."""
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in frames_up_to(caller)]
    starter = next((module for module in reversed(modules) if not module.startswith("multiprocessing.")), "")
    return caller is not None and is_fork(caller) and starter.startswith(("torch.", "torchdata."))


class WorkerState:
    def __init__(self) -> None:
        self.main_thread = _thread.get_ident()

    def stack(self) -> list[dict[str, object]]:
        """Without the frames that it has inherited."""
        frames = frames_up_to(by_thread("_current_frames").get(self.main_thread))
        forks = [index for index, (frame, _) in enumerate(frames) if is_fork(frame)]
        return describe_stack(frames[forks[-1] + 1 :] if forks else frames)
