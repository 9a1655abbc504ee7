"""SIGUSR1, SIGUSR2 and the grace period, also as Slurm sends them, and --requeue."""

import re
import signal
import sys

import pytest
from harness import ROOT, RSRUN, finish, lines, read_until, rsrun, run, shell, slow, started, wait_until

CHECKPOINT = ROOT / "examples/checkpoint.py"
SLEEP_UNTIL_REQUEUED = f"exec {RSRUN} --requeue --no-python sh -c 'echo ready; exec sleep 1000'"
COUNTING = """
import os, signal, sys, time
rank = os.environ["RANK"]
for number in signal.SIGUSR1, signal.SIGUSR2:
    signal.signal(number, lambda number, _: print(signal.Signals(number).name, rank, flush=True))
def save(*_):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(2)
    print("saved", rank)
    sys.exit(1)
signal.signal(signal.SIGTERM, save)
print("ready", rank, flush=True)
while not os.path.exists(sys.argv[1]):
    time.sleep(0.01)
"""


@pytest.fixture
def counting(tmp_path):
    (tmp_path / "counting.py").write_text(COUNTING)
    return f"{tmp_path}/counting.py {tmp_path}/end"


class Batch:
    def __init__(self, cluster, directory, script, *options):
        self.login, self.output = cluster.on("login"), directory / "output"
        self.output.touch()
        sbatch = ["sbatch", "--parsable", "--output", self.output, "--open-mode=append", *options, "--wrap", script]
        self.id = self.slurm(*sbatch).strip()

    def slurm(self, *command):
        return run(*self.login, *command).stdout

    def await_lines(self, start, count):
        wait_until(lambda: len(self.lines(start)) >= count, f"{count} lines start with {start!r} in {self.output}")

    def lines(self, start):
        return [line for line in lines(self.output.read_text()) if line.startswith(start)]

    def await_state(self, state):
        squeue = ["squeue", "--noheader", "--states=all", "--format=%T", "--jobs", self.id]
        wait_until(lambda: self.slurm(*squeue).strip() == state, f"the job is {state}")


@pytest.mark.parametrize(
    "wrapper",
    ['exec "$@"', '"$@"; true', '"$@" & trap "kill -USR1 $!" USR1; trap "kill -USR2 $!" USR2; until wait; do :; done'],
)
def test_each_rank_gets_each_signal_once_through_any_wrapper(wrapper, counting):
    with started(RSRUN, "--nproc-per-node=2", *shell(wrapper), "wrapper", sys.executable, *counting.split()) as job:
        assert lines(job.stdout.readline() + job.stdout.readline()) == ["ready 0", "ready 1"]
        job.send_signal(signal.SIGUSR1)
        job.send_signal(signal.SIGUSR2)
        seen = [job.stdout.readline() for _ in range(4)]
        # A second copy would come before the ranks have saved.
        job.terminate()
        said = lines("".join(seen) + finish(job, code=143).stdout)
        assert said == ["SIGUSR1 0", "SIGUSR1 1", "SIGUSR2 0", "SIGUSR2 1", "saved 0", "saved 1"]


def test_a_rank_without_a_handler_is_spared(tmp_path):
    with started(RSRUN, *shell(f"echo ready; until [ -e {tmp_path}/end ]; do sleep 0.01; done")) as job:
        job.stdout.readline()
        job.send_signal(signal.SIGUSR1)
        read_until(job.stderr, "SIGUSR1 is kept from rank 0")
        (tmp_path / "end").touch()
        finish(job)


@pytest.mark.parametrize(
    ("start", "whom"), [("exec", ["--batch"]), ("exec", []), ("exec", ["--full"]), ("srun", [])], ids=str
)
def test_slurms_signal_reaches_each_rank_once(cluster, counting, tmp_path, start, whom):
    job = Batch(cluster, tmp_path, f"{start} {RSRUN} {counting}", "-N2", "--ntasks-per-node=2")
    job.await_lines("ready", 4)
    job.slurm("scancel", "--signal=USR1", *whom, job.id)
    job.await_lines("SIGUSR1", 4)
    # A second copy would have taken the same ways as this one, and ahead of it.
    job.slurm("scancel", "--signal=USR2", *whom, job.id)
    job.await_lines("SIGUSR2", 4)
    (tmp_path / "end").touch()
    job.await_state("COMPLETED")
    assert job.lines("SIGUSR1") == [f"SIGUSR1 {rank}" for rank in range(4)]


def test_scancel_leaves_the_ranks_time_to_save_and_requeues_nothing(cluster, counting, tmp_path):
    job = Batch(cluster, tmp_path, f"exec {RSRUN} --requeue {counting}", "-N2", "--time=5")
    job.await_lines("ready", 2)
    job.slurm("scancel", job.id)
    job.await_state("CANCELLED")
    assert job.lines("saved") == ["saved 0", "saved 1"], job.output.read_text()


