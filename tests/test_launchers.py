"""rsrun under the real srun, Open MPI, MPICH and torchrun."""

import contextlib
import sys
from pathlib import Path

import pytest
from harness import PROGRAMS, RSRUN, finish, lines, run, shell, slow, started, wait_until

OPEN_MPI = "mpirun.openmpi --allow-run-as-root --bind-to none"
TORCHRUN = Path(sys.executable).with_name("torchrun")
IN_JOB = "salloc --quiet -N2 -n3"
PLACE = shell("echo $(hostname):$RANK/$WORLD_SIZE:$LOCAL_RANK/$LOCAL_WORLD_SIZE:$GROUP_RANK")


def places(*nodes):
    """The lines of PLACE for nodes given as "host:rank,rank", in node order."""
    nodes = [(node.split(":")[0], node.split(":")[1].split(",")) for node in nodes]
    world = sum(len(ranks) for _, ranks in nodes)
    return sorted(
        f"{host}:{rank}/{world}:{local}/{len(ranks)}:{index}"
        for index, (host, ranks) in enumerate(nodes)
        for local, rank in enumerate(ranks)
    )


def own_lines(stderr):
    return [line for line in stderr.splitlines() if line.startswith(("rsrun:", "error:"))]


@pytest.mark.parametrize(
    ("host", "launcher", "expected"),
    [
        ("login", "srun -N2 --gres=gpu:2", "node1:0,1 node2:2,3"),
        ("login", "srun -N1 -n3", "node1:0,1,2"),
        ("login", "srun -N3 -n5 --ntasks-per-node=2", "node1:0,1,2 node2:3 node3:4"),
        ("login", "srun -N3 --ntasks-per-node=2 --distribution=cyclic", "node1:0,3 node2:1,4 node3:2,5"),
        ("login", "srun -w node3,node1,node3 -n3 --distribution=arbitrary", "node3:0,2 node1:1"),
        ("login", "salloc --quiet -N3 srun -N2 -n2 -w node[2-3]", "node2:0 node3:1"),
        ("login", "srun -N2 --ntasks-per-node=2 --mpi=pmi2", "node1:0,1 node2:2,3"),
        ("login", f"{OPEN_MPI} -H node3:2,node1:1", "node3:0,1 node1:2"),
        ("login", f"{OPEN_MPI} -H node1:2,node2:2 --map-by node", "node1:0,2 node2:1,3"),
        ("node1", f"{OPEN_MPI} -H node1:2,node2:2", "node1:0,1 node2:2,3"),
        ("login", f"{IN_JOB} {OPEN_MPI}", "node1:0,1 node2:2"),
        ("login", "mpiexec.mpich -hosts node2:2,node1:2,node3:1 -n 5", "node2:0,1 node1:2,3 node3:4"),
        ("login", f"{IN_JOB} mpiexec.mpich", "node1:0,1 node2:2"),
        ("node1", "mpiexec.mpich -n 2", "node1:0,1"),
    ],
)
def test_the_launchers_order_is_kept(cluster, host, launcher, expected, tmp_path):
    result = run(*cluster.on(host), *launcher.split(), RSRUN, *PLACE)
    assert lines(result.stdout) == places(*expected.split())
    assert len(own_lines(result.stderr)) == 1


@pytest.mark.parametrize("launcher", [f"{OPEN_MPI} -H node2,node3", "mpiexec.mpich -hosts node2,node3 -n 2"])
def test_one_task_on_each_node_starts_its_ranks_without_a_shared_home(cluster, launcher):
    own_home = ["env", "XDG_CACHE_HOME=/run/cache"]
    result = run(*cluster.on("login"), *launcher.split(), *own_home, RSRUN, "--nproc-per-node=2", *PLACE)
    assert lines(result.stdout) == places("node2:0,1", "node3:2,3")


def test_a_heterogeneous_step(cluster):
    command = ["srun", "-n1", "-wnode1", RSRUN, *PLACE, ":", "-wnode[2-3]", "-N2", "--ntasks-per-node=2", RSRUN, *PLACE]
    assert lines(run(*cluster.on("login"), *command).stdout) == places("node1:0", "node2:1,2", "node3:3,4")


