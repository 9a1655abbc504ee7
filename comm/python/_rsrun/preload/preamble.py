"""Finds what a program sets up before it imports a module of --preload, which that import would then have missed."""

from __future__ import annotations

import ast
import os
import sys
from importlib.machinery import PathFinder
from typing import Iterator, NamedTuple

SETTERS = {
    *("putenv", "unsetenv", "load_dotenv", "chdir", "addsitedir"),
    *("set_default_dtype", "set_default_device", "set_default_tensor_type"),
}
MUTATORS = {"setdefault", "update", "pop", "clear", "insert", "append", "extend", "remove"}
FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)


class Import(NamedTuple):
    package: str
    is_in_function: bool


def obstacle(arguments: list[str], modules: list[str]) -> str | None:
    """`arguments` are the interpreter's."""
    pending, setting, deferred, is_followed = {module.partition(".")[0] for module in modules}, None, set(), False
    for event in events_of_program(arguments):
        if isinstance(event, str):
            setting = setting or event
        elif event.is_in_function:
            deferred.add(event.package)
        elif setting:
            # Any import may be the one that brings in the module.
            is_followed = True
        else:
            pending.discard(event.package)
    late = pending if is_followed else pending & deferred
    return f"{setting} before {min(late)} is imported" if setting and late else None


def events_of_program(arguments: list[str]) -> Iterator[Import | str]:
    if arguments[0] == "-m":
        files = files_of(f"{arguments[1]}.__main__")
    elif arguments[0] == "-c":
        # Only --run-path gives code, and that runs the next argument.
        files = arguments[2:3]
    else:
        files = arguments[:1]
    for file in files:
        yield from events_of_file(file, set(), is_main=file == files[-1])


def files_of(module: str, path: list[str] | None = None) -> list[str]:
    """The sources that importing it would run, found without running any."""
    files = []
    for name in module.split("."):
        spec = PathFinder.find_spec(name, path)
        if spec and spec.origin and spec.origin.endswith(".py"):
            files.append(spec.origin)
        if not (spec and spec.submodule_search_locations is not None):
            break
        # A namespace package's own list would look for its parent among the imported modules.
        path = [os.path.join(directory, name) for directory in path or sys.path]
    return files


def events_of_file(file: str, seen: set[str], is_main: bool) -> Iterator[Import | str]:
    if file not in seen and os.path.isfile(file):
        seen.add(file)
        with open(file, "rb") as source:
            text = source.read()
        yield from events_of_source(text, os.path.basename(file), seen, is_main)


def events_of_source(text: bytes, name: str, seen: set[str], is_main: bool) -> Iterator[Import | str]:
    """Imports, and settings in words, in the order of the text. It follows imports of the files beside the script."""
    try:
        pending: list[tuple[ast.AST, bool]] = [(ast.parse(text), False)]
    except (SyntaxError, ValueError):
        # The ranks will say so.
        return
    while pending:
        node, is_in_function = pending.pop()
        for module in imported_by(node):
            yield Import(module.partition(".")[0], is_in_function)
            for file in [] if is_in_function or module in sys.modules else files_of(module, sys.path[:1]):
                yield from events_of_file(file, seen, is_main=False)
        if changed := changed_by(node):
            yield f"{name}:{getattr(node, 'lineno', 0)} {changed}"
        if is_main or not isinstance(node, FUNCTIONS):
            is_inside = is_in_function or isinstance(node, FUNCTIONS)
            pending += [(child, is_inside) for child in reversed(list(ast.iter_child_nodes(node)))]


def imported_by(node: ast.AST) -> list[str]:
    if isinstance(node, ast.Import):
        return [alias.name for alias in node.names]
    return [node.module] if isinstance(node, ast.ImportFrom) and node.module and not node.level else []


def changed_by(node: ast.AST) -> str | None:
    if isinstance(node, ast.Call) and last_name(node.func) in SETTERS:
        return f"calls {last_name(node.func)}"
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and node.func.attr in MUTATORS:
        target = node.func.value
    elif isinstance(node, (ast.Subscript, ast.Attribute)) and not isinstance(node.ctx, ast.Load):
        target = node.value if isinstance(node, ast.Subscript) else node
    else:
        return None
    if last_name(target) in ("environ", "environb"):
        return "changes os.environ"
    is_of_sys = isinstance(target, ast.Attribute) and last_name(target.value) == "sys"
    return f"changes sys.{last_name(target)}" if is_of_sys and last_name(target) in ("path", "argv") else None


def last_name(node: ast.AST) -> str:
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""
