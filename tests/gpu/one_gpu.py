"""Starts jobs whose ranks share a GPU."""

import os
import sys
from pathlib import Path

from harness import rsrun

HERE = Path(__file__).parent
CASES = HERE / "torch_cases.py"
NCCL = Path(os.environ["NCCL_HOME"]).absolute() / "lib/libnccl.so.2"
EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
# PyTorch's own NCCL may be too old to take several ranks on one GPU.
RECENT_NCCL = {"RSRUN_NCCL_LIBRARY": NCCL, "NCCL_MULTI_RANK_GPU_ENABLE": 1}
# What ranks with a GPU each do. On one GPU it is right too, but slow.
SPINNING = {"RSRUN_GPU_WAIT": "kernel"}
THREAD_PATHS = {"direct": {}, "staged": {"RSRUN_GPU_DIRECT": 0}, "stream_waits": {"RSRUN_GPU_WAIT": "stream"}}
os.environ.update(PYTHON_EXEC=sys.executable, NCCL_SOCKET_IFNAME="lo", RSRUN_TUNING="/nonexistent")


def on_one_gpu(ranks, *program, **options):
    return rsrun("--share-gpus", "--nproc-per-node", ranks, *program, **options)


def as_if_own_gpus(ranks, *program, env, **options):
    """rsrun is not told that the ranks share a GPU."""
    command = ["--no-python", "env", "LOCAL_RANK=0", sys.executable, *program]
    return rsrun("--nproc-per-node", ranks, *command, env=RECENT_NCCL | env, **options)


def as_threads(cases, *flags, env):
    # Ranks whose streams shared a hardware queue would wait for each other.
    env = {"CUDA_DEVICE_MAX_CONNECTIONS": 32, "PYTHONPATH": HERE.parent, **env}
    return rsrun("--comm=bundled", *flags, HERE / "threads.py", *cases.split(), env=env)


def said(result, prefix):
    return [line.removeprefix(prefix) for line in result.stdout.splitlines() if line.startswith(prefix)]


def servers(result):
    return said(result, "served by ")


def library_path(*directories):
    return {"LD_LIBRARY_PATH": ":".join(filter(None, [*map(str, directories), os.environ.get("LD_LIBRARY_PATH")]))}
