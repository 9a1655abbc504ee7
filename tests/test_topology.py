"""What recorded variables and host lists resolve to, as --dry-run tells."""

import re
import socket

import pytest
from harness import ROOT, dry_run, placement, rsrun

CAPTURES = ROOT / "tests/captures"
# Each node with its ranks. For a shell that is no task, the ranks are those that rsrun would start.
TOPOLOGIES = {
    "hetjob-body": "node1:0 node2:1,2 node3:3,4",
    "hetjob-srun": "node1:0 node2:1,2 node3:3,4",
    "job-array": "node1:0 node2:1",
    "mpich-ssh": "node1:0,1 node2:2,3 node3:4",
    "mpich-under-slurm": "node1:0,1 node2:2,3 node3:4,5",
    "openmpi-map-by-node": "node1:0,3 node2:1,4 node3:2,5",
    "openmpi-ssh": "node1:0,1 node2:2,3 node3:4",
    "openmpi-under-slurm": "node1:0,1 node2:2,3 node3:4,5",
    "salloc-shell": "node1:0,1 node2:2,3 node3:4,5",
    "sbatch-body": "node1:0,1 node2:2,3 node3:4,5",
    "sbatch-body-nodes-only": "node1:0,1 node2:2,3",
    "slurm24-sbatch-gpus-per-task": "node1:0,1 node2:2,3",
    "slurm24-srun-cpus-per-task": "node1:0,1 node2:2,3",
    "slurm24-srun-gpus-per-task": "node1:0,1 node2:2,3",
    "srun-arbitrary": "node3:0,2 node1:1",
    "srun-cyclic": "node1:0,3 node2:1,4 node3:2,5",
    "srun-gpus-per-task": "node1:0,1 node2:2,3",
    "srun-gres": "node1:0,1 node2:2,3",
    "srun-many-per-node": "node1:0,1 node2:2,3 node3:4,5",
    "srun-one-per-node": "node1:0,1 node2:2,3 node3:4,5",
    "srun-pmi2": "node1:0,1 node2:2,3",
    "srun-pmix": "node1:0,1 node2:2,3",
    "srun-substep": "node2:0 node3:1",
    "srun-uneven": "node1:0,1 node2:2,3 node3:4",
    "srun-uneven-3-1-1": "node1:0,1,2 node2:3 node3:4",
    "ssh-inside-job": "node2:0",
    "torchrun-c10d": "node1:0,1 node2:2,3",
    "torchrun-inside-srun": "node1:0,1 node2:2,3",
    "torchrun-static": "node1:0,1 node2:2,3",
}
STARTS_SEVERAL = {"hetjob-body", "salloc-shell", "sbatch-body", "sbatch-body-nodes-only", "srun-one-per-node"}
STARTS_SEVERAL.add("slurm24-sbatch-gpus-per-task")
HERE = socket.gethostname()


def processes(capture):
    for block in (CAPTURES / f"{capture}.env").read_text().split("## host=")[1:]:
        host, *variables = block.strip().splitlines()
        yield host, dict(line.split("=", 1) for line in variables)


def value(plan, name):
    return plan["variables"][name]["value"]


@pytest.mark.parametrize("capture", sorted(path.stem for path in CAPTURES.glob("*.env")))
def test_captures(capture):
    nodes = {host: ranks.split(",") for host, ranks in (node.split(":") for node in TOPOLOGIES[capture].split())}
    seen = set()
    for host, env in processes(capture):
        plan = dry_run("train.py", env=env)
        ranks = nodes.get(host, nodes.get("node1"))
        assert plan["world_size"] == sum(map(len, nodes.values()))
        local_rank = 0 if capture.endswith("srun-gpus-per-task") else ranks.index(value(plan, "RANK"))
        assert (value(plan, "LOCAL_RANK"), value(plan, "LOCAL_WORLD_SIZE")) == (str(local_rank), str(len(ranks)))
        if not capture.startswith(("mpich", "openmpi", "torchrun", "ssh")):
            assert sorted(placement(plan).split()) == sorted(f"{host}:{len(ranks)}" for host, ranks in nodes.items())
        seen.add(plan["rank"])
    assert capture in STARTS_SEVERAL or seen == set(range(plan["world_size"]))


