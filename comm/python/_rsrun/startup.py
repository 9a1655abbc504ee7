"""Prepares a rank's interpreter. Every Python process of the job runs this, so it imports next to nothing."""

from __future__ import annotations

import os
import sys
from importlib.machinery import PathFinder

from _rsrun.agent import Agent
from _rsrun.whereabouts import Whereabouts

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.machinery import ModuleSpec
    from types import ModuleType


whereabouts = Whereabouts()


def run() -> None:
    sys.meta_path.insert(0, TorchWatcher(attend_if_a_rank(), whereabouts))
    run_shadowed_sitecustomize()


def attend_if_a_rank() -> list[str]:
    """Of the Python processes below a rank, only one that imports torch may turn out to be the real one. Returns the
    instructions for that case."""
    instructions = os.environ.get("RSRUN_AGENT", "").split()
    if len(instructions) != 3:
        return instructions
    os.environ["RSRUN_AGENT"] += " nested"
    call_agent(instructions, whereabouts)
    return []


def call_agent(instructions: list[str], whereabouts: Whereabouts) -> None:
    try:
        address, key, stderr = instructions[:3]
        Agent(address, key, stderr, whereabouts).attend()
    except (OSError, RuntimeError):
        # In a container with a network of its own, the rank runs without being watched.
        return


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

    def __init__(self, instructions: list[str], whereabouts: Whereabouts) -> None:
        self.instructions, self.whereabouts, self.searching = instructions, whereabouts, False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        # CuPy opens the wheel's NCCL by its path, unless one is loaded already.
        if name == "cupy_backends.cuda" and path:
            from _rsrun.shim import serve_cupy

            serve_cupy(os.path.dirname(path[0]))
        # torchrun's, which `accelerate launch` uses too.
        if name == "torch.distributed.launcher":
            from _rsrun.own_address import stand_back

            stand_back()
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
                from _rsrun.own_address import guide_rendezvous
                from _rsrun.registration import register_backend
                from _rsrun.shim import serve_nccl

                del loader.exec_module
                if self.instructions:
                    call_agent(self.instructions, self.whereabouts)
                self.instructions, self.whereabouts.stage = [], "Importing"
                serve_nccl(os.path.join(directory, "lib", "libtorch_cuda.so"))
                load(module)
                register_backend(module)
                guide_rendezvous()
                self.whereabouts.stage = "Imported"

            loader.exec_module = load_with_rsrun  # type: ignore[method-assign]
        return spec
