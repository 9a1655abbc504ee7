"""`rsrun status`, and the start-up hook that answers it."""

import contextlib
import json
import os
import re
import shutil
import socket
import sys
import tempfile
import time
from pathlib import Path

import pytest
from harness import PROGRAMS, RSRUN, finish, read_until, rsrun, run, shell, slow, started, wait_until

NAPPING = "def nap(): print('ready', flush=True); __import__('time').sleep(1000)\nnap()"


@contextlib.contextmanager
def napping(ranks, *options, before=(), python=sys.executable):
    with started(*before, RSRUN, *options, "--no-python", python, "-c", NAPPING) as job:
        assert [job.stdout.readline() for _ in range(ranks)] == ["ready\n"] * ranks
        yield job


def test_a_table_stacks_and_json_of_a_waiting_job():
    with started(RSRUN, "--nproc-per-node=2", PROGRAMS / "faulty.py", "skip_and_wait") as job:
        read_until(job.stdout, "fault")
        wait_until(lambda: "waits in all_reduce" in rsrun("status", job.pid).stdout, "the wait is notable")
        text = rsrun("status", job.pid, "--stacks").stdout
        status = json.loads(rsrun("status", job.pid, "--json").stdout)
    assert re.search(
        r"\n0 +\S+ +\d+ +\d+ MiB +\d+% +4 +\S+ +waiting in all_reduce \(collective 4\) +faulty.py:\d+ in <module>\n",
        text,
    )
    assert re.search(r"\n1 +\S+ +\d+ +\d+ MiB +\d+% +3 +\S+ +asleep +faulty.py:\d+ in load_data\n", text)
    assert re.search(r"\n\nrank 1 \S+ is asleep\n(    faulty.py.*\n){3}rank 0", text), text
    ranks = [(rank["rank"], rank["state"], rank["call"], rank["collectives"]) for rank in status["ranks"]]
    assert (status["version"], ranks) == (1, [(0, "waiting", "all_reduce", 4), (1, "asleep", None, 3)])


@pytest.mark.parametrize("comm", ["bundled", pytest.param("auto", marks=slow)])
def test_a_straggler_is_named_on_our_library_and_on_stock_gloo(comm):
    program = [PROGRAMS / "uneven_steps.py", "--steps=9999", "--late-rank=1", "--delay=0.7"]
    # The shorter notice makes the samples quicker, and with them the glimpses of gloo.
    with started(RSRUN, "--nproc-per-node=2", f"--comm={comm}", "--wait-notice=1", *program) as job:
        said = ""
        while "straggler" not in said:
            time.sleep(0.5)
            said = rsrun("status", job.pid, code=None).stdout
    assert re.search(r"\nrank 1 \S+ is a straggler: for \d+% of the last \d+ s the others waited", said), said


def test_use_of_memory_and_cpu_is_shown_and_a_leak_is_warned_of():
    # It would fill the machine in 400 s.
    leak = """
import os, time
step, hoard = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // 2000, []
while True:
    hoard.append(b"x" * step * int(os.environ["RANK"]))
    time.sleep(0.2)
"""
    with started(RSRUN, "--nproc-per-node=2", "--no-python", sys.executable, "-c", leak) as job:
        status = {}
        while not status.get("memory_warning"):
            time.sleep(1)
            status = json.loads(rsrun("status", job.pid, "--json", code=None).stdout or "{}")
    assert re.search(r"grows by .* a minute, mostly in rank 1, and will reach its limit in", status["memory_warning"])
    idle, leaking = status["ranks"]
    assert 1 << 20 < idle["memory_bytes"] < leaking["memory_bytes"] / 2
    assert idle["cpu_percent"] < 20


