"""Who can use a job's store and join its coordinator."""

import contextlib
import os
import resource
import stat
import sys

import pytest
from harness import (
    PORTS,
    RSRUN,
    c10d,
    finish,
    lines,
    read_until,
    rsrun,
    run,
    screen_of,
    shell,
    started,
    static,
    wait_until,
)

# Says whether the store answers a ping. Its arguments are the host, the port, a user and an interface.
PING = """
import encodings.idna, os, socket, sys
host, port, user, interface = sys.argv[1:]
os.setuid(int(user))
client = socket.socket()
client.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())
try:
    client.connect((host, int(port)))
    client.sendall(bytes([0, 0xCE, 0xF7, 0x85, 0x3C, 13]) + b"ping")
    print(client.recv(4) == b"ping")
except ConnectionError:
    print(False)
"""
# Repeats the coordinator's own greeting, and prints the reply to an empty proof.
KNOCK = """
import json, socket, subprocess, sys
line = socket.create_connection(("127.0.0.1", int(sys.argv[1]))).makefile("rw", buffering=1)
print("{", end="", file=line, flush=True)
opening = line.readline()
statement = f"agent {[json.loads(opening)['nonce']] * 2} Some(127.0.0.1:{sys.argv[1]})"
voucher = subprocess.check_output(["munge", "-s", statement], text=True, user=int(sys.argv[2]))
print(opening[1:] + json.dumps({"proof": [], "demands_proof": False, "voucher": voucher}), file=line, flush=True)
print(line.readline(), end="")
"""
NOBODY = 65534
TELLING = shell("echo $MASTER_ADDR $MASTER_PORT; sleep 1000")


def is_served(before, store, user=0, interface=""):
    return run(*before, sys.executable, "-c", PING, *store, user, interface).stdout == "True\n"


@contextlib.contextmanager
def running(*command):
    with started(*command, *TELLING) as job:
        yield job, job.stdout.readline().split()


def test_on_one_node_only_the_owner_is_served():
    with running(RSRUN) as (job, store):
        assert (is_served([], store), is_served([], store, NOBODY)) == (True, False)
        assert "is another user's" in read_until(job.stderr, "refused")
    with running(RSRUN, "--store-allow=127.0.0.0/8") as (_, store):
        assert is_served([], store, NOBODY)


def test_a_store_with_no_descriptor_left_for_its_check_refuses():
    with started(RSRUN, *shell("echo $PPID $MASTER_ADDR $MASTER_PORT; sleep 1000")) as job:
        pid, *store = job.stdout.readline().split()
        usual = resource.prlimit(int(pid), resource.RLIMIT_NOFILE)
        for interface in "", "lo":
            wait_until(lambda: not run("ss", "-Htn", f"sport = {store[1]}").stdout, "the last caller has gone")
            first_free = min(set(range(1000)) - set(map(int, os.listdir(f"/proc/{pid}/fd"))))
            resource.prlimit(int(pid), resource.RLIMIT_NOFILE, (first_free + 1, usual[1]))
            assert not is_served([], store, NOBODY, interface)
            resource.prlimit(int(pid), resource.RLIMIT_NOFILE, usual)
            assert is_served([], store)


@pytest.mark.parametrize("launch", ["salloc --quiet -N2", "srun -N2"])
def test_other_hosts_and_other_users_are_refused(cluster, launch):
    with running(*cluster.on("login"), *launch.split(), RSRUN) as (job, store):
        served = {node: is_served(cluster.on(node), store) for node in ("node1", "node2", "node3")}
        assert served == {"node1": True, "node2": True, "node3": False}
        assert "which is not one of the job's nodes" in read_until(job.stderr, "refused")
        for node, interface in ("node1", ""), ("node2", ""), ("node2", "ib0"):
            assert not is_served(cluster.on(node), store, NOBODY, interface)
        listening = run(*cluster.on("node1"), "ss", "-Hltn", f"sport = {store[1]}").stdout
    addresses = {line.split()[3].rpartition(":")[0] for line in listening.splitlines()}
    assert {"10.78.0.1"} <= addresses <= {"10.78.0.1", "10.77.0.1"}


def test_a_subnet_can_be_let_in(cluster):
    with running(*cluster.salloc("-N2"), RSRUN, "--store-allow=10.77.0.254") as (_, (_, port)):
        assert (is_served(cluster.on("login"), ["node1", port]), is_served(cluster.on("node3"), ["node1", port])) == (
            True,
            False,
        )
    assert "expected a subnet" in rsrun("--store-allow=all", *TELLING, code=2).stderr


def test_ranks_in_containers_behind_address_translation(scratch_cluster):
    scratch_cluster.change(
        ["node1", "node2"],
        """ip netns add box; ip link add veth0 master docker0 up type veth peer name eth0 netns box
        ip -n box addr add 172.17.0.2/16 dev eth0; ip -n box link set eth0 up
        ip -n box route add default via 172.17.0.1
        echo 1 > /proc/sys/net/ipv4/ip_forward
        nft 'add table ip nat; add chain ip nat out { type nat hook postrouting priority 100; }
             add rule ip nat out ip saddr 172.17.0.2 masquerade'""",
    )
    program = shell(f'ip netns exec box {sys.executable} -c "$0" $MASTER_ADDR $MASTER_PORT 0 ""')
    assert run(*scratch_cluster.salloc("-N2"), RSRUN, *program, PING).stdout == "True\n" * 2


