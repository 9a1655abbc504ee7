"""rsrun in a Slurm allocation."""

import json
import re
import subprocess

import pytest
from harness import (
    PATIENCE,
    PROGRAMS,
    ROOT,
    RSRUN,
    assert_same_weights,
    finish,
    lines,
    run,
    shell,
    slow,
    started,
    wait_until,
)
from terminal import in_terminal

PLACE = shell("echo $(hostname):$RANK:$CUDA_VISIBLE_DEVICES")


def output_of(cluster, job, output):
    """Waits for the job, and checks that it succeeded."""
    login = cluster.on("login")
    wait_until(lambda: not run(*login, "squeue", "--noheader", "--job", job).stdout, "the job has ended")
    assert "JobState=COMPLETED" in run(*login, "scontrol", "show", "job", job).stdout, output.read_text()
    return output.read_text()


def sbatch(cluster, tmp_path, *arguments):
    submitted = run(*cluster.on("login"), "sbatch", "--parsable", f"--output={tmp_path}/output", *arguments)
    return output_of(cluster, submitted.stdout.strip(), tmp_path / "output")


@pytest.mark.parametrize("backend", [[], pytest.param(["--backend=rsrun"], marks=slow)])
def test_a_batch_script_of_one_command_trains(cluster, backend, reference_weights, tmp_path):
    output = sbatch(cluster, tmp_path, "configs/train.sbatch", *backend, "--save", tmp_path / "weights").splitlines()
    assert output[0].startswith("rsrun: 3 ranks on node[1-3] (Slurm job ")
    assert output[1].startswith("ranks: 3, ")
    assert len(output) == 2
    assert_same_weights(tmp_path / "weights", reference_weights)


@pytest.mark.parametrize(
    ("request_", "flags", "expected"),
    [
        ("-N2", "", "node1:0: node2:1:"),
        ("-N2 --exclusive", "", "node1:0: node2:1:"),
        ("-N2 -n2 --gres=gpu:2", "", "node1:0:0,1 node1:1:0,1 node2:2:0,1 node2:3:0,1"),
        ("-N2 --gpus=3", "", "node1:0:0,1 node1:1:0,1 node2:2:0"),
        ("-N2 -n3 --gres=gpu:2 -c4", "", "node1:0:0,1 node1:1:0,1 node2:2:0,1"),
        ("-N2 -n3 --gpus-per-task=1", "", "node1:0:0,1 node1:1:0,1 node2:2:0"),
        ("-N2 --ntasks-per-node=2 --gres=gpu:2", "--nproc-per-node=1", "node1:0:0,1 node2:1:0,1"),
        ("-N2 --exclusive --ntasks-per-node=1 --gpus-per-task=1", "", "node1:0:0 node2:1:0"),
        ("-N2 -n4 --ntasks-per-gpu=1", "", "node1:0:0,1 node1:1:0,1 node2:2:0,1 node2:3:0,1"),
        ("-N3 --gpus=6", "--nnodes=2", "node1:0:0,1 node1:1:0,1 node2:2:0,1 node2:3:0,1"),
        ("-N3", "--nnodes=2", "node1:0: node2:1:"),
        ("-N1 -n2", "", "node1:0: node1:1:"),
        ("-N2", "--nnodes=2 --rdzv-backend=c10d --rdzv-endpoint=node2-ib", "node1:0: node2:1:"),
        ("-N2", "--standalone", "login:0:"),
    ],
)
def test_the_ranks_follow_the_request(cluster, request_, flags, expected):
    result = run(*cluster.salloc(*request_.split()), RSRUN, *flags.split(), *PLACE)
    assert lines(result.stdout) == expected.split()
    assert len(result.stderr.splitlines()) == 1


def test_a_one_node_batch_script_needs_no_step(cluster, tmp_path):
    output = sbatch(cluster, tmp_path, "-N1", "-n2", "--wrap", "rsrun --no-python sh -c 'echo $RANK$SLURM_STEP_ID'")
    assert lines(output)[:2] == ["0", "1"]


def test_each_rank_looks_like_a_task_of_its_own(cluster):
    names = "PROCID LOCALID NODEID NTASKS NPROCS STEP_NUM_TASKS TASKS_PER_NODE GTIDS CPUS_PER_TASK CPUS_ON_NODE NNODES"
    program = shell("echo $(hostname) " + " ".join(f"$SLURM_{name}" for name in names.split()))
    allocation = cluster.salloc("-N3", "-n5", "-c4")
    assert lines(run(*allocation, RSRUN, *program).stdout) == lines(
        run(*allocation, "srun", "-c4", *program[1:]).stdout
    )


def test_a_program_that_believes_slurm_first(cluster):
    result = run(*cluster.salloc("-N2", "--gres=gpu:2"), RSRUN, PROGRAMS / "slurm_first.py")
    assert lines(result.stdout) == ["0/4", "1/4", "2/4", "3/4"]


