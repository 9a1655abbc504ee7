"""Knows nothing of its launcher. The argument names what the last rank does wrong."""

import os
import sys
import time

fault = "".join(sys.argv[1:]) if int(os.environ.get("RANK", 0)) == int(os.environ.get("WORLD_SIZE", 0)) - 1 else ""
if fault == "late":
    time.sleep(1000)

from mpi4py import MPI  # noqa: E402

world = MPI.COMM_WORLD
if fault == "abort" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    world.Abort(7)
total, neighbours = world.allreduce(world.rank + 1), world.Split_type(MPI.COMM_TYPE_SHARED).size
assert world.rank == int(os.environ.get("RANK", world.rank))
os.write(1, f"rank {world.rank} of {world.size} has {total} beside {neighbours}\n".encode())
if MPI.get_vendor()[0] == "MPICH":
    # See mpi_sum.c.
    world.Barrier()
    os._exit(0)
