"""Trainer and Lightning, unchanged, on rsrun's library."""

import sys

import pytest
from harness import PROGRAMS, assert_same_weights, run
from one_gpu import CASES, on_one_gpu, servers


@pytest.mark.parametrize(
    ("program", "flags", "on_two_ranks"),
    [("trainer.py", ["--tiny"], []), ("lightning_fit.py", [], ["--devices=1", "--num-nodes=2"])],
)
def test_the_weights_are_those_of_one_process(program, flags, on_two_ranks, tmp_path):
    program = PROGRAMS / "frameworks" / program
    run(sys.executable, program, tmp_path / "reference", *flags, cwd=tmp_path)
    result = on_one_gpu(2, CASES, "program", program, tmp_path / "weights", *flags, *on_two_ranks, cwd=tmp_path)
    assert servers(result) == ["rsrun"] * 2
    assert_same_weights(tmp_path / "weights", tmp_path / "reference")
