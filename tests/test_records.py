"""The record that every job leaves, and `rsrun jobs`, `status`, `logs` and `report`, which read it."""

import json
import os
import re
import shutil
import stat
import time
from pathlib import Path

import pytest
from harness import PROGRAMS, ROOT, RSRUN, c10d, finish, rsrun, run, shell, slow, started, wait_until
from pages import excerpt

SAMPLE = ROOT / "tests/samples/record-v1"
SAYS_WHO = "echo rank $RANK of attempt $TORCHELASTIC_RESTART_COUNT"


@pytest.fixture
def directory():
    return Path(os.environ["XDG_STATE_HOME"]) / "rsrun/jobs"


def summary(*name, before=()):
    return json.loads(run(*before, RSRUN, "status", *name, "--json").stdout)


def jobs():
    return json.loads(rsrun("jobs", "--json", "--all").stdout)["jobs"]


def await_output(text, *options):
    wait_until(lambda: text in rsrun("logs", *options, code=None).stdout, f"the record has {text!r}")


def test_a_job_with_restarts_is_read_from_the_login_node_after_its_nodes_are_gone(cluster, directory, tmp_path):
    fails = '[ $RANK = 3 -a $TORCHELASTIC_RESTART_COUNT != 2 ] && sleep 0.3 && echo "<b>no data</b>" >&2 && exit 7'
    program = shell(f"{SAYS_WHO}; {fails}; [ $TORCHELASTIC_RESTART_COUNT = 2 ] || sleep 100")
    flags = ["--nproc-per-node=2", "--max-restarts=2", "--env=TMPDIR=/run/local"]
    login = cluster.on("login")
    job = re.search(r"Slurm job (\d+)", run(*cluster.salloc("-N2"), RSRUN, *flags, *program).stderr)[1]

    record = summary(job, before=login)
    assert (record["state"], record["restarts"], record["exit_code"]) == ("success", 2, 0)
    assert record["nodes"] == [{"host": "node1", "ranks": 2}, {"host": "node2", "ranks": 2}]
    assert [attempt["outcome"] for attempt in record["attempts"]] == ["rank_failed", "rank_failed", "success"]
    assert "| <b>no data</b>" in record["attempts"][0]["verdict"]
    assert sum(record["seconds"].values()) == pytest.approx(record["running_seconds"], abs=0.01)
    assert re.search(r"\n1 .* rank 3 \(node2\) failed first", run(*login, RSRUN, "status").stdout)

    assert run(*login, RSRUN, "logs", job).stdout == "".join(f"[rank {n}] rank {n} of attempt 2\n" for n in range(4))
    assert rsrun("logs", job, "--rank=3", "--attempt=0").stdout == "rank 3 of attempt 0\n<b>no data</b>\n"
    assert "has no rank 4: attempt 2 had 4 ranks" in rsrun("logs", "--rank=4", code=1).stderr
    assert "has no attempt 3" in rsrun("logs", "--attempt=3", code=1).stderr
    assert "no record of a job called other" in rsrun("logs", "other", code=1).stderr

    assert re.search(rf"\n{job} .* success +4 +2 .* 2 +bash", rsrun("jobs").stdout)
    assert re.fullmatch(r"HOST.*\nnode2 +2 .*\n", rsrun("jobs", "--nodes").stdout)
    rsrun("report", cwd=tmp_path)
    page = (tmp_path / f"rsrun-{job}.html").read_text()
    assert "&lt;b&gt;no data" in page
    assert not re.search("<b>|<script|src=|href=", page)
    modes = sorted(stat.S_IMODE(path.stat().st_mode) for path in [directory, *directory.iterdir()])
    assert modes == [0o600, 0o600, 0o700]


def test_a_record_survives_sigkill():
    with started(RSRUN, "--rdzv-id=killed", "--nproc-per-node=2", *shell(f"{SAYS_WHO}; sleep 100")) as job:
        await_output("rank 1 of")
        assert jobs()[0]["state"] == "running"
        job.kill()
        job.wait()
    assert jobs()[0]["state"] == "lost"
    wait_until(lambda: "without a verdict" in rsrun("status", "killed", code=None).stdout, "the job has gone")
    assert rsrun("logs", "killed", "--rank=0").stdout == "rank 0 of attempt 0\n"


