"""The examples for Kubernetes, on real pods of one emulated node."""

import contextlib
import itertools
import json
import shutil
import subprocess
import time
from pathlib import Path

import pytest
from harness import ROOT, RSRUN, environment, run
from prerequisites import require_installed

HERE = Path(__file__).parent
IMAGE = "localhost/train:1"
NAMESPACES = (f"test-{number}" for number in itertools.count())
pytestmark = pytest.mark.timeout(900)


def make_root(root):
    run(HERE / "mkimage", root, RSRUN, "/usr/bin/python3", "touch")
    library = "usr/lib/python3.11"
    shutil.copytree(f"/{library}", root / library, ignore=shutil.ignore_patterns("config-*", "test"))
    shutil.copy(HERE / "pod_program.py", root / "train.py")
    return root


@pytest.fixture(scope="module")
def kubevm(tmp_path_factory):
    require_installed(f"{environment().get('KUBEVM_CACHE', '/var/cache/kubevm')}/complete", "Kubernetes")
    directory = tmp_path_factory.mktemp("kubevm")
    env = environment({"RDMAVM_DIR": directory / "state"})

    def kubevm(*arguments, input=""):
        result = subprocess.run([HERE / "kubevm", *arguments], env=env, input=input, capture_output=True, text=True)
        assert result.returncode == 0, result.stdout + result.stderr
        return result.stdout

    try:
        kubevm("up")
        kubevm("import", IMAGE, make_root(directory / "root"))
        yield kubevm
    finally:
        kubevm("down")


def state(pod, name):
    return pod["status"].get("containerStatuses", [{"state": {}}])[0]["state"].get(name)


def index_of(pod):
    return int(pod["metadata"]["annotations"]["batch.kubernetes.io/job-completion-index"])


def name_of(pod):
    return pod["metadata"]["name"]


class Job:
    """The only one in its namespace."""

    def __init__(self, kubevm):
        self.kubevm, self.namespace = kubevm, next(NAMESPACES)
        self.kubectl("create", "namespace", self.namespace)
        self.kubectl("create", "secret", "generic", "train", "--from-literal=secret=shared")

    def kubectl(self, *arguments, **options):
        return self.kubevm("kubectl", "--namespace", self.namespace, *arguments, **options)

    def apply(self, manifest):
        self.kubectl("apply", "--filename=-", input=manifest)

    def get(self, kind):
        return json.loads(self.kubectl("get", kind, "--output=json"))["items"]

    def pods(self):
        """Without those that are being deleted, which can vanish at any moment."""
        return [pod for pod in self.get("pods") if "deletionTimestamp" not in pod["metadata"]]

    def log(self, pod):
        return self.kubectl("logs", name_of(pod))

    def describe(self):
        started = [pod for pod in self.pods() if state(pod, "running") or state(pod, "terminated")]
        return self.kubectl("get", "jobs,pods,events") + "".join(f"{name_of(pod)}:\n{self.log(pod)}" for pod in started)

    def wait_until(self, condition, what):
        deadline = time.monotonic() + 300
        while not (result := condition()):
            assert time.monotonic() < deadline, f"gave up waiting until {what}"
            time.sleep(2)
        return result

    def outcome(self):
        conditions = self.get("jobs")[0]["status"].get("conditions", [])
        return next((each["reason"] for each in conditions if each["type"] in ("Complete", "Failed")), None)

    def wait_for_outcome(self):
        return self.wait_until(self.outcome, "the job has ended")

    def wait_for_ranks(self, without=None):
        """Returns the two pods in which the ranks have met, in order, once the pod `without` has been replaced."""

        def pods_with_ranks():
            assert not self.outcome()
            pods = sorted((pod for pod in self.pods() if state(pod, "running")), key=index_of)
            if [index_of(pod) for pod in pods] != [0, 1] or (without and name_of(without) in map(name_of, pods)):
                return None
            return all(f"rank {index_of(pod)} of 2 has met" in self.log(pod) for pod in pods) and pods

        return self.wait_until(pods_with_ranks, "the ranks have met")

    def order(self, pod, order):
        # The order may end the container before `touch` has been seen to exit.
        with contextlib.suppress(AssertionError):
            self.kubectl("exec", name_of(pod), "--", "touch", f"/tmp/{order}")

    def finish(self, without=None):
        pods = self.wait_for_ranks(without)
        self.order(pods[1], "finish")
        assert self.wait_for_outcome() == "CompletionsReached"
        return pods

    def ending_of(self, pod):
        return next(state(each, "terminated") for each in self.pods() if name_of(each) == name_of(pod))


