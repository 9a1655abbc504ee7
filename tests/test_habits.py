"""What people bring along from Accelerate, DeepSpeed and plain srun."""

import json
import re
import sys

import pytest
from harness import (
    PROGRAMS,
    ROOT,
    RSRUN,
    dry_run,
    finish,
    lines,
    placement,
    read_until,
    rsrun,
    run,
    shell,
    slow,
    started,
)
from prerequisites import require_installed

ON_CPUS = """\
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_CPU
mixed_precision: bf16
num_machines: 1
num_processes: 2
use_cpu: true
"""
ACCELERATOR = (
    "from accelerate import Accelerator; a = Accelerator(); print(a.process_index, a.num_processes, a.mixed_precision)"
)
ON_GPUS = "compute_environment: LOCAL_MACHINE\nnum_machines: 1\nnum_processes: 2\nmixed_precision: fp16\ngpu_ids: all\n"
SECTIONS = {
    "fsdp": """distributed_type: FSDP
fsdp_config: {fsdp_version: 2, fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP, fsdp_transformer_layer_cls_to_wrap: Block,
  fsdp_reshard_after_forward: false, fsdp_offload_params: true, fsdp_state_dict_type: SHARDED_STATE_DICT}
parallelism_config: {parallelism_config_dp_shard_size: 2}
dynamo_config: {dynamo_backend: inductor, dynamo_mode: max-autotune}""",
    "deepspeed": """distributed_type: DEEPSPEED
debug: true
deepspeed_config: {zero_stage: 3, gradient_accumulation_steps: 4, offload_optimizer_device: cpu,
  zero3_init_flag: true}""",
}
LAUNCHERS_VARIABLES = """
import json, sys
from accelerate.commands import launch
arguments = launch.launch_command_parser().parse_args(["--config_file", sys.argv[1], "x"])
arguments = launch._validate_launch_command(arguments)[0]
arguments.main_process_port = 0
if arguments.use_deepspeed:
    defaults = launch.load_config_from_file(sys.argv[1])
    arguments.deepspeed_fields_from_accelerate_config = ",".join([*defaults.deepspeed_config, "mixed_precision"])
    print(json.dumps(launch.prepare_deepspeed_cmd_env(arguments)[1]))
else:
    print(json.dumps(launch.prepare_multi_gpu_env(arguments)))
"""


def frameworks_python():
    return require_installed(ROOT / ".tools/frameworks-2.16/bin/python", "Accelerate")


def variables(plan):
    return {name: entry["value"] for name, entry in plan["variables"].items()}


@pytest.mark.parametrize(
    "launch",
    [[], pytest.param(["salloc", "--quiet", "-N2"], marks=slow), pytest.param(["--hosts=node2,node3"], marks=slow)],
)
def test_a_file_of_accelerates_is_applied(cluster, launch, tmp_path):
    (tmp_path / "acc.yaml").write_text(ON_CPUS)
    launch = [RSRUN, *launch] if "salloc" not in launch else [*launch, RSRUN]
    result = run(
        *cluster.on("node1"),
        *launch,
        "--config",
        tmp_path / "acc.yaml",
        "--no-python",
        frameworks_python(),
        "-c",
        ACCELERATOR,
    )
    assert lines(result.stdout) == ["0 2 bf16", "1 2 bf16"]


def test_accelerates_default_file_is_named_where_it_would_have_changed_the_run(tmp_path):
    (tmp_path / "accelerate").mkdir()
    (tmp_path / "accelerate/default_config.yaml").write_text(ON_CPUS)
    said = rsrun("--no-python", frameworks_python(), "-c", ACCELERATOR, env={"HF_HOME": tmp_path}).stderr
    assert "would have taken num_processes: 2, ACCELERATE_MIXED_PRECISION=bf16, ACCELERATE_USE_CPU=true from" in said
    assert f"hint: --config {tmp_path}/accelerate/default_config.yaml applies it" in said
    assert "accelerate" not in rsrun("--no-python", sys.executable, "-c", "", env={"HF_HOME": tmp_path}).stderr


@slow
@pytest.mark.parametrize("section", SECTIONS)
def test_the_variables_are_those_of_accelerates_launcher(section, tmp_path):
    (tmp_path / "acc.yaml").write_text(ON_GPUS + SECTIONS[section])
    theirs = json.loads(
        run(frameworks_python(), "-c", LAUNCHERS_VARIABLES, tmp_path / "acc.yaml").stdout.splitlines()[-1]
    )
    ours = variables(dry_run("--config", tmp_path / "acc.yaml", "x"))
    names = [name for name in {**theirs, **ours} if name.startswith(("ACCELERATE_", "FSDP_", "PARALLELISM_"))]
    assert len(names) > 7
    # The launcher also spells out what the library assumes anyway.
    assumed = ["false", "no", "default", "1", "torch", "deepspeed"]
    for name in names:
        assert ours.get(name, "").lower() == theirs[name].lower() or (
            name not in ours and theirs[name].lower() in assumed
        ), name


