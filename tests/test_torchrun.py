"""rsrun in torchrun's place: flags, variables and log files. Where it can be, torchrun itself is the reference."""

import json
import os
import re
import shutil
import socket
import sys
from pathlib import Path

import pytest
from harness import RSRUN, lines, rsrun, run, shell
from torch.distributed.run import get_args_parser

TORCHRUN = Path(sys.executable).with_name("torchrun")
WORLD = shell("echo $WORLD_SIZE")
ONLY_OURS = ("PYTHONPATH", "LD_LIBRARY_PATH", "RSRUN_", "NCCL_SOCKET_IFNAME", "TP_SOCKET_IFNAME")
ONLY_OURS += ("PMI_", "PMIX_", "OMPI_MCA_schizo", "I_MPI_NODEMAP_ALGORITHM")


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.mark.parametrize("extra", [[], ["--virtual-local-rank"]])
def test_the_environment_is_torchruns(extra, tmp_path):
    flags = ["--nproc_per_node=2", f"--master-port={free_port()}", "--role=learner", "--max-restarts=3", "--rdzv-id=j"]
    dump = shell('env -0 > "$0/$RANK"')
    seen = []
    for launcher in RSRUN, TORCHRUN:
        run(launcher, *flags, *extra, *dump, tmp_path, env={"CUDA_VISIBLE_DEVICES": "5,3"})
        ranks = [dict(entry.split("=", 1) for entry in (tmp_path / rank).read_text().split("\0")[:-1]) for rank in "01"]
        for rank, variables in enumerate(ranks):
            error_file = variables.pop("TORCHELASTIC_ERROR_FILE")
            logs = rf"{os.environ['TMPDIR']}/torchelastic_\w+/j_\w+"
            assert re.fullmatch(rf"{logs}/attempt_0/{rank}/error.json", error_file)
        seen.append([{name: its[name] for name in its if not name.startswith(ONLY_OURS)} for its in ranks])
    assert seen[0] == seen[1]


def test_every_flag_of_torchrun_is_known_in_every_spelling():
    values = {
        "rdzv_endpoint": "localhost:0",
        "rdzv_conf": "join_timeout=5",
        "master_port": "0",
        "local_addr": "127.0.0.1",
        "log_dir": "/dev/null",
        "logs_specs": "default",
        "shutdown_timeout": "5",
        "exit_barrier_timeout": "5",
        "duplicate_stdout_filters": "a",
        "duplicate_stderr_filters": "a",
    }
    actions = [action for action in get_args_parser()._actions if action.option_strings]
    names = {action.dest.replace("_", "-") for action in actions}
    for action in actions:
        value = [] if action.nargs == 0 else [values.get(action.dest) or (action.choices or [action.default])[0]]
        name = action.dest.replace("_", "-")
        unique = (name[:end] for end in range(1, 99) if sum(other.startswith(name[:end]) for other in names) == 1)
        for spelling in [*action.option_strings, f"--{next(unique, name)}"]:
            # The last flag ends rsrun once all before it have been accepted.
            assert rsrun(spelling, *value, "--print-completion=bash").stdout, spelling


@pytest.mark.parametrize(
    ("flags", "env"),
    [
        (["--nproc_per", "3"], {}),
        (["--nproc-per-node=2", "--nproc-per-node", "3"], {}),
        ([], {"PET_NPROC_PER_NODE": "3", "PET_STANDALONE": "1", "PET_MODULE": "0"}),
        (["--nproc-per-node", "3"], {"PET_NPROC_PER_NODE": "nonsense"}),
        (["--nproc-per-node", "gpu"], {"CUDA_VISIBLE_DEVICES": "0,2,GPU-1f"}),
    ],
)
def test_ways_to_ask_for_three_ranks(flags, env):
    assert lines(rsrun(*flags, *WORLD, env=env).stdout) == ["3"] * 3


