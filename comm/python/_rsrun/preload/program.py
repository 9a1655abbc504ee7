"""Runs a script, `-m MODULE` or `-c CODE` as the interpreter would have."""

from __future__ import annotations

import builtins
import os
import runpy
import sys
from importlib.machinery import SourceFileLoader
from types import ModuleType


def prepare(arguments: list[str]) -> str | None:
    """Sets what an import may depend on. Returns the reason, if only a new interpreter can run the program."""
    script = arguments[0]
    if not getattr(sys.flags, "safe_path", False):
        sys.path[0] = {"-m": os.getcwd(), "-c": ""}.get(script, os.path.dirname(os.path.realpath(script)))
    sys.argv[:] = as_argv(arguments)
    is_source = os.path.isfile(script) and not script.endswith((".pyc", ".pyz", ".zip"))
    return None if is_source or script in ("-m", "-c") else f"{script} is not a source file"


def as_argv(arguments: list[str]) -> list[str]:
    return arguments[:1] + arguments[2:] if arguments[0] in ("-m", "-c") else arguments


def run(arguments: list[str]) -> None:
    sys.argv[:] = as_argv(arguments)
    if hasattr(sys, "orig_argv"):
        sys.orig_argv[2:] = arguments
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main).update(__builtins__=builtins, __annotations__={})
    if arguments[0] == "-m":
        runpy._run_module_as_main(arguments[1])  # type: ignore[attr-defined]
    elif arguments[0] == "-c":
        exec(compile(arguments[1], "<string>", "exec", dont_inherit=True), vars(main))
    else:
        path = os.path.abspath(arguments[0])
        loader = SourceFileLoader("__main__", path)
        vars(main).update(__file__=path, __cached__=None, __loader__=loader)
        exec(loader.source_to_code(loader.get_data(path), path), vars(main))
