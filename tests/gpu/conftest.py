import subprocess
from pathlib import Path

import pytest


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A test that did not run has not passed."""
    report = yield
    if report.skipped:
        report.outcome = "failed"
    return report


@pytest.fixture(scope="session")
def lossy_driver(tmp_path_factory):
    """The directory to put on LD_LIBRARY_PATH."""
    directory, source = tmp_path_factory.mktemp("lossy"), Path(__file__).with_name("lossy_driver.c")
    # An empty library with the driver's name makes ours depend on that.
    empty = ["-Wl,-soname,libcuda.so.1", "-xc", "/dev/null", "-o", "driver"]
    for arguments in empty, [source, "-Wl,--no-as-needed", "./driver", "-o", "libcuda.so"]:
        subprocess.run(["cc", "-shared", "-fPIC", *arguments], cwd=directory, check=True)
    return directory
