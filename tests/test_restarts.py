"""Jobs that lose and gain nodes, their coordinator's among them."""

import pytest
from harness import RSRUN, c10d, finish, lines, run, screen_of, shell, slow, started, static, wait_until

QUICK = "--rdzv-conf=keep_alive_interval=1,keep_alive_max_attempt=4"


class Journal:
    """Each rank notes its start, and then beats until it is stopped or the test lets it finish."""

    def __init__(self, directory):
        self.file, self.end = directory / "journal", directory / "end"
        self.file.touch()
        self.program = shell(
            f"trap '' TERM; [ -e {directory}/stubborn ] || trap - TERM\n"
            f"echo start $TORCHELASTIC_RESTART_COUNT $WORLD_SIZE $RANK $(hostname) >> {self.file}\n"
            f"until [ -e {self.end} ]; do echo beat $TORCHELASTIC_RESTART_COUNT >> {self.file}; sleep 0.2; done"
        )

    def entries(self):
        return [line.split() for line in self.file.read_text().splitlines()]

    def await_world(self, restarts, *hosts):
        world = [["start", str(restarts), str(len(hosts)), str(rank), host] for rank, host in enumerate(hosts)]
        wait_until(lambda: all(entry in self.entries() for entry in world), f"{world} is in {self.file}")

    def finish(self, *processes):
        self.end.touch()
        attempts = [int(entry[1]) for entry in self.entries()]
        assert attempts == sorted(attempts), "two worlds ran at once"
        return "".join(finish(process).stderr for process in processes)


@pytest.fixture
def journal(tmp_path):
    return Journal(tmp_path)


def in_order(agent, flags, journal):
    agents = [agent(node, *flags, f"--node-rank={node - 1}", *journal.program) for node in (1, 2, 3)]
    journal.await_world(0, "node1", "node2", "node3")
    return agents


def test_the_job_outlives_a_killed_coordinator_and_takes_its_node_back(cluster, agent, journal):
    flags = [*c10d("2:3"), "--max-restarts=1"]
    _, *survivors = in_order(agent, flags, journal)
    cluster.signal_rsrun("node1", "KILL")
    journal.await_world(1, "node2", "node3")
    returned = agent(1, *flags, "--node-rank=0", *journal.program)
    journal.await_world(1, "node1", "node2", "node3")
    journal.finish(returned, *survivors)


def test_a_job_of_fixed_size_waits_for_its_first_node_to_be_replaced(cluster, agent, journal):
    flags = [*static(3), "--max-restarts=1"]
    _, *survivors = in_order(agent, flags, journal)
    cluster.signal_rsrun("node1", "KILL")
    replacement = agent(1, *flags, "--node-rank=0", *journal.program)
    journal.await_world(1, "node1", "node2", "node3")
    journal.finish(replacement, *survivors)


def test_the_budget_goes_with_the_job(cluster, agent, journal):
    last = in_order(agent, [*c10d("1:3"), "--max-restarts=1"], journal)[2]
    cluster.signal_rsrun("node1", "KILL")
    journal.await_world(1, "node2", "node3")
    cluster.signal_rsrun("node2", "KILL")
    assert "the connection to node2 was lost" in screen_of(finish(last, code=1).stderr)


def test_a_partition_leaves_one_world_and_heals(scratch_cluster, agent, journal, tmp_path):
    (tmp_path / "stubborn").touch()
    agents = in_order(agent, [*c10d("1:3"), "--max-restarts=3", QUICK, "--shutdown-timeout=60"], journal)
    (tmp_path / "stubborn").unlink()
    scratch_cluster.control("block", "node1", "all")
    journal.await_world(1, "node2", "node3")
    scratch_cluster.control("unblock", "node1")
    journal.await_world(1, "node1", "node2", "node3")
    assert "only 1 of the job's 3 nodes are in touch (node1)" in journal.finish(*agents)
    assert {entry[2] for entry in journal.entries() if entry[0] == "start"} == {"2", "3"}


