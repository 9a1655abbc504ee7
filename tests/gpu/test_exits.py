"""This takes longest, so it is in the file that comes first."""

from harness import RSRUN, started
from one_gpu import CASES


def test_100_exits_in_a_row_without_destroy_are_clean():
    with started(RSRUN, "--share-gpus", "--nproc-per-node=2", CASES, "exits_without_destroy", 100) as job:
        output, errors = job.communicate(timeout=900)
    assert (job.returncode, output) == (0, "served by rsrun\n" * 200), errors
