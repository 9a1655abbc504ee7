"""Hangs, crashes and wrong numbers on NVIDIA's library, and the readings of a healthy GPU."""

import json
import re

import pytest
from harness import PROGRAMS, RSRUN, read_until, rsrun, screen_of, started, wait_until
from one_gpu import NCCL, on_one_gpu

PUBLIC = PROGRAMS / "public_hangs.py"
STOCK_NCCL = {"LD_PRELOAD": NCCL, "NCCL_MULTI_RANK_GPU_ENABLE": 1, "BACKEND": "nccl"}
# The watchdog would sleep for a minute before it aborts.
STOCK_NCCL["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = 500
# NCCL takes seconds to start on a GPU that other tests use too.
FLAGS = ["--comm=vendor", "--wait-notice=99", "--shutdown-timeout=1"]


def said(ranks, *arguments, code, tmp_path):
    return on_one_gpu(ranks, *FLAGS, *arguments, env=STOCK_NCCL | {"TMPDIR": tmp_path}, code=code).stderr


def verdict_in(stderr):
    return screen_of(stderr[stderr.rindex("\nerror: ") :])


@pytest.mark.parametrize(
    ("case", "ranks", "cause"),
    [
        ("stale_lock", 2, "no rank makes progress: ranks 0-1 .* in stale_lock, inside .*file_baton.py"),
        ("prefetcher", 2, "for rank 1 .* waiting for its thread prefetcher at .* in await_shard"),
        ("lock_held_at_fork", 2, "for rank 1 .* waiting for its DataLoader worker at .* in load_under_lock"),
        ("ring_of_sends", 3, "3 of 3 ranks wait in send at .* in the cycle 0 -> 1 -> 2 -> 0"),
        ("new_group_by_members_only", 3, r"rank 2 \S+ has made 1 new_group call, but ranks 0-1 \S+ have made 2"),
        ("endless_kernel", 2, r"for rank 1 .* in endless_kernel(.*\n)+ +libcuda\S+ in cuCtxSynchronize"),
    ],
)
def test_the_verdict_of_a_hang_has_the_cause(case, ranks, cause, tmp_path):
    stderr = said(ranks, "--hang-timeout=20", PUBLIC, case, code=124, tmp_path=tmp_path)
    assert re.search(cause, verdict_in(stderr)), stderr


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("unnoticed type", "rank 0 .* all_reduce of 4 float32 at .* rank 1 .* all_reduce of 4 int32 at .* unnoticed"),
        ("unnoticed size", "rank 0 .* broadcast of 4 float32 at .* rank 1 .* broadcast of 5 float32 at .* unnoticed"),
        ("other_calls", "rank 0 .* all_reduce of 4 float32 at .* rank 1 .* broadcast of 2 int64 at .* other_calls"),
        ("other_sizes", "rank 0 .* all_reduce of 4000 float32 at .* rank 1 .* all_reduce of 4 float32 at"),
        ("barrier_in_finally", "rank 0 .* all_reduce of 4 float32 at .* rank 1 .* barrier at .* barrier_in_finally"),
        ("second_thread", "in save, from its thread saver.*\nhint: two threads use the same group"),
    ],
)
def test_calls_that_differ_are_named_whatever_nccl_makes_of_them(case, cause, tmp_path):
    stderr = said(2, "--hang-timeout=20", PUBLIC, *case.split(), code=None, tmp_path=tmp_path)
    assert re.search(f"rsrun: the ranks' calls differ.*{cause}", stderr), stderr


@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("illegal_access", r"rank 1 .*device-side assert(.*\n)+.*public_hangs.py\D+\d+.* illegal_access"),
        ("watchdog", "rank 1 .* in await_shard"),
    ],
)
def test_the_verdict_of_a_crash_has_the_cause_and_does_not_blame_the_gpu(case, cause, tmp_path):
    # A rank that the watchdog has aborted can no longer be asked, so its wait must have been noticed before.
    stderr = said(2, "--wait-notice=7", PUBLIC, case, code=None, tmp_path=tmp_path)
    assert re.match(f"error: .*{cause}", verdict_in(stderr).lstrip()) and "Xid" not in stderr, stderr


@pytest.mark.parametrize(
    ("style", "fault", "finding"),
    [
        ("ddp", "nan_in_backward", "at step 6, a NaN or an infinity entered the gradients on rank 2"),
        ("fsdp", "nan_in_backward", "at step 6, a NaN or an infinity entered the gradients on rank 2"),
        ("ddp", "drift", "after step 8, the weights of rank 2"),
        *((style, "none", None) for style in ("scaler", "fused_scaler", "fsdp", "tensor_parallel")),
    ],
)
def test_numerics(style, fault, finding, tmp_path):
    stderr = said(3, "--check-numerics", PROGRAMS / "numerics.py", style, fault, code=0, tmp_path=tmp_path)
    assert re.findall(r"(?m)^rsrun: (?!3 ranks)([^(\n]*[^( ])", stderr) == ([finding] if finding else []), stderr


def test_a_healthy_gpu_is_read_and_has_no_fault(tmp_path):
    source = "import torch\nx = torch.ones(1 << 28, device='cuda'); print(flush=True)\nwhile True: x.sum().item()"
    (tmp_path / "busy.py").write_text(source)
    with started(RSRUN, tmp_path / "busy.py") as job:
        read_until(job.stdout, "\n")

        def gpu():
            return json.loads(rsrun("status", job.pid, "--json").stdout)["ranks"][0]["gpu"]

        wait_until(lambda: gpu() and gpu()["busy_percent"] > 0 and gpu()["bytes"] >= 1 << 30, "the GPU shows")
        job.terminate()
        assert "GPU 0" not in job.communicate()[1]
