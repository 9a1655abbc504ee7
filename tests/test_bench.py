"""rsrun bench, which also checks every collective of the library between real processes."""

import json

import pytest
from harness import ROOT, RSRUN, rsrun, run
from prerequisites import require_installed

COLLECTIVES = "all_reduce reduce broadcast all_gather reduce_scatter alltoall gather scatter sendrecv".split()
ONCE = ["-n", "1", "-w", "0"]


def wrong_counts(result):
    rows = json.loads(result.stdout)["rows"]
    return {row[place]["wrong"] for row in rows for place in ("out_of_place", "in_place")} - {None}


def test_the_table_has_the_columns_of_nccl_tests():
    flags = "-b 3m -e 12m -f 2 -n 2 -w 1 -d half -o avg -c 1 -G 2".split()
    output = rsrun("bench", "--nproc-per-node", "3", "all_reduce", *flags).stdout.splitlines()
    assert output[3].split() == "# size count type redop root".split() + "time algbw busbw #wrong".split() * 2
    rows = [line.split() for line in output if not line.startswith("#")]
    assert [row[:5] for row in rows] == [[str(n << 20), str(n << 19), "half", "avg", "-1"] for n in (3, 6, 12)]
    for size, *_, time, algbw, busbw, wrong in rows:
        assert float(algbw) == pytest.approx(int(size) / float(time) / 1e3, abs=0.011)
        assert float(busbw) == pytest.approx(float(algbw) * 4 / 3, abs=0.02)
        assert wrong == "0"
    assert output[-2] == "# Out of bounds values : 0 OK"


@pytest.mark.parametrize("collective", COLLECTIVES)
def test_no_value_is_wrong_for_any_type_or_operator(collective):
    flags = "--nproc-per-node=3 -b 100 -e 1m -f 100 -d all -o all -r 1 --json".split()
    result = rsrun("bench", collective, *flags, *ONCE)
    assert wrong_counts(result) == {0}
    report = json.loads(result.stdout)
    assert (report["version"], report["collective"], report["ranks"]) == (1, collective, 3)
    assert len(report["rows"]) == 3 * 12 * (6 if "reduce" in collective else 1)


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("everything", "the choices are all_reduce, "),
        ("reduce -b 1x", "not a size"),
        ("reduce -b 2k -e 1k", "more than the 1024 of -e"),
        ("reduce -e 100000g -i 1", "more than 1000000 sizes"),
        ("reduce -d quad", "the choices are int8, "),
        ("reduce -r 1", "-r is 1, but the job has 1 ranks"),
        ("reduce --nproc-per-node many", "many"),
    ],
)
def test_bad_flags_are_named(flags, complaint):
    result = rsrun("bench", *flags.split(), code=None)
    assert result.returncode != 0
    assert complaint in result.stderr


@pytest.mark.parametrize(
    ("launcher", "flags", "collective"),
    [
        ("", "--hosts node1:2,node2:1,node3:2", "all_reduce"),
        ("srun -N3 -n5 --distribution=cyclic", "", "reduce_scatter"),
        ("salloc --quiet -N3 -n5", "", "all_gather"),
        ("mpirun.openmpi --allow-run-as-root --bind-to none -H node1:3,node2:2", "", "broadcast"),
    ],
)
def test_under_each_launcher(cluster, launcher, flags, collective):
    bench = [RSRUN, "bench", collective, *flags.split(), "-e", "8m", "-f", "32", "--json", *ONCE]
    result = run(*cluster.on("login"), *launcher.split(), *bench)
    assert json.loads(result.stdout)["ranks"] == 5
    assert wrong_counts(result) == {0}


def test_the_rust_example():
    example = require_installed(ROOT / "target/debug/examples/regression", "the example that `cargo test` builds")
    assert rsrun("--nproc-per-node=3", "--no-python", example).stdout == "3 ranks found y = 3.000 x -1.000\n"


def test_an_unknown_transport_is_named():
    result = rsrun("bench", "all_reduce", env={"RSRUN_TRANSPORT": "pigeon"}, code=1)
    assert "RSRUN_TRANSPORT=pigeon is not auto, rdma, shm or tcp" in result.stderr
