"""Output, failures and signals. Most tests run with two ranks here, and with one on each of two nodes."""

import contextlib
import os
import signal
import subprocess
import time
from pathlib import Path

import pytest
from harness import PATIENCE, RSRUN, await_stall, finish, lines, read_until, rsrun, run, shell, started, wait_until
from terminal import in_terminal

# Two processes that no signal to the rank's group reaches, one of them an orphan that ignores SIGTERM.
ESCAPE = "setsid sleep 1000 & (trap '' TERM; setsid sleep 1000 &);"


@pytest.fixture(params=["local", "slurm", "ssh"])
def launch(request):
    if request.param == "local":
        return [RSRUN, "--nproc-per-node=2"]
    cluster = request.getfixturevalue("cluster")
    if request.param == "slurm":
        return [*cluster.salloc("-N2"), RSRUN]
    return [*cluster.on("login"), RSRUN, "--hosts=node[1-2]"]


def python(source):
    return ["--no-python", "python3", "-u", "-c", f"import os, sys, time; rank = int(os.environ['RANK'])\n{source}"]


def await_ranks(process):
    assert [process.stdout.readline() for _ in range(2)] == ["ready\n"] * 2


def users_rsrun(survivors):
    """The process that the user started, as opposed to those on other nodes."""
    candidates = [pid for pid, name in survivors().items() if name == "rsrun"]
    (pid,) = [pid for pid in candidates if "--no-python" in open(f"/proc/{pid}/cmdline").read()]  # noqa: SIM115
    return pid


def test_lines_never_interleave(launch):
    program = python("""
for line in range(40):
    for piece in range(5):
        sys.stdout.write(str(rank) * (50_000 if line % 4 else 10))
        time.sleep(0.06 if line == 20 else 0)
    print()
""")
    expected = sorted(str(rank) * 5 * (50_000 if line % 4 else 10) for rank in range(2) for line in range(40))
    assert lines(run(*launch, *program).stdout) == expected


def test_bytes_pass_unchanged_and_streams_stay_apart(launch):
    program = shell(r"[ $RANK = 0 ] || { printf '\033[31m\377\0\r\nno end'; echo aside >&2; }")
    result = run(*launch, *program, text=False)
    assert result.stdout == b"\033[31m\xff\0\r\nno end"
    # The first node's start line may come after another node's output.
    aside, start_line = sorted(result.stderr.splitlines())
    assert (aside, start_line[:14]) == (b"aside", b"rsrun: 2 ranks")


def test_merged_streams_keep_their_order(launch):
    program = shell("[ $RANK = 0 ] || for n in $(seq 1 2 200); do echo $n; echo $((n + 1)) >&2; done")
    output = run(*launch, *program, stderr=subprocess.STDOUT).stdout
    assert [line for line in output.splitlines() if not line.startswith("rsrun:")] == [str(n) for n in range(1, 201)]


def test_ranks_see_a_terminal_and_their_bars_show_at_once(launch):
    program = python("""
if rank:
    print(sys.stdout.isatty(), sys.stderr.isatty(), os.get_terminal_size().columns)
    for percent in 10, 20:
        sys.stderr.write(f"\\r{percent}%")
        input()
""")
    with in_terminal(*launch, *program) as terminal:
        terminal.expect("True True 101\r\n")
        for percent in 10, 20:
            terminal.expect(f"\r{percent}%")
            terminal.type("\n")
        assert terminal.process.wait(PATIENCE) == 0


def test_a_debugger_works(launch):
    with in_terminal(*launch, *python("secret = 6\nif rank: breakpoint()\nprint('done', rank)")) as terminal:
        terminal.expect("(Pdb) ")
        terminal.type("p secret * 700\n")
        terminal.expect("4200")
        terminal.expect("(Pdb) ")
        terminal.type("c\n")
        terminal.expect("done 1")
        assert terminal.process.wait(PATIENCE) == 0


def test_piped_stdin_arrives_whole(launch):
    # Nodes each get a copy; ranks on one node share theirs.
    program = shell("[ $LOCAL_RANK != 0 ] || wc -c")
    assert set(lines(run(*launch, *program, input="x" * 300_000).stdout)) == {"300000"}


def test_a_node_that_holds_up_stdin_is_named(cluster, tmp_path):
    (tmp_path / "input").write_text("x" * 300_000)
    program = shell(f"until [ $RANK = 0 ] || [ -e {tmp_path}/go ]; do sleep 0.05; done; wc -c")
    launch = [*cluster.on("login"), RSRUN, "--hosts=node[1-2]", "--wait-notice=2"]
    with open(tmp_path / "input") as file, started(*launch, *program, stdin=file) as job:
        read_until(job.stderr, "stdin waits for node2 to read on")
        (tmp_path / "go").touch()
        assert lines(finish(job).stdout) == ["300000"] * 2


