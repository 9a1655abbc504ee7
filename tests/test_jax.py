"""A bare `jax.distributed.initialize()`, on CPUs."""

import re

import pytest
from harness import PROGRAMS, ROOT, RSRUN, rsrun, run, screen_of, slow
from prerequisites import require_installed


@pytest.mark.parametrize(
    "launch",
    [
        ["salloc", "--quiet", "-N2", "-n3", RSRUN],
        pytest.param([RSRUN, "--nproc-per-node=3"], marks=slow),
        pytest.param(["salloc", "--quiet", "-N1", "-n3", RSRUN], marks=slow),
        pytest.param(["srun", "-N2", "-n3", RSRUN], marks=slow),
        pytest.param([RSRUN, "--hosts=node1:2,node2"], marks=slow),
    ],
    ids=["allocation", "local", "one node", "srun", "ssh"],
)
def test_the_ranks_form_one_world(cluster, launch):
    python = require_installed(ROOT / ".tools/jax/bin/python", "JAX")
    output = run(*cluster.on("login"), *launch, "--no-python", python, PROGRAMS / "jax_sum.py").stdout
    assert sorted(re.findall(r"process .*", output)) == [f"process {rank} of 3 has 6 on cpu" for rank in range(3)]


def with_fault(fault, *flags, code):
    python = require_installed(ROOT / ".tools/jax/bin/python", "JAX")
    return rsrun("--nproc-per-node=2", *flags, "--no-python", python, PROGRAMS / "jax_sum.py", fault, code=code)


def test_a_hang_names_the_missing_rank_and_its_line():
    verdict = screen_of(with_fault("hangs", "--hang-timeout=6", code=124).stderr)
    assert re.search(r"waits in process_allgather for rank 1 .* asleep at jax_sum.py:\d+ in load_data", verdict), (
        verdict
    )


def test_an_exception_ends_the_job_without_the_grace_period():
    verdict = screen_of(with_fault("raises", "--shutdown-timeout=1000", code=1).stderr)
    assert re.match(r"error: rank 1 .* ValueError: bad batch", verdict), verdict


@slow
def test_a_program_that_asks_about_preemption_still_gets_its_signal():
    assert with_fault("preempted", code=0).stdout.count("saved") == 2
