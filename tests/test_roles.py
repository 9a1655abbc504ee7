"""Job files with roles."""

import json
import re
import sys

import pytest
from harness import RSRUN, dry_run, finish, lines, read_until, rsrun, run, screen_of, slow, started, wait_until

SAY = "sh -c 'echo $ROLE_NAME $RANK/$WORLD_SIZE $(hostname) $CUDA_VISIBLE_DEVICES $RSRUN_ROLE_B_HOSTS; sleep 1'"


@pytest.fixture
def config(tmp_path):
    def write(text):
        (tmp_path / "job.yaml").write_text("no-python: true\n" + text)
        return ["--config", tmp_path / "job.yaml"]

    return write


@pytest.mark.parametrize(
    "launch",
    [
        [RSRUN],
        pytest.param(["salloc", "--quiet", "-N2", RSRUN], marks=slow),
        pytest.param([RSRUN, "--hosts=node2,node3"], marks=slow),
    ],
    ids=["local", "allocation", "ssh"],
)
def test_the_example_sends_its_weights(cluster, launch):
    output = run(*cluster.on("node1"), *launch, "--config", "configs/roles.yaml").stdout
    assert output.endswith("serving the weights of step 100, which answer 4.00\n")


def test_each_role_has_its_own_ranks_store_variables_and_gpus(config, tmp_path):
    wait = f"touch {tmp_path}/in-$ROLE_NAME; until [ -e {tmp_path}/in-a -a -e {tmp_path}/in-b ]; do sleep 0.1; done"
    text = f"""
command: sh -c 'echo $ROLE_NAME $RANK/$WORLD_SIZE $X $Y $RSRUN_ROLE_B_ADDR $CUDA_VISIBLE_DEVICES $MASTER_PORT; {wait}'
env: {{X: all, Y: all}}
roles:
  a: {{nproc-per-node: 2, env: {{X: own}}}}
  b:
"""
    said = [
        line.split()
        for line in lines(rsrun(*config(text), "--env=Y=typed", env={"CUDA_VISIBLE_DEVICES": "0,1,2"}).stdout)
    ]
    assert [" ".join(words[:5]) for words in said] == [
        "a 0/2 own typed 127.0.0.1",
        "a 1/2 own typed 127.0.0.1",
        "b 0/1 all typed 127.0.0.1",
    ]
    assert sorted(f"{said[0][5]},{said[2][5]}".split(",")) == ["0", "1", "2"]
    assert said[0][6] == said[1][6] != said[2][6]


@pytest.mark.parametrize(
    ("launch", "gpus"),
    [(["salloc", "--quiet", "-N3", "--gres=gpu:1", RSRUN], "0 "), ([RSRUN, "--hosts=node[1-3]"], "")],
)
def test_roles_get_nodes_of_their_own(cluster, config, launch, gpus):
    text = f"command: {SAY}\nroles:\n  a:\n    nnodes: 1\n  b:\n"
    places = ["a 0/1 node1", "b 0/2 node2", "b 1/2 node3"]
    said = lines(run(*cluster.on("login"), *launch, *config(text)).stdout)
    assert said == [f"{place} {gpus}node2,node3" for place in places]


def test_roles_share_the_gpus_of_a_submitted_job(cluster, config, tmp_path):
    text = f"command: {SAY}\nslurm: {{nodes: 1, gres: 'gpu:2', output: out}}\nroles: {{a: , b: }}\n"
    run(*cluster.on("login"), RSRUN, "submit", config(text)[1], cwd=tmp_path)

    def said():
        return re.findall(r"(?m)^([ab]) 0/1 node1 (.) node1$", (tmp_path / "out").read_text())

    wait_until(lambda: (tmp_path / "out").exists() and len(said()) == 2, "both roles have spoken")
    assert [set(column) for column in zip(*said(), strict=True)] == [{"a", "b"}, {"0", "1"}]


