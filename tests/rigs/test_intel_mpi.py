"""Intel MPI's launcher on the test cluster."""

import pytest
from harness import ROOT, RSRUN, TRAIN, assert_same_weights, environment, run
from prerequisites import require_installed


@pytest.mark.parametrize("bootstrap", ["ssh", "slurm"])
def test_its_tasks_train_together(cluster, bootstrap, reference_weights, tmp_path):
    prefix = require_installed(ROOT / ".tools/intel-mpi", "Intel MPI")
    env = {"I_MPI_ROOT": prefix, "PATH": f"{environment()['PATH']}:{prefix}/bin"}
    place = cluster.on("login") if bootstrap == "ssh" else cluster.salloc("-N2", "--ntasks-per-node=2")
    mpiexec = [prefix / "bin/mpiexec", "-bootstrap", bootstrap, "-hosts", "node1,node2", "-ppn", 2, "-n", 4]
    result = run(*place, *mpiexec, RSRUN, TRAIN, "--save", tmp_path / "weights", env=env)
    assert "rsrun: 4 ranks on node[1-2] (Intel MPI)" in result.stderr
    assert_same_weights(tmp_path / "weights", reference_weights)
