"""Who can use a job's store and join its coordinator."""

import contextlib
import os
import re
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
line = socket.create_connection((sys.argv[3], int(sys.argv[1]))).makefile("rw", buffering=1)
print("{", end="", file=line, flush=True)
opening = line.readline()
statement = f"agent {[json.loads(opening)['nonce']] * 2} Some({sys.argv[3]}:{sys.argv[1]})"
voucher = subprocess.check_output(["munge", "-s", statement], text=True, user=int(sys.argv[2]))
print(opening[1:] + json.dumps({"proof": [], "demands_proof": False, "voucher": voucher}), file=line, flush=True)
print(line.readline(), end="")
"""
NOBODY = 65534
TELLING = shell("echo $MASTER_ADDR $MASTER_PORT; sleep 1000")
WITHOUT_MUNGE = ["unshare", "--mount", "sh", "-ec", 'mount -t tmpfs none /run/munge; exec "$@"', "sh"]
THE_LINE_TO_ADD = "export RSRUN_SECRET=$(openssl rand -hex 16)"
# For a kernel without sock_diag.
NO_SOCK_DIAG = """
#include <errno.h>
#include <linux/netlink.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <unistd.h>
int socket(int family, int type, int protocol) {
  if (family == AF_NETLINK && protocol == NETLINK_SOCK_DIAG) return errno = EPROTONOSUPPORT, -1;
  return syscall(SYS_socket, family, type, protocol);
}
"""


@pytest.fixture
def container(cluster, tmp_path):
    """Starts rsrun on a node where it cannot reach MUNGE, and has a home of its own unless one is named."""
    with contextlib.ExitStack() as stack:

        def start(node, *arguments, home=None, env=None):
            env = {"XDG_CACHE_HOME": tmp_path / (home or f"home{node}"), **(env or {})}
            return stack.enter_context(started(*cluster.on(f"node{node}"), *WITHOUT_MUNGE, RSRUN, *arguments, env=env))

        yield start


def is_served(before, store, user=0, interface=""):
    return run(*before, sys.executable, "-c", PING, *store, user, interface).stdout == "True\n"


@contextlib.contextmanager
def running(*command):
    with started(*command, *TELLING) as job:
        yield job, job.stdout.readline().split()


@pytest.mark.usefixtures("root")
def test_on_one_node_only_the_owner_is_served():
    with running(RSRUN) as (job, store):
        assert (is_served([], store), is_served([], store, NOBODY)) == (True, False)
        assert "is another user's" in read_until(job.stderr, "refused")
    with running(RSRUN, "--store-allow=127.0.0.0/8") as (_, store):
        assert is_served([], store, NOBODY)


@pytest.mark.usefixtures("root")
def test_without_sock_diag_only_the_owner_is_served(tmp_path):
    run("cc", "-shared", "-fPIC", "-xc", "-", "-o", tmp_path / "shim.so", input=NO_SOCK_DIAG)
    with running("env", f"LD_PRELOAD={tmp_path}/shim.so", RSRUN) as (_, store):
        assert (is_served([], store), is_served([], store, NOBODY)) == (True, False)


@pytest.mark.usefixtures("root")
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


def test_in_a_rush_each_caller_gets_its_own_answer(cluster):
    rush = f"""
import os, socket, sys
def call(user):
    os.seteuid(user)
    client = socket.socket()
    os.seteuid(0)
    client.connect((sys.argv[1], int(sys.argv[2])))
    client.sendall(bytes([0, 0xCE, 0xF7, 0x85, 0x3C, 13]) + b"ping")
    return client
def is_served(client):
    try:
        return client.recv(4) == b"ping"
    except ConnectionError:
        return False
