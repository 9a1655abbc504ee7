"""The choice of a network, on a test cluster with faults."""

import pytest
from harness import PROGRAMS, RSRUN, lines, run, screen_of, shell, slow

NODES = ["node1", "node2", "node3"]
CHOICE = shell("echo $GLOO_SOCKET_IFNAME $NCCL_SOCKET_IFNAME $MASTER_ADDR $RSRUN_ADDRESS")


def job(cluster, *arguments, **options):
    return run(*cluster.salloc("-N3"), RSRUN, *arguments, **options)


def train(*launch):
    """The interfaces that carried each rank's gradients, through gloo and through our backend."""
    output = run(*launch, PROGRAMS / "small_training.py", "gloo", "rsrun").stdout
    return [" ".join(line.split()[1:]) for line in lines(output)]


def test_the_fast_network_is_taken_unasked(cluster):
    result = job(cluster, *CHOICE)
    assert lines(result.stdout) == [f"ib0 ib0 10.78.0.1 10.78.0.{node}" for node in (1, 2, 3)]
    assert ", network ib0, store 10.78.0.1:" in result.stderr


def test_a_job_of_one_node_stays_on_loopback(cluster):
    # NCCL is left to choose, because its communicators may include processes on other hosts.
    program = shell(f"{CHOICE[-1]}; ss -Hltn src :$MASTER_PORT | grep -c 127.0.0.1")
    for launcher in ["srun", "-N1", "-n2", RSRUN], [RSRUN, "--nproc-per-node=2"]:
        assert set(lines(run(*cluster.on("node1"), *launcher, *program).stdout)) == {"lo 127.0.0.1 127.0.0.1", "1"}


@pytest.mark.parametrize(
    ("flags", "env", "first_line"),
    [
        (["--interface=eth0"], {}, "eth0 eth0 10.77.0.1 10.77.0.1"),
        (["--interface=10.77.0.0/16"], {}, "eth0 eth0 10.77.0.1 10.77.0.1"),
        ([], {"GLOO_SOCKET_IFNAME": "eth0"}, "eth0 eth0 10.77.0.1 10.77.0.1"),
        ([], {"NCCL_SOCKET_IFNAME": "^lo,docker"}, "ib0 ^lo,docker 10.78.0.1 10.78.0.1"),
        (["--interface=ib0"], {"GLOO_SOCKET_IFNAME": "eth0"}, "eth0 ib0 10.78.0.1 10.78.0.1"),
    ],
)
def test_the_users_choice_wins(cluster, flags, env, first_line):
    assert lines(job(cluster, *flags, *CHOICE, env=env).stdout)[0] == first_line


@pytest.mark.parametrize(
    ("variable", "value", "reason"),
    [
        ("GLOO_SOCKET_IFNAME", "docker0", "docker0 (172.17.0.1) is an address that the caller has too"),
        ("GLOO_SOCKET_IFNAME", "lo", "lo (127.0.0.1) is an address that the caller has too"),
        ("NCCL_SOCKET_IFNAME", "^lo", "docker0 (172.17.0.1)"),
        ("NCCL_SOCKET_IFNAME", "bond0", "matches no running interface; there are lo (127.0.0.1), docker0"),
    ],
)
def test_a_choice_that_cannot_work_stops_the_job(cluster, variable, value, reason):
    result = job(cluster, *CHOICE, env={variable: value}, code=1)
    assert result.stdout == ""
    assert result.stderr.count("error:") == 1
    assert f"{variable}={value}" in result.stderr
    assert reason in screen_of(result.stderr)


@slow
def test_a_measurement_overrules_names_and_mtus(scratch_cluster):
    # The fast network gets the lower MTU, and another name on each node; the slow one is called ib0.
    rename = "ip link set $1 down; ip link set $1 name $2 mtu $3 up"
    script = f"rename() {{ {rename}; }}; rename ib0 net-$(hostname) 1400; rename eth0 ib0 1500"
    scratch_cluster.change(NODES, script)
    assert train(*scratch_cluster.salloc("-N3"), RSRUN) == [f"net-{node}" for node in NODES]


def test_nccl_gets_every_network_that_is_as_good_as_the_best(scratch_cluster):
    def interfaces_for_nccl():
        return {frozenset(line.split()[1].split(",")) for line in lines(job(scratch_cluster, *CHOICE).stdout)}

    scratch_cluster.change(NODES, "ip link set ib0 mtu 1500")
    assert interfaces_for_nccl() == {frozenset(["ib0"])}
    scratch_cluster.change(NODES, "tc qdisc replace dev ib0 root tbf rate 200mbit burst 256k latency 50ms")
    assert interfaces_for_nccl() == {frozenset(["eth0", "ib0"])}


@slow
def test_a_fast_network_that_is_up_but_dead(scratch_cluster):
    scratch_cluster.control("block", "node3", "ib0")
    assert train(*scratch_cluster.salloc("-N3"), RSRUN) == ["eth0"] * 3
    failure = job(scratch_cluster, "--interface=ib0", *CHOICE, code=1).stderr
    assert "node2 cannot reach node3" in failure
    assert "ib0 (10.78.0.3) does not answer" in failure


@slow
def test_names_that_resolve_to_loopback(scratch_cluster):
    for node in NODES:
        scratch_cluster.control("hosts", node, "loopback")
    assert train(*scratch_cluster.on("login"), "srun", "-N3", RSRUN) == ["ib0"] * 3


def test_nodes_that_know_no_names_at_all(scratch_cluster):
    forget = ["unshare", "--mount", "sh", "-c", 'mount --bind /dev/null /etc/hosts && exec "$@"', "sh"]
    assert train(*scratch_cluster.on("login"), "srun", "-N2", *forget, RSRUN) == ["ib0"] * 2


def test_ipv6_alone(scratch_cluster):
    scratch_cluster.change(["login"], "ip addr flush dev eth0; ip addr add fd77::ff/64 dev eth0 nodad")
    for node in 1, 2:
        script = "ip -4 addr flush dev $1; ip addr add $2/64 dev $1 nodad"
        scratch_cluster.change([f"node{node}"], f"v6() {{ {script}; }}; v6 eth0 fd77::{node}; v6 ib0 fd78::{node}")
    assert train(*scratch_cluster.on("login"), RSRUN, "--hosts=fd77::1,fd77::2") == ["ib0"] * 2


def test_closed_data_ports_stop_the_job(scratch_cluster):
    scratch_cluster.control("block", "node2", "32768-60999", "reject")
    failure = screen_of(job(scratch_cluster, *CHOICE, code=1).stderr)
    assert "node1 cannot reach node2 on port" in failure
    assert "eth0 (10.77.0.2) refuses connections" in failure


@pytest.mark.parametrize("variable", ["NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME"])
def test_on_one_node_an_interface_that_is_missing_stops_nothing(variable):
    result = run(RSRUN, "--standalone", *shell(f"echo ${variable}"), env={variable: "nonesuch0"})
    assert result.stdout == "nonesuch0\n"
    assert f"rsrun: {variable}=nonesuch0 matches no running interface" in result.stderr


@pytest.mark.parametrize(("interface", "address"), [("eth0", "10.77.0.1"), ("ib0", "10.78.0.1")])
def test_the_agents_too_use_the_interface_that_is_given(cluster, interface, address):
    peers = shell("[ $RANK = 0 ] || ss -Htnp state established | grep job-supervisor")
    sockets = run(*cluster.salloc("-N2"), RSRUN, f"--interface={interface}", *peers).stdout
    assert {line.split()[3].split(":")[0] for line in sockets.splitlines()} == {address}
