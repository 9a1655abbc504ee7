"""--hosts, against OpenSSH's server and with both clients."""

import contextlib
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from harness import RSRUN, finish, lines, run, shell, slow, started, wait_until

HOSTS = "--hosts=node[1-2]"
HOSTNAME = ["--no-python", "hostname"]
both_clients = pytest.mark.parametrize("client", ["--ssh=builtin", "--ssh=system"])


@pytest.fixture
def login(cluster):
    """Runs rsrun on the login host."""
    return lambda *arguments, **options: run(*cluster.on("login"), RSRUN, *arguments, **options)


@pytest.fixture
def ssh_files(cluster):
    """The cluster's /etc/ssh, put back after the test."""
    directory = cluster.directory / "etc/ssh"
    before = {name: (directory / name).read_bytes() for name in ("ssh_config", "ssh_known_hosts")}
    yield directory
    for name, text in before.items():
        (directory / name).write_bytes(text)


def other_key(tmp_path):
    subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", tmp_path / "other"], check=True)
    return (tmp_path / "other.pub").read_text()


@both_clients
def test_directory_environment_and_arguments_arrive_byte_for_byte(login, client, tmp_path):
    text = b"a 'b' \"c\" $HOME `x` \\ ! \xff\n\t*"
    directory = tmp_path / "odd 'dir' $x"
    directory.mkdir()
    program = shell('printf "%s|" "$PWD" "$VALUE" "$0" "$1" > out.$RANK')
    login(HOSTS, client, *program, text, b"", cwd=directory, env={"VALUE": os.fsdecode(text)})
    assert [(directory / f"out.{rank}").read_bytes() for rank in (0, 1)] == [
        b"|".join([bytes(directory), text, text, b"", b""])
    ] * 2


@both_clients
def test_secrets_are_in_no_command_line(cluster, client, tmp_path):
    secret = os.urandom(8).hex()
    program = shell(f"echo $HF_TOKEN; until [ -e {tmp_path}/go ]; do sleep 0.05; done")
    with started(*cluster.on("login"), RSRUN, HOSTS, client, *program, env={"HF_TOKEN": secret}) as process:
        assert [process.stdout.readline() for _ in range(2)] == [secret + "\n"] * 2
        for path in Path("/proc").glob("[0-9]*/cmdline"):
            with contextlib.suppress(OSError):
                assert secret.encode() not in path.read_bytes()
        (tmp_path / "go").touch()
        finish(process)


@both_clients
def test_a_host_without_this_binary_is_sent_it_once(scratch_cluster, client):
    # /run is a host's own. One node has another program at the same path.
    scratch_cluster.change(["login"], f"cp {RSRUN} /run/rsrun")
    scratch_cluster.change(["node2"], "printf '#!/bin/sh\\necho rsrun 0.0.0' > /run/rsrun; chmod +x /run/rsrun")
    scratch_cluster.change(
        ["node1", "node2"], "mkdir -p ~/.cache/rsrun; mount -t tmpfs -o mode=700 none ~/.cache/rsrun"
    )
    program = shell("cmp /proc/$PPID/exe $0 && stat -Lc '%i %Y' /proc/$PPID/exe")
    launches = [
        run(*scratch_cluster.on("login"), "/run/rsrun", HOSTS, client, *program, RSRUN).stdout for _ in range(2)
    ]
    assert len(lines(launches[0])) == 2
    assert lines(launches[0]) == lines(launches[1])


def test_the_built_in_client_is_the_default_and_reads_hashed_names(login, ssh_files):
    key = (ssh_files / "host_key.pub").read_text()
    (ssh_files / "ssh_known_hosts").write_text(f"node1 {key}node2 {key}")
    subprocess.run(["ssh-keygen", "-q", "-H", "-f", ssh_files / "ssh_known_hosts"], check=True, capture_output=True)
    assert "(--hosts, built-in ssh)" in login(HOSTS, *HOSTNAME).stderr
    assert lines(login(HOSTS, "--ssh=builtin", *HOSTNAME).stdout) == ["node1", "node2"]