def test_the_default_is_one_rank_and_one_line():
    result = rsrun(*WORLD, env={"CUDA_VISIBLE_DEVICES": "0,1"})
    assert result.stdout == "1\n"
    assert re.fullmatch(r"rsrun: 1 rank on \S+, store 127.0.0.1:\d+\n", result.stderr)
    assert os.listdir(os.environ["TMPDIR"]) == []


@pytest.mark.parametrize("count", ["cpu", "auto"])
def test_one_rank_per_granted_cpu(count):
    cpu = min(os.sched_getaffinity(0))
    assert run("taskset", "-c", cpu, RSRUN, "--nproc-per-node", count, *WORLD).stdout == "1\n"
    assert len(lines(rsrun("--nproc-per-node", count, *WORLD).stdout)) == len(os.sched_getaffinity(0))


def test_arguments_after_the_script_are_untouched():
    arguments = [b"--", b"--nnodes", b"-m", b"--help", b"", b"a b\n'\"", b"$$ $HOME $local_rank", b"\xff\xfe"]
    output = rsrun("--no-python", "printf", "%s|", *arguments, "x${local_rank}", text=False).stdout
    assert output == b"|".join([*arguments, b"x0|"])


@pytest.mark.parametrize("how", [[], ["-m"], ["--run-path", "--no-python"]])
def test_ways_to_run_python(how, tmp_path):
    (tmp_path / "program.py").write_text("import sys; print(__name__, sys.argv, sys.stdout.write_through)")
    script = "program" if how == ["-m"] else tmp_path / "program.py"
    output = rsrun(*how, script, "-x", cwd=tmp_path).stdout
    assert output == f"__main__ {[str(tmp_path / 'program.py'), '-x']} True\n"


def test_the_interpreter_is_python_exec_or_that_of_the_binarys_environment_or_on_the_path(tmp_path):
    def interpreter(directory):
        path = tmp_path / directory / "python3"
        path.parent.mkdir(exist_ok=True)
        path.write_text(f"#!/bin/sh\necho {directory}\n")
        path.chmod(0o755)
        return path

    copy = shutil.copy(RSRUN, interpreter("beside").parent)
    env = {"PATH": interpreter("path").parent}
    for marks, expected in [
        ([], "path"),
        (["pyvenv.cfg", "uv-receipt.toml"], "path"),
        (["pyvenv.cfg", "pipx_metadata.json"], "path"),
        (["pyvenv.cfg"], "beside"),
        (["conda-meta"], "beside"),
    ]:
        for mark in marks:
            (tmp_path / mark).touch()
        assert run(copy, "x.py", env=env).stdout == f"{expected}\n", marks
        for mark in marks:
            (tmp_path / mark).unlink()
    (tmp_path / "pyvenv.cfg").touch()
    assert run(copy, "x.py", env={**env, "PYTHON_EXEC": interpreter("chosen")}).stdout == "chosen\n"


