"""Faults of GPUs and ports reach the report that they explain. NVML is a mock, and sysfs is made up."""

import json
import socket
import subprocess

import pytest
from harness import PROGRAMS, RSRUN, lines, read_until, rsrun, run, screen_of, shell, started, wait_until
from pages import excerpt

HERE = socket.gethostname()
# For a rank's script. `gpu N NAME VALUE` changes a reading, once rsrun has taken the first.
SET_UP = """
gpu() { until [ -e $MOCK_HEALTH/$(hostname).$1.read ]; do sleep 0.02; done; echo $3 >$MOCK_HEALTH/$(hostname).$1.$2; }
"""
QUICK = "--wait-notice=0.4"


@pytest.fixture(scope="module")
def nvml(tmp_path_factory):
    directory = tmp_path_factory.mktemp("nvml")
    library = directory / "libnvidia-ml.so.1"
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, PROGRAMS / "mock_gpu/health.c"], check=True)
    return directory


@pytest.fixture
def env(nvml, tmp_path):
    return {"LD_LIBRARY_PATH": nvml, "MOCK_HEALTH": tmp_path, "CUDA_VISIBLE_DEVICES": "0,1"}


def verdict_after(script, env):
    return screen_of(rsrun(QUICK, *shell(f"{SET_UP}{script}; exit 1"), env=env, code=1).stderr)


@pytest.mark.parametrize(
    ("script", "finding"),
    [
        ("gpu 1 xid 79; gpu 1 lost 1", "reports Xid 79: it has fallen off the bus"),
        ("gpu 1 lost 1", "no longer answers its driver"),
        ("gpu 1 ecc 1", "has had an ECC error that could not be corrected"),
        ("gpu 1 links_down 6", "has lost NVLink 1-2"),
    ],
)
def test_a_failure_gets_the_fault_of_its_gpu(script, finding, env):
    found = [line for line in verdict_after(script, env).splitlines() if "GPU" in line]
    assert found == [f"  On {HERE}, GPU 1 (0000:1c:00.0) {finding}."]


@pytest.mark.parametrize("script", ["gpu 0 xid 31; gpu 1 xid 13; gpu 1 throttle 64", "gpu 0 hangs 1"])
def test_an_illegal_access_blames_no_gpu_and_a_driver_that_hangs_holds_nothing_up(script, env, tmp_path):
    try:
        assert "GPU" not in verdict_after(script, env)
    finally:
        (tmp_path / f"{HERE}.0.hangs").unlink(missing_ok=True)


def test_another_jobs_gpu_is_not_read(env):
    script = f"gpu 0 xid 94; echo 79 >$MOCK_HEALTH/{HERE}.1.xid"
    verdict = verdict_after(script, env | {"CUDA_VISIBLE_DEVICES": "GPU-abc0"})
    assert "GPU 0 (0000:1b:00.0) reports Xid 94" in verdict
    assert "GPU 1" not in verdict


@pytest.mark.usefixtures("namespaces")
@pytest.mark.parametrize(
    ("change", "finding"),
    [("echo 1: DOWN >state", "has gone down"), ("echo 4 >counters/link_downed", "has lost its link for a moment")],
)
def test_a_failure_gets_the_fault_of_a_port(change, finding, env):
    port = "/sys/class/infiniband/mlx5_0/ports/1"
    sysfs = f"mount -t tmpfs none /sys/class; mkdir -p {port}/counters; cd {port}"
    healthy = "echo 4: ACTIVE >state; echo 3 >counters/link_downed"
    before = ["unshare", "--mount", "sh", "-ec", f'{sysfs}; {healthy}; exec "$@"', "sh"]
    program = shell(f"{SET_UP}gpu 0 xid 0; {change}; exit 1")
    assert f"  On {HERE}, port mlx5_0:1 {finding}.\n" in run(*before, RSRUN, QUICK, *program, env=env, code=1).stderr


def test_a_node_with_a_broken_gpu_is_left_out_after_one_failure(cluster, env):
    first_attempt = "if [ $(hostname) = node2 ]; then gpu 0 xid 79; exit 1; fi; exec sleep 100"
    program = shell(f"{SET_UP}[ $TORCHELASTIC_RESTART_COUNT = 1 ] && exec hostname; {first_attempt}")
    flags = [QUICK, "--nnodes=2:3", "--max-restarts=1", "--nproc-per-node=1"]
    flags += [f"--env={name}={value}" for name, value in env.items()]
    result = run(*cluster.salloc("-N3"), RSRUN, *flags, *program)
    assert lines(result.stdout) == ["node1", "node3"]
    assert rsrun("jobs", "--nodes").stdout.endswith("\n--exclude='node2'\n")
    assert excerpt("docs/hangs.md", "  On node2, GPU") in result.stderr


def test_the_status_has_the_use_of_each_ranks_gpu(env):
    program = shell("echo $$ >$MOCK_HEALTH/$(hostname).$RANK.pid; exec sleep 100")
    with started(RSRUN, "--nproc-per-node=2", *program, env=env) as job:
        wait_until(lambda: "92%, 3.0 GiB" in rsrun("status", job.pid, code=None).stdout, "the GPUs have been read")
        ranks = json.loads(rsrun("status", job.pid, "--json").stdout)["ranks"]
    assert [rank["gpu"] for rank in ranks] == [
        {"index": gpu, "busy_percent": 91 + gpu, "bytes": 3 << 30} for gpu in (0, 1)
    ]


def test_a_straggler_gets_the_throttling_of_its_gpu(env, tmp_path):
    (tmp_path / f"{HERE}.1.throttle").write_text("64")
    program = [PROGRAMS / "uneven_steps.py", "--steps=9999", "--late-rank=1", "--delay=0.3"]
    flags = ["--nproc-per-node=2", "--comm=bundled", "--preload=torch", "--wait-notice=1"]
    with started(RSRUN, *flags, *program, env=env) as job:
        read_until(job.stderr, "rsrun: 2 ranks")
        finding = f"; on {HERE}, GPU 1 (0000:1c:00.0) is throttled because it is too hot\n"
        wait_until(lambda: finding in rsrun("status", job.pid).stdout, "the status names the GPU")