@pytest.mark.parametrize(
    ("text", "env", "expected"),
    [
        ("num_machines: 2\nnum_processes: 8\nmachine_rank: 1\nmain_process_ip: 10.0.0.1", {}, (8, 4, "10.0.0.1")),
        (
            "num_machines: 2\nnum_processes: 8\nmachine_rank: 1\nmain_process_ip: 10.0.0.1",
            {"SLURM_JOB_ID": 1, "SLURM_JOB_NODELIST": "n[1-2]"},
            (8, 0, None),
        ),
    ],
)
def test_a_scheduler_knows_better_which_machine_this_is(text, env, expected, tmp_path):
    (tmp_path / "acc.yaml").write_text(f"distributed_type: MULTI_GPU\n{text}")
    plan = dry_run("--config", tmp_path / "acc.yaml", "x", env=env)
    assert (plan["world_size"], plan["rank"], variables(plan)["MASTER_ADDR"]) == expected


@pytest.mark.parametrize(
    ("flag", "expected"),
    [("--include=b@c:1,3", "b:4 c:2"), ("--exclude=a@c:0", "b:4 c:3"), ("--exclude=B:0,1,2,3", "a:4 c:4")],
)
def test_hosts_are_included_and_excluded(flag, expected):
    assert placement(dry_run("--hosts=a:4,b:4,c:4", flag, "x")) == expected


@pytest.mark.parametrize(
    ("flag", "named"),
    [
        ("--include=d", "names d, which is not among"),
        ("--exclude=a", "leaves no host"),
        ("--include=a:x", "not a GPU's number"),
    ],
)
def test_a_wrong_filter_is_named(flag, named):
    assert named in rsrun("--hosts=a", flag, "x", code=None).stderr


@pytest.mark.parametrize(
    ("launch", "expected"),
    [
        ([RSRUN, "--include=localhost:1,3"], ["node1 0 1,3", "node1 1 1,3"]),
        ([RSRUN, "--hosts=node[1-3]:2", "--exclude=node1@node2:0"], ["node2 0 1", "node3 0 ", "node3 1 "]),
        (
            ["salloc", "--quiet", "-N3", "--gres=gpu:2", RSRUN, "--include=node3:1@node2"],
            ["node2 0 0,1", "node2 1 0,1", "node3 0 1"],
        ),
    ],
)
def test_gpus_are_included_and_excluded(cluster, launch, expected):
    assert (
        lines(run(*cluster.on("node1"), *launch, *shell('echo "$(hostname) $LOCAL_RANK $CUDA_VISIBLE_DEVICES"')).stdout)
        == expected
    )


@pytest.mark.parametrize(
    "text",
    ["A=1\nB=x y=z", "\ufeff# note\r\n\r\nexport A = 1 \r\n  B='x y=z'\r\n", 'A=1 # one\rB="x y=z"\t# it\'s "so"'],
)
def test_an_env_file(text, tmp_path):
    (tmp_path / "env").write_bytes(text.encode())
    assert rsrun("--env-file", tmp_path / "env", *shell("echo $A $B")).stdout == "1 x y=z\n"
    (tmp_path / "env").write_text("A=1\nB\n")
    assert "line 2: this is not NAME=VALUE" in rsrun("--env-file", tmp_path / "env", "x", code=2).stderr


def test_deepspeeds_env_file_is_named_until_it_is_used(tmp_path):
    (tmp_path / ".deepspeed_env").write_text("NCCL_IB_TC=106\n")
    (tmp_path / "deepspeed.py").touch()
    launch = ["--no-python", sys.executable, "-c", "import deepspeed"]
    assert "hint: --env-file ./.deepspeed_env sets them" in rsrun(*launch, cwd=tmp_path).stderr
    assert "hint" not in rsrun("--env-file=.deepspeed_env", *launch, cwd=tmp_path).stderr


@pytest.mark.parametrize("method", ["fork", pytest.param("spawn", marks=slow)])
def test_a_program_with_its_own_workers_gets_a_hint(cluster, method):
    launch = [RSRUN, "--nproc-per-node=2", "--preload=torch", PROGRAMS / "own_workers.py", 12355, method]
    said = run(*cluster.on("node1"), *launch).stderr
    assert "has started workers of its own" in said and "needs --nproc-per-node 1" in said, said


def test_copies_that_clash_on_a_port_get_a_hint(cluster):
    source = "import socket, time; server = socket.create_server(('127.0.0.1', 12355)); time.sleep(1000)"
    said = run(
        *cluster.on("node1"), RSRUN, "--nproc-per-node=2", "--no-python", sys.executable, "-c", source, code=1
    ).stderr
    assert "may all want that port" in said and "needs --nproc-per-node 1" in said, said


@pytest.mark.parametrize(
    ("source", "is_hinted"),
    [("", True), ("d.init_process_group('gloo'); d.barrier(); d.destroy_process_group()", False)],
)
def test_a_program_that_is_not_distributed_gets_a_hint(source, is_hinted, tmp_path):
    (tmp_path / "job.py").write_text(f"import torch.distributed as d\n{source}")
    env = {"SLURM_JOB_ID": 1, "SLURM_JOB_NODELIST": "n", "SLURMD_NODENAME": "n", "CUDA_VISIBLE_DEVICES": "0,1"}
    said = rsrun("--preload=torch", tmp_path / "job.py", env=env).stderr
    assert ("started once for each of 2 GPUs" in said) == is_hinted, said


def test_a_server_that_outlasts_the_others_is_named(cluster):
    with started(*cluster.salloc("-N2"), RSRUN, "--wait-notice=0.5", *shell("[ $RANK = 0 ] || read"), stdin=-1) as job:
        assert re.search(
            "goes on only for rank 1, idle for .*\nhint: .*`service: true`", read_until(job.stderr, "hint")
        )
        finish(job, input="\n")