@pytest.mark.parametrize(
    ("flags", "env", "named"),
    [
        (["--rdzv-backend", "etcd-v2"], {}, "etcd-v2"),
        ([], {"PET_RDZV_BACKEND": "zeus"}, "PET_RDZV_BACKEND: invalid value 'zeus'"),
        (["--logs-specs", "mine"], {}, "Python plug-in"),
        (["--event-log-handler", "scuba"], {}, "Python plug-in"),
        (["--rdzv-conf", "store_type=file"], {}, "store_type=file"),
        ([], {"TORCH_TCPSTORE_TLS_PSK": "k"}, "TORCH_TCPSTORE_TLS_PSK"),
        ([], {"TORCHELASTIC_ENABLE_FILE_TIMER": "1"}, "TORCHELASTIC_ENABLE_FILE_TIMER"),
        (["-m"], {}, "--module and --no-python"),
        (["--rdzv", "x"], {}, "--rdzv could be --rdzv-backend or"),
        (["--nprocs", "2"], {}, "--nproc-per-node"),
        (["--nproc-per-node", "0"], {}, "from 1 to 4096"),
        (["--nproc-per-node", "99999999999"], {}, "from 1 to 4096"),
        (["--nnodes", "3:2"], {}, "MIN is greater"),
        (["--nnodes", "--standalone"], {}, "--nnodes"),
        (["--tee", "4"], {}, "--tee"),
        (["--signals-to-handle", "SIGKILL"], {}, "SIGKILL"),
        (["--shutdown-timeout", "-1"], {}, "seconds"),
        ([], {"PET_STANDALONE": "yes"}, "PET_STANDALONE=yes"),
    ],
)
def test_what_cannot_work_is_refused_by_name(flags, env, named):
    result = rsrun(*flags, *WORLD, env=env, code=2)
    assert named in result.stderr
    assert result.stdout == ""


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        (["--nnodes=2", "--node-rank=2"], "out of range"),
        (["--interface=absent0"], "--interface absent0 matches no running interface"),
        (["--share-gpus"], "none is visible"),
        (["--nproc-per-node=gpu"], "none is visible"),
        (["--virtual-local-rank"], "CUDA_VISIBLE_DEVICES lists 0"),
        (["--numa-binding=node"], "no driver says where GPU 0 is"),
        (["--log-dir=/proc/nowhere"], "/proc/nowhere"),
    ],
)
def test_what_this_node_lacks_is_named(flags, named):
    assert named in rsrun(*flags, *WORLD, env={"CUDA_VISIBLE_DEVICES": ""}, code=1).stderr


def test_share_gpus_deals_ranks_onto_the_visible_gpus():
    program = shell("echo $RANK $LOCAL_RANK $CUDA_VISIBLE_DEVICES")
    result = rsrun("--share-gpus", "--nproc-per-node=3", *program, env={"CUDA_VISIBLE_DEVICES": "4,6"})
    assert lines(result.stdout) == ["0 0 4", "1 0 6", "2 0 4"]


@pytest.mark.parametrize(
    "flags",
    [
        ["-r", "0:1,1:2", "-t", "1:1,2:3"],
        ["-t3", "--local-ranks-filter=0,2", "--duplicate-stdout-filters=x,,y,out 2", "--duplicate_stderr_filters=0"],
        ["--tee=1", "--log-line-prefix-template=${hostname}/$rank/${role_name}${local_rank} $$ $ranks ${x}: "],
    ],
)
def test_console_and_log_files_are_torchruns(flags, tmp_path):
    program = shell("echo out $RANK; echo x,y; echo x; echo err $RANK >&2")
    seen = []
    for launcher in RSRUN, TORCHRUN:
        logs = tmp_path / launcher.name
        result = run(launcher, "--nproc-per-node=3", "--log-dir", logs, *flags, *program)
        (directory,) = logs.iterdir()
        files = {str(path.relative_to(directory)): lines(path.read_text()) for path in directory.rglob("*.log")}
        seen.append((lines(result.stdout), [line for line in lines(result.stderr) if "err " in line], files))
    # rsrun also keeps the streams that torchrun only shows.
    assert seen[0][:2] == seen[1][:2]
    assert seen[1][2] == {name: seen[0][2].get(name) for name in seen[1][2]}


def test_the_root_cause_is_copied_to_the_launchers_error_file(tmp_path):
    (tmp_path / "program.py").write_text("""
import os, time
from torch.distributed.elastic.multiprocessing.errors import record
record(lambda: time.sleep(100) if os.environ["RANK"] == "0" else 1 / 0)()
""")
    env = {"TORCHELASTIC_ERROR_FILE": tmp_path / "cause.json"}
    result = rsrun("--nproc-per-node=2", "--log-dir", tmp_path / "logs", tmp_path / "program.py", env=env, code=1)
    (written,) = (tmp_path / "logs").glob("*/attempt_0/1/error.json")
    expected = json.loads(written.read_text())
    assert "ZeroDivisionError" in expected["message"]["message"]
    expected["message"]["errorCode"] = 1
    assert json.loads((tmp_path / "cause.json").read_text()) == expected
    assert f"Logs: {written.parent}" in result.stderr
