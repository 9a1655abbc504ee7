"""Knows nothing of its launcher. The argument names what goes wrong in process 1."""

import os
import signal
import sys
import time

import jax
from jax.experimental import multihost_utils


def load_data(fault):
    if jax.process_index() == 1 and fault == "raises":
        raise ValueError("bad batch")
    if fault == ("hangs" if jax.process_index() == 1 else "raises"):
        time.sleep(1000)
    for step in range(1000 if fault == "preempted" else 0):
        if multihost_utils.reached_preemption_sync_point(step):
            return print("saved")
        if step == 2:
            os.kill(os.getpid(), signal.SIGTERM)
        multihost_utils.sync_global_devices("step")


jax.distributed.initialize()
load_data("".join(sys.argv[1:]))
total = multihost_utils.process_allgather(jax.numpy.array(jax.process_index() + 1)).sum()
print(f"process {jax.process_index()} of {jax.process_count()} has {total} on {jax.local_devices()[0].platform}")
