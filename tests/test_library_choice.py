"""Which library serves NCCL calls on which machine. The driver and NVIDIA's library are mocks."""

import json
import re
import shutil
import subprocess
import sys

import pytest
from harness import PROGRAMS, ROOT, RSRUN, rsrun, run

MOCK = PROGRAMS / "mock_gpu"
# The mock runs only the kernels that wait for their peers themselves.
SHARING = {"flags": ["--share-gpus"], "CUDA_VISIBLE_DEVICES": "0", "RSRUN_GPU_WAIT": "kernel"}


@pytest.fixture(scope="module")
def mocks(tmp_path_factory):
    directory = tmp_path_factory.mktemp("mocks")
    for arguments in [
        ["-o", "libcuda.so", "-Wl,-soname,libcuda.so", MOCK / "driver.c"],
        ["-o", "libnccl.so.2", "-Wl,-soname,libnccl.so.2", MOCK / "nccl.c", "./libcuda.so"],
    ]:
        subprocess.run(["cc", "-shared", "-fPIC", *arguments], cwd=directory, check=True)
    (directory / "libnvidia-ml.so.1").symlink_to("libcuda.so")
    return directory


class Machine:
    def __init__(self, mocks, directory):
        self.table, self.log = directory / "tuning.json", directory / "log"
        self.env = {"LD_LIBRARY_PATH": mocks, "RSRUN_NCCL_LIBRARY": mocks / "libnccl.so.2", "HOME": directory}
        self.env |= {"RSRUN_TUNING": self.table, "MOCK_LOG": self.log, "MOCK_MACHINE": "nvswitch"}

    def launch(self, *arguments, ranks=2, code=0, **env):
        self.log.write_text("")
        return rsrun(*arguments[:-1], f"--nproc-per-node={ranks}", *arguments[-1], env=self.env | env, code=code)

    def tune(self, **options):
        # So that it does not start a Python with PyTorch to look for NVIDIA's library.
        return self.launch("tune", ["--max-mib=1"], PYTHON_EXEC="true", **options)

    def run(self, *case, flags=(), **options):
        """What the ranks have said, once each."""
        result = self.launch(*flags, [MOCK / "client.py", *case], **options)
        self.stderr = result.stderr
        return list(dict.fromkeys(result.stdout.splitlines()))

    def events(self):
        return [tuple(line.split()) for line in self.log.read_text().splitlines()]

    def pass_tuning(self, ranks=2):
        """The mocks cannot pass, so this takes the record of a failure. Our all-reduce wins from 1 to 4 KiB."""
        self.tune(ranks=ranks, MOCK_MACHINE="nvswitch garbling", code=1)
        table = json.loads(self.table.read_text())
        times = [(size, {"rsrun_us": ours, "nccl_us": 10}) for size, ours in [(4, 20), (1024, 5), (4096, 5)]]
        timings = [{"bytes": size, **each, "beside_compute": each} for size, each in times]
        table["setups"][-1] |= {"failure": None, "collectives": {"all_reduce": timings, "send_recv": timings}}
        self.table.write_text(json.dumps(table))


@pytest.fixture
def machine(mocks, tmp_path):
    return Machine(mocks, tmp_path)


@pytest.fixture
def tuned(machine):
    machine.pass_tuning()
    return machine


def on_nccl(reason):
    return ["nccl", f"served by NCCL 2.32.3: {reason}"]


ON_OURS = ["rsrun", "served by rsrun and NCCL 2.32.3: rsrun tune's record applies"]


def test_without_a_record_nvidias_library_serves_and_no_peers_memory_is_touched(machine):
    assert machine.run("plain") == on_nccl("rsrun tune has made no record")
    assert {what for _, what, _ in machine.events()} <= {"cuInit", "ncclAllReduce", "rsrun_mark"}


def test_making_an_id_leaves_cuda_uninitialised_for_a_fork(tuned):
    tuned.run("only_id")
    assert tuned.events() == []


