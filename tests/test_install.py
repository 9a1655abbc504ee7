"""Installing, and running where little can be written. wheel/ checks the wheel."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest
from harness import ROOT, RSRUN, TRAIN, assert_same_weights, finish, lines, rsrun, run, shell, slow, started


@slow
@pytest.mark.timeout(1200)
def test_an_installed_binary_needs_no_checkout(tmp_path, reference_weights):
    source = tmp_path / "source"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard").stdout.splitlines():
        if (ROOT / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in ["init"], ["add", "."], [*identity, "commit", "-m", "source"]:
        run("git", *command, cwd=source)
    install = ["cargo", "install", "--quiet", "--locked", "--git", source.as_uri(), "--root", tmp_path, "rsrun"]
    # Unoptimised and with the dependencies that are built already, because only our files matter here.
    subprocess.run([*install, "--debug", "--target-dir", ROOT / "target"], check=True)
    shutil.rmtree(source)

    program = [shutil.copy(TRAIN, tmp_path), "--backend=rsrun", "--save=weights"]
    env = {"PYTHON_EXEC": sys.executable, "RSRUN_CACHE_DIR": tmp_path / "cache"}
    run(tmp_path / "bin/rsrun", "--nproc-per-node=2", *program, cwd=tmp_path, env=env)
    assert_same_weights(tmp_path / "weights", reference_weights)


# The home directory is read-only, and nothing can run from TMPDIR.
RESTRICT = 'mount -t tmpfs -o ro none "$HOME" && mount -t tmpfs -o noexec none "$TMPDIR"'
LOAD_LIBRARY = [
    "--no-python",
    sys.executable,
    "-Sc",
    "import ctypes, os; ctypes.CDLL('libnccl.so.2'); print(os.environ['PYTHONPATH'])",
]


@pytest.mark.parametrize("shared_memory", ["exec", "noexec"])
@pytest.mark.usefixtures("namespaces")
def test_a_read_only_home_and_a_noexec_temporary_directory(shared_memory, tmp_path):
    (tmp_path / "home").mkdir()
    script = f'{RESTRICT} && mount -t tmpfs -o {shared_memory} none /dev/shm && exec "$@"'
    launch = ["unshare", "--mount", "sh", "-c", script, "sh", RSRUN, *LOAD_LIBRARY]
    env = {"HOME": tmp_path / "home", "XDG_CACHE_HOME": ""}
    if shared_memory == "exec":
        assert run(*launch, env=env).stdout.startswith("/dev/shm/rsrun-")
    else:
        refusal = run(*launch, env=env, code=1).stderr
        assert refusal.count("it is mounted noexec") == 2
        assert "hint: set RSRUN_CACHE_DIR" in refusal
        assert run(*launch, env={**env, "RSRUN_CACHE_DIR": tmp_path}).stdout.startswith(str(tmp_path))


def test_a_host_with_a_read_only_home_and_a_noexec_tmp_is_sent_the_binary(scratch_cluster):
    scratch_cluster.change(["login"], f"cp {RSRUN} /run/rsrun")
    read_only = "mkdir -p -m 700 ~/.cache /tmp/rsrun-0; mount -t tmpfs -o ro none ~/.cache"
    scratch_cluster.change(["node1", "node2"], f"{read_only}; mount -t tmpfs -o noexec,mode=700 none /tmp/rsrun-0")
    launch = [*scratch_cluster.on("login"), "/run/rsrun", "--hosts=node[1-2]", *shell("readlink /proc/$PPID/exe")]
    assert [path[:17] for path in lines(run(*launch).stdout)] == ["/dev/shm/rsrun-0/"] * 2
    scratch_cluster.change(["node2"], "mount -o remount,noexec /dev/shm")
    assert "no private directory here can hold a program" in run(*launch, code=1).stderr


def test_hundreds_unpack_at_once_and_no_file_that_a_rank_has_seen_is_replaced(tmp_path):
    rank = shell(
        'cd "${PYTHONPATH%%:*}" && stat -c "%n %i %s" sitecustomize.py _rsrun/*.[sp]? _rsrun/[a-z]*/*.* | cksum'
    )
    # All wait for the end of one stdin.
    script = 'exec 3<&0; for _ in $(seq 200); do (read -r _ <&3; exec "$@") & done; echo ready; wait'
    env = {"RSRUN_CACHE_DIR": tmp_path / "cache"}
    with started("bash", "-c", script, "bash", RSRUN, *rank, env=env, stdin=subprocess.PIPE) as process:
        assert process.stdout.readline() == "ready\n"
        seen = finish(process).stdout.splitlines()
    assert seen == rsrun(*rank, env=env).stdout.splitlines() * 200
    assert not list(tmp_path.glob("cache/**/.tmp*"))


@pytest.mark.parametrize("deleted", ["$RSRUN_CACHE_DIR", "$RSRUN_CACHE_DIR/*/_rsrun/*.so"], ids=["all", "the library"])
def test_a_deleted_cache_harms_neither_the_rank_nor_its_restart(deleted, tmp_path):
    (tmp_path / "job.py").write_text(f"""
import os
os.system("rm -r {deleted}")
import torch.distributed as dist
dist.init_process_group("rsrun")
print("joined")
if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    os.system("rm -r $RSRUN_CACHE_DIR")
    os._exit(1)
""")
    result = rsrun("--max-restarts=1", tmp_path / "job.py", env={"RSRUN_CACHE_DIR": tmp_path / "cache"})
    assert result.stdout == "joined\n" * 2, result.stderr


def complete(line):
    """What bash offers for the last word."""
    words = ["rsrun", *line.split(" ")]
    script = f"""source <(rsrun --print-completion bash); COMP_WORDS=({shlex.join(words)}) COMP_CWORD={len(words) - 1}
        _rsrun rsrun "${{COMP_WORDS[@]: -1}}" "${{COMP_WORDS[@]: -2:1}}"; echo "${{COMPREPLY[@]}}" """
    return run("bash", "-c", script).stdout.split()


def test_completions_and_the_man_page_cover_every_subcommand():
    subcommands = re.findall(r"^ {7}rsrun ([a-z]+)", rsrun("--help").stdout, re.MULTILINE)
    assert "status" in subcommands
    man_page = rsrun("--print-manual=man").stdout
    for subcommand in subcommands:
        assert subcommand in complete(""), "add it to launcher/src/commands/completion.rs"
        assert f'.SH "RSRUN {subcommand.upper()}' in man_page
    assert complete("status --st") == ["--stacks"]
    assert complete("algo ex") == ["export"]
    assert complete("bench --nproc") == complete("--nproc") == ["--nproc-per-node"]
    assert complete("--comm v") == ["vendor"]
