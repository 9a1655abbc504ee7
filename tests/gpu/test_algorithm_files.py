"""Algorithm files on the GPU."""

import re

import pytest
from harness import ROOT, rsrun
from one_gpu import CASES, RECENT_NCCL, THREAD_PATHS, as_threads, on_one_gpu, said

EXAMPLES = ROOT / "examples/algorithms"
DETAILS = {"NCCL_DEBUG": "INFO"}
ALONE_AND_GROUPED = "algorithm_files algorithm_files_in_a_group"
ROOTED = ["reduce", "broadcast", "gather", "scatter"]


def files_used(result):
    return set(re.findall(r"rank 0 runs (\w+).* with the algorithm file (\S+)", result.stderr))


def export(directory, collective, *flags):
    rsrun("algo", "export", collective, *flags, "-o", directory / f"{collective}{flags[-1]}.xml")


@pytest.mark.parametrize("path", ["direct", "stream_waits"])
def test_the_examples(path):
    flags = ["--algo", EXAMPLES / "allreduce-small.xml", "--algo", EXAMPLES]
    result = as_threads(ALONE_AND_GROUPED, *flags, env={"RANKS": 3, **DETAILS, **THREAD_PATHS[path]})
    assert {name for _, name in files_used(result)} == {"small", "ring", "two-rings", "relayed", "pairs"}


@pytest.mark.parametrize("case", ALONE_AND_GROUPED.split())
def test_the_example_plans(case):
    result = as_threads(case, "--algo", ROOT / "examples/plans", env={"RANKS": 2, **DETAILS})
    assert {name for _, name in files_used(result)} == {"put", "packets", "pipeline"}


@pytest.mark.parametrize(("nodes", "kernels"), [(1, set()), (4, {"rsrun_packet_plan", "rsrun_plan"})])
def test_a_plan_gets_the_kernels_that_suit_it(nodes, kernels, tmp_path, mps):
    flags = ["--ranks=4", f"--nodes={nodes}", "--algorithm=tree-per-rank-2", "-o", tmp_path / "plan.json"]
    rsrun("algo", "export", "allreduce", *flags)
    result = on_one_gpu(4, "--comm=bundled", "--algo", tmp_path, CASES, "kernels", "small_and_large", env=mps)
    used = [set(names.split()) & {"rsrun_packet_plan", "rsrun_plan"} for names in said(result, "kernels: ")]
    assert used == [kernels] * 4


@pytest.mark.parametrize(("ranks", "nodes"), [(4, 2), (8, 8)])
def test_every_collective_by_exported_trees(ranks, nodes, tmp_path):
    layout = [f"--ranks={ranks}", f"--nodes={nodes}"]
    for collective in "allreduce", "allgather", "reduce_scatter", "alltoall":
        export(tmp_path, collective, *layout)
    for collective in ROOTED:
        for root in range(ranks):
            export(tmp_path, collective, *layout, f"--root={root}")
    result = as_threads(ALONE_AND_GROUPED, "--algo", tmp_path, env={"RANKS": ranks, **DETAILS})
    assert len({collective for collective, _ in files_used(result)}) == 8


@pytest.mark.parametrize("path", ["direct", "stream_waits"])
def test_graphs_aborts_and_mismatches_with_a_file(path, tmp_path):
    export(tmp_path, "allreduce", "--ranks=2", "--algorithm=tree-per-rank-2")
    export(tmp_path, "allreduce", "--ranks=2", "--algorithm=one-shot")
    # Only even counts fit the first, so ranks that differ in their counts also differ in their algorithms.
    for file, cases in ("tree-per-rank-2", "mismatches"), ("one-shot", "graphs abort"):
        flags = ["--algo", *tmp_path.glob(f"*{file}.xml")]
        assert files_used(as_threads(cases, *flags, env={**DETAILS, **THREAD_PATHS[path]}))


@pytest.mark.parametrize("env", [{}, {"RANKS_PER_NODE": 2}], ids=["one_node", "two_nodes"])
def test_pytorch_alone_and_coalesced(env):
    result = on_one_gpu(3, "--comm=bundled", "--algo", EXAMPLES, CASES, "mixed_sizes", env={**DETAILS, **env})
    assert {name for _, name in files_used(result)} == {"small", "ring", "two-rings", "pairs"}


def test_it_is_said_that_nvidias_library_uses_no_file():
    result = on_one_gpu(3, "--algo", EXAMPLES, CASES, "small_and_large", env={**RECENT_NCCL, "NCCL_ALGO": "Ring"})
    assert result.stderr.count("calls that go to NVIDIA's library use no algorithm file") == 1
