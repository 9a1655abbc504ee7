"""The output that the manual shows is what rsrun prints.

A `console` block has commands and all their output. A `text` block is an excerpt. In both, a line `...` stands for
any lines, and details that change between runs, such as times and ports, are not compared.
"""

import itertools
import json
import os
import re
import socket
import struct
import subprocess

import pytest
from harness import PROGRAMS, ROOT, RSRUN, finish, read_until, rsrun, run, shell, started, wait_until
from pages import PAGES, blocks, excerpt, write_algorithm_files
from trace_files import KINDS, LAYOUT

TUTORIAL = ROOT / "docs/tutorial.md"
VARYING = {
    r"(?<=after )[\d.]+ s\b|(?<=for )[\d.]+ s\b": "TIME",
    r"(store [\d.]+):\d+": r"\1:PORT",
    r"\bjob [0-9a-f]+\b": "job ID",
    r"\S*/torchelastic_\w+/\w+/": "LOGS/",
    r'"/\S*/train\.py"': '"train.py"',
    r"(torch/\S+\.py):\d+": r"\1",
    # The column of process ids, and the widths that depend on it and on the host's name.
    r"^(\d+ +\S+ +)\d+": r"\1PID",
    r"\d+ MiB +\d+%( +\d+ +)\d+/min": r"MEMORY CPU\1RATE",
    r"(?<=\S) +": " ",
    # Some versions of Python underline parts of a traceback.
    r"^  \| +[~^]+\n": "",
    # On a busy machine, one rank waits for another's imports.
    r"^rsrun: after .* in init_process_group.*\n(  .*\n)*|^rsrun: that wait is over.*\n": "",
}


def steady(text):
    for pattern, replacement in VARYING.items():
        text = re.sub(pattern, replacement, text, flags=re.MULTILINE)
    return text


def matches(shown, printed):
    parts = re.split(r"^\.\.\.\n", steady(shown), flags=re.MULTILINE)
    return re.fullmatch(r"(?:.*\n)*".join(map(re.escape, parts)), steady(printed)) is not None


def assert_shown(shown, printed):
    assert matches(shown, printed), f"The manual shows:\n{shown}\nrsrun has printed:\n{printed}"


def transcript(page):
    """The output that the page shows for each command."""
    entries = re.split(r"^\$ ", "".join(blocks(page, "console")), flags=re.MULTILINE)[1:]
    return dict(entry.split("\n", 1) for entry in entries)


def typed(command, directory, before=(), code=0):
    """Both streams, as a terminal would show them."""
    return run(*before, "bash", "-c", command, cwd=directory, stderr=subprocess.STDOUT, code=code).stdout


def renamed(text, host, name):
    return re.sub(rf"(?<=[ (]){re.escape(host)}\b", name, text)


START = "rsrun --nproc-per-node 2 train.py"
CRASH = f"{START} --crash"
RESTART = "rsrun --nproc-per-node 2 --max-restarts 1 train.py --crash"
EXIT_CODE = "echo $?"
HANG = f"{START} --hang"
STATUS = "rsrun status --stacks"
SUBMIT = "sbatch train.sbatch"
READ_LOG = "cat train.log"
CHECK = "rsrun algo check ring.xml edited.xml"
# The excerpts that have a test of their own. All others must come from the tutorial.
LEFT_BEHIND = "docs/restarts.md", "rsrun: waiting up to"
LIBRARY = "docs/library.md", "NCCL calls of"
FEW_GPUS = "docs/clusters.md", "rsrun: on node1"
TRACE = "docs/traces.md", "6 ranks on"
STALL = "docs/hangs.md", "rsrun: after 7.1 s, no rank"
# These are compared in the tests of their features.
ELSEWHERE = [("docs/hangs.md", "  On node2, GPU"), ("docs/hangs.md", "rsrun: at step")]
ELSEWHERE += [("docs/records.md", start) for start in ("JOB ", "job night", '{"attempt"')]


def test_no_output_in_the_manual_goes_unchecked():
    commands = sorted(command for page in PAGES for command in transcript(page))
    tested = [START, CRASH, RESTART, EXIT_CODE, HANG, STATUS, SUBMIT, READ_LOG, CHECK]
    assert commands == sorted(tested), "each command in a console block needs a test here"

    tested = [excerpt(*place) for place in (LEFT_BEHIND, LIBRARY, FEW_GPUS, TRACE, STALL, *ELSEWHERE)]
    # The reference is generated, and the architecture page has drawings.
    pages = [page for page in PAGES if page.name not in ("reference.md", "architecture.md", "extending.md")]
    for page in pages:
        for text in blocks(page, "text", ""):
            in_tutorial = any(matches(f"...\n{text}...\n", output) for output in transcript(TUTORIAL).values())
            assert in_tutorial or text in tested, f"no test compares this in {page.name}:\n{text}"