def test_no_system_ssh_is_needed(cluster, ssh_files, tmp_path):
    script = (
        f'mount -t tmpfs none ~ && mkdir ~/.ssh && cp {ssh_files}/user_key ~/.ssh/id_ed25519 && PATH=/nowhere exec "$@"'
    )
    binary = shutil.copy(RSRUN, tmp_path)
    result = run(
        *cluster.on("login"),
        "unshare",
        "--mount",
        "sh",
        "-c",
        script,
        "sh",
        binary,
        HOSTS,
        "--no-python",
        "/bin/hostname",
        cwd=tmp_path,
    )
    assert lines(result.stdout) == ["node1", "node2"]


def test_a_jump_host_is_left_to_the_systems_client(login, ssh_files):
    with (ssh_files / "ssh_config").open("a") as config:
        config.write("Host far\nHostName node2\nProxyJump node1\n")
    result = login("--hosts=far,node3", *HOSTNAME)
    assert lines(result.stdout) == ["node2", "node3"]
    assert "the system's ssh: its configuration has proxyjump" in result.stderr
    assert "proxyjump" in login("--hosts=far", "--ssh=builtin", *HOSTNAME, code=1).stderr


@pytest.mark.parametrize("client", ["--ssh=auto", "--ssh=builtin", "--ssh=system"])
@pytest.mark.parametrize("node2", ["changed", "unknown", "revoked"])
def test_host_keys_are_verified(login, ssh_files, client, node2, tmp_path):
    key = (ssh_files / "host_key.pub").read_text()
    entry = {"changed": f"node2 {other_key(tmp_path)}", "unknown": "", "revoked": f"node2 {key}@revoked node2 {key}"}
    (ssh_files / "ssh_known_hosts").write_text(f"# café\nnode1 {key}{entry[node2]}", encoding="latin-1")
    result = login(HOSTS, client, *HOSTNAME, code=1)
    assert result.stdout == ""
    assert result.stderr.startswith("error: cannot start rsrun on node2: ")
    assert "key" in result.stderr


def test_a_changed_host_key_is_left_to_openssh_if_the_user_has_turned_its_check_off(login, ssh_files, tmp_path):
    (ssh_files / "ssh_known_hosts").write_text(f"node2 {other_key(tmp_path)}")
    config = ssh_files / "ssh_config"
    config.write_text(f"StrictHostKeyChecking no\n{config.read_text()}")
    assert login("--hosts=node2", *HOSTNAME).stdout == "node2\n"


@both_clients
def test_a_host_that_cannot_be_used_is_named(login, client, survivors):
    assert "cannot start rsrun on node9: " in login("--hosts=node1,node9", client, *HOSTNAME, code=1).stderr
    wait_until(lambda: not survivors(), "all have ended")


def test_a_directory_that_a_host_lacks_is_named(scratch_cluster):
    script = f"mkdir /run/only-here && cd /run/only-here && exec {RSRUN} '{HOSTS}' x"
    assert (
        "cannot enter the job's directory, /run/only-here"
        in run(*scratch_cluster.on("login"), "sh", "-c", script, code=1).stderr
    )


@slow
def test_a_connection_that_drops_in_silence_leaves_nothing_running(scratch_cluster, survivors):
    with contextlib.ExitStack() as stack:
        launch = [*scratch_cluster.on("login"), RSRUN, HOSTS, *shell("setsid sleep 1000 & echo ready; wait")]
        jobs = [
            stack.enter_context(started(*launch[:-4], client, *launch[-4:]))
            for client in ("--ssh=builtin", "--ssh=system")
        ]
        assert [job.stdout.readline() for job in jobs for _ in range(2)] == ["ready\n"] * 4
        scratch_cluster.control("block", "login", "all")
        for job in jobs:
            assert "was lost" in finish(job, code=1).stderr
    wait_until(lambda: not survivors(), "all have ended")
