"""A bare `jax.distributed.initialize()`, on CPUs."""

import re

import pytest
from harness import PROGRAMS, ROOT, RSRUN, run, slow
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
    assert sorted(re.findall(r"process .*", output)) == [f"process {rank} of 3 has 6" for rank in range(3)]
