"""Watches the imports of --preload for anything that each rank would have done differently, or must not share."""

from __future__ import annotations

import contextlib
import fcntl
import functools
import gc
import importlib.util
import os
import random
import stat
import sys
from importlib.machinery import ModuleSpec
from types import FrameType, FunctionType, ModuleType
from typing import Any, Callable, Iterator, Sequence

from _rsrun import BUNDLE

# How to read the state of each module's global generator.
GLOBAL_GENERATORS: dict[str, Callable[[Any], object]] = {
    "random": lambda module: module.getstate(),
    "numpy.random": lambda module: [
        str(part) if index != 1 else list(part) for index, part in enumerate(module.get_state())
    ],
    "torch": lambda module: module.default_generator.get_state().tolist(),
}
GENERATOR_TYPES = {"random": "Random", "numpy.random": "Generator RandomState BitGenerator", "torch": "Generator"}
GLOBAL_INSTANCES = [("random", "_inst"), ("numpy.random.mtrand", "_rand"), ("torch", "default_generator")]
# They draw while they are imported, for names of files and for the order in which they try things.
HARMLESS_DRAWERS = ("tempfile", "sympy")
# rsrun's own, which nobody reads again.
SHIM = "/memfd:rsrun-stubs"
STANDARD_LIBRARY = os.path.dirname(os.__file__) + os.sep


class Effects:
    def __init__(self) -> None:
        self.obstacle: str | None = None
        # The module of --preload that first read each variable, and the arguments.
        self.readers: dict[bytes, str] = {}
        self.reader_of_arguments: str | None = None
        self._module = ""
        self._states: dict[str, object] = {"random": random.getstate()}
        # Generators that took their seed from the system, with their state then and who made them.
        self._unseeded: dict[int, tuple[random.Random, object, str]] = {}
        self._patches = contextlib.ExitStack()
        self._searching = False

    def import_module(self, module: str) -> None:
        self._module, known, shared = module, set(sys.modules), shared_resources()
        with self._patches, noting_variables() as variables, self._noting_arguments():
            self._watch_entropy()
            sys.meta_path.insert(0, self)
            self._patches.callback(sys.meta_path.remove, self)
            importlib.import_module(module)
        self.readers = {**dict.fromkeys(variables, module), **self.readers}
        for name, state in self._states.items():
            if GLOBAL_GENERATORS[name](sys.modules[name]) != state:
                self._object(f"has seeded or drawn from the generator of {name}")
        for generator, state, maker in self._unseeded.values():
            if maker not in HARMLESS_DRAWERS and random.Random.getstate(generator) != state:
                self._object("has drawn random numbers, which every rank would share")
        own = [sys.modules[name] for name in sys.modules.keys() - known if is_own(sys.modules[name])]
        if holds_a_generator(own):
            self._object("has made a random generator, whose numbers every rank would repeat")
        if shared_resources() - shared:
            # Collections are off, so garbage may hold it.
            gc.collect()
            for resource in sorted(shared_resources() - shared):
                self._object(f"has left {resource} open, which the ranks would share")

    def reseed(self) -> None:
        """In a rank: gives fresh state to all generators that an import of its own would have left unseeded."""
        for generator, _, _ in self._unseeded.values():
            random.Random.seed(generator)
        # Python's global one does this by itself.
        if "numpy.random" in sys.modules:
            sys.modules["numpy.random"].seed()
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.seed()

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        """Notes a global generator's state as soon as it exists."""
        if name not in GLOBAL_GENERATORS or self._searching:
            return None
        self._searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._searching = False
        if spec and spec.loader:
            loader, load = spec.loader, spec.loader.exec_module

            def load_and_note(module: ModuleType) -> None:
                load(module)
                vars(loader).pop("exec_module", None)
                self._states[name] = GLOBAL_GENERATORS[name](module)
                self._watch_numpy()

            loader.exec_module = load_and_note  # type: ignore[method-assign]
        return spec

    def _object(self, deed: str) -> None:
        self.obstacle = self.obstacle or f"importing {self._module} {deed}"

    def _watch_entropy(self) -> None:
        def note(what: str) -> Callable[..., None]:
            # Installed libraries take these for names and keys, torch among them.
            return lambda *_, **__: self._object(f"has taken {what}") if is_own(importer()) else None

        self._after(os, "getpid", note("the process id, which is not the same for every rank"))
        for owner, name in (os, "urandom"), (random, "_urandom"):
            self._after(owner, name, note("random bytes, which every rank would share"))
        self._after(random.Random, "seed", self._note_seed)
        self._watch_numpy()

    def _watch_numpy(self) -> None:
        """Its generators cannot be found again, so they cannot be seeded anew."""
        if "numpy.random" in self._states:
            deed = "has made a random generator, whose numbers every rank would repeat"
            self._after(sys.modules["numpy.random.bit_generator"], "randbits", lambda *_: self._object(deed))

    def _note_seed(self, generator: random.Random, a: object = None, version: int = 2) -> None:
        self._unseeded.pop(id(generator), None)
        if a is None:
            makers = (str(frame.f_globals.get("__name__")).partition(".")[0] for frame in callers())
            maker = next(name for name in makers if name not in ("random", "_rsrun"))
            self._unseeded[id(generator)] = generator, random.Random.getstate(generator), maker

    def _after(self, owner: object, name: str, note: Callable[..., None]) -> None:
        """Has calls of that function noted until the import is over. A module may keep the wrapper for longer."""
        plain, notes = getattr(owner, name), [note]

        @functools.wraps(plain)
        def noting(*arguments: Any, **options: Any) -> Any:
            result = plain(*arguments, **options)
            for each in notes:
                each(*arguments, **options)
            return result

        setattr(owner, name, noting)
        self._patches.callback(notes.clear)
        self._patches.callback(setattr, owner, name, plain)

    @contextlib.contextmanager
    def _noting_arguments(self) -> Iterator[None]:
        def note() -> None:
            self.reader_of_arguments = self.reader_of_arguments or self._module

        def noting(method: str) -> Callable[..., Any]:
            def read(words: list[str], *arguments: Any) -> Any:
                # The program's name is the same for all.
                if (method, arguments) != ("__getitem__", (0,)):
                    note()
                return getattr(list, method)(words, *arguments)

            return read

        methods = "__getitem__ __iter__ __contains__ __repr__ __add__ copy index pop".split()
        plain, sys.argv = sys.argv, type("Noting", (list,), {method: noting(method) for method in methods})(sys.argv)
        references = sys.getrefcount(sys.argv)
        try:
            yield
        finally:
            if sys.getrefcount(sys.argv) != references:
                note()
            if not list.__eq__(plain, sys.argv):
                self._object("has changed sys.argv")
            sys.argv = plain


