"""Reports name the true cause of stalls, of ranks that disagree, and of errors that hide another."""

import re
import shutil
import sys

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
from prerequisites import require_root

PUBLIC = PROGRAMS / "public_hangs.py"
FLAGS = ["--preload=torch", "--hang-timeout=3", "--shutdown-timeout=1"]


def report(case, ranks=2, *arguments, code=124):
    """Without host names and line numbers."""
    verdict = screen_of(rsrun(f"--nproc-per-node={ranks}", *FLAGS, PUBLIC, case, *arguments, code=code).stderr)
    return re.sub(r"(?<=\d) \([\w.-]+\)|public_hangs.py:\d+ in |(?<=\.py):\d+", "", verdict)


@pytest.mark.parametrize(
    ("case", "ranks", "cause"),
    [
        ("stale_lock", 2, "no rank makes progress: ranks 0-1 are asleep at stale_lock, inside .*file_baton.py in wait"),
        ("thread_at_exit", 2, "rank 1 is waiting for its threads to end, of which thread uploader is at await_shard"),
        ("deadlock_with_the_gil", 2, "no rank makes progress: rank 1 .* deadlock_with_the_gil"),
        (
            "prefetcher",
            2,
            "for rank 1, which is asleep at prefetcher, waiting for its thread prefetcher at await_shard",
        ),
        ("lock_held_at_fork", 2, "for rank 1, which is .*, waiting for its DataLoader worker at load_under_lock"),
        ("barrier_in_finally", 3, "rank 1 has raised ValueError: bad sample 1234 at .*, and then called barrier"),
        ("ring_of_sends", 3, "3 of 3 ranks wait in send at ring_of_sends, in the cycle 0 -> 1 -> 2 -> 0"),
        ("new_group_by_members_only", 3, "rank 2 has made 1 new_group call, but ranks 0-1 have made 2"),
        (
            "second_thread",
            2,
            "two threads of ranks? .* use the same group: .* barrier .* saver is in broadcast at save",
        ),
        ("wait_outside_torch_distributed", 2, "waits in all_reduce of group 1 for rank 1, which is .* await_shard"),
        ("other_calls", 2, "rank 0 is in all_reduce of 4 float32 at .*, but rank 1 is in broadcast of 2 int64 at "),
    ],
)
def test_the_headline_of_a_hang_has_the_cause(case, ranks, cause):
    verdict = report(case, ranks)
    assert re.search(cause, verdict.splitlines()[0]), verdict


@slow
@pytest.mark.parametrize(
    ("case", "cause"),
    [
        ("early_stopping", "for rank 0 .* in show_plot"),
        ("validation_on_one_rank", "waits in barrier .* but rank 0 .* is waiting in broadcast"),
        ("validation_in_wrapper", "calls differ: rank 0 .* broadcast of . int32 .* broadcast of 1000 float32"),
        ("login_prompt", "waits in new_group for rank 0 .* in login_prompt"),
        ("callback_on_rank_0", "but rank 0 .* is waiting in broadcast_object_list"),
        ("native_lock_at_fork", "for rank 1 .* waiting for its DataLoader worker at .* in decode"),
        ("unfinished_line", "for rank 1 .* in unfinished_line"),
        # Of these, rsrun finds the rank and its line, but does not see into the child or the thread.
        ("openmp_after_fork", "no rank makes progress: .* in openmp_after_fork"),
        ("fork_under_cache_lock", "for rank 1 .* in fork_under_cache_lock"),
        ("dead_thread", "for rank 1 .* in dead_thread"),
    ],
)
def test_more_hangs_from_public_reports(case, cause):
    launch = ["--nproc-per-node=2", *FLAGS, "--preload=torch,torch._dynamo", PROGRAMS / "more_public_hangs.py", case]
    stderr = rsrun(*launch, code=124).stderr
    assert re.search(cause, screen_of(stderr[stderr.rindex("error: --hang") :]).splitlines()[0]), stderr


