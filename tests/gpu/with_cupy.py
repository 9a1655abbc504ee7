"""CuPy's binding, in a program that does not import torch. The unique id goes through the file that is named."""

import os
import pickle
import sys
import time
from pathlib import Path

import cupy
from _rsrun.shim import served_by
from cupy.cuda import nccl

rank, ranks, path = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), Path(sys.argv[1])
if rank == 0:
    (draft := path.with_suffix(".draft")).write_bytes(pickle.dumps(nccl.get_unique_id()))
    draft.rename(path)
while not path.exists():
    time.sleep(0.01)
comm = nccl.NcclCommunicator(ranks, pickle.loads(path.read_bytes()), rank)
assert (comm.rank_id(), comm.size(), comm.device_id()) == (rank, ranks, 0)

count, stream, f32 = 100_000, cupy.cuda.Stream.null.ptr, nccl.NCCL_FLOAT32
own, got, everyone = cupy.full(count, rank + 1, "f"), cupy.zeros(count, "f"), cupy.zeros((ranks, count), "f")
comm.allReduce(own.data.ptr, got.data.ptr, count, f32, nccl.NCCL_SUM, stream)
assert (got.get() == ranks * (ranks + 1) / 2).all()
comm.allGather(own.data.ptr, everyone.data.ptr, count, f32, stream)
assert everyone.get().T.tolist() == [list(range(1, ranks + 1))] * count
comm.reduceScatter(everyone.data.ptr, got.data.ptr, count, f32, nccl.NCCL_SUM, stream)
assert (got.get() == ranks * (rank + 1)).all()
comm.bcast(got.data.ptr, count, f32, 1, stream)
assert (got.get() == ranks * 2).all()
nccl.groupStart()
comm.send(own.data.ptr, count, f32, (rank - 1) % ranks, stream)
comm.recv(got.data.ptr, count, f32, (rank + 1) % ranks, stream)
nccl.groupEnd()
assert (got.get() == (rank + 1) % ranks + 1).all()
comm.check_async_error()
comm.destroy()
assert "torch" not in sys.modules
print("served by", served_by())
