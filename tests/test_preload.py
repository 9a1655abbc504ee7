"""A rank that was forked by --preload is like one that was started."""

import gzip
import json
import os
import re

import pytest
from harness import PROGRAMS, PYTHONS, RSRUN, finish, lines, rsrun, run, screen_of, shell, started

SELF_PORTRAIT = """
import atexit, json, os, signal, subprocess, sys
import __main__, library
atexit.register(print, "exit handler", os.environ["RANK"], file=sys.stderr)
changing = ("RSRUN_AGENT", "MASTER_PORT", "RSRUN_MASTER_PORT", "TORCHELASTIC_ERROR_FILE", "PMI_PORT", "PMIX_")
print(json.dumps({
    "rank": os.environ["RANK"],
    "argv": sys.argv,
    "path": sys.path,
    "globals": {name: str(value)[:30] for name, value in vars(__main__).items() if name[:2] == "__"},
    "variables": {name: value for name, value in os.environ.items() if not name.startswith(changing)},
    "for children": subprocess.getoutput("echo $RANK $LOCAL_RANK"),
    "session": os.getsid(0) == os.getpid(),
    "signals": [str(signal.getsignal(number)) for number in range(1, 32)] + list(signal.pthread_sigmask(0, [])),
    "descriptors": len(os.listdir("/proc/self/fd")),
    "stdin": os.environ["RANK"] == "1" and input(),
}))
"""


@pytest.fixture
def job(tmp_path):
    """Runs a program that may import `library`, and returns the result and how often that was imported."""

    def run_job(program, *arguments, library="", **options):
        (tmp_path / "library.py").write_text(f"open('imports', 'a').write('x')\n{library}")
        (tmp_path / "program.py").write_text(program)
        (tmp_path / "imports").write_text("")
        result = rsrun("--nproc-per-node=2", "--rdzv-id=job", *arguments, cwd=tmp_path, **options)
        return result, len((tmp_path / "imports").read_text())

    return run_job


@pytest.mark.parametrize("form", [["program.py"], ["-m", "program"], ["--run-path", "program.py"]])
def test_a_forked_rank_sees_what_a_started_one_does(job, form):
    seen = []
    for flags, expected_imports in ([], 2), (["--preload=library"], 1):
        arguments = [*flags, "--virtual-local-rank", *form, "${local_rank}", b"a b\xff"]
        library = "import os; os.environ['SET_BY_IMPORT'] = '1'"
        env = {"CUDA_VISIBLE_DEVICES": "4,7"}
        result, imports = job(SELF_PORTRAIT, *arguments, library=library, input="typed\n", env=env)
        assert (imports, lines(result.stderr)[:2]) == (expected_imports, ["exit handler 0", "exit handler 1"])
        seen.append([json.loads(line) for line in lines(result.stdout)])
    for plain, forked in zip(*seen, strict=True):
        assert plain == forked


def test_a_failure_looks_the_same_and_a_restart_imports_nothing(job, tmp_path):
    program = (
        "import atexit, ctypes, os, library\n"
        "if os.environ['RANK'] == '1':\n"
        "    file = open('unflushed', 'a'); atexit.register(file.write, 'x'); ctypes.CDLL(None).puts(b'from C'); 1 / 0"
    )
    result, imports = job(program, "--preload=library", "--max-restarts=2", "program.py", code=1)
    assert (imports, result.stderr.count("restarting")) == (1, 2)
    assert (result.stdout, (tmp_path / "unflushed").read_text()) == ("from C\n" * 3, "xxx")
    assert re.findall('File ".*/(.*)"', screen_of(result.stderr)) == ["program.py"]


@pytest.mark.parametrize(
    ("library", "reason"),
    [
        ("import threading, time; threading.Thread(target=time.sleep, args=[99], daemon=True).start()", "a thread"),
        ("import os; rank = os.getenv('LOCAL_RANK')", "importing library has read LOCAL_RANK"),
    ],
)
def test_an_import_that_cannot_be_shared(job, library, reason):
    program = "import os, library; print(getattr(library, 'rank', os.environ['RANK']))"
    result, _ = job(program, "--preload=library", "program.py", library=library)
    assert lines(result.stdout) == ["0", "1"]
    assert re.search(f"the ranks start normally: .*{reason}", result.stderr)


