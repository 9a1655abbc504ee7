"""--check-numerics."""

import re

import pytest
from harness import PROGRAMS, PYTHONS, lines, rsrun, slow
from pages import excerpt

NAN = "at step 6, a NaN or an infinity entered the gradients on rank 2, in "
IN_THE_MANUAL = excerpt("docs/hangs.md", "rsrun: at step")
DRIFT = "after step 8, the weights of rank 2 differ from those of ranks 0-1; they were equal after step 4"


def train(style, fault, *flags, version="2.16"):
    # An optimizer imports torch._dynamo.
    launch = ["--nproc-per-node=3", "--preload=torch,torch._dynamo", "--wait-notice=100", *flags]
    return rsrun(*launch, PROGRAMS / "numerics.py", style, fault, env={"PYTHON_EXEC": PYTHONS[version]})


def findings(style, fault, version="2.16"):
    said = train(style, fault, "--check-numerics", version=version).stderr
    return [
        re.sub(r" \([\w.-]+\)|:\d+$", "", line) for line in re.findall(r"(?m)^rsrun: (?!3 ranks|--preload)(.*)", said)
    ]


@pytest.mark.parametrize(
    ("style", "fault", "finding"),
    [
        ("ddp", "nan", NAN + "the input of all_reduce at numerics.py"),
        ("by_hand", "drift", DRIFT),
        ("ddp", "nan_in_backward", IN_THE_MANUAL.strip().removeprefix("rsrun: ").replace(" (laptop)", "")),
        pytest.param("ddp", "drift", DRIFT, marks=slow),
        pytest.param("without_optimizer", "nan", NAN + "the input of all_reduce at numerics.py", marks=slow),
        pytest.param("without_optimizer", "drift", DRIFT, marks=slow),
        pytest.param("compiled", "nan_in_backward", NAN + "that of a parameter of shape [6, 12]", marks=slow),
    ],
)
def test_the_rank_and_the_step_are_named(style, fault, finding):
    assert findings(style, fault) == [finding]


@slow
def test_fsdp_names_the_rank_before_its_gradients_are_scattered():
    (finding,) = findings("fsdp", "nan_in_backward")
    assert finding.startswith(NAN + "the input of reduce_scatter")


@slow
@pytest.mark.parametrize("version", ["2.1", "2.11"])
def test_older_versions_of_torch(version):
    assert findings("ddp", "nan_in_backward", version) == [NAN + "that of a parameter of shape [6, 12]"]
    assert findings("ddp", "drift", version) == [DRIFT]


OTHER_STYLES = ["fused_scaler", "tensor_parallel", "independent", "without_optimizer"]


@pytest.mark.parametrize("style", ["scaler", "fsdp", *(pytest.param(style, marks=slow) for style in OTHER_STYLES)])
def test_a_healthy_job_raises_no_alarm(style):
    assert findings(style, "none") == []


@slow
def test_the_checks_change_no_bit_of_the_result():
    checked = lines(train("ddp", "none", "--check-numerics").stdout)
    assert len(checked) == 3
    assert checked == lines(train("ddp", "none").stdout)
