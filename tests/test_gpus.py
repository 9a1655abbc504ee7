"""Which GPU each rank gets, under each way of asking for them and for each maker. No GPU is needed."""

import shlex
import sys

import pytest
from harness import PROGRAMS, RSRUN, dry_run, lines, rsrun, run, shell

SHOW = shell("echo $RANK:$LOCAL_RANK")
MPIEXEC = ["mpiexec.mpich", "-hosts", "node1", "-n"]


@pytest.mark.parametrize(
    ("request_", "asked"),
    [
        ("SLURM_GPUS_PER_TASK=a100:1", "--gpus-per-node=a100:2"),
        ("SLURM_TRES_PER_TASK=gres/gpu=1", "--gpus-per-node=2"),
        ("SLURM_TRES_PER_TASK=gres/gpu:1", "--gpus-per-node=2"),
        ("SLURM_TRES_PER_TASK=cpu=8,gres/gpu:a100=2,gres/nic=1", "--gpus-per-node=a100:4"),
        ("SLURM_TRES_PER_TASK=cpu=8,gres/gpumem=1000", None),
    ],
)
def test_the_step_asks_for_the_gpus_of_all_tasks(request_, asked, tmp_path):
    (tmp_path / "srun").write_text(f'#!/bin/bash\necho "$@" >{tmp_path}/options; env >{tmp_path}/variables\n')
    (tmp_path / "srun").chmod(0o755)
    name, value = request_.split("=", 1)
    job = {"SLURM_JOB_ID": 1, "SLURM_JOB_NODELIST": "a,b", "SLURM_NTASKS": 4, "SLURM_TASKS_PER_NODE": "2(x2)"}
    rsrun(*SHOW, env={**job, name: value, "SLURM_NTASKS_PER_TRES": 1, "PATH": f"{tmp_path}:/usr/bin:/bin"}, code=1)
    options = (tmp_path / "options").read_text().split()
    assert [option for option in options if option.startswith("--gpus")] == [asked] * bool(asked)
    assert not {name, "SLURM_NTASKS_PER_TRES"} & {
        line.split("=")[0] for line in lines((tmp_path / "variables").read_text())
    }


def tasks_that_see(cluster, variable, lists):
    """Starts a task for each list, as a launcher does that binds GPUs."""
    wrapper = f'lists=({" ".join(lists)}); {variable}=${{lists[$PMI_RANK]}} exec "$@"'
    result = run(*cluster.on("node1"), *MPIEXEC, len(lists), "bash", "-c", wrapper, "bash", RSRUN, *SHOW)
    return [line.split(":")[1] for line in lines(result.stdout)], result.stderr


@pytest.mark.parametrize(
    ("variable", "lists", "local_ranks"),
    [
        ("CUDA_VISIBLE_DEVICES", "0,1,2 0,1,2 0,1,2", "0 1 2"),
        ("CUDA_VISIBLE_DEVICES", "0,1 0,1 2,3 2,3", "0 1 0 1"),
        # Slurm deals tasks to the sockets in turn, and --gpu-bind=closest shows each its socket's GPUs.
        ("CUDA_VISIBLE_DEVICES", "0,1 2,3 0,1 2,3", "0 0 1 1"),
        ("CUDA_VISIBLE_DEVICES", "MIG-aa MIG-bb", "0 0"),
        ("ROCR_VISIBLE_DEVICES", "0 1 2", "0 0 0"),
        ("HIP_VISIBLE_DEVICES", "4 5", "0 0"),
        ("ZE_AFFINITY_MASK", "0.0 0.1", "0 0"),
    ],
)
def test_local_rank_is_an_index_among_the_gpus_that_a_task_sees(cluster, variable, lists, local_ranks):
    found, said = tasks_that_see(cluster, variable, lists.split())
    assert (found, len(said.splitlines())) == (local_ranks.split(), 1), said


def test_tasks_on_one_gpu_are_reported(cluster):
    _, said = tasks_that_see(cluster, "CUDA_VISIBLE_DEVICES", ["0", "1", "1"])
    assert "rsrun: on node1, 2 ranks can open only 1 GPU (CUDA_VISIBLE_DEVICES=1)\n" in said


