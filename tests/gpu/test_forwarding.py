"""When calls go to NVIDIA's library."""

import json
import re

from harness import rsrun
from one_gpu import CASES, RECENT_NCCL, library_path, on_one_gpu, said, servers


def test_comm_vendor_leaves_nccl_alone():
    result = on_one_gpu(2, "--comm=vendor", CASES, "kernels", "small_and_large", env={"RANKS_PER_NODE": 1})
    assert servers(result) == [""] * 2
    assert "ncclDevKernel" in result.stdout
    assert "rsrun_" not in result.stdout


def test_links_that_lose_data_are_an_error_under_bundled(lossy_driver):
    result = on_one_gpu(2, "--comm=bundled", CASES, "small_and_large", env=library_path(lossy_driver), code=1)
    assert "the test of the links failed: wrong data came from rank" in result.stderr


def test_links_that_lose_data_are_left_to_nvidias_library_under_auto(lossy_driver):
    result = on_one_gpu(2, CASES, "groups_and_messages", env={**RECENT_NCCL, **library_path(lossy_driver)})
    assert [bool(re.match(r"NCCL 2.*wrong data", server)) for server in servers(result)] == [True] * 2


def test_a_failure_on_one_rank_sends_all_to_pytorchs_own_nccl():
    script = '[ $RANK = 1 ] && export RSRUN_GPU_WAIT=never; RANKS_PER_NODE=1 exec "$PYTHON_EXEC" "$0" coalesced'
    result = on_one_gpu(2, "--no-python", "sh", "-c", script, CASES)
    assert [bool(re.match(r"NCCL 2.*on rank 1, RSRUN_GPU_WAIT", server)) for server in servers(result)] == [True] * 2


def test_nodes_with_several_ranks_are_left_to_nvidias_library():
    result = on_one_gpu(3, CASES, "small_and_large", env={**RECENT_NCCL, "RANKS_PER_NODE": 2})
    assert [bool(re.match(r"NCCL 2.*crosses the network once", server)) for server in servers(result)] == [True] * 3


def test_auto_follows_the_table_that_tune_saves(tmp_path):
    table = tmp_path / "tuning.json"
    env = {**RECENT_NCCL, "RSRUN_TUNING": table}
    rsrun("tune", "--share-gpus", "--nproc-per-node=2", "--max-mib=1", env=env)
    saved = json.loads(table.read_text())
    timings = saved["setups"][0]["collectives"]
    assert all(timing["rsrun_us"] > 0 < timing["nccl_us"] for each in timings.values() for timing in each)

    # Which library wins is not for a test to say, so it is told: NVIDIA's, for large all-reduces only.
    for name, each in timings.items():
        for timing in each:
            timing["nccl_us"] = timing["rsrun_us"] * (0.5 if name == "all_reduce" and timing["bytes"] > 1e5 else 2)
    table.write_text(json.dumps(saved))
    result = on_one_gpu(2, CASES, "kernels", "small_and_large", env=env)
    assert [bool(re.fullmatch(r"ncclDevKernel.* rsrun_step", names)) for names in said(result, "kernels: ")] == [
        True
    ] * 2