def test_a_record_gives_our_kernels_only_the_single_collectives_that_they_won(tuned):
    assert tuned.run("kinds")[:-1] == [
        "sizes nccl rsrun rsrun rsrun nccl",
        "integers nccl",
        "group of 256 rsrun",
        "group of 256 256 nccl nccl",
        "group of 1 256 nccl nccl",
        "group of 256 1 nccl nccl",
        "messages nccl",
        "with a window nccl",
    ]
    forwarded = [int(count) for rank, what, count in tuned.events() if (rank, what) == ("0", "ncclAllReduce")]
    assert forwarded == [1, 1025, 256, 256, 256, 1, 256, 256, 1, 256]
    assert {domain for _, what, domain in tuned.events() if what == "rsrun_small"} == {"1"}


@pytest.mark.parametrize(
    ("name", "reason"),
    [
        ("pcie", "the GPUs of ranks 0 and 1 have only PCIe"),
        ("two-socket", "the GPUs of ranks 0 and 2 have only PCIe, across CPU sockets"),
        ("partly", "the GPUs of ranks 0 and 2 have no peer access"),
        ("mig", "the GPUs of ranks 0 and 1 have no peer access, because of MIG"),
    ],
)
def test_a_machine_without_nvlink_between_all_pairs_is_neither_tuned_nor_given_anothers_record(machine, name, reason):
    machine.pass_tuning(ranks=4)
    assert machine.run("plain", ranks=4) == ON_OURS
    assert machine.run("plain", ranks=4, MOCK_MACHINE=name) == on_nccl(reason)
    assert not any(what == "open" for _, what, _ in machine.events())
    assert f"to NVIDIA's library, because {reason}." in machine.tune(ranks=4, MOCK_MACHINE=name).stdout
    assert not any(what == "open" for _, what, _ in machine.events())
    assert machine.run("plain", ranks=4) == ON_OURS


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"MOCK_DRIVER": "590.2"}, "is for driver 580.1, not for driver 590.2"),
        ({"MOCK_NCCL": "22809"}, "is for NCCL 2.32.3, not for NCCL 2.28.9"),
        ({"MOCK_MACHINE": "nvswitch degraded"}, "18 NVLinks to a switch, not for 1 pair with 17 NVLinks to a switch"),
        ({"MOCK_MACHINE": "partly"}, "not for 1 pair with 18 NVLinks and no switch"),
        ({"NCCL_MAX_CTAS": 4}, "is for MPS, not for NCCL_MAX_CTAS=4, MPS"),
        ({"ranks": 3}, "has no record for 3 ranks on 1 node with Mock GPU"),
    ],
)
def test_a_record_holds_only_for_like_machines(tuned, change, reason):
    who, server = tuned.run("plain", **change)
    assert who == "nccl" and server.endswith(reason), server


def test_a_record_holds_for_other_gpus_of_the_machine_but_not_for_other_kernels(tuned):
    assert tuned.run("plain", CUDA_VISIBLE_DEVICES="3,2") == ON_OURS
    tuned.table.write_text(re.sub(r"build \w+", "build old", tuned.table.read_text()))
    assert "record is for build old of rsrun's library, not for build" in tuned.run("plain")[1]


def test_a_record_covers_the_parts_of_a_larger_communicator(tuned):
    assert tuned.run("split", ranks=4) == ["nccl rsrun", ON_OURS[1]]


@pytest.mark.parametrize(
    ("fault", "failure"),
    [("garbling", "the test of the links failed: wrong data came from rank"), ("crashing", "signal: 11")],
)
def test_a_failure_in_tune_is_remembered_and_explained(machine, fault, failure):
    assert failure in machine.tune(MOCK_MACHINE=f"nvswitch {fault}", code=1).stderr
    who, server = machine.run("plain", MOCK_MACHINE=f"nvswitch {fault}")
    assert who == "nccl" and re.search(f"tune failed here: rank . failed to connect the GPUs: .*{failure}", server)
    assert not any(what == "open" for _, what, _ in machine.events())


