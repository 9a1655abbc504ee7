"""A rank on the mock driver. It runs the case that is named, and then says which library has served.

Only rsrun's kernels compute anything here, so a result shows who ran a call.
"""

import ctypes
import os
import struct
import subprocess
import sys
import time
from ctypes import byref, c_int, c_size_t, c_void_p
from pathlib import Path

F32, I32, SUM, UNSET = 7, 2, 0, -(2**31)
rank, ranks = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 0))
driver, nccl = ctypes.CDLL("libcuda.so"), ctypes.CDLL("libnccl.so.2")
nccl.ncclGetLastError.restype = ctypes.c_char_p


class UniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_ubyte * 128),)


def call(name, *arguments):
    if code := getattr(nccl, f"nccl{name}")(*arguments):
        sys.exit(f"nccl{name} returned {code}: {nccl.ncclGetLastError(None).decode()}")


def say(*words):
    print(*words, flush=True)


def shared_id(name):
    path = Path(f"{os.environ['MOCK_LOG']}.{os.environ['TORCHELASTIC_RUN_ID']}.{name}")
    if rank == 0:
        call("GetUniqueId", byref(unique_id := UniqueId()))
        (draft := path.with_suffix(".draft")).write_bytes(unique_id)
        draft.rename(path)
    while not path.exists():
        time.sleep(0.005)
    return UniqueId.from_buffer_copy(path.read_bytes())


def join(unique_id, rank, ranks, config=None):
    driver.cuCtxSetCurrent(c_size_t(1 + int(os.environ.get("DEVICE") or os.environ["LOCAL_RANK"])))
    call("CommInitRankConfig", byref(comm := c_void_p()), ranks, unique_id, rank, config)
    return comm


def start(name="id", config=None):
    return join(shared_id(name), rank, ranks, config)


def all_reduce(comm, count=256, data_type=F32):
    data = (ctypes.c_float * count)(1)
    call("AllReduce", data, data, c_size_t(count), data_type, SUM, comm, None)
    return data


def who(*results):
    return " ".join("nccl" if data[0] == 1 else "rsrun" for data in results)


def plain():
    say(who(all_reduce(start())))


def twice():
    say(who(*(all_reduce(start(name)) for name in ("first", "second"))))


def kinds():
    comm = start()
    say("sizes", who(*(all_reduce(comm, count) for count in (1, 256, 1000, 1024, 1025))))
    say("integers", who(all_reduce(comm, data_type=I32)))
    for counts in [256], [256, 256], [1, 256], [256, 1]:
        call("GroupStart")
        results = [all_reduce(comm, count) for count in counts]
        call("GroupEnd")
        say("group of", *counts, who(*results))
    sent, got = (ctypes.c_float * 256)(2), (ctypes.c_float * 256)(1)
    call("GroupStart")
    call("Send", sent, c_size_t(256), F32, rank ^ 1, comm, None)
    call("Recv", got, c_size_t(256), F32, rank ^ 1, comm, None)
    call("GroupEnd")
    say("messages", who(got))
    call("CommWindowRegister", comm, sent, c_size_t(1024), byref(c_void_p()), 0)
    say("with a window", who(all_reduce(comm)))


def configured():
    """The argument is the offset of a number in ncclConfig_t, which is set to 0."""
    config = bytearray(
        struct.pack("<QII4iQ2iQ16i", 120, 0xCAFEBEEF, 23203, *[UNSET] * 4, 0, UNSET, UNSET, 0, *[UNSET] * 16)
    )
    struct.pack_into("<i", config, int(sys.argv[2]), 0)
    say(who(all_reduce(start(config=bytes(config)))))


def split():
    call("CommSplit", world := start(), rank // 2, rank % 2, byref(half := c_void_p()), None)
    say(who(all_reduce(world), all_reduce(half)))


def handle():
    comm, nvidias = start(), ctypes.CDLL(os.environ["RSRUN_NCCL_LIBRARY"])
    say("by path", nvidias.ncclCommCount(comm, byref(count := c_int())), count.value)
    if rank == 0:
        properties = (c_int * 14)(56, 0, 0xCAFEBEEF - 2**32, 23203)
        call("CommQueryProperties", comm, properties)
        say("ranks", properties[5])


def with_outsider():
    """Only rank 0 takes part. The other process has NVIDIA's library alone, or is the rank of another job."""
    if rank == 0:
        call("GetUniqueId", byref(unique_id := UniqueId()))
        directory = os.path.dirname(os.environ["RSRUN_NCCL_LIBRARY"])
        env = {name: os.environ[name] for name in ("PATH", "MOCK_MACHINE", "MOCK_LOG", "RSRUN_TUNING")}
        command = [*sys.argv[2:], sys.executable, __file__, "outsider", bytes(unique_id).hex()]
        with subprocess.Popen(command, env={**env, "LD_LIBRARY_PATH": directory, "DEVICE": "3"}) as process:
            say(who(all_reduce(join(unique_id, 0, 2))))
        assert process.returncode == 0


def outsider():
    all_reduce(join(UniqueId.from_buffer_copy(bytes.fromhex(sys.argv[2])), 1, 2))
    sys.exit()


def destroyed():
    comm = start()
    say(who(all_reduce(comm)))
    call("CommDestroy", comm)
    # What a late peer has kept from being freed goes with the next communicator.
    start("second")


def deregistered():
    comm, log = start(), Path(os.environ["MOCK_LOG"])
    if rank == 0:
        opened = log.read_text().count("1 open")
        driver.cuMemAlloc_v2(byref(buffer := c_void_p()), c_size_t(1024))
        call("CommRegister", comm, buffer, c_size_t(1024), byref(registration := c_void_p()))
        while log.read_text().count("1 open") == opened:
            time.sleep(0.01)
        call("CommDeregister", comm, registration)
        driver.cuMemFree_v2(buffer)
    # Closing waits for the GPU, so a rank cannot do it while it is in a call.
    shared_id("freed")
    all_reduce(comm)


def ordinary_buffers():
    comm, log, offered = start(), Path(os.environ["MOCK_LOG"]), c_int.in_dll(driver, "mock_offered")
    driver.cuMemAlloc_v2(byref(buffer := c_void_p()), c_size_t(8 << 20))

    def is_offered():
        call("AllReduce", buffer, buffer, c_size_t(5 << 18), F32, SUM, comm, None)
        total = (ctypes.c_float * 1)(offered.value)
        call("AllReduce", total, total, c_size_t(1), F32, SUM, comm, None)
        return total[0]

    for ending in driver.mock_allocate_again, driver.mock_fill_memory:
        say("a new buffer is offered by", is_offered())
        while is_offered() < 2:
            time.sleep(0.01)
        ending(buffer)
    while log.read_text().count(" close ") < 4:
        time.sleep(0.01)
    say("with memory full it is offered by", is_offered())


def only_id():
    call("GetUniqueId", byref(UniqueId()))


globals()[sys.argv[1]]()
nccl.rsrunServedBy.restype = ctypes.c_char_p
say("served by", nccl.rsrunServedBy().decode())
