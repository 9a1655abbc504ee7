"""Algorithm files as a user meets them. The verifier's own tests are in comm/plan."""

import json
import shutil
import sys
from xml.etree import ElementTree

import pytest
from harness import PROGRAMS, ROOT, rsrun

SAMPLES = ROOT / "examples/algorithms"
RING = SAMPLES / "allreduce-ring.xml"
SMALL = SAMPLES / "allreduce-small.xml"
PLANS = ROOT / "examples/plans"
SVG = "{http://www.w3.org/2000/svg}"
BENCH = "bench all_reduce --nproc-per-node=3 -n 1 -w 0 -b 1008 -e 1032 -i 12".split()


def edited(path, old, new, sample=RING):
    path.write_text(sample.read_text().replace(old, new, 1))
    return path


def algorithms(result):
    """Of each row of a bench whose results were right."""
    rows = [(row["in_place"], row["out_of_place"]) for row in json.loads(result.stdout)["rows"]]
    assert all(a["wrong"] == b["wrong"] == 0 and a["algorithm"] == b["algorithm"] for a, b in rows)
    return [a["algorithm"] for a, _ in rows]


def test_check_goes_through_every_file(tmp_path):
    wrong = edited(tmp_path / "wrong.xml", '"rrcs"', '"rcs"')
    result = rsrun("algo", "check", wrong, tmp_path / "absent.xml", SAMPLES, code=1)
    assert result.stdout.count(": ok: ") == 5
    assert f"{SMALL}: ok: small, allreduce on 3 ranks in 15 steps, 0 to 1024 bytes" in result.stdout
    assert result.stdout.count("note: its ranks add in different orders") == 1
    first, second = result.stderr.splitlines()
    assert first.startswith(f"error: {wrong}: rank 0, block 0, step 2: wrong result: ")
    assert second.startswith(f"error: {tmp_path}/absent.xml: No such file")


def test_a_huge_file_is_refused_unread(tmp_path):
    with (huge := tmp_path / "huge.xml").open("wb") as file:
        file.truncate(1 << 40)
    assert "too large: it is 256 MiB or more" in rsrun("algo", "check", huge, code=1).stderr


def test_a_drawing_has_every_step_and_keeps_names_as_text(tmp_path):
    named = edited(tmp_path / "named.xml", '"ring"', '"&lt;script&gt;&amp;&#1;"')
    picture = ElementTree.fromstring(rsrun("algo", "show", named).stdout)
    assert next(picture.iter(f"{SVG}text")).text.startswith("<script>& : allreduce on 3 ranks")
    assert len(picture.findall(f"{SVG}g")) == 15
    assert len(picture.findall(f"{SVG}line[@class='message']")) == 12


def test_a_drawing_marks_the_flaw(tmp_path):
    rsrun("algo", "show", edited(tmp_path / "wrong.xml", '"rrcs"', '"rcs"'), "-o", tmp_path / "wrong.svg")
    steps = ElementTree.parse(tmp_path / "wrong.svg").findall(f"{SVG}g")
    assert [title.text for title, box, _ in steps if "culprit" in box.attrib["class"]] == ["rank 0, block 0, step 2"]


def test_what_is_exported_can_be_checked_and_run(tmp_path):
    rsrun("algo", "export", "allreduce", "--ranks=64", "-o", tmp_path / "64.xml")
    rsrun("algo", "export", "all_reduce", "--ranks=3", "--nodes=3", "--algorithm=one-chain", "-o", tmp_path / "3.xml")
    assert "ok: tree-per-rank-2, allreduce on 64 ranks" in rsrun("algo", "check", tmp_path).stdout
    assert algorithms(rsrun(*BENCH, "--json", "--algo", tmp_path)) == ["one-chain"] * 3


def test_plans_are_checked_and_drawn_like_xml(tmp_path):
    pipeline = PLANS / "reducescatter-pipeline.json"
    unflushed = edited(tmp_path / "unflushed.json", '"pwsf"', '"pws"', pipeline)
    racy = edited(tmp_path / "racy.json", '{"name": "nop"},', "", pipeline)
    result = rsrun("algo", "check", PLANS, unflushed, racy, code=1)
    assert result.stdout.count(": ok: ") == 4
    assert ": ok: packets, allreduce on 2 ranks in 6 operations, 0 to 65536 bytes, 1 chunk\n" in result.stdout
    assert result.stdout.count("warning: ") == result.stdout.count("warning: rank 0, block 0, operation 2.0 (pws)") == 1
    culprit = "rank 0, block 0, operation 2.2 (re)"
    assert result.stderr.startswith(f"error: {racy}: {culprit}: race: ")
    picture = ElementTree.fromstring(rsrun("algo", "show", racy).stdout)
    assert [title.text for title, box, _ in picture.findall(f"{SVG}g") if "culprit" in box.attrib["class"]] == [culprit]
    assert len(picture.findall(f"{SVG}line[@class='message']")) == 4


