"""The library at the largest sizes that one machine can hold."""

import pytest
from conftest import Cluster
from harness import RSRUN, run
from host_collectives import assert_all_right, plugin, program


@pytest.mark.parametrize("transport", ["auto", "rdma"])
def test_64_ranks_on_8_nodes(transport, made_once, tmp_path_factory, monkeypatch):
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    env = {"RSRUN_TRANSPORT": transport, "NCCL_NET_PLUGIN": plugin(made_once, 12) if transport == "rdma" else "none"}
    cluster = Cluster(tmp_path_factory.mktemp("cluster"))
    cluster.control("up", "8")
    try:
        result = run(*cluster.on("login"), RSRUN, "--hosts=node[1-8]:8", *program(made_once, "every")[0], env=env)
    finally:
        cluster.control("down")
    assert_all_right(result.stdout, 64)
