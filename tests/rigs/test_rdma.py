"""Real verbs on two emulated machines. Unlike the others here, this test is part of every run."""

import rdma_machines
from harness import run
from host_collectives import assert_all_right, program
from prerequisites import require_installed, require_namespaces

# On a slow machine, a rail must not be taken for dead.
SETTINGS = {"RSRUN_TRANSPORT": "rdma", "NCCL_IB_TIMEOUT": 18}


def test_both_rails_carry_every_collective_on_uneven_nodes(made_once, tmp_path_factory):
    require_namespaces()
    require_installed("/var/cache/rdmavm/initrd", "the emulated machines")
    # The path must leave room for the name of a socket.
    with rdma_machines.running(tmp_path_factory.mktemp("vm"), 2) as machines, machines.counting("node2") as packets:
        result = run(*machines.rsrun("node1:2,node2", *program(made_once, "every")[0], **SETTINGS))
    assert_all_right(result.stdout, 3)
    # node2 gets over 16 MiB, in packets of 4 KiB.
    assert sum(packets) > 4096 and min(packets) > 400, packets
