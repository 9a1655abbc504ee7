"""NCCL's ABI over ctypes, and checks that run alike on host and device memory."""

import contextlib
import ctypes
import random
import struct
from concurrent.futures import ThreadPoolExecutor
from ctypes import byref, c_int, c_size_t, c_void_p

import torch

TYPES = "int8 uint8 int32 uint32 int64 uint64 float16 float32 float64 bfloat16 float8_e4m3fn float8_e5m2".split()
TYPES = [getattr(torch, name) for name in TYPES]
F32 = TYPES.index(torch.float32)
SUM, PRODUCT, MAX, MIN, AVERAGE = range(5)
INVALID_USAGE, REMOTE_ERROR, IN_PROGRESS = 5, 6, 7
UNSET = -(2**31)


class UniqueId(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char * 128),)


def config(blocking=UNSET, size=120):
    """An ncclConfig_t, which has 80 bytes in NCCL 2.28 and 120 in 2.32."""
    fields = struct.pack("<QII4iQ2iQ", size, 0xCAFEBEEF, 23203, blocking, *[UNSET] * 3, 0, UNSET, UNSET, 0)
    return ctypes.create_string_buffer((fields + struct.pack("<i", UNSET) * 16)[:size], size)


class Nccl:
    def __init__(self, path):
        self.library = ctypes.CDLL(str(path))
        self.library.ncclGetLastError.restype = ctypes.c_char_p

    def __getattr__(self, name):
        def call(*arguments):
            words = [c_void_p(word.data_ptr()) if torch.is_tensor(word) else word for word in arguments]
            if (code := getattr(self.library, f"nccl{name}")(*words)) not in (0, IN_PROGRESS):
                raise RuntimeError(code, self.last_error())
            return code

        return call

    def last_error(self):
        return self.library.ncclGetLastError(None).decode()

    def number(self, name, comm):
        getattr(self, name)(comm, byref(number := c_int(-1)))
        return number.value

    def unique_id(self):
        self.GetUniqueId(byref(unique_id := UniqueId()))
        return unique_id

    @contextlib.contextmanager
    def group(self):
        self.GroupStart()
        yield
        self.GroupEnd()

    def communicators(self, ranks, unique_id=None):
        unique_id, comms = unique_id or self.unique_id(), [c_void_p() for _ in range(ranks)]
        with self.group():
            for rank, comm in enumerate(comms):
                self.CommInitRankConfig(byref(comm), ranks, unique_id, rank, None)
        return comms

    def on_ranks(self, ranks, work):
        comms = self.communicators(ranks)
        with ThreadPoolExecutor(ranks) as pool:
            results = list(pool.map(work, range(ranks), comms))
        for comm in comms:
            self.CommFinalize(comm)
            self.CommDestroy(comm)
        return results


class Ranks:
    """All ranks of a communicator, driven by one thread. On a GPU each has a stream."""

    def __init__(self, nccl, comms, device="cpu"):
        self.nccl, self.comms, self.device, self.on_gpu = nccl, comms, device, device != "cpu"
        self.streams = [c_void_p(torch.cuda.Stream().cuda_stream if self.on_gpu else None) for _ in comms]

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        for comm in self.comms:
            (self.nccl.CommAbort if failure else self.nccl.CommDestroy)(comm)

    def start(self, name, arguments):
        """`arguments` gives those of a rank, up to the communicator."""
        with self.nccl.group():
            for rank, (comm, stream) in enumerate(zip(self.comms, self.streams, strict=True)):
                getattr(self.nccl, name)(*arguments(rank), comm, stream)

    def run(self, name, arguments):
        self.wait()
        self.start(name, arguments)
        self.wait()

    def wait(self):
        if self.on_gpu:
            torch.cuda.synchronize()

    def gathered(self, values):
        """What each rank gets from an all-gather of one value each."""
        inputs = torch.tensor(values, dtype=torch.float32, device=self.device)
        outputs = inputs.new_zeros(len(values), len(values))
        self.run("AllGather", lambda rank: (inputs[rank], outputs[rank], c_size_t(1), F32))
        return outputs.tolist()


def reduced(inputs, operator):
    """What the reduction is specified to be: in rank order, narrow floats in f32, and rounded once."""
    dtype, ranks = inputs.dtype, len(inputs)
    wide = inputs.to(torch.int64 if not dtype.is_floating_point else dtype if dtype.itemsize >= 4 else torch.float32)
    total = wide[0]
    for value in wide[1:]:
        total = [torch.add, torch.mul, torch.maximum, torch.minimum, torch.add][operator](total, value)
    if operator == AVERAGE and dtype.is_floating_point:
        total = total / torch.full_like(total, ranks)
    elif operator == AVERAGE:
        total = total.to(dtype).to(torch.int64).div(ranks, rounding_mode="trunc")
    # On a GPU both 8-bit formats saturate, as in NCCL. On the host only the one without an infinity does.
    if dtype == torch.float8_e4m3fn or (dtype == torch.float8_e5m2 and inputs.is_cuda):
        total = total.clamp(-torch.finfo(dtype).max, torch.finfo(dtype).max)
    return total.to(dtype)


