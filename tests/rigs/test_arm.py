"""The wheel for 64-bit Arm on an emulated machine with pages of 16 KiB, and the library's tests also with 64 KiB.

qemu keeps this machine's memory order, so a missing barrier does not show here.
"""

import json
import shutil
import subprocess
import zipfile
from pathlib import Path

import pytest
from harness import PROGRAMS, ROOT, environment, lines, read_until, screen_of, started

RIG = Path(__file__).with_name("aarch64")
PYTHON = ["--no-python", "python3.11", "-c"]
pytestmark = pytest.mark.timeout(3600)


def for_arm(*command, **env):
    options = {"stdout": subprocess.PIPE, "text": True, "check": True}
    return subprocess.run([RIG, "run", *command], cwd=ROOT, env=environment(env), **options).stdout


@pytest.fixture(scope="module")
def unit_tests():
    """The test program of each of the library's crates, by the directory of the crate."""
    packages = [f"--package=rsrun-{name}" for name in ("comm", "ffi", "kernels", "sys")]
    # In the wheel's directory, another linker would make cargo build everything again.
    place = ["--config=target.aarch64-unknown-linux-gnu.linker='arm-cc'", "--target-dir=target/aarch64"]
    cargo = ["cargo", "test", "--locked", "--lib", "--no-run", "--message-format=json", *place, *packages]
    built = map(json.loads, for_arm(*cargo, CARGO_PROFILE_TEST_OPT_LEVEL=1, CARGO_PROFILE_DEV_DEBUG=0).splitlines())
    return {Path(its["manifest_path"]).parent.name: its["executable"] for its in built if its.get("executable")}


@pytest.fixture(scope="module")
def files(tmp_path_factory, unit_tests):
    """rsrun, the unit tests, a fake of NVIDIA's library, and a program and a library that use it."""
    directory = tmp_path_factory.mktemp("arm")
    for_arm("scripts/wheel")
    (wheel,) = ROOT.glob("dist/*aarch64.whl")
    with zipfile.ZipFile(wheel) as archive:
        (binary,) = (name for name in archive.namelist() if name.endswith("/scripts/rsrun"))
        (directory / "rsrun").write_bytes(archive.read(binary))
    (directory / "rsrun").chmod(0o755)
    for crate, program in unit_tests.items():
        shutil.copy(program, directory / f"test-{crate}")
    shutil.copy(RIG.with_name("arm_console.py"), directory / "main")
    (directory / "future.c").write_text("int ncclFromTheFuture(); int (*imported)() = ncclFromTheFuture;")
    shared, link = ["-shared", "-fPIC", "-o"], [f"-L{directory}", "-l:libnccl.so.2", "-Wl,-rpath,/job"]
    for_arm("arm-cc", *shared, directory / "libnccl.so.2", "-Wl,-soname,libnccl.so.2", PROGRAMS / "fake_nccl.c")
    for_arm("arm-cc", *shared, directory / "libfuture.so", directory / "future.c", *link)
    for_arm("arm-cc", "-o", directory / "client", PROGRAMS / "nccl_client.c", *link, "-Wl,--enable-new-dtags")
    return directory


@pytest.fixture(scope="module")
def run(files):
    """Runs a command on the machine."""

    def run(*command, code=0, **variables):
        print(json.dumps([command, variables]), file=machine.stdin, flush=True)
        result = subprocess.CompletedProcess(command, *json.loads(machine.stdout.readline()))
        assert result.returncode == code, result.stdout + result.stderr
        return result

    with started(RIG, "boot", files, stdin=subprocess.PIPE, stderr=None) as machine:
        read_until(machine.stdout, "ready")
        yield run


def test_ranks_start_fail_and_restart(run):
    source = """
import os, time
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    time.sleep(1000) if os.environ["RANK"] == "0" else 1 / 0
print(os.environ["RANK"], os.uname().machine, os.sysconf("SC_PAGESIZE"))
"""
    result = run("rsrun", "--nproc-per-node=2", "--max-restarts=1", *PYTHON, source)
    assert lines(result.stdout) == ["0 aarch64 16384", "1 aarch64 16384"]
    assert "rsrun: restarting: rank 1 " in result.stderr and "ZeroDivisionError" in result.stderr


def test_an_idle_leftover_is_told_by_its_system_call(run):
    result = run("rsrun", "--no-python", "sh", "-c", "sleep 1000 &")
    assert "rsrun: ended what the ranks had left idle on arm: sleep 1000" in result.stderr


def test_a_signal_is_the_verdict(run):
    assert "killed by SIGKILL" in screen_of(run("rsrun", "--no-python", "sh", "-c", "kill -9 $$", code=137).stderr)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("collective", ["all_reduce", "all_to_all"])
def test_collectives_between_processes_are_right(run, collective, transport):
    flags = ["--nproc-per-node=3", "-e", "4m", "-f", "16", "-n", "1", "-w", "0", "--json"]
    report = json.loads(run("rsrun", "bench", collective, *flags, RSRUN_TRANSPORT=transport).stdout)
    assert {row["out_of_place"]["wrong"] for row in report["rows"]} == {0}


def test_the_shim_serves_and_forwards(run):
    served = run("rsrun", "--no-python", "client", CUDA_VISIBLE_DEVICES="").stdout
    assert served.endswith("1 ranks, sum 3, error 4: rsrun: there is no data type 99\n") and "all-reduce" not in served
    forwarded = run("rsrun", "--no-python", "client", NCCL_COMM_ID="127.0.0.1:1").stdout
    assert "all-reduce" in forwarded
    assert forwarded.replace("rsrun: NCCL 2.99.1: ", "") == run("client").stdout


def test_a_function_that_we_have_never_heard_of_is_passed_on(run):
    source = """
from ctypes import CDLL, c_double
from _rsrun.shim import serve_nccl
serve_nccl("/job/libfuture.so")
result = CDLL("/job/libfuture.so").ncclFromTheFuture(*range(1, 8), c_double(100))
print(result, "rsrun-stubs" in open("/proc/self/maps").read())
"""
    assert run("rsrun", *PYTHON, source).stdout == "108 True\n"


@pytest.mark.parametrize("crate", ["core", "ffi", "kernels", "sys"])
def test_the_librarys_own_tests(run, unit_tests, crate):
    # Those need modules of the kernel, or the sources.
    skipped = ["--skip=sockets::", "--skip=header_is_current"]
    assert "test result: ok." in run(f"test-{crate}", *skipped).stdout
    assert "test result: ok." in for_arm(unit_tests[crate], *skipped, QEMU_PAGESIZE=65536)