@pytest.fixture
def tutorial(tmp_path):
    """Saves the tutorial's files, and gives its transcript."""
    (program,) = blocks(TUTORIAL, "python")
    (script,) = [text for text in blocks(TUTORIAL, "sh") if text.startswith("#!")]
    (tmp_path / "train.py").write_text(program)
    (tmp_path / "train.sbatch").write_text(script)
    return transcript(TUTORIAL)


@pytest.mark.parametrize("command", [START, CRASH, RESTART], ids=["start", "crash", "restart"])
def test_the_tutorial_on_a_laptop(tutorial, tmp_path, command):
    code = int(tutorial[EXIT_CODE]) if command == CRASH else 0
    assert_shown(tutorial[command], renamed(typed(command, tmp_path, code=code), socket.gethostname(), "laptop"))


def job_state(login, job):
    return run(*login, "squeue", "--noheader", "--states=all", "--format=%T", "--jobs", job).stdout.strip()


def test_the_tutorial_under_slurm(tutorial, cluster, tmp_path):
    login = cluster.on("login")
    submitted = typed(SUBMIT, tmp_path, login)
    assert_shown(tutorial[SUBMIT], submitted)
    job = submitted.split()[-1]
    wait_until(lambda: job_state(login, job) in ("COMPLETED", "FAILED"), "the job has ended")
    assert_shown(tutorial[READ_LOG], typed(READ_LOG, tmp_path))
    assert job_state(login, job) == "COMPLETED"


def test_the_tutorials_hang(tutorial, cluster, tmp_path):
    # On a host of the cluster, the other tests' jobs are out of sight.
    login = cluster.on("login")
    with started(*login, *HANG.split(), cwd=tmp_path, stderr=subprocess.STDOUT) as job:
        try:
            printed = read_until(job.stdout, "in all_reduce")
            status = typed(STATUS, tmp_path, login)
        finally:
            cluster.signal_rsrun("login", "TERM")
            finish(job, code=None)
    assert_shown(tutorial[HANG], renamed(printed, "login", "laptop"))
    assert_shown(tutorial[STATUS], renamed(status, "login", "laptop"))


def test_the_batch_script_for_a_long_run_saves_is_requeued_and_resumes(cluster, tmp_path):
    script = ROOT / "configs/long-run.sbatch"
    assert script.read_text() in blocks(ROOT / "docs/restarts.md", "sh")
    (tmp_path / "examples").symlink_to(ROOT / "examples")
    login, log = cluster.on("login"), tmp_path / "log"
    log.touch()

    smaller = ["--nodes=2", "--gres=gpu:1", "--time=10", f"--output={log}"]
    # No checkpoint is due, so only the warning can lead to one.
    endless = ["--steps=100000", "--every=100000", "--pause=0.1"]
    job = run(*login, "sbatch", "--parsable", *smaller, script, *endless, cwd=tmp_path).stdout.strip()
    wait_until(lambda: "starting at step 0 on 2 ranks" in log.read_text(), "the first run has started")

    # Slurm looks for warnings that are due only twice a minute.
    warning = re.search(r"^#SBATCH --signal=B:(\w+)@", script.read_text(), re.MULTILINE)[1]
    run(*login, "scancel", "--batch", f"--signal={warning}", job)
    wait_until(lambda: job_state(login, job) not in ("RUNNING", "COMPLETING"), "the first run has ended")
    assert job_state(login, job) == "PENDING", log.read_text()
    step = re.search(r"^stopped at step ([1-9]\d*)", log.read_text(), re.MULTILINE)[1]

    # Slurm would hold a requeued job back for two minutes. It revokes a job that starts again within the same second.
    run(*login, "scontrol", "update", f"job={job}", "StartTime=now+2")
    wait_until(lambda: log.read_text().count("starting at step") == 2, "the second run has started")
    assert f"starting at step {step} on 2 ranks" in log.read_text()
    run(*login, "scancel", job)


def test_the_check_of_algorithm_files(tmp_path):
    write_algorithm_files(tmp_path)
    assert_shown(transcript(ROOT / "docs/algorithms.md")[CHECK], typed(CHECK, tmp_path, code=1))


def test_the_wait_for_what_a_rank_leaves_behind(tmp_path):
    os.mkfifo(tmp_path / "done")
    # One process, which wakes often and so does not count as idle.
    (tmp_path / "upload.sh").write_text("until read -r -t 0.05 <>done; do :; done")
    with started(RSRUN, *shell("bash upload.sh &"), cwd=tmp_path) as job:
        printed = read_until(job.stderr, "waiting up to")
        (tmp_path / "done").write_text("\n")
        finish(job)
    assert_shown("...\n" + excerpt(*LEFT_BEHIND), renamed(printed, socket.gethostname(), "node1"))


def test_the_line_about_a_stall():
    launch = ["--nproc-per-node=2", "--preload=torch", "--wait-notice=1", PROGRAMS / "public_hangs.py", "stale_lock"]
    with started(RSRUN, *launch) as job:
        printed = re.sub(r"public_hangs.py:\d+", "train.py:14", read_until(job.stderr, "in stale_lock"))
    assert_shown("...\n" + excerpt(*STALL), renamed(printed, socket.gethostname(), "laptop"))


