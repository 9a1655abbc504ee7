"""Job files and site profiles."""

import json

import pytest
from harness import ROOT, RSRUN, dry_run, lines, rsrun, run, shell

JOB = """\
nproc-per-node: 2
no-python: true
command: sh -c 'echo $RANK $VERSION $MODE "$0"' "a b"
env:
  VERSION: 1.10
  MODE: 010
"""


def job_file(tmp_path, text):
    (tmp_path / "job.yaml").write_bytes(text.encode())
    return tmp_path / "job.yaml"


@pytest.mark.parametrize(
    "text",
    [
        JOB,
        JOB.replace("  ", "\t").replace("node: ", "node:\u00a0"),
        JOB.replace("\n", "\r"),
        "\ufeff---\r\n" + JOB.replace("\n", "  \r\n\r\n"),
        JOB.replace("nproc-per-node", "NPROC_PER_NODE").replace("no-python: true", "--no_python: Yes"),
        JOB.replace("  VERSION: ", "- VERSION=").replace("  MODE: ", "- MODE=") + "version: 1\nrole:\nlabel: off\n",
        JOB.replace(
            """sh -c 'echo $RANK $VERSION $MODE "$0"' "a b\"""", """[sh, -c, 'echo $RANK $VERSION $MODE "$0"', a b]"""
        ),
    ],
    ids=range(7),
)
def test_a_job_file_as_people_type_it(text, tmp_path):
    assert lines(rsrun("--config", job_file(tmp_path, text)).stdout) == ["0 1.10 010 a b", "1 1.10 010 a b"]


def test_flags_beat_the_file_and_the_file_beats_variables(tmp_path):
    env, config = {"PET_NPROC_PER_NODE": 3, "VERSION": "old"}, ["--config", job_file(tmp_path, JOB)]
    assert len(lines(rsrun(*config, env=env).stdout)) == 2
    flags = ["--nproc-per-node=1", "--env=MODE=new", *config]
    assert rsrun(*flags, "sh", "-c", "echo $VERSION $MODE", env=env).stdout == "1.10 new\n"
    assert dry_run(*flags)["variables"]["VERSION"] == {"value": "1.10", "source": "the job file"}


def test_a_switch_that_the_file_turns_off_stays_off(tmp_path):
    config = job_file(tmp_path, "standalone: false\nhosts: a,b\ncommand: x.py\n")
    assert "--standalone" in rsrun("--dry-run", "--hosts=a,b", "x.py", env={"PET_STANDALONE": 1}, code=2).stderr
    assert "nodes: 2" in rsrun("--dry-run", "--config", config, env={"PET_STANDALONE": 1}).stdout


def test_lists_and_maps_stand_for_comma_lists(tmp_path):
    text = "hosts:\n- a\n- b[1-2]:2\nrdzv-conf: {join_timeout: 5}\ncommand: [x.py, 1.50, null]\n"
    plan = dry_run("--config", job_file(tmp_path, text))
    assert (plan["world_size"], plan["command"][-3:]) == (5, ["x.py", "1.50", "null"])


@pytest.mark.parametrize(
    ("extra", "named"),
    [
        ("max_restart: 1", "job.yaml, line 7: unknown key `max_restart`\nhint: did you mean `max-restarts`?"),
        ("\n\nnnodes: two", "job.yaml, line 9: invalid value 'two'"),
        ("label: maybe", 'line 7: "maybe" is neither true nor false'),
        ("nproc_per_node: 3", "line 7: `nproc-per-node` is given twice"),
        ("  2FAST: 1", 'line 7: "2FAST" is not the name of a variable'),
        ("  LIST: [1]", "line 7: `env.LIST` takes a single value"),
        ('slurm:\n  time: "1\\n#SBATCH -N9"', "line 8: the value of `time` must be one line"),
        ("slurm:\n  account:", "line 8: `account` needs a value"),
        ("version: 2", "line 7: this rsrun reads version 1 only"),
        ("role: 'open", "line 7"),
    ],
)
def test_mistakes_are_named_with_their_line(extra, named, tmp_path):
    path = job_file(tmp_path, JOB + extra)
    assert named in rsrun("--config", path, code=2).stderr
    assert named in rsrun("submit", "--dry-run", path, code=2).stderr


