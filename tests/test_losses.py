"""No output and no work is lost in silence, and a reader that has stalled holds up nothing else."""

import os
import re
import signal
import subprocess
import sys

import pytest
from harness import (
    PATIENCE,
    RSRUN,
    await_stall,
    finish,
    limit_rate,
    lines,
    read_until,
    rsrun,
    run,
    shell,
    slow,
    started,
    wait_until,
)

QUICK = "--rdzv-conf=keep_alive_interval=1,keep_alive_max_attempt=4"


def through(cluster, means):
    if means == "slurm":
        return [*cluster.salloc("-N2", "--nodelist=node[1-2]"), RSRUN]
    return [*cluster.on("login"), RSRUN, "--hosts=node[1-2]"]


def ends_while_node2_cannot_reach_the_head(cluster, tmp_path, launch, seconds):
    program = shell(f"echo ready; until [ -e {tmp_path}/go ]; do sleep 0.05; done; echo result $RANK")
    with started(*launch, *program) as job:
        assert [job.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        cluster.change(["node2"], "ip route add blackhole 10.77.0.254")
        try:
            (tmp_path / "go").touch()
            assert job.stdout.readline() == "result 0\n"
            job.wait(seconds)
        except subprocess.TimeoutExpired:
            pass
        finally:
            cluster.change(["node2"], "ip route del blackhole 10.77.0.254")
        return finish(job, code=None)


@pytest.mark.parametrize("means", ["ssh", pytest.param("slurm", marks=slow)])
def test_a_nodes_last_lines_outlast_an_outage(cluster, tmp_path, means):
    result = ends_while_node2_cannot_reach_the_head(cluster, tmp_path, through(cluster, means), 5)
    assert (result.returncode, result.stdout) == (0, "result 1\n"), result.stderr


@slow
@pytest.mark.parametrize("means", ["ssh", "slurm"])
def test_last_lines_that_never_come_are_an_error(cluster, tmp_path, means):
    result = ends_while_node2_cannot_reach_the_head(cluster, tmp_path, [*through(cluster, means), QUICK], 60)
    assert result.returncode == 1
    assert "error: the ranks have ended well, but output was lost: the connection to node2 " in result.stderr


@slow
@pytest.mark.parametrize("means", ["ssh", "slurm"])
def test_every_line_crosses_a_slow_link(scratch_cluster, means):
    limit_rate(scratch_cluster, "node2", "256kbit")
    result = run(*through(scratch_cluster, means), *shell("[ $RANK = 0 ] || seq 100000"))
    assert result.stdout.split() == [str(number) for number in range(1, 100_001)]


def test_a_writer_that_a_rank_leaves_behind_is_named_and_finishes(tmp_path):
    (tmp_path / "upload.sh").write_text("for part in 1 2 3 4; do sleep 1; echo $part >> file; done")
    said = rsrun(*shell(b"sh upload.sh caf\xe9 &"), cwd=tmp_path).stderr
    assert (tmp_path / "file").read_text().split() == ["1", "2", "3", "4"]
    assert re.search(r"waiting up to 30 s for what the ranks have left running on \S+: sh upload.sh", said), said


@pytest.mark.parametrize(("step", "code"), [("echo part >> file", 1), (":", 0)], ids=["writing", "polling"])
def test_a_process_that_outlasts_the_wait_is_named_and_lost_work_is_an_error(tmp_path, survivors, step, code):
    (tmp_path / "loop.sh").write_text(f"while sleep 0.05; do {step}; done")
    said = rsrun("--shutdown-timeout=1.5", "--max-restarts=1", *shell("sh loop.sh &"), cwd=tmp_path, code=code).stderr
    assert re.search(r"after 1.5 s, killed what the ranks had left running on \S+: sh loop.sh", said), said
    assert "restarting" not in said and survivors() == {}


def test_an_idle_process_whose_name_is_not_utf8_delays_nothing(tmp_path, survivors):
    # The kernel also makes such a name, when it cuts a long one within a letter.
    script = b"cp /bin/sleep caf\xe9; ./caf\xe9 1000 &"
    rsrun("--shutdown-timeout=500", *shell(script), cwd=tmp_path)
    assert survivors() == {}


def test_processes_that_only_idle_delay_nothing_and_one_that_reads_from_them_finishes(survivors):
    result = rsrun("--shutdown-timeout=500", *shell("exec > >(sort); echo b; echo a; trap '' TERM; sleep 1000 &"))
    assert result.stdout == "a\nb\n"
    assert re.search(r"ended what the ranks had left idle on \S+: sleep 1000\n", result.stderr), result.stderr
    assert survivors() == {}


def test_pythons_resource_tracker_gets_no_line():
    script = "from multiprocessing import resource_tracker; resource_tracker.ensure_running()"
    said = rsrun("--shutdown-timeout=500", "--no-python", sys.executable, "-c", script).stderr
    assert [line for line in said.splitlines()[1:] if "waiting up to" not in line] == []


@pytest.fixture(params=["local", "head"])
def launch(request):
    return [RSRUN, "--nproc-per-node=2" if request.param == "local" else "--hosts=localhost,127.0.0.1"]


@pytest.mark.parametrize("stderr", [subprocess.PIPE, subprocess.STDOUT], ids=["apart", "merged"])
def test_a_signal_ends_rsrun_and_ranks_save_while_nobody_reads(launch, survivors, tmp_path, stderr):
    script = f"trap 'seq 50000; touch {tmp_path}/saved$RANK; exit' TERM; yes & touch {tmp_path}/up$RANK; wait"
    with started(*launch, *shell(script), stderr=stderr) as job:
        wait_until(lambda: len(list(tmp_path.glob("up*"))) == 2, "the ranks are up")
        await_stall(survivors)
        job.terminate()
        assert job.wait(PATIENCE) == 128 + signal.SIGTERM
        assert not job.stderr or "error: output was lost, because the reader of stdout" in job.stderr.read()
    assert len(list(tmp_path.glob("saved*"))) == 2


def test_a_job_restarts_and_gives_its_verdict_while_nobody_reads(launch, survivors, tmp_path):
    script = f"[ $RANK = 0 ] && exec yes; until [ -e {tmp_path}/go ]; do sleep 0.01; done; echo last; exit 3"
    with started(*launch, "--max-restarts=1", *shell(script)) as job:
        await_stall(survivors)
        (tmp_path / "go").touch()
        assert "rsrun: restarting: rank 1" in read_until(job.stderr, "error: rank 1")
        assert job.stdout.read().count("last\n") == 2
        assert job.wait(PATIENCE) == 3


def test_a_limit_on_file_sizes_costs_no_line():
    rsrun("--no-python", "true")
    result = run("bash", "-c", f"ulimit -f 200; exec {RSRUN} --no-python seq 300000")
    assert result.stdout.split() == [str(number) for number in range(1, 300_001)]
    assert len(result.stderr.splitlines()) == 1


def test_a_signal_to_every_process_reaches_each_rank_once(survivors):
    program = """
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
print("ready", flush=True)
signal.sigwait([signal.SIGTERM])
print("got it", flush=True)
print("again" if signal.sigtimedwait([signal.SIGTERM], 1.5) else "saved")
"""
    with started(RSRUN, "--nproc-per-node=2", "--no-python", sys.executable, "-c", program) as job:
        assert [job.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        own = [pid for pid, name in survivors().items() if name in ("rsrun", "job-supervisor")]
        for pid in survivors().keys() - own:
            os.kill(pid, signal.SIGTERM)
        assert [job.stdout.readline() for _ in range(2)] == ["got it\n"] * 2
        job.terminate()
        assert lines(finish(job, code=143).stdout) == ["saved"] * 2


def test_a_sigkill_after_the_grace_is_reported(launch):
    with started(*launch, "--shutdown-timeout=0.5", *shell("trap '' TERM; echo ready; sleep 1000")) as job:
        assert [job.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        job.terminate()
        assert "rsrun: ranks 0-1 had not stopped after 0.5 s, and got SIGKILL\n" in finish(job, code=143).stderr


def test_a_finished_node_leaves_after_the_exit_barrier_timeout_under_srun(cluster, tmp_path):
    program = shell(f"until [ $RANK = 1 -o -e {tmp_path}/go ]; do sleep 0.05; done")
    with started(*cluster.on("login"), "srun", "-N2", RSRUN, "--exit-barrier-timeout=0.1", *program) as job:
        read_until(job.stderr, "this node has finished, and leaves the others running")
        (tmp_path / "go").touch()
        finish(job)
