"""Agents that are started by hand on the nodes of the test cluster, with torchrun's flags."""

import os
import signal
import subprocess
import sys

import pytest
from harness import (
    PORTS,
    RSRUN,
    TRAIN,
    assert_same_weights,
    c10d,
    finish,
    lines,
    run,
    screen_of,
    shell,
    slow,
    started,
    static,
)

PLACE = shell("echo $(hostname) $GROUP_RANK $RANK/$WORLD_SIZE $MASTER_ADDR")


def outputs(agents, code=0):
    return lines("".join(finish(agent, code).stdout for agent in agents))


def test_static_nodes_of_different_sizes(agent):
    flags = static(3)
    layout = [(3, 1, 1), (2, 2, 2), (1, 0, 1)]
    agents = [
        agent(node, *flags, f"--node-rank={rank}", f"--nproc-per-node={size}", *PLACE) for node, rank, size in layout
    ]
    assert outputs(agents) == ["node1 0 0/4 node1", "node2 2 2/4 node1", "node2 2 3/4 node1", "node3 1 1/4 node1"]


def test_c10d_makes_the_endpoint_node_0(agent):
    flags = c10d(2)
    assert outputs([agent(node, *flags, *PLACE) for node in (2, 1)]) == ["node1 0 0/2 node1", "node2 1 1/2 node1"]


def test_c10d_honours_node_ranks_and_the_master_is_rank_0s_node(agent):
    flags = c10d(3)
    agents = [agent(node, *flags, f"--node-rank={3 - node}", *PLACE) for node in (1, 2, 3)]
    assert outputs(agents) == ["node1 2 2/3 10.78.0.3", "node2 1 1/3 10.78.0.3", "node3 0 0/3 10.78.0.3"]


def test_c10d_gives_another_place_to_a_node_whose_rank_is_taken(agent):
    flags = [*c10d(2), "--node-rank=0", *PLACE]
    assert outputs([agent(node, *flags) for node in (2, 1)]) == ["node1 0 0/2 node1", "node2 1 1/2 node1"]


def test_c10d_with_two_agents_on_the_endpoints_node(agent):
    flags = c10d(2)
    assert outputs([agent(1, *flags, *PLACE) for _ in range(2)]) == ["node1 0 0/2 node1", "node1 1 1/2 node1"]


@pytest.mark.parametrize(
    ("rendezvous", "order", "backend"), [pytest.param(static, (1, 2), "gloo", marks=slow), (c10d, (2, 1), "rsrun")]
)
def test_training(agent, rendezvous, order, backend, reference_weights, tmp_path):
    flags, program = rendezvous(2), [TRAIN, "--backend", backend, "--save", tmp_path / "weights"]
    outputs([agent(node, *flags, f"--node-rank={rank}", *program) for rank, node in enumerate(order)])
    assert_same_weights(tmp_path / "weights", reference_weights)


def test_every_node_ends_with_the_failed_ranks_code_even_one_that_had_finished(agent):
    flags, program = static(3), shell("case $RANK in 0) sleep 1000;; 1) ;; 2) sleep 0.5; echo oops >&2; exit 9;; esac")
    for process in [agent(rank + 1, *flags, f"--node-rank={rank}", *program) for rank in range(3)]:
        verdict = finish(process, code=9).stderr
        assert "error: rank 2 (node3)" in verdict
        assert "  | oops" in verdict


@pytest.mark.parametrize("lost", [1, 2])
def test_a_killed_agent_ends_the_job(agent, survivors, lost):
    flags, program = static(2), shell("echo ready; sleep 1000")
    agents = {node: agent(node, *flags, f"--node-rank={node - 1}", *program) for node in (1, 2)}
    assert [process.stdout.readline() for process in agents.values()] == ["ready\n"] * 2
    with open(f"/proc/{agents[lost].pid}/task/{agents[lost].pid}/children") as children:
        os.kill(int(children.read()), signal.SIGKILL)
    assert f"the connection to node{lost} was lost" in screen_of(finish(agents[3 - lost], code=1).stderr)
    finish(agents[lost], code=None)
    assert survivors() == {}


def test_a_node_that_falls_silent_ends_the_job_on_both_sides(agent, cluster):
    flags = [*static(2), "--rdzv-conf=keep_alive_interval=1,keep_alive_max_attempt=3"]
    agents = [agent(rank + 1, *flags, f"--node-rank={rank}", *shell("echo ready; sleep 1000")) for rank in range(2)]
    assert [process.stdout.readline() for process in agents] == ["ready\n"] * 2
    cluster.control("block", "node2", "all")
    try:
        assert "node2 was lost" in finish(agents[0], code=1).stderr
        assert "node1 was lost" in finish(agents[1], code=1).stderr
    finally:
        cluster.control("unblock", "node2")


@pytest.mark.parametrize(
    ("second", "third", "named"),
    [
        (["--node-rank=1"], ["--node-rank=1"], "both have --node-rank 1"),
        (["--node-rank=1", "--nnodes=4"], None, "node1 has --nnodes 3 but node2 has --nnodes 4"),
    ],
)
def test_conflicts_stop_every_node(agent, second, third, named):
    flags = static(3)
    for process in [
        agent(node, *flags, *own, *PLACE) for node, own in [(1, []), (2, second), (3, third)] if own is not None
    ]:
        result = finish(process, code=1)
        assert (result.stdout, named in screen_of(result.stderr)) == ("", True)