def test_a_store_that_is_named_by_a_translated_address(scratch_cluster, agent):
    scratch_cluster.change(
        ["node1", "node2"],
        """ip route add 192.0.2.1 dev eth0
        nft 'add table ip nat; add chain ip nat o { type nat hook output priority -100; }
             add rule ip nat o ip daddr 192.0.2.1 dnat to 10.77.0.1'""",
    )
    program = [*shell(f'{sys.executable} -c "$0" $MASTER_ADDR $MASTER_PORT 0 ""'), PING]
    flags = [*static(2), "--master-addr=192.0.2.1"]
    for process in [agent(rank + 1, *flags, f"--node-rank={rank}", *program) for rank in range(2)]:
        assert finish(process).stdout == "True\n"


@pytest.mark.parametrize("strangers_secret", [{}, {"RSRUN_SECRET": "guess"}])
def test_with_a_secret_nobody_else_can_join_or_stop_a_forming_job(agent, strangers_secret):
    flags, ours = c10d(2), {"RSRUN_SECRET": "sesame"}
    host = agent(1, *flags, *shell("hostname"), env=ours)
    refusal = finish(agent(3, *flags, *shell("hostname"), env=strangers_secret), code=1).stderr
    assert "node3 does not have the secret of the job on node1" in refusal
    finish(agent(3, *flags, "--rdzv-id=other", *shell("hostname"), env=strangers_secret), code=1)
    member = agent(2, *flags, *shell("hostname"), env=ours)
    assert (finish(host).stdout, finish(member).stdout) == ("node1\n", "node2\n")


def test_an_agent_with_a_secret_joins_no_coordinator_without_it(agent):
    flags = c10d(2)
    agent(1, *flags, *TELLING)
    assert "the secret" in finish(agent(2, *flags, *TELLING, env={"RSRUN_SECRET": "sesame"}), code=1).stderr


def test_without_a_secret_or_a_shared_home_a_job_forms_and_is_then_closed(agent, tmp_path):
    flags = [*c10d("2:3"), "--rdzv-conf=last_call_timeout=0.1", *TELLING]
    homes = {node: {"XDG_CACHE_HOME": tmp_path / f"home{node}"} for node in (1, 2, 3)}
    for process in [agent(node, *flags, env=homes[node]) for node in (1, 2)]:
        process.stdout.readline()
    assert "a job is closed once it has formed" in finish(agent(3, *flags, env=homes[3]), code=1).stderr
    assert agent(3, *flags, env=homes[1]).stdout.readline().startswith("node1 ")


@pytest.mark.parametrize(
    "launch",
    [
        "salloc --quiet -N2",
        "srun -N2",
        "mpiexec.mpich -hosts node1,node2 -n 2",
        "mpirun.openmpi --allow-run-as-root -H node1,node2",
        # As Open MPI 5, which hands over no key.
        "mpirun.openmpi --allow-run-as-root -H node1,node2 env -u OMPI_MCA_orte_precondition_transports",
    ],
)
def test_a_launcher_that_can_hand_over_a_secret_closes_the_job_from_the_start(cluster, launch):
    """The second node is held back, and another user's agent, which lacks the secret, asks to be let in."""
    port = next(PORTS)
    cluster.control("block", "node1", str(port))
    try:
        with started(*cluster.on("login"), *launch.split(), RSRUN, f"--master-port={port}", *shell("true")) as job:
            wait_until(lambda: str(port) in run(*cluster.on("node1"), "ss", "-ltn").stdout, "the coordinator listens")
            knock = [*cluster.on("node1"), sys.executable, "-c", KNOCK, port]
            reply, to_the_owner = run(*knock, NOBODY).stdout, run(*knock, 0).stdout
            cluster.control("unblock", "node1")
            finish(job)
    finally:
        cluster.control("unblock", "node1")
    assert reply == '"Refused"\n'
    assert to_the_owner.startswith('{"Secret"') == (launch.startswith("srun") or "env -u" in launch)


def test_files_are_private_whatever_the_umask(agent, tmp_path):
    flags, env = [*static(2), "--log-dir", tmp_path / "logs"], {"XDG_CACHE_HOME": tmp_path / "cache"}
    for process in [agent(rank + 1, *flags, f"--node-rank={rank}", *shell("ls"), env=env, umask=0) for rank in (0, 1)]:
        finish(process)
    private = [*(tmp_path / "logs").iterdir(), tmp_path / "cache/rsrun", tmp_path / "cache/rsrun/key"]
    assert [stat.S_IMODE(path.stat().st_mode) for path in private] == [0o700, 0o700, 0o700, 0o600]


def test_limits_that_cannot_hold_the_job_are_named_before_it_starts(agent):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (50, 200))

    refusal = finish(agent(1, *static(500), *TELLING, preexec_fn=few_files), code=1).stderr
    assert "coordinating 500 agents takes 564 open files, but ulimit -Hn is 200" in screen_of(refusal)
    flags, program = static(2), shell("[ $RANK != 0 ] || ulimit -n")
    small = agent(1, *flags, *program, preexec_fn=few_files)
    finish(agent(2, *flags, "--node-rank=1", "--nproc-per-node=80", *program))
    result = finish(small)
    assert "node1 may open only 200 files, but the store of 81 ranks can take" in result.stderr.splitlines()[0]
    assert lines(result.stdout) == ["50"]


def test_a_backlog_that_cannot_hold_the_job_is_named():
    script = 'ip link set lo up; echo 2 > /proc/sys/net/core/somaxconn; exec "$@"'
    result = run("unshare", "--net", "sh", "-ec", script, "sh", RSRUN, "--nproc-per-node=3", *shell("true"))
    assert "queues only 2 connections, so some of 3 ranks may start late" in result.stderr
