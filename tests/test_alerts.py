"""`--on-event` and `--metrics`. tests/rigs has Prometheus itself."""

import json
import re
import socket
import urllib.request

import pytest
from harness import PROGRAMS, ROOT, RSRUN, finish, read_until, rsrun, run, shell, slow, started, wait_until
from pages import excerpt


def events_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def samples(text):
    return {name: float(value) for name, value in re.findall(r"(?m)^(rsrun_.*) (\S+)$", text)}


@pytest.mark.parametrize("launcher", [["salloc", "--quiet", "-N2"], ["srun", "-N2"]], ids=["head", "tasks"])
def test_each_event_comes_once_for_the_job(cluster, launcher, tmp_path):
    program = shell("[ $TORCHELASTIC_RESTART_COUNT = 1 ] || { [ $RANK = 1 ] && exit 5; sleep 100; }")
    flags = ["--max-restarts=1", f"--on-event=cat >>{tmp_path}/events"]
    run(*cluster.on("login"), *launcher, RSRUN, *flags, *program)
    events = events_in(tmp_path / "events")
    kinds = [(event["event"], event["attempt"]) for event in events]
    assert kinds == [("started", 0), ("rank_failed", 0), ("restarted", 1), ("finished", 1)]
    shown = json.loads(excerpt("docs/records.md", '{"attempt"'))
    assert events[1] == shown | {key: events[1][key] for key in ("time", "job", "text")}
    assert re.fullmatch(re.sub(r"[\d.]{3,}", "[0-9.]+", shown["text"].replace("(node2)", "..*")), events[1]["text"])
    assert events[-1]["exit_code"] == 0


def test_a_stall_is_one_event_and_the_end_is_told_after_slurms_signal(cluster, tmp_path):
    flags = ["--preload=torch", "--wait-notice=0.5", f"--on-event=sleep 0.2; cat >>{tmp_path}/events"]
    login = cluster.on("login")
    with started(*login, "srun", "-N1", RSRUN, *flags, PROGRAMS / "public_hangs.py", "stale_lock") as job:
        read_until(job.stderr, "  rank 0 (node1) is asleep")
        run(*login, "scancel", "--user=root")
        wait_until(lambda: events_in(tmp_path / "events")[-1]["event"] == "finished", "the last event has come")
    events = events_in(tmp_path / "events")
    (stall,) = [event for event in events if "stale_lock" in event["text"]]
    assert (stall["event"], events[-1]["exit_code"]) == ("stalled", 143)


@slow
def test_a_persistent_straggler_gets_one_line_and_one_event(tmp_path):
    flags = ["--nproc-per-node=2", "--comm=bundled", "--preload=torch", "--wait-notice=1"]
    program = [PROGRAMS / "uneven_steps.py", "--steps=40", "--late-rank=1", "--delay=0.4"]
    said = rsrun(*flags, f"--on-event=cat >>{tmp_path}/events", *program).stderr
    assert len(re.findall(r"rsrun: rank 1 \S+ is a straggler", said)) == 1, said
    assert [event["ranks"] for event in events_in(tmp_path / "events") if event["event"] == "straggler"] == [[1]]


def test_a_command_that_fails_or_leaves_a_process_harms_nothing(survivors):
    result = rsrun("--on-event=setsid sleep 1000 & echo no route; exit 7", *shell("echo trained"))
    assert result.stdout == "trained\n"
    assert sorted(result.stderr.splitlines())[:-1] == ["rsrun: --on-event has failed: no route (exit code 7)"] * 2
    assert not survivors()


@slow
def test_a_command_that_hangs_holds_up_no_restart(survivors):
    program = shell("echo $TORCHELASTIC_RESTART_COUNT; exit $((1 - TORCHELASTIC_RESTART_COUNT))")
    result = rsrun("--on-event=sleep 1000", "--max-restarts=1", *program)
    assert result.stdout == "0\n1\n"
    assert "has not taken the last events 10 s after" in result.stderr
    assert not survivors()


def test_a_file_of_metrics_is_kept_current_and_has_the_final_values(tmp_path):
    name, file = 'a "b"', tmp_path / 'new/a "b".prom'
    flags = [f"--rdzv-id={name}", f"--metrics={tmp_path}/new/%j.prom", "--nproc-per-node=2", "--max-restarts=1"]
    job_id = r'job_id="a \"b\""'
    with started(RSRUN, *flags, *shell(f"until [ -e {tmp_path}/end ]; do sleep 0.05; done; exit 4")) as job:
        wait_until(lambda: file.exists() and 'rank="1"' in file.read_text(), "the ranks have metrics")
        running = samples(file.read_text())
        (tmp_path / "end").touch()
        finish(job, code=4)
    assert running[f"rsrun_running{{{job_id}}}"] == 1
    assert running[f'rsrun_rank_memory_bytes{{{job_id},rank="1",host="{socket.gethostname()}"}}'] > 1 << 20
    final = samples(file.read_text())
    names = ["running", "exit_code", "restarts_total", "failures_total", "ranks"]
    assert [final[f"rsrun_{name}{{{job_id}}}"] for name in names] == [0, 4, 1, 2, 2]
    assert list(file.parent.iterdir()) == [file]

    shipped = "".join(path.read_text() for path in (ROOT / "configs/monitoring").iterdir())
    assert set(re.findall(r"rsrun_\w+", shipped)) <= set(re.findall(r"# TYPE (\w+)", file.read_text()))


def test_metrics_are_served_past_an_idle_client_and_a_taken_port_fails_no_job():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        assert "--metrics cannot listen on" in rsrun(f"--metrics=127.0.0.1:{port}", *shell("sleep 0.5")).stderr
    with started(RSRUN, "--rdzv-id=served", f"--metrics=127.0.0.1:{port}", *shell("echo ready; sleep 100")) as job:
        job.stdout.readline()
        wait_until(lambda: socket.socket().connect_ex(("127.0.0.1", port)) == 0, "rsrun listens")
        with socket.create_connection(("127.0.0.1", port)):
            opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
            text = opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()
    assert samples(text)['rsrun_running{job_id="served"}'] == 1


@pytest.mark.parametrize("target", ["9400", "localhost:", "localhost:99999", "http://localhost:9400"])
def test_what_is_neither_a_file_nor_an_address_is_refused(target):
    assert "--metrics" in rsrun(f"--metrics={target}", *shell("true"), code=2).stderr
