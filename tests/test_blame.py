"""The verdict names the rank whose error came first, and leaves out no rank's own error."""

import json
import re
import subprocess
import sys
import time

import pytest
from harness import RSRUN, finish, lines, rsrun, run, screen_of, started

PREAMBLE = """
import json, os, signal, socket, sys, threading, time
rank = int(os.environ["RANK"])
def reach(name): open(name, "w").close()
def await_(*names):
    while not all(map(os.path.exists, names)): time.sleep(0.005)
def library_fails(cause, message, **more):
    address, key = os.environ["RSRUN_AGENT"].split()[:2]
    news = {"key": key, "pid": os.getpid(), "news": {"Failed": {"cause": cause, "message": message, **more}}}
    socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM).sendto(json.dumps(news).encode(), "\\0" + address)
def stick():
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    time.sleep(1000)
"""
MISMATCH = "rank 0 calls all_reduce of 4 f32, but rank 1 calls broadcast of 4 f32"


@pytest.fixture
def job(tmp_path):
    """The arguments that run this source."""

    def write(source):
        (tmp_path / "job.py").write_text(f"{PREAMBLE}os.chdir({str(tmp_path)!r})\n{source}")
        return tmp_path / "job.py"

    return write


@pytest.fixture(params=["local", "slurm"])
def launch(request):
    if request.param == "local":
        return [RSRUN, "--nproc-per-node=2"]
    return [*request.getfixturevalue("cluster").salloc("-N2"), RSRUN]


@pytest.mark.parametrize(("backend", "seconds"), [("gloo", 2), ("rsrun", 1000)])
def test_an_exception_counts_while_its_rank_is_in_finally(job, backend, seconds):
    program = job(f"""
import torch, torch.distributed as dist
dist.init_process_group("{backend}")
try:
    dist.all_reduce(torch.ones(1))
    if rank: raise ValueError("the real " + "bug")
    dist.all_reduce(torch.ones(1))
finally:
    dist.destroy_process_group()
    time.sleep({seconds} * rank)
""")
    verdict = screen_of(rsrun("--nproc-per-node=2", program, code=1).stderr)
    assert re.match(r"error: rank 1 .* failed first, .*: ValueError: the real bug\n", verdict), verdict
    assert re.search(r'job.py", line \d+, in <module>', verdict) and "rank 0" not in verdict


def test_an_exception_counts_in_exit_when_a_peer_fails_in_its_own_words(launch, job):
    program = job("""
class Slow:
    def __enter__(self): pass
    def __exit__(self, *_): reach("raised"); time.sleep(2)
if rank:
    with Slow(): raise ValueError("first")
await_("raised")
time.sleep(0.2)
raise FileNotFoundError("second")
""")
    verdict = screen_of(run(*launch, program, code=1).stderr)
    assert re.match(r"error: rank 1 .*ValueError: first\n", verdict), verdict
    assert "rank 0 failed otherwise: FileNotFoundError: second" in verdict


def test_a_rank_that_is_handling_an_exception_takes_no_blame_from_one_that_died(job):
    program = job("""
if rank:
    try: 1 / 0
    except ZeroDivisionError: reach("handling"); time.sleep(1000)
await_("handling")
sys.exit(3)
""")
    verdict = screen_of(rsrun("--nproc-per-node=2", "--shutdown-timeout=1", program, code=3).stderr)
    assert verdict.startswith("error: rank 0 ") and "rank 1 had raised ZeroDivisionError" in verdict


NOTICED = """
noticed = threading.Semaphore(0)
class Noticed(KeyError):
    def __str__(self): noticed.release(); return "noticed"
"""


@pytest.mark.parametrize(
    ("ending", "code", "headline"),
    [("os.kill(os.getpid(), signal.SIGSEGV)", 139, "killed by SIGSEGV"), ("os._exit(3)", 3, "exit code 3")],
)
def test_an_exception_that_was_caught_in_passing_is_not_why_its_rank_dies(job, ending, code, headline):
    program = job(f"{NOTICED}try: raise Noticed\nexcept Noticed: noticed.acquire()\ntime.sleep(0.1); {ending}")
    verdict = screen_of(rsrun(program, code=code).stderr)
    assert headline in verdict.splitlines()[0] and "Noticed" not in verdict, verdict


def test_an_exception_counts_if_its_rank_dies_in_a_long_clean_up(job):
    source = "try: raise Noticed\nfinally: [noticed.acquire() for _ in range(3)]; os._exit(3)"
    assert "Noticed: noticed" in screen_of(rsrun(job(NOTICED + source), code=3).stderr).splitlines()[0]


@pytest.mark.parametrize("words", ["worker is waiting for data", "Timed out waiting for a shard", "Broken pipe"])
def test_a_programs_error_that_sounds_like_a_lost_peer_is_its_own(job, words):
    program = job(f"""
if rank:
    await_("up")
    import atexit; atexit.register(reach, "failed")
    raise RuntimeError({words!r})
signal.signal(signal.SIGTERM, signal.SIG_IGN)
reach("up"); await_("failed"); time.sleep(0.05)
raise FileNotFoundError("shard of rank 1 is missing")
""")
    verdict = screen_of(rsrun("--nproc-per-node=2", program, code=1).stderr)
    assert re.match(rf"error: rank 1 .*RuntimeError: {words}\n", verdict), verdict
    assert "FileNotFoundError: shard of rank 1 is missing" in verdict


