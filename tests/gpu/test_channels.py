"""Channels in programs' own kernels, and the example that uses them."""

import fcntl
import sys

import pytest
from channel_checks import CASES, build, check_ending
from harness import ROOT, lines
from one_gpu import HERE, as_if_own_gpus, on_one_gpu, servers

# MPS gives a process only two hardware queues. A port's copy must not be queued behind the next replay of its kernel.
QUEUES = {"CUDA_DEVICE_MAX_CONNECTIONS": 32}
MEMCHECK = ["--no-python", "compute-sanitizer", "--tool=memcheck", sys.executable]


@pytest.fixture(scope="session")
def kernels(tmp_path_factory, request):
    """One worker compiles for all."""
    own = tmp_path_factory.getbasetemp()
    directory = (own.parent if hasattr(request.config, "workerinput") else own) / "channel_kernels"
    with directory.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not directory.exists():
            build(directory, "nvcc", "-arch=native", "-Xcompiler=-fPIC")
    return directory


def test_transfers_bad_calls_a_lost_peer_and_an_abort(kernels, tmp_path, mps):
    result = on_one_gpu(3, "--comm=bundled", CASES, kernels, tmp_path, "everything", env=mps | QUEUES)
    assert servers(result) == ["rsrun"] * 3


def test_the_same_from_nvidias_communicator(kernels, tmp_path, mps):
    result = as_if_own_gpus(3, CASES, kernels, tmp_path, "everything", env=mps | QUEUES)
    assert [server[:4] for server in servers(result)] == ["NCCL"] * 3


def test_memcheck(kernels, tmp_path):
    result = on_one_gpu(3, "--comm=bundled", *MEMCHECK, CASES, kernels, tmp_path, "transfers", env=QUEUES)
    assert result.stdout.count("ERROR SUMMARY: 0 errors") == 3, result.stdout


def test_memcheck_of_the_example():
    result = on_one_gpu(2, *MEMCHECK, ROOT / "examples/allreduce_norm.py")
    assert result.stdout.count("5 replays match") == result.stdout.count("ERROR SUMMARY: 0 errors") == 2, result.stdout


@pytest.mark.parametrize("case", ["sleeper", "death"])
def test_a_stuck_kernel_ends_the_job_with_its_reason(case, kernels, tmp_path):
    flags = ["--comm=bundled", f"--hang-timeout={5 if case == 'sleeper' else 30}", "--trace", tmp_path / "trace"]
    check_ending(case, on_one_gpu(3, *flags, CASES, kernels, tmp_path, case, code=None), tmp_path / "trace")


def test_nvrtc_and_the_abort_of_a_process_group_on_nvidias_library(mps):
    result = as_if_own_gpus(2, HERE / "channels_in_pytorch.py", env=mps | QUEUES)
    assert [server[:4] for server in servers(result)] == ["NCCL"] * 2


@pytest.mark.parametrize("ranks", [2, 3])
def test_the_example(ranks, mps):
    result = on_one_gpu(ranks, "--hang-timeout=40", ROOT / "examples/allreduce_norm.py", env=mps)
    assert lines(result.stdout) == [f"rank {rank}: 5 replays match PyTorch's result" for rank in range(ranks)]
