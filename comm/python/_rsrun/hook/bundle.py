"""Waits for rsrun's own files, if a cleaner has deleted them while the job runs. The agent puts them back."""

from __future__ import annotations

import os
import sys
import time

from _rsrun import BUNDLE

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable

LIBRARIES = ("_rsrun/librsrun.so", "_rsrun/nccl/libnccl.so.2")
LONGEST_WAIT_SECONDS = 20


def await_module(name: str, ask_agent: Callable[[], None]) -> None:
    """The libraries count too, because they are loaded right after the modules that use them."""
    stem = os.path.join(BUNDLE, *name.split("."))

    def is_there() -> bool:
        has_source = os.path.exists(stem + ".py") or os.path.exists(stem + "/__init__.py")
        return has_source and all(os.path.exists(os.path.join(BUNDLE, library)) for library in LIBRARIES)

    if is_there():
        return
    ask_agent()
    deadline = time.monotonic() + LONGEST_WAIT_SECONDS
    while not is_there() and time.monotonic() < deadline:
        time.sleep(0.02)
    # Python remembers what it has found in each directory.
    for directory in [directory for directory in sys.path_importer_cache if directory.startswith(BUNDLE)]:
        del sys.path_importer_cache[directory]
