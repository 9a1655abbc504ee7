"""The "rsrun" backend, and gloo's place under --comm bundled."""

import pytest
from harness import PROGRAMS, PYTHONS, RSRUN, rsrun, run, screen_of, slow

VERSIONS = [pytest.param("2.11", marks=slow), "2.16"]


def python(version, *arguments, flags=(), **options):
    return rsrun(*flags, "--no-python", PYTHONS[version], *arguments, **options)


def forked(version, source, env=None, **options):
    setup = "import sys, torch, torch.distributed as dist\nfrom forked_ranks import on_ranks\n"
    return python(version, "-c", setup + source, env={"PYTHONPATH": PROGRAMS, **(env or {})}, **options)


@pytest.mark.parametrize("version", [pytest.param("2.11", marks=slow), "2.16"])
def test_every_use_gives_gloos_results(version):
    assert python(version, PROGRAMS / "beside_gloo.py").stdout == "compared 9\n"


@pytest.mark.parametrize("version", VERSIONS)
def test_faults(version):
    result = python(version, PROGRAMS / "backend_faults.py")
    assert {line.split()[1] for line in result.stdout.splitlines()} == {"passed"}, result.stdout + result.stderr


@pytest.mark.parametrize("version", VERSIONS)
def test_bundled_serves_programs_that_ask_for_gloo(version):
    source = """
import datetime, torch._dynamo
def work(rank):
    def is_ours(group):
        dist.all_reduce(tensor := torch.ones(1), group=group)
        assert tensor == 3
        return sys.modules["_rsrun.backend.process_group"].progress_of(group) is not None
    groups = dist.group.WORLD, dist.new_group(), dist.new_group(backend="cpu:gloo,cuda:fake")
    served = [is_ours(group) for group in groups]
    for group in groups:
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
        model(torch.tensor([float(rank)])).backward()
        assert model.module.weight.grad.item() == 1
    dist.monitored_barrier()
    late = dist.new_group()
    if rank == 0:
        print(dist.get_backend(), *served)
        try:
            dist.monitored_barrier(late, datetime.timedelta(seconds=0.1))
        except RuntimeError as error:
            print(error)
    dist.barrier()
import torch.testing._internal.distributed.fake_pg
assert on_ranks(3, work, "gloo") == [0] * 3
"""
    result, can_mix = forked(version, source, flags=["--comm=bundled"]), version == "2.16"
    assert result.stdout.splitlines() == [
        f"gloo True True {can_mix}",
        "rsrun: timed out after 0.1s waiting for ranks [1, 2] in monitored_barrier",
    ]
    assert result.stderr.count("go to gloo, not to rsrun's library") == (0 if can_mix else 1)


@slow
def test_more_elements_than_an_int_counts():
    source = """
def work(rank):
    tensor = torch.full((2**31 + 5,), rank + 1, dtype=torch.uint8)
    tensor[-1] = 10
    dist.all_reduce(tensor)
    assert [tensor[:-1].min(), tensor[:-1].max(), tensor[-1]] == [3, 3, 20]
    tensor[-2] = rank
    dist.broadcast(tensor, 1)
    assert tensor[-3:].tolist() == [3, 1, 20]
assert on_ranks(2, work) == [0, 0]
"""
    # Huge pages, because most of the time would go to page faults.
    forked("2.16", source, env={"THP_MEM_ALLOC_ENABLE": 1})


@pytest.mark.parametrize(("own_code", "code"), [(0, 1), (7, 7)])
def test_an_error_that_nobody_waits_for_fails_the_job_and_loses_no_output(tmp_path, own_code, code):
    source = """
import contextlib, sys, time, torch, torch.distributed as dist
dist.init_process_group("rsrun")
work = dist.all_reduce(torch.ones(1 + dist.get_rank()), async_op=True)
while not work.is_completed():
    time.sleep(0.01)
if dist.get_rank() == 0:
    with contextlib.suppress(RuntimeError):
        work.wait()
else:
    (unflushed := open("result", "w")).write("kept")
    sys.exit(int(sys.argv[1]))
"""
    result = python("2.16", "-c", source, own_code, flags=["--nproc-per-node=2"], code=code, cwd=tmp_path)
    verdict = screen_of(result.stderr)
    assert verdict.startswith("error: rank 1 ")
    assert verdict.count("AllReduce of 1 f32") == verdict.count("AllReduce of 2 f32") == 1
    assert (tmp_path / "result").read_text() == "kept"


@pytest.mark.usefixtures("namespaces")
def test_a_full_dev_shm_does_no_harm_and_a_kill_leaves_nothing(tmp_path):
    script = """
mount -t tmpfs -o size=4k none /dev/shm && head -c 4096 /dev/zero >/dev/shm/filler
"$0" bench all_reduce --nproc-per-node 3 -b 8m -e 8m -n 1 -w 0 | grep 'Out of bounds'
"$0" bench all_reduce --nproc-per-node 3 -b 8 -e 1g -n 500 --log-dir /dev/null | {
  grep -q float
  for pid in $(grep -l memfd:rsrun /proc/[0-9]*/maps | cut -d/ -f3); do kill -9 $pid && echo killed; done
  cat >/dev/null
}
ls -A /dev/shm; ipcs -m | grep -c ^0x; grep -c rsrun /proc/net/unix; find "$TMPDIR" -type f -o -type s
"""
    private = "unshare --mount --ipc --net --pid --fork --kill-child --mount-proc".split()
    result = run(*private, "bash", "-c", "ip link set lo up" + script, RSRUN)
    assert "killed" in result.stdout
    assert result.stdout.replace("killed\n", "").splitlines() == ["# Out of bounds values : 0 OK", "filler", "0", "0"]
