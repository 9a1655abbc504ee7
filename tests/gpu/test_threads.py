"""NCCL's ABI with all ranks in one process."""

import pytest
from harness import rsrun
from one_gpu import HERE

PATHS = {"direct": {}, "staged": {"RSRUN_GPU_DIRECT": 0}, "stream_waits": {"RSRUN_GPU_WAIT": "stream"}}
CASES = [
    "collectives",
    "fp8_sums factors more_than_two_billion_elements messages several_streams_and_communicators",
    "graphs life_cycle",
    "abort mismatches",
]


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize("cases", CASES, ids=lambda cases: cases.split()[0])
def test_threads(cases, path):
    # Ranks whose streams shared a hardware queue would wait for each other.
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": 32, "PYTHONPATH": HERE.parent, **PATHS[path]}
    assert rsrun("--comm=bundled", HERE / "threads.py", *cases.split(), env=env).stdout == "checked\n"
