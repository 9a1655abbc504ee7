"""JAX, and an MPI program that needs no mpirun."""

import os
import re

import pytest
from harness import PROGRAMS, rsrun
from one_gpu import NCCL, RECENT_NCCL, library_path, on_one_gpu

SUM = PROGRAMS / "jax_sum.py"


@pytest.mark.parametrize("comm", ["auto", "bundled"])
def test_jax_runs_on_our_kernels(comm, tmp_path):
    result = on_one_gpu(2, f"--comm={comm}", f"--trace={tmp_path}", SUM)
    assert sorted(re.findall("process .*", result.stdout)) == [f"process {rank} of 2 has 3 on gpu" for rank in range(2)]
    assert re.search("(?s)1 collective in .*Kernels serve all peers", rsrun("trace", tmp_path).stdout)


def test_jax_runs_on_nvidias_library_under_auto(tmp_path):
    env = RECENT_NCCL | {"JAX_LOCAL_DEVICE_IDS": 0, "XLA_PYTHON_CLIENT_PREALLOCATE": "false", "NCCL_DEBUG": "VERSION"}
    result = rsrun("--nproc-per-node=2", f"--trace={tmp_path}", SUM, env=env)
    assert result.stdout.count("of 2 has 3 on gpu") == 2 and "NCCL version" in result.stdout
    assert re.search("(?s)1 collective in .*NVIDIA's library shows only whole calls", rsrun("trace", tmp_path).stdout)


def test_nccl_tests_need_no_mpirun():
    program = [f"{os.environ['NCCL_TESTS']}/all_reduce_perf", "-b", 8, "-e", "1M", "-f", 32, "-n", 2, "-w", 1]
    output = on_one_gpu(2, "--no-python", *program, env={"NCCL_TESTS_DEVICE": 0, **library_path(NCCL.parent)}).stdout
    assert re.search(r"Rank +1 Group", output) and "Out of bounds values : 0 OK" in output, output