def test_another_jobs_agent_stops_a_job_that_is_forming(agent):
    flags = c10d(2)
    for process in agent(1, *flags, *PLACE), agent(3, *flags, "--rdzv-id=other", *PLACE):
        verdict = screen_of(finish(process, code=1).stderr)
        assert "node3 has --rdzv-id other but the job on node1 has --rdzv-id job" in verdict


def test_another_build_stops_both_sides(cluster, agent, tmp_path):
    build = run(RSRUN, "--version").stdout.split()[-1]
    # The compiler may keep what follows the first 16 bytes apart from them.
    known, other = build[:16], build[:14] + "zz"
    (tmp_path / "rsrun").write_bytes(RSRUN.read_bytes().replace(known.encode(), other.encode()))
    (tmp_path / "rsrun").chmod(0o755)
    flags = c10d(2)
    host = agent(1, *flags, *PLACE)
    for result in run(*cluster.on("node2"), tmp_path / "rsrun", *flags, *PLACE, code=1), finish(host, code=1):
        assert f"node2 runs rsrun {other}{build[16:]} but node1 runs rsrun {build}" in screen_of(result.stderr)


def test_a_missing_node_is_named_on_the_others_until_they_give_up(agent):
    flags = [*static(3), "--wait-notice=1", "--rdzv-conf=timeout=8"]
    for process in [agent(rank + 1, *flags, f"--node-rank={rank}", *PLACE) for rank in range(2)]:
        stderr = finish(process, code=1).stderr
        assert stderr.count("2 of 3 nodes have joined (node[1-2]); missing: node rank 2") >= 2
        assert screen_of(stderr).startswith("error: giving up")


def test_a_missing_task_of_srun_is_named_by_its_host(cluster):
    task = f"[ $SLURM_PROCID = 2 ] || exec {RSRUN} --rdzv-conf=timeout=4 --no-python true"
    assert "missing: node3" in screen_of(run(*cluster.on("login"), "srun", "-N3", "sh", "-c", task, code=1).stderr)


@pytest.mark.parametrize(
    ("master", "seen"),
    [("node9", "is not a known name"), ("node2", "refuses connections"), ("node1", "does not answer, as if")],
)
def test_a_node_says_why_it_cannot_reach_the_coordinator(cluster, agent, master, seen):
    port = next(PORTS)
    cluster.control("block", "node1", str(port))
    try:
        flags = ["--nnodes=3", "--node-rank=2", f"--master-addr={master}", f"--master-port={port}"]
        stderr = finish(agent(3, *flags, "--wait-notice=3.5", "--rdzv-conf=timeout=4", *PLACE), code=1).stderr
    finally:
        cluster.control("unblock", "node1")
    assert f"node3 cannot reach the coordinator: {master}:{port} {seen}" in screen_of(stderr)


def test_a_port_that_another_program_holds(cluster, agent):
    flags = static(2)
    port = flags[-1].partition("=")[2]
    listen = f"import socket; s = socket.create_server(('', {port})); print(flush=True); input()"
    with started(*cluster.on("node1"), sys.executable, "-c", listen, stdin=subprocess.PIPE) as holder:
        holder.stdout.readline()
        assert f"port {port} is already in use" in screen_of(finish(agent(1, *flags, *PLACE), code=1).stderr)
        caller = agent(2, *flags, "--node-rank=1", *PLACE)
        assert "is held by something that is not an rsrun coordinator" in caller.stderr.readline()


def test_a_coordinator_that_expects_fewer_nodes_starts_no_smaller_world(agent):
    flags = static(3)
    for process in agent(1, *flags, "--nnodes=2", *PLACE), agent(2, *flags, "--node-rank=1", *PLACE):
        result = finish(process, code=1)
        assert result.stdout == ""
        assert "node1 has --nnodes 2 but node2 has --nnodes 3" in screen_of(result.stderr)


def test_an_elastic_job_starts_small_and_grows(agent):
    flags = [*c10d("1:2"), "--rdzv-conf=last_call_timeout=0.1"]
    program = shell("echo $WORLD_SIZE $TORCHELASTIC_RESTART_COUNT; [ $WORLD_SIZE = 2 ] || sleep 1000")
    first = agent(1, *flags, *program)
    assert first.stdout.readline() == "1 0\n"
    assert outputs([agent(2, *flags, *program), first]) == ["2 0", "2 0"]


def test_a_finished_node_leaves_after_the_exit_barrier_timeout(agent, tmp_path):
    flags = [*static(2), "--exit-barrier-timeout=0.1"]
    program = shell(f"until [ $RANK = 1 -o -e {tmp_path}/go ]; do sleep 0.01; done")
    host = agent(1, *flags, *program)
    finish(agent(2, *flags, "--node-rank=1", *program))
    (tmp_path / "go").touch()
    finish(host)
