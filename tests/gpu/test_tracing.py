"""What kernels record, and what marks record of NVIDIA's library."""

import json
import re

import pytest
from harness import ROOT, RSRUN, finish, read_until, rsrun, started, wait_until
from one_gpu import CASES, RECENT_NCCL, SPINNING, THREAD_PATHS, as_threads, said
from trace_files import read_trace

MILLISECOND = 1_000_000
PATHS = {
    "stream_waits": ("bundled", {}),
    "spinning": ("bundled", SPINNING),
    "relayed": ("bundled", {"RANKS_PER_NODE": 1}),
    "forwarded": ("auto", {**RECENT_NCCL, "NCCL_ALGO": "Ring"}),
    "forwarded_from_the_start": ("auto", RECENT_NCCL),
}


@pytest.mark.parametrize("path", [*THREAD_PATHS, "file"])
def test_replayed_kernels_record_their_phases_on_the_hosts_clock(path, tmp_path):
    flags = ["--trace", tmp_path]
    if path == "file":
        rsrun("algo", "export", "allreduce", "--ranks=3", "--algorithm=one-shot", "-o", tmp_path / "file.xml")
        flags += ["--algo", tmp_path / "file.xml"]
    result = as_threads("late_rank", *flags, env=THREAD_PATHS.get(path, {}))
    (rank,) = read_trace(tmp_path)
    error = rank.heading["clock_error"] + MILLISECOND // 10
    assert rank.heading["dropped_in_memory"] == 0
    bounds = list(zip(*(map(int, said(result, word)) for word in ("launched ", "finished ")), strict=True))
    assert len(bounds) == 10
    told_apart = 0
    for call, (launched, finished) in enumerate(bounds, 1):
        of_call = {"operation": "all_reduce", "call": call, "venue": "gpu"}
        ended = sorted(rank.having(kind="ended", **of_call), key=lambda each: each.member)
        assert [each.member for each in ended] == [0, 1, 2] and len(rank.having(kind="began", **of_call)) == 3
        assert all(launched - error < each.begin < each.end < finished + error for each in ended)
        assert ended[2].begin > launched + 20 * MILLISECOND - error
        for kind in "send", "receive", "reduce":
            assert {each.peer for each in rank.having(kind=kind, member=0, **of_call)} == {1, 2}
        if path != "file":
            waits = rank.having(kind="wait", member=0, **of_call)
            for_prompt, for_late = (sum(each.busy for each in waits if each.peer == peer) for peer in (1, 2))
            lateness = ended[2].begin - max(ended[0].begin, ended[1].begin)
            # On a GPU that other tests keep busy, all three may start together.
            least = lateness / 2 - MILLISECOND // 10
            assert for_late > least
            told_apart += for_late - for_prompt > least
    # A stream waits for all peers at once. A kernel does not, but may lose the GPU while it waits for the prompt one.
    assert path in ("stream_waits", "file") or told_apart >= 8
    messages = [each for each in rank.having(operation="send_recv") if each.kind in ("send", "receive")]
    assert {(each.kind, each.member, each.bytes) for each in messages} == {("send", 0, 4004), ("receive", 1, 4004)}


def straggling(path, *flags, until, ending="abort"):
    comm, env = PATHS[path]
    launch = [*["--share-gpus"] * (path != "forwarded_from_the_start"), "--nproc-per-node=3", f"--comm={comm}", *flags]
    return started(RSRUN, *launch, CASES, "straggler", until, ending, env=env)


@pytest.mark.parametrize("path", PATHS)
def test_a_trace_names_the_late_rank_after_an_abort_or_a_kill(path, tmp_path):
    ending = "kill" if path in ("spinning", "forwarded") else "abort"
    with straggling(path, "--trace", tmp_path, until=ROOT, ending=ending) as job:
        finish(job, 137 if ending == "kill" else 0)
    ranks, venue = read_trace(tmp_path), "forwarded" if "forwarded" in path else "gpu"
    calls = [
        {(each.communicator, each.call) for each in rank.having(kind="ended", bytes=1 << 20, venue=venue)}
        for rank in ranks
    ]
    assert len(calls[0]) == 21 and calls[0] == calls[1] == calls[2] and all(name for name, _ in calls[0])
    assert bool(ranks[0].having(venue="relay", kind="receive")) == (path == "relayed")
    summary = rsrun("trace", tmp_path).stdout
    assert re.search(r"rank 1 \S+ arrives late", summary), summary


# Only one forwarded call in sixteen is timed, and other tests' time slices would count as its waits.
@pytest.mark.parametrize("path", ["stream_waits", "spinning", pytest.param("forwarded", marks=pytest.mark.alone)])
def test_the_status_names_the_straggler_without_a_trace(path, tmp_path):
    with straggling(path, until=tmp_path / "stop") as job:
        read_until(job.stdout, "training")
        wait_until(lambda: json.loads(rsrun("status", job.pid, "--json").stdout)["stragglers"] == [1], "it is named")
        (tmp_path / "stop").touch()
        finish(job)
