"""`cargo install` from a git URL."""

import shutil
import subprocess
import sys

import pytest
from harness import ROOT, TRAIN, assert_same_weights, run


@pytest.mark.timeout(1200)
def test_an_installed_binary_needs_no_checkout(tmp_path, reference_weights):
    source = tmp_path / "source"
    for name in run("git", "ls-files", "--cached", "--others", "--exclude-standard").stdout.splitlines():
        if (ROOT / name).exists():
            (source / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, source / name)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.org"]
    for command in ["init"], ["add", "."], [*identity, "commit", "-m", "source"]:
        run("git", *command, cwd=source)
    install = ["cargo", "install", "--quiet", "--locked", "--git", source.as_uri(), "--root", tmp_path, "rsrun"]
    # Unoptimised and with the dependencies that are built already, because only our files matter here.
    subprocess.run([*install, "--debug", "--target-dir", ROOT / "target"], check=True)
    shutil.rmtree(source)

    program = [shutil.copy(TRAIN, tmp_path), "--backend=rsrun", "--save=weights"]
    env = {"PYTHON_EXEC": sys.executable, "RSRUN_CACHE_DIR": tmp_path / "cache"}
    run(tmp_path / "bin/rsrun", "--nproc-per-node=2", *program, cwd=tmp_path, env=env)
    assert_same_weights(tmp_path / "weights", reference_weights)