def test_a_task_with_its_own_gpu_calls_it_0_and_keeps_its_local_id(cluster):
    program = shell("echo $RANK $LOCAL_RANK $SLURM_LOCALID $CUDA_VISIBLE_DEVICES")
    result = run(*cluster.on("login"), "srun", "-N1", "-n2", "--gpus-per-task=1", RSRUN, *program)
    assert lines(result.stdout) == ["0 0 0 0", "1 0 1 1"]


@pytest.mark.parametrize(
    "launcher",
    [
        "srun -N2 -n3 --distribution=cyclic",
        pytest.param(f"{OPEN_MPI} -H node1:2,node2:1", marks=slow),
        pytest.param(f"{IN_JOB} {OPEN_MPI}", marks=slow),
        pytest.param("mpiexec.mpich -hosts node1:2,node2:1 -n 3", marks=slow),
        pytest.param(f"{IN_JOB} mpiexec.mpich", marks=slow),
        pytest.param(
            f"srun -N2 {TORCHRUN} --nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=node1:29411 --no-python", marks=slow
        ),
        f"{RSRUN} --hosts=node1:2,node2",
    ],
)
def test_training(cluster, launcher):
    itself = [] if launcher.startswith(str(RSRUN)) else [RSRUN]
    result = run(*cluster.on("login"), *launcher.split(), *itself, PROGRAMS / "small_training.py", "gloo", "rsrun")
    ranks = 2 if "torchrun" in launcher else 3
    assert sorted(line.split(":")[1] for line in lines(result.stdout)) == [f"{rank}/{ranks}" for rank in range(ranks)]
    assert {tuple(line.split()[1:]) for line in lines(result.stdout)} == {("ib0",)}


def test_a_program_that_believes_slurm_first_under_mpi(cluster):
    result = run(*cluster.on("login"), *f"{IN_JOB} mpiexec.mpich".split(), RSRUN, PROGRAMS / "slurm_first.py")
    assert lines(result.stdout) == ["0/3", "1/3", "2/3"]


@pytest.mark.parametrize(
    "rendezvous", ["--rdzv_backend c10d --rdzv_endpoint node1", "--master_addr node1 --master_port 12802"]
)
def test_the_classic_mistake_runs_what_was_meant_and_says_so(cluster, rendezvous):
    script = f'"$0" --nnodes 2 --nproc_per_node 2 --node_rank $SLURM_PROCID {rendezvous} "$@"'
    result = run(*cluster.on("login"), "srun", "-N2", "--ntasks-per-node=2", "bash", "-c", script, RSRUN, *PLACE)
    assert lines(result.stdout) == places("node1:0,1", "node2:2,3")
    remark, _ = own_lines(result.stderr)
    assert "2 tasks per node and --nproc-per-node is 2: running 2 ranks per node" in remark


@pytest.mark.parametrize(
    ("launcher", "flags", "named"),
    [
        ("srun -N2 --ntasks-per-node=2", "--nproc-per-node=3", "but --nproc-per-node is 3"),
        ("srun -N3", "--node-rank=0", "both have --node-rank 0"),
        (
            "mpiexec.mpich -hosts node1:2,node2:2 -n 4",
            "--nnodes=3",
            "--nnodes is 3, but the launcher has started rsrun on 2",
        ),
    ],
)
def test_a_refusal_is_given_once(cluster, launcher, flags, named):
    result = run(*cluster.on("login"), *launcher.split(), RSRUN, flags, *PLACE, code=1)
    (refusal,) = own_lines(result.stderr)
    assert named in refusal


@pytest.mark.parametrize(
    "launcher", ["srun -N2 -n3 -K", f"{OPEN_MPI} -H node1:2,node2", "mpiexec.mpich -hosts node1:2,node2 -n 3"]
)
def test_one_verdict_and_the_ranks_exit_code(cluster, launcher, survivors):
    program = shell("[ $RANK = 2 ] && exit 9; sleep 1000")
    result = run(*cluster.on("login"), *launcher.split(), RSRUN, *program, code=None)
    assert [line[:28] for line in own_lines(result.stderr)[1:]] == ["error: rank 2 (node2) failed"]
    assert result.returncode == 9 or "-K" in launcher


