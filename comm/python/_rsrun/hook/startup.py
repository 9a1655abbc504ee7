"""Prepares a rank's interpreter. Every Python process of the job runs this, so it imports next to nothing."""

from __future__ import annotations

import os
import sys
from importlib.machinery import PathFinder

from _rsrun import BUNDLE
from _rsrun.frameworks import ADAPTERS, TRAINING_FRAMEWORKS, listeners
from _rsrun.hook.agent import Agent
from _rsrun.hook.bundle import await_module
from _rsrun.hook.rank_state import RankState

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Sequence
    from importlib.abc import Loader
    from importlib.machinery import ModuleSpec
    from types import ModuleType


rank_state = RankState()
agent: Agent | None = None


def run() -> None:
    listeners.append(send)
    sys.meta_path.insert(0, ImportWatcher(connect_if_a_rank()))
    run_shadowed_sitecustomize()


def connect_if_a_rank() -> list[str]:
    """Of the Python processes below a rank, only one that imports a framework may turn out to be the real one.
    Returns the instructions for that case."""
    instructions = os.environ.get("RSRUN_AGENT", "").split()
    if len(instructions) != 3:
        return instructions
    os.environ["RSRUN_AGENT"] += " nested"
    connect_to_agent(instructions)
    return []


def connect_to_agent(instructions: list[str]) -> None:
    global agent
    try:
        address, key, stderr = instructions[:3]
        agent = Agent(address, key, stderr, rank_state)
        agent.start()
    except (OSError, RuntimeError):
        # In a container with a network of its own, the rank runs without being watched.
        return


def send(news: dict[str, object]) -> None:
    """A forked worker has a line of its own."""
    if agent:
        agent.open_line.send(news)


def send_numerics(reading: dict[str, object]) -> None:
    if agent and agent.pid == os.getpid():
        agent.send({"Numerics": reading})


def run_shadowed_sitecustomize() -> None:
    """Leaves sys.path and sys.modules as they would be without rsrun, and runs the program's own start-up file."""
    sys.path[:] = [entry for entry in sys.path if entry != BUNDLE]
    if PathFinder.find_spec("sitecustomize"):
        ours = sys.modules.pop("sitecustomize")
        try:
            __import__("sitecustomize")
        finally:
            sys.modules.setdefault("sitecustomize", ours)


class ImportWatcher:
    """Runs a framework's adapter just before and just after the program imports the framework, if it ever does."""

    def __init__(self, instructions: list[str]) -> None:
        self.instructions = instructions
        self.is_searching = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name.startswith("_rsrun.") and agent and agent.is_connected():
            await_module(name, agent.report_missing_bundle)
        if name == "rsrun_channels":
            return PathFinder.find_spec(name, [BUNDLE])
        if name not in ADAPTERS or self.is_searching:
            return None
        import importlib.util

        self.is_searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.is_searching = False
        if spec and spec.loader and spec.origin:
            loader, directory = spec.loader, os.path.dirname(spec.origin)

            # Programs also look for a module without importing it, so nothing happens until here.
            def load_with_adapter(module: ModuleType) -> None:
                del loader.exec_module
                self.load(name, directory, loader, module)

            loader.exec_module = load_with_adapter  # type: ignore[method-assign]
        return spec

    def load(self, name: str, directory: str, loader: Loader, module: ModuleType) -> None:
        import importlib

        if name in TRAINING_FRAMEWORKS:
            if self.instructions:
                connect_to_agent(self.instructions)
            self.instructions = []
        if name == "torch":
            rank_state.stage = "Importing"
        adapter = importlib.import_module(f"_rsrun.frameworks.{ADAPTERS[name]}")
        if hasattr(adapter, "before_import"):
            adapter.before_import(directory)
        loader.exec_module(module)
        if hasattr(adapter, "after_import"):
            adapter.after_import(module)
        if name == "torch" and "RSRUN_CHECK_NUMERICS" in os.environ:
            importlib.import_module("_rsrun.numerics.checks").install(send_numerics)
        if name == "torch" or (name in TRAINING_FRAMEWORKS and rank_state.stage == "Started"):
            rank_state.stage = "Imported"
