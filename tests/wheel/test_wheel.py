"""The wheel that scripts/wheel has left in dist/, as an ordinary user gets it. This runs only on request."""

import platform
import re
import shutil
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
from harness import ROOT, TRAIN, assert_same_weights, lines, run
from terminal import in_terminal

NOBODY = 65534
GLIBC_LIBRARIES = re.compile(r"(lib(c|m|dl|rt|util|pthread)|ld-linux-[\w-]+)\.so\.\d")


@pytest.fixture(scope="module")
def wheel():
    wheels = list(ROOT.glob(f"dist/*{platform.machine()}.whl"))
    assert len(wheels) == 1, "dist/ must hold one wheel for this machine: run scripts/wheel"
    return wheels[0]


class Machine:
    """Has /usr, Python, and PyTorch in /opt/torch. It has no checkout, Rust, libssl or network, and /tmp is noexec."""

    def __init__(self, directory, wheel):
        self.home, self.work = directory / "home", directory / "work"
        for place in self.home, self.work:
            place.mkdir()
            shutil.chown(place, NOBODY)
        for file in wheel, TRAIN, ROOT / ".venv/bin/uv":
            shutil.copy(file, self.work)

    def command(self, script, home="--bind"):
        files = [word for path in ("/usr", "/etc", "/sys") for word in ("--ro-bind", path, path)]
        files += [word for name in ("bin", "lib", "lib64") for word in ("--symlink", f"usr/{name}", f"/{name}")]
        files += ["--proc", "/proc", "--dev", "/dev", "--chmod", "1777", "/dev/shm", "--dir", "/tmp", "--dir", "/opt"]
        files += ["--ro-bind", sys.base_prefix, "/opt/python", "--ro-bind", sysconfig.get_path("purelib"), "/opt/torch"]
        files += [home, self.home, "/user", "--bind", self.work, "/job", "--chdir", "/job"]
        for library in [*Path("/usr/lib").glob("*/libssl.so.*"), *Path("/usr/lib").glob("*/libcrypto.so.*")]:
            files += ["--ro-bind", "/dev/null", library]
        variables = ["HOME=/user", "PATH=/user/.local/bin:/opt/python/bin:/usr/bin", "LD_LIBRARY_PATH=/opt/python/lib"]
        user = ["setpriv", f"--reuid={NOBODY}", f"--regid={NOBODY}", "--clear-groups", "env", "-i", *variables]
        no_exec = ["sh", "-c", 'mount -t tmpfs -o noexec none /tmp && exec "$@"', "sh"]
        sandbox = ["bwrap", "--unshare-net", "--unshare-pid", "--die-with-parent", *files]
        return [*sandbox, *no_exec, *user, "TERM=xterm", "bash", "-ec", script]

    def run(self, script, **options):
        return run(*self.command(script, **options)).stdout


@pytest.fixture(scope="module")
def machine(tmp_path_factory, wheel):
    machine = Machine(tmp_path_factory.mktemp("machine"), wheel)
    assert (
        machine.run("id -u; command -v cargo rustc nvcc || python3 -c 'import ssl' || echo bare") == f"{NOBODY}\nbare\n"
    )
    machine.run("""
        python3 -m venv pip && pip/bin/pip install --quiet --no-index rsrun-*.whl
        python3 -m venv --without-pip project
        for site in {pip,project}/lib/*/site-packages; do echo /opt/torch > $site/torch.pth; done
        ./uv tool install --quiet --offline rsrun-*.whl
    """)
    return machine


@pytest.mark.parametrize(("start", "python"), [("pip/bin/rsrun", "pip"), (". project/bin/activate; rsrun", "project")])
def test_it_trains_under_the_users_python_with_a_read_only_home(machine, start, python, reference_weights):
    script = f"""echo 'import sys; print(sys.prefix)' > prefix.py; {start} prefix.py
        {start} --nproc-per-node 2 train.py --backend=rsrun --save={python}.weights"""
    assert machine.run(script, home="--ro-bind").startswith(f"/job/{python}\nranks: 2, ")
    assert_same_weights(machine.work / f"{python}.weights", reference_weights)


def test_the_binary_and_its_library_need_only_the_glibc_that_the_name_promises(machine, wheel):
    machine.run("pip/bin/rsrun --no-python true")
    (library,) = machine.home.glob(".cache/rsrun/*/_rsrun/librsrun.so")
    promised = int(re.search(r"manylinux_2_(\d+)", wheel.name)[1])
    for file in machine.work / "pip/bin/rsrun", library:
        headers = run("objdump", "--private-headers", file).stdout
        assert all(GLIBC_LIBRARIES.fullmatch(needed) for needed in re.findall(r"NEEDED +(\S+)", headers))
        assert max(map(int, re.findall(r"GLIBC_2\.(\d+)", headers))) <= promised
        # A library links even if that glibc lacks a function, which then has no version.
        assert not re.findall(r" U ([^@\s]+)$", run("nm", "--dynamic", file).stdout, re.MULTILINE)


def test_the_built_in_ssh_client_works(machine, cluster):
    launch = [machine.work / "pip/bin/rsrun", "--hosts=node[1-2]", "--ssh=builtin", "--no-python", "hostname"]
    assert lines(run(*cluster.on("login"), *launch).stdout) == ["node1", "node2"]


def test_the_man_page_and_the_licences(machine, wheel):
    assert "--nproc-per-node N" in machine.run(". pip/bin/activate; man rsrun")
    with zipfile.ZipFile(wheel) as archive:
        licences = {Path(name).name: archive.read(name) for name in archive.namelist() if "/licenses/" in name}
    assert licences["LICENSE"] == (ROOT / "LICENSE").read_bytes()
    assert b"/openssl/LICENSE.txt" in licences["THIRD-PARTY"]
    assert b"/libssh2/COPYING" in licences["THIRD-PARTY"]


@pytest.mark.parametrize(
    ("shell", "setup"),
    [
        ("bash --norc", "source pip/share/bash-completion/completions/rsrun"),
        ("zsh -f", "fpath+=/job/pip/share/zsh/site-functions; autoload compinit; compinit -u -D"),
        ("fish --private", "source pip/share/fish/vendor_completions.d/rsrun.fish"),
    ],
)
def test_the_tab_key_completes_subcommands_flags_and_scripts(machine, shell, setup):
    (machine.work / "echo").mkdir(exist_ok=True)
    (machine.work / "echo/rsrun").write_text('#!/bin/sh\necho "got($*)"\n')
    (machine.work / "echo/rsrun").chmod(0o755)
    with in_terminal(*machine.command(f"PATH=/job/echo:$PATH exec {shell}")) as terminal:
        terminal.type(f"{setup}\n")
        for typed, completed in [
            ("stat\t--st\t", "status --stacks"),
            ("--stand\ttrai\t", "--standalone train.py"),
            ("train.py trai\t", "train.py train.py"),
        ]:
            terminal.type(f"rsrun {typed}\n")
            terminal.expect(f"got({completed})")
