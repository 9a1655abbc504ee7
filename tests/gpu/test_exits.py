"""This takes longest, so it is in the file that comes first."""

import pytest
from harness import RSRUN, started
from one_gpu import CASES


@pytest.mark.parametrize("quarter", range(4))
def test_100_exits_without_destroy_are_clean(quarter):
    with started(RSRUN, "--share-gpus", "--nproc-per-node=2", CASES, "exits_without_destroy", 25) as job:
        output, errors = job.communicate(timeout=900)
    assert (job.returncode, output) == (0, "served by rsrun\n" * 50), errors
