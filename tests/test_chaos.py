"""Random faults during checkpointed training, and while ranks write.

CHAOS_FAULTS and CHAOS_SEED ask for a longer or another run.
"""

import contextlib
import os
import random
import re
import signal
import sys
import threading
import time
from collections import Counter
from pathlib import Path

import pytest
from harness import ROOT, RSRUN, c10d, finish, limit_rate, rsrun, started, wait_until

CHECKPOINT = ROOT / "examples/checkpoint.py"
FAULTS = int(os.environ.get("CHAOS_FAULTS", 6 if "SLOW_TESTS" in os.environ else 3))
SEED = int(os.environ.get("CHAOS_SEED", 1))
KINDS = ["kill a rank", "freeze a rank", "kill an agent", "power off", "partition", "suspension"]
WRITERS_KINDS = ["kill a rank", "kill an agent", "slow link", "short outage", "suspension", "stalled reader"]
STEPS = 100_000
FLAGS = [
    "--preload=torch",
    "--hang-timeout=5",
    "--shutdown-timeout=3",
    "--rdzv-conf=keep_alive_interval=1,keep_alive_max_attempt=4",
]


def draw(chance, kinds):
    return chance.sample(kinds * -(-FAULTS // len(kinds)), FAULTS)


@contextlib.contextmanager
def suspended(processes):
    def send(sent, order):
        for pid in order:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, sent)

    def is_nsenter(pid):
        with contextlib.suppress(OSError):
            return Path(f"/proc/{pid}/comm").read_text() == "nsenter\n"

    # The test cluster's nsenter stops itself when its child does. If it were stopped too, it might do so after SIGCONT.
    send(signal.SIGSTOP, [pid for pid in processes if not is_nsenter(pid)])
    try:
        yield
    finally:
        send(signal.SIGCONT, processes)


class Job:
    """A node that has been killed is started again, as an orchestrator would."""

    def __init__(self, cluster, directory, survivors, stack, restarts):
        self.cluster, self.directory, self.survivors, self.stack = cluster, directory, survivors, stack
        self.flags, self.agents = [*c10d("2:3"), *FLAGS, f"--max-restarts={restarts}"], {}
        self.log = stack.enter_context((directory / "log").open("a"))
        for node in 1, 2, 3:
            self.start(node)

    def start(self, node):
        program = [CHECKPOINT, self.directory / "checkpoint", f"--steps={STEPS}", "--every=3", "--pause=0.05"]
        command = [*self.cluster.on(f"node{node}"), RSRUN, *self.flags, f"--node-rank={node - 1}", *program]
        self.agents[node] = self.stack.enter_context(started(*command, stdout=self.log, stderr=self.log))

    def worlds(self):
        return re.findall(r"starting at step (\d+) on (\d) ranks", (self.directory / "log").read_text())

    def await_new_world(self, seen):
        wait_until(lambda: len(self.worlds()) > seen, f"{self.directory}/log shows a new world")

    def has_all_nodes(self):
        """Or two of them, if rsrun has left the third out for failing too often."""
        since = (self.directory / "log").read_text().rpartition("rsrun: restarting")[2]
        size = re.findall(r"starting at step \d+ on (\d) ranks", since)[-1:]
        idle = self.agents.keys() - self.ranks()
        return size == [str(3 - len(idle))] and all(f"node{node} keeps failing" in since for node in idle)

    def await_all_nodes(self, lasting=0):
        """A node that has come back may import torch for as long as --hang-timeout, which then ends the new world."""

        def have_stayed():
            if not self.has_all_nodes():
                return False
            worlds = self.worlds()
            time.sleep(lasting)
            return self.has_all_nodes() and self.worlds() == worlds

        wait_until(have_stayed, f"{self.directory}/log shows all nodes")

    def processes_on(self, node):
        def is_there(pid):
            with contextlib.suppress(OSError):
                return os.readlink(f"/proc/{pid}/ns/uts") == namespace

        namespace = os.readlink(f"/proc/{(self.cluster.directory / f'node{node}/pid').read_text().split()[0]}/ns/uts")
        return [pid for pid in self.survivors() if is_there(pid)]

    def ranks(self):
        """By node. A rank is the only process of the job that runs gloo's threads."""

        def is_rank(pid):
            with contextlib.suppress(OSError):
                return any("gloo" in name.read_text() for name in Path(f"/proc/{pid}/task").glob("*/comm"))

        return {node: pid for node in self.agents for pid in self.processes_on(node) if is_rank(pid)}

    def stop(self):
        for pid, name in self.survivors().items():
            if name == "rsrun":
                os.kill(pid, signal.SIGTERM)
        for agent in self.agents.values():
            finish(agent, code=None)

    def suffer(self, kind, node, rank):
        host, seen = f"node{node}", len(self.worlds())
        if kind == "suspension":
            # For longer than --hang-timeout.
            with suspended([pid for node in self.agents for pid in self.processes_on(node)]):
                time.sleep(6)
                hangs = (self.directory / "log").read_text().count("--hang-timeout")
            self.await_all_nodes(lasting=2)
            assert (self.directory / "log").read_text().count("--hang-timeout") == hangs
            return
        if kind in ("kill a rank", "freeze a rank"):
            os.kill(rank, signal.SIGKILL if kind == "kill a rank" else signal.SIGSTOP)
            return self.await_new_world(seen)
        if kind != "kill an agent":
            chain = "add table inet off; add chain inet off out { type filter hook output priority 0; }"
            self.cluster.change([host], f"nft '{chain}; add rule inet off out oifname != lo drop'")
            self.cluster.control("block", host, "all")
        if kind != "partition":
            self.cluster.signal_rsrun(host, "KILL")
            finish(self.agents[node], code=None)
            wait_until(lambda: not self.processes_on(node), f"{host} has no orphan")
        self.await_new_world(seen)
        if kind != "kill an agent":
            self.cluster.change([host], "nft delete table inet off")
            self.cluster.control("unblock", host)
        if kind != "partition":
            self.start(node)


@pytest.mark.timeout(120 + 60 * FAULTS)
def test_training_recovers_from_each_fault_with_the_right_result(scratch_cluster, survivors, tmp_path):
    chance, suffered = random.Random(SEED), Counter()
    kinds = draw(chance, KINDS)
    with contextlib.ExitStack() as stack:
        job = Job(scratch_cluster, tmp_path, survivors, stack, restarts=3 * FAULTS)
        for kind in kinds:
            # A node that has come back as a spare counts after a second.
            job.await_all_nodes(lasting=1.5 + chance.random())
            node, rank = chance.choice(sorted(job.ranks().items()))
            job.suffer(kind, node, rank)
            suffered[kind] += 1
        job.await_all_nodes()
        job.stop()
    assert survivors() == {}
    print(dict(suffered))

    steps = [int(step) for step, _ in job.worlds()]
    assert steps == sorted(steps) and steps[-1] > 0
    step, norm = re.findall(r"stopped at step (\d+): (\S+)", (tmp_path / "log").read_text())[-1]
    undisturbed = rsrun(CHECKPOINT, tmp_path / "undisturbed", f"--steps={step}", "--every=1000000").stdout
    assert float(norm) == pytest.approx(float(undisturbed.split()[-1]), abs=1e-10)


WRITER = """
import itertools, os, socket, sys, time
name = "{TORCHELASTIC_RESTART_COUNT}-{RANK}-".format(**os.environ) + socket.gethostname()
tally = os.open(f"{sys.argv[1]}/{name}.tally", os.O_WRONLY | os.O_CREAT)
for number in itertools.count():
    if os.path.exists(f"{sys.argv[1]}/end"):
        break
    os.write(1, f"{name} {number} {'x' * 1500}\\n".encode())
    os.write(tally, b".")
    time.sleep(0.03)
"""


class Writers:
    """A job under a head. Its ranks number their lines, and add a byte to a file for each that they have written."""

    def __init__(self, cluster, directory, survivors, stack, means):
        self.cluster, self.directory, self.survivors = cluster, directory, survivors
        self.hosts, self.restarts, self.arrived = ["node1", "node2", "node3"], 0, []
        directory.mkdir()
        head = [*cluster.on("login"), RSRUN, "--hosts=node[1-3]", f"--ssh={means}"]
        if means == "slurm":
            head = [*cluster.salloc("-N3", "--no-kill"), RSRUN]
        command = [*head, "--nnodes=2:3", "--max-restarts=99", "--no-python", sys.executable, "-Sc", WRITER, directory]
        self.process = stack.enter_context(started(*command, stderr=stack.enter_context((directory / "log").open("w"))))
        self.may_read = threading.Lock()
        self.reader = threading.Thread(target=self.read, daemon=True)
        self.reader.start()
        self.await_ranks()

    def read(self):
        for line in self.process.stdout:
            with self.may_read:
                self.arrived.append(line)

    def tallies(self, restarts="*"):
        return {path.stem: path.stat().st_size for path in self.directory.glob(f"{restarts}-*.tally")}

    def ranks(self):
        def variables(pid):
            with contextlib.suppress(OSError):
                # A process that sets its title, as sshd does, writes over these.
                entries = Path(f"/proc/{pid}/environ").read_text(errors="replace").split("\0")
                return dict(entry.split("=", 1) for entry in entries if "=" in entry)

        found = {pid: variables(pid) or {} for pid in self.survivors()}
        return {pid: its for pid, its in found.items() if its.get("TORCHELASTIC_RESTART_COUNT") == str(self.restarts)}

    def await_ranks(self):
        def have_started():
            sizes = {int(its["WORLD_SIZE"]) for its in self.ranks().values()}
            return sizes == {len(self.tallies(self.restarts))}

        wait_until(have_started, f"attempt {self.restarts} writes in {self.directory}")

    def suffer(self, kind, chance, is_last):
        """The job ends in the middle of its last fault."""
        host = chance.choice(sorted(name.rpartition("-")[2] for name in self.tallies(self.restarts)))
        seconds = min(0.2 + chance.expovariate(0.7), 8)
        if kind.startswith("kill"):
            if kind == "kill a rank":
                os.kill(chance.choice(sorted(self.ranks())), signal.SIGKILL)
            else:
                self.hosts.remove(host)
                self.cluster.signal_rsrun(host, "KILL")
            self.restarts += 1
            self.await_ranks()
            seconds = 0
        with contextlib.ExitStack() as fault:
            if kind == "slow link":
                limit_rate(self.cluster, host, "256kbit")
                fault.callback(limit_rate, self.cluster, host, "200mbit")
            elif kind == "short outage":
                self.cluster.control("block", host, "all")
                fault.callback(self.cluster.control, "unblock", host)
            elif kind == "stalled reader":
                fault.enter_context(self.may_read)
            elif kind == "suspension":
                for node in self.hosts:
                    self.cluster.signal_rsrun(node, "STOP")
                    fault.callback(self.cluster.signal_rsrun, node, "CONT")
                fault.enter_context(suspended(self.ranks()))
            if is_last:
                (self.directory / "end").touch()
            time.sleep(seconds)

    def check(self):
        """Returns how many lines have arrived."""
        code, said = self.process.wait(120), (self.directory / "log").read_text()
        self.reader.join()
        assert (code, said.count("rsrun: restarting")) == (0, self.restarts), said
        numbers = {name: [] for name in self.tallies()}
        for line in self.arrived:
            if whole := re.fullmatch(r"(\S+) (\d+) x{1500}\n", line):
                numbers[whole[1]].append(int(whole[2]))
            else:
                assert len(self.hosts) < 3, line
        for name, written in self.tallies().items():
            assert numbers[name] == list(range(len(numbers[name]))), name
            host = name.rpartition("-")[2]
            if host in self.hosts:
                # A rank may be killed between a line and its byte.
                assert len(numbers[name]) - written in (0, 1), name
            else:
                assert f"the last output of {host} may be missing" in said, said
        return len(self.arrived)


@pytest.mark.timeout(120 + 60 * FAULTS)
def test_each_line_arrives_once_or_is_reported_lost(scratch_cluster, survivors, tmp_path):
    chance, count = random.Random(SEED), 0
    kinds = draw(chance, WRITERS_KINDS)
    pending = list(kinds)
    while pending:
        # A node that is killed does not come back, and the job needs two.
        faults = [pending.pop()]
        while pending and len(faults) < 4 and [*faults, pending[-1]].count("kill an agent") < 2:
            faults.append(pending.pop())
        means, directory = chance.choice(["slurm", "builtin", "system"]), tmp_path / str(len(pending))
        print(directory, means, faults)
        with contextlib.ExitStack() as stack:
            job = Writers(scratch_cluster, directory, survivors, stack, means)
            for index, kind in enumerate(faults, 1):
                job.suffer(kind, chance, is_last=index == len(faults))
            count += job.check()
        wait_until(lambda: not survivors(), "all have ended")
    print(dict(Counter(kinds)), count, "lines")