def check_every_collective(group, seed, counts, in_any_order=False):
    """With a random count, operator, root and placement. Nothing around an output may change."""
    rng, ranks, code = random.Random(seed), len(group.comms), seed % len(TYPES)
    count, operator, root = rng.choice(counts), rng.randrange(5), rng.randrange(ranks)
    in_place, margins = rng.random() < 0.5, [rng.choice([16, 16, 17, 18]) for _ in range(ranks)]
    torch.manual_seed(seed)
    inputs = torch.randn(ranks, ranks, count, device=group.device) * 3
    # Small whole numbers give the same result in any order, if it is rounded only once.
    inputs = inputs.round() if in_any_order else inputs
    inputs = (inputs if TYPES[code].is_signed else inputs.abs()).to(TYPES[code])
    totals = reduced(inputs, operator)

    def check(name, source_of, result_of, *extra, only_root=False):
        buffers, arenas = [], []
        for rank, margin in enumerate(margins):
            source, result = source_of(rank).flatten(), result_of(rank).flatten()
            arena = torch.full((2 * (ranks * count + margin) + 1,), 7.0, device=group.device).to(source.dtype)
            source_at = result_at = margin
            if not in_place:
                result_at += ranks * count + 1
            elif len(source) < len(result):
                source_at += rank * count
            elif len(source) > len(result):
                result_at += rank * count
            arena[source_at:][: len(source)] = source
            expected = arena.clone()
            if rank == root or not only_root:
                expected[result_at:][: len(result)] = result
            buffers.append((arena[source_at:], arena[result_at:]))
            arenas.append((arena, expected))
        group.run(name, lambda rank: (*buffers[rank], c_size_t(count), code, *extra))
        for rank, (arena, expected) in enumerate(arenas):
            assert torch.equal(arena.double(), expected.double()), (name, seed, ranks, rank, count, operator, in_place)

    check("AllReduce", lambda rank: inputs[rank, 0], lambda _: totals[0], operator)
    check("Reduce", lambda rank: inputs[rank, 0], lambda _: totals[0], operator, root, only_root=True)
    check("ReduceScatter", lambda rank: inputs[rank], lambda rank: totals[rank], operator)
    check("Broadcast", lambda rank: inputs[rank, 0], lambda _: inputs[root, 0], root)
    check("AllGather", lambda rank: inputs[rank, 0], lambda _: inputs[:, 0])
    check("AlltoAll", lambda rank: inputs[rank], lambda rank: inputs[:, rank])
    check("Gather", lambda rank: inputs[rank, 0], lambda _: inputs[:, 0], root, only_root=True)
    check("Scatter", lambda rank: inputs[rank], lambda rank: inputs[root, rank], root)


def check_split_shrink_and_grow(nccl, device):
    comms, children, survivors, grown = nccl.communicators(4), *([c_void_p() for _ in range(4)] for _ in range(3))
    with nccl.group():
        for rank, colour in enumerate([0, -1, 0, 0]):
            nccl.CommSplit(comms[rank], colour, -rank, byref(children[rank]), None)
    assert not children[1]
    with Ranks(nccl, [children[3], children[2], children[0]], device) as group:
        assert group.gathered([3, 2, 0]) == [[3, 2, 0]] * 3

    nccl.CommAbort(comms.pop(1))
    with nccl.group():
        for comm, survivor in zip(comms, survivors, strict=False):
            nccl.CommShrink(comm, byref(c_int(1)), 1, byref(survivor), None, 1)
    with Ranks(nccl, comms, device), Ranks(nccl, survivors[:3], device) as group:
        assert [nccl.number("CommUserRank", comm) for comm in group.comms] == [0, 1, 2]
        assert group.gathered([0, 2, 3]) == [[0, 2, 3]] * 3
        nccl.CommGetUniqueId(survivors[0], byref(unique_id := UniqueId()))
        with nccl.group():
            for rank, comm in enumerate(group.comms):
                nccl.CommGrow(comm, 4, None if rank else byref(unique_id), -1, byref(grown[rank]), None)
            nccl.CommGrow(None, 4, byref(unique_id), 3, byref(grown[3]), None)
    with Ranks(nccl, grown, device) as group:
        assert group.gathered([5, 6, 7, 8]) == [[5, 6, 7, 8]] * 4
