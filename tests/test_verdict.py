"""A failed job ends with one screen that names the first cause."""

import json
import os
import re
import sys
import uuid
from pathlib import Path

import pytest
from harness import PROGRAMS, RSRUN, finish, rsrun, run, screen_of, shell, slow, started

FAULTY = PROGRAMS / "faulty.py"


def python(script):
    return ["--no-python", sys.executable, "-c", script]


@pytest.mark.parametrize(
    ("fault", "code", "headline"),
    [
        ("raise", 1, r"failed first, after .*: OSError: \[Errno 116\] Stale file handle"),
        ("sigkill", 137, "failed first, after .*: killed by SIGKILL"),
        ("skip", 1, r"(has exited with code 0|is exiting|is .*) after 4 collectives, and left .* \(collective 5\)"),
    ],
)
def test_the_cause_is_named_and_its_victims_are_not(cluster, fault, code, headline):
    stderr = run(*cluster.salloc("-N3"), RSRUN, FAULTY, fault, code=code).stderr
    assert re.match(rf"error: rank 2 \(node3\) {headline}\n", screen_of(stderr)), stderr
    assert stderr.count("Traceback") <= 1


def test_a_rank_that_exits_with_0_too_early():
    verdict = screen_of(rsrun("--nproc-per-node=2", FAULTY, "exit", code=1).stderr)
    assert re.match(r"error: rank 1 \S+ (has exited with code 0|is exiting) after 3 collectives", verdict), verdict


def test_a_crash_shows_the_python_stack():
    verdict = screen_of(rsrun("--nproc-per-node=2", FAULTY, "crash", code=139).stderr)
    assert re.match(r"error: rank 1 .*killed by SIGSEGV\n", verdict)
    assert re.search(r'faulty.py", line \d+, in crash\n', verdict), verdict


def test_an_error_of_64_ranks_appears_once_and_is_in_every_log(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, signal, time\n"
        "signal.signal(signal.SIGTERM, signal.SIG_IGN)\n"
        "print('before')\n"
        "os.makedirs('ready/' + os.environ['RANK'])\n"
        "while len(os.listdir('ready')) < 64: time.sleep(0.1)\n"
        "raise ValueError('no shard ' + os.environ['RANK'])\n"
    )
    stderr = rsrun("--nproc-per-node=64", "--log-dir", tmp_path / "logs", "job.py", code=1, cwd=tmp_path).stderr
    assert "64 ranks failed in this way: 0-63." in screen_of(stderr)
    assert stderr.count("Traceback") == 1
    (directory,) = (tmp_path / "logs").iterdir()
    for rank in range(64):
        assert (directory / f"attempt_0/{rank}/stdout.log").read_text() == "before\n"
        assert (directory / f"attempt_0/{rank}/stderr.log").read_text().endswith(f"ValueError: no shard {rank}\n")
    verdict = json.loads((directory / "verdict.json").read_text())
    assert (verdict["version"], verdict["outcome"], verdict["exit_code"]) == (1, "rank_failed", 1)
    assert [failure["ranks"] for failure in verdict["failures"]] == [list(range(64))]


def test_logs_outlast_a_failure_and_not_a_success(tmp_path):
    rsrun(*shell("echo fine"))
    assert os.listdir(os.environ["TMPDIR"]) == []
    verdict = rsrun(*shell("echo broken; exit 3"), code=3).stderr
    assert Path(verdict.split("Logs: ")[1].strip(), "stdout.log").read_text() == "broken\n"


def test_a_long_traceback_is_shown_whole():
    script = "def f(n): return g(n)\ndef g(n): return f(n - 1) if n else 1 / 0\nf(20)"
    stderr = rsrun(*python(script), code=1).stderr
    assert len(re.findall(r"line \d, in f\n", stderr.split("error: ")[0])) == 21


def test_the_traceback_of_a_rank_that_seems_to_have_lost_a_peer_is_not_lost():
    script = """
import os, time
def upload(): raise RuntimeError("Connection reset by peer")
if os.environ["RANK"] == "1":
    os.symlink(f"/proc/{os.getpid()}", os.environ["TMPDIR"] + "/peer")
else:
    while not os.path.islink(peer := os.environ["TMPDIR"] + "/peer") or os.path.exists(peer): time.sleep(0.01)
    upload()
"""
    assert "line 3, in upload\n" in screen_of(rsrun("--nproc-per-node=2", *python(script), code=1).stderr)


def test_the_traceback_of_a_rank_that_goes_on_is_not_lost():
    result = rsrun(*shell(f"{sys.executable} -c '1 / 0'; echo next"))
    assert "ZeroDivisionError" in result.stderr
    assert "\x1b" not in result.stderr


@pytest.fixture
def small_cgroup(namespaces):
    """The file through which a process enters a cgroup of 100 MiB, within our own."""
    own = re.search(":memory:/(.*)", Path("/proc/self/cgroup").read_text())
    if not own:
        pytest.skip("in version 2, a cgroup that has processes cannot give its children the memory controller")
    cgroup = Path("/sys/fs/cgroup/memory", own[1], f"rsrun-test-{uuid.uuid4().hex}")
    cgroup.mkdir()
    (cgroup / "memory.limit_in_bytes").write_text(str(100 << 20))
    yield cgroup / "cgroup.procs"
    cgroup.rmdir()


def test_out_of_memory_is_claimed_only_on_evidence(small_cgroup):
    def verdict(script):
        return rsrun(*python(script), code=137, preexec_fn=lambda: small_cgroup.write_text(str(os.getpid()))).stderr

    assert "killed by the kernel, which was out of memory" in verdict("b'x' * (8 << 30)")
    assert "killed by SIGKILL" in verdict("import os; os.kill(os.getpid(), 9)")


@pytest.mark.parametrize("lost", ["node1", pytest.param("node3", marks=slow)])
def test_a_node_that_loses_power(scratch_cluster, lost):
    with started(*scratch_cluster.salloc("-N3"), RSRUN, *shell("echo ready; sleep 1000")) as job:
        assert [job.stdout.readline() for _ in range(3)] == ["ready\n"] * 3
        scratch_cluster.control("crash", lost)
        stderr = finish(job, code=1).stderr
    assert f"rsrun: {lost} is lost" in stderr
    assert f"the connection to {lost} was lost" in screen_of(stderr)


def test_a_python_without_torch_gets_a_hint():
    verdict = screen_of(rsrun("--no-python", sys.executable, "-Sc", "import torch", code=1).stderr)
    assert "\nhint: activate your environment, or set PYTHON_EXEC" in verdict


@pytest.mark.usefixtures("namespaces")
def test_the_verdict_is_a_pods_termination_message(tmp_path):
    (tmp_path / "dev").mkdir()
    devices = (
        f"cp -a /dev/null {tmp_path}/dev && touch {tmp_path}/dev/termination-log && mount --bind {tmp_path}/dev /dev"
    )
    pod = ["unshare", "--mount", "sh", "-c", f'{devices} && exec "$@"', "sh"]
    result = run(*pod, RSRUN, *shell("echo no data >&2; exit 3"), env={"KUBERNETES_SERVICE_HOST": "10.0.0.1"}, code=3)
    assert (tmp_path / "dev/termination-log").read_text() + "\n" == screen_of(result.stderr)
