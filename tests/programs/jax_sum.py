"""Knows nothing of its launcher. With an argument, that process fails."""

import sys

import jax
from jax.experimental import multihost_utils

jax.distributed.initialize()
if sys.argv[1:] == [str(jax.process_index())]:
    raise ValueError("bad batch")
total = multihost_utils.process_allgather(jax.numpy.array(jax.process_index() + 1)).sum()
print(f"process {jax.process_index()} of {jax.process_count()} has {total}")