@pytest.mark.parametrize(("spins", "frames"), [(1, []), (0, ["libc.so.6 in .*sleep"])])
def test_native_frames_are_shown_of_a_rank_that_spins_or_sleeps(spins, frames, tmp_path):
    source = r"""#include <sys/mman.h>
    #include <unistd.h>
    // A mapped file whose name is not UTF-8 must not hide the frames.
    void* mapped = mmap(nullptr, 1, PROT_READ, MAP_SHARED, memfd_create("\xff", 0), 0);
    namespace device { [[gnu::noinline]] void synchronize(volatile int spins) { while (spins); sleep(1000); } }
    extern "C" int await_device(int spins) { return device::synchronize(spins), 1; }"""
    library = tmp_path / "libdevice.so"
    run("c++", "-xc++", "-shared", "-fPIC", "-fno-omit-frame-pointer", "-o", library, "-", input=source)
    expected = ["libdevice.so in await_device", "libdevice.so in device::synchronize", *frames]
    verdict = report("in_native_code", 2, library, spins)
    assert re.search("".join(f"\n +{frame}" for frame in expected) + "\n  rank 0 is waiting", verdict), verdict


def test_processes_that_form_a_group_of_their_own_are_watched_as_ranks():
    with started(RSRUN, "--wait-notice=2", PROGRAMS / "spawning.py") as job:
        said = read_until(job.stderr, "waits in barrier").splitlines()[-1]
    assert re.search(r"in the group made by rank 0 \S+ 1 of 2 ranks .* for rank 1 .* asleep at .* load_forever", said)


@slow
def test_a_stall_needs_every_node_and_slow_work_is_none(cluster):
    launch = [*cluster.salloc("-N2"), RSRUN, "--hang-timeout=2.5", PUBLIC]
    assert "progress" not in run(*launch[:-2], "--wait-notice=2.5", PUBLIC, "slow_work").stderr
    assert (
        "no rank makes progress: ranks 0-1 (node[1-2])"
        in run(*launch[:-2], *FLAGS, PUBLIC, "stale_lock", code=124).stderr
    )


def test_status_shows_all_threads_and_workers():
    with started(RSRUN, "--nproc-per-node=2", "--preload=torch", PUBLIC, "lock_held_at_fork") as job:

        def shows_the_worker():
            stacks = rsrun("status", job.pid, "--stacks", code=None).stdout
            return re.search(
                r"\nDataLoader worker \(pid \d+\) of rank 1 .*\n(    .*\n)*.* in load_under_lock\n", stacks
            )

        wait_until(shows_the_worker, "the status has the worker's stack")
        assert "\nthread QueueFeederThread of rank" in rsrun("status", job.pid, "--stacks").stdout
        job.terminate()
        finish(job, None)


def test_a_rank_in_its_excepthook_is_shown_with_the_place_of_the_exception():
    source = "import sys, time\ndef upload(*_): time.sleep(1000)\ndef load(): 1 / 0\nsys.excepthook = upload; load()"
    with started(RSRUN, "--no-python", sys.executable, "-c", source) as job:

        def stacks():
            return rsrun("status", job.pid, "--stacks", code=None).stdout

        wait_until(lambda: re.search(r"in load\n.* in upload", stacks()), "the stack has both")


def test_gloos_abort_over_sizes_is_called_a_mismatch():
    verdict = report("other_sizes", code=134)
    assert re.match(r"error: the ranks' collectives differ, as rank 1 found at other_sizes: .*4.* vs", verdict), verdict
    assert "\n  Rank 0 was at other_sizes.\n" in verdict


@pytest.mark.parametrize(
    ("fault", "difference"),
    [
        ("type", "402 on: rank 0 .* all_reduce of 4 float32 at .* rank 1 .* all_reduce of 4 int32 at"),
        pytest.param(
            "size", "403 on: rank 0 .* broadcast of 4 float32 at .* rank 1 .* broadcast of 5 float32 at", marks=slow
        ),
        pytest.param("reduction", "402 on: rank 0 .* by SUM at .* rank 1 .* by MAX at", marks=slow),
    ],
)
@pytest.mark.parametrize("where", ["here", "two_nodes"])
def test_calls_that_differ_are_named_although_the_library_goes_on(fault, difference, where, request):
    launch = [RSRUN, "--nproc-per-node=2", "--preload=torch"]
    if where == "two_nodes":
        launch = [*request.getfixturevalue("cluster").salloc("-N2"), RSRUN]
    said = run(*launch, PUBLIC, "unnoticed", fault).stderr
    assert re.search(rf"calls differ from their call {difference} public_hangs.py:\d+ in unnoticed\n", said), said


