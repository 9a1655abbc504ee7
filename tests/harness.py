"""Runs the built binary as a user would."""

import contextlib
import itertools
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from prerequisites import require_installed


class Pythons(dict):
    """Interpreters by their version of torch. A test that asks for a missing one is left out."""

    def __getitem__(self, version):
        return require_installed(super().__getitem__(version), f"torch {version}")


ROOT = Path(__file__).resolve().parent.parent
RSRUN = Path(os.environ.get("RSRUN", ROOT / ".venv/bin/rsrun")).absolute()
PROGRAMS = ROOT / "tests/programs"
TRAIN = ROOT / "examples/train.py"
PYTHONS = Pythons(
    {
        "2.1": ROOT / ".tools/torch-2.1.2/bin/python",
        "2.11": ROOT / ".tools/torch-2.11.0/bin/python",
        "2.16": Path(sys.executable),
    }
)
PATIENCE = 120
slow = pytest.mark.skipif("SLOW_TESTS" not in os.environ, reason="it takes long; set SLOW_TESTS=1")
# For the test cluster, of which each worker has its own.
PORTS = itertools.count(21000)


def environment(extra=None):
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(("SLURM", "PET_", "OMP_"))}
    path = f"{RSRUN.parent}:{os.environ['PATH']}"
    # The test hosts share their cores, so an OpenMP thread that spins for work holds up another host's rank.
    ours = {"PATH": path, "GOMP_SPINCOUNT": 0, **(extra or {})}
    return {**inherited, **{name: str(value) for name, value in ours.items()}}


@contextlib.contextmanager
def started(*command, env=None, **options):
    options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **options}
    words = [word if isinstance(word, bytes) else str(word) for word in command]
    with subprocess.Popen(words, env=environment(env), **{"text": True, "cwd": ROOT, **options}) as process:
        try:
            yield process
        finally:
            process.kill()


def finish(process, code=0, input=None):
    """Waits for the process, and checks its exit code unless `code` is None."""
    stdout, stderr = process.communicate(input, timeout=PATIENCE)
    assert code in (None, process.returncode), f"exit code {process.returncode}\n{stdout}\n{stderr}"
    return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)


def run(*command, code=0, input=None, **options):
    if input is not None:
        options["stdin"] = subprocess.PIPE
    with started(*command, **options) as process:
        return finish(process, code, input)


def rsrun(*arguments, **options):
    return run(RSRUN, *arguments, **options)


def dry_run(*arguments, **options):
    return json.loads(rsrun("--dry-run", "--json", *arguments, **options).stdout)


def placement(plan):
    return " ".join(f"{node['host'] or '?'}:{node['ranks']}" for node in plan["nodes"])


def static(nodes):
    return [f"--nnodes={nodes}", "--master-addr=node1", f"--master-port={next(PORTS)}"]


def c10d(nodes):
    return [f"--nnodes={nodes}", "--rdzv-backend=c10d", f"--rdzv-endpoint=node1:{next(PORTS)}", "--rdzv-id=job"]


def shell(script):
    """The arguments that make each rank a shell script."""
    return ["--no-python", "bash", "-c", script]


def lines(text):
    return sorted(text.splitlines())


def read_until(stream, text):
    """The lines up to the first that contains `text`."""
    said = ""
    while text not in said:
        line = stream.readline()
        assert line, f"{text!r} never came:\n{said}"
        said += line
    return said


def screen_of(stderr):
    """The verdict. With all else that was said, it must fit a screen."""
    assert len(stderr.splitlines()) <= 25, stderr
    assert "\nerror: " in "\n" + stderr, stderr
    return stderr[("\n" + stderr).rindex("\nerror: ") :]


def wait_until(condition, what):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline, f"gave up waiting until {what}"
        time.sleep(0.02)


def marked_processes(mark):
    """The living processes, on any test host, that have `mark` in their environment, by pid with their names."""
    found = {}
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if mark.encode() in (process / "environ").read_bytes():
                found[int(process.name)] = (process / "comm").read_text().strip()
    return found


def assert_same_weights(path, reference):
    import torch

    torch.testing.assert_close(torch.load(path), torch.load(reference), rtol=0, atol=1e-5)


def cut_off(cluster, host, seconds):
    cluster.control("block", host, "all")
    time.sleep(seconds)
    cluster.control("unblock", host)


def limit_rate(cluster, host, rate):
    cluster.change([host], f"tc qdisc replace dev eth0 root tbf rate {rate} burst 16k latency 400ms")


def await_stall(survivors):
    """Until `yes` has stopped writing."""

    def has_stalled():
        def written():
            return [open(f"/proc/{pid}/io").read() for pid, name in survivors().items() if name == "yes"]

        before = written()
        time.sleep(0.3)
        return before and before == written()

    wait_until(has_stalled, "the flood has stalled")
