"""A small job in which the last rank misbehaves in the way that the first argument names."""

import argparse
import ctypes
import importlib
import json
import os
import signal
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist

parser = argparse.ArgumentParser()
parser.add_argument("fault")
parser.add_argument("--backend", default="gloo")
parser.add_argument("--timeout", type=float, default=1800)
parser.add_argument("--ddp", action="store_true", help="leave the all-reduce to the backward pass")
parser.add_argument("--interface", help="what all ranks make gloo use")
parser.add_argument("--gate", type=Path, help="a file to wait for, between the import and init_process_group")
parser.add_argument("--nccl-count", nargs=2, metavar=("COUNT", "SECONDS"), help="what NCCL's recorder says at first")
options = parser.parse_args()
is_culprit = int(os.environ["RANK"]) == int(os.environ["WORLD_SIZE"]) - 1
device = "cuda" if options.backend == "nccl" else "cpu"


def load_data():
    time.sleep(1000)


def spin():
    while True:
        pass


def hold_the_gil():
    ctypes.PyDLL(None).sleep(1000)


def wait_uninterruptibly():
    """The kernel holds the parent in state D until its child has opened a pipe that nobody writes to."""
    pipe = Path(tempfile.mkdtemp(), "pipe")
    os.mkfifo(pipe)
    os.posix_spawn("/bin/true", ["true"], {}, file_actions=[(os.POSIX_SPAWN_OPEN, 0, pipe, os.O_RDONLY, 0)])


def fail():
    raise OSError(116, "Stale file handle")


def crash():
    ctypes.string_at(0)


BEFORE_INIT = {
    "stuck": load_data,
    "other_port": lambda: os.environ.update(MASTER_PORT="1"),
}
WHILE_RUNNING = {
    "skip_and_wait": load_data,
    "busy": spin,
    "gil": hold_the_gil,
    "stopped": lambda: signal.raise_signal(signal.SIGSTOP),
    "disk": wait_uninterruptibly,
    "exit": sys.exit,
    "raise": fail,
    "sigkill": lambda: signal.raise_signal(signal.SIGKILL),
    "crash": crash,
    "deadlock": lambda: dist.recv(torch.ones(1, device=device), 0),
}


def pretend_nccl_recorder(count, seconds):
    status = {"0": {"last_enqueued_collective": count, "last_completed_collective": count}}
    summary, until = json.dumps({"pg_config": {"0": {}}, "pg_status": status}), time.monotonic() + float(seconds)
    torch._C._distributed_c10d._dump_nccl_trace_json = lambda *_: summary if time.monotonic() < until else "{}"


def misbehave(faults):
    if is_culprit and options.fault in faults:
        print("fault", flush=True)
        faults[options.fault]()


def wait_for(paths):
    while not all(path.exists() for path in paths):
        time.sleep(0.02)


if options.ddp:
    importlib.import_module("torch._dynamo")
# On a busy machine one rank's import can take seconds longer than another's, which would be a wait of its own.
run = "{TORCHELASTIC_RUN_ID}-{TORCHELASTIC_RESTART_COUNT}".format(**os.environ)
marks = [Path(tempfile.gettempdir(), f"{run}-{rank}") for rank in range(int(os.environ["WORLD_SIZE"]))]
marks[int(os.environ["RANK"])].touch()
wait_for(marks)
if options.gate:
    print("imported", flush=True)
    wait_for([options.gate])
if options.interface:
    os.environ["GLOO_SOCKET_IFNAME"] = options.interface
misbehave(BEFORE_INIT)
dist.init_process_group(options.backend, timeout=timedelta(seconds=options.timeout))
if options.nccl_count:
    pretend_nccl_recorder(*options.nccl_count)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1, device=device)) if options.ddp else None
for step in range(5):
    if step == 3:
        misbehave(WHILE_RUNNING)
    total = torch.ones(4, device=device)
    if model:
        model(total).backward()
    elif not (is_culprit and step == 3 and options.fault == "skip"):
        dist.all_reduce(total)
    total.sum().item()
print("done", flush=True)
dist.destroy_process_group()