SAVING = """
import os, signal, sys, time
def save(*_):
    print("saving", os.environ["RANK"], flush=True)
    time.sleep(float(sys.argv[1]))
    print("saved", os.environ["RANK"])
    sys.exit()
for number in signal.SIGTERM, signal.SIGUSR1:
    signal.signal(number, save)
print("ready", flush=True)
time.sleep(1000)
"""


@pytest.fixture
def saving(tmp_path):
    (tmp_path / "saving.py").write_text(SAVING)
    return tmp_path / "saving.py"


def test_scancel_reaches_each_rank_once_and_the_grace_is_slurms(cluster, saving, tmp_path):
    # Well below the cluster's real KillWait, so that on a busy machine too the report comes before Slurm's SIGKILL.
    (tmp_path / "scontrol").write_text('#!/bin/sh\n/usr/bin/scontrol "$@" | sed "s/^KillWait.*/KillWait = 3 sec/"\n')
    (tmp_path / "scontrol").chmod(0o755)
    job = Batch(cluster, tmp_path, f"PATH={tmp_path}:$PATH exec {RSRUN} {saving} 1000", "-N2")
    job.await_lines("ready", 2)
    job.slurm("scancel", job.id)
    job.await_state("CANCELLED")
    assert job.lines("saving") == ["saving 0", "saving 1"]
    assert job.lines("rsrun: ranks 0-1 had not stopped after 2.0 s, and got SIGKILL"), job.output.read_text()


@slow
@pytest.mark.parametrize("start", ["", "exec", "srun"])
def test_a_long_save_gets_slurms_whole_grace(scratch_cluster, saving, tmp_path, start):
    settings = scratch_cluster.directory / "etc/slurm/slurm.conf"
    settings.write_text(settings.read_text().replace("KillWait=5", "KillWait=120"))
    run(*scratch_cluster.on("login"), "scontrol", "reconfigure")
    job = Batch(scratch_cluster, tmp_path, f"{start} {RSRUN} {saving} 40", "-N2")
    job.await_lines("ready", 2)
    job.slurm("scancel", job.id)
    job.await_state("CANCELLED")
    assert job.lines("sav") == ["saved 0", "saved 1", "saving 0", "saving 1"], job.output.read_text()


@pytest.mark.parametrize(
    ("minutes", "whom", "state"), [(5, ["--batch"], "PENDING"), (5, [], "PENDING"), (60, ["--batch"], "COMPLETED")]
)
def test_ranks_that_end_on_a_warning_by_sigusr1_are_requeued(cluster, saving, tmp_path, minutes, whom, state):
    job = Batch(cluster, tmp_path, f"exec {RSRUN} --requeue {saving} 0.5", "-N2", f"--time={minutes}")
    job.await_lines("ready", 2)
    job.slurm("scancel", "--signal=USR1", *whom, job.id)
    job.await_state(state)
    assert job.lines("saved") == ["saved 0", "saved 1"]
    assert len(job.lines("rsrun: ")) == 1 + (state == "PENDING"), job.output.read_text()


def test_requeue_says_at_the_start_what_stands_in_its_way(cluster, tmp_path):
    job = Batch(cluster, tmp_path, f"{RSRUN} --requeue --no-python sleep 1000; true", "--no-requeue")
    job.await_lines("hint: start rsrun with exec", 1)
    job.await_lines(f"rsrun: --requeue cannot work, because Slurm job {job.id} may not be requeued", 1)


SCONTROLS = {
    "plain": 'exec /usr/bin/scontrol "$@"',
    # The SIGTERM that follows a requeue finds this one running.
    "slow": 'sleep 0.3; /usr/bin/scontrol "$@" && sleep 0.3',
    "killed once": '[ "$1" = requeue ] && mkdir "$0.killed" 2>&- && kill -KILL $$; exec /usr/bin/scontrol "$@"',
}