@pytest.mark.parametrize("restarts", [0, 1])
def test_another_node_continues_the_record_and_the_alerts_of_a_lost_coordinator(cluster, agent, restarts, tmp_path):
    flags = [*c10d("2:3"), f"--max-restarts={restarts}", f"--on-event=cat >>{tmp_path}/events"]
    nodes = [agent(node, *flags, *shell(f"{SAYS_WHO}; [ $WORLD_SIZE = 2 ] || sleep 100")) for node in (1, 2, 3)]
    await_output("rank 2 of")
    cluster.signal_rsrun("node1", "KILL")
    for node in nodes[1:]:
        finish(node, code=1 - restarts)

    assert len(jobs()) == 1
    record = summary("job")
    assert [attempt["outcome"] for attempt in record["attempts"]] == ["node_lost", "success"][: restarts + 1]
    assert record["state"] == record["attempts"][-1]["outcome"]
    assert "rank 0 of attempt 0" in rsrun("logs", "--attempt=0").stdout
    events = [json.loads(line)["event"] for line in (tmp_path / "events").read_text().splitlines()]
    assert events == ["started", "node_lost", *["restarted"] * restarts, "finished"]
    assert rsrun("jobs", "--nodes").stdout.endswith("--exclude='node1'\n")


def test_the_status_says_when_a_slurm_job_has_not_started_rsrun(cluster):
    login = cluster.on("login")
    job = run(*login, "sbatch", "--parsable", "--hold", "--output=/dev/null", "--wrap=sleep 100").stdout.strip()
    assert f"Slurm job {job} is still waiting in the queue" in run(*login, "rsrun", "status", job, code=1).stderr
    rsrun("--no-python", "true")
    run(*login, "scontrol", "release", job)
    wait_until(lambda: "RUNNING" in run(*login, "squeue", "--format=%T").stdout, "the job runs")
    status = run(*login, "rsrun", "status")
    assert f"Slurm job {job} runs no rsrun at the moment" in status.stderr and "has succeeded" in status.stdout


def test_a_requeued_job_continues_its_record(cluster, tmp_path):
    login = cluster.on("login")
    script = "exec rsrun --no-python sh -c 'echo run ${SLURM_RESTART_COUNT:-0}; [ $SLURM_RESTART_COUNT ] || sleep 100'"
    job = run(*login, "sbatch", "--parsable", "--requeue", "-N2", "--wrap", script, cwd=tmp_path).stdout.strip()
    await_output("[rank 1] run 0")
    run(*login, "scontrol", "requeue", job)
    wait_until(lambda: "PENDING" in run(*login, "squeue", "--format=%T").stdout, "the first run has ended")
    assert run(*login, "rsrun", "status").stderr == f"rsrun: Slurm job {job} is waiting in the queue\n"
    run(*login, "scontrol", "update", f"job={job}", "StartTime=now+2")
    wait_until(lambda: jobs()[-1]["state"] == "success", "the second run has ended")

    assert len(jobs()) == 1
    record = summary(job)
    assert [attempt["outcome"] for attempt in record["attempts"]] == ["interrupted", "success"]
    assert record["seconds"]["queued"] > 0.5
    assert [rsrun("logs", "--rank=1", f"--attempt={n}").stdout for n in (0, 1)] == ["run 0\n", "run 1\n"]


def test_follow_prints_each_line_once_over_a_restart(tmp_path):
    script = f"{SAYS_WHO}; until [ -e {tmp_path}/go ]; do sleep 0.05; done; printf 'f\\303\\274r'; exit 1"
    with started(RSRUN, "--max-restarts=1", *shell(script)) as job:
        await_output("rank 0")
        with started(RSRUN, "logs", "--follow", "--rank=0") as follower:
            assert follower.stdout.readline() == "rank 0 of attempt 0\n"
            (tmp_path / "go").touch()
            assert finish(follower).stdout == "f\xfcr\nrank 0 of attempt 1\nf\xfcr\n"
        finish(job, code=1)


def test_the_record_has_the_end_of_long_output_and_a_log_dir_has_all_by_global_rank(cluster, tmp_path):
    flags = ["--nproc-per-node=2", f"--log-dir={tmp_path}/logs-%j", "--redirects=3"]
    said = run(*cluster.salloc("-N2"), RSRUN, *flags, *shell("seq ${RANK}00000")).stderr
    logs, whole = tmp_path / f"logs-{re.search(r'Slurm job ([0-9]+)', said)[1]}", run("seq", 300000).stdout
    assert [path.read_text() for path in logs.glob("*/by_rank/3/attempt_0/stdout.log")] == [whole]
    assert len(list(logs.glob("*/attempt_0/*/stdout.log"))) == 4
    assert rsrun("logs", "--rank=3").stdout == whole

    shutil.rmtree(logs)
    note, _, end = rsrun("logs", "--rank=3").stdout.partition("\n")
    assert note == f"[{len(whole) - len(end)} bytes are not in the record]"
    assert whole.endswith("\n" + end)
    assert len(end) > 16_000


