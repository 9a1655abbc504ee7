"""Ranks that keep others waiting are named, on stock gloo, and healthy jobs are left alone."""

import json
import re
import sys
import time

import pytest
from harness import (
    PROGRAMS,
    PYTHONS,
    RSRUN,
    finish,
    read_until,
    rsrun,
    run,
    screen_of,
    shell,
    slow,
    started,
    wait_until,
)

FAULTY = PROGRAMS / "faulty.py"
HEALTHY = PROGRAMS / "healthy.py"


def hung(*arguments, env=None):
    """The verdict on a job that --hang-timeout ends."""
    result = rsrun("--nproc-per-node=2", "--hang-timeout=3", "--shutdown-timeout=1", *arguments, code=124, env=env)
    return screen_of(result.stderr)


@pytest.fixture
def gated(scratch_cluster, tmp_path):
    """Runs faulty.py on two nodes, with a change to the cluster after rsrun has tried its network."""

    def run_job(*arguments, change=lambda store_port: None):
        program = [FAULTY, *arguments, "--gate", tmp_path / "gate"]
        with started(*scratch_cluster.salloc("-N2"), RSRUN, "--hang-timeout=4", *program) as job:
            assert [job.stdout.readline() for _ in range(2)] == ["imported\n"] * 2
            change(job.stderr.readline().rpartition(":")[2].strip())
            (tmp_path / "gate").touch()
            result = finish(job, code=None)
        assert result.returncode != 0
        return screen_of(result.stderr)

    return run_job


@slow
def test_a_rank_stuck_before_init_gets_a_line_and_then_a_report(cluster):
    with started(*cluster.salloc("-N3"), RSRUN, "--wait-notice=3", FAULTY, "stuck") as job:
        said = read_until(job.stderr, "ranks 0-1 (node[1-2]) are waiting in init_process_group").splitlines()
        assert job.poll() is None
    line = (
        r"rsrun: after .* s, 2 of 3 ranks wait in init_process_group for rank 2 \(node3\), "
        r"which is asleep at faulty.py:\d+ in load_data, before init_process_group"
    )
    assert re.fullmatch(line, said[1]) and re.fullmatch(line, said[2]), said
    assert said[3] == "  rank 2 (node3) is asleep"
    assert [frame.split()[-1] for frame in said[4:7]] == ["<module>", "misbehave", "load_data"]


def test_a_rank_that_skips_a_collective_and_waits(cluster):
    result = run(*cluster.salloc("-N3"), RSRUN, "--hang-timeout=4", FAULTY, "skip_and_wait", code=124)
    verdict = screen_of(result.stderr)
    assert "2 of 3 ranks wait in all_reduce (collective 4) for rank 2 (node3), which is asleep at" in verdict
    assert "in load_data" in verdict.splitlines()[0]


@pytest.mark.parametrize(
    ("fault", "state", "place"),
    [
        ("busy", "is busy at", "in spin"),
        ("gil", "is asleep at", "in hold_the_gil"),
        ("stopped", "is stopped", ""),
        ("disk", "is in uninterruptible I/O", ""),
    ],
)
def test_what_the_absent_rank_is_doing(fault, state, place):
    headline = hung(FAULTY, fault).splitlines()[0]
    assert re.search(rf"waits in all_reduce \(collective 4\) for rank 1 \(\S+\), which {state}.*{place}", headline)


def test_ranks_that_wait_for_each_other():
    verdict = hung(FAULTY, "deadlock")
    assert re.search(r"rank 0 \(\S+\) is waiting in all_reduce", verdict), verdict
    assert re.search(r"rank 1 \(\S+\) is waiting in recv with rank 0", verdict), verdict
    assert "hint: all ranks of a group must make the same calls" in verdict