def test_the_report_of_too_few_gpus():
    printed = rsrun("--nproc-per-node=3", "--no-python", "true", env={"CUDA_VISIBLE_DEVICES": "0,1"}).stderr
    assert_shown(excerpt(*FEW_GPUS) + "...\n", renamed(printed, socket.gethostname(), "node1"))


def test_the_status_names_the_library(tmp_path):
    mock = PROGRAMS / "mock_gpu"
    compile_library = ["cc", "-shared", "-fPIC", "-o"]
    run(*compile_library, "libcuda.so", "-Wl,-soname,libcuda.so", mock / "driver.c", cwd=tmp_path)
    run(*compile_library, "libnccl.so.2", "-Wl,-soname,libnccl.so.2", mock / "nccl.c", "./libcuda.so", cwd=tmp_path)
    (tmp_path / "libnvidia-ml.so.1").symlink_to("libcuda.so")
    (tmp_path / "rank.py").write_text(f"import runpy, signal; runpy.run_path('{mock}/client.py'); signal.pause()")
    env = {
        "LD_LIBRARY_PATH": tmp_path,
        "RSRUN_NCCL_LIBRARY": tmp_path / "libnccl.so.2",
        "RSRUN_TUNING": tmp_path / "missing",
        "MOCK_LOG": tmp_path / "log",
        "MOCK_MACHINE": "nvswitch",
    }
    with started(RSRUN, "--nproc-per-node=2", tmp_path / "rank.py", "plain", env=env) as job:
        for _ in range(2):
            read_until(job.stdout, "served by")

        def status():
            return renamed(rsrun("status", job.pid).stdout, socket.gethostname(), "node1")

        wait_until(lambda: "NCCL calls of ranks" in status(), "both ranks have answered")
        assert_shown(f"...\n{excerpt(*LIBRARY)}...\n", status())


def write_trace(directory):
    """Six ranks exchange 1 MiB with each other 120 times. Rank 3 is often late, and ranks 4 and 5 send slowly."""
    ranks, size, millisecond = range(6), 1 << 20, 1_000_000
    files = [bytearray() for _ in ranks]

    def record(rank, call, kind, peer, begin, end):
        files[rank] += struct.pack(LAYOUT, 1, call, rank, KINDS.index(kind), 0, 0, peer, size, begin, end, end - begin)

    now = 1_700_000_000 * 10**9
    for call in range(120):
        arrivals = [now + (42 if rank == 3 and call % 3 == 0 else 1) * millisecond for rank in ranks]
        start = max(arrivals)
        now = start + 13 * millisecond
        for rank in ranks:
            record(rank, call, "began", len(ranks), arrivals[rank], arrivals[rank])
            record(rank, call, "ended", len(ranks), arrivals[rank], now)
        for sender, receiver in itertools.permutations(ranks, 2):
            is_slow = sender >= 4 and receiver < 4
            record(receiver, call, "receive", sender, start, now if is_slow else start + millisecond // 6)
    for rank in ranks:
        heading = {"version": 1, "job": "made up", "host": f"node{rank // 2 + 1}", "rank": rank, "world_size": 6}
        heading |= {"dropped_in_memory": 0, "dropped_on_disk": 0, "clock_error": 0}
        (directory / f"rank-{rank}.json").write_text(json.dumps(heading))
        (directory / f"rank-{rank}.records").write_bytes(files[rank])


def test_the_findings_of_a_trace(tmp_path):
    """The page shows a real run and this trace is generated, so the measurements are not compared."""
    write_trace(tmp_path)

    def without_measurements(text):
        return re.sub(r"(?<= )(?<!rank )\d[\d,.]*( m?s\b)?", "N", text)

    assert_shown(without_measurements(excerpt(*TRACE)), without_measurements(rsrun("trace", tmp_path).stdout))


def test_the_messages_that_are_explained_are_in_the_source():
    files = [*ROOT.glob("launcher/**/*.rs"), *ROOT.glob("rendezvous/**/*.rs")]
    source = re.sub(r"\\\n\s*", "", "".join(file.read_text() for file in files if file.name != "tests.rs"))
    tables = re.findall(r"^\| Message \|.*\n((?:\|.*\n)+)", (ROOT / "docs/hangs.md").read_text(), re.MULTILINE)
    first_cells = "".join(re.findall(r"^\|([^|]*)", "".join(tables), re.MULTILINE))
    filled_in = r"…|\b[A-Z:]+\b|\bnode\d|\b\d+\b"
    phrases = [
        part.strip(" (),:;") for text in re.findall(r"`(.*?)`", first_cells) for part in re.split(filled_in, text)
    ]
    assert len(phrases) > 30
    assert [phrase for phrase in phrases if phrase not in source] == []
