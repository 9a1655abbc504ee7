"""How programs come to call rsrun's library in NCCL's place, and how calls go on to NVIDIA's, which here is a fake."""

import contextlib
import json
import subprocess
import sys

import pytest
from harness import PROGRAMS, RSRUN, finish, read_until, rsrun, run, shell, started, wait_until
from trace_files import read_trace

NO_GPU = {"CUDA_VISIBLE_DEVICES": ""}
# With this, `--comm auto` leaves all to NVIDIA's library even without a GPU. The fake connects to nothing.
FORWARDED = ["env", "NCCL_COMM_ID=127.0.0.1:1"]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    directory, fake, client = tmp_path_factory.mktemp("built"), PROGRAMS / "fake_nccl.c", PROGRAMS / "nccl_client.c"
    (directory / "future.c").write_text("int ncclFromTheFuture(); int (*imported)() = ncclFromTheFuture;")
    (directory / "driver").mkdir()
    shared, link = ["-shared", "-fPIC", "-o"], ["-L.", "-l:libnccl.so.2", f"-Wl,-rpath,{directory}"]
    with_driver = ["-Wl,--no-as-needed", directory / "driver/libcuda.so.1"]
    for arguments in [
        [*shared, "driver/libcuda.so.1", "-xc", "/dev/null"],
        [*shared, "libnccl.so.2", "-Wl,-soname,libnccl.so.2", fake],
        [*shared, "libfuture.so", "future.c", *link],
        ["-o", "client", client, *link, "-Wl,--enable-new-dtags"],
        ["-o", "with_rpath", client, *link, "-Wl,--disable-new-dtags", *with_driver],
        ["-o", "static", client, fake, *with_driver],
    ]:
        subprocess.run(["cc", *arguments], cwd=directory, check=True)
    return directory


@pytest.mark.parametrize("flags", [[], ["--comm=bundled", "--", *FORWARDED]])
def test_a_native_program_gets_our_library(built, flags):
    result = rsrun("--no-python", *flags, built / "client", env=NO_GPU)
    assert "all-reduce" not in result.stdout
    assert result.stdout.splitlines()[-1] == "1 ranks, sum 3, error 4: rsrun: there is no data type 99"


def test_forwarded_calls_reach_nvidias_library_as_they_would_without_rsrun(built):
    forwarded = rsrun("--no-python", *FORWARDED, built / "client", env=NO_GPU).stdout
    assert "all-reduce" in forwarded
    assert forwarded.replace("rsrun: NCCL 2.99.1: ", "") == run(built / "client").stdout


def test_a_forwarded_call_is_traced_whole(built, tmp_path):
    rsrun("--trace", tmp_path, "--no-python", *FORWARDED, built / "client", env=NO_GPU)
    (rank,) = read_trace(tmp_path)
    (call,) = rank.having(kind="ended")
    assert call[1:8] == (1, 3, "ended", "all_reduce", "forwarded", 4, 20) and call.communicator != 0


def test_tune_names_what_it_lacks(tmp_path):
    env = {**NO_GPU, "RSRUN_TUNING": tmp_path / "tuning.json"}
    assert "one rank has nothing to tune" in rsrun("tune", env=env, code=1).stderr
    assert "no CUDA device" in rsrun("tune", "--nproc-per-node=2", env=env, code=1).stderr


@pytest.mark.parametrize(
    ("comm", "expected"), [("auto", "108 \n"), ("bundled", "5 rsrun: ncclFromTheFuture is not supported, and NVIDIA's")]
)
def test_a_function_that_we_have_never_heard_of_loads_and_is_passed_on(built, comm, expected):
    source = f"""
from ctypes import CDLL, c_char_p, c_double
from _rsrun.shim import serve_nccl
serve_nccl("{built}/libfuture.so")
client = CDLL("{built}/libfuture.so")
client.ncclGetLastError.restype = c_char_p
print(client.ncclFromTheFuture(*range(1, 8), c_double(100)), client.ncclGetLastError(None).decode())
"""
    assert rsrun(f"--comm={comm}", "--no-python", sys.executable, "-c", source).stdout.startswith(expected)


def test_every_function_of_pytorchs_nccl_is_ours_too():
    import nvidia.nccl

    def exports(path):
        return {word for word in run("nm", "-D", "--defined-only", path).stdout.split() if "nccl" in word[:5]}

    shim = rsrun(*shell("echo ${LD_LIBRARY_PATH%%:*}")).stdout.strip()
    theirs = exports(f"{next(iter(nvidia.nccl.__path__))}/lib/libnccl.so.2")
    assert "ncclAllReduceConfig" in theirs
    assert theirs - exports(f"{shim}/libnccl.so.2") == set()


def test_the_hook_says_when_it_cannot_take_nccls_place(built):
    source = f"from _rsrun.shim import serve_nccl; serve_nccl('{built}/libfuture.so')"
    result = rsrun("--no-python", "env", f"LD_PRELOAD={built}/libnccl.so.2", sys.executable, "-c", source)
    assert f"not to rsrun's: {built}/libnccl.so.2 was loaded first, as by LD_PRELOAD" in result.stderr


def test_the_agent_says_what_defeated_the_shim(built):
    loads = [f"ctypes.CDLL('{built}/{name}')" for name in ("driver/libcuda.so.1", "libnccl.so.2")]
    source = "; ".join(["import ctypes, signal", *loads, "signal.pause()"])
    causes = {
        "python -I skips rsrun's start-up hook": [sys.executable, "-I", "-c", source],
        "a wrapper has replaced PYTHONPATH": ["env", "PYTHONPATH=", sys.executable, "-c", source],
        "LD_PRELOAD loads": ["env", f"LD_PRELOAD={built}/libnccl.so.2", built / "with_rpath", "wait"],
        "by a path of its own": [built / "with_rpath", "wait"],
        "linked in statically": [built / "static", "wait"],
    }
    with contextlib.ExitStack() as stack:
        jobs = [stack.enter_context(started(RSRUN, "--no-python", *command)) for command in causes.values()]
        for job, cause in zip(jobs, causes, strict=True):
            assert cause in next(line for line in job.stderr if "NCCL calls go to NVIDIA's library" in line)


def test_it_says_so_also_if_an_argument_and_a_mapped_file_have_names_that_are_not_utf8(built, tmp_path):
    data = bytes(tmp_path) + b"/caf\xe9"
    with open(data, "w") as file:
        file.write("data")
    loads = [f"ctypes.CDLL('{built}/{name}')" for name in ("driver/libcuda.so.1", "libnccl.so.2")]
    mapping = "file = open(sys.argv[1], 'r+b'); data = mmap.mmap(file.fileno(), 0)"
    source = "; ".join(["import ctypes, mmap, signal, sys", mapping, *loads, "signal.pause()"])
    with started(RSRUN, "--no-python", sys.executable, "-I", "-c", source, data, errors="replace") as job:
        read_until(job.stderr, "python -I skips rsrun's start-up hook")


def test_status_shows_the_library_that_a_native_rank_has_checked_in_with(built, tmp_path):
    script = f"{' '.join(FORWARDED)} {built}/client; touch {tmp_path}/ran; exec sleep 100"
    with started(RSRUN, *shell(script), env=NO_GPU) as job:
        wait_until((tmp_path / "ran").exists, "the program has run")
        (rank,) = json.loads(rsrun("status", job.pid, "--json").stdout)["ranks"]
        assert ") go to NCCL 2.99.1: " in rsrun("status", job.pid).stdout
        job.terminate()
        finish(job, None)
    assert rank["nccl"].startswith("NCCL 2.99.1: ")
