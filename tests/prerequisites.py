"""What some tests need from the machine. A test that lacks it is left out, and the end of the run says why.

With LEAVE_NOTHING_OUT set, as in CI, it fails instead.
"""

import functools
import os
import platform
import shutil
import subprocess

import pytest


def leave_out(reason):
    if "LEAVE_NOTHING_OUT" in os.environ:
        pytest.fail(f"LEAVE_NOTHING_OUT is set, but {reason}", pytrace=False)
    pytest.skip(reason)


@functools.cache
def can_make_namespaces():
    """Root in an ordinary container cannot."""
    return subprocess.run("unshare --mount --net --pid --fork true", shell=True, capture_output=True).returncode == 0


def is_debian_12():
    try:
        system = platform.freedesktop_os_release()
    except OSError:
        return False
    return (system["ID"], system.get("VERSION_ID")) == ("debian", "12")


def require_root():
    if os.geteuid() != 0:
        leave_out("they need root (scripts/test --sudo)")


def require_namespaces():
    require_root()
    if not can_make_namespaces():
        leave_out("they need namespaces, which root may not make here")
    if not shutil.which("ip"):
        leave_out("they need ip, from iproute2")


def require_cluster():
    if not is_debian_12():
        leave_out("they need the test cluster, which runs only on Debian 12")
    require_namespaces()
    require_installed("/usr/sbin/slurmd", "the test cluster's packages")


def require_installed(path, what):
    if not os.path.exists(path):
        leave_out(f"they need {what}, which scripts/test has not installed")
    return path