@pytest.mark.parametrize(
    ("text", "named"), [("", "has no `command`"), (f"```yaml\n{JOB}```\n", "begins with Markdown")]
)
def test_a_file_that_is_empty_or_still_fenced(text, named, tmp_path):
    assert f"job.yaml {named}" in rsrun("--config", job_file(tmp_path, text), code=2).stderr


def test_a_no_break_space_joins_no_words_unseen(tmp_path):
    path = job_file(tmp_path, "command: x.py --name a\u00a0--fast")
    assert "line 1: it has a no-break space" in rsrun("--dry-run", "--config", path, code=2).stderr


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("|\n  t.py --a 1 \\\n    --b 2\n", ["--a", "1", "--b", "2"]),
        ("|\n  t.py --a 1 \\  \r\n    --b 2 \\\n", ["--a", "1", "--b", "2"]),
        (">-\n  t.py --a 1 \\\n  --b 2 \\\n", ["--a", "1", "--b", "2"]),
        ("t.py --a 1 \\\n  --b 2\n", ["--a", "1", "--b", "2"]),
        ("|\n  t.py a\\\n  b # it's\n  \\\n  '' c\\ d ' \\ ' \\\\ e#\n", ["ab", "", "c d", " \\ ", "\\", "e#"]),
    ],
    ids=range(5),
)
def test_a_command_may_be_continued(command, words, tmp_path):
    planned = dry_run("--config", job_file(tmp_path, f"command: {command}"))["command"]
    assert planned[planned.index("t.py") + 1 :] == words


@pytest.mark.parametrize("typed", ["1.10", "1e-3", "0x1F", "+5", "True", ".5", "9" * 30])
def test_a_number_stays_as_it_was_typed(typed, tmp_path):
    text = f"""
x-value: &value {typed}
x-values: [&values {{not: [it]}}]
"rdzv-id": {typed} # or 7
role:
  # The next line has it.
  &role {typed}
env: {{A: {typed}, B: *value, C: *role, 'D' : !!str {typed}}}
no-python: true
command: [printenv, A, B, C, D, ROLE_NAME, TORCHELASTIC_RUN_ID]
"""
    assert rsrun("--config", job_file(tmp_path, text)).stdout.split() == [typed] * 6


@pytest.mark.parametrize("text", ["command: [x, !y ]", "command:\n- x\n- !y z", "command: x\nenv: {A: !y z}"])
def test_an_exclamation_mark_is_not_dropped(text, tmp_path):
    assert "begins with !y needs quotes" in rsrun("--config", job_file(tmp_path, text), code=2).stderr


def test_merge_keys(tmp_path):
    text = """
x-small: &small {nproc_per_node: 2, role: small, no-python: true}
x-large: &large {nproc-per-node: 8, role: large, command: sh -c 'echo $ROLE_NAME $A $a $B'}
x-env: &env {A: 1.10, a: lower, B: old}
nproc-per-node: 1
<<: [*small, *large]
env: {<<: *env, B: new}
"""
    assert rsrun("--config", job_file(tmp_path, text)).stdout == "small 1.10 lower new\n"
    assert "`<<` takes `key: value` lines" in rsrun("--config", job_file(tmp_path, "<<: 1"), code=2).stderr
    assert "call it `x-base`" in rsrun("--config", job_file(tmp_path, "base: &base {}"), code=2).stderr


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("command: " + "[" * 50_000 + "]" * 50_000, "line 1: more than 128 brackets are open"),
        (f"env: {{A: &a {'x' * 50_000}}}\ncommand: [t.py{',*a' * 3000}]", "larger than 16 MiB"),
        (f"env: {{A: &a 0.{'1' * 50_000}}}\ncommand: [t.py{',*a' * 400}]", "larger than 16 MiB"),
        (f"x-a: &a {{command: [{'x,' * 5000}]}}\n<<: [{'*a,' * 5000}]", "more than 250000 values"),
    ],
    ids=range(4),
)
def test_a_file_that_would_blow_up_is_refused_in_little_memory(text, limit, tmp_path):
    limited = ["prlimit", f"--data={100 << 20}", RSRUN, "--dry-run"]
    assert limit in run(*limited, "--config", job_file(tmp_path, text), code=2).stderr


