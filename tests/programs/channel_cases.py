"""Three ranks use channels through the C API, with or without a GPU. Ranks 0 and 1 are on one node, and 2 on another.

Usage: channel_cases.py KERNELS DIRECTORY CASE. KERNELS is the directory that channel_checks.build has filled.
"""

import contextlib
import ctypes
import faulthandler
import os
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_longlong, c_size_t, c_void_p
from pathlib import Path

EXCHANGE, FLOOD, WAIT, WAIT_PACKET, WAIT_ON_PORT, SIGNAL, BAD_INDEX, PORT_PUT, MEMORY_PUT = range(9)
BYTES = 2 * (4 * 256 * 32 + 6 * 300032)
RANK, DIRECTORY = int(os.environ["RANK"]), Path(sys.argv[2])

faulthandler.dump_traceback_later(45, exit=True)
os.environ["NCCL_HOSTID"] = f"node{RANK // 2}"
nccl = ctypes.CDLL("libnccl.so.2")
nccl.rsrunChannelsLastError.restype = nccl.rsrunServedBy.restype = ctypes.c_char_p
kernels, newer_kernels = (ctypes.CDLL(f"{sys.argv[1]}/{name}.so") for name in ("current", "newer"))
pool = ThreadPoolExecutor(1)


class UniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 128),)


def error_of(code):
    return nccl.rsrunChannelsLastError().decode() if code else ""


def succeed(code):
    assert code == 0, error_of(code)


def expect(text, error):
    assert text in error, f"rank {RANK} expected {text!r}, and got {error!r}"


def meet(name):
    (DIRECTORY / f"{name} {RANK}").touch()
    while not all((DIRECTORY / f"{name} {rank}").exists() for rank in range(3)):
        time.sleep(0.002)


def communicator():
    unique_id, comm = UniqueId(), c_void_p()
    if RANK == 0:
        succeed(nccl.ncclGetUniqueId(byref(unique_id)))
        (DIRECTORY / "id").write_bytes(unique_id)
    meet("id")
    succeed(nccl.ncclCommInitRank(byref(comm), 3, UniqueId.from_buffer_copy((DIRECTORY / "id").read_bytes()), RANK))
    return comm


@contextlib.contextmanager
def new_channels():
    succeed(kernels.create(byref(channels := c_void_p()), comm, c_size_t(0)))
    yield channels
    succeed(nccl.rsrunChannelsDestroy(channels))


def launch(channels, kernel, argument, times=1, library=kernels):
    return pool.submit(library.launch, channels, kernel, c_longlong(argument), times)


def run(*arguments):
    line = launch(*arguments).result()
    assert line == 0, f"rank {RANK}: see line {line} of channels.cu, or that CUDA error if it is negative"


def failure_of(channels, running):
    """The kernel must stay until the abort, and then learn of it."""
    while not (error := error_of(nccl.rsrunChannelsCheck(channels))):
        assert not running.done(), f"rank {RANK}'s kernel has ended with {running.result()}"
        time.sleep(0.002)
    assert not running.done(), error
    succeed(nccl.rsrunChannelsAbort(channels))
    assert running.result() > 0, error
    return error


def transfers():
    with new_channels() as channels:
        for is_ports_only in 0, 1:
            run(channels, EXCHANGE, is_ports_only, 3)
        run(channels, FLOOD, (RANK - 1) % 3)
        meet("flooded")
        # It must arrive although its sender leaves at once.
        if RANK != 1:
            run(channels, *{0: (WAIT_ON_PORT, 2), 2: (SIGNAL, 0)}[RANK])
    expect("null or destroyed", error_of(nccl.rsrunChannelsCheck(channels)))


def bad_calls():
    made = byref(c_void_p())
    expect(f"of {BYTES} bytes, but rank 1 for {BYTES + 1}", error_of(kernels.create(made, comm, c_size_t(RANK))))
    expect("program was compiled with version 999", error_of(newer_kernels.create(made, comm, c_size_t(0))))
    expect("the communicator is null", error_of(kernels.create(made, None, c_size_t(0))))
    calls = [
        (WAIT, 3, "asked for a channel to peer 3, which is not one of 3 ranks"),
        (SIGNAL, RANK, "asked for a port channel to its own rank"),
        (WAIT, 0, "asked for a memory channel to rank 0, which is on another node"),
        (BAD_INDEX, 256, "asked for channel 256, but the indices go from 0 to 255"),
        (PORT_PUT, BYTES - 99, f"gave a channel 100 bytes at offset {BYTES - 99}, but the buffer has {BYTES} bytes"),
        (MEMORY_PUT, -1, "gave a channel 100 bytes at offset -1,"),
    ]
    for kernel, argument, text in calls[RANK::3]:
        with new_channels() as channels:
            expect(f"a kernel of rank {RANK} {text}", failure_of(channels, launch(channels, kernel, argument)))
    with new_channels() as channels:
        running = launch(channels, WAIT, RANK, library=newer_kernels)
        expect(f"a kernel of rank {RANK} was compiled with version 999", failure_of(channels, running))


def lost_peer():
    with new_channels() as channels:
        if RANK != 1:
            running = launch(channels, WAIT if RANK == 0 else WAIT_ON_PORT, 1)
            expect(f"a kernel of rank {RANK} waits for rank 1, which has exited", failure_of(channels, running))


def abort_of_the_communicator():
    with new_channels() as channels:
        running = launch(channels, *[(WAIT, 1), (WAIT_PACKET, 0), (WAIT_ON_PORT, 0)][RANK])
        time.sleep(0.05)
        assert not running.done()
        meet("waiting")
        succeed(nccl.ncclCommAbort(comm))
        assert running.result() > 0
        expect("the channels were aborted", error_of(nccl.rsrunChannelsCheck(channels)))


def everything():
    for case in transfers, bad_calls, lost_peer, abort_of_the_communicator:
        case()
    print("served by", nccl.rsrunServedBy().decode())


def stuck(*calls):
    """Each rank runs its kernel, or without one sleeps."""
    with new_channels() as channels:
        run(channels, *calls[RANK]) if calls[RANK] else time.sleep(100)


def death():
    with new_channels() as channels:
        meet("made")
        run(channels, WAIT_ON_PORT, 2) if RANK < 2 else os._exit(0)


comm = communicator()
{
    "everything": everything,
    "transfers": transfers,
    "sleeper": lambda: stuck((WAIT_PACKET, 1), (WAIT_ON_PORT, 2), None),
    "cycle": lambda: stuck((WAIT, 1), (WAIT_ON_PORT, 2), (WAIT_ON_PORT, 0)),
    "bad_call": lambda: stuck(None, (WAIT, -1), None),
    "death": death,
}[sys.argv[3]]()
