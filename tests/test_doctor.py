"""`rsrun doctor` on the test cluster, sound and damaged."""

import os
import re
import sys

import pytest
from harness import PYTHONS, RSRUN, rsrun, run, slow

SHIFTED_CLOCK = """
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>
int clock_gettime(clockid_t clock, struct timespec *now) {
  int outcome = syscall(SYS_clock_gettime, clock, now);
  now->tv_sec += clock == CLOCK_REALTIME ? 90 : 0;
  return outcome;
}
"""


@pytest.fixture
def bare_python(tmp_path):
    """Saves the import of torch where that is not the subject."""
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare")
    return tmp_path / "bare/bin/python"


def lines_of(report):
    return [" ".join(line.split()) for line in report.splitlines()]


def doctor(cluster, code, python, *options, **on_node):
    """Runs it with one task on each node. `on_node` holds shell commands that come first there."""
    cases = "".join(f"{node}) {script};; " for node, script in on_node.items())
    task = f'case $(hostname) in {cases}esac; exec {RSRUN} doctor "$@"'
    srun = [*cluster.on("login"), "srun", "-N3", "--quiet", "bash", "-c", task, "task", *options]
    return lines_of(run(*srun, code=code, env={"PYTHON_EXEC": python}).stdout)


def test_a_sound_allocation(cluster):
    result = run(*cluster.salloc("-N2"), RSRUN, "doctor", "--nproc-per-node=2")
    report = lines_of(result.stdout)
    checks = "network bandwidth MTU names clocks /dev/shm limits GPUs software settings all-reduce".split()
    assert [line.split()[:2] for line in report[:-2]] == [["ok", check] for check in checks], result.stdout
    assert re.fullmatch(
        r"ok software Python 3\S+, torch 2\.16\S+, NCCL 2\S+ from /\S+/nvidia/nccl/lib/libnccl.so.2", report[8]
    )
    assert report[10].startswith("ok all-reduce right on 4 ranks")
    assert len(result.stderr.splitlines()) == 1


def test_no_module_of_the_working_directory_runs(bare_python, tmp_path):
    (tmp_path / "platform.py").write_text("open('ran', 'w')")
    rsrun("doctor", env={"PYTHON_EXEC": bare_python}, cwd=tmp_path)
    assert not (tmp_path / "ran").exists()


def test_harmful_settings_are_explained_and_are_no_fault(bare_python, tmp_path):
    run("cc", "-shared", "-x", "c", "/dev/null", "-o", tmp_path / "libnccl.so.2")
    (tmp_path / "nccl.conf").write_text("NCCL_P2P_DISABLE=1\n")
    env = {"LD_PRELOAD": tmp_path / "libnccl.so.2", "NCCL_CONF_FILE": tmp_path / "nccl.conf", "NCCL_BLOCKING_WAIT": 1}
    report = rsrun("doctor", env={**env, "PYTHON_EXEC": bare_python}).stdout
    for words in f"LD_PRELOAD puts {tmp_path}", "NCCL_P2P_DISABLE=1 keeps", "NCCL_BLOCKING_WAIT has been replaced":
        assert re.search(f"warning +settings .*{re.escape(words)}", report), report


def test_a_fault_ends_with_one_line_and_code_1(tmp_path):
    result = rsrun("doctor", code=1, env={"PYTHON_EXEC": "/no/python", "CUDA_VISIBLE_DEVICES": "0"})
    assert re.search("FAULT +software .*cannot run /no/python", result.stdout)
    assert re.search("FAULT +GPUs .*lists GPUs, but no driver is loaded", result.stdout)
    assert result.stderr.splitlines()[1:] == ["error: the doctor has found a fault"]
    assert os.listdir(os.environ["TMPDIR"]) == []


