"""A healthy job outlasts a suspension or a short outage, and a long one is not blamed on healthy nodes."""

import os
import signal
import time

import pytest
from harness import RSRUN, cut_off, finish, run, screen_of, shell, slow, started, static, wait_until

QUICK = "--rdzv-conf=keep_alive_interval=1,keep_alive_max_attempt=4"
WAITING = """
import os, sys, time, torch.distributed as dist
open(f"{sys.argv[1]}/imported{os.environ['RANK']}", "w")
while not all(os.path.exists(f"{sys.argv[1]}/imported{rank}") for rank in "01"): time.sleep(0.01)
dist.init_process_group("gloo")
if dist.get_rank():
    # Counted, not timed, and long enough for the wait to be seen before and after the suspension.
    for step in range(30):
        time.sleep(0.1)
        if step == 15: print("waited for", flush=True)
dist.barrier()
"""


@slow
def test_a_suspension_counts_towards_no_hang_timeout(survivors, tmp_path):
    (tmp_path / "job.py").write_text(WAITING)
    with started(RSRUN, "--nproc-per-node=2", "--hang-timeout=7", tmp_path / "job.py", tmp_path) as job:
        job.stdout.readline()
        processes = survivors()
        for sent, pause in (signal.SIGSTOP, 8), (signal.SIGCONT, 0):
            for pid in processes:
                os.kill(pid, sent)
            time.sleep(pause)
        assert len(finish(job).stderr.splitlines()) == 1


@slow
def test_slurm_suspends_a_job(cluster, tmp_path):
    program = WAITING.replace("range(30)", "range(50)").replace('"waited for"', 'os.environ["SLURM_JOB_ID"]')
    (tmp_path / "job.py").write_text(program)
    with started(*cluster.salloc("-N2"), RSRUN, "--hang-timeout=10", tmp_path / "job.py", tmp_path) as job:
        number = job.stdout.readline().strip()
        run(*cluster.on("login"), "scontrol", "suspend", number)
        time.sleep(35)
        run(*cluster.on("login"), "scontrol", "resume", number)
        assert "rsrun: after" not in finish(job).stderr


def test_a_suspension_does_not_use_up_the_grace(survivors):
    save = "echo saving; for part in 1 2 3; do sleep 0.1; done; echo saved; exit"
    script = f"trap '{save}' TERM; sleep 1000 & echo $$; wait"
    with started(RSRUN, "--shutdown-timeout=3", *shell(script)) as job:
        rank = int(job.stdout.readline())
        (supervisor,) = [pid for pid, name in survivors().items() if name == "job-supervisor"]
        job.terminate()
        assert job.stdout.readline() == "saving\n"
        for sent, pause in (signal.SIGSTOP, 3.5), (signal.SIGCONT, 0):
            for pid in rank, supervisor:
                os.kill(pid, sent)
            time.sleep(pause)
        assert finish(job, code=143).stdout == "saved\n"


@pytest.mark.parametrize(
    ("down", "up", "times"), [(10.5, 1, 1), pytest.param(5, 2, 4, marks=slow), pytest.param(11.5, 3, 4, marks=slow)]
)
def test_an_outage_below_the_limit_loses_no_node(scratch_cluster, tmp_path, down, up, times):
    program = shell(f"echo ready; until [ -e {tmp_path}/end ]; do sleep 0.05; done; echo done")
    with started(*scratch_cluster.on("login"), RSRUN, "--hosts=node[1-2]", *program) as job:
        assert [job.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        # The outage then begins just before a probe is due.
        time.sleep(1.7)
        for _ in range(times):
            cut_off(scratch_cluster, "node2", down)
            time.sleep(up)
        (tmp_path / "end").touch()
        result = finish(job)
    assert (result.stdout, len(result.stderr.splitlines())) == ("done\n" * 2, 1)


def test_a_coordinator_that_is_cut_off_blames_no_healthy_node(scratch_cluster, agent, tmp_path):
    flags, program = [*static(3), QUICK], shell(f"touch {tmp_path}/up$RANK; sleep 1000")
    first, second, _ = (agent(node, *flags, f"--node-rank={node - 1}", *program) for node in (1, 2, 3))
    wait_until(lambda: len(list(tmp_path.glob("up*"))) == 3, "the ranks are up")
    scratch_cluster.control("block", "node1", "all")
    said = finish(first, code=1).stderr.split("\n", 1)[1]
    assert screen_of(said) == "error: node1 has lost touch with 2 nodes at once, so it is probably cut off\n"
    assert "node2" not in said and "node3" not in said
    assert "the connection to node1 was lost" in screen_of(finish(second, code=1).stderr)