@pytest.mark.parametrize(
    ("fault", "reason"), [("garbling", "wrong data came from rank"), ("refusing", "no access to each other's memory")]
)
def test_a_broken_node_among_tuned_ones_is_tried_once_and_left_to_nvidias_library(tuned, fault, reason):
    who, server = tuned.run("twice", MOCK_MACHINE=f"nvswitch {fault}")
    assert who == "nccl nccl" and reason in server
    assert tuned.stderr.count("NVIDIA's library serves a communicator") == 1


def test_a_setting_that_we_do_not_honour_goes_to_nvidias_library(tuned, tmp_path):
    harmless = {"NCCL_DEBUG": "WARN", "NCCL_VERSION": "2.1", "NCCL_IB_HCA": "mlx5", "NCCL_ALGO": ""}
    assert tuned.run("plain", **harmless) == ON_OURS
    for name in "NCCL_P2P_LEVEL", "NCCL_NET", "NCCL_ALGO", "NCCL_TUNER_PLUGIN", "NCCL_FROM_THE_FUTURE":
        assert tuned.run("plain", **{name: 1}) == on_nccl(f"{name} is set, and only NVIDIA's library honours it")
    assert "launchOrderImplicit is set" in tuned.run("configured", 96)[1]
    assert "does not block" in tuned.run("configured", 16)[1]
    (tmp_path / ".nccl.conf").write_text("\ufeff NCCL_P2P_DISABLE = 1\r\n# NCCL_ALGO=Ring\r\n")
    assert tuned.run("plain") == on_nccl("NCCL_P2P_DISABLE turns peer access off")
    (tmp_path / "other.conf").write_text("NCCL_PROTO=LL")
    assert "NCCL_PROTO is set" in tuned.run("plain", NCCL_CONF_FILE=tmp_path / "other.conf")[1]


def test_a_setting_on_one_rank_moves_all(tuned):
    script = f'[ $RANK = 1 ] && export NCCL_ALGO=Tree; exec "{sys.executable}" "{MOCK}/client.py" plain'
    assert tuned.launch("--no-python", ["sh", "-c", script]).stdout.count("NCCL_ALGO is set") == 2


def test_where_ours_serves_alone_an_ignored_setting_is_named_once(machine):
    assert machine.run("twice", flags=["--comm=bundled"], NCCL_ALGO="Tree") == ["rsrun rsrun", "served by rsrun"]
    assert machine.stderr.count("ignores NCCL_ALGO") == 1


def test_ours_serves_alone_without_a_gpu_or_without_nvidias_library(machine):
    assert machine.run("plain", MOCK_MACHINE="empty") == ["rsrun", "served by rsrun"]
    assert machine.run("plain", RSRUN_NCCL_LIBRARY="/missing") == ["rsrun", "served by rsrun"]


def test_ranks_that_share_a_gpu_on_purpose_get_our_kernels(machine):
    assert machine.run("plain", **SHARING) == ["rsrun", "served by rsrun"]
    assert machine.run("plain", **SHARING, NCCL_MULTI_RANK_GPU_ENABLE=1) == ["rsrun", "served by rsrun"]
    enough_gpus = SHARING | {"CUDA_VISIBLE_DEVICES": "0,1"}
    assert machine.run("plain", **enough_gpus) == on_nccl(
        "rsrun tune has no record for 2 ranks on 1 node with Mock GPU"
    )


@pytest.mark.parametrize("comm", ["auto", "bundled"])
def test_ranks_that_share_a_gpu_by_mistake_are_refused_by_name(machine, comm):
    machine.run("plain", flags=[f"--comm={comm}"], ranks=3, CUDA_VISIBLE_DEVICES="0,1,0", code=1)
    assert "returned 5: rsrun: ranks 0 and 2 are on the same GPU" in machine.stderr


