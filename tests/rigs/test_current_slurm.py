"""Slurm 24.11 with cgroup v2, on two emulated machines with 4 cores and 4 fake GPUs each."""

import subprocess
from pathlib import Path

import pytest
from harness import RSRUN, environment

SLURMVM = Path(__file__).with_name("slurmvm")
# The machines have no Python. A rank's devices are those that its cgroup lets it open, in CUDA's order.
REPORT = """
devices=$(for device in /dev/nvidia?; do [ ! -w $device ] || echo $device; done | paste -sd,)
echo rank $RANK $SLURMD_NODENAME $LOCAL_RANK $CUDA_VISIBLE_DEVICES $devices $(taskset -pc $$ | cut -d: -f2)
"""
pytestmark = pytest.mark.timeout(900)


@pytest.fixture(scope="module")
def on_node(tmp_path_factory):
    env = environment({"RDMAVM_DIR": tmp_path_factory.mktemp("slurmvm") / "state"})

    def control(*arguments):
        result = subprocess.run(
            [SLURMVM, *arguments], env=env, stdin=subprocess.DEVNULL, capture_output=True, text=True
        )
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout + result.stderr

    def on_node(node, script):
        return control(
            "exec", node, "env", "-i", "-C", "/run", "PATH=/usr/bin:/usr/sbin", "HOME=/run", "bash", "-ec", script
        )

    control("up", "2")
    try:
        for node in "node1", "node2":
            on_node(node, f"cp {RSRUN} rsrun; cat >report <<'END'{REPORT}END")
        yield on_node
    finally:
        control("down")


def batch(on_node, request_, line):
    """Returns the job's messages, and each rank's host, GPU and cores."""
    script = f"timeout 400 sbatch --wait --quiet --output=output {request_} --wrap '{line} --no-python sh report'"
    output = on_node("node1", f"{script} || failed=1; cat output; rm output; exit ${{failed-0}}")
    ranks = []
    for row in sorted(row.split() for row in output.splitlines() if row.startswith("rank ")):
        _, _, host, local_rank, visible, devices, cores = row
        ranks.append((host, devices.split(",")[int(visible.split(",")[int(local_rank)])], cores))
    return output, ranks


@pytest.mark.parametrize("line", ["/run/rsrun", "srun /run/rsrun"])
@pytest.mark.parametrize(
    "request_",
    [
        "--gres=gpu:2",
        "--gpus-per-node=2 --cpus-per-gpu=1",
        "--ntasks-per-node=2 --gpus-per-task=1 --mem-per-gpu=300",
        "--ntasks-per-node=2 --gpus-per-task=1 --gpu-bind=none",
        "--gpus-per-node=2 --ntasks-per-gpu=1",
    ],
)
def test_each_rank_gets_a_gpu_of_its_own_that_it_can_open(on_node, request_, line):
    output, ranks = batch(on_node, f"-N2 {request_}", line)
    assert len({(host, gpu) for host, gpu, _ in ranks}) == len(ranks) == 4, output
    assert "can open only" not in output


@pytest.mark.parametrize(
    "request_", ["--ntasks-per-node=2 --cpus-per-task=2 --gpus-per-task=1", "--gres=gpu:2 --cpus-per-gpu=2"]
)
def test_each_rank_gets_its_share_of_the_cores(on_node, request_):
    output, ranks = batch(on_node, f"-N2 {request_}", "/run/rsrun")
    assert [cores for _, _, cores in ranks] == ["0,1", "2,3"] * 2, output


@pytest.mark.parametrize(
    "request_",
    ["--exclusive --ntasks-per-node=2 --gpus-per-task=1", "-n4 --ntasks-per-gpu=1", "--gpus=4 --ntasks-per-node=2"],
)
def test_requests_whose_gpus_slurm_does_not_spread_evenly(on_node, request_):
    output, ranks = batch(on_node, f"-N2 {request_}", "/run/rsrun")
    assert len({(host, gpu) for host, gpu, _ in ranks}) == len(ranks) == 4, output


def test_under_srun_a_node_with_more_tasks_than_gpus_is_reported(on_node):
    output, _ = batch(on_node, "-N2 --gpus=4 --ntasks-per-node=2", "srun /run/rsrun")
    assert "rsrun: on node2, 2 ranks can open only 1 GPU" in output


def test_tasks_on_one_gpu_are_reported(on_node):
    output, _ = batch(on_node, "-N2 --ntasks-per-node=2 --gres=gpu:1", "srun /run/rsrun")
    assert "rsrun: on node[1-2], 2 ranks can open only 1 GPU" in output


def test_a_node_that_lacks_the_binary_is_sent_it(on_node):
    on_node("node1", "cp rsrun only-here")
    output, ranks = batch(on_node, "-N2 --gres=gpu:1", "/run/only-here")
    assert [host for host, _, _ in ranks] == ["node1", "node2"], output