@slow
def test_a_spare_of_the_allocation_takes_a_dead_first_nodes_place(scratch_cluster, journal):
    salloc = scratch_cluster.salloc("-N3", "--no-kill")
    with started(*salloc, RSRUN, "--nnodes=2", "--max-restarts=1", QUICK, *journal.program) as job:
        journal.await_world(0, "node1", "node2")
        scratch_cluster.control("crash", "node1")
        run(*scratch_cluster.on("login"), "scontrol", "update", "nodename=node1", "state=down", "reason=test")
        journal.await_world(1, "node3", "node2")
        assert "node3 waits as a spare" in journal.finish(job)


def test_a_spare_under_the_users_own_srun(cluster, journal):
    srun = [*cluster.on("login"), "srun", "-N3"]
    with started(*srun, RSRUN, "--nnodes=2", "--max-restarts=1", *journal.program) as job:
        journal.await_world(0, "node1", "node2")
        cluster.signal_rsrun("node2", "KILL")
        journal.await_world(1, "node1", "node3")
        journal.end.touch()
        finish(job, code=None)


def test_over_ssh_the_job_shrinks_when_its_first_node_dies(cluster, journal):
    flags = ["--hosts=node[1-3]", "--nnodes=2:3", "--max-restarts=1"]
    with started(*cluster.on("login"), RSRUN, *flags, *journal.program) as job:
        journal.await_world(0, "node1", "node2", "node3")
        cluster.signal_rsrun("node1", "KILL")
        journal.await_world(1, "node2", "node3")
        journal.finish(job)


@slow
def test_too_few_survivors_end_with_one_verdict(scratch_cluster, journal):
    flags = ["--nnodes=1:3", "--max-restarts=1", f"{QUICK},last_call_timeout=2"]
    with started(*scratch_cluster.salloc("-N3", "--no-kill"), RSRUN, *flags, *journal.program) as job:
        journal.await_world(0, "node1", "node2", "node3")
        for node in "node2", "node3":
            scratch_cluster.control("crash", node)
        stderr = finish(job, code=1).stderr
    assert "only 1 of the job's 3 nodes are in touch (node1)" in screen_of(stderr)


def test_a_node_that_keeps_failing_is_left_out(cluster):
    program = shell("[ $(hostname) != node2 ] || exit 5; [ $WORLD_SIZE = 2 ] || sleep 1000; echo $RANK $(hostname)")
    result = run(*cluster.salloc("-N3"), RSRUN, "--nnodes=2:3", "--max-restarts=5", *program)
    assert lines(result.stdout) == ["0 node1", "1 node3"]
    assert (result.stderr.count("restarting"), "node2 keeps failing" in result.stderr) == (2, True)


def test_a_node_that_fails_its_health_check_sits_that_attempt_out(cluster, tmp_path):
    check = f"echo $(hostname) >>{tmp_path}/checked; [ $(hostname) != node2 -o -e {tmp_path}/mended ] || ! echo Xid 79"
    first_attempt = "touch $RANK; until [ -e 0 -a -e 1 ]; do sleep 0.02; done; touch mended; exit 1"
    program = shell(f"echo $TORCHELASTIC_RESTART_COUNT $(hostname); [ $WORLD_SIZE = 3 ] && exit; {first_attempt}")
    flags = ["--nnodes=2:3", "--max-restarts=1", f"--health-check={check}"]
    result = run(*cluster.salloc("-N3"), RSRUN, *flags, *program, cwd=tmp_path)
    assert lines(result.stdout) == ["0 node1", "0 node3", "1 node1", "1 node2", "1 node3"]
    assert "rsrun: node2 has failed its health check, and is left out: Xid 79 (exit code 1)\n" in result.stderr
    assert lines((tmp_path / "checked").read_text()) == sorted(["node1", "node2", "node3"] * 2)


def test_no_rank_starts_if_too_few_nodes_are_healthy_and_each_is_checked_once(cluster, tmp_path):
    check = f"hostname >>{tmp_path}/checked; sleep 1; [ $(hostname) = node1 ] || exit 3"
    launch = ["srun", "-N2", "--ntasks-per-node=2", RSRUN, "--wait-notice=0.3", f"--health-check={check}"]
    result = run(*cluster.on("login"), *launch, *shell("echo started"), code=1)
    assert result.stdout == ""
    assert "the health check still runs on node[1-2]\n" in result.stderr
    assert "error: node2 has failed its health check: exit code 3\n" in result.stderr
    assert lines((tmp_path / "checked").read_text()) == ["node1", "node2"]
