"""Channels of a process group, with a kernel that NVRTC compiles. The abort of the group must end its wait."""

import faulthandler
import importlib
import time

import numpy
import rsrun_channels
import torch
import torch.distributed as dist
from _rsrun.shim import served_by
from rank_helpers import GPU, meet, start
from torch.distributed import distributed_c10d as c10d

SOURCE = """
#include <rsrun/channels.cuh>

extern "C" __global__ void pass_on(rsrun::Channels* channels, float* mine, float* inbox, int* has_come, int sends) {
  const int next = (channels->rank() + 1) % channels->ranks();
  const int previous = (channels->rank() + channels->ranks() - 1) % channels->ranks();
  if (sends) {
    channels->port(next).put(inbox, mine, 1000 * sizeof(float));
    channels->port(next).signal();
  }
  *has_come = channels->port(previous).wait();
}
"""

faulthandler.dump_traceback_later(50, exit=True)
rank, ranks = start()
# After PyTorch, so that this is the NCCL client that rsrun's library sees first.
cupy = importlib.import_module("cupy")
kernel = cupy.RawKernel(SOURCE, "pass_on", options=(f"-I{rsrun_channels.INCLUDE_DIR}",))
kernel.compile()
channels = rsrun_channels.Channels(1 << 20)
mine, inbox, has_come = channels.tensor(1000), channels.tensor((10, 100)), channels.tensor(1, torch.int32)
assert inbox.device == GPU and not inbox.any() and channels.memory_peers == list(range(ranks))
mine.fill_(rank + 1)
torch.cuda.synchronize()
dist.barrier()
pointers = [numpy.uint64(each) for each in (channels.handle, mine.data_ptr(), inbox.data_ptr(), has_come.data_ptr())]

kernel((1,), (1,), (*pointers, numpy.int32(1)))
torch.cuda.synchronize()
assert has_come.item() == 1 and inbox.unique().tolist() == [(rank - 1) % ranks + 1], inbox
channels.check()

kernel((1,), (1,), (*pointers, numpy.int32(0)))
time.sleep(0.1)
assert not torch.cuda.current_stream().query()
meet("waiting")
c10d._abort_process_group()
torch.cuda.synchronize()
assert has_come.item() == 0
del channels, mine, inbox, has_come
print("served by", served_by())
