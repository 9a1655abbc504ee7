"""The library on NCCL's network plug-ins, and its choice between RDMA and TCP."""

import re

import pytest
from harness import RSRUN, finish, limit_rate, read_until, run, screen_of, started
from host_collectives import assert_all_right, plugin, program

UNEVEN = [RSRUN, "--hosts=node1:3,node2,node3:2"]


@pytest.fixture
def job(cluster, made_once):
    def run_job(env, mode="every", version=12, code=0):
        env = {"NCCL_NET_PLUGIN": plugin(made_once, version), **env}
        result = run(*cluster.on("login"), *UNEVEN, *program(made_once, mode)[0], env=env, code=code)
        if code == 0:
            assert_all_right(result.stdout, 6)
        return result.stderr

    return run_job


def mebibytes_sent(log, version=12):
    sent = re.findall(rf"version {version} has sent (\d+) bytes in \d+ messages, or (\S+) MiB", log)
    assert all(abs(int(count) / 2**20 - float(rounded)) < 0.06 for count, rounded in sent)
    return sum(float(rounded) for _, rounded in sent)


@pytest.mark.parametrize(("version", "mode"), [(9, "every"), (10, "every"), (11, "every"), (12, "every"), (12, "fork")])
def test_each_version_carries_every_collective(job, version, mode):
    log = job({"RSRUN_TRANSPORT": "rdma", "NCCL_DEBUG": "INFO"}, mode, version)
    assert log.count("uses RDMA through sock0 of the network plug-in sockets") == 6
    # The trial accounts for 16 of them.
    assert mebibytes_sent(log, version) > 70


def test_a_plugin_is_found_by_its_short_name_after_one_that_is_missing(job, made_once):
    env = {"NCCL_NET_PLUGIN": "missing, sockets12", "LD_LIBRARY_PATH": plugin(made_once, 12).parent}
    assert "uses RDMA" in job({"RSRUN_TRANSPORT": "rdma", "NCCL_DEBUG": "INFO", **env})


def test_tcp_is_kept_where_it_is_faster(job):
    log = job({"SOCKET_PLUGIN_FAULT": "slow", "NCCL_DEBUG": "INFO"})
    assert log.count("uses TCP, which is faster than sock0") == 6 and mebibytes_sent(log) < 20


def test_rdma_is_taken_where_it_is_faster(scratch_cluster, made_once):
    """The plug-in has a network of its own."""
    for node in "node1", "node2":
        limit_rate(scratch_cluster, node, "100mbit")
    env = {"NCCL_NET_PLUGIN": plugin(made_once, 12), "SOCKET_PLUGIN_INTERFACE": "ib0", "NCCL_DEBUG": "INFO"}
    launch = [RSRUN, "--hosts=node1,node2", "--interface=eth0", *program(made_once, "every")[0]]
    result = run(*scratch_cluster.on("login"), *launch, env=env)
    assert_all_right(result.stdout, 2)
    assert result.stderr.count("uses RDMA through sock0") == 2


@pytest.mark.parametrize(
    ("env", "reason"),
    [
        ({"SOCKET_PLUGIN_FAULT": "init"}, r"sockets cannot start: it has no fabric \(version 12\)"),
        (
            {"SOCKET_PLUGIN_FAULT": "connect"},
            r"cannot connect: there is no route .* from sock0 on node. to sock0 on node.",
        ),
        ({"SOCKET_PLUGIN_FAULT": "garble"}, "a sum over RDMA was wrong"),
        ({"NCCL_NET_PLUGIN": "missing"}, "the network plug-in missing cannot be loaded"),
        ({"NCCL_NET_PLUGIN": "libm.so.6"}, "has none of versions 9 to 12"),
    ],
)
def test_a_failed_trial_leaves_all_on_tcp_and_says_why_once(job, env, reason):
    (line,) = job(env).splitlines()[1:]
    assert re.match(rf"rsrun: the ranks use TCP and not RDMA, because on rank \d, .*{reason}", line), line
    said = job({"RSRUN_TRANSPORT": "rdma", **env}, code=3)
    assert re.search(rf"RSRUN_TRANSPORT=rdma cannot be met, because on rank \d, .*{reason}", said), said


def test_insisting_without_an_adapter_is_refused(job):
    said = job({"RSRUN_TRANSPORT": "rdma", "NCCL_NET_PLUGIN": "none", "NCCL_IB_DISABLE": 1}, code=3)
    assert "no InfiniBand or RoCE port is active and allowed, and the network plug-in libnccl-net.so cannot" in said


def test_a_rank_that_dies_is_the_cause(cluster, made_once):
    env = {"NCCL_NET_PLUGIN": plugin(made_once, 12), "RSRUN_TRANSPORT": "rdma"}
    with started(*cluster.on("login"), *UNEVEN, *program(made_once, "repeat")[0], env=env) as job:
        read_until(job.stdout, "round 10")
        cluster.change(["node2"], "kill -KILL $(grep -lx host_collective /proc/*/comm | cut -d/ -f3)")
        said = finish(job, 137).stderr
    assert "error: rank 3 (node2) failed first" in screen_of(said) and "plug-in" not in said
