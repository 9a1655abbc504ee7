"""Emulated machines with software RoCE on two rails; see rigs/README.md."""

import contextlib
import subprocess

from harness import ROOT, RSRUN, environment, run

RDMAVM = ROOT / "tests/rigs/rdmavm"
DEVICES = ["rxe0", "rxe1"]


class Machines:
    def __init__(self, directory, count):
        self.command = ["env", f"RDMAVM_DIR={directory}", RDMAVM]
        self.nodes = [f"node{number + 1}" for number in range(count)]

    def control(self, *arguments):
        subprocess.run([*self.command, *arguments], env=environment(), stdin=subprocess.DEVNULL, check=True)

    def boot(self):
        self.control("down")
        self.control("up", str(len(self.nodes)))
        for node in self.nodes:
            # Reading this machine's files is slow.
            self.shell(node, f"cp {RSRUN} /run/rsrun")

    def on(self, node, **variables):
        settings = [f"{name}={value}" for name, value in variables.items()]
        return [*self.command, "exec", node, "env", "-i", "-C/run", "PATH=/usr/bin:/usr/sbin", "HOME=/run", *settings]

    def shell(self, node, script):
        return run(*self.on(node), "bash", "-ec", script).stdout

    def rsrun(self, hosts, *arguments, **variables):
        """The command that starts a job. Its TCP takes the network that is no rail."""
        launch = ["timeout", 110, "/run/rsrun", f"--hosts={hosts}", "--interface=eth0", *arguments]
        # A dead rail is then given up after 2 s.
        return [*self.on("node1", **{"TMPDIR": "/run", "NCCL_IB_TIMEOUT": 16, **variables}), *launch]

    def packets(self, node):
        """How many each adapter has received."""
        files = [f"/sys/class/infiniband/{device}/ports/1/hw_counters/rcvd_pkts" for device in DEVICES]
        return [int(count) for count in self.shell(node, f"cat {' '.join(files)}").split()]

    @contextlib.contextmanager
    def counting(self, node):
        """Gives a list, which afterwards has how many more."""
        before, rises = self.packets(node), []
        yield rises
        rises.extend(now - then for now, then in zip(self.packets(node), before, strict=True))

    @contextlib.contextmanager
    def unplugged(self, node, *rails):
        for rail in rails:
            self.control("link", node, rail, "off")
        try:
            yield
        finally:
            for rail in rails:
                self.control("link", node, rail, "on")
            self.shell(node, "while grep -qv ACTIVE /sys/class/infiniband/*/ports/1/state; do sleep 0.1; done")


@contextlib.contextmanager
def running(directory, count):
    machines = Machines(directory, count)
    try:
        machines.boot()
        yield machines
    finally:
        machines.control("down")