def test_a_torchrun_script_works_with_one_word_changed(cluster):
    flags = ["--nnodes=2", "--nproc_per_node=2", "--rdzv_backend=c10d", "--rdzv_endpoint=node1:29501", "--rdzv_id=7"]
    result = run(*cluster.salloc("-N2"), "srun", RSRUN, *flags, *shell("echo $RANK $SLURM_PROCID $SLURM_NTASKS"))
    assert lines(result.stdout) == [f"{rank} {rank} 4" for rank in range(4)]
    assert len(result.stderr.splitlines()) == 1


def test_more_nodes_than_the_job_has(cluster):
    assert "has only 2" in run(*cluster.salloc("-N2"), RSRUN, "--nnodes=3", *PLACE, code=1).stderr


def test_a_node_that_cannot_take_part_ends_the_job(cluster):
    result = run(
        *cluster.salloc("-N2", "--gpus=3"), RSRUN, "--nproc-per-node=2", "--virtual-local-rank", *PLACE, code=1
    )
    assert result.stderr.startswith("error: on node2: --virtual-local-rank has no GPU for local rank 1")


def test_scancel_leaves_nothing(cluster, survivors):
    with started(*cluster.salloc("-N2"), RSRUN, *shell("setsid sleep 1000 & echo $SLURM_JOB_ID; wait")) as process:
        job, _ = [process.stdout.readline().strip() for _ in range(2)]
        run(*cluster.on("login"), "scancel", job)
        assert finish(process, code=None).returncode != 0
    wait_until(lambda: not survivors(), "all have ended")


def test_an_interactive_shell_of_several_tasks(cluster):
    with in_terminal(*cluster.on("login"), "srun", "-N2", "-n4", "--pty", "bash", "--norc") as terminal:
        terminal.type("rsrun --no-python sh -c '[ $RANK != 3 ] || echo $(hostname) of $WORLD_SIZE'; exit\n")
        terminal.expect("node2 of 4")


def test_a_step_that_cannot_start_is_reported_and_can_be_interrupted(cluster):
    script = "echo $$; srun sh -c 'echo held; sleep 1000' 2>/dev/null & read; exec rsrun x"
    with started(*cluster.salloc("-N2"), "bash", "-c", script, stdin=subprocess.PIPE) as process:
        pid = process.stdout.readline().strip()
        assert process.stdout.readline() == "held\n"
        print(file=process.stdin, flush=True)
        assert process.stderr.readline() == "rsrun: after 7.0 s, rsrun has not started on node[1-2]\n"
        run(*cluster.on("login"), "kill", "-INT", pid)
        assert process.wait(PATIENCE) == 130


def test_a_heterogeneous_allocation(cluster):
    result = run(*cluster.salloc("-N1", "-n1", ":", "-N2", "--ntasks-per-node=2"), RSRUN, *PLACE)
    assert lines(result.stdout) == ["node1:0:", "node2:1:", "node2:2:", "node3:3:", "node3:4:"]


def test_submit_runs_the_example_job_file(cluster, tmp_path):
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    job = run(*cluster.on("login"), RSRUN, "submit", ROOT / "configs/job.yaml", cwd=tmp_path).stdout.split()[-1]
    output = output_of(cluster, job, tmp_path / f"slurm-{job}.out")
    assert "[node1:0] ranks: 2, " in output
    assert (tmp_path / f"job-{job}.sbatch").stat().st_mode & 0o077 == 0


def test_submit_keeps_text_as_text(cluster, tmp_path):
    text = "a 'b' \"c\" $(touch injected) `touch injected` \\ #d; %"
    job = {
        "command": ["sh", "-c", 'printf "%s|" "$VALUE" "$0" "$1"', text, "two\nlines"],
        "no-python": True,
        "nproc-per-node": 1,
        "env": {"VALUE": text},
        "setup": ["printf setup:"],
        "slurm": {"job_name": text, "output": "out put", "error": "/dev/null", "exclusive": True},
    }
    (tmp_path / "job.yaml").write_text(json.dumps(job))
    login = cluster.on("login")
    job = run(*login, RSRUN, "submit", "job.yaml", cwd=tmp_path).stdout.split()[-1]
    assert output_of(cluster, job, tmp_path / "out put") == f"setup:{text}|{text}|two\nlines|"
    assert f"JobName={text}\n" in run(*login, "scontrol", "show", "job", job).stdout
    assert not (tmp_path / "injected").exists()


def script(cluster, tmp_path, request, text):
    (tmp_path / "job.sh").write_text(f"#!/bin/bash -e\n{text}\n")
    return sbatch(cluster, tmp_path, *request.split(), tmp_path / "job.sh")


def ranks_in(output):
    return [line for line in lines(output) if line.startswith("node")]