@pytest.mark.parametrize("launcher", [[], ["srun"]], ids=["alone", "under srun"])
def test_a_shortage_on_many_nodes_gets_one_message_with_its_settings(cluster, launcher):
    said = run(*cluster.salloc("-N3", "--ntasks-per-node=3", "--gres=gpu:2"), *launcher, RSRUN, *SHOW).stderr
    (report,) = [line for line in said.splitlines() if "can open only" in line]
    assert report.startswith("rsrun: on node[1-3], 3 ranks can open only 2 GPUs (CUDA_VISIBLE_DEVICES=0,1, ")
    assert "SLURM_NTASKS_PER_NODE=3" in report


def test_gpus_that_are_not_bound_to_tasks_are_told_apart(cluster):
    srun = ["srun", "-N1", "-n2", "--gpus-per-task=1", "--gpu-bind=none"]
    assert lines(run(*cluster.on("login"), *srun, RSRUN, *SHOW).stdout) == ["0:0", "1:1"]


def test_several_tasks_for_each_gpu(cluster):
    result = run(*cluster.salloc("-N1", "--gpus=2", "-n4", "--ntasks-per-gpu=2"), RSRUN, *SHOW)
    assert lines(result.stdout) == ["0:0", "1:0", "2:1", "3:1"]


@pytest.mark.parametrize(
    ("flags", "env"), [(["--share-gpus"], {"CUDA_VISIBLE_DEVICES": "0"}), ([], {"CUDA_VISIBLE_DEVICES": ""})]
)
def test_a_job_that_shares_on_purpose_or_has_no_gpus_gets_no_report(flags, env):
    assert len(rsrun("--nproc-per-node=2", *flags, *SHOW, env=env).stderr.splitlines()) == 1


def on_machine(files, *arguments, **options):
    """Runs rsrun where /sys and /dev/dri hold only these files."""
    made = (f"mkdir -p $(dirname {path}) && printf %s {shlex.quote(text)} >{path}" for path, text in files.items())
    own_devices = (
        "mount -t tmpfs none /mnt && touch /mnt/null && mount --bind /dev/null /mnt/null && mount --move /mnt /dev"
    )
    script = " && ".join(["mount -t tmpfs none /sys", own_devices, *made, 'exec "$@"'])
    return run("unshare", "--mount", "sh", "-c", script, "sh", RSRUN, *arguments, **options)


def amd_machine():
    """A CPU and three GPUs, of which a cgroup has fenced off the second. Each is beside another NUMA node."""
    files = {"/sys/class/kfd/kfd/topology/nodes/0/properties": "simd_count 0\ndrm_render_minor 0\n"}
    for gpu in range(3):
        properties = f"simd_count 440\nlocation_id {(gpu + 1) << 8}\ndomain 0\ndrm_render_minor {128 + gpu}\n"
        files[f"/sys/class/kfd/kfd/topology/nodes/{gpu + 1}/properties"] = properties
    for gpu, node in (0, 1), (2, 0):
        files[f"/dev/dri/renderD{128 + gpu}"] = ""
        files[f"/sys/bus/pci/devices/0000:0{gpu + 1}:00.0/numa_node"] = str(node)
        files[f"/sys/devices/system/node/node{node}/cpulist"] = str(node)
    return files


@pytest.mark.usefixtures("namespaces")
@pytest.mark.parametrize(
    ("env", "cpus"),
    [
        ({}, ["0 1", "1 0"]),
        ({"ROCR_VISIBLE_DEVICES": "1"}, ["0 0"]),
        ({"ROCR_VISIBLE_DEVICES": "1,0", "HIP_VISIBLE_DEVICES": "1"}, ["0 1"]),
    ],
)
def test_amds_gpus_are_counted_and_located_without_torch(env, cpus):
    program = shell("echo $RANK $(taskset -pc $$ | cut -d: -f2)")
    flags = ["--nproc-per-node=gpu", "--numa-binding=node"]
    assert lines(on_machine(amd_machine(), *flags, *program, env=env | {"PYTHON_EXEC": "/none"}).stdout) == cpus


@pytest.fixture
def fake_torch(tmp_path):
    """The variables under which torch finds 3 devices of Intel's or of a plug-in's."""
    (tmp_path / "torch.py").write_text(
        "from types import SimpleNamespace\n"
        "cuda = xpu = accelerator = SimpleNamespace(device_count=lambda: 3, is_available=lambda: True)"
    )
    return {"PYTHONPATH": tmp_path, "PYTHON_EXEC": sys.executable}


