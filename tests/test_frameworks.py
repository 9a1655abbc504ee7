"""Programs that know nothing of rsrun end as they do under torchrun, for a user who is not root and has no checkout.

A quick set runs by default. `FRAMEWORKS=all scripts/test tests/test_frameworks.py` runs every case, on the oldest
supported torch too.
"""

import os
import re
import shutil
import subprocess

import pytest
from harness import PROGRAMS, ROOT, RSRUN, assert_same_weights, run, screen_of, started
from prerequisites import require_installed

ALL = os.environ.get("FRAMEWORKS") == "all"
HOSTS = ["login", "node1", "node2"]
# DeepSpeed compiles C++ on its first start.
PATIENCE = 600 if ALL else 200
pytestmark = pytest.mark.timeout(3 * PATIENCE)

LOCAL = "rsrun --nproc-per-node=2"
BUNDLED = f"{LOCAL} --comm=bundled --preload=torch,torch._dynamo"
TORCHRUN = "python -m torch.distributed.run --standalone --nproc-per-node=2"


def cases(quick, slow):
    return [*quick, *slow] if ALL else quick


class User:
    """Has a home with rsrun and the programs, and a Python environment, under /run/site on the cluster's hosts."""

    def __init__(self, cluster, home, version):
        self.home, self.version = home, version
        variables = {
            "HOME": "/run/site/home",
            "PATH": "/run/site/home/bin:/run/site/python/bin:/usr/bin:/bin",
            "HF_HUB_CACHE": "/run/site/models",
            "HF_HUB_OFFLINE": "1",
            # The hosts share their cores.
            "OMP_NUM_THREADS": "1",
            "PYTHONPYCACHEPREFIX": "/run/site/cache/bytecode",
            "TORCH_EXTENSIONS_DIR": "/run/site/cache/extensions",
            "TMPDIR": "/run/site/home/tmp",
        }
        become = "setpriv --reuid=nobody --regid=nogroup --clear-groups env -i -C /run/site/home".split()
        self.login = [*cluster.on("login"), *become, *(f"{name}={value}" for name, value in variables.items())]

    def run(self, command, request="", code=0):
        """Returns all output. With a request for Slurm, the command is a batch script's."""
        if not request:
            with started(*self.login, "bash", "-c", command, stderr=subprocess.STDOUT) as process:
                output = process.communicate(timeout=PATIENCE)[0]
            assert process.returncode == code, output
            return output
        # The pipe tells of the end at once, where `sbatch --wait` would poll.
        script = f"#!/bin/bash\n#SBATCH {request} --output=output\n{command}\necho $? >ended\n"
        (self.home / "job.sbatch").write_text(script)
        exit_code = self.run("mkfifo ended && sbatch --quiet job.sbatch && cat ended")
        output = (self.home / "output").read_text()
        assert int(exit_code) == code, output
        return output

    def train(self, launcher, program, request=""):
        """Returns the output, and leaves the result in the file `weights`."""
        name, _, arguments = program.partition(" ")
        output = self.run(f"{launcher} {name}.py weights {arguments}", request)
        assert re.findall(r"ranks: (\d+), device", output) == ["2"], output
        assert not re.search("start normally|go to gloo|leaked|failed to bind", output), output
        return output


@pytest.fixture(params=cases(["2.16"], ["2.1"]))
def user(request, cluster, tmp_path):
    home, cache = tmp_path / "home", ROOT / f".tools/frameworks-{request.param}-cache"
    shutil.copytree(PROGRAMS / "frameworks", home)
    for directory in home, home / "bin", home / "tmp", cache:
        directory.mkdir(exist_ok=True)
        shutil.chown(directory, "nobody")
    shutil.copy(RSRUN, home / "bin")
    # Mounted, because the directories above these may be closed to other users.
    mounts = {
        "home": home,
        "cache": cache,
        "python": require_installed(ROOT / f".tools/frameworks-{request.param}", "the frameworks"),
        "models": require_installed(ROOT / ".tools/models", "a pretrained model"),
    }
    for host in HOSTS:
        script = 'while (($#)); do mount --mkdir --bind "$2" "/run/site/$1"; shift 2; done'
        cluster.control("exec", host, "bash", "-ec", script, "-", *(word for pair in mounts.items() for word in pair))
    yield User(cluster, home, request.param)
    run(*cluster.on("login"), "scancel", "--user=nobody")
    cluster.change(HOSTS, "umount --lazy /run/site/*")
    (home / "weights").unlink(missing_ok=True)