def test_no_secret_is_stored_or_sent(directory, tmp_path):
    env = {"HF_TOKEN": "hf_0123456789", "RSRUN_SECRET": "of-the-job-itself"}
    flags = ["--env=WANDB_API_KEY=abcdefabcdef", f"--on-event=cat >>{tmp_path}/events"]
    program = [*shell('echo "$HF_TOKEN $RSRUN_SECRET $WANDB_API_KEY $1" >&2; exit 1'), "--password", "correct-horse"]
    assert "hf_0123456789" in rsrun(*flags, *program, env=env, code=1).stderr
    stored = "".join(path.read_text() for path in [*directory.iterdir(), tmp_path / "events"])
    assert not re.search("0123456789|of-the-job|abcdefabcdef|correct-horse", stored)
    assert rsrun("logs", "--rank=0").stdout == "*** *** *** ***\n"


def test_a_home_that_cannot_be_written_or_that_hangs_fails_no_job(tmp_path):
    source = """#include <string.h>
    #include <sys/syscall.h>
    #include <unistd.h>
    int mkdir(const char* path, unsigned mode) {
      while (strstr(path, "/stuck/")) pause();
      return syscall(SYS_mkdirat, -100, path, mode);
    }"""
    run("cc", "-xc", "-shared", "-fPIC", "-o", tmp_path / "hang.so", "-", input=source)
    (tmp_path / "file").touch()
    for home, reason in ("file", "cannot write"), ("stuck", "its directory does not answer"):
        env = {"XDG_STATE_HOME": tmp_path / home, "LD_PRELOAD": tmp_path / "hang.so"}
        assert len(rsrun(*shell("true"), env=env).stderr.splitlines()) == 1
        assert f"this job's record is incomplete: {reason}" in rsrun(*shell("exit 3"), env=env, code=3).stderr


def test_the_oldest_records_are_pruned_but_no_running_jobs_and_no_other_files(directory):
    directory.mkdir(parents=True)
    for number in range(10):
        for path in (directory / f"{number:013}+1+old.{kind}" for kind in ("json", "output")):
            path.touch()
            os.truncate(path, 4 << 20)
            os.utime(path, (0, time.time() if number == 0 else 0))
    (directory / "notes.txt").touch()
    with started(RSRUN, *shell("sleep 100")):
        wait_until((directory.parent / "pruned").exists, "the records are pruned")
    assert [int(path.name[:13]) for path in sorted(directory.glob("*old.json"))] == [0, 3, 4, 5, 6, 7, 8, 9]
    assert (directory / "notes.txt").exists()


def test_a_record_of_version_1_opens_and_is_shown_as_in_the_manual(directory, tmp_path):
    shutil.copytree(SAMPLE, directory)
    env = {"TZ": "UTC"}
    assert rsrun("jobs", env=env).stdout == excerpt("docs/records.md", "JOB ")
    assert rsrun("status", "night", env=env).stdout == excerpt("docs/records.md", "job night")
    assert "OSError: cannot read shard 17" in rsrun("logs", "--attempt=0", "--rank=3").stdout
    rsrun("report", "--output", tmp_path / "page.html")


def test_a_host_is_to_be_excluded_once_ranks_of_two_jobs_have_failed_there(directory):
    shutil.copytree(SAMPLE, directory)
    assert json.loads(rsrun("jobs", "--nodes", "--json").stdout)["exclude"] == ""
    shutil.copy(*SAMPLE.glob("*.json"), directory / "2000000000000+1+again.json")
    assert rsrun("jobs", "--nodes").stdout.endswith("\n--exclude='node2'\n")


def test_a_damaged_or_newer_record_is_named_and_hides_no_other(directory):
    shutil.copytree(SAMPLE, directory)
    (directory / "2000000000000+1+damaged.json").write_text('{"version": 1, "comm')
    (directory / "2000000000001+1+newer.json").write_text('{"version": 2}')
    listing = rsrun("jobs")
    assert "\nnight " in listing.stdout
    assert re.search(r"cannot read .*damaged.json.*\n.*newer.json: it has version 2", listing.stderr), listing.stderr


@slow
@pytest.mark.timeout(600)
def test_injected_delays_appear_in_the_account_of_time():
    flags = ["--nproc-per-node=2", "--comm=bundled", "--preload=torch", "--max-restarts=1", "--hang-timeout=60"]
    with started(RSRUN, *flags, PROGRAMS / "delays.py", env={"LAUNCHED": time.time()}) as job:
        said = job.stderr.read()
        assert job.wait() == 0, said
    assert said.count("is a straggler") == 1, said
    seconds = summary()["seconds"]
    print(seconds)
    injected = {"start_up": 60, "training": 40, "stragglers": 40, "hangs": 60, "restarts": 40}
    assert {part: seconds[part] for part in injected} == pytest.approx(injected, rel=0.05)