def test_a_service_restarts_alone_is_waited_for_and_is_stopped(cluster, config, tmp_path, survivors):
    serve = "import socket, time; time.sleep(1); s = socket.create_server(('127.0.0.1', 8123)); time.sleep(1000)"
    text = f"""
wait-notice: 0.5
roles:
  trainer:
    command: bash -c 'echo > /dev/tcp/$RSRUN_ROLE_SERVER_ADDR/8123 && echo trained $TORCHELASTIC_RESTART_COUNT'
    wait-for: server:8123
  server:
    command: [sh, -c, '[ $TORCHELASTIC_RESTART_COUNT = 1 ] && exec "$0" -c "$1"', {sys.executable}, "{serve}"]
    service: yes
    max-restarts: 1
"""
    result = run(*cluster.on("node1"), RSRUN, *config(text))
    assert result.stdout == "trained 0\n"
    assert "rsrun: role server: restarting" in result.stderr and "trainer waits for server to answer" in result.stderr
    assert "SIGTERM" not in result.stderr and survivors() == {}
    assert re.search(r"\.server .* success .*\n.*\.trainer .* success", rsrun("jobs").stdout)


def test_a_failure_stops_the_others_and_the_verdict_names_its_role(config, tmp_path, survivors):
    text = "roles:\n  good: {command: sleep 1000}\n  bad: {command: sh -c 'echo broken; exit 3'}\n"
    result = rsrun(*config(text), "--log-dir", tmp_path / "logs", "--label", code=3)
    assert screen_of(result.stderr).startswith("error: role bad: rank 0 ") and survivors() == {}
    assert re.fullmatch(r"\[bad \S+:0] broken\n", result.stdout)
    (name,) = re.findall(r"\S+\.bad", rsrun("jobs").stdout)
    assert rsrun("logs", name, "--rank=0").stdout == "broken\n"
    assert [path.read_text() for path in (tmp_path / "logs/bad").rglob("stdout.log")] == ["broken\n"]


@pytest.mark.parametrize(("signal", "code"), [(15, 143), (9, -9)])
def test_status_shows_each_role_and_a_signal_ends_all(config, signal, code, survivors):
    with started(RSRUN, *config("command: sh -c 'echo up; sleep 1000'\nroles: {a: , b: }")) as job:
        read_until(job.stdout, "up\nup")
        titles = [json.loads(line)["job"] for line in rsrun("status", job.pid, "--json").stdout.splitlines()]
        assert sorted(title[:10] for title in titles) == ["role a of ", "role b of "]
        job.send_signal(signal)
        finish(job, code)
    wait_until(lambda: survivors() == {}, "all have ended")


def test_a_dry_run_shows_each_role(config):
    plan = dry_run(*config("command: x\nhosts: h[1-3]\nroles: {a: {nnodes: 2, nproc-per-node: 4}, b: }"))
    assert {name: role["world_size"] for name, role in plan["roles"].items()} == {"a": 8, "b": 1}
    assert plan["roles"]["a"]["variables"]["RSRUN_ROLE_B_ADDR"]["value"] == "h3"


@pytest.mark.parametrize(
    ("text", "code", "named"),
    [
        ("roles:\n  a:\n    nnodes: 1", 2, "line 3: role `a` has no `command`"),
        ("roles:\n  a:\n    comand: x", 2, "line 4: unknown key `comand`\nhint: did you mean `command`?"),
        ("roles:\n  a: {command: x, wait-for: 'c:1'}", 2, '"c:1" is not ROLE:PORT'),
        ("command: x\nroles: {a: {wait-for: 'b:1'}, b: {wait-for: 'a:1'}}", 2, "roles wait in a circle"),
        ("command: x\nroles: {a/b: }", 2, "is not a role's name"),
        ("command: x\nroles: {a-b: , A_B: }", 2, "`a-b` is given twice"),
        ("command: x\nroles: [a]", 2, "`roles` takes indented"),
        ("command: x\nmaster-port: 1\nroles: {a: }", 1, "--master-port cannot be the same for all roles"),
        ("command: x\nroles: {a: {nnodes: 2}}", 1, "role a wants 2 nodes, but the job has 1"),
        ("command: 'true'\nroles: {a: , b: {wait-for: 'a:1'}}", 1, "a has finished before its port answered"),
        ("command: sleep 100\nenv: {CUDA_VISIBLE_DEVICES: 0}\nroles: {a: , b: }", 1, "1 GPUs, but the job needs more"),
    ],
)
def test_mistakes_are_named(config, text, code, named):
    assert named in rsrun(*config(text), code=code).stderr