def test_each_damaged_node_is_named(scratch_cluster, bare_python, tmp_path):
    run("cc", "-shared", "-fPIC", "-x", "c", "-", "-o", tmp_path / "clock.so", input=SHIFTED_CLOCK)
    scratch_cluster.control("hosts", "node1", "loopback")
    scratch_cluster.change(["node2"], "tc qdisc add dev ib0 root tbf rate 40mbit burst 256k latency 50ms")
    scratch_cluster.change(["node3"], "ip link set ib0 mtu 1500; mount -o remount,size=64m /dev/shm")
    on_node = {
        "node1": f"ulimit -n 256; export PYTHON_EXEC={PYTHONS['2.1']}",
        "node2": "export NCCL_PROTO=Simple",
        "node3": f"export LD_PRELOAD={tmp_path}/clock.so",
    }
    report = doctor(scratch_cluster, 1, bare_python, "--interface=ib0", **on_node)
    for pattern in [
        r"FAULT bandwidth from node2: 0\.0\d Gbit/s, where .* is usual",
        r"FAULT MTU 1500 on node3, but 9000 on node\[1-2\]",
        r"warning names node1: its own name resolves to 127\.0\.1\.1",
        r"warning clocks node3 is (89|90) s ahead of the others",
        r"FAULT /dev/shm node3: only 6\d MiB free",
        r"warning limits node1: ulimit -n is 256; .*",
        r"FAULT software torch 2\.1\.2\S* on node1, but no torch on node\[2-3\]",
        r"FAULT settings NCCL_PROTO is Simple on node2, but unset on node\[1,3\]",
        r"ok all-reduce right on 3 ranks, .*",
    ]:
        assert any(re.fullmatch(pattern, line) for line in report), (pattern, report)


@pytest.mark.parametrize(
    ("change", "finding"),
    [
        ("echo 1: DOWN >mlx5_1/ports/1/state", "FAULT RDMA node2: mlx5_1:1 is DOWN, but is active on other nodes"),
        (
            "echo 100 Gb >mlx5_1/ports/1/rate",
            "warning RDMA 1 x 100 Gb and 1 x 400 Gb on node2, but 2 x 400 Gb on node[1,3]",
        ),
    ],
)
def test_a_port_that_differs_from_the_other_nodes_is_named(scratch_cluster, bare_python, change, finding):
    port = "port() { mkdir -p $1/ports/1; echo $2 >$1/ports/1/state; echo 400 Gb >$1/ports/1/rate; }"
    ports = "port mlx5_0 '4: ACTIVE'; port mlx5_1 '4: ACTIVE'; port mlx5_2 '1: DOWN'"
    sysfs = "mount -t tmpfs none /sys/class; mkdir /sys/class/infiniband; cd /sys/class/infiniband"
    scratch_cluster.change(["node1", "node2", "node3"], f"{sysfs}; {port}; {ports}")
    scratch_cluster.change(["node2"], f"cd /sys/class/infiniband; {change}")
    report = doctor(scratch_cluster, None, bare_python)
    assert [line.replace("\N{MULTIPLICATION SIGN}", "x") for line in report if " RDMA " in line[:14]] == [finding]


@pytest.mark.parametrize(("build", "device"), [("xpu='2025'", "xpu"), ("hip='7.0'", "cuda")])
def test_torch_is_tried_on_the_gpus_that_it_was_built_for(build, device, tmp_path):
    (tmp_path / "torch.py").write_text(
        "from types import SimpleNamespace\n"
        f"__version__, _C, version = '2', None, SimpleNamespace({build})\n"
        "def ones(count, device): raise OSError(device)"
    )
    source = "from _rsrun.checkup import describe; describe()"
    assert f'"cuda_trouble": "{device}"' in rsrun("--no-python", sys.executable, "-c", source, cwd=tmp_path).stdout


def test_a_pair_that_cannot_connect(scratch_cluster, bare_python):
    chain = "add table inet t; add chain inet t in { type filter hook input priority 0; }"
    scratch_cluster.change(["node2"], f"nft '{chain}; add rule inet t in ip saddr 10.78.0.3 tcp flags == syn drop'")
    report = doctor(scratch_cluster, 1, bare_python, "--interface=ib0")
    assert re.fullmatch(r"FAULT network node3 cannot reach node2: 10\.78\.0\.2:\d+ does not answer, .*", report[0])
    assert "warning all-reduce not tried, because of the network" in report


@slow
def test_a_switch_that_drops_large_packets(scratch_cluster, bare_python):
    scratch_cluster.change(["node1", "node2", "node3"], "ip link set ib0 gso_max_segs 1")
    scratch_cluster.change(["switch"], "ip link set node3-ib0 mtu 1500")
    report = doctor(scratch_cluster, 1, bare_python, "--interface=ib0")
    assert "FAULT bandwidth from node3: connections open, but large packets do not arrive" in report