print(*(int(is_served(client)) for client in [call(user) for user in [0, 0, {NOBODY}] * 200]), sep="")
"""
    with running(*cluster.salloc("-N2"), RSRUN) as (_, store):
        assert run(*cluster.on("node2"), sys.executable, "-c", rush, *store).stdout == "110" * 200 + "\n"
        assert is_served(cluster.on("node2"), store)


def test_a_subnet_can_be_let_in(cluster):
    with running(*cluster.salloc("-N2"), RSRUN, "--store-allow=10.77.0.254") as (_, (_, port)):
        assert (is_served(cluster.on("login"), ["node1", port]), is_served(cluster.on("node3"), ["node1", port])) == (
            True,
            False,
        )
    assert "expected a subnet" in rsrun("--store-allow=all", *TELLING, code=2).stderr


def test_a_container_on_a_node_is_served_only_if_it_is_let_in(scratch_cluster):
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
    refused = run(*scratch_cluster.salloc("-N2"), RSRUN, *program, PING)
    assert refused.stdout == "False\n" * 2
    assert sorted(re.findall("--store-allow (.*) admits it", refused.stderr)) == ["10.78.0.2", "172.17.0.2"]
    allowed = "--store-allow=10.78.0.2,172.17.0.2"
    assert run(*scratch_cluster.salloc("-N2"), RSRUN, allowed, *program, PING).stdout == "True\n" * 2


def test_a_node_whose_own_connection_was_translated_is_served(scratch_cluster, agent):
    scratch_cluster.change(
        ["node2"],
        """ip address add 10.77.0.22/16 dev eth0
        nft 'add table ip nat; add chain ip nat out { type nat hook postrouting priority 100; }
             add rule ip nat out ip daddr 10.77.0.1 snat to 10.77.0.22'""",
    )
    flags, program = static(2), [*shell(f'{sys.executable} -c "$0" $MASTER_ADDR $MASTER_PORT 0 ""'), PING]
    for process in [agent(rank + 1, *flags, f"--node-rank={rank}", *program) for rank in range(2)]:
        assert finish(process).stdout == "True\n"


def test_a_store_that_is_named_by_a_translated_address(scratch_cluster, agent):
    scratch_cluster.change(
        ["node1", "node2"],
        """ip route add 192.0.2.1 dev eth0
        nft 'add table ip nat; add chain ip nat o { type nat hook output priority -100; }
             add rule ip nat o ip daddr 192.0.2.1 dnat to 10.77.0.1'""",
    )
    pings = f'for user in 0 {NOBODY}; do {sys.executable} -c "$0" $MASTER_ADDR $MASTER_PORT $user ""; done'
    flags, program = [*static(2), "--master-addr=192.0.2.1"], [*shell(pings), PING]
    for process in [agent(rank + 1, *flags, f"--node-rank={rank}", *program) for rank in range(2)]:
        assert finish(process).stdout == "True\nFalse\n"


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


def test_nodes_that_share_nothing_stop_and_say_what_to_add(container):
    flags = [*c10d(2), *shell("hostname")]
    for node in [container(node, *flags) for node in (1, 2)]:
        result = finish(node, code=1)
        assert (result.stdout, THE_LINE_TO_ADD in screen_of(result.stderr)) == ("", True)


def test_a_node_that_has_nothing_to_share_waits_for_nobody(container, tmp_path):
    homeless = {"XDG_CACHE_HOME": "/dev/null/cache"}
    assert THE_LINE_TO_ADD in finish(container(1, *c10d(2), *TELLING, env=homeless), code=1).stderr
    # On one machine, the kernel says whose the other end is.
    flags = [*c10d(2), f"--rdzv-endpoint=localhost:{next(PORTS)}", *shell("echo $WORLD_SIZE")]
    assert [finish(job).stdout for job in [container(1, *flags, env=homeless) for _ in range(2)]] == ["2\n"] * 2


def test_a_shared_home_keeps_strangers_out_before_and_after_the_job_forms(container):
    flags = [*c10d("2:3"), "--rdzv-conf=last_call_timeout=0.1", *shell("echo $WORLD_SIZE; sleep 1000")]
    # An earlier job has shown that the home is shared.
    for process in [container(node, *flags[:4], "--nnodes=2", *shell("true"), home="shared") for node in (1, 2)]:
        finish(process)
    first = container(1, *flags, home="shared")
    assert "node3 does not have the secret of the job on node1" in finish(container(3, *flags), code=1).stderr
    assert "node1 has refused a node at 10.77.0.3" in read_until(first.stderr, "refused")
    assert container(2, *flags, home="shared").stdout.readline() == "2\n"
    finish(container(3, *flags), code=1)
    assert container(3, *flags, home="shared").stdout.readline() == "3\n"