def test_each_of_many_different_errors_is_shown(job):
    program = job("""
signal.signal(signal.SIGTERM, signal.SIG_IGN)
reach(str(rank)); await_(*map(str, range(12)))
raise ValueError("kind " + "abcdefghijkl"[rank])
""")
    stderr = rsrun("--nproc-per-node=12", program, code=1).stderr
    assert [letter for letter in "abcdefghijkl" if f"ValueError: kind {letter}\n" not in stderr] == []


def test_a_carriage_return_hides_nothing_of_an_exception(job):
    verdict = screen_of(rsrun(job('raise ValueError("unknown label cat\\r in row 3")'), code=1).stderr)
    assert verdict.splitlines()[0].endswith(r"ValueError: unknown label cat\r in row 3")


def test_what_threads_print_after_an_exception_is_shown(job):
    program = job("""
signal.signal(signal.SIGTERM, signal.SIG_IGN)
reach(str(rank)); await_("0", "1")
def upload():
    threading.main_thread().join()
    for shard in range(3): print(f"uploaded {rank}{shard}")
threading.Thread(target=upload).start()
raise ValueError("boom")
""")
    output = rsrun("--nproc-per-node=2", program, stderr=subprocess.STDOUT, code=1).stdout
    assert lines("\n".join(re.findall("^uploaded.*", output, re.MULTILINE))) == [
        f"uploaded {rank}{shard}" for rank in range(2) for shard in range(3)
    ]


@pytest.mark.parametrize(("cause", "message"), [("Mismatch", MISMATCH), ("LostPeer", "rank 0 closed its connection")])
def test_the_librarys_failure_ends_ranks_that_are_stuck(launch, job, tmp_path, cause, message):
    program = job(f"""
signal.signal(signal.SIGTERM, signal.SIG_IGN)
reach(str(rank)); await_("0", "1")
if rank:
    library_fails("{cause}", "{message}\\nhint: a second line")
    print("told")
stick()
""")
    with started(*launch, "--shutdown-timeout=1000", "--log-dir", tmp_path / "logs", program) as process:
        assert process.stdout.readline() == "told\n"
        told = time.monotonic()
        verdict = screen_of(finish(process, code=1).stderr)
    print(f"ended after {time.monotonic() - told:.2f} s")
    assert time.monotonic() - told < 10
    assert verdict.splitlines()[:2] == [f"error: {message}", "hint: a second line"] and len(verdict.splitlines()) <= 5
    assert {json.loads(path.read_text())["headline"] for path in tmp_path.glob("logs/*/verdict.json")} == {message}


def test_a_failure_that_the_program_may_handle_counts_only_if_the_rank_dies(job):
    failing = f'library_fails("Mismatch", "{MISMATCH}", may_be_handled=True); time.sleep(0.3)'
    assert "error" not in rsrun(job(failing)).stderr
    assert screen_of(rsrun(job(f"{failing}; os.abort()"), code=1).stderr).startswith(f"error: {MISMATCH}")


def test_the_librarys_failure_uses_a_restart(job):
    program = job(f"""
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    library_fails("Mismatch", "{MISMATCH}"); stick()
""")
    assert f"rsrun: restarting: {MISMATCH}\n" in rsrun("--max-restarts=1", "--shutdown-timeout=1000", program).stderr


def test_a_rank_that_died_is_blamed_and_the_library_only_explains(launch, job):
    program = job("""
if rank:
    await_("up"); reach("dying"); os.kill(os.getpid(), signal.SIGKILL)
signal.signal(signal.SIGTERM, signal.SIG_IGN)
reach("up"); await_("dying"); library_fails("LostPeer", "rank 1 closed its connection"); stick()
""")
    verdict = screen_of(run(*launch, "--shutdown-timeout=1000", program, code=137).stderr)
    assert re.match(r"error: rank 1 .*killed by SIGKILL\n", verdict), verdict
    assert "rank 0 reported: rank 1 closed its connection" in verdict


@pytest.mark.parametrize(
    ("command", "code", "hint"),
    [
        (["python", "train.py"], 127, "leave out python"),
        ([sys.executable, "train.py"], 126, f"leave out {sys.executable}"),
        (["./run.sh"], 126, "give --no-python before ./run.sh"),
        (["bash", "run.sh"], 127, "give --no-python before bash"),
        (["package.module"], 127, "give -m before package.module"),
        (["missing.py"], 127, "the working directory is"),
    ],
)
def test_what_python_cannot_run_gets_one_message_and_no_restart(tmp_path, command, code, hint):
    (tmp_path / "run.sh").write_text("#!/bin/bash\necho ran\n")
    said = rsrun("--nproc-per-node=2", "--max-restarts=3", *command, cwd=tmp_path, code=code).stderr.splitlines()[1:]
    assert len(said) == 2 and f"cannot run {command[0]}: " in said[0] and hint in said[1], said


def test_a_script_for_both_a_shell_and_python_runs(tmp_path):
    (tmp_path / "tool").write_text("#!/bin/sh\n'''exec' python \"$0\" \"$@\"\n' '''\nprint('ran')\n")
    assert rsrun(tmp_path / "tool").stdout == "ran\n"