@pytest.mark.parametrize(("death", "code", "how"), [("exit 7", 7, "exit code 7"), ("kill -KILL $$", 137, "SIGKILL")])
def test_a_failure_ends_everything_with_the_ranks_code_and_last_words(launch, survivors, tmp_path, death, code, how):
    up = tmp_path / "up"
    wait = f"until [ -e {up} ]; do sleep 0.01; done"
    script = f"{ESCAPE} if [ $RANK = 1 ]; then {wait}; echo disk on fire >&2; {death}; fi; touch {up}; sleep 1000"
    verdict = run(*launch, *shell(script), code=code).stderr.split("error: ")[1].splitlines()
    assert verdict[0].startswith("rank 1 (")
    assert verdict[0].endswith(how)
    assert verdict[1:-1] == ["  | disk on fire", "  The other rank has ended too."]
    assert survivors() == {}


def test_the_rank_that_began_to_exit_first_is_the_cause_even_if_it_ends_last(launch, tmp_path):
    program = python(f"""
class SlowTeardown:
    def __del__(self, open=open, sleep=time.sleep):
        open("{tmp_path}/closed", "w").close()
        sleep(1)
if rank:
    teardown = SlowTeardown()
    sys.exit(9)
while not os.path.exists("{tmp_path}/closed"):
    time.sleep(0.01)
time.sleep(0.2)
sys.exit(1)
""")
    assert "error: rank 1 " in run(*launch, *program, code=9).stderr


def test_success_leaves_nothing_behind_and_loses_no_output(launch, survivors):
    result = run(*launch, *shell(f"{ESCAPE} exec > >(sleep 0.1; cat); echo late"))
    assert result.stdout == "late\nlate\n"
    assert survivors() == {}


def test_a_program_that_cannot_start_is_named(launch):
    assert "cannot run /no/such/program" in run(*launch, "--no-python", "/no/such/program", code=127).stderr


@pytest.mark.parametrize("victim", ["rsrun", "job-supervisor"])
def test_nothing_survives_sigkill(launch, survivors, victim):
    with started(*launch, *shell(f"{ESCAPE} trap '' TERM; echo ready; sleep 1000")) as process:
        await_ranks(process)
        pid = users_rsrun(survivors)
        if victim == "job-supervisor":
            (pid,) = [other for other in survivors() if f"PPid:\t{pid}\n" in open(f"/proc/{other}/status").read()]  # noqa: SIM115
        os.kill(pid, signal.SIGKILL)
        wait_until(lambda: not survivors(), "all have ended")


@pytest.mark.parametrize("sent", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR1])
def test_a_signal_reaches_each_rank_once_and_leaves_time_for_a_checkpoint(launch, survivors, sent):
    program = python(f"""
import signal
signal.pthread_sigmask(signal.SIG_BLOCK, [{sent}])
print("ready")
signal.sigwait([{sent}])
print("again" if signal.sigtimedwait([{sent}], 0.5) else "saved")
""")
    with started(*launch, "--signals-to-handle=SIGTERM,SIGINT,SIGUSR1", *program) as process:
        await_ranks(process)
        os.kill(users_rsrun(survivors), sent)
        result = finish(process, code=128 + sent)
    assert result.stdout == "saved\nsaved\n"
    assert f"stopped by {sent.name}" in result.stderr


def test_a_second_ctrl_c_kills(launch, survivors):
    program = shell("trap 'echo ignored' INT; echo ready; while :; do sleep 1; done")
    with started(*launch, "--shutdown-timeout=1000", *program) as process:
        await_ranks(process)
        os.kill(pid := users_rsrun(survivors), signal.SIGINT)
        assert process.stdout.readline() == "ignored\n"
        # One that comes very soon is taken for an echo of the first.
        with contextlib.suppress(ProcessLookupError):
            wait_until(lambda: os.kill(pid, signal.SIGINT) or process.poll() is not None, "rsrun has ended")
        finish(process, code=130)
    assert survivors() == {}


def test_a_rank_that_ignores_the_stop_is_killed(launch, tmp_path):
    up = tmp_path / "up"
    script = f"trap '' TERM; [ $RANK = 0 ] && touch {up} && sleep 1000; until [ -e {up} ]; do sleep 0.01; done; exit 3"
    run(*launch, "--shutdown-timeout=0.3", *shell(script), code=3)


def test_restarts_count_for_the_whole_job(launch):
    script = "n=$TORCHELASTIC_RESTART_COUNT; [ $n = 2 ] && echo $RANK || { [ $RANK = $n ] && exit 5; sleep 1000; }"
    result = run(*launch, "--max-restarts=2", *shell(script))
    assert lines(result.stdout) == ["0", "1"]
    assert result.stderr.count("rsrun: restarting: rank") == 2
    assert "error: rank 1" in run(*launch, "--max-restarts=1", *shell(script), code=5).stderr


