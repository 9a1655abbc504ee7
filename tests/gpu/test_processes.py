"""PyTorch and CuPy on rsrun's library, with a process for each rank."""

import sys

import pytest
from harness import PROGRAMS, TRAIN, assert_same_weights, lines, rsrun, run
from host_collectives import plugin
from one_gpu import CASES, EXPANDABLE, HERE, SPINNING, as_if_own_gpus, on_one_gpu, said, servers

# After a dump, PyTorch's monitor sleeps for minutes, and the exit waits for it.
QUICK_WATCHDOG = {"TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": 100, "TORCH_NCCL_DUMP_ON_TIMEOUT": 0}
PATHS = {
    "plain": {},
    "spinning": {**SPINNING, **EXPANDABLE},
    "no_peer_access": {"NCCL_P2P_DISABLE": 1},
    "node_each": {"RANKS_PER_NODE": 1},
    "two_per_node": {"RANKS_PER_NODE": 2},
}
SETTINGS = {
    "coalesced": {},
    "narrow_floats_and_factors": {},
    "groups_and_messages": {},
    "all_to_all_beside_cuda_free": {},
    "streams_and_graphs": {},
    "graphs_under_the_watchdog": EXPANDABLE,
    "subgroups": {"TORCH_NCCL_RANKS_PER_ROOT": 1, "TORCH_NCCL_USE_COMM_NONBLOCKING": 1},
    "shrink": {},
    "restarts": {},
    "abort": {},
    "abort_after_a_timeout": {**QUICK_WATCHDOG, "TORCH_NCCL_ASYNC_ERROR_HANDLING": 2},
    "restart_after_an_error": {**QUICK_WATCHDOG, "TORCH_NCCL_ASYNC_ERROR_HANDLING": 0, "TORCH_NCCL_PROPAGATE_ERROR": 1},
}


@pytest.mark.parametrize("case", SETTINGS)
@pytest.mark.parametrize("ranks", [2, 4])
def test_case(case, ranks):
    assert servers(on_one_gpu(ranks, CASES, case, env=SETTINGS[case])) == ["rsrun"] * ranks


@pytest.mark.parametrize(
    ("ranks", "path"),
    [(2, "plain"), (4, "plain"), (2, "spinning"), (3, "no_peer_access"), (2, "node_each"), (4, "two_per_node")],
)
def test_collectives(ranks, path):
    result = on_one_gpu(ranks, "--comm=bundled", CASES, "program", PROGRAMS / "collectives.py", "nccl", env=PATHS[path])
    assert servers(result) == ["rsrun"] * ranks


@pytest.mark.parametrize("case", ["groups_and_messages", "streams_and_graphs", "abort"])
@pytest.mark.parametrize("path", ["spinning", "node_each"])
def test_case_on_another_path(case, path):
    assert servers(on_one_gpu(2, "--comm=bundled", CASES, case, env=PATHS[path])) == ["rsrun"] * 2


@pytest.mark.parametrize("ranks", [2, 4])
def test_ddp_fsdp_and_tensor_and_pipeline_parallelism(ranks):
    assert servers(on_one_gpu(ranks, HERE / "parallelism.py")) == ["rsrun"] * ranks


@pytest.mark.parametrize("ranks", [2, 4])
def test_cupy(ranks, tmp_path):
    assert servers(on_one_gpu(ranks, HERE / "with_cupy.py", tmp_path / "id")) == ["rsrun"] * ranks


def test_the_example_runs_on_our_kernels_and_matches_one_process(tmp_path):
    program = [TRAIN, "--backend", "nccl", "--save"]
    run(sys.executable, *program, tmp_path / "reference")
    result = on_one_gpu(2, CASES, "kernels", "program", *program, tmp_path / "weights")
    assert_same_weights(tmp_path / "weights", tmp_path / "reference")
    assert said(result, "kernels: ") == ["rsrun_exchange rsrun_step"] * 2


def test_peers_map_a_registered_pool():
    result = on_one_gpu(2, "--comm=bundled", CASES, "registered_pool", env={**SPINNING, "NCCL_DEBUG": "INFO"})
    assert result.stderr.count("all peers have mapped the memory") >= 2


@pytest.mark.parametrize(
    ("case", "ranks", "path", "text"),
    [
        ("mismatch", 2, "plain", "is in AllReduce of 1000 i32 by Sum"),
        ("peer_exits", 4, "plain", "rank 3 closed its connection"),
        ("peer_exits", 2, "node_each", "rank 1 closed its connection"),
    ],
)
def test_pytorchs_exception_names_the_rank(case, ranks, path, text):
    result = on_one_gpu(ranks, "--comm=bundled", CASES, case, code=None, env={**QUICK_WATCHDOG, **PATHS[path]})
    assert result.returncode != 0
    assert any(text in part.splitlines()[0] for part in result.stderr.split("Last error:\n")[1:]), result.stderr


def test_gpus_are_counted_and_located():
    script = "import os, torch; print(os.environ['WORLD_SIZE'] == str(torch.cuda.device_count()))"
    result = rsrun("--nproc-per-node", "gpu", "--numa-binding", "node", "--no-python", sys.executable, "-c", script)
    assert set(lines(result.stdout)) == {"True"}


@pytest.mark.parametrize("version", [9, 10, 11, 12])
def test_nvidias_library_runs_on_the_plugin_that_ours_is_tested_with(version, made_once):
    env = {"NCCL_NET_PLUGIN": plugin(made_once, version), "NCCL_DEBUG": "INFO", "RANKS_PER_NODE": 1}
    result = as_if_own_gpus(2, CASES, "coalesced", env=env)
    log = result.stdout + result.stderr
    assert f"Loaded net plugin sockets (v{version})" in log and "via NET/sockets/0" in log, log
    assert all(server.startswith("NCCL") for server in servers(result))


def test_a_plugin_carries_the_gpus_data_between_nodes(made_once):
    """Ranks with different addresses count as being on different nodes to the host's transports too."""
    env = {"NCCL_NET_PLUGIN": plugin(made_once, 12), "NCCL_DEBUG": "INFO", "RSRUN_TRANSPORT": "rdma"}
    as_nodes = ["--no-python", "sh", "-c", 'RSRUN_ADDRESS=127.0.0.$((RANK / 2 + 1)) exec "$@"', "sh", sys.executable]
    program = [CASES, "program", PROGRAMS / "collectives.py", "nccl"]
    result = on_one_gpu(3, "--comm=bundled", *as_nodes, *program, env=env | PATHS["two_per_node"])
    assert servers(result) == ["rsrun"] * 3 and result.stderr.count("uses RDMA through sock0") >= 3
