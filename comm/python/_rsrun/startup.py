"""Prepares a rank's interpreter. Every Python process of the job runs this, so it imports next to nothing."""

from __future__ import annotations

import atexit
import os
import sys
from importlib.machinery import PathFinder

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


def run() -> None:
    # Removed, so that the rank's own children do not speak for it.
    instructions = os.environ.pop("RSRUN_EXIT_NOTICE", None)
    if instructions:
        atexit.register(send_exit_notice, os.getpid(), *instructions.split())
    sys.meta_path.insert(0, TorchWatcher())
    run_shadowed_sitecustomize()


def send_exit_notice(rank_pid: int, address: str, notice: str) -> None:
    """Tells the agent when this rank began to end, which is before its peers can fail because of it."""
    if os.getpid() != rank_pid:
        return
    import contextlib
    import socket

    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as agent:
        agent.sendto(notice.encode(), socket.MSG_DONTWAIT, "\0" + address)


def run_shadowed_sitecustomize() -> None:
    """Leaves sys.path and sys.modules as they would be without rsrun, and runs the program's own start-up file."""
    bundle = os.path.dirname(os.path.dirname(__file__))
    sys.path[:] = [entry for entry in sys.path if entry != bundle]
    if PathFinder.find_spec("sitecustomize"):
        ours = sys.modules.pop("sitecustomize")
        try:
            __import__("sitecustomize")
        finally:
            sys.modules.setdefault("sitecustomize", ours)


class TorchWatcher:
    """Acts just before and just after the program imports torch, if it ever does."""

    searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "torch" or self.searching:
            return None
        import importlib.util

        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec and spec.loader and spec.origin:
            loader, directory = spec.loader, os.path.dirname(spec.origin)
            load = loader.exec_module

            # Programs also look for torch without importing it, so nothing happens until here.
            def load_with_rsrun(module: ModuleType) -> None:
                from _rsrun.registration import register_backend
                from _rsrun.shim import serve_nccl

                del loader.exec_module
                serve_nccl(os.path.join(directory, "lib", "libtorch_cuda.so"))
                load(module)
                register_backend(module)

            loader.exec_module = load_with_rsrun  # type: ignore[method-assign]
        return spec
