"""Channels on host memory, where a thread does with the same header what a kernel would."""

import pytest
from channel_checks import CASES, ENDINGS, build, check_ending
from harness import lines, rsrun, slow

FROM_PYTORCH = """
import pytest, rsrun_channels, torch, torch.distributed as dist
dist.init_process_group("gloo")
channels = rsrun_channels.Channels(1024)
first, second = channels.tensor(3, torch.int8), channels.tensor((2, 96))
assert second.data_ptr() - first.data_ptr() == 256 and second.shape == (2, 96) and not second.any()
with pytest.raises(ValueError, match="does not fit the 0 bytes left"):
    channels.tensor(1)
channels.check()
channels.abort()
with pytest.raises(RuntimeError, match="aborted"):
    channels.check()
print(channels.rank, channels.memory_peers)
del channels, first
assert second.fill_(1).sum() == 192
"""


@pytest.fixture
def job(made_once, tmp_path):
    compiler = ["c++", "-std=c++11", "-fPIC", "-Wall", "-Wno-dangling-else", "-Werror", "-xc++"]
    kernels = made_once("channel_kernels", lambda directory: build(directory, *compiler))
    return lambda case, *flags, **options: rsrun(
        "--nproc-per-node=3", *flags, CASES, kernels, tmp_path, case, **options
    )


@pytest.mark.parametrize("transport", ["auto", pytest.param("tcp", marks=slow)])
def test_transfers_bad_calls_a_lost_peer_and_an_abort(job, transport):
    assert lines(job("everything", env={"RSRUN_TRANSPORT": transport}).stdout) == ["served by rsrun"] * 3


@pytest.mark.parametrize("case", [case if case == "sleeper" else pytest.param(case, marks=slow) for case in ENDINGS])
def test_a_stuck_kernel_ends_the_job_with_its_reason(job, case, tmp_path):
    flags = [f"--hang-timeout={1 if case in ('sleeper', 'cycle') else 30}", "--trace", tmp_path / "trace"]
    check_ending(case, job(case, *flags, code=None), tmp_path / "trace")


@pytest.mark.parametrize("comm", ["auto", "vendor"])
@slow
def test_a_process_group_gives_channels_and_tensors(tmp_path, comm):
    (tmp_path / "program.py").write_text(FROM_PYTORCH)
    result = rsrun("--nproc-per-node=2", f"--comm={comm}", tmp_path / "program.py")
    assert lines(result.stdout) == ["0 [0, 1]", "1 [0, 1]"]