SIZES = "--no-python sh -c 'echo $(hostname):$RANK/$WORLD_SIZE'"


def test_c10d_runs_whatever_the_node_ranks_are(cluster, tmp_path):
    # The batch script expands the variable, so both tasks get 0.
    flags = "--nnodes 2 --nproc_per_node 1 --rdzv_backend c10d --rdzv_id 7 --rdzv_endpoint $(hostname):29500"
    text = f"for rank in $SLURM_PROCID 5; do srun rsrun --node_rank $rank {flags} {SIZES}; done"
    assert ranks_in(script(cluster, tmp_path, "-N2 --ntasks-per-node=1", text)) == ["node1:0/2"] * 2 + ["node2:1/2"] * 2


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("rsrun --nproc_per_node=2 --rdzv_backend c10d --rdzv_endpoint=localhost:0", "node1:0/2 node1:1/2"),
        ("rsrun --master_addr 127.0.0.1", "node1:0/1"),
        ("srun rsrun --nnodes 1 --rdzv_backend c10d --rdzv_endpoint=localhost:0", "node1:0/1 node2:0/1"),
    ],
)
def test_a_loopback_endpoint_keeps_the_job_where_it_is_started(cluster, tmp_path, line, expected):
    assert ranks_in(script(cluster, tmp_path, "-N2 --gres=gpu:2", f"{line} {SIZES}")) == expected.split()


@pytest.mark.parametrize(
    ("flags", "hint"),
    [("--nnodes 2 --node_rank $SLURM_NODEID", "put srun before it"), ("--nnodes 3", "has only 2, so this waits")],
)
def test_nodes_that_nothing_starts_get_a_hint_at_once(cluster, tmp_path, flags, hint):
    text = f"! rsrun {flags} --master_addr $(hostname) --rdzv-conf timeout=0.1 --no-python true"
    assert hint in script(cluster, tmp_path, "-N2 --ntasks-per-node=1", text).partition("error:")[0]


def test_task_counts_that_disagree_are_named(cluster, tmp_path):
    output = script(cluster, tmp_path, "-N1 --ntasks=1 --ntasks-per-node=2", f"rsrun {SIZES}; srun rsrun {SIZES}")
    assert ranks_in(output) == ["node1:0/1", "node1:0/2", "node1:1/2"]
    followed = re.findall(r"SLURM_NTASKS=1 and SLURM_NTASKS_PER_NODE=2 disagree; rsrun follows (\w+)", output)
    assert followed == ["SLURM_NTASKS_PER_NODE", "SLURM_NTASKS"]


def test_an_elastic_job_in_an_allocation_of_one_node_makes_no_last_call(cluster, tmp_path):
    elastic = "rsrun --nnodes 1:2 --rdzv-conf last_call_timeout=1000"
    named = f"{elastic} --rdzv-backend c10d --rdzv-endpoint $(hostname)"
    text = "\n".join(f"{line} {SIZES}" for line in (elastic, named, f"srun {elastic}", f"srun {named}"))
    assert ranks_in(script(cluster, tmp_path, "-N1", text)) == ["node1:0/1"] * 4


def test_ranks_that_stand_for_tasks_get_their_share_of_the_cores(cluster):
    program = shell("echo $(taskset -pc $$ | cut -d: -f2)")

    def cpus(*request_):
        two_cores = ["taskset", "-c", "0,1"]
        batch = ["env", "SLURMD_NODENAME=node1", *two_cores, RSRUN, *program]
        return lines(run(*cluster.salloc("-N1", *request_), *batch).stdout)

    assert cpus("-n2", "--cpus-per-task=1") == ["0", "1"]
    assert cpus("-n2") == ["0,1", "0,1"]


def test_nodes_that_lack_the_binary_are_sent_it(scratch_cluster, tmp_path):
    scratch_cluster.change(["login", "node1"], f"cp {RSRUN} /run/rsrun")
    function = "greet() { echo hello; }; export -f greet"
    # On a busy machine, the copy takes long enough for a notice.
    launch = "/run/rsrun --wait-notice=100 --no-python"
    line = f"{function}; {launch} bash -c 'echo $(hostname) $(greet) $(readlink /proc/$PPID/exe)'"
    result = run(*scratch_cluster.salloc("-N3"), "bash", "-c", line, env={"XDG_CACHE_HOME": tmp_path})
    (copy,) = tmp_path.glob("rsrun/*/rsrun")
    assert lines(result.stdout) == ["node1 hello /run/rsrun", f"node2 hello {copy}", f"node3 hello {copy}"]
    assert len(result.stderr.splitlines()) == 1


def test_a_container_without_srun_is_told_where_to_put_it(cluster):
    said = run(*cluster.salloc("-N2"), "env", "PATH=/nowhere", RSRUN, *PLACE, code=1).stderr
    assert "there is no srun here\nhint: if rsrun runs in a container, put srun in front" in said
