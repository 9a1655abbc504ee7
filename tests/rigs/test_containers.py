"""PyTorch inside Apptainer and podman, under the test cluster's Slurm."""

import re
import sys
from pathlib import Path

import pytest
from harness import PROGRAMS, ROOT, RSRUN, TRAIN, assert_same_weights, environment, lines, run, screen_of
from prerequisites import require_installed

APPTAINER = ROOT / ".tools/apptainer/bin"


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """It has rsrun and a PYTHONPATH of its own. Python and PyTorch are mounted, which saves copying gigabytes."""
    require_installed(APPTAINER, "Apptainer")
    directory = tmp_path_factory.mktemp("image")
    run(Path(__file__).with_name("mkimage"), directory / "root", RSRUN)
    (directory / "root/.singularity.d/env").mkdir(parents=True)
    (directory / "root/.singularity.d/env/90-environment.sh").write_text("export PYTHONPATH=/of/the/image\n")
    run(APPTAINER / "apptainer", "build", directory / "image.sif", directory / "root", env=variables(directory))
    return directory / "image.sif"


def variables(shared):
    mounts = [sys.base_prefix, ROOT, "/usr/lib/x86_64-linux-gnu", shared]
    return {
        "PATH": f"{APPTAINER}:{environment()['PATH']}",
        "APPTAINER_BIND": ",".join(map(str, mounts)),
        # Root in a namespace lacks some capabilities.
        "APPTAINER_NO_PRIVS": 1,
    }


def test_rsrun_in_the_image(cluster, image, reference_weights, tmp_path):
    script = [ROOT / "configs/container.sbatch", image, TRAIN, "--save", tmp_path / "weights"]
    env = variables(tmp_path) | {"PYTHON_EXEC": sys.executable}
    run(*cluster.on("login"), "sbatch", "--wait", f"--output={tmp_path}/output", *script, env=env)
    assert "rsrun: 4 ranks on node[1-2]" in (tmp_path / "output").read_text()
    assert_same_weights(tmp_path / "weights", reference_weights)


def on_the_host(cluster, image, tmp_path, flags, isolation, *program, **options):
    rank = ["--no-python", "apptainer", "exec", *isolation, image, sys.executable, *program]
    return run(*cluster.salloc("-N2"), RSRUN, *flags, *rank, env=variables(tmp_path), **options)


@pytest.mark.parametrize("isolation", [[], ["--containall"]], ids=["plain", "contained"])
def test_rsrun_on_the_host_gives_the_container_its_backend(cluster, image, isolation, reference_weights, tmp_path):
    on_the_host(cluster, image, tmp_path, [], isolation, TRAIN, "--backend=rsrun", "--save", tmp_path / "weights")
    assert_same_weights(tmp_path / "weights", reference_weights)


@pytest.mark.parametrize(
    ("isolation", "fault", "place"),
    [([], "skip_and_wait", "load_data"), (["--containall"], "gil", "hold_the_gil")],
    ids=["plain", "contained"],
)
def test_a_hang_in_the_container_is_explained(cluster, image, isolation, fault, place, tmp_path):
    flags, program = ["--hang-timeout=15", "--wait-notice=99"], [PROGRAMS / "faulty.py", fault]
    isolation = [*isolation, f"--env=TMPDIR={tmp_path}"]
    verdict = screen_of(on_the_host(cluster, image, tmp_path, flags, isolation, *program, code=124).stderr)
    assert re.search(rf"1 of 2 ranks waits in all_reduce.* for rank 1 .* in {place}", verdict), verdict


@pytest.mark.parametrize("isolation", [[], ["--cleanenv"], ["--compat"]], ids=str)
def test_values_stay_text_and_the_images_path_is_kept(cluster, image, isolation, tmp_path):
    role = "it's $(id) `id` \"a\\"
    program = ["-c", "import os, sys; print(os.environ['ROLE_NAME'], '/of/the/image' in sys.path)"]
    result = on_the_host(cluster, image, tmp_path, [f"--role={role}"], isolation, *program)
    assert lines(result.stdout) == [f"{role} True"] * 2


@pytest.fixture
def podman(image, tmp_path):
    """Up to the command. All test hosts have one file system, so each is given storage of its own."""
    require_installed("/usr/bin/podman", "podman")
    storage = "--root $0/$(hostname)/root --runroot /run/podman-state --tmpdir /run/podman-temporary"
    engine = f"podman {storage} --runtime=crun --storage-driver=vfs --cgroup-manager=cgroupfs --events-backend=none"
    # As root, podman would ask for higher limits than a sandbox allows.
    limits = ["--ulimit=nofile=4096:4096", "--ulimit=nproc=4096:4096"]
    mounts = [f"--volume={path}:{path}" for path in variables(tmp_path)["APPTAINER_BIND"].split(",")]
    shared = ["--env-host", "--network=host", "--uts=host", "--ipc=host"]
    # The runtime wants to see a cgroup file system, even if it is to make no cgroup.
    script = f'mount -t cgroup2 -o ro none /sys/fs/cgroup && exec {engine} run --rm --cgroups=disabled "$@"'
    return ["unshare", "--mount", "--cgroup", "sh", "-c", script, tmp_path, *limits, *mounts, *shared]


def test_rsrun_in_a_podman_container(cluster, image, podman, reference_weights, tmp_path):
    inside = ["--rootfs", image.with_name("root"), "/usr/bin/rsrun", TRAIN, "--save", tmp_path / "weights"]
    env = {"PYTHON_EXEC": sys.executable, "RSRUN_SECRET": "known to both"}
    result = run(*cluster.on("login"), "srun", "-N2", *podman, *inside, env=env)
    assert "rsrun: 2 ranks on node[1-2]" in result.stderr
    assert_same_weights(tmp_path / "weights", reference_weights)