def test_a_reader_that_leaves_ends_the_job(launch):
    with started(*launch, "--no-python", "yes") as process:
        assert process.stdout.readline() == "y\n"
        process.stdout.close()
        assert process.wait(PATIENCE) == 128 + signal.SIGPIPE


def test_output_that_cannot_be_written_is_an_error():
    with open("/dev/full", "w") as full:
        said = rsrun(*shell("echo a; echo still running >&2"), stdout=full, code=1).stderr
    assert "still running\nerror: output was lost, because stdout could not be written: No space left" in said


def test_a_stalled_reader_delays_no_kill(launch, survivors, tmp_path):
    script = f"[ $RANK = 0 ] && exec yes; until [ -e {tmp_path}/go ]; do sleep 0.01; done; exit 4"
    with started(*launch, *shell(script)) as process:
        await_stall(survivors)
        (tmp_path / "go").touch()
        wait_until(lambda: "yes" not in survivors().values(), "rank 0 is stopped")
        finish(process, code=4)


def await_rest(pid):
    """Until the main thread is seen asleep twice without having run between, for longer than rsrun gathers signals."""

    def reading():
        return Path(f"/proc/{pid}/schedstat").read_text(), Path(f"/proc/{pid}/stat").read_text().rsplit(") ")[-1][0]

    def is_at_rest():
        before = reading()
        time.sleep(0.3)
        return before[1] == "S" and reading() == before

    wait_until(is_at_rest, "rsrun has taken the news")


@pytest.mark.parametrize("news", ["a rank has no handler", "a spare is lost"])
def test_news_for_a_stalled_reader_delays_no_signal(news, survivors, tmp_path):
    hosts = ["--hosts=localhost,127.0.0.1", "--nnodes=1", "--max-restarts=1"] if "spare" in news else []
    # Both streams come over one connection, so the flood must not overtake the first line.
    script = f"echo $PPID; until [ -e {tmp_path}/go ]; do sleep 0.01; done; exec yes >&2"
    with started(RSRUN, *hosts, *shell(script)) as process:
        agent = int(process.stdout.readline())
        (tmp_path / "go").touch()
        wait_until(lambda: "yes" in survivors().values(), "the rank writes")
        wait_until(lambda: list(survivors().values()).count("job-supervisor") == (3 if hosts else 1), "all are there")
        await_stall(survivors)
        if hosts:
            head = int(Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text())
            (spare,) = {pid for pid, name in survivors().items() if name == "job-supervisor"} - {head, agent}
            os.kill(spare, signal.SIGKILL)
            wait_until(lambda: spare not in survivors(), "the spare has gone")
        else:
            process.send_signal(signal.SIGUSR1)
        await_rest(head if hosts else agent)
        process.terminate()
        wait_until(lambda: "yes" not in survivors().values(), "the rank is stopped")
        finish(process, code=143)


def test_no_pattern_for_rsrun_matches_its_supervisor():
    assert rsrun(*shell("cat /proc/$PPID/{comm,cmdline}")).stdout.rstrip("\0") == "job-supervisor\njob-supervisor"


def test_a_program_behind_a_wrapper_gets_the_whole_grace_period():
    inner = "trap 'sleep 2.5; echo saved; exit' TERM; echo ready; while :; do sleep 0.1; done"
    with started(RSRUN, "--nproc-per-node=2", *shell('bash -c "$0"; true'), inner) as process:
        await_ranks(process)
        process.terminate()
        assert finish(process, code=143).stdout == "saved\nsaved\n"


def test_nohup_is_honoured(tmp_path):
    script = f"echo ready; until [ -e {tmp_path}/go ]; do sleep 0.01; done"
    with started("nohup", RSRUN, "--nproc-per-node=2", *shell(script)) as process:
        await_ranks(process)
        process.send_signal(signal.SIGHUP)
        # Signals are taken in order, so the hang-up has been dealt with once this one has.
        process.send_signal(signal.SIGUSR1)
        read_until(process.stderr, "SIGUSR1 is kept from")
        (tmp_path / "go").touch()
        finish(process)


def test_ranks_inherit_no_descriptor_signal_mask_or_limit_of_rsruns():
    script = "ls /proc/self/fd; grep -E 'Sig(Blk|Ign)' /proc/self/status; ulimit -Sn"
    limited = ["env", "--default-signal", "bash", "-c", 'ulimit -Sn 512; exec "$@"', "bash"]
    assert run(*limited, RSRUN, *shell(script)).stdout == run(*limited, *shell(script)[1:]).stdout


def test_last_words_come_from_redirected_output_too():
    result = rsrun("-r", "3", *shell("echo only on stdout; exit 2"), code=2)
    assert result.stdout == ""
    assert "  | only on stdout\n  Logs: " in result.stderr
