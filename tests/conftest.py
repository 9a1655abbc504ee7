import collections
import contextlib
import os
import subprocess
import sys
import uuid

import pytest
from filelock import FileLock
from harness import ROOT, RSRUN, TRAIN, marked_processes, run, started, wait_until
from prerequisites import require_cluster, require_namespaces, require_root

TESTCLUSTER = ROOT / "tests/cluster/testcluster"


def pytest_terminal_summary(terminalreporter):
    """Lists the tests that did not run, by reason and file."""
    files_by_reason = collections.defaultdict(collections.Counter)
    for report in terminalreporter.stats.get("skipped", []):
        reason = report.longrepr[2].removeprefix("Skipped: ")
        files_by_reason[reason][os.path.basename(report.fspath)] += 1
    if files_by_reason:
        terminalreporter.section("left out")
    for reason, files in sorted(files_by_reason.items()):
        terminalreporter.line(f"{files.total()} left out: {reason}")
        terminalreporter.line("    " + ", ".join(f"{name} ({count})" for name, count in sorted(files.items())))


@pytest.fixture(autouse=True)
def private_files(tmp_path_factory, monkeypatch):
    """Keeps default log directories out of /tmp, records out of the home directory, tests from each other's GPUs,
    and gloo on loopback."""
    # Not below tmp_path, which leaves too little room for the name of a socket.
    monkeypatch.setenv("TMPDIR", str(tmp_path_factory.mktemp("tmp")))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
    monkeypatch.setenv("RSRUN_CLAIMS_DIR", str(tmp_path_factory.mktemp("claims")))
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")


@pytest.fixture
def root():
    require_root()


@pytest.fixture
def namespaces():
    require_namespaces()


@pytest.fixture
def survivors(monkeypatch):
    """Marks all that the test starts, and returns a function that lists what is still alive."""
    mark = uuid.uuid4().hex
    monkeypatch.setenv("TEST_MARK", mark)
    return lambda: marked_processes(mark)


@pytest.fixture(scope="session")
def made_once(tmp_path_factory, worker_id):
    """Gives the path of a file that all workers share. The first to ask has `make` write it."""
    shared = tmp_path_factory.getbasetemp() if worker_id == "master" else tmp_path_factory.getbasetemp().parent

    def path_of(name, make):
        with FileLock(shared / f"{name}.lock"):
            if not (shared / name).exists():
                make(shared / name)
        return shared / name

    return path_of


@pytest.fixture(scope="session")
def reference_weights(made_once):
    """What the example ends with as one process, without torch.distributed."""
    return made_once("reference_weights", lambda path: run(sys.executable, TRAIN, "--save", path))


class Cluster:
    """The hosts login and node1 to node3; see cluster/README.md."""

    def __init__(self, directory):
        self.directory = directory
        self.command = ["env", f"TESTCLUSTER_DIR={directory}", TESTCLUSTER]

    def control(self, *arguments):
        subprocess.run([*self.command, *arguments], check=True, timeout=120)

    def on(self, host):
        """What to put before a command to run it on the host."""
        return [*self.command, "exec", host]

    def salloc(self, *options):
        return [*self.on("login"), "salloc", "--quiet", *options]

    def change(self, hosts, script):
        """Runs a shell script on each host. The test must ask for `scratch_cluster`."""
        for host in hosts:
            self.control("exec", host, "bash", "-ec", script)

    def signal_rsrun(self, host, signal):
        """Signals the processes of this build on that host."""
        pids = f"$(for p in /proc/[0-9]*; do [ ! $p/exe -ef {RSRUN} ] || basename $p; done)"
        self.control("exec", host, "sh", "-c", f'pids={pids}; [ "$pids" ] && {{ kill -{signal} $pids || true; }}')

    def restart(self):
        self.control("down")
        self.control("up", "3")


@pytest.fixture(scope="session")
def running_cluster(tmp_path_factory):
    require_cluster()
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    cluster.control("up", "3")
    yield cluster
    cluster.control("down")


@pytest.fixture
def cluster(running_cluster, private_files, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    # An earlier test's job may still be ending, and Slurm would then pick other nodes.
    login = running_cluster.on("login")
    run(*login, "scancel", "--user=root")
    wait_until(lambda: run(*login, "sinfo", "--noheader", "--format=%t %D").stdout == "idle 3\n", "all nodes are idle")
    return running_cluster


@pytest.fixture
def agent(cluster):
    """Starts rsrun on a node."""
    with contextlib.ExitStack() as stack:

        def start(node, *arguments, **options):
            return stack.enter_context(started(*cluster.on(f"node{node}"), RSRUN, *arguments, **options))

        yield start


@pytest.fixture
def scratch_cluster(cluster):
    """For a test that damages the cluster."""
    yield cluster
    cluster.restart()