@pytest.mark.parametrize("outsider", [[], [RSRUN, "--no-python"]], ids=["plain", "another job"])
@pytest.mark.parametrize("situation", ["no record", "record", "shared GPU"])
def test_an_id_works_in_a_process_outside_the_job(machine, situation, outsider):
    if situation == "record":
        machine.pass_tuning()
    assert "nccl" in machine.run("with_outsider", *outsider, **SHARING if situation == "shared GPU" else {})
    assert [what for _, what, _ in machine.events()].count("ncclAllReduce") == 2


def test_a_handle_works_in_nvidias_library_and_a_query_needs_no_peer(machine):
    def answers(**options):
        return sorted(line for line in machine.run("handle", **options) if not line.startswith("served by"))

    assert answers() == answers(**SHARING, NCCL_MULTI_RANK_GPU_ENABLE=1) == ["by path 0 2", "ranks 2"]
    assert answers(**SHARING | {"CUDA_VISIBLE_DEVICES": "0,1"}) == ["by path 0 2", "ranks 2"]
    # NVIDIA's library cannot have this communicator, and says so without a crash.
    assert answers(**SHARING) == ["by path 4 0", "ranks 2"]
    machine.pass_tuning()
    assert answers() == ["by path 0 2", "ranks 2"]


@pytest.mark.parametrize("case", ["destroyed", "deregistered"])
def test_memory_is_freed_only_after_the_peers_have_closed_it(machine, case):
    machine.run(case, flags=["--comm=bundled"])
    mapped, freed_after_use = {}, 0
    for _, what, memory in machine.events():
        if what in ("open", "close"):
            mapped[memory] = what == "open"
        elif what == "free" and memory in mapped:
            assert not mapped[memory]
            freed_after_use += 1
    assert freed_after_use == {"destroyed": 2, "deregistered": 1}[case]


def test_peers_map_an_ordinary_buffer_until_it_is_freed_or_memory_is_short(machine):
    said = machine.run("ordinary_buffers", flags=["--comm=bundled"])
    assert said == ["a new buffer is offered by 0.0", "with memory full it is offered by 0.0", "served by rsrun"]


def test_a_table_of_version_1_keeps_its_timings_and_proves_nothing(machine):
    shutil.copy(released := ROOT / "tests/samples/tuning-v1.json", machine.table)
    assert "timings are from an earlier rsrun, which proved nothing; run it again" in machine.run("plain")[1]
    machine.tune(MOCK_MACHINE="pcie")
    table = json.loads(machine.table.read_text())
    assert (table["version"], table["setups"][:-1]) == (2, json.loads(released.read_text())["setups"])


def test_a_table_that_cannot_be_read_is_reported_and_left_alone(machine):
    machine.table.write_text('{"version": 99}')
    assert machine.run("plain")[0] == "nccl"
    assert f"ignoring the tuning table {machine.table}: its format is version 99" in machine.stderr
    assert "its format is version 99" in machine.tune(code=1).stderr
    assert machine.table.read_text() == '{"version": 99}'


@pytest.mark.parametrize("flags", [[], ["--share-gpus"]])
def test_the_real_nccl_of_a_one_node_job_can_be_reached_from_another_host(cluster, mocks, flags):
    source = """
import socket, struct, subprocess, torch
address = torch.cuda.nccl.unique_id()[10:16]
print(place := (socket.inet_ntoa(address[2:]), *struct.unpack(">H", address[:2])), flush=True)
subprocess.run(["ssh", "node2", "bash", "-c", "'</dev/tcp/%s/%d'" % place], check=True)
"""
    # PyTorch loads the driver by another name, and so sees no GPU.
    env = {"LD_LIBRARY_PATH": mocks, "CUDA_VISIBLE_DEVICES": "0"}
    result = run(*cluster.on("node1"), RSRUN, *flags, "--no-python", sys.executable, "-c", source, env=env)
    assert result.stdout.startswith("('10.78.0.1', ")
