"""Unmodified PyTorch programs on one node."""

import sys

import pytest
from harness import PROGRAMS, PYTHONS, RSRUN, TRAIN, assert_same_weights, lines, rsrun, run, slow

SETUP = "import os, sys, time, torch, torch.distributed as dist\n"


def python(version, source, *flags, **options):
    return rsrun(*flags, "--no-python", PYTHONS[version], "-c", SETUP + source, **options)


@pytest.mark.parametrize("backend", ["gloo", "rsrun"])
@pytest.mark.parametrize("version", PYTHONS)
def test_training_matches_one_process(version, backend, reference_weights, tmp_path):
    program = [TRAIN, "--backend", backend, "--save", tmp_path / "weights"]
    assert rsrun("--nproc-per-node=2", *program, env={"PYTHON_EXEC": PYTHONS[version]}).stdout.startswith("ranks: 2")
    assert_same_weights(tmp_path / "weights", reference_weights)


@pytest.mark.parametrize("version", [pytest.param("2.11", marks=slow), "2.16"])
def test_our_backends_collectives_and_exit_without_destroy(version):
    result = rsrun("--nproc-per-node=3", PROGRAMS / "collectives.py", "rsrun", env={"PYTHON_EXEC": PYTHONS[version]})
    assert lines(result.stdout) == ["checked"] * 3


@pytest.mark.parametrize("backend", ["gloo", "rsrun"])
def test_the_failed_rank_is_blamed_and_not_the_peer_that_loses_it(backend):
    source = f"""
dist.init_process_group("{backend}")
dist.barrier()
sys.exit(42) if dist.get_rank() == 1 else dist.barrier()
"""
    assert "error: rank 1 " in python("2.16", source, "--nproc-per-node=2", code=42).stderr


def test_each_attempt_gets_an_empty_store():
    source = """
store = dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"]))
print(store.add("attempts", 1))
sys.exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
"""
    assert python("2.16", source, "--max-restarts=1").stdout == "1\n1\n"


@pytest.mark.parametrize(
    ("version", "comm", "ours"),
    [("2.1", "auto", True), ("2.11", "bundled", True), ("2.16", "auto", True), ("2.16", "vendor", False)],
)
def test_which_library_torchs_nccl_calls_reach(version, comm, ours):
    source = """
assert not {"LD_PRELOAD", "LD_AUDIT"} & set(os.environ)
# As DeepEP checks when it is imported.
mapped = {line.split()[-1] for line in open("/proc/self/maps") if "libnccl" in line}
assert len(mapped) == 1 and "/nvidia/nccl/" in mapped.pop() or os.environ["RSRUN_COMM"] == "bundled" and not mapped
print(torch.cuda.nccl.unique_id().startswith(b'{"secret"'))
"""
    env = {"NCCL_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    assert python(version, source, f"--comm={comm}", env=env).stdout == f"{ours}\n"


def test_the_start_up_hook_changes_nothing_that_a_program_sees(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    source = "import sys, sitecustomize; print(sitecustomize.MINE, sys.path, 'torch' in sys.modules)"
    command, env = [sys.executable, "-c", source], {"PYTHONPATH": tmp_path}
    assert rsrun("--no-python", *command, env=env).stdout == run(*command, env=env).stdout


def test_a_python_that_is_too_old_for_the_hook_gets_its_own_start_up_file(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True")
    source = "import sys; sys.version_info = 3, 6; import sitecustomize as s; print(s.MINE, '_rsrun' in sys.modules)"
    assert rsrun("--no-python", sys.executable, "-Sc", source, env={"PYTHONPATH": tmp_path}).stdout == "True False\n"


def test_the_library_is_unpacked_again_where_it_is_damaged_and_never_where_others_can_write(tmp_path):
    env, program = {"RSRUN_CACHE_DIR": tmp_path / "cache"}, ["--no-python", "true"]
    run(RSRUN, *program, env=env)
    (library,) = tmp_path.glob("cache/*/_rsrun/librsrun.so")
    whole = library.read_bytes()
    library.write_bytes(whole[:100])
    run(RSRUN, *program, env=env)
    assert library.read_bytes() == whole
    (tmp_path / "cache").chmod(0o777)
    assert "another user can write to it" in run(RSRUN, *program, env=env, code=1).stderr
