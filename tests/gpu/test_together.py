"""Processes that run together under MPS, on the path that ranks with a GPU each take."""

from ast import literal_eval
from collections import Counter

import pytest
from harness import PROGRAMS
from one_gpu import CASES, EXPANDABLE, HERE, on_one_gpu, said, servers
from trace_files import read_trace

DETAILS = {"NCCL_DEBUG": "INFO"}
MAPPED = "all peers have mapped the memory"
# Each digit is a rank's node.
LAYOUTS = ["0011", "00001111", "0001", "01201"]


def run(ranks, *arguments, env):
    result = on_one_gpu(ranks, "--comm=bundled", *arguments, env=env)
    assert servers(result) == ["rsrun"] * ranks
    return result


@pytest.mark.parametrize(("ranks", "allocator"), [(2, {}), (3, EXPANDABLE), (4, {})])
def test_large_calls_work_on_ordinary_tensors_that_come_and_go(ranks, allocator, mps):
    result = run(ranks, CASES, "large_calls", env=mps | allocator | DETAILS)
    assert result.stderr.count(MAPPED) > 2 * ranks and result.stderr.count("waiting: InKernel") == ranks


@pytest.mark.alone
@pytest.mark.parametrize("allocator", [{}, EXPANDABLE])
def test_freed_memory_returns_to_the_gpu(allocator, mps):
    result = run(2, CASES, "freed_memory", env=mps | allocator | DETAILS)
    assert result.stderr.count(MAPPED) == 2 and all(int(mib) > 2000 for mib in said(result, "returned "))


def test_large_calls_on_the_copy_engines(mps):
    result = run(3, CASES, "large_calls", env=mps | DETAILS | {"NCCL_CTA_POLICY": 2})
    assert result.stderr.count("uses_copy_engines: true") == 3 and "ignores NCCL_CTA_POLICY" not in result.stderr


@pytest.mark.parametrize("case", ["coalesced", "mixed_sizes"])
def test_small_calls_of_a_group_share_a_kernel(case, mps):
    assert all("rsrun_fused" in names for names in said(run(3, CASES, "kernels", case, env=mps), "kernels: "))


@pytest.mark.parametrize("ranks", [2, 3])
def test_large_calls_of_a_group_share_a_kernel(ranks, mps):
    result = run(ranks, CASES, "kernels", "large_groups", env=mps | DETAILS)
    assert MAPPED in result.stderr and all("rsrun_group" in names for names in said(result, "kernels: "))


@pytest.mark.parametrize("ranks", [2, 5])
def test_a_group_of_any_sizes_and_roots_takes_one_kernel(ranks, mps):
    result = run(ranks, CASES, "counted_groups", env=mps)
    for name in "parameters", "uneven all-gather", "uneven reduce-scatter":
        assert said(result, f"{name}: ") == ["{'rsrun_group': 1}"] * ranks
    assert all(sum(literal_eval(counts).values()) == 1 for counts in said(result, "biases: "))


@pytest.mark.parametrize("settings", [{"NODES": "0011"}, {"NODES": "0120"}, {"NCCL_P2P_DISABLE": 1}], ids=str)
def test_short_calls_of_a_group_run_as_one_where_a_call_takes_several_kernels(settings, mps):
    counts = [literal_eval(each) for each in said(run(4, CASES, "counted_groups", env=mps | settings), "biases: ")]
    assert len(counts) == 4 and all(each["rsrun_pack"] == 2 and sum(each.values()) <= 12 for each in counts), counts
    run(4, CASES, "mixed_sizes", env=mps | settings)


@pytest.mark.parametrize("size", [256, 4 << 10, 32 << 20])
@pytest.mark.parametrize("settings", [{}, {"NCCL_CTA_POLICY": 2}, {"NCCL_P2P_DISABLE": 1}], ids=str)
def test_no_link_carries_more_than_in_a_ring(settings, size, mps, tmp_path):
    ranks = 4
    run(ranks, "--trace", tmp_path, CASES, "one_of_each", env=mps | settings | {"BYTES": size})
    # Each share is rounded up to its alignment.
    slack = (ranks - 1) * (16 if size < 1 << 20 else 512)
    spread = size * (ranks - 1) / ranks
    in_ring = {"all_reduce": 2 * spread, "broadcast": size, "reduce": size}
    for rank in read_trace(tmp_path):
        carried = Counter()
        for record in rank.having(kind="send", venue="gpu") + rank.having(kind="receive", venue="gpu"):
            carried[record.operation, record.kind] += record.bytes
        assert len({operation for operation, _ in carried}) == 6
        assert all(total <= in_ring.get(operation, spread) + slack for (operation, _), total in carried.items()), (
            carried
        )


@pytest.mark.parametrize("nodes", LAYOUTS[:3])
def test_ddp_and_fsdp_between_nodes_match_one_process(nodes, mps):
    run(len(nodes), HERE / "parallelism.py", env=mps | {"NODES": nodes})


@pytest.mark.parametrize("nodes", LAYOUTS)
def test_large_calls_between_nodes(nodes, mps):
    run(len(nodes), CASES, "large_calls", env=mps | {"NODES": nodes})


def test_every_collective_between_nodes(mps):
    run(5, CASES, "program", PROGRAMS / "collectives.py", "nccl", env=mps | {"NODES": LAYOUTS[3]})


@pytest.mark.parametrize("case", ["streams_and_graphs", "abort", "abort_before_reuse", "random_messages", "restarts"])
def test_case_between_nodes(case, mps):
    run(4, CASES, case, env=mps | {"NODES": "0011"})


@pytest.mark.parametrize(
    ("case", "nodes", "headline"),
    [
        ("blocked_mismatch", "01", "is in AllReduce of 65 f32 by Sum"),
        ("blocked_mismatch", "001", "is in AllReduce of 65 f32 by Sum"),
        ("blocked_group_mismatch", "01", "is in a group of 3 calls"),
        ("blocked_group_mismatch", "011", "is in a group of 3 calls"),
        ("blocked_peer_exits", "010", "rank 1 closed its connection"),
        ("blocked_peer_exits", "100", "rank 1 closed its connection"),
    ],
)
def test_a_failure_between_nodes_heads_the_verdict(case, nodes, headline, mps):
    result = on_one_gpu(len(nodes), "--comm=bundled", CASES, case, env=mps | {"NODES": nodes}, code=None)
    assert result.returncode != 0 and headline in result.stderr.rpartition("\nerror: ")[2].splitlines()[0], (
        result.stderr
    )