def test_jobs_that_share_nodes_stay_apart(cluster, tmp_path):
    script = f"touch {tmp_path}/$0.$RANK; until [ $(ls {tmp_path} | wc -l) -ge 8 ]; do sleep 0.05; done; echo $0 $RANK"
    flags = ["--rdzv-backend=c10d", "--rdzv-endpoint=node1"]
    with contextlib.ExitStack() as stack:
        launch = [*cluster.on("login"), "srun", "-wnode[1-2]", "-N2", RSRUN]
        jobs = [stack.enter_context(started(*launch, *flags[: job % 2 * 2], *shell(script), job)) for job in range(4)]
        assert [lines(finish(job).stdout) for job in jobs] == [[f"{job} 0", f"{job} 1"] for job in range(4)]


def test_torchrun_jobs_with_default_names_on_other_nodes_stay_apart(cluster):
    def task(node, rank, master):
        env = {"RANK": rank, "WORLD_SIZE": 2, "MASTER_ADDR": master, "MASTER_PORT": 29500, "GROUP_WORLD_SIZE": 2}
        command = [*cluster.on(node), RSRUN, "--rdzv-conf=timeout=2", *PLACE]
        return started(*command, env={**env, "TORCHELASTIC_RUN_ID": "none"})

    # Each job lacks the rank that the other has.
    with task("node1", 0, "node1") as first, task("node3", 1, "node2") as second:
        assert [finish(job, code=1).stdout for job in (first, second)] == ["", ""]


def test_a_taken_port_of_rsruns_choosing_is_passed_over(cluster):
    def port():
        platform = {"SKYPILOT_NODE_IPS": "10.77.0.1\n10.77.0.2", "XDG_CACHE_HOME": "/run/cache"}
        with contextlib.ExitStack() as stack:
            command, nodes = [RSRUN, *shell("echo $MASTER_PORT")], []
            for rank in range(2):
                env = {**platform, "SKYPILOT_NODE_RANK": rank}
                nodes.append(stack.enter_context(started(*cluster.on(f"node{rank + 1}"), *command, env=env)))
            (port,) = {finish(node).stdout.strip() for node in nodes}
            return port

    first = port()
    silent = f"import socket; s = socket.create_server(('', {first})); print(flush=True); input()"
    with started(*cluster.on("node1"), sys.executable, "-c", silent, stdin=-1) as squatter:
        squatter.stdout.readline()
        assert port() != first


def test_torchruns_variables_alone(cluster):
    env = {"WORLD_SIZE": 2, "MASTER_ADDR": "node2", "MASTER_PORT": 23456}
    command = [RSRUN, "--nproc-per-node=2", *PLACE]
    with started(*cluster.on("node1"), *command, env={**env, "RANK": 1}) as second:
        output = run(*cluster.on("node2"), *command, env={**env, "RANK": 0}).stdout + finish(second).stdout
    assert lines(output) == places("node2:0,1", "node1:2,3")


def test_a_pbs_job_starts_its_nodes_through_ssh(cluster, tmp_path):
    (tmp_path / "nodes").write_text("node2\nnode2\nnode3\n")
    result = run(*cluster.on("node2"), RSRUN, *PLACE, env={"PBS_NODEFILE": tmp_path / "nodes", "PBS_JOBID": "7"})
    assert lines(result.stdout) == places("node2:0,1", "node3:2")


def test_a_pbs_job_keeps_off_other_jobs_gpus(scratch_cluster, tmp_path):
    """ssh does not carry the scheduler's assignment, so node3 sees all of its GPUs."""
    scratch_cluster.change(
        ["node3"], "mkdir /run/dev; cp -a /dev/null /dev/urandom /run/dev; touch /run/dev/nvidia{0,1}"
    )
    scratch_cluster.change(["node3"], "mkdir /run/dev/{pts,shm}; mount --bind /run/dev /dev")
    (tmp_path / "nodes").write_text("node2\nnode3\n")
    job = {"PBS_NODEFILE": tmp_path / "nodes", "PBS_JOBID": "7"}
    said = run(*scratch_cluster.on("node2"), RSRUN, *PLACE, env=job | {"CUDA_VISIBLE_DEVICES": "1"}, code=1).stderr
    assert "on node3: PBS job 7" in said and "nothing tells rsrun which of the 2 here are the job's" in said
    run(*scratch_cluster.on("node2"), RSRUN, *PLACE, env=job | {"CUDA_VISIBLE_DEVICES": "0,1"})