def test_munge_admits_nodes_that_are_started_by_hand(agent, container, tmp_path):
    flags, homes = [*c10d(2), *shell("hostname")], [{"XDG_CACHE_HOME": tmp_path / name} for name in "ab"]
    first = agent(1, *flags, env=homes[0])
    finish(container(3, *flags), code=1)
    assert [finish(node).stdout for node in (agent(2, *flags, env=homes[1]), first)] == ["node2\n", "node1\n"]


def test_an_agent_joins_no_coordinator_that_it_cannot_identify(container):
    flags = c10d(2)
    container(1, *flags, "--join-allow=10.77.0.0/16", *TELLING)
    assert THE_LINE_TO_ADD in finish(container(2, *flags, *TELLING), code=1).stderr


def test_join_allow_admits_its_subnet_and_no_other(container):
    flags = [*c10d(2), "--join-allow=10.77.0.2/32", *shell("hostname")]
    first = container(1, *flags)
    finish(container(3, *flags), code=1)
    assert [finish(node).stdout for node in (container(2, *flags), first)] == ["node2\n", "node1\n"]


@pytest.mark.parametrize("has_torchruns_flags", [False, True])
def test_a_platform_admits_the_hosts_that_it_lists(container, has_torchruns_flags):
    flags = [*(c10d(2) if has_torchruns_flags else []), *shell("hostname")]

    def node(number, own_name):
        return container(number, *flags, env={"SM_HOSTS": '["node1","node2"]', "SM_CURRENT_HOST": own_name})

    first = node(1, "node1")
    finish(node(3, "node2"), code=1)
    assert [finish(member).stdout for member in (node(2, "node2"), first)] == ["node2\n", "node1\n"]


@pytest.mark.parametrize("shares_home", [True, False])
def test_without_munge_slurms_list_of_hosts_serves_only_where_no_key_is_shared(cluster, tmp_path, shares_home):
    """The second task is held back, while callers with nothing to show come from its host and from another."""
    port, home = next(PORTS), tmp_path if shares_home else "/run/munge/home"
    task = [*WITHOUT_MUNGE, "env", f"XDG_CACHE_HOME={home}", RSRUN, f"--master-port={port}", *shell("hostname")]
    if shares_home:
        run(*cluster.on("login"), "srun", "-N2", *task)
    held = ["sh", "-c", f'until [ $SLURM_PROCID = 0 -o -e {tmp_path}/go ]; do sleep 0.05; done; exec "$@"', "sh"]
    with started(*cluster.on("login"), "srun", "-N2", *held, *task) as job:
        wait_until(lambda: str(port) in run(*cluster.on("node1"), "ss", "-ltn").stdout, "the coordinator listens")
        knock = [sys.executable, "-c", KNOCK, port, NOBODY, "10.77.0.1"]
        replies = [run(*cluster.on(node), *knock).stdout for node in ("node2", "node3")]
        (tmp_path / "go").touch()
        assert lines(finish(job).stdout) == ["node1", "node2"]
    assert [reply == '"Refused"\n' for reply in replies] == [shares_home, True]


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
            reply, to_the_owner = (run(*knock, user, "127.0.0.1").stdout for user in (NOBODY, 0))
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


@pytest.mark.usefixtures("namespaces")
def test_a_backlog_that_cannot_hold_the_job_is_named():
    script = 'ip link set lo up; echo 2 > /proc/sys/net/core/somaxconn; exec "$@"'
    result = run("unshare", "--net", "sh", "-ec", script, "sh", RSRUN, "--nproc-per-node=3", *shell("true"))
    assert "queues only 2 connections, so some of 3 ranks may start late" in result.stderr