@pytest.fixture
def under_torchrun(user, made_once):
    """Gives the file with a program's result."""

    def result_of(program):
        def train(path):
            user.train(TORCHRUN, program)
            (user.home / "weights").rename(path)
            shutil.rmtree(user.home / "weights.run", ignore_errors=True)

        return made_once(f"{program.split()[0]}-{user.version}", train)

    return result_of


@pytest.mark.parametrize(
    ("program", "request_", "launcher"),
    cases(
        [],
        [
            ("loader_workers", "", BUNDLED),
            ("remote_layer", "-N2", "rsrun"),
            *[(name, "", LOCAL) for name in ("trainer", "accelerate_loop", "deepspeed_zero")],
            *[(name, "", LOCAL) for name in ("sharded_checkpoint", "remote_layer", "loader_workers")],
            *[(name, "-N2", "rsrun") for name in ("trainer", "accelerate_loop", "deepspeed_zero")],
            *[(name, "-N2", "rsrun") for name in ("sharded_checkpoint", "loader_workers")],
            *[
                (name, "", BUNDLED)
                for name in ("accelerate_loop", "deepspeed_zero", "remote_layer", "sharded_checkpoint")
            ],
            ("trainer", "", f"{BUNDLED},transformers.trainer"),
            ("trainer", "-N2", "srun rsrun --comm=bundled"),
        ],
    ),
)
def test_a_program_ends_as_under_torchrun(user, under_torchrun, program, request_, launcher):
    if (program, user.version) == ("deepspeed_zero", "2.1"):
        pytest.skip("ZeRO needs all_gather_into_tensor, which this torch's gloo lacks")
    expected = under_torchrun(program)
    user.train(launcher, program, request_)
    assert_same_weights(user.home / "weights", expected)


@pytest.mark.parametrize(
    ("request_", "launcher", "arguments"),
    cases(
        [
            # Slurm's variables alone would tell of one task.
            ("-N1 -n1", f"srun {BUNDLED}", "--devices=2 --slurm"),
        ],
        [
            ("", LOCAL, "--devices=2"),
            ("-N2", "rsrun", "--num-nodes=2"),
            ("", f"{LOCAL} --virtual-local-rank", "--devices=1 --num-nodes=2"),
            ("-N1 --gres=gpu:2", "rsrun", "--devices=2"),
            ("-N1 --ntasks-per-node=2", "rsrun", "--devices=2"),
            ("-N1 --ntasks-per-node=2", "srun rsrun", "--devices=2"),
            ("-N2 --ntasks-per-node=1", "srun rsrun --comm=bundled", "--num-nodes=2"),
            # The plug-in refuses --ntasks under plain srun.
            ("-N2 --ntasks=2", "rsrun", "--num-nodes=2 --slurm"),
        ],
    ),
)
def test_lightning_takes_the_ranks_that_it_is_given(user, under_torchrun, request_, launcher, arguments):
    expected = under_torchrun("lightning_fit --devices=2")
    output = user.train(launcher, f"lightning_fit {arguments}", request_)
    assert sorted(re.findall(r"GLOBAL_RANK: (\d+)", output)) == ["0", "1"], output
    assert_same_weights(user.home / "weights", expected)


@pytest.mark.parametrize(
    ("request_", "launcher", "arguments"),
    cases(
        [
            ("-N2", "rsrun", "node1:{MASTER_PORT}"),
            ("-N2", "rsrun", "node1:12355 --through-variables"),
            # The inner launcher's store is on another port than the job's, and rank 0 must not start one there.
            ("", "rsrun -m torch.distributed.run --nproc-per-node=2 --master-port=12356", "127.0.0.1:12356"),
        ],
        [
            ("", LOCAL, "{MASTER_ADDR}:{MASTER_PORT}"),
            ("", LOCAL, "localhost:12355"),
            ("-N2", "rsrun", "{MASTER_ADDR}:{MASTER_PORT}"),
            ("-N2", "srun rsrun --comm=bundled", "{MASTER_ADDR}:12355"),
            # The store of a one-node job is on loopback.
            ("-N1 -n2 --nodelist=node1", "rsrun", "node1:{MASTER_PORT} --through-variables"),
        ],
    ),
)
def test_a_program_that_says_where_its_ranks_meet(user, request_, launcher, arguments):
    import torch

    user.train(launcher, f"tcp_init {arguments}", request_)
    assert torch.load(user.home / "weights").item() == 1 + 2


@pytest.mark.skipif(not ALL, reason="it takes long; set FRAMEWORKS=all")
def test_the_verdict_has_lightnings_complaint_about_the_number_of_nodes(user):
    output = user.run("rsrun lightning_fit.py weights --devices=2 --num-nodes=2", "-N2", code=1)
    assert "does not match the world size (2)" in screen_of(output[output.rindex("error: rank") :])
