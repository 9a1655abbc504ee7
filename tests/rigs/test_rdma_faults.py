"""Real verbs on three emulated machines, each with two rails."""

import re

import pytest
import rdma_machines
from harness import finish, read_until, run, screen_of, started
from host_collectives import assert_all_right, program

INSIST = {"RSRUN_TRANSPORT": "rdma"}
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def machines(tmp_path_factory):
    with rdma_machines.running(tmp_path_factory.mktemp("vm"), 3) as machines:
        yield machines


@pytest.fixture
def job(machines, made_once):
    def run_job(hosts="node1,node2", mode="every", before=(), code=0, **variables):
        flags = program(made_once, mode)[0]
        result = run(*machines.rsrun(hosts, *flags[:2], *before, *flags[2:], **variables), code=code)
        if code == 0:
            assert_all_right(result.stdout, sum(int(host.partition(":")[2] or 1) for host in hosts.split(",")))
        return result.stderr

    return run_job


@pytest.fixture
def repeating(machines, made_once):
    """Starts a job that sums until the file that comes with it exists."""

    def start(hosts):
        flags, directory = program(made_once, "repeat")
        return started(*machines.rsrun(hosts, *flags, **INSIST)), directory / "stop"

    return start


def test_the_machines_lose_no_command(machines):
    for number in range(200):
        assert machines.shell("node1", f"echo {number}") == f"{number}\n"


@pytest.mark.parametrize(("hosts", "mode"), [("node1:3,node2,node3:2", "every"), ("node1,node2:2", "fork")])
def test_verbs_carry_the_data(machines, job, hosts, mode):
    with machines.counting("node2") as packets:
        assert len(job(hosts, mode, **INSIST).splitlines()) == 1
    assert sum(packets) > 4096 and min(packets) > 400, packets


def test_by_default_the_faster_one_is_taken(machines, job):
    with machines.counting("node2") as packets:
        log = job(NCCL_DEBUG="INFO")
    found = re.findall(r"uses (RDMA|TCP).* takes ([\d.]+)ms over RDMA, and ([\d.]+)ms over TCP", log)
    ((choice, over_rdma, over_tcp),) = set(found)
    assert len(found) == 2 and (choice == "RDMA") == (float(over_rdma) < float(over_tcp)) == (sum(packets) > 2500)


def test_nccls_settings_choose_the_adapter_and_the_address(machines, job):
    with machines.counting("node2") as packets:
        job(NCCL_IB_HCA="^rxe0", NCCL_IB_GID_INDEX=1, NCCL_IB_TC=106, **INSIST)
    assert packets[0] == 0 and packets[1] > 2000
    assert "rxe0:1 has no GID 9, which NCCL_IB_GID_INDEX names" in job(NCCL_IB_GID_INDEX=9)
    with machines.counting("node2") as packets:
        job(NCCL_IB_DISABLE=1)
    assert packets == [0, 0]


def test_a_low_memory_limit_on_one_node_leaves_all_on_tcp(machines, job):
    limit = '[ $RANK = 0 ] || set -- prlimit --memlock=65536 setpriv --bounding-set=-ipc_lock "$@"; exec "$@"'
    with machines.counting("node1") as packets:
        said = job(before=["sh", "-c", limit, "sh"])
    assert packets == [0, 0]
    reason = r"on rank 1, RDMA wants to lock \d+ KiB, and ulimit -l is 64"
    assert re.fullmatch(f"rsrun: the ranks use TCP and not RDMA, because {reason}", said.splitlines()[1]), said


def test_a_port_that_is_down_from_the_start_is_left_out(machines, job):
    with machines.unplugged("node2", "rail0"), machines.counting("node2") as packets:
        assert len(job(**INSIST).splitlines()) == 1
    assert packets[1] > 2000


def test_a_switch_that_drops_large_packets_leaves_all_on_tcp(machines, job):
    rails = "for rail in rail0 rail1; do tc qdisc {} dev $rail root {}; done"
    machines.shell("node2", rails.format("add", "tbf rate 1gbit burst 2000 limit 100000"))
    try:
        said = job()
    finally:
        machines.shell("node2", rails.format("del", ""))
    assert re.search(r"use TCP and not RDMA, because on rank 1, RDMA from rxe.:1 .* on node2 to .* on node1", said), (
        said
    )


def test_a_pulled_cable_costs_a_pause_and_one_line(machines, repeating):
    starting, stop = repeating("node1:2,node2:2")
    with starting as job:
        read_until(job.stdout, "round 0")
        with machines.unplugged("node2", "rail0"):
            said = read_until(job.stderr, "The other rails carry its traffic")
            with machines.counting("node2") as packets:
                for _ in range(3):
                    read_until(job.stdout, "round")
            stop.touch()
            result = finish(job)
    assert_all_right(result.stdout, 4)
    (line,) = [line for line in (said + result.stderr).splitlines() if "RDMA" in line]
    assert re.search(r"from rxe0:1 \(10.78.0..\) on node. to rxe0:1 \(10.78.0..\) on node.", line), line
    assert packets[0] == 0 and packets[1] > 1000


def test_without_any_rail_the_error_names_both_hosts_and_their_ports(machines, repeating):
    with repeating("node1,node2")[0] as job:
        read_until(job.stdout, "round 0")
        with machines.unplugged("node2", "rail0", "rail1"):
            verdict = screen_of(finish(job, 3).stderr)
    assert re.search(r"RDMA from rxe.:1 \S+ on node. to rxe.:1 \S+ on node. has failed: packets get no answer", verdict)


def doctor(machines, code):
    command = machines.rsrun("node[1-3]")
    command.insert(command.index("/run/rsrun") + 1, "doctor")
    report = run(*command, code=code).stdout
    return [" ".join(line.split()) for line in report.splitlines() if line[9:].startswith(("RDMA", "GIDs", "rails"))]


def test_the_doctor_tries_every_rail(machines):
    ports, gids, *rails = doctor(machines, None)
    assert ports.startswith("ok RDMA 2 ") and gids == "ok GIDs GID 1 (RoCE v2, IPv4)"
    # Three emulated machines on few cores differ in speed, and drop packets.
    assert rails and all(re.search("12 transfers at|is usual|have risen|and . more", line) for line in rails), rails


def test_the_doctor_names_a_port_that_is_down_and_one_that_only_seems_up(machines):
    machines.shell("node3", "tc qdisc add dev rail1 root netem loss 100%")
    try:
        with machines.unplugged("node2", "rail0"):
            findings = doctor(machines, 1)
    finally:
        machines.shell("node3", "tc qdisc del dev rail1 root")
    assert "FAULT RDMA node2: rxe0:1 is DOWN, but is active on other nodes" in findings
    (dead,) = [line for line in findings if "carries no data" in line]
    assert dead.startswith("FAULT rails rxe1:1 on node3 carries no data: "), findings


def test_a_crashed_node_is_the_cause(machines, repeating):
    """It comes last, since the node stays down."""
    with repeating("node1,node3")[0] as job:
        read_until(job.stdout, "round 0")
        machines.control("crash", "node3")
        said = finish(job, None).stderr
    assert job.returncode != 0 and "node3" in screen_of(said).splitlines()[0] and "other rails" not in said, said
