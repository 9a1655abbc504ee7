"""`rsrun trace` on the traces of real jobs. The rules have their own tests, in launcher/trace."""

import collections
import itertools
import json
from html.parser import HTMLParser

from harness import PROGRAMS, RSRUN, rsrun, run

STEPS = PROGRAMS / "uneven_steps.py"
BENCH = ["bench", "all_reduce", "-b", "1m", "-e", "1m", "-c", "0"]
MARKUP = "</title><script>alert(1)</script><img src=x onerror='alert(\"2\")'>&lt;"


def answers(trace):
    summary = rsrun("trace", trace).stdout
    return dict(line.split(": ", 1) for line in summary.splitlines() if line.startswith(("arrivals", "links"))), summary


def test_a_late_rank_is_named(cluster, tmp_path):
    flags = ["--nproc-per-node=2", "--comm=bundled", "--preload=torch", "--trace", tmp_path]
    run(*cluster.salloc("-N3"), RSRUN, *flags, STEPS, "--steps=20", "--late-rank=3", "--delay=0.2")
    found, summary = answers(tmp_path)
    assert found == {"arrivals": "rank 3 (node2) arrives late", "links": "nothing stands out"}, summary


def test_a_rate_limited_node_is_named(scratch_cluster, tmp_path):
    scratch_cluster.change(["node2"], "tc qdisc add dev ib0 root tbf rate 100mbit burst 64k latency 50ms")
    bench = ["bench", "all_gather", "-b", "1536k", "-e", "1536k", "-n", "20", "-c", "0"]
    run(*scratch_cluster.salloc("-N3"), RSRUN, *bench, "--interface=ib0", "--trace", tmp_path)
    found, summary = answers(tmp_path)
    assert found["arrivals"] == "nothing stands out" and found["links"].startswith("node2 sends "), summary


def test_stock_gloo_shows_a_late_rank_but_no_links(tmp_path):
    rsrun("--nproc-per-node=2", "--trace", tmp_path, STEPS, "--steps=12", "--late-rank=0", "--delay=0.2")
    found, summary = answers(tmp_path)
    assert found["arrivals"].startswith("rank 0 (") and found["links"] == "cannot be told", summary
    assert "--comm bundled" in summary


def test_the_chrome_trace_holds_every_call_and_no_track_overlaps(tmp_path):
    rsrun(*BENCH, "--nproc-per-node=3", "--trace", tmp_path, "-n", "7", "-w", "0")
    rsrun("trace", tmp_path)
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    processes = {event["pid"]: event["args"]["name"] for event in events if event["name"] == "process_name"}
    assert [name.split(" (")[0] for name in processes.values()] == ["rank 0", "rank 1", "rank 2"]
    large = [event["pid"] for event in events if event["name"] == "all_reduce" and event["args"]["bytes"] == 1 << 20]
    assert collections.Counter(large) == dict.fromkeys(processes, 14)
    assert {"send to rank 1", "receive from rank 2", "reduce from rank 0"} <= {event["name"] for event in events}
    spans = sorted((event["tid"], event["ts"], event["dur"]) for event in events if event["ph"] == "X")
    for (track, begin, length), (next_track, next_begin, _) in itertools.pairwise(spans):
        assert track != next_track or round(begin + length, 3) <= next_begin


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.attributes, self.text = set(), set(), ""
        self.feed(path.read_text())

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.attributes.update(name for name, _ in attributes)

    def handle_data(self, data):
        self.text += data


def test_names_from_the_job_stay_text(tmp_path):
    rsrun(*BENCH, "--nproc-per-node=2", "--trace", tmp_path)
    (attempt,) = tmp_path.glob("run-*")
    host = '"><img src=x>\x1b[2J\\'
    for path in attempt.glob("rank-*.json"):
        path.write_text(json.dumps({**json.loads(path.read_text()), "job": MARKUP, "host": host}))
    assert "\x1b" not in rsrun("trace", attempt).stdout
    page, shown = Page(attempt / "report.html"), host.replace("\x1b", " ")
    assert MARKUP in page.text and f"rank 1 ({shown})" in page.text
    assert "svg" in page.tags and not page.tags & {"script", "img", "link"}
    assert not page.attributes & {"src", "href", "onerror"}
    assert json.loads((attempt / "trace.json").read_text())["traceEvents"][0]["args"]["name"] == f"rank 0 ({shown})"


def test_a_job_without_collectives_and_a_wrong_directory_are_explained(tmp_path):
    assert "is not a trace" in rsrun("trace", tmp_path, code=1).stderr
    assert "No such file" in rsrun("trace", tmp_path / "absent", code=1).stderr
    rsrun("--trace", tmp_path, "--no-python", "true")
    assert "holds no records" in rsrun("trace", tmp_path, code=1).stderr
