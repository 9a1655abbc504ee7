"""Builds and starts programs/host_collectives.c, and the network plug-in that it may run on."""

import tempfile
from pathlib import Path

from harness import PROGRAMS, run


def program(made_once, mode):
    """The arguments that run it, and the directory in which its ranks meet."""
    built = made_once("host_collectives", lambda path: run("cc", "-O2", PROGRAMS / "host_collectives.c", "-o", path))
    directory = Path(tempfile.mkdtemp(dir=built.parent))
    return ["--comm=bundled", "--no-python", built, directory, mode], directory


def plugin(made_once, version):
    build = ["cc", "-O2", "-shared", "-fPIC", f"-DVERSION={version}", PROGRAMS / "socket_plugin.c", "-o"]
    return made_once(f"libnccl-net-sockets{version}.so", lambda path: run(*build, path))


def assert_all_right(output, ranks):
    assert {line for line in output.splitlines() if "right" in line} == {f"rank {its} is right" for its in range(ranks)}