# Each gives `draw`. The number is how many different values two ranks get without --preload.
RANDOM_LIBRARIES = {
    "import numpy; draw = numpy.random.default_rng().random": 2,
    "import numpy, time; draw = {'rng': numpy.random.default_rng(time.time_ns())}['rng'].random": 2,
    "import numpy; numpy.random.seed(0); draw = numpy.random.rand": 1,
    "import random; random.seed(0); draw = random.random": 1,
    "import random; draw = random.Random().random": 2,
    "import random; drawn = random.random(); draw = lambda: drawn": 2,
    "import uuid; name = uuid.uuid4(); draw = lambda: name": 2,
    "import os; pid = os.getpid(); draw = lambda: pid": 2,
    "import torch; torch.manual_seed(0); draw = lambda: torch.rand(1).item()": 1,
    "text = open('library.py', 'rb', buffering=0); draw = lambda: text.read(4)": 1,
}


@pytest.mark.parametrize(("library", "different"), RANDOM_LIBRARIES.items(), ids=range(len(RANDOM_LIBRARIES)))
def test_ranks_get_what_their_own_import_would_have_given(job, library, different):
    result, _ = job("import library; print(library.draw())", "--preload=library", "program.py", library=library)
    assert (len(lines(result.stdout)), len(set(lines(result.stdout)))) == (2, different)
    assert "the ranks start normally: importing library has" in result.stderr


@pytest.mark.parametrize(("generator", "forks"), [("random.Random()", True), ("numpy.random.default_rng()", False)])
def test_an_installed_librarys_generator_is_not_shared(job, tmp_path, generator, forks):
    (tmp_path / "site-packages").mkdir()
    (tmp_path / "site-packages/installed.py").write_text(f"import numpy, random; rng = {generator}")
    program, env = "import installed; print(installed.rng.random())", {"PYTHONPATH": tmp_path / "site-packages"}
    result, _ = job(program, "--preload=installed", "program.py", env=env)
    assert (len(set(lines(result.stdout))), "normally" not in result.stderr) == (2, forks)


@pytest.mark.parametrize(
    ("program", "forks"),
    [
        ("import os\nos.environ['MODE'] = 'new'\nimport library", False),
        ("import settings, library", False),
        (
            "import os\ndef load(): global library; import library\nos.environ.update(MODE='new'); load()",
            False,
        ),
        ("import os, library\nos.environ['MODE'] = 'new'\nimport json", True),
    ],
    ids=range(4),
)
@pytest.mark.parametrize("form", [["program.py"], ["-m", "program"], ["--run-path", "program.py"]], ids=range(3))
def test_what_the_program_sets_before_an_import_reaches_it(job, tmp_path, program, forks, form):
    (tmp_path / "settings.py").write_text("from os import environ; environ.setdefault('MODE', 'new')")
    library = "import os; from random import choice; mode = os.getenv('MODE', 'old')"
    result, imports = job(f"{program}\nprint(library.mode)", "--preload=library", *form, library=library)
    assert (result.stdout, imports) == (("old\n" * 2, 1) if forks else ("new\n" * 2, 2))


def test_an_import_that_reads_arguments_which_differ(job):
    library = "import argparse; words = argparse.ArgumentParser().parse_known_args()[1]"
    program = "import library; print(*library.words)"
    assert lines(job(program, "--preload=library", "program.py", "${local_rank}", library=library)[0].stdout) == [
        "0",
        "1",
    ]
    result, imports = job(program, "--preload=library", "program.py", "same", library=library)
    assert (result.stdout, imports) == ("same\n" * 2, 1)


LOOSE_ENDS = """
import atexit, ctypes, gzip, os, sys, threading, time, torch, torch.distributed as dist, library
rank = os.environ["RANK"]
dist.init_process_group("gloo")
dist.barrier()
class Last:
    def __init__(self): self.itself, self.file = self, open(f"last{rank}", "w")
    def __del__(self): self.file.write("finalised")
# Only torch holds these.
torch.kept = Last(), open(f"plain{rank}", "w"), gzip.open(f"packed{rank}", "wt")
for file in torch.kept[1:]:
    file.write("flushed")
threading.Timer(0.1, print, ["thread"]).start()
atexit.register(print, "handler")
libc = ctypes.CDLL(None)
libc.fopen.restype = ctypes.c_void_p
libc.fputs(b"from C", ctypes.c_void_p(libc.fopen(f"native{rank}".encode(), b"w")))
# Only a whole teardown gets as far as this.
libc.strdup.restype = ctypes.c_void_p
libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(b"teardown")), None)
if rank == "1":
    ctypes.CDLL(os.path.abspath("own.so"))
"""


