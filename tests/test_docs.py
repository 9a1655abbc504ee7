"""The manual and the examples in configs/: their commands run, their links lead somewhere, and nothing is stale.

test_docs_output.py compares the output that the pages show.
"""

import contextlib
import re
import sys

import pytest
from harness import ROOT, RSRUN, TRAIN, dry_run, finish, lines, read_until, rsrun, run, slow, started, wait_until
from pages import BLOCK, PAGES, blocks, write_algorithm_files

CALL = re.compile(r"(?<![\w/.=-])rsrun(?= +[^\s#])")
# What needs a GPU, hosts that the test cluster lacks, a framework or many seconds.
ONLY_DRY = re.compile(r"rsrun tune|rsrun doctor|--share-gpus|--gpus-per-rank|gpu\[|--preload| -m |curl|:9400")
NEVER_ENDS = re.compile(r"rsrun store|--watch|--follow|rsrun debug")
STAND_IN = "import os; print('rank {RANK} of {WORLD_SIZE}'.format(**os.environ))"


def commands(page):
    """Each line that calls rsrun or prepares for it, and for which the page shows no output."""
    for text in blocks(page, "sh"):
        if not text.startswith("#!"):
            typed = text.replace("\\\n", " ").splitlines()
            yield from (line for line in typed if CALL.search(line) or line.startswith("mkdir"))


