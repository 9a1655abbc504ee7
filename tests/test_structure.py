"""Imports point one way. docs/architecture.md shows the same orders."""

import ast
import graphlib

import pytest
from harness import ROOT
from rust_imports import imports

# Each may use only those after it.
LAUNCHER = "commands head agent rank history monitor mpi report placement schedulers config output bundle os".split()
PYTHON = "checkup preload hook numerics frameworks call_log backend shim errors".split()


def upward(order, edges):
    return sorted({(user, used) for user, used in edges if order.index(used[0]) < order.index(user[0])})


def test_the_launchers_modules_use_only_those_below_them():
    graph = imports(ROOT / "launcher/src")
    del graph[()], graph["fuzzing",]
    assert {module[0] for module in graph} == set(LAUNCHER)
    assert not any(() in used for used in graph.values()), "main.rs only dispatches"
    assert upward(LAUNCHER, [(user, module) for user, used in graph.items() for module in used]) == []


def test_the_python_package_uses_only_what_is_below():
    package, edges = ROOT / "comm/python/_rsrun", []
    for file in package.rglob("*.py"):
        user = file.relative_to(package).with_suffix("").parts
        names = [node.module for node in ast.walk(ast.parse(file.read_text())) if isinstance(node, ast.ImportFrom)]
        edges += [(user, tuple(name.split(".")[1:])) for name in names if name.startswith("_rsrun.")]
    assert edges
    assert upward(PYTHON, edges) == []


@pytest.mark.parametrize("crate", ["comm/core", "comm/ffi", "comm/plan", "comm/sys", "kernels"])
def test_no_files_of_the_library_import_each_other(crate):
    graph = imports(ROOT / crate / "src")
    assert any(graph.values())
    # It raises an error that names the cycle.
    graphlib.TopologicalSorter(graph).prepare()