@pytest.mark.parametrize("version", ["2.16", pytest.param("2.11", marks=slow)])
def test_right_calls_that_are_not_alike_raise_no_alarm(version):
    launch = ["--nproc-per-node=2", "--preload=torch,torch._dynamo", "--wait-notice=99"]
    said = rsrun(*launch, PUBLIC, "only_seemingly_different", env={"PYTHON_EXEC": PYTHONS[version]}).stderr
    assert "differ from" not in said and "call_log" not in said, said


def test_a_rank_that_the_kernel_hides_is_called_so():
    require_root()
    without_privilege = ["setpriv", "--bounding-set=-sys_ptrace,-dac_override,-dac_read_search"]
    source = "import ctypes; ctypes.CDLL(None).prctl(4, 0); print(flush=True); ctypes.PyDLL(None).sleep(1000)"
    with started(*without_privilege, RSRUN, "--no-python", sys.executable, "-c", source) as job:
        job.stdout.readline()
        stacks = [RSRUN, "status", job.pid, "--stacks"]
        wait_until(lambda: "the kernel does not let rsrun read" in run(*stacks).stdout, "the status says so")


@pytest.mark.parametrize(
    ("case", "code", "cause"),
    [
        ("worker_error", 1, r"OSError: [Errno 28] No space left on device (in DataLoader worker process 0)"),
        ("uncaught_in_cpp", 134, "std::logic_error: the tiles overlap, and then SIGABRT"),
    ],
)
def test_the_headline_of_a_failure_has_the_inner_error(case, code, cause):
    # The whole traceback stands above the verdict.
    stderr = rsrun(PUBLIC, case, code=code).stderr
    assert screen_of(stderr[stderr.rindex("error: rank 0") :]).splitlines()[0].endswith(cause), stderr


@slow
@pytest.mark.parametrize(
    ("case", "code"),
    [
        ("like_the_watchdog", 134),
        ("like_the_watchdog_at_exit SIGABRT", 134),
        ("like_the_watchdog_at_exit SIGSEGV", 139),
    ],
)
def test_after_a_watchdogs_abort_the_late_rank_is_the_cause(case, code):
    launch = ["--nproc-per-node=2", "--preload=torch", "--wait-notice=0.5"]
    stderr = rsrun(*launch, PUBLIC, *case.split(), code=code).stderr
    verdict = screen_of(stderr[stderr.rindex("error: ") :])
    assert re.match(r"error: rank 1 .* in await_shard.*\n +rank 0 .*Watchdog caught", verdict), stderr


@pytest.mark.usefixtures("namespaces")
@pytest.mark.parametrize(
    ("mount_point", "program", "finding"),
    [
        ("/mnt", [PUBLIC, "full_disk", "/mnt/weights"], "the file system at /mnt is full (1 MiB)."),
        ("/dev/shm", shell("kill -BUS $$"), "/dev/shm has room for only 1 MiB."),
    ],
)
def test_a_file_system_without_room_is_named(mount_point, program, finding):
    mount = ["unshare", "--mount", "sh", "-c", f'mount -t tmpfs -o size=1m none {mount_point} && exec "$@"', "sh"]
    assert finding in screen_of(run(*mount, RSRUN, *program, code=None).stderr)


def test_a_killed_ranks_last_memory_use_is_shown():
    source = "import os, time; hoard = b'x' * (300 << 20); time.sleep(2.5); os.kill(os.getpid(), 9)"
    verdict = screen_of(rsrun("--no-python", sys.executable, "-c", source, code=137).stderr)
    assert re.search(r"its main process used 3\d\d MiB of memory", verdict), verdict


def test_a_missing_module_names_the_python_and_the_active_environment(tmp_path):
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "site")
    shutil.copy(RSRUN, tmp_path / "site/bin")
    (tmp_path / "train.py").write_text("import mypackage")
    env = {"VIRTUAL_ENV": tmp_path / "mine", "PYTHON_EXEC": ""}
    verdict = screen_of(run(tmp_path / "site/bin/rsrun", tmp_path / "train.py", env=env, code=1).stderr)
    assert f"The Python that ran it is {tmp_path}/site/bin/python3." in verdict
    assert verdict.rstrip().endswith(f"set PYTHON_EXEC={tmp_path}/mine/bin/python to use it")