@pytest.mark.parametrize("capture", ["srun-one-per-node", "srun-gpus-per-task"])
def test_slurms_plug_in_for_crays_mpi_changes_nothing(capture):
    for _, env in processes(capture):
        as_pals = {"PALS_APID": f"{env['SLURM_JOB_ID']}.{env['SLURM_STEP_ID']}", "PALS_RANKID": env["SLURM_PROCID"]}
        assert dry_run("x", env=env | as_pals) == dry_run("x", env=env)


@pytest.mark.parametrize("env", [{"LSB_HOSTS": "a b", "LSF_PM_TASKID": 2}, {"PBS_TASKNUM": "00000002"}])
def test_a_task_of_lsf_or_pbs_starts_no_other_node(env, tmp_path):
    (tmp_path / "nodes").write_text("a\nb\n")
    env = env | {"PBS_NODEFILE": tmp_path / "nodes"} if "PBS_TASKNUM" in env else env
    plan = dry_run("--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=a", "--nproc-per-node=2", "x", env=env)
    assert (plan["started_by"], plan["world_size"]) == ("rsrun on each node", 4)
    assert "each runs a job of its own" in dry_run("x", env=env)["notes"][0]


def test_jobs_of_an_array_have_ids_of_their_own():
    assert len({value(dry_run("x", env=env), "TORCHELASTIC_RUN_ID") for _, env in processes("job-array")}) == 2


@pytest.mark.parametrize(
    ("env", "flags", "world", "rank", "local_size"),
    [
        ("PET_NNODES=3 PET_NPROC_PER_NODE=4 PET_NODE_RANK=2 PET_MASTER_ADDR=a RANK=2 WORLD_SIZE=12", "", 12, 8, 4),
        ("RANK=2 WORLD_SIZE=3 MASTER_ADDR=a MASTER_PORT=23456", "--nproc-per-node=2", 6, 4, 2),
        ("RANK=2 WORLD_SIZE=3 MASTER_ADDR=a MASTER_PORT=23456", "--standalone", 1, 0, 1),
        ("RANK=3 WORLD_SIZE=4 LOCAL_RANK=1 LOCAL_WORLD_SIZE=2 MASTER_ADDR=a MASTER_PORT=1", "", 4, 3, 2),
        ('SM_HOSTS=["algo-1","algo-2"] SM_CURRENT_HOST=algo-2 SM_NUM_GPUS=8', "", 16, 8, 8),
        ('SM_HOSTS=["algo-1"] SM_CURRENT_HOST=algo-1 SM_NUM_GPUS=4', "", 4, 0, 4),
        ('SM_HOSTS=["algo-1"] SM_CURRENT_HOST=algo-1 SM_NUM_GPUS=4 CUDA_VISIBLE_DEVICES=0,1', "", 2, 0, 2),
        ('SM_HOSTS=["algo-1"] SM_CURRENT_HOST=algo-1 SM_NUM_GPUS=0 SM_NUM_NEURONS=32', "", 32, 0, 32),
        ("SKYPILOT_NODE_IPS=a\nb\nc SKYPILOT_NODE_RANK=1 SKYPILOT_NUM_GPUS_PER_NODE=0", "", 3, 1, 1),
        ("SKYPILOT_NODE_IPS=a\nb SKYPILOT_NODE_RANK=1 SKYPILOT_NUM_GPUS_PER_NODE=4 LSB_HOSTS=x", "", 8, 4, 4),
        ("PBS_NODEFILE=nodes PBS_JOBID=7.server", "", 4, 0, 2),
        ("PBS_NODEFILE=nodes PALS_RANKID=5 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=4", "", 8, 5, 4),
        ("PBS_NODEFILE=nodes PALS_RANKID=1 PALS_LOCAL_RANKID=1 PALS_LOCAL_SIZE=3 PMI_SIZE=3", "", 3, 1, 3),
        ("LSB_MCPU_HOSTS=a\t3\tb\t2 LSB_JOBID=7", "", 5, 0, 3),
        ("LSB_MCPU_HOSTS=a\t8\tb\t8 CUDA_VISIBLE_DEVICES=0,1", "", 4, 0, 2),
        ("PBS_NODEFILE=nodes CUDA_VISIBLE_DEVICES=0", "", 2, 0, 1),
        ("LSB_HOSTS=a\tb CUDA_VISIBLE_DEVICES=0,1", "", 4, 0, 2),
        (
            "JSM_NAMESPACE_RANK=7 JSM_NAMESPACE_SIZE=12 JSM_NAMESPACE_LOCAL_RANK=1 JSM_NAMESPACE_LOCAL_SIZE=6",
            "",
            12,
            7,
            6,
        ),
        ("FLUX_TASK_RANK=5 FLUX_JOB_SIZE=8 FLUX_JOB_NNODES=2 FLUX_TASK_LOCAL_ID=1", "", 8, 5, 4),
        ("FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=2 CUDA_VISIBLE_DEVICES=0,1", "", 4, 2, 2),
    ],
)
def test_platforms(env, flags, world, rank, local_size, tmp_path):
    (tmp_path / "nodes").write_text("a.site\na.site\nb.site\nb.site\n")
    plan = dry_run(*flags.split(), "x", env=dict(entry.split("=") for entry in env.split(" ")), cwd=tmp_path)
    assert (plan["world_size"], plan["rank"], value(plan, "LOCAL_WORLD_SIZE")) == (world, rank, str(local_size))