def test_an_lsf_job_starts_its_nodes_through_blaunch(cluster, tmp_path):
    """The stand-in gives each host GPUs of its own, as LSF does."""
    (tmp_path / "blaunch").write_text('#!/bin/sh\nexec ssh "$1" "export CUDA_VISIBLE_DEVICES=5,6; $2"\n')
    (tmp_path / "blaunch").chmod(0o755)
    job = {
        "LSB_MCPU_HOSTS": "node2 8 node3 8",
        "CUDA_VISIBLE_DEVICES": "0,1",
        "PATH": f"{tmp_path}:/usr/bin:/bin:/usr/sbin",
    }
    result = run(*cluster.on("node2"), RSRUN, *shell("echo $RANK $(hostname) $CUDA_VISIBLE_DEVICES"), env=job)
    assert lines(result.stdout) == ["0 node2 0,1", "1 node2 0,1", "2 node3 5,6", "3 node3 5,6"], result.stderr
    assert "blaunch to the others" in result.stderr


@pytest.fixture
def pbs_job(tmp_path):
    """Its `pbs_tmrsh` runs the arguments as they are, with no streams, and with only the variables that PBS sets."""

    def variables(cookie="C00C1E", before=""):
        task = f"env -i PATH=/usr/bin:/bin HOME=$HOME PBS_JOBCOOKIE={cookie} CUDA_VISIBLE_DEVICES=5,6"
        script = f'#!/bin/sh\nhost=$1; shift\n{before}\nexec ssh -n "$host" {task} "$@" >/dev/null 2>&1\n'
        (tmp_path / "pbs_tmrsh").write_text(script)
        (tmp_path / "pbs_tmrsh").chmod(0o755)
        (tmp_path / "nodes").write_text("node2\n" * 8 + "node3\n" * 8)
        job = {"PBS_NODEFILE": tmp_path / "nodes", "PBS_JOBCOOKIE": "C00C1E", "CUDA_VISIBLE_DEVICES": "0,1"}
        return job | {"PATH": f"{tmp_path}:/usr/bin:/bin:/usr/sbin"}

    return variables


def test_a_pbs_job_starts_its_nodes_through_pbs_tmrsh(cluster, pbs_job):
    # A caller that says nothing, and one that knows all but the cookie, come first.
    strangers = """bash -c 'exec 3<>/dev/tcp/${1/://}; exec sleep 3' - "$3" >/dev/null 2>&1 &
        ! PBS_JOBCOOKIE=guess "$@" 2>/dev/null || exit 1"""
    program = shell("echo $RANK $(hostname) $CUDA_VISIBLE_DEVICES")
    result = run(*cluster.on("node2"), RSRUN, *program, env=pbs_job(before=strangers))
    assert lines(result.stdout) == ["0 node2 0,1", "1 node2 0,1", "2 node3 5,6", "3 node3 5,6"], result.stderr
    assert "pbs_tmrsh to the others" in result.stderr and "using ssh" not in result.stderr


def test_ssh_does_not_take_over_from_a_pbs_tmrsh_that_ctrl_c_has_ended(cluster, pbs_job, tmp_path):
    # What is slow to end keeps rsrun alive for long enough to try ssh.
    lingering = f"(trap '' TERM; touch {tmp_path}/called; sleep 1) >/dev/null 2>&1 &"
    variables = pbs_job(before=f"{lingering} exec sleep 100")
    with started(*cluster.on("node2"), "sh", "-c", f"echo $$; exec {RSRUN} --no-python true", env=variables) as job:
        wait_until((tmp_path / "called").exists, "pbs_tmrsh has been called")
        cluster.control("exec", "node2", "sh", "-c", f"kill -INT {job.stdout.readline()}")
        said = finish(job, 130).stderr
    assert "ssh" not in said, said


def test_a_task_without_the_jobs_cookie_is_refused_and_ssh_takes_over(cluster, pbs_job):
    program = shell("echo $(hostname) ${CUDA_VISIBLE_DEVICES-unset}")
    result = run(*cluster.on("node2"), RSRUN, "--nproc-per-node=1", *program, env=pbs_job(cookie="other"))
    assert lines(result.stdout) == ["node2 0,1", "node3 unset"]
    assert "using ssh, outside the scheduler's accounting, since pbs_tmrsh failed for node3" in result.stderr
