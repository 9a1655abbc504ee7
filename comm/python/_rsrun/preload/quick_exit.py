"""Ends a forked rank without taking torch apart, which would first copy all the memory that the ranks share.

All that the program could notice still happens: threads are joined, exit handlers and finalisers run, and files are
flushed. Where other native code may have work of its own at exit, the rank ends as usual.
"""

from __future__ import annotations

import atexit
import contextlib
import ctypes
import gc
import io
import os
import sys
import types

from _rsrun.preload.import_effects import SHIM

# Their objects and libraries have nothing to write at exit.
PACKAGES = ("torch", "numpy")
DIRECTORIES = {*PACKAGES, "numpy.libs", "triton", "nvidia", "cuda"}
SYSTEM = ("/lib/", "/lib64/", "/usr/lib/", "/usr/lib64/", os.path.dirname(os.path.dirname(os.__file__)) + os.sep)
# Each finishes its work only when it is torn down.
NEVER_SKIPPED = ("libmpi", "_dbm.", "_gdbm.")
# A file must be closed before the one that it writes to.
FILE_LAYERS = (io.TextIOWrapper, io.IOBase, io.BufferedWriter, io.BufferedRandom, io.FileIO)


class Exit:
    """It must be made before the imports, so that its handler is the last to run."""

    def __init__(self) -> None:
        self.code: int | None = None
        self._is_quick = not atexit._ncallbacks() and not os.environ.get("LD_PRELOAD")
        self._has_frozen = self._has_raised = False
        atexit.register(self._end)

    def freeze_before(self, module: str | None) -> None:
        """Keeps collections from copying what the ranks share. It is called before each import, and after the last.

        What is frozen is never finalised. So a quick exit needs all but torch and NumPy to stay unfrozen.
        """
        if module is None and self._has_frozen and not (self._is_quick and has_only_known_libraries()):
            self._is_quick = False
            gc.freeze()
        elif not self._has_frozen and (module or "").partition(".")[0] not in PACKAGES:
            self._has_frozen = True
            self._is_quick &= any(package in sys.modules for package in PACKAGES)
            gc.freeze()

    def note(self, error: BaseException | None) -> None:
        """Of how the program has ended. Python has its own way with an interrupt."""
        if isinstance(error, SystemExit):
            self.code = error.code & 0xFF if isinstance(error.code, int) else int(error.code is not None)
        elif not isinstance(error, KeyboardInterrupt):
            self._has_raised = error is not None
            self.code = int(self._has_raised)

    def _end(self) -> None:
        if self.code is not None and self._is_quick and is_safe():
            end_now(self.code)
        is_awaited = self._has_raised and is_restarted()
        if is_awaited:
            skip_native_destructors()
        # The collection that follows takes long too. But without it, Triton prints a page about leaks.
        if not is_awaited or "triton" in sys.modules:
            gc.unfreeze()


def is_restarted() -> bool:
    return os.environ.get("TORCHELASTIC_RESTART_COUNT") != os.environ.get("TORCHELASTIC_MAX_RESTARTS")


def is_safe() -> bool:
    threading, torch, executor = map(sys.modules.get, ("threading", "torch", "_rsrun.backend.executor"))
    return (
        not (threading and threading.active_count() > 1)
        and not (torch and torch.cuda.is_initialized())
        and not (executor and executor.fails_at_exit)
        and has_only_known_libraries()
    )


def has_only_known_libraries() -> bool:
    with open("/proc/self/maps", errors="replace") as maps:
        libraries = {line.split(maxsplit=5)[-1].strip() for line in maps if " r-xp " in line and ".so" in line}

    def is_known(path: str) -> bool:
        parts = path.split(os.sep)
        installed = [after for part, after in zip(parts, parts[1:]) if part in ("site-packages", "dist-packages")]
        is_ours = installed[-1] in DIRECTORIES if installed else path.startswith((*SYSTEM, SHIM)) or "_rsrun" in parts
        return is_ours and not parts[-1].startswith(NEVER_SKIPPED)

    return all(map(is_known, libraries))


def end_now(code: int) -> None:
    if not flush_streams():
        return
    # A gloo group finishes its calls when it is dropped. After a failure they may never finish.
    distributed = sys.modules.get("torch.distributed")
    if code == 0 and distributed and distributed.is_available() and distributed.is_initialized():
        with contextlib.suppress(Exception):
            distributed.destroy_process_group()
    # Finalisers run before anything is dropped, so that no collection closes a file from the bottom up.
    survivors = gc.get_objects()
    kinds = {kind for kind in set(map(type, survivors)) if any("__del__" in vars(base) for base in kind.__mro__)}
    streams = {id(sys.stdout), id(sys.stderr)}
    survivors = [each for each in survivors if type(each) in kinds and id(each) not in streams]
    for survivor in sorted(survivors, key=layer_of):
        if not is_running(survivor):
            ctypes.pythonapi.PyObject_CallFinalizer(ctypes.py_object(survivor))
    # Native objects, such as torch's groups and file writers, have destructors instead.
    del survivors
    vars(sys.modules["__main__"]).clear()
    gc.collect()
    flush_streams()
    ctypes.CDLL(None).fflush(None)
    os._exit(code)


def is_running(value: object) -> bool:
    """A generator or a coroutine that a daemon thread is in cannot be closed."""
    flags = {types.GeneratorType: "gi_running", types.CoroutineType: "cr_running"}
    return type(value) in flags and bool(getattr(value, flags[type(value)]))


def layer_of(value: object) -> int:
    """Other objects come first, since their finalisers may still write."""
    layers = [index for index, kind in enumerate(FILE_LAYERS, 1) if type(value) is kind]
    return layers[0] if layers else 2 if isinstance(value, io.IOBase) else 0


def flush_streams() -> bool:
    try:
        for stream in sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__:
            if stream and not getattr(stream, "closed", False):
                stream.flush()
    except Exception:
        return False
    return True


def skip_native_destructors() -> None:
    """The whole job waits for a failed rank, and torch's take most of that time. Python still ends as usual."""
    libc = ctypes.CDLL(None)
    # The later one runs first.
    libc.on_exit(libc._exit, None)
    libc["__cxa_atexit"](libc.fflush, None, None)