@pytest.fixture
def login(cluster, tmp_path):
    """Runs a shell line among the files that the pages name. If it submits a job, returns that job's output."""
    write_algorithm_files(tmp_path)
    files = {
        "hosts": "node1 slots=2\nnode2\n",
        ".deepspeed_env": "NCCL_DEBUG=WARN\n",
        "solver": "#!/bin/sh\n",
        "job.yaml": "command: train.py\nslurm: {nodes: 2}\n",
        "train.py": STAND_IN,
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    (tmp_path / "solver").chmod(0o755)
    # tests/rigs has the real one.
    (tmp_path / "apptainer").write_text('#!/bin/sh\n[ "$1 $2 $3" = "exec --nv image.sif" ] && shift 3 && exec "$@"\n')
    (tmp_path / "apptainer").chmod(0o755)

    def run_line(line):
        env = {"HOME": tmp_path, "OMPI_ALLOW_RUN_AS_ROOT": 1, "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": 1}
        result = run(*cluster.on("login"), "bash", "-c", f"PATH=$PWD:$PATH; {line}", cwd=tmp_path, env=env, code=None)
        assert result.returncode == 0, f"{line}\n{result.stdout}{result.stderr}"
        if not (submitted := re.search(r"Submitted batch job (\d+)", result.stdout)):
            return result.stdout
        wait_until(lambda: not run_line(f"squeue --noheader --job {submitted[1]}"), "the job has ended")
        output = (tmp_path / f"slurm-{submitted[1]}.out").read_text()
        assert "JobState=COMPLETED" in run_line(f"scontrol show job {submitted[1]}"), f"{line}\n{output}"
        return output

    return run_line


@pytest.mark.parametrize("page", [page for page in PAGES if any(commands(page))], ids=lambda page: page.name)
def test_the_commands_of_a_page_run(page, login, cluster, tmp_path):
    for line in commands(page):
        for script in re.findall(r"(?<= )\w+\.py", line):
            (tmp_path / script).write_text(TRAIN.read_text() if "--trace" in line else STAND_IN)
        line = line.split("  # ")[0]
        if NEVER_ENDS.search(line):
            line += " --help"
        elif "rsrun bench" in line:
            line += " -b 12 -e 48"
        elif ONLY_DRY.search(line):
            line = re.sub(rf"{CALL.pattern}( tune| doctor)?", r"\g<0> --dry-run", line, count=1)
            line = f"CUDA_VISIBLE_DEVICES=0 {line}" if "-gpus" in line else line
        with contextlib.ExitStack() as stack:
            if "rsrun status" in line:
                sleeper = [RSRUN, "--no-python", "sh", "-c", "echo ready; exec sleep 1000"]
                job = stack.enter_context(started(*cluster.on("login"), *sleeper))
                read_until(job.stdout, "ready")
                stack.callback(finish, job, code=None)
                stack.callback(cluster.signal_rsrun, "login", "TERM")
            login(line)


def ranks_in(output):
    return [line for line in lines(output) if line.startswith("rank ")]


def test_the_batch_script_before_and_after(login, tmp_path):
    before, after = blocks(ROOT / "docs/moving.md", "sh")
    for script in before.replace("torchrun", "rsrun"), after:
        (tmp_path / "job.sh").write_text(script)
        assert ranks_in(login("sbatch job.sh")) == [f"rank {rank} of 6" for rank in range(6)]


@pytest.mark.parametrize(
    ("mark", "expected"), [("for lr", ["rank 0 of 1"] * 6), ("hetjob", [f"rank {rank} of 4" for rank in range(4)])]
)
@slow
def test_the_batch_scripts_of_other_workloads(login, tmp_path, mark, expected):
    (script,) = [text for text in blocks(ROOT / "docs/workloads.md", "sh") if mark in text]
    (tmp_path / "job.sh").write_text(script)
    assert ranks_in(login("sbatch job.sh")) == expected


def test_the_roles_that_are_shown(tmp_path):
    (tmp_path / "job.yaml").write_text(*blocks(ROOT / "docs/workloads.md", "yaml"))
    assert list(dry_run("--config", tmp_path / "job.yaml")["roles"]) == ["server", "trainer"]


def test_the_job_file_and_the_profile_that_are_shown(tmp_path):
    for name, text in zip(["job.yaml", "site.yaml"], blocks(ROOT / "docs/job-files.md", "yaml"), strict=True):
        (tmp_path / name).write_text(text)
    assert '#SBATCH --gres="gpu:8"' in rsrun("submit", "--dry-run", "job.yaml", cwd=tmp_path).stdout
    # The profile's subnet is not this machine's.
    plan = rsrun("--dry-run", "--config=job.yaml", "--profile=site.yaml", "--interface=lo", cwd=tmp_path).stdout
    assert "NCCL_IB_TC" in plan


def test_the_container_example_with_a_stand_in_for_apptainer(login):
    output = login(f"sbatch {ROOT}/configs/container.sbatch image.sif train.py")
    assert ranks_in(output) == [f"rank {rank} of 4" for rank in range(4)]


def test_the_kubernetes_example_as_the_first_process_of_two_hosts(cluster, tmp_path):
    manifest = (ROOT / "configs/kubernetes.yaml").read_text()
    command = re.search(r"command: \[(.*)\]", manifest)[1].replace("train-0.train", "node1").split(", ")
    index, secret = re.findall(r"- name: ([A-Z_]+)\n", manifest)
    (tmp_path / "train.py").write_text(STAND_IN)
    with contextlib.ExitStack() as stack:
        pods = []
        for pod in range(2):
            env = {index: pod, secret: "shared", "CUDA_VISIBLE_DEVICES": "0,1"}
            first_process = [*cluster.on(f"node{pod + 1}"), "unshare", "--pid", "--fork", "--mount-proc"]
            pods.append(stack.enter_context(started(*first_process, *command, env=env, cwd=tmp_path)))
        assert [line for pod in pods for line in ranks_in(finish(pod).stdout)] == [
            f"rank {rank} of 4" for rank in range(4)
        ]


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_links_lead_somewhere_and_the_readme_has_every_page():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", BLOCK.sub("", page.read_text())):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert not broken
    assert not [page.name for page in PAGES[1:] if f"({page.relative_to(ROOT)})" not in PAGES[0].read_text()]


def test_the_reference_is_current():
    is_current = (ROOT / "docs/reference.md").read_text() == rsrun("--print-manual=markdown").stdout
    assert is_current, "build rsrun, and run: .venv/bin/rsrun --print-manual markdown > docs/reference.md"


def test_the_reference_has_exactly_the_variables_of_the_code():
    others = [":!tests", ":!benches", ":!examples", ":!launcher/src/commands/manual.rs"]
    files = run("git", "ls-files", "--cached", "--others", "--exclude-standard", "*.rs", "*.py", *others)
    sources = "".join((ROOT / name).read_text() for name in files.stdout.split())
    at_build_time = re.findall(r'env!\("(RSRUN_\w+)"', sources)
    used = set(re.findall(r'"(RSRUN_\w+)["{]', sources)) - set(at_build_time)
    listed = set(re.findall(r"RSRUN_\w+", rsrun("--print-manual=markdown").stdout))
    assert used == listed, (
        "edit launcher/src/manual.rs, build, and run: rsrun --print-manual markdown > docs/reference.md"
    )


def test_the_plots_are_current(tmp_path):
    run(sys.executable, ROOT / "benches/plots.py", tmp_path)
    drawn, kept = (
        {path.name: path.read_text() for path in place.glob("*.svg")} for place in (tmp_path, ROOT / "docs/plots")
    )
    assert drawn and drawn == kept, "run: python3 benches/plots.py"
