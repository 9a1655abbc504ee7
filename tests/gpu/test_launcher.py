"""What the launcher does differently with a GPU: hang reports, the doctor and --preload."""

import re

import pytest
from harness import PROGRAMS, rsrun, screen_of
from one_gpu import CASES, NCCL, on_one_gpu, servers


@pytest.mark.parametrize("comm", ["bundled", "vendor"])
def test_a_wait_on_the_gpu_is_named(comm):
    env = {"LD_PRELOAD": NCCL, "NCCL_MULTI_RANK_GPU_ENABLE": 1} if comm == "vendor" else {}
    flags = [f"--comm={comm}", "--hang-timeout=30", "--wait-notice=99", "--shutdown-timeout=2"]
    result = on_one_gpu(2, *flags, PROGRAMS / "faulty.py", "skip_and_wait", "--backend=nccl", env=env, code=124)
    verdict = screen_of(result.stderr)
    assert re.search(r"1 of 2 ranks waits in all_reduce.* for rank 1 .* in load_data", verdict), verdict


def test_the_doctor_tries_the_gpu():
    report = rsrun("doctor", "--share-gpus", "--nproc-per-node=2", code=None).stdout
    assert re.search(r"GPUs +(1 . NVIDIA .* for CUDA|.*GPU 0 has \d+ GiB in use)", report), report
    assert re.search(r"ok +software .* NCCL 2\S+ from \S+/nvidia/nccl/", report), report
    assert re.search(r"ok +all-reduce +right on 2 ranks, on their GPUs, through torch and rsrun", report), report


def test_preloaded_ranks_get_the_gpu_and_the_shim():
    result = on_one_gpu(2, "--preload=torch", CASES, "small_and_large")
    assert (servers(result), "normally" in result.stderr) == (["rsrun"] * 2, False), result.stderr


def test_an_import_that_touches_cuda_is_not_forked(tmp_path):
    (tmp_path / "eager.py").write_text("import torch; torch.cuda.is_available()")
    (tmp_path / "job.py").write_text("import eager, torch; print(torch.ones(2, device='cuda').sum().item())")
    result = on_one_gpu(1, "--preload=eager", tmp_path / "job.py")
    assert (result.stdout, "an import has initialised CUDA" in result.stderr) == ("2.0\n", True), result.stderr
