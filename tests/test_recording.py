"""What --trace writes. test_traces.py has what is made of it."""

import stat
import sys

from harness import PROGRAMS, RSRUN, finish, rsrun, shell, started, static
from trace_files import read_trace

BENCH = ["bench", "all_reduce", "-c", "0", "-w", "0"]
KILLED = """
import os, signal, time, torch, torch.distributed as dist
dist.init_process_group("rsrun")
rank, data = dist.get_rank(), torch.ones(1 << 18)
for _ in range(3):
    dist.all_reduce(data)
dist.recv(data[:5], 1) if rank == 0 else dist.send(data[:5], 0)
if rank == 1:
    dist.recv(data[:1], 0)
    os.kill(os.getpid(), signal.SIGKILL)
work = dist.broadcast(data, 1, async_op=True)
time.sleep(0.5)
dist.send(data[:1], 1)
work.wait()
"""


def test_calls_and_phases_survive_a_kill(tmp_path):
    rsrun("--nproc-per-node=2", "--trace", tmp_path, "--no-python", sys.executable, "-c", KILLED, code=137)
    waiter, killed = read_trace(tmp_path)
    calls = killed.having(kind="ended", operation="all_reduce")
    assert [(call.call, call.member, call.peer, call.bytes) for call in calls] == [
        (n, 1, 2, 1 << 20) for n in (1, 2, 3)
    ]
    for call in calls:
        for kind in "send", "receive", "reduce":
            (phase,) = killed.having(kind=kind, operation="all_reduce", call=call.call)
            assert phase.peer == 0 and phase.bytes > 0 and call.begin <= phase.begin <= phase.end <= call.end
            assert 0 < phase.busy <= phase.end - phase.begin
    assert [each.bytes for each in waiter.having(kind="receive", operation="send_recv", peer=1)] == [20]
    assert [each.kind for each in waiter.having(operation="broadcast", peer=2)] == ["began"]
    assert {stat.S_IMODE(path.stat().st_mode) for path in tmp_path.glob("run-*/*")} == {0o600}


def test_the_disk_is_bounded_and_every_record_is_kept_or_counted(tmp_path):
    def trace(name, calls, *flags):
        rsrun(*BENCH, "-b", "8", "-e", "8", "-n", calls, "--trace", tmp_path / name, *flags)
        return read_trace(tmp_path / name)[0]

    # One rank has no phases, and each call is made in place and out of place.
    few, many = trace("few", 1), trace("many", 40_001, "--trace-size=1")
    dropped = many.heading["dropped_in_memory"] + many.heading["dropped_on_disk"]
    assert len(many.records) == (1 << 20) // 56
    assert len(many.records) + dropped == len(few.records) + 4 * 40_000
    assert many.records[-1].call == few.records[-1].call + 2 * 40_000


def test_nodes_with_different_clocks_agree_on_the_time(cluster, tmp_path):
    job = [RSRUN, *BENCH, "-b", "8", "-e", "8", *static(2), "--trace", tmp_path]
    ahead = ["unshare", "--time", "--fork", "--monotonic=1000"]
    with (
        started(*cluster.on("node1"), *job, "--node-rank=0") as first,
        started(*cluster.on("node2"), *ahead, *job, "--node-rank=1") as second,
    ):
        finish(first), finish(second)
    ranks = read_trace(tmp_path)
    error = sum(rank.heading["clock_error"] for rank in ranks)
    pairs = list(zip(*(rank.having(kind="ended", operation="all_reduce") for rank in ranks), strict=True))
    # Neither can end an all-reduce before the other has begun it.
    assert pairs and all(max(a.begin, b.begin) < min(a.end, b.end) + error for a, b in pairs) and error < 1e9


def test_each_run_and_attempt_keeps_its_own_files(tmp_path):
    for _ in range(2):
        program = shell("sleep 0.2; [ $TORCHELASTIC_RESTART_COUNT = 1 ]")
        rsrun("--max-restarts=1", "--rdzv-id=same", "--trace", tmp_path / "new/dir", *program)
    assert sorted(path.parent.name[-9:] for path in tmp_path.glob("new/dir/*/rank-0.json")) == [
        *["attempt-1"] * 2,
        *["attempt-2"] * 2,
    ]


def test_a_directory_that_cannot_be_written_is_an_error_before_any_rank_starts():
    result = rsrun("--trace", PROGRAMS / "healthy.py/trace", *shell("echo ran"), code=1)
    assert result.stdout == "" and "--trace cannot write to" in result.stderr and "Not a directory" in result.stderr
