"""The wheel for 64-bit Arm, and the library's own tests, under qemu and with pages of 4 and 64 KiB.

qemu keeps this machine's memory order, so a missing barrier does not show here.
"""

import json
import subprocess
import zipfile
from pathlib import Path

import pytest
from harness import PROGRAMS, ROOT, environment, lines, run, screen_of, shell

ON_ARM = [Path(__file__).with_name("aarch64"), "run"]
pytestmark = pytest.mark.timeout(3600)


def build(*command, **env):
    subprocess.run([*ON_ARM, *command], cwd=ROOT, env=environment(env), check=True)


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    """Holds rsrun, a fake of NVIDIA's library, and a program and a library that use it."""
    directory = tmp_path_factory.mktemp("arm")
    build("scripts/wheel")
    (wheel,) = ROOT.glob("dist/*aarch64.whl")
    with zipfile.ZipFile(wheel) as archive:
        (binary,) = (name for name in archive.namelist() if name.endswith("/scripts/rsrun"))
        (directory / "rsrun").write_bytes(archive.read(binary))
    (directory / "rsrun").chmod(0o755)
    (directory / "future.c").write_text("int ncclFromTheFuture(); int (*imported)() = ncclFromTheFuture;")
    shared, link = ["-shared", "-fPIC", "-o"], [f"-L{directory}", "-l:libnccl.so.2", f"-Wl,-rpath,{directory}"]
    build("arm-cc", *shared, directory / "libnccl.so.2", "-Wl,-soname,libnccl.so.2", PROGRAMS / "fake_nccl.c")
    build("arm-cc", *shared, directory / "libfuture.so", directory / "future.c", *link)
    build("arm-cc", "-o", directory / "client", PROGRAMS / "nccl_client.c", *link, "-Wl,--enable-new-dtags")
    return directory


@pytest.fixture(params=[4096, 65536])
def page_size(request):
    return request.param


@pytest.fixture
def rsrun(directory, page_size):
    def rsrun(*arguments, code=0, **env):
        env |= {"QEMU_PAGESIZE": page_size, "PYTHON_EXEC": "arm-python", "CUDA_VISIBLE_DEVICES": ""}
        return run(*ON_ARM, directory / "rsrun", *arguments, env=env, code=code)

    return rsrun


def python(source):
    return "--no-python", "arm-python", "-c", source


def test_ranks_start_fail_and_restart(rsrun, page_size):
    source = """
import os, platform, time
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    time.sleep(1000) if os.environ["RANK"] == "0" else 1 / 0
print(os.environ["RANK"], platform.machine(), os.sysconf("SC_PAGESIZE"))
"""
    result = rsrun("--nproc-per-node=2", "--max-restarts=1", *python(source))
    assert lines(result.stdout) == [f"{rank} aarch64 {page_size}" for rank in (0, 1)]
    assert "rsrun: restarting: rank 1 " in result.stderr and "ZeroDivisionError" in result.stderr


def test_a_signal_is_the_verdict(rsrun):
    assert "killed by SIGKILL" in screen_of(rsrun(*shell("kill -9 $$"), code=137).stderr)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
@pytest.mark.parametrize("collective", ["all_reduce", "all_to_all"])
def test_collectives_between_processes_are_right(rsrun, collective, transport):
    flags = ["--nproc-per-node=3", "-e", "4m", "-f", "16", "-n", "1", "-w", "0", "--json"]
    report = json.loads(rsrun("bench", collective, *flags, RSRUN_TRANSPORT=transport).stdout)
    assert {row["out_of_place"]["wrong"] for row in report["rows"]} == {0}


def test_the_shim_serves_and_forwards(rsrun, directory):
    served = rsrun("--no-python", directory / "client").stdout
    assert served == "1 ranks, sum 3, error 4: rsrun: there is no data type 99\n"
    forwarded = rsrun("--no-python", directory / "client", NCCL_COMM_ID="127.0.0.1:1").stdout
    assert "all-reduce" in forwarded
    assert forwarded.replace("rsrun: NCCL 2.99.1: ", "") == run(*ON_ARM, directory / "client").stdout


def test_a_function_that_we_have_never_heard_of_is_passed_on(rsrun, directory):
    source = f"""
from ctypes import CDLL, c_double
from _rsrun.shim import serve_nccl
serve_nccl("{directory}/libfuture.so")
result = CDLL("{directory}/libfuture.so").ncclFromTheFuture(*range(1, 8), c_double(100))
print(result, "rsrun-stubs" in open("/proc/self/maps").read())
"""
    assert rsrun(*python(source)).stdout == "108 True\n"


def test_the_librarys_own_tests(page_size):
    packages = [f"--package=rsrun-{name}" for name in ("comm", "ffi", "kernels", "sys")]
    # In the wheel's directory, another linker would make cargo build everything again.
    place = ["--config=target.aarch64-unknown-linux-gnu.linker='arm-cc'", "--target-dir=target/aarch64"]
    build(
        "cargo", "test", "--locked", "--lib", *place, *packages, QEMU_PAGESIZE=page_size, CARGO_PROFILE_TEST_OPT_LEVEL=1
    )