@pytest.mark.parametrize(
    ("capture", "flags", "world"),
    [
        ("srun-many-per-node", "--nnodes=3 --nproc-per-node=2 --node-rank=5", 6),
        ("srun-many-per-node", "--nproc-per-node=1", 6),
        ("srun-many-per-node", "--nnodes=3", 6),
        ("srun-many-per-node", "--nnodes=6 --nproc-per-node=4", 24),
        ("srun-many-per-node", "--standalone --nproc-per-node=4", 4),
        ("srun-gres", "--nnodes=2 --nproc-per-node=gpu", 4),
        ("srun-gpus-per-task", "--nnodes=2 --nproc-per-node=gpu", 4),
        ("srun-one-per-node", "--nproc-per-node=5", 15),
        ("srun-one-per-node", "--nnodes=5 --nproc-per-node=1 --master-addr=elsewhere", 5),
        ("sbatch-body", "--nnodes=1", 2),
        ("sbatch-body", "--nnodes=1 --node-rank=0", 2),
    ],
)
def test_flags_that_have_one_reading(capture, flags, world):
    assert {dry_run(*flags.split(), "x", env=env)["world_size"] for _, env in processes(capture)} == {world}


@pytest.mark.parametrize(
    ("capture", "flags", "both"),
    [
        (
            "srun-many-per-node",
            "--nproc-per-node=3",
            "2(x3) tasks per node (--ntasks-per-node), but --nproc-per-node is 3",
        ),
        ("srun-many-per-node", "--nnodes=3 --nproc-per-node=1", "(--ntasks-per-node), but --nproc-per-node is 1"),
        ("srun-uneven", "--nnodes=3 --nproc-per-node=2", "2(x2),1 tasks per node"),
        ("srun-one-per-node", "--nnodes=2", "--nnodes is 2, but srun has started rsrun on 3 nodes"),
        ("srun-one-per-node", "--nnodes=4", "--nnodes is 4, but srun has started rsrun on 3 nodes"),
        (
            "srun-one-per-node",
            "--hosts=a,b",
            "srun has started 3 copies of rsrun, and each would start the job on --hosts",
        ),
        ("sbatch-body", "--node-rank=1", "--node-rank is for one node of several, but this rsrun would start"),
        ("salloc-shell", "--node-rank=0", "would start the whole job in Slurm job 4"),
        ("openmpi-map-by-node", "--nproc-per-node=4", "Open MPI starts 2 tasks per node, but --nproc-per-node is 4"),
    ],
)
def test_flags_that_have_none_are_refused(capture, flags, both):
    for _, env in processes(capture):
        assert both in rsrun("--dry-run", *flags.split(), "x", env=env, code=1).stderr


