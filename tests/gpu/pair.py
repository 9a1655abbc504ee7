"""One of two ranks that need nothing of rsrun. Run as a program, it is rank 1, and takes the unique id in hex."""

import ctypes
import sys

import torch


class UniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 128),)


def sum_of_ones(unique_id, rank):
    nccl, tensor, comm = ctypes.CDLL("libnccl.so.2"), torch.ones(4, device="cuda"), ctypes.c_void_p()
    assert nccl.ncclCommInitRank(ctypes.byref(comm), 2, UniqueId.from_buffer_copy(unique_id), rank) == 0
    address = ctypes.c_void_p(tensor.data_ptr())
    assert nccl.ncclAllReduce(address, address, ctypes.c_size_t(4), 7, 0, comm, None) == 0
    total = tensor[0].item()
    assert nccl.ncclCommDestroy(comm) == 0
    return total


if __name__ == "__main__":
    sum_of_ones(bytes.fromhex(sys.argv[1]), 1)
