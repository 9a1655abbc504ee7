"""Programs that ask more of a library than training does. Each runs with its ranks in turns, and together under MPS."""

import os
import re
import time

import pytest
from harness import RSRUN, finish, read_until, started
from one_gpu import CASES, NCCL, RECENT_NCCL, on_one_gpu, said, servers


@pytest.fixture(params=["turns", "mps"])
def env(request):
    return {} if request.param == "turns" else request.getfixturevalue("mps")


@pytest.mark.parametrize(
    ("case", "ranks"),
    [
        ("many_messages", 4),
        ("graph_that_allocates", 2),
        ("same_bytes", 2),
        ("few_descriptors", 8),
        ("abort_before_reuse", 2),
        ("destroy_beside_a_receive", 2),
        *(("random_messages", ranks) for ranks in (2, 3, 5, 8)),
    ],
)
def test_case(case, ranks, env):
    env = env | {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"} if case == "graph_that_allocates" else env
    assert servers(on_one_gpu(ranks, CASES, case, env=env)) == ["rsrun"] * ranks


@pytest.mark.parametrize("queues", [1, 8])
@pytest.mark.parametrize("peer_access", [True, False])
def test_an_early_receive_does_not_hold_up_a_send_on_another_communicator(queues, peer_access):
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": queues, "NCCL_P2P_DISABLE": int(not peer_access)}
    assert servers(on_one_gpu(2, CASES, "early_receive", env=env)) == ["rsrun"] * 2


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("nccl_shares", [True, False])
@pytest.mark.parametrize("env", ["turns", "mps"], indirect=True)
def test_weights_reach_a_process_outside_the_job(ranks, nccl_shares, env):
    outside = {"OUTSIDER_LIBRARY": NCCL, "OUTSIDER_PATH": os.environ.get("LD_LIBRARY_PATH", "")}
    inside = RECENT_NCCL if nccl_shares else {"RSRUN_NCCL_LIBRARY": NCCL, "OUTSIDER_HOSTID": "elsewhere"}
    assert said(on_one_gpu(ranks, CASES, "with_outsider", env=env | inside | outside), "sum ") == ["2.0"]


@pytest.mark.parametrize(
    ("case", "headline"),
    [
        ("blocked_mismatch", r"rank . is in AllReduce of 6[45] f32 by Sum, but rank . is in AllReduce of 6[45] f32"),
        ("blocked_peer_exits", r"rank 1 closed its connection while rank 0 waited"),
    ],
)
def test_what_the_library_has_seen_ends_the_job_and_heads_the_verdict(case, headline, env):
    with started(RSRUN, "--share-gpus", "--nproc-per-node=2", CASES, case, env=env) as job:
        read_until(job.stdout, "calling")
        began = time.monotonic()
        result = finish(job, None)
    print(f"ended after {time.monotonic() - began:.1f} s")
    verdict = result.stderr.rpartition("\nerror: ")[2].splitlines()
    assert result.returncode != 0 and re.match(headline, verdict[0]) and len(verdict) < 10, result.stderr