@pytest.mark.parametrize(
    ("hosts", "expected"),
    [
        ("node[1-3]", "node1:1 node2:1 node3:1"),
        ("b[08-09]:2, a:3,b08 me@c", "b08:3 b09:2 a:3 me@c:1"),
        ("r[0-1]n[1,3]-ib", "r0n1-ib:1 r0n3-ib:1 r1n1-ib:1 r1n3-ib:1"),
        ("2001:db8::1,[2001:db8::2]:4", "2001:db8::1:1 2001:db8::2:4"),
    ],
)
def test_host_lists(hosts, expected):
    assert placement(dry_run("--hosts", hosts, "x")) == expected


@pytest.mark.parametrize(
    "text",
    [
        "a slots=2\nb slots=1 max-slots=8",
        "a max_slots=2\nb\nc slots=0\n",
        "a:2 ifhn=a-ib\nb:1\n",
        "a\nb\nA\n\n",
        "a 2\nb 1\n",
        "\ufeff# ours\r\n\r\n  a\t  Slots = 2  # two\r\nb : 1\r\n",
        "a slots=2\rb\r",
    ],
)
def test_host_files_as_people_save_them(text, tmp_path):
    (tmp_path / "hosts").write_bytes(text.encode())
    assert placement(dry_run("--hostfile", tmp_path / "hosts", "x")) == "a:2 b:1"


def test_an_allocation_of_one_node_waits_for_no_more():
    env = {"SLURM_JOB_ID": 1, "SLURM_JOB_NODELIST": "a", "SLURMD_NODENAME": "a"}
    plan = dry_run("--nnodes=1:4", "x", env=env)
    assert (plan["world_size"], value(plan, "MASTER_PORT")) == (1, None)


def test_flags_narrow_a_host_list():
    assert placement(dry_run("--hosts=a:4,b:4,c", "--nnodes=2", "--nproc-per-node=3", "x")) == "a:3 b:3"


@pytest.mark.parametrize(
    ("text", "named"),
    [
        ("a\nb slots=two\n", 'hosts, line 2: "two" is not a number'),
        ("a slots=2 gpus=4\n", 'line 1: cannot use "gpus=4"'),
        ("a,2\n", "line 1: 2 is a number and not a host"),
        ("a slots=99999\n", "more than 4096 slots"),
        ("-oProxyCommand\n", "is not a host"),
        ("a;reboot\n", "neither a host name nor an address"),
        ("n[1-999999]\n", "more than 100000 hosts"),
        ("# nothing\n", "names no host"),
        ("a\n" * (9 << 20), "16 MiB or more"),
    ],
    ids=range(9),
)
def test_bad_host_files(text, named, tmp_path):
    (tmp_path / "hosts").write_text(text)
    assert named in rsrun("--dry-run", "--hostfile=hosts", "x", cwd=tmp_path, code=1).stderr


def test_the_plain_form_gives_sources_and_hides_secrets(tmp_path):
    flags = ["--hosts=gpu[01-03]:2", "--env=HF_TOKEN=abc", "--profile=azure", "--no-python", "touch", tmp_path / "x"]
    text = re.sub(" +", " ", rsrun("--dry-run", *flags, env={"NCCL_DEBUG": "INFO"}).stdout)
    for line in [
        " gpu[01-03]: 2 each",
        " WORLD_SIZE=6 # the placement",
        " NCCL_DEBUG=INFO # the environment",
        " NCCL_IB_PCI_RELAXED_ORDERING=1 # profile azure",
        " NCCL_SOCKET_IFNAME=(chosen at launch) # the chosen network",
        " HF_TOKEN='(not shown)' # --env",
    ]:
        assert line in text.splitlines()
    assert placement(dry_run("--no-python", "touch", tmp_path / "x")) == f"{HERE}:1"
    assert not (tmp_path / "x").exists()
