"""NVIDIA's nccl-tests, unmodified and linked against NVIDIA's library."""

import os
import re
from pathlib import Path

import pytest
from harness import ROOT, rsrun
from one_gpu import NCCL, RECENT_NCCL, SPINNING, library_path

BUILD = Path(os.environ["NCCL_TESTS"]).absolute()
PROGRAMS = "all_reduce reduce reduce_scatter all_gather broadcast alltoall alltoallv gather scatter sendrecv hypercube"
DETAILS = {"NCCL_DEBUG": "INFO", "NCCL_DEBUG_FILE": "/dev/stderr"}
# Only NVIDIA's library honours NCCL_DEBUG_FILE.
WITH_BOTH = {**RECENT_NCCL, "NCCL_DEBUG_FILE": "", "NCCL_DEBUG_SUBSYS": "PROFILE"}
ONCE = "-n 1 -w 0 -c 1 -T 100".split()


def check(program, ranks, flags, env, comm="bundled", under=(), first_on_path=(), launch=()):
    env = {"NCCL_TESTS_DEVICE": 0, **DETAILS, **library_path(*first_on_path, NCCL.parent), **env}
    command = ["mpiexec", "-n", ranks, *under, BUILD / f"{program}_perf", *ONCE, *flags.split()]
    result = rsrun(f"--comm={comm}", "--share-gpus", *launch, "--no-python", *command, env=env)
    # NVIDIA's library logs to stdout, also in the middle of a row.
    table = re.sub(r"[a-z][\w.-]*:\d+:\d+ \[\d+\] NCCL .*\n", "", result.stdout)
    rows = [line.split() for line in table.splitlines() if re.match(r" +\d+ +\d+ +[a-z]", line)]
    assert rows and all(row[-5] == "0" and row[-1] in ("0", "N/A") for row in rows), result.stdout
    assert "Out of bounds values : 0 OK" in result.stdout
    return result


def check_ours(program, ranks, *arguments, **options):
    result = check(program, ranks, *arguments, **options)
    assert len(re.findall(r"rsrun: rank \d on GPU 0", result.stderr)) == ranks
    return result


@pytest.mark.parametrize("program", PROGRAMS.split())
def test_every_type_and_operator(program):
    operators = "all" if "reduce" in program else "sum"
    check_ours(program, 3 if program == "all_reduce" else 2, f"-b 1K -e 4M -f 4096 -d all -o {operators}", {})


@pytest.mark.parametrize("program", PROGRAMS.split())
def test_graphs_groups_and_misaligned_buffers(program):
    check_ours(program, 2, "-b 8 -e 128M -f 64 -d half -G 2 -m 3 -u 1", {})


@pytest.mark.parametrize(
    ("program", "flags"),
    [
        ("all_reduce", "-d all -o avg"),
        ("all_reduce", "-o all"),
        ("reduce_scatter", "-G 2 -m 2 -u 1"),
        ("all_gather", "-G 2 -m 2 -R 1"),
    ],
)
def test_spinning_kernels(program, flags):
    check_ours(program, 2, f"-b 1K -e 1M -f 1024 {flags}", SPINNING)


@pytest.mark.parametrize(
    ("program", "flags", "env"),
    [
        ("all_reduce", "-u 1 -d half", {}),
        ("all_reduce", "-u 1 -d half", SPINNING),
        ("all_reduce", "-R 1 -N 5", SPINNING),
        ("alltoall", "-d uint8 -u 1", SPINNING),
        ("sendrecv", "-d uint8 -u 1", {}),
        ("all_gather", "-d uint8 -u 1 -m 3", SPINNING),
    ],
)
def test_memcheck(program, flags, env):
    result = check_ours(
        program, 2, f"-b 2002 -e 3M -f 1100 {flags}", env, under=["compute-sanitizer", "--tool=memcheck"]
    )
    assert result.stdout.count("ERROR SUMMARY: 0 errors") == 2, result.stdout


@pytest.mark.parametrize("nodes", ["0011", "00001111", "0001"])
@pytest.mark.parametrize(
    ("program", "flags"),
    [
        ("all_reduce", "-d all -o avg"),
        ("all_gather", "-G 2 -u 1"),
        ("reduce_scatter", "-d half -o all"),
        ("alltoall", ""),
    ],
)
def test_between_nodes(program, flags, nodes, mps):
    as_nodes = ["bash", "-c", 'NCCL_HOSTID=${0:$OMPI_COMM_WORLD_RANK:1} exec "$@"', nodes]
    check_ours(program, len(nodes), f"-b 1K -e 32M -f 32 {flags}", mps, under=as_nodes)


@pytest.mark.parametrize("program", ["all_gather", "reduce_scatter", "alltoall", "broadcast", "reduce"])
def test_groups_between_nodes(program, mps):
    as_nodes = ["sh", "-c", 'NCCL_HOSTID=$((OMPI_COMM_WORLD_RANK / 2)) exec "$@"', "sh"]
    check_ours(program, 3, "-b 100 -e 2M -f 11 -d half -G 2 -m 5 -u 1", mps, under=as_nodes)


def test_memcheck_between_nodes():
    under = ["sh", "-c", 'NCCL_HOSTID=$((OMPI_COMM_WORLD_RANK / 2)) exec compute-sanitizer --tool=memcheck "$@"', "sh"]
    result = check_ours("all_gather", 3, "-b 2002 -e 3M -f 1100 -d uint8 -u 1 -m 3", {}, under=under)
    assert result.stdout.count("ERROR SUMMARY: 0 errors") == 3, result.stdout


def test_memcheck_of_an_algorithm_file_under_a_trace(tmp_path):
    launch = ["--algo", ROOT / "examples/algorithms/allreduce-ring.xml", "--trace", tmp_path]
    flags, under = "-b 2004 -e 3M -f 1100 -u 1 -d half", ["compute-sanitizer", "--tool=memcheck"]
    result = check_ours("all_reduce", 3, flags, SPINNING, under=under, launch=launch)
    assert "with the algorithm file ring" in result.stderr
    assert result.stdout.count("ERROR SUMMARY: 0 errors") == 3, result.stdout


@pytest.mark.parametrize(
    ("program", "plan"),
    [
        ("all_reduce", "allreduce-packets"),
        ("all_gather", "allgather-put"),
        ("reduce_scatter", "reducescatter-pipeline"),
    ],
)
def test_memcheck_of_a_plan(program, plan):
    flags, under = "-b 2K -e 4M -f 2048 -u 1 -d half", ["compute-sanitizer", "--tool=memcheck"]
    launch = ["--algo", ROOT / f"examples/plans/{plan}.json"]
    result = check_ours(program, 2, flags, SPINNING, under=under, launch=launch)
    assert "with the algorithm file" in result.stderr
    assert result.stdout.count("ERROR SUMMARY: 0 errors") == 2, result.stdout


def test_a_native_program_is_forwarded_when_the_links_fail(lossy_driver):
    result = check("all_reduce", 2, "-b 1M -e 1M", WITH_BOTH, "auto", first_on_path=[lossy_driver])
    assert "NVIDIA's library serves a communicator" in result.stderr


def test_windows_are_registered_with_nvidias_library():
    result = check_ours("all_reduce", 2, "-b 1M -e 1M -R 2", WITH_BOTH, "auto")
    assert "a communicator has windows" in result.stderr
