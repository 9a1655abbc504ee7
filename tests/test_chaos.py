"""Random faults during checkpointed training. CHAOS_FAULTS and CHAOS_SEED ask for a longer or another run."""

import contextlib
import os
import random
import re
import signal
import time
from collections import Counter
from pathlib import Path

import pytest
from harness import ROOT, RSRUN, c10d, finish, rsrun, started, wait_until

CHECKPOINT = ROOT / "examples/checkpoint.py"
FAULTS = int(os.environ.get("CHAOS_FAULTS", 5))
KINDS = ["kill a rank", "freeze a rank", "kill an agent", "power off", "partition"]
STEPS = 100_000
FLAGS = [
    "--preload=torch",
    "--hang-timeout=5",
    "--shutdown-timeout=3",
    "--rdzv-conf=keep_alive_interval=1,keep_alive_max_attempt=4",
]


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
    chance, suffered = random.Random(int(os.environ.get("CHAOS_SEED", 1))), Counter()
    kinds = chance.sample(KINDS * -(-FAULTS // len(KINDS)), FAULTS)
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