def test_label(tmp_path):
    result = rsrun("--label", "--nproc-per-node=2", "--log-dir", tmp_path, "--tee=1", *shell("echo a; echo b >&2"))
    host = dry_run("x")["nodes"][0]["host"]
    assert lines(result.stdout) == [f"[{host}:0] a", f"[{host}:1] a"]
    assert f"[{host}:1] b" in lines(result.stderr)
    assert [path.read_text() for path in tmp_path.rglob("stdout.log")] == ["a\n", "a\n"]


def plan_on(machine, tmp_path, *flags, env=None):
    """The plan on a machine whose /sys holds only these files."""
    for name, text in machine.items():
        (tmp_path / "sys" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "sys" / name).write_text(text + "\n")
    (tmp_path / "sys").mkdir(exist_ok=True)
    mounted = ["unshare", "--mount", "sh", "-c", 'mount --bind "$0" /sys && exec "$@"', tmp_path / "sys"]
    env = {"XDG_CONFIG_HOME": tmp_path, **(env or {})}
    return json.loads(run(*mounted, RSRUN, "--dry-run", "--json", *flags, "x", env=env).stdout)


INFINIBAND = {"class/infiniband/mlx5_0/ports/1/link_layer": "InfiniBand"}
AZURE = {**INFINIBAND, "class/dmi/id/sys_vendor": "Microsoft Corporation"}
MACHINES = {
    # As behind Azure's VMBus, where files that should be there cannot be read.
    "ethernet": {"class/infiniband/mana_0/ports/1/link_layer/is-a-directory": "", "class/net/lo/speed/x": ""},
    "infiniband": {**INFINIBAND, "class/infiniband/mlx5_1/ports/1/link_layer": "Ethernet"},
    "roce": {"class/infiniband/mlx5_0/ports/1/link_layer": "Ethernet"},
    "aws-efa": {"class/infiniband/rdmap16s27/device/vendor": "0x1d0f"},
    "azure": AZURE,
}


@pytest.mark.parametrize("profile", sorted(path.stem for path in (ROOT / "configs/profiles").iterdir()))
@pytest.mark.usefixtures("namespaces")
def test_profiles_are_picked_from_sysfs(profile, tmp_path):
    plan = plan_on(MACHINES[profile], tmp_path)
    assert plan["profile"].startswith(f"{profile} (")
    assert ("NCCL_IB_PCI_RELAXED_ORDERING" in plan["variables"]) == (profile == "azure")


@pytest.mark.usefixtures("namespaces")
def test_a_users_profile_comes_first_and_the_users_variables_before_that(tmp_path):
    (tmp_path / "rsrun/profiles").mkdir(parents=True)
    (tmp_path / "rsrun/profiles/site.yaml").write_text("""
match: {/sys/class/infiniband/*/ports/*/link_layer: infiniband}
env: {NCCL_IB_TC: 106, NCCL_IB_SL: 1, NCCL_DEBUG: WARN}
""")
    (tmp_path / "nccl.conf").write_bytes(b"# caf\xe9\nNCCL_IB_SL=2\nNCCL_SOCKET_IFNAME==lo\n")
    env = {"NCCL_DEBUG": "INFO", "NCCL_CONF_FILE": tmp_path / "nccl.conf"}
    variables = plan_on(AZURE, tmp_path, env=env)["variables"]
    assert {name: tuple(entry.values()) for name, entry in variables.items() if name.startswith("NCCL_")} == {
        "NCCL_CONF_FILE": (str(tmp_path / "nccl.conf"), "the environment"),
        "NCCL_DEBUG": ("INFO", "the environment"),
        "NCCL_IB_SL": ("2", str(tmp_path / "nccl.conf")),
        "NCCL_IB_TC": ("106", "profile site"),
        "NCCL_SOCKET_IFNAME": ("=lo", str(tmp_path / "nccl.conf")),
    }
    for name in "site", tmp_path / "rsrun/profiles/site.yaml":
        assert rsrun("--profile", name, *shell("echo $NCCL_IB_TC"), env={"XDG_CONFIG_HOME": tmp_path}).stdout == "106\n"


def test_bad_profiles(tmp_path):
    assert "one of aws-efa, azure" in rsrun("--profile=gcp", "x", code=1).stderr
    (tmp_path / "site.yaml").write_text("version: 1\nenviron: {}\n")
    assert (
        "line 2: unknown key `environ`\nhint: did you mean `env`?"
        in rsrun("--profile=site.yaml", "x", cwd=tmp_path, code=1).stderr
    )