@pytest.mark.parametrize(
    ("ending", "scontrol"),
    [("warning", "slow"), pytest.param("time limit", "plain", marks=slow), ("preemption", "killed once")],
)
def test_requeue(scratch_cluster, counting, tmp_path, ending, scontrol):
    (tmp_path / "scontrol").write_text(f"#!/bin/sh\n{SCONTROLS[scontrol]}\n")
    (tmp_path / "scontrol").chmod(0o755)
    script = f"PATH={tmp_path}:$PATH exec {RSRUN} --requeue {counting}"
    job = Batch(scratch_cluster, tmp_path, script, "-N2", "--exclusive", "--time=10")
    job.await_lines("ready", 2)
    if ending == "warning":
        job.slurm("scancel", "--batch", "--signal=TERM", job.id)
    elif ending == "time limit":
        job.slurm("scontrol", "update", f"job={job.id}", "EndTime=now+1")
    else:
        job.slurm("scontrol", "create", "PartitionName=urgent", "Nodes=ALL", "PriorityTier=9")
        job.slurm("sbatch", "--partition=urgent", "-N3", "--exclusive", "--output=/dev/null", "--wrap=true")
    job.await_state("PENDING")
    assert job.lines("saved") == ["saved 0", "saved 1"], job.output.read_text()
    reason = "was preempted" if ending == "preemption" else "is out of time"
    said = [line for line in job.lines("rsrun: ") if "requeue" in line]
    assert said == [f"rsrun: Slurm job {job.id} {reason}, and has been requeued"]


@pytest.mark.parametrize("start", ["exec", "srun"])
def test_a_warning_that_comes_while_the_ranks_stop_for_a_failure_requeues(cluster, tmp_path, start):
    slow_to_stop = f"trap 'echo stopping; until [ -e {tmp_path}/end ]; do sleep 0.1; done; exit' TERM"
    (tmp_path / "rank.sh").write_text(
        f"if [ $RANK = 1 ]; then until [ -e {tmp_path}/fail ]; do sleep 0.1; done; exit 7; fi\n"
        f"{slow_to_stop}; touch {tmp_path}/fail; sleep 1000 & wait"
    )
    # rsrun asks Slurm about the job when it gets the warning, and only then may rank 0 end.
    (tmp_path / "scontrol").write_text(
        f'#!/bin/sh\n[ ! -e {tmp_path}/warned ] || touch {tmp_path}/end\nexec /usr/bin/scontrol "$@"\n'
    )
    (tmp_path / "scontrol").chmod(0o755)
    script = f"PATH={tmp_path}:$PATH {start} {RSRUN} --requeue --max-restarts=3 --no-python sh {tmp_path}/rank.sh"
    job = Batch(cluster, tmp_path, script, "-N2", "--time=10")
    job.await_lines("stopping", 1)
    (tmp_path / "warned").touch()
    job.slurm("scancel", "--signal=TERM", *["--batch"] * (start == "exec"), job.id)
    job.await_lines(f"rsrun: Slurm job {job.id} is out of time, and has been requeued", 1)
    job.await_state("PENDING")


def test_slurms_refusal_to_requeue_is_passed_on(cluster, tmp_path):
    job = Batch(cluster, tmp_path, SLEEP_UNTIL_REQUEUED, "--no-requeue", "--time=10")
    job.await_lines("ready", 1)
    job.slurm("scancel", "--batch", "--signal=TERM", job.id)
    job.await_state("FAILED")
    assert job.lines(f"rsrun: cannot requeue Slurm job {job.id}: Requested operation is presently disabled")


def test_requeue_leaves_the_other_jobs_of_an_array_alone(cluster, tmp_path):
    job = Batch(cluster, tmp_path, SLEEP_UNTIL_REQUEUED, "--array=0-1", "--time=10")
    job.await_lines("ready", 2)
    job.slurm("scancel", "--batch", "--signal=TERM", f"{job.id}_1")
    job.await_lines("rsrun: Slurm job", 1)
    assert "Restarts=0" in job.slurm("scontrol", "show", "job", f"{job.id}_0")
    assert "Restarts=1" in job.slurm("scontrol", "show", "job", f"{job.id}_1")


def test_requeue_outside_slurm():
    assert "--requeue works only in a Slurm job" in rsrun("--requeue", *shell("true"), code=1).stderr


@slow
def test_the_example_saves_with_collectives_after_sigterm_and_resumes_on_fewer_ranks(tmp_path):
    flags, program = ["--preload=torch"], [CHECKPOINT, "--steps=300", "--every=1000"]
    with started(RSRUN, *flags, "--nproc-per-node=3", *program, "--pause=0.2", tmp_path / "resumed") as job:
        read_until(job.stdout, "starting at step 0 on 3 ranks")
        job.send_signal(signal.SIGUSR1)
        wait_until((tmp_path / "resumed").exists, "SIGUSR1 has led to a checkpoint")
        job.terminate()
        step = re.match(r"stopped at step (\d+)", finish(job, code=143).stdout)[1]
    resumed = rsrun(*flags, "--nproc-per-node=2", *program, tmp_path / "resumed").stdout.splitlines()
    assert resumed[0] == f"starting at step {step} on 2 ranks"
    assert resumed[1][:-2] == rsrun(*program, tmp_path / "whole").stdout.splitlines()[1][:-2]