@pytest.mark.parametrize("version", ["2.1", pytest.param("2.11", marks=slow)])
def test_older_torch(version):
    verdict = hung(FAULTY, "skip_and_wait", env={"PYTHON_EXEC": PYTHONS[version]})
    assert re.search(r"1 of 2 ranks waits in all_reduce.* for rank 1 .* in load_data", verdict), verdict


@pytest.mark.parametrize("recorder", [(-1, 1000), (2**70, 3)], ids=["in_its_first_call", "unreadable_for_a_while"])
def test_nccls_recorder_cannot_hide_a_hang(recorder):
    verdict = hung(FAULTY, "skip_and_wait", "--nccl-count", *recorder)
    assert re.search(r"1 of 2 ranks waits in all_reduce \(collective 4\) for rank 1 .* in load_data", verdict), verdict


def test_a_wait_that_has_ended_is_not_kept_by_unreadable_answers(tmp_path):
    (tmp_path / "job.py").write_text(
        "import os, time, torch\n"
        "while os.environ['RANK'] == '1' and not os.path.exists('go'): time.sleep(0.01)\n"
        "torch.distributed.init_process_group('gloo')\n"
        "torch._C._distributed_c10d._dump_nccl_trace_json = lambda *_: 'no JSON'\n"
        "print('joined', flush=True)\n"
        "time.sleep(1000)\n"
    )

    def calls():
        status = rsrun("status", job.pid, "--json", code=None).stdout
        return status and [rank["call"] for rank in json.loads(status)["ranks"]]

    with started(RSRUN, "--nproc-per-node=2", "--preload=torch", "job.py", cwd=tmp_path) as job:
        wait_until(lambda: calls() == ["init_process_group", None], "rank 0 waits")
        (tmp_path / "go").touch()
        assert [job.stdout.readline() for _ in range(2)] == ["joined\n"] * 2
        wait_until(lambda: calls() == [None, None], "no rank waits")


def test_a_rank_that_waits_on_our_backend():
    verdict = hung(FAULTY, "busy", "--backend=rsrun")
    assert re.search(r"1 of 2 ranks waits in all_reduce.* for rank 1 .* in spin", verdict), verdict


def test_a_wait_in_ddps_backward_pass_is_read_from_the_flight_recorder():
    verdict = hung(FAULTY, "skip_and_wait", "--ddp")
    assert re.search(r"1 of 2 ranks waits in all_reduce.* for rank 1 .* in load_data", verdict), verdict


def test_without_the_hook_the_store_tells_who_waits():
    script = "import torch; torch.distributed.init_process_group('gloo')"
    verdict = hung(*shell(f'[ $RANK = 0 ] || exec sleep 1000; exec {sys.executable} -I -c "{script}"'))
    assert re.search(r"waits in init_process_group for rank 1 .* not connected to the store", verdict), verdict


def test_gloos_own_timeout_blames_the_absent_rank():
    verdict = screen_of(rsrun("--nproc-per-node=2", FAULTY, "skip_and_wait", "--timeout=5", code=1).stderr)
    assert re.match(r"error: rank 1 \(\S+\) is asleep at faulty.py:\d+ in load_data, and left", verdict), verdict


def test_a_rank_that_calls_another_port(gated):
    assert re.search(r"rank 1 \(node2\) is calling \S+:1 for the store, but the job's store is at", gated("other_port"))


@pytest.mark.parametrize(
    ("interface", "address"),
    [("lo", "127.0.0.1, a loopback address"), ("docker0", "172.17.0.1 (docker0), which other")],
)
def test_ranks_that_publish_a_useless_address(gated, interface, address):
    verdict = gated("none", "--interface", interface)
    assert f"ranks 0-1 (node[1-2]) have told the others to connect to {address}" in verdict


