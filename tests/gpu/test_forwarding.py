"""When calls go to NVIDIA's library."""

import json
import re
import sys

import pytest
from harness import ROOT, RSRUN, TRAIN, assert_same_weights, rsrun, run
from one_gpu import CASES, NCCL, RECENT_NCCL, SPINNING, as_if_own_gpus, library_path, on_one_gpu, said, servers

FSDP = ROOT / "examples/fsdp.py"


def all_match(pattern, texts, count=2):
    assert len(texts) == count and all(re.fullmatch(pattern, text) for text in texts), texts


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
    all_match(r"NCCL 2.*wrong data.*", servers(result))


def test_a_failure_on_one_rank_sends_all_to_nvidias_library():
    script = '[ $RANK = 1 ] && export RSRUN_GPU_WAIT=never; exec "$PYTHON_EXEC" "$0" coalesced'
    result = on_one_gpu(2, "--no-python", "sh", "-c", script, CASES, env=RECENT_NCCL)
    all_match(r"NCCL 2.*on rank 1, RSRUN_GPU_WAIT.*", servers(result))


@pytest.mark.parametrize("case", ["groups_and_messages", "subgroups", "shrink", "restarts", "streams_and_graphs"])
def test_ranks_with_gpus_of_their_own_get_pytorchs_nccl_even_under_share_gpus(case):
    env = {
        "RANKS_PER_NODE": 1,
        "TORCH_NCCL_RANKS_PER_ROOT": 1,
        "TORCH_NCCL_USE_COMM_NONBLOCKING": int(case == "subgroups"),
    }
    all_match(
        r"NCCL 2.*: rsrun tune has no record for 2 ranks on 2 nodes.*", servers(on_one_gpu(2, CASES, case, env=env))
    )


@pytest.mark.parametrize("case", ["groups_and_messages", "subgroups", "restarts", "abort", "narrow_floats_and_factors"])
def test_our_kernels_serve_shared_gpus_behind_nvidias_handles(case):
    all_match(r"rsrun( and NCCL.*)?", servers(on_one_gpu(2, CASES, case, env=RECENT_NCCL)))


@pytest.mark.parametrize("library", ["PyTorch's", "recent", "bundled"])
def test_two_ranks_on_one_gpu_are_refused_by_name(library):
    flags, env = (
        ["--comm=bundled"] * (library == "bundled"),
        {"RSRUN_NCCL_LIBRARY": NCCL if library == "recent" else ""},
    )
    result = rsrun("--nproc-per-node=2", *flags, CASES, "small_and_large", env=env, code=1)
    assert "ranks 0 and 1 are on the same GPU" in result.stderr


@pytest.mark.parametrize("launch", [on_one_gpu, as_if_own_gpus])
def test_a_handle_works_in_nvidias_library_and_windows_keep_its_kernels(launch):
    result = launch(2, CASES, "kernels", "handles_and_windows", env=RECENT_NCCL)
    assert said(result, "by path ") == ["2"] * 2
    assert all("nccl" in names for names in said(result, "kernels: ")), result.stdout


def test_auto_follows_the_record_that_tune_saves(mps, tmp_path):
    table = tmp_path / "tuning.json"
    env = {**mps, **SPINNING, **RECENT_NCCL, "RSRUN_TUNING": table}

    def train(program, *flags):
        reference, weights = tmp_path / program.name, tmp_path / "weights"
        if not reference.exists():
            run(sys.executable, program, *flags, "--save", reference)
        result = as_if_own_gpus(2, CASES, "kernels", "program", program, *flags, "--save", weights, env=env)
        assert_same_weights(weights, reference)
        return result

    programs = [(TRAIN, "--backend=nccl"), (FSDP,)]
    for result in (train(*program) for program in programs):
        all_match(r"NCCL 2.*: rsrun tune has made no record", servers(result))
        assert all("ncclDevKernel" in names and "rsrun_large" not in names for names in said(result, "kernels: "))

    said_by_tune = rsrun("tune", "--share-gpus", "--nproc-per-node=2", "--max-mib=16", "--calls=5000", env=env).stdout
    assert "5000 calls under load were right" in said_by_tune
    saved = json.loads(table.read_text())
    timings = saved["setups"][0]["collectives"]
    assert len(timings) == 9
    # Which library wins is not for a test to say, so it is told: ours, for all but broadcasts.
    for name, each in timings.items():
        for times in [*each, *(timing["beside_compute"] for timing in each)]:
            assert times["rsrun_us"] > 0 < times["nccl_us"]
            times["nccl_us"] = times["rsrun_us"] * (0.5 if name == "broadcast" else 2)
    table.write_text(json.dumps(saved))

    for result in (train(*program) for program in programs):
        all_match(r"rsrun and NCCL 2.*: rsrun tune's record applies", servers(result))
        assert all("rsrun_large" in names and "Sum" not in names for names in said(result, "kernels: ")), result.stdout
    cases = ["unmatched_sends", "coalesced", "groups_and_messages", "streams_and_graphs", "abort"]
    for result in (as_if_own_gpus(2, CASES, case, env=env) for case in cases):
        all_match(r"rsrun and NCCL 2.*: rsrun tune's record applies", servers(result))


def test_between_nodes_a_record_leaves_messages_and_untimed_calls_to_nvidias_library(tmp_path):
    env = {"RSRUN_TUNING": (table := tmp_path / "tuning.json"), "RANKS_PER_NODE": 1}
    as_nodes = 'NCCL_HOSTID=node$RANK exec "$0" --rank-of tune --max-mib=1 --calls=200'
    on_one_gpu(2, "--no-python", "sh", "-c", as_nodes, RSRUN, env=env)
    saved = json.loads(table.read_text())
    for each in saved["setups"][0]["collectives"].values():
        for times in [*each, *(timing["beside_compute"] for timing in each)]:
            times["nccl_us"] = 2 * times["rsrun_us"]
    table.write_text(json.dumps(saved))
    result = on_one_gpu(2, CASES, "kernels", "groups_and_messages", env=env)
    all_match(r"rsrun and NCCL 2.*: rsrun tune's record applies", servers(result))
    all_match(r"ncclDevKernel_SendRecv.* rsrun_proxy.*", said(result, "kernels: "))


def test_tune_finds_links_that_lose_data(lossy_driver, tmp_path):
    env = {**RECENT_NCCL, **library_path(lossy_driver), "RSRUN_TUNING": tmp_path / "tuning.json"}
    assert "wrong data came from" in rsrun("tune", "--share-gpus", "--nproc-per-node=2", env=env, code=1).stderr
    all_match(r"NCCL 2.*: rsrun tune failed here: .*wrong data.*", servers(on_one_gpu(2, CASES, "coalesced", env=env)))
