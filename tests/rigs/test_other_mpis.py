"""Intel MPI and Open MPI 5 on the test cluster."""

import pytest
from harness import ROOT, RSRUN, TRAIN, assert_same_weights, environment, lines, run
from prerequisites import require_installed
from test_mpi import MPI4PY, ON_THE_CLUSTER, TWO_AND_ONE


@pytest.mark.parametrize("bootstrap", ["ssh", "slurm"])
def test_its_tasks_train_together(cluster, bootstrap, reference_weights, tmp_path):
    prefix = require_installed(ROOT / ".tools/intel-mpi", "Intel MPI")
    env = {"I_MPI_ROOT": prefix, "PATH": f"{environment()['PATH']}:{prefix}/bin"}
    place = cluster.on("login") if bootstrap == "ssh" else cluster.salloc("-N2", "--ntasks-per-node=2")
    mpiexec = [prefix / "bin/mpiexec", "-bootstrap", bootstrap, "-hosts", "node1,node2", "-ppn", 2, "-n", 4]
    result = run(*place, *mpiexec, RSRUN, TRAIN, "--save", tmp_path / "weights", env=env)
    assert "rsrun: 4 ranks on node[1-2] (Intel MPI)" in result.stderr
    assert_same_weights(tmp_path / "weights", reference_weights)


@pytest.mark.parametrize("prefix", [".tools/intel-mpi", ".tools/open-mpi-5"])
def test_its_programs_need_no_mpiexec(cluster, prefix):
    libraries = require_installed(ROOT / prefix, prefix) / "lib"
    env = {"LD_LIBRARY_PATH": f"{libraries}:{libraries}/libfabric", "FI_TCP_IFACE": "ib0", **ON_THE_CLUSTER}
    env["FI_PROVIDER_PATH"] = libraries / "libfabric"
    env["MPI4PY_LIBMPI"] = libraries / ("libmpi.so.12" if "intel" in prefix else "libmpi.so.40")
    result = run(*cluster.salloc("-N2", "-n3"), RSRUN, "--no-python", *MPI4PY, env=env)
    assert lines(result.stdout) == TWO_AND_ONE