@contextlib.contextmanager
def noting_variables() -> Iterator[set[bytes]]:
    """Collects the names that Python code asks for. One that came from listing them all is only being copied."""
    read: set[bytes] = set()
    plain: Any = type(os.environ)

    class Listed(str):
        pass

    class Noting(plain):  # type: ignore[misc]
        def __getitem__(self, name: str) -> str:
            if not isinstance(name, Listed):
                read.add(os.fsencode(name))
            return str(plain.__getitem__(self, name))

        def __iter__(self) -> Iterator[str]:
            return map(Listed, plain.__iter__(self))

    os.environ.__class__ = Noting
    try:
        yield read
    finally:
        os.environ.__class__ = plain


def callers() -> Iterator[FrameType]:
    frame: FrameType | None = sys._getframe()
    while frame:
        yield frame
        frame = frame.f_back


def importer() -> ModuleType | None:
    """The innermost module that is being imported."""
    names = (frame.f_globals.get("__name__", "") for frame in callers() if frame.f_code.co_name == "<module>")
    return sys.modules.get(next(names, ""))


def is_own(module: object) -> bool:
    """Whether it is the user's code, and not an installed library."""
    # Lazy modules import more when they are asked for an attribute.
    file = object.__getattribute__(module, "__dict__").get("__file__") if type(module) is ModuleType else None
    if not isinstance(file, str) or not os.path.isabs(file) or file.startswith((STANDARD_LIBRARY, BUNDLE + os.sep)):
        return False
    return not {"site-packages", "dist-packages"} & set(file.split(os.sep))


def holds_a_generator(modules: list[ModuleType]) -> bool:
    """Whatever its seed, which may have come from the clock. The search does not enter other modules."""
    known = [(sys.modules.get(module), names.split()) for module, names in GENERATOR_TYPES.items()]
    kinds = tuple(getattr(module, name) for module, names in known if module for name in names)
    own_names = {module.__name__ for module in modules}
    pending: list[object] = [value for module in modules for name, value in vars(module).items() if name[:2] != "__"]
    seen = {id(getattr(module, "__dict__", None)) for module in list(sys.modules.values()) if modules}
    # Their methods are what `from random import choice` gives.
    seen.update(id(vars(sys.modules[module])[name]) for module, name in GLOBAL_INSTANCES if module in sys.modules)
    while pending:
        value = pending.pop()
        kind = type(value)
        if id(value) in seen or issubclass(kind, (ModuleType, random.SystemRandom)):
            continue
        seen.add(id(value))
        if issubclass(kind, kinds):
            return True
        if not issubclass(kind, (type, FunctionType)) or value.__module__ in own_names:
            pending += gc.get_referents(value)
    return False


def shared_resources() -> set[str]:
    """What a fork shares, not copies: a file's position, a connection, and shared memory."""
    found = set()
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            is_device = stat.S_ISCHR(os.fstat(descriptor).st_mode)
            appends, name = (
                fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_APPEND,
                os.readlink(f"/proc/self/fd/{descriptor}"),
            )
            if not (is_device or appends or name.startswith(SHIM)):
                found.add(f"{name} (descriptor {descriptor})")
    with open("/proc/self/maps", errors="replace") as maps:
        return found | {f"shared memory ({line.split(maxsplit=5)[-1].strip()})" for line in maps if " rw-s " in line}