def test_every_rsrun_of_an_allocation_is_shown(cluster):
    script = "rsrun --standalone --no-python sh -c 'exit 3'; for node in node1 node2; do srun -N1 -n1 -w $node \\\n"
    script += f'rsrun --standalone --no-python {sys.executable} -c "{NAPPING}" & done; wait'
    with started(*cluster.salloc("-N2"), "bash", "-c", script) as job:
        assert [job.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        login = cluster.on("login")
        wait_until(lambda: run(*login, RSRUN, "jobs").stdout.count("running") == 2, "both have records")
        text = run(*login, RSRUN, "status").stdout
    assert sorted(re.findall(r"1 rank on (node\d), running", text)) == ["node1", "node2"], text
    assert "has ended with exit code 3" in text


def test_from_any_node_and_from_the_login_node(cluster):
    with napping(4, "--nproc-per-node=2", before=cluster.salloc("-N2")):
        job = run(*cluster.on("login"), "squeue", "--noheader", "--format=%i").stdout.strip()
        for host, names in ("node1", []), ("node2", [job]), ("login", []), ("login", [job]):
            status = json.loads(run(*cluster.on(host), RSRUN, "status", *names, "--json", "--stacks").stdout)
            places = [(rank["host"], rank["stack"][-1]["function"]) for rank in status["ranks"]]
            assert places == [("node1", "nap")] * 2 + [("node2", "nap")] * 2
        refusal = run(*cluster.on("login"), RSRUN, "status", "99999", code=1).stderr
        assert "no job of yours called 99999" in refusal


def test_two_jobs_need_a_name(cluster):
    node = cluster.on("node3")
    with napping(1, "--rdzv-id=first", before=node), napping(2, "--rdzv-id=second", "--nproc-per-node=2", before=node):
        assert "2 jobs of yours run on this node" in run(*node, RSRUN, "status", code=1).stderr
        assert run(*node, RSRUN, "status", "second").stdout.startswith("job second: 2 ranks on node3")


def test_a_job_that_is_forming(cluster):
    node = cluster.on("node1")
    with started(*node, RSRUN, "--nnodes=2", "--master-addr=node1", "--master-port=20999", *shell("true")):
        wait_until(lambda: "missing: node rank 1" in run(*node, RSRUN, "status", code=None).stdout, "status answers")


def test_watch_shows_a_grid_until_the_job_ends(tmp_path):
    program = shell(f"[ $RANK = 2 ] && exit; echo ready; until [ -e {tmp_path}/end ]; do sleep 0.5; done")
    with started(RSRUN, "--nproc-per-node=4", *program) as job:
        job.stdout.readline()
        with started(RSRUN, "status", job.pid, "--watch") as watcher:
            read_until(watcher.stdout, "     0 zzxz\n")
            (tmp_path / "end").touch()
            assert finish(watcher).stderr == "rsrun: the job has ended\n"
        finish(job)


@pytest.mark.usefixtures("root")
def test_only_the_owner_can_ask():
    with napping(1) as job, tempfile.TemporaryDirectory(dir="/tmp") as directory:
        os.chmod(directory, 0o755)
        copy = shutil.copy(RSRUN, directory)
        assert "no job of yours" in run(copy, "status", job.pid, code=1, user=65534, cwd="/", env={"PATH": ""}).stderr
        (supervisor,) = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text().split()
        inodes = {os.readlink(link)[8:-1] for link in Path(f"/proc/{supervisor}/fd").iterdir()}
        sockets = [line.split()[6:] for line in Path("/proc/net/unix").read_text().splitlines()]
        (name,) = [row[1] for row in sockets if row[0] in inodes and "rsrun-status" in row[-1]]

        def greeting(user):
            with socket.socket(socket.AF_UNIX) as client:
                os.seteuid(user)
                try:
                    client.connect("\0" + name[1:])
                finally:
                    os.seteuid(0)
                return client.recv(1)

        assert (greeting(0), greeting(65534)) == (b"{", b"")


@pytest.mark.parametrize("version", ["3.8", "3.13"])
def test_the_hook_on_the_oldest_and_a_new_python(version):
    if not shutil.which(f"python{version}"):
        pytest.skip(f"they need python{version} on PATH")
    found = run(f"python{version}", "-c", "import sys; print(sys.executable)", env={"PYENV_VERSION": version})
    python = found.stdout.strip()
    with napping(1, python=python) as job:
        assert "<string>:1 in nap" in rsrun("status", job.pid).stdout
    stderr = rsrun("--no-python", python, "-c", "1 / 0", code=1).stderr
    assert "ZeroDivisionError: division by zero\n  | Traceback" in stderr
