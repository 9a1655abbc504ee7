"""Several rsruns share a machine or an allocation."""

import contextlib
import re

import pytest
from harness import RSRUN, dry_run, finish, lines, read_until, rsrun, run, shell, slow, started

FOUR_GPUS = {"CUDA_VISIBLE_DEVICES": "4,5,6,7"}
HOLD = shell("echo $CUDA_VISIBLE_DEVICES; read")
PIPE = {"stdin": -1}


@pytest.fixture
def job():
    with contextlib.ExitStack() as stack:
        yield lambda *flags: stack.enter_context(started(RSRUN, *flags, *HOLD, env=FOUR_GPUS, **PIPE))


def gpus_of(job):
    return job.stdout.readline().strip()


def test_jobs_get_free_gpus_and_wait_their_turn(job):
    first = job("--gpus-per-rank=2")
    assert gpus_of(first) == "4,5"
    second = job("--gpus-per-rank=1")
    assert gpus_of(second) == "6"
    large = job("--gpus-per-rank=3")
    assert "waiting for 3 of the 4 GPUs" in large.stderr.readline()
    small = job("--gpus-per-rank=1")
    assert "with 1 ahead in line" in small.stderr.readline()
    first.kill()
    assert gpus_of(large) == "4,5,7"
    finish(second, input="\n")
    assert gpus_of(small) == "6"


def test_a_job_that_waits_can_be_stopped_and_leaves_the_line(job):
    assert gpus_of(job("--gpus-per-rank=3")) == "4,5,6"
    waiting = job("--gpus-per-rank=2")
    read_until(waiting.stderr, "waiting for")
    waiting.terminate()
    finish(waiting, 143)
    assert gpus_of(job("--gpus-per-rank=1")) == "7"


def test_jobs_that_start_at_once_never_share(tmp_path):
    script = (
        f"mkdir {tmp_path}/$CUDA_VISIBLE_DEVICES && sleep 0.2 && rmdir {tmp_path}/$CUDA_VISIBLE_DEVICES && echo done"
    )
    sweep = f"for _ in $(seq 12); do {RSRUN} --gpus-per-rank=1 --no-python sh -c '{script}' & done; wait"
    assert run("bash", "-c", sweep, env=FOUR_GPUS).stdout == "done\n" * 12


@pytest.mark.parametrize(
    ("each", "seen"), [(0, ["0 ", "1 "]), (1, ["0 4,5", "1 4,5"]), (2, ["0 4,5", "0 6,7"])], ids=range(3)
)
def test_what_the_ranks_see(each, seen):
    launch = ["--nproc-per-node=2", f"--gpus-per-rank={each}", *shell('echo "$LOCAL_RANK $CUDA_VISIBLE_DEVICES"')]
    assert lines(rsrun(*launch, env=FOUR_GPUS).stdout) == seen
    assert dry_run(*launch, env=FOUR_GPUS)["variables"]["CUDA_VISIBLE_DEVICES"]["value"] == seen[0][2:]


def test_more_than_there_are_is_refused():
    said = rsrun("--nproc-per-node=3", "--gpus-per-rank=2", *HOLD, env=FOUR_GPUS, code=1).stderr
    assert "needs 6 GPUs on each node, 2 for each rank, but 4 are visible" in said


def test_jobs_that_do_not_ask_are_avoided_and_told_when_they_share(job):
    plain = job("--nproc-per-node=2")
    gpus_of(plain)
    assert gpus_of(job("--gpus-per-rank=1")) == "6"
    assert re.search(rf"shares GPU 4 with another rsrun of yours \(pid {plain.pid}\)", job().stderr.readline())


def in_batch_script(cluster, script, tmp_path, *options):
    """As sbatch would run it, on the first node."""
    (tmp_path / "job.sh").write_text(f"#!/bin/bash\n{script}\nwait\necho over")
    run(
        *cluster.on("login"),
        "sbatch",
        *options,
        f"--output={tmp_path}/out",
        f"--error={tmp_path}/err",
        tmp_path / "job.sh",
    )
    run("bash", "-c", f"until grep -qsx over {tmp_path}/out; do sleep 0.1; done")
    return lines((tmp_path / "out").read_text().removesuffix("over\n")), (tmp_path / "err").read_text()


def together(count, tmp_path):
    """A program that says where it is, and stays until so many have."""
    wait = (
        f"touch {tmp_path}/in-$RANDOM$RANDOM; until [ $(ls {tmp_path} | grep -c ^in-) -ge {count} ]; do sleep 0.1; done"
    )
    return f"--no-python bash -c 'echo $(hostname) $CUDA_VISIBLE_DEVICES; {wait}'"


@pytest.mark.parametrize("flags", ["", pytest.param("--max-restarts=1", marks=slow)])
def test_jobs_spread_over_an_allocation(cluster, flags, tmp_path):
    script = f"for _ in 1 2 3; do rsrun --nnodes=1 --nproc-per-node=1 {flags} {together(3, tmp_path)} & done"
    output, errors = in_batch_script(cluster, script, tmp_path, "-N3", "--gres=gpu:2")
    assert (output, "shares" in errors) == (["node1 0,1", "node2 0,1", "node3 0,1"], False), errors


def test_a_sweep_fills_an_allocations_gpus_and_the_rest_waits(cluster, tmp_path):
    launch = "rsrun --nnodes=1 --nproc-per-node=1 --gpus-per-rank=1"
    script = f"for _ in 1 2 3 4 5 6; do {launch} {together(4, tmp_path)} & done"
    output, errors = in_batch_script(cluster, script, tmp_path, "-N2", "--gres=gpu:2")
    assert (len(output), set(output)) == (6, {"node1 0", "node1 1", "node2 0", "node2 1"}), errors
    assert "waiting for free GPUs in Slurm job" in errors


def test_a_sweep_over_ssh(cluster, tmp_path):
    launch = f"{RSRUN} --hosts=node1,node2 --nnodes=1 --gpus-per-rank=1 --env=CUDA_VISIBLE_DEVICES=0,1"
    sweep = f"for _ in 1 2 3 4; do {launch} {together(4, tmp_path)} & done; wait"
    assert lines(run(*cluster.on("login"), "bash", "-c", sweep).stdout) == ["node1 0", "node1 1", "node2 0", "node2 1"]