@slow
def test_a_pair_that_cannot_connect(gated, scratch_cluster):
    def close_all_but(store_port):
        chain = "add table inet t; add chain inet t in { type filter hook input priority 0; }"
        rule = f"add rule inet t in tcp dport != {store_port} tcp dport 32768-60999 tcp flags == syn drop"
        scratch_cluster.change(["node1", "node2"], f"nft '{chain}; {rule}'")

    verdict = gated("none", change=close_all_but)
    assert re.search(r"rank \d \(node\d\) cannot reach rank \d \(node\d\): packets to 10\.78", verdict), verdict


@slow
def test_a_minutes_work_on_rank_0_gets_one_neutral_line(tmp_path):
    (tmp_path / "end").touch()
    said = rsrun("--nproc-per-node=2", HEALTHY, tmp_path / "end", 60).stderr.splitlines()
    said = [line for line in said[1:] if "init_process_group" not in line]
    assert re.fullmatch(r"rsrun: after .*, 1 of 2 ranks waits in barrier .* for rank 0 .* at healthy.py:.*", said[-2])
    assert said[-1].startswith("rsrun: that wait is over")
    assert all(line.startswith("rsrun: that wait is over") for line in said[:-2])


@slow
def test_slow_imports_and_a_rank_that_finishes_early_get_no_line(tmp_path):
    (tmp_path / "slow.py").write_text("import time; time.sleep(2)")
    (tmp_path / "job.py").write_text(
        "import os, slow, time, torch.distributed as dist\n"
        "open(f'imported{os.environ[\"RANK\"]}', 'w')\n"
        "while not all(map(os.path.exists, ['imported0', 'imported1'])): time.sleep(0.01)\n"
        "dist.init_process_group('gloo')\n"
        "dist.barrier()\n"
        "time.sleep(5 * dist.get_rank())\n"
    )
    result = rsrun("--nproc-per-node=2", "--wait-notice=2", "--hang-timeout=3", "job.py", cwd=tmp_path)
    assert len(result.stderr.splitlines()) == 1, result.stderr


@slow
def test_100_stack_requests_on_saturated_cores_harm_nothing(tmp_path):
    spinner = ["sh", "-c", "while :; do :; done"]
    with started(RSRUN, "--nproc-per-node=2", "--wait-notice=20", HEALTHY, tmp_path / "end", 0) as job:
        assert [job.stdout.readline() for _ in range(2)] == ["training\n"] * 2
        ask = f"for i in $(seq 100); do {RSRUN} status {job.pid} --stacks --json || exit; done"
        with started(*spinner), started(*spinner), started("sh", "-c", ask) as asker:
            answers = [json.loads(asker.stdout.readline()) for _ in range(10)]
        answers += map(json.loads, run("sh", "-c", ask.replace("seq 100", "seq 90")).stdout.splitlines())
        (tmp_path / "end").touch()
        assert len(finish(job).stderr.splitlines()) == 1
    assert len(answers) == 100
    assert all(rank["stack"][0]["file"] == str(HEALTHY) for answer in answers for rank in answer["ranks"])


def test_a_short_stall_of_a_node_is_not_a_death(cluster, tmp_path):
    program = shell(f"echo ready; until [ -e {tmp_path}/end ]; do sleep 0.05; done")
    with started(*cluster.salloc("-N2"), RSRUN, *program) as job:
        assert [job.stdout.readline() for _ in range(2)] == ["ready\n"] * 2
        cluster.signal_rsrun("node2", "STOP")
        time.sleep(5)
        cluster.signal_rsrun("node2", "CONT")
        (tmp_path / "end").touch()
        assert len(finish(job).stderr.splitlines()) == 1


@slow
def test_a_hang_timeout_uses_a_restart():
    fault = f'[ $TORCHELASTIC_RESTART_COUNT = 0 ] && f=stuck || f=none; exec {sys.executable} {FAULTY} "$f"'
    result = rsrun("--nproc-per-node=2", "--hang-timeout=4", "--max-restarts=1", *shell(fault))
    assert "rsrun: restarting: --hang-timeout" in result.stderr
    assert result.stdout.count("done") == 2