def test_a_rank_ends_without_a_teardown_unless_it_has_native_code_of_its_own_and_loses_nothing(job, tmp_path):
    run("cc", "-shared", "-xc", "/dev/null", "-o", tmp_path / "own.so")
    flags = ["--preload=torch,torch._dynamo,library", "--label"]
    result, imports = job(LOOSE_ENDS, *flags, "program.py")
    said = [line.partition(":")[2] for line in lines(result.stdout)]
    assert said == ["0] handler", "0] thread", "1] handler", "1] teardown", "1] thread"]
    assert (imports, len(result.stderr.splitlines())) == (1, 1), result.stderr
    written = [(tmp_path / f"{name}0").read_text() for name in ("last", "plain", "native")]
    assert written == ["finalised", "flushed", "from C"]
    assert gzip.decompress((tmp_path / "packed0").read_bytes()) == b"flushed"


@pytest.mark.parametrize(("ending", "code"), [("sys.exit(7)", 7), ("sys.exit('why')", 1), ("1 / 0", 1)])
def test_a_quick_exit_keeps_the_code(job, ending, code):
    job(f"import sys; {ending}", "--preload=numpy", "program.py", code=code)


def test_what_an_import_has_made_is_finalised_at_exit(job):
    library = (
        "import os\n"
        "class Cycle:\n"
        "    def __del__(self, write=os.write): write(1, b'finalised\\n')\n"
        "cycle = Cycle(); cycle.itself = cycle"
    )
    result, imports = job("import library", "--preload=library", "program.py", library=library)
    assert (imports, result.stdout) == (1, "finalised\n" * 2)


def test_a_module_that_does_not_exist(job):
    result, imports = job("import library", "--preload=library,nonesuch", "program.py")
    assert (imports, "start normally: ModuleNotFoundError: No module named 'nonesuch'" in result.stderr) == (3, True)
    assert "exclude each other" in rsrun("--preload=torch", *shell("true"), code=2).stderr


def test_a_signal_during_the_import_leaves_nothing(tmp_path, survivors):
    os.mkfifo(tmp_path / "pipe")
    (tmp_path / "slow.py").write_text("import time; open('pipe', 'w').close(); time.sleep(1000)")
    with started(RSRUN, "--preload=slow", "slow.py", cwd=tmp_path) as process:
        (tmp_path / "pipe").read_text()
        process.terminate()
        finish(process, code=143)
    assert survivors() == {}


@pytest.mark.parametrize("version", PYTHONS)
def test_torch_gets_fresh_random_state_in_every_rank_and_attempt(job, version):
    program = (
        "import os, random, numpy, torch, torch.distributed as dist\n"
        "dist.init_process_group('gloo')\n"
        "print(random.random(), numpy.random.rand(), torch.rand(1, dtype=torch.float64).item())\n"
        "dist.barrier()\n"
        "os._exit(os.environ['TORCHELASTIC_RESTART_COUNT'] == '0' and os.environ['RANK'] == '0')\n"
    )
    flags = ["--preload=torch,numpy.random,library", "--max-restarts=1"]
    result, imports = job(program, *flags, "program.py", env={"PYTHON_EXEC": PYTHONS[version]})
    assert (imports, "normally" in result.stderr) == (1, False), result.stderr
    assert len(set(result.stdout.split())) == 12


def test_a_forked_rank_is_watched():
    flags = ["--nproc-per-node=2", "--preload=torch", "--hang-timeout=3"]
    verdict = screen_of(rsrun(*flags, PROGRAMS / "faulty.py", "skip_and_wait", "--backend=rsrun", code=124).stderr)
    assert re.search(r"waits in all_reduce .* for rank 1 .* in load_data\n.*\n +faulty.py:\d+ in <module>", verdict)
