"""NCCL's ABI with all ranks in one process."""

import pytest
from one_gpu import THREAD_PATHS, as_threads

CASES = [
    "collectives",
    "fp8_sums factors more_than_two_billion_elements messages several_streams_and_communicators",
    "graphs life_cycle",
    "abort mismatches",
    "mixed_groups",
    "groups_of_every_type groups_that_differ",
    "long_group streams_of_a_group abort_with_calls_queued",
]


@pytest.mark.parametrize("path", THREAD_PATHS)
@pytest.mark.parametrize("cases", CASES, ids=lambda cases: cases.split()[0])
def test_threads(cases, path):
    assert as_threads(cases, env=THREAD_PATHS[path]).stdout == "checked\n"


@pytest.mark.parametrize("is_traced", [False, True])
def test_communicators_work_again_after_a_reset_of_the_device(is_traced, tmp_path):
    assert as_threads("reset", *["--trace", tmp_path] * is_traced, env={}).stdout == "checked\n"