@pytest.fixture
def job(kubevm):
    job = Job(kubevm)
    yield job
    try:
        print(job.describe())
    finally:
        job.kubectl("delete", "jobs", "--all", "--cascade=foreground")


def example(name):
    """The node has no GPU. The limit on memory lets a rank run out of it without harm to the node."""
    manifest = (ROOT / "configs" / name).read_text()
    return (
        manifest.replace("registry.example.com/train:latest", IMAGE)
        .replace("--nproc-per-node=gpu", "--nproc-per-node=1")
        .replace("nvidia.com/gpu: 8", "memory: 300Mi")
    )


def test_the_job_succeeds(job):
    job.apply(example("kubernetes.yaml"))
    job.finish()
    assert [state(pod, "terminated")["exitCode"] for pod in job.pods()] == [0, 0]


@pytest.mark.parametrize("index", [0, 1], ids=["coordinator", "other"])
def test_a_deleted_pod_comes_back(job, index):
    job.apply(example("kubernetes.yaml"))
    victim = job.wait_for_ranks()[index]
    job.kubectl("delete", "pod", name_of(victim))
    job.finish(without=victim)


@pytest.mark.parametrize("index", [0, 1], ids=["coordinator", "other"])
def test_a_pod_that_is_killed_for_memory_comes_back_and_joins_the_other(job, index):
    job.apply(example("kubernetes.yaml"))
    before = job.wait_for_ranks()
    job.order(before[index], "grow")
    after = job.finish(without=before[index])
    assert job.ending_of(before[index])["reason"] == "OOMKilled"
    assert name_of(after[1 - index]) == name_of(before[1 - index])


def test_a_program_that_keeps_failing_ends_the_job_and_leaves_its_verdict(job):
    job.apply(example("kubernetes.yaml"))
    pods = job.wait_for_ranks()
    job.order(pods[1], "fail")
    assert job.wait_for_outcome() == "PodFailurePolicy"
    # Kubernetes deletes a pod that is still running when the job fails.
    left = job.pods()
    assert left and set(map(name_of, left)) <= set(map(name_of, pods))
    for pod in left:
        message = state(pod, "terminated")["message"]
        assert message.startswith("error: rank 1 ") and "ValueError: the loss is not a number" in message, message
        assert message in job.log(pod)
        assert job.log(pod).count("rsrun: restarting") == 3


@pytest.fixture
def documents_in(monkeypatch):
    """Also makes Trainer's models importable."""
    monkeypatch.syspath_prepend(require_installed(ROOT / ".tools/kubeflow", "Kubeflow Trainer's API"))
    import yaml

    return lambda manifest: list(yaml.safe_load_all(manifest))


def test_the_kubeflow_example_fits_trainers_schema(documents_in):
    from kubeflow_trainer_api import models

    for document in documents_in((ROOT / "configs/kubeflow.yaml").read_text()):
        # A model drops the fields that it does not know.
        assert getattr(models, f"TrainerV1alpha1{document['kind']}").from_dict(document).to_dict() == document


def test_the_kubeflow_example_as_trainer_would_start_it(documents_in, job):
    """The rig has no Trainer. These are the objects that the source of Trainer 2.3 and of JobSet makes."""
    runtime, train_job = documents_in(example("kubeflow.yaml"))
    trainer = train_job["spec"]["trainer"]
    spec = runtime["spec"]["template"]["spec"]["replicatedJobs"][0]["template"]["spec"]
    spec |= {"completionMode": "Indexed", "completions": trainer["numNodes"], "parallelism": trainer["numNodes"]}
    pod = spec["template"]["spec"]
    pod["subdomain"] = "train"
    index = {"fieldRef": {"fieldPath": "metadata.annotations['batch.kubernetes.io/job-completion-index']"}}
    # Trainer asks for one rank in a pod that has no GPU and names no cores.
    values = {"NNODES": "2", "NPROC_PER_NODE": "1", "MASTER_ADDR": "train-node-0-0.train", "MASTER_PORT": "29500"}
    variables = [{"name": f"PET_{name}", "value": value} for name, value in values.items()]
    pod["containers"][0] |= {
        "image": trainer["image"],
        "command": trainer["command"],
        "resources": trainer["resourcesPerNode"],
        "env": [*trainer["env"], *variables, {"name": "PET_NODE_RANK", "valueFrom": index}],
    }
    service = {"clusterIP": "None", "publishNotReadyAddresses": True, "selector": {"job-name": "train-node-0"}}
    job.apply(json.dumps({"apiVersion": "v1", "kind": "Service", "metadata": {"name": "train"}, "spec": service}))
    job.apply(json.dumps({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "train-node-0"}, "spec": spec}))
    job.finish()
