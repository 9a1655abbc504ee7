"""Imports the modules of --preload, and then forks a rank for each request that comes on stdin.

The arguments are the modules, and then those that a rank's interpreter would have. Each answer is a line with a process
id, or with the reason why ranks must start normally.
"""

from __future__ import annotations

import array
import contextlib
import ctypes
import gc
import json
import os
import signal
import socket
import sys
import time
import warnings
from typing import Any

from _rsrun.hook import startup
from _rsrun.preload import preamble, program
from _rsrun.preload.import_effects import Effects
from _rsrun.preload.quick_exit import Exit

PR_SET_PDEATHSIG = 1
CUDA_ERROR_NOT_INITIALIZED = 3
USER_SIGNALS = {signal.SIGUSR1, signal.SIGUSR2}
# Allocators' own threads, which they restart after a fork.
HARMLESS_THREADS = ("jemalloc_bg_thd",)


def main() -> None:
    agent, modules, arguments = socket.socket(fileno=0), sys.argv[1].replace(",", " ").split(), sys.argv[2:]
    variables = dict(os.environb)
    obstacle = program.prepare(arguments)
    effects, ending = Effects(), Exit()
    # Imports make little garbage, and collections take an eighth of their time.
    gc.disable()
    obstacle = obstacle or preamble.obstacle(arguments, modules)
    for module in [] if obstacle else modules:
        ending.freeze_before(module)
        effects.import_module(module)
    ending.freeze_before(None)
    gc.enable()
    obstacle = obstacle or obstacle_to_forking() or effects.obstacle
    # Slurm may send these to every process of the job.
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, USER_SIGNALS)
    agent.sendall(os.fsencode(f"{obstacle or os.getpid()}\n"))

    # One child forks an attempt's ranks and then ends, which makes them the supervisor's children.
    while child := fork():
        if os.waitpid(child, 0)[1] != 0:
            os._exit(1)
    parent = os.getpid()
    while True:
        request, streams = receive(agent)
        its_variables = {bytes(name): bytes(value) for name, value in request["variables"]}
        changed = {name for name in variables.keys() | its_variables if variables.get(name) != its_variables.get(name)}
        its_arguments = [os.fsdecode(bytes(argument)) for argument in request["arguments"]]
        reads = [(effects.readers[name], os.fsdecode(name)) for name in sorted(changed & effects.readers.keys())]
        if effects.reader_of_arguments and its_arguments != arguments:
            reads.append((effects.reader_of_arguments, "sys.argv"))
        if reads:
            agent.sendall(
                os.fsencode("importing {} has read {}, which is not the same for every rank\n".format(*reads[0]))
            )
        elif not fork():
            break
        elif request["is_last"]:
            os._exit(0)
        for stream in streams:
            os.close(stream)

    os.setsid()
    agent.sendall(b"%d\n" % os.getpid())
    agent.detach()
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    while os.getppid() == parent:
        time.sleep(0.002)
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, int(signal.SIGKILL))
    for name in changed:
        if name in its_variables:
            os.environb[name] = its_variables[name]
        else:
            os.environb.pop(name, None)
    if request["cpus"]:
        os.sched_setaffinity(0, request["cpus"])
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    effects.reseed()
    startup.connect_if_a_rank()
    try:
        program.run(its_arguments)
    except BaseException as error:
        ending.note(error)
        raise
    ending.note(None)


def obstacle_to_forking() -> str | None:
    with contextlib.suppress(OSError):
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        if driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) != CUDA_ERROR_NOT_INITIALIZED:
            return "an import has initialised CUDA"
    # Thread pools that are ready for a fork, such as OpenBLAS's, end at the first one.
    child = fork()
    if child == 0:
        os._exit(0)
    os.waitpid(child, 0)
    names = []
    for thread in set(os.listdir("/proc/self/task")) - {str(os.getpid())}:
        with contextlib.suppress(OSError), open(f"/proc/self/task/{thread}/comm") as name:
            names.append(name.read().strip())
    harmful = [name for name in names if name not in HARMLESS_THREADS]
    return f"an import has started a thread ({harmful[0]}), which a fork would lose" if harmful else None


def receive(agent: socket.socket) -> tuple[dict[str, Any], array.array[int]]:
    length, rights, _, _ = agent.recvmsg(8, socket.CMSG_SPACE(3 * 4))
    if not length:
        os._exit(1)
    request = agent.recv(int.from_bytes(length, "little"), socket.MSG_WAITALL)
    return json.loads(request), array.array("i", rights[0][2])


def fork() -> int:
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)
        return os.fork()
