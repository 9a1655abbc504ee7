import os
import subprocess
import tempfile
from pathlib import Path

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A test that did not run has not passed."""
    report = yield
    if report.skipped:
        report.outcome = "failed"
    return report


@pytest.fixture(autouse=True)
def own_claims(tmp_path_factory, monkeypatch):
    """The tests share the GPU, which rsrun need not say."""
    monkeypatch.setenv("RSRUN_CLAIMS_DIR", str(tmp_path_factory.mktemp("claims")))


@pytest.fixture
def mps():
    """The variables with which processes run on the GPU at the same time. No test shares its server with another."""
    with tempfile.TemporaryDirectory(dir="/tmp") as directory:
        env = {"CUDA_MPS_PIPE_DIRECTORY": directory, "CUDA_MPS_LOG_DIRECTORY": directory}
        subprocess.run(["nvidia-cuda-mps-control", "-d"], env=os.environ | env, check=True)
        # Without these, the blocks of NCCL's ranks do not fit on the GPU together.
        yield env | {"NCCL_CGA_CLUSTER_SIZE": 0, "NCCL_MAX_CTAS": 16}
        subprocess.run(["nvidia-cuda-mps-control"], input=b"quit -t 5\n", env=os.environ | env, check=True, timeout=60)


@pytest.fixture(scope="session")
def lossy_driver(tmp_path_factory):
    """The directory to put on LD_LIBRARY_PATH."""
    directory, source = tmp_path_factory.mktemp("lossy"), Path(__file__).with_name("lossy_driver.c")
    # An empty library with the driver's name makes ours depend on that.
    empty = ["-Wl,-soname,libcuda.so.1", "-xc", "/dev/null", "-o", "driver"]
    for arguments in empty, [source, "-Wl,--no-as-needed", "./driver", "-o", "libcuda.so"]:
        subprocess.run(["cc", "-shared", "-fPIC", *arguments], cwd=directory, check=True)
    return directory


@pytest.fixture
def made_once(tmp_path):
    """As in ../conftest.py, but for one test."""

    def path_of(name, make):
        make(tmp_path / name)
        return tmp_path / name

    return path_of
