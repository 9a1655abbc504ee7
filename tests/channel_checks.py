"""What the tests of channels on the host and on a GPU have in common."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

from harness import PROGRAMS, rsrun, run
from trace_files import read_trace

CASES = PROGRAMS / "channel_cases.py"
# The verdict of each case that ends the job.
ENDINGS = {
    "sleeper": r"waits in a kernel .*for rank 2 \(\S+\), which is asleep at channel_cases.py",
    "cycle": r"3 of 3 ranks wait in a kernel .*in the cycle 0 -> 1 -> 2 -> 0",
    "bad_call": r"a kernel of rank 1 asked for a channel to peer -1, which is not one of 3 ranks",
    "death": r"a kernel of rank [01] waits for rank 2, which has exited",
}


def build(directory, *compiler):
    """Compiles channels.cu with the headers as they are, and with those of a version that is yet to come."""
    current = rsrun("--print-include-dir").stdout.strip()
    header = shutil.copytree(f"{current}/rsrun", directory / "rsrun") / "channels.h"
    header.write_text(re.sub(r"(?<=#define RSRUN_CHANNELS_VERSION )\d+", "999", header.read_text()))

    def compile_with(name, headers):
        flags = ["-shared", f"-I{headers}", f"-L{current}", "-lrsrun", "-o", directory / f"{name}.so"]
        run(*compiler, PROGRAMS / "channels.cu", *flags)

    with ThreadPoolExecutor() as pool:
        list(pool.map(compile_with, ["current", "newer"], [current, directory]))


def check_ending(case, result, trace):
    assert result.returncode != 0 and re.search(ENDINGS[case], result.stderr), result.stderr
    if case == "sleeper":
        for rank, awaited in zip(read_trace(trace), [{1}, {2}, set()], strict=True):
            waits = rank.having(kind="wait", venue="gpu", operation="send_recv")
            assert {wait.peer for wait in waits if wait.busy > 4e8} == awaited, waits
            joined = min(record.begin for record in rank.records if record.venue == "host")
            assert all(joined < wait.begin < wait.end < joined + 60e9 for wait in waits), waits
        rsrun("trace", trace)
        (timeline,) = trace.rglob("trace.json")
        assert "wait for rank 2" in timeline.read_text()