def test_a_directory_may_hold_both_formats(tmp_path):
    flags = ["algo", "export", "allreduce", "--ranks=3", "--nodes=3", "--algorithm=one-chain"]
    rsrun(*flags, "-o", tmp_path / "a.JSON")
    plan = json.loads((tmp_path / "a.JSON").read_text())
    assert plan == json.loads(rsrun(*flags, "--format=json").stdout)
    (tmp_path / "a.JSON").write_text(json.dumps(plan | {"max_message_size": 1020}))
    shutil.copy(RING, tmp_path / "b.xml")
    assert algorithms(rsrun(*BENCH, "--json", "--algo", PLANS, "--algo", tmp_path)) == [
        "one-chain",
        "one-chain",
        "ring",
    ]


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("everything --ranks 2", "is not one of allreduce, "),
        ("alltoall --ranks 2 --algorithm ring", "the choices here are one-shot"),
        ("reduce --ranks 2 --root 2", "--root is 2, but there are only 2 ranks"),
        ("reduce --ranks 2 --nodes 3", "--nodes is 3"),
        ("reduce --ranks 5000", "1..=256"),
        ("reduce --ranks 2 --format json", "MSCCL++'s JSON has only allreduce, "),
        ("allreduce --ranks 65 --format json", "up to 64 ranks"),
        ("allreduce --ranks 2 --format yaml", "it must be xml or json"),
    ],
)
def test_export_names_a_bad_flag(flags, complaint):
    result = rsrun("algo", "export", *flags.split(), code=None)
    assert result.returncode != 0
    assert complaint in result.stderr


def test_bench_says_where_the_algorithm_changes():
    table = rsrun(*BENCH, "-i", "8", "--algo", SMALL, "--algo", RING).stdout.splitlines()[5:-2]
    seen = [line if line.startswith("#") else int(line.split()[0]) for line in table]
    assert seen == ["# algorithm: small", 1008, 1016, 1024, "# algorithm: ring", 1032]


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, ["one-shot"] * 3),
        ({"MSCCL_XML_FILES": f"{SMALL}:{RING}"}, ["small", "small", "ring"]),
        ({"MSCCL_XML_FILES": SMALL}, ["small", "small", "one-shot"]),
        ({"MSCCL_ALGO_DIR": SAMPLES}, ["ring"] * 3),
    ],
)
def test_files_come_from_msccls_variables(env, expected):
    result = rsrun(*BENCH, "--json", env=env)
    assert algorithms(result) == expected
    assert "MSCCL" not in result.stderr


def test_a_job_file_lists_files(tmp_path):
    (job := tmp_path / "job.yaml").write_text("algo: [~/allreduce-small.xml, ~/allreduce-ring.xml]\ncommand: x.py\n")
    plan = json.loads(rsrun("--dry-run", "--json", "--config", job, env={"HOME": SAMPLES}).stdout)
    assert plan["variables"]["RSRUN_ALGO"] == {"value": f"{SMALL}\n{RING}", "source": "--algo"}


def test_a_bad_algo_starts_no_rank(tmp_path):
    (tmp_path / "empty").mkdir()
    wrong = edited(tmp_path / "wrong.xml", '"rrcs"', '"rcs"')
    for path, complaint in [
        ("absent", "No such file"),
        ("empty", "has no .xml or .json file"),
        (wrong, "wrong result"),
    ]:
        result = rsrun("--algo", path, "--no-python", "echo", "started", cwd=tmp_path, code=1)
        assert result.stderr.startswith(f"error: --algo: {path}: ")
        assert complaint in result.stderr
        assert result.stdout == ""


def test_a_fault_in_an_inherited_variable_is_one_warning(tmp_path):
    wrong = edited(tmp_path / "wrong.xml", '"rrcs"', '"rcs"')
    for name, path in [("MSCCL_ALGO_DIR", tmp_path / "absent"), ("MSCCL_XML_FILES", wrong)]:
        result = rsrun(*BENCH, "--json", env={name: path})
        assert algorithms(result) == ["one-shot"] * 3
        assert result.stderr.count(f"rsrun: {name} names {path}: ") == 1


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ("sed -i 's/$/\\r/; s/  */ /g' a.xml", None),
        ("sed -i 's/inplace=/minBytes=\"8\" &/' a.xml", "ranks 0 and 1 have different algorithm files"),
        ("rm a.xml", "rank 0 has algorithm files for this communicator, but rank 1 has none"),
        ("export RSRUN_ALGO=absent.xml", "rank 1 cannot load its algorithm files"),
    ],
)
def test_ranks_compare_their_files_at_init(tmp_path, change, complaint):
    for rank in "012":
        (tmp_path / rank).mkdir()
        shutil.copy(RING, tmp_path / rank / "a.xml")
    script = f"cd $RANK; if [ $RANK = 1 ]; then {change}; fi; rsrun --rank-of bench all_reduce -e 8 2>said || true"
    rsrun("--nproc-per-node=3", "--no-python", "bash", "-c", script, cwd=tmp_path, env={"MSCCL_XML_FILES": "a.xml"})
    for rank in "02":
        said = (tmp_path / rank / "said").read_text()
        assert complaint in said if complaint else said == "", said


def test_pytorch_and_nccls_abi_run_the_samples(tmp_path):
    # Only the largest calls use these.
    plans = ["allreduce", "allgather", "reducescatter", "alltoall"]
    for name in plans:
        plan = json.loads(rsrun("algo", "export", name, "--ranks=3", "--nodes=2", "--format=json").stdout)
        (tmp_path / f"{name}.json").write_text(json.dumps(plan | {"name": name, "min_message_size": 200_000}))
    env = {"NCCL_DEBUG": "INFO", "CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": ROOT / "tests"}
    flags = ["--comm=bundled", "--algo", SMALL.relative_to(ROOT), "--algo", SAMPLES.relative_to(ROOT), "--no-python"]
    result = rsrun("--algo", tmp_path, *flags, sys.executable, PROGRAMS / "with_algorithm_files.py", env=env)
    through_torch, through_abi = result.stderr.split("now NCCL's ABI")
    for name in ["small", "ring", "pairs", "two-rings", "relayed", *plans]:
        assert through_torch.count(f"with the algorithm file {name}\n") == 3, through_torch
        assert through_abi.count(f"with the algorithm file {name}\n") == 3, through_abi
