"""`rsrun debug`, and `breakpoint()` in a job that nobody can type to."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from harness import RSRUN, finish, lines, read_until, rsrun, run, shell, started, wait_until

BREAKS = """
import os
def step(value):
    if os.environ["RANK"] == os.environ["BREAKS"]:
        breakpoint()
    value += 1
    return value
print("result", step(10))
"""
# `wait` returns when the debugger has set `done`.
WAITS = """
import ctypes, os, sys, time
done = False
def wait():
    print("ready", flush=True)
    while not done:
        {call}
wait()
"""


def python(source, interpreter=sys.executable):
    return ["--no-python", interpreter, "-c", source]


def test_a_breakpoint_in_a_batch_job_waits_for_a_debugger_from_the_login_node(cluster):
    with started(*cluster.salloc("-N2"), RSRUN, "--nproc-per-node=2", *python(BREAKS), env={"BREAKS": 3}) as job:
        said = read_until(job.stderr, "hint: rsrun debug --rank 3")
        assert "rsrun: rank 3 (node2) waits for a debugger at <string>:5 in step\n" in said
        debug = [*cluster.on("login"), RSRUN, "debug"]
        assert "there is no rank 4: the job has 4 ranks" in run(*debug, "--rank=4", code=1).stderr
        typed = "!value = 20\nnext\nnext\np value * 100\ncontinue\n"
        assert "2100\n" in run(*debug, "--rank=3", input=typed).stdout
        assert lines(finish(job).stdout) == ["result 11"] * 3 + ["result 21"]


def test_a_job_is_found_while_its_record_names_no_node_yet(cluster):
    with started(*cluster.salloc("-N2"), RSRUN, *python(BREAKS), env={"BREAKS": 1}) as job:
        read_until(job.stderr, "hint: rsrun debug --rank 1")
        records = Path(os.environ["XDG_STATE_HOME"], "rsrun/jobs")
        wait_until(lambda: any('"node1"' in path.read_text() for path in records.glob("*.json")), "there is a record")
        (path,) = records.glob("*.json")
        record = json.loads(path.read_text())
        record["writer"] |= {"job": "", "node": ""}
        path.write_text(json.dumps(record))
        run(*cluster.on("login"), RSRUN, "debug", "--rank=1", input="continue\n")
        assert lines(finish(job).stdout) == ["result 11"] * 2


def test_a_breakpoint_reads_a_stdin_that_has_something():
    result = rsrun(*python(BREAKS), env={"BREAKS": 0}, input="p value * 100\ncontinue\n")
    assert "(Pdb) 1000\n(Pdb) result 11\n" in result.stdout


@pytest.mark.parametrize("version", ["3.8", "3.11", "3.13"])
def test_a_sleeping_rank_gives_a_prompt_and_outlives_a_debugger_that_is_killed(version):
    if not shutil.which(f"python{version}"):
        pytest.skip(f"they need python{version} on PATH")
    found = run(f"python{version}", "-c", "import sys; print(sys.executable)", env={"PYENV_VERSION": version})
    with started(RSRUN, *python(WAITS.format(call="time.sleep(1)"), found.stdout.strip())) as job:
        job.stdout.readline()
        with started(RSRUN, "debug", job.pid, stdin=subprocess.PIPE) as first:
            assert "wait()" in first.stdout.readline()
            assert "Another debugger" in rsrun("debug", job.pid).stdout
        answer = "Another"
        while "Another" in answer:
            answer = rsrun("debug", job.pid, input="next\np globals().update(done=True)\nquit\n").stdout
        assert "Traceback" not in finish(job).stderr


def test_a_rank_in_native_code_can_be_looked_at():
    lock_twice = "lock = ctypes.create_string_buffer(64); [ctypes.CDLL(None).pthread_mutex_lock(lock) for _ in 'ab']"
    with started(RSRUN, *python(WAITS.format(call=lock_twice))) as job:
        job.stdout.readline()
        rsrun("status", job.pid)
        shown = rsrun("debug", job.pid, input="where\np done, 6 * 7\n").stdout
    assert "The rank is in native code" in shown
    assert "wait()" in shown
    assert "(False, 42)" in shown


def test_a_rank_that_is_not_python_is_called_so():
    with started(RSRUN, *shell("echo ready; sleep 100")) as job:
        job.stdout.readline()
        assert "is not a Python process" in rsrun("debug", job.pid, code=1).stderr