@pytest.mark.parametrize("word", ["auto", "npu", "xpu"])
def test_torch_counts_other_accelerators(word, fake_torch):
    assert dry_run(f"--nproc-per-node={word}", "x", env=fake_torch)["world_size"] == 3


@pytest.mark.usefixtures("namespaces")
@pytest.mark.parametrize(("slot", "shown"), [("0000:29:00.0", ["0", "1", "2"]), ("0000:00:02.0", None)])
def test_intels_gpus_count_unless_they_are_the_processors_graphics(slot, shown, fake_torch):
    files = {"/sys/class/drm/card0/device/uevent": f"DRIVER=i915\nPCI_ID=8086:0BD5\nPCI_SLOT_NAME={slot}\n"}
    flags = ["--nproc-per-node=gpu", "--virtual-local-rank", *shell("echo $ZE_AFFINITY_MASK")]
    result = on_machine(files, *flags, env=fake_torch, code=0 if shown else 1)
    assert lines(result.stdout) == shown if shown else "none is visible" in result.stderr


def test_a_rank_is_narrowed_to_its_gpu_by_the_variable_that_was_set():
    program = shell("echo $ROCR_VISIBLE_DEVICES/$CUDA_VISIBLE_DEVICES")
    result = rsrun("--nproc-per-node=gpu", "--virtual-local-rank", *program, env={"ROCR_VISIBLE_DEVICES": "4,6"})
    assert lines(result.stdout) == ["4/", "6/"]


@pytest.mark.usefixtures("namespaces")
@pytest.mark.parametrize(("count", "shown"), [(1, ["0 MIG-a", "0 MIG-b"]), (2, ["0 MIG-a,MIG-b", "1 MIG-a,MIG-b"])])
def test_each_rank_gets_its_own_mig_slice_from_a_driver_that_shows_only_one(count, shown, tmp_path):
    (tmp_path / "driver.c").write_text(
        "int cuInit() { return 0; }\n"
        f"int cuDeviceGetCount(int* count) {{ return *count = {count}, 0; }}\n"
        "int cuDeviceGet(int* device, int ordinal) { return *device = ordinal, 0; }\n"
        "int cuDeviceGetAttribute(int* value) { return *value = 0; }\n"
    )
    run("cc", "-shared", "-fPIC", "-o", tmp_path / "libcuda.so", tmp_path / "driver.c")
    env = {"CUDA_VISIBLE_DEVICES": "MIG-a,MIG-b", "LD_LIBRARY_PATH": tmp_path}
    flags = ["--nproc-per-node=gpu", *shell("echo $LOCAL_RANK $CUDA_VISIBLE_DEVICES")]
    assert lines(on_machine({"/dev/nvidiactl": ""}, *flags, env=env).stdout) == shown


@pytest.mark.usefixtures("namespaces")
def test_under_wsl_torch_counts_amds_gpus(fake_torch):
    result = on_machine({"/dev/dxg": ""}, "--nproc-per-node=gpu", *SHOW, env=fake_torch)
    assert lines(result.stdout) == ["0:0", "1:1", "2:2"]


def test_the_shim_stays_out_of_a_torch_for_rocm(tmp_path):
    """Such a torch has libtorch_hip.so, and its RCCL has NCCL's functions under another name."""
    (tmp_path / "torch/lib").mkdir(parents=True)
    library = ["cc", "-shared", "-fPIC", f"-L{tmp_path}/torch/lib", "-Wl,-rpath,$ORIGIN", "-o"]
    run(*library, tmp_path / "torch/lib/librccl.so.1", "-Wl,-soname,librccl.so.1", PROGRAMS / "fake_nccl.c")
    (tmp_path / "hip.c").write_text("int ncclGetVersion(int*); int version() { int v; return ncclGetVersion(&v), v; }")
    run(*library, tmp_path / "torch/lib/libtorch_hip.so", tmp_path / "hip.c", "-l:librccl.so.1")
    (tmp_path / "torch/__init__.py").write_text(
        "import ctypes, types\n"
        "distributed = types.SimpleNamespace(is_available=lambda: False)\n"
        "version = ctypes.CDLL(__path__[0] + '/lib/libtorch_hip.so').version()\n"
    )
    (tmp_path / "job.py").write_text("import torch; print(torch.version, 'libnccl' in open('/proc/self/maps').read())")
    result = rsrun(tmp_path / "job.py")
    assert (result.stdout, len(result.stderr.splitlines())) == ("29901 False\n", 1)
