"""The ranks form one MPI world, with no mpirun."""

import re
import socket
import sys

import pytest
from harness import PROGRAMS, RSRUN, finish, lines, rsrun, run, screen_of, shell, slow, started

MPI4PY = [sys.executable, PROGRAMS / "mpi_sum.py"]
AS_ROOT = {"OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
# Every test host has the same decoy address, and there are more ranks than cores.
ON_THE_CLUSTER = {"OMPI_MCA_btl_tcp_if_include": "ib0", "UCX_NET_DEVICES": "ib0", "OMPI_MCA_mpi_yield_when_idle": 1}
TWO_AND_ONE = ["rank 0 of 3 has 6 beside 2", "rank 1 of 3 has 6 beside 2", "rank 2 of 3 has 6 beside 1"]
TOGETHER = [f"rank {rank} of 3 has 6 beside 3" for rank in range(3)]


@pytest.fixture(params=["open_mpi", "mpich"])
def program(request, cluster, made_once):
    if request.param == "open_mpi":
        return MPI4PY
    return [made_once("mpi_sum", lambda path: run("cc", PROGRAMS / "mpi_sum.c", "-l:libmpich.so.12", "-o", path))]


@pytest.mark.parametrize(
    ("launch", "expected"),
    [
        ([RSRUN, "--nproc-per-node=3"], TOGETHER),
        (["salloc", "--quiet", "-N2", "-n3", RSRUN], TWO_AND_ONE),
        ([RSRUN, "--hosts=node1:2,node2"], TWO_AND_ONE),
        (["srun", "-N2", "-n3", RSRUN], TWO_AND_ONE),
        pytest.param(["srun", "-N1", "-n1", "--mpi=pmix", RSRUN, "--nproc-per-node=3"], TOGETHER, marks=slow),
        pytest.param(["mpirun.openmpi", "-H", "node1", "-n", 1, RSRUN, "--nproc-per-node=3"], TOGETHER, marks=slow),
        pytest.param(["mpiexec.mpich", "-hosts", "node1", "-n", 1, RSRUN, "--nproc-per-node=3"], TOGETHER, marks=slow),
    ],
    ids=["local", "allocation", "ssh", "srun", "srun's PMIx", "mpirun", "mpiexec"],
)
def test_the_ranks_form_one_world(cluster, program, launch, expected):
    env = ON_THE_CLUSTER | AS_ROOT
    assert lines(run(*cluster.on("node1"), *launch, "--no-python", *program, env=env).stdout) == expected


@slow
def test_the_result_is_that_under_mpirun(cluster):
    mpirun = ["mpirun.openmpi", "--bind-to", "none", "-H", "node1:2,node2", "-x", "UCX_NET_DEVICES"]
    assert lines(run(*cluster.on("login"), *mpirun, *MPI4PY, env=ON_THE_CLUSTER | AS_ROOT).stdout) == TWO_AND_ONE


@pytest.fixture(params=["open_mpi", "mpich"])
def library(request, cluster, tmp_path):
    """The variables by which mpi4py picks one."""
    (tmp_path / "libmpi.so.12").symlink_to(run("cc", "-print-file-name=libmpich.so.12").stdout.strip())
    mpich = {"LD_LIBRARY_PATH": tmp_path, "MPI4PY_MPIABI": "mpich"}
    return ON_THE_CLUSTER | (mpich if request.param == "mpich" else {})


def test_an_abort_ends_the_attempt_and_the_next_has_a_new_world(cluster, library):
    launch = [RSRUN, "--hosts=node1:2,node2", "--max-restarts=1", "--no-python"]
    result = run(*cluster.on("login"), *launch, *MPI4PY, "abort", env=library)
    assert lines(result.stdout) == TWO_AND_ONE
    assert re.search(r"restarting: rank 2 .* code 7", result.stderr), result.stderr


def test_the_code_of_an_abort_is_the_jobs(cluster, library):
    result = run(
        *cluster.on("node1"), RSRUN, "--nproc-per-node=2", "--no-python", *MPI4PY, "abort", env=library, code=7
    )
    assert result.stdout == ""


def test_a_ranks_programs_may_follow_each_other_and_start_children(cluster):
    child = "from mpi4py import MPI; print('child of', MPI.COMM_WORLD.size)"
    parent = f"import subprocess, sys; from mpi4py import MPI; subprocess.run([sys.executable, '-c', {child!r}])"
    program = shell('"$0" -c "$1" && "$0" "$2"')
    launch = [RSRUN, "--nproc-per-node=2", *program, sys.executable, parent, MPI4PY[1]]
    said = lines(run(*cluster.on("node1"), *launch, env=ON_THE_CLUSTER | AS_ROOT).stdout)
    assert said[-2:] == ["rank 0 of 2 has 3 beside 2", "rank 1 of 2 has 3 beside 2"]


def test_a_wait_in_mpi_init_names_the_missing_rank(cluster, library):
    launch = [RSRUN, "--nproc-per-node=2", "--hang-timeout=2", "--no-python"]
    verdict = screen_of(run(*cluster.on("node1"), *launch, *MPI4PY, "late", env=library, code=124).stderr)
    assert re.search(r"1 of 2 ranks waits in MPI_Init for rank 1 .* asleep at mpi_sum.py:\d+", verdict), verdict


def test_without_libpmix_the_job_stops_with_the_reason(cluster):
    """The ranks have the library, as if it were in their container, but rsrun has not."""
    library = run("realpath", run("cc", "-print-file-name=libpmix.so.2").stdout.strip()).stdout.strip()
    hide = f'mkdir $TMPDIR/lib; cp {library} $TMPDIR/lib/libpmix.so.2; mount --bind /dev/null {library}; exec "$@"'
    program = shell('LD_LIBRARY_PATH=$TMPDIR/lib exec "$0" "$1"')
    result = run("unshare", "--mount", "sh", "-c", hide, "sh", RSRUN, "--nproc-per-node=2", *program, *MPI4PY, code=1)
    assert "error: the program cannot use MPI: Open MPI needs libpmix.so.2" in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("request_line", "reason"),
    [
        ("cmd=init pmi_version=2 pmi_subversion=0", "version 2 of PMI"),
        ("cmd=publish_name service=x", "publishes names"),
    ],
)
def test_what_is_not_served_stops_the_job(request_line, reason):
    script = f'exec 3<>/dev/tcp/${{PMI_PORT/://}}; echo "{request_line}" >&3; cat <&3'
    assert reason in screen_of(rsrun("--nproc-per-node=2", *shell(script), code=1).stderr)


def test_another_user_is_not_served(root):
    with started(RSRUN, "--nproc-per-node=2", *shell("echo $PMI_PORT; sleep 100")) as job:
        host, port = job.stdout.readline().split(":")
        talk = f"exec 3<>/dev/tcp/{host}/{int(port)}; echo cmd=initack >&3; cat <&3 2>/dev/null"
        assert run("setpriv", "--reuid=65534", "bash", "-c", talk, code=None).stdout == ""
        other = job.stdout.readline().split(":")[1]
        with socket.create_connection((host, int(port))) as ours, socket.create_connection((host, int(other))) as peer:
            for client in ours, peer:
                client.sendall(b"cmd=initack\n")
            assert b"size=2" in ours.recv(100)
        job.terminate()
        finish(job, None)
