"""Lets a bare `jax.distributed.initialize()` find the job's other ranks, and a rank that has failed end at once."""

from __future__ import annotations

import ctypes
import functools
import importlib.util
import inspect
import os
import signal
import socket
import sys
from typing import Any

from _rsrun.frameworks import store_client
from _rsrun.shim import serve_nccl

ADDRESS_KEY = b"rsrun/jax/coordinator"


def before_import(_: str) -> None:
    plugins = [os.path.join(entry, "jax_plugins", f"xla_cuda{version}") for entry in sys.path for version in (12, 13)]
    if any(map(os.path.isdir, plugins)):
        serve_nccl("")


def after_import(jax: Any) -> None:
    distributed, state = jax.distributed, sys.modules["jax._src.distributed"].global_state
    initialize = distributed.initialize
    skip_shutdown_after_exception(state)

    @functools.wraps(initialize)
    def initialize_in_job(*arguments: object, **keywords: object) -> object:
        signature = inspect.signature(initialize)
        call = signature.bind(*arguments, **keywords)
        given = {name: value for name, value in call.arguments.items() if value is not None}
        if not is_left_to_rsrun(given):
            return initialize(*arguments, **keywords)
        found = settings(given.get("initialization_timeout", 300))
        # An older JAX has fewer parameters.
        initialize(**{**{name: found[name] for name in found if name in signature.parameters}, **given})
        if state.preemption_sync_manager and signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            state.preemption_sync_manager = IdlePreemptionManager(state)
        return None

    distributed.initialize = initialize_in_job


def skip_shutdown_after_exception(state: Any) -> None:
    """JAX would wait at exit for all ranks to end too, and those wait for this one."""
    shutdown = state.shutdown

    def shut_down() -> None:
        if getattr(sys, "last_value", None) is None or hasattr(sys, "ps1"):
            shutdown()
            return
        # Their destructors would wait as well.
        for part in state.preemption_sync_manager, state.client, state.service:
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(part))
        return None

    state.shutdown = shut_down


class IdlePreemptionManager:
    """JAX swallows SIGTERM, for programs that ask it when to save. Until this one asks, the signal ends it."""

    def __init__(self, state: Any) -> None:
        self.state, self.manager = state, state.preemption_sync_manager
        self.handler = ctypes.create_string_buffer(256)
        ctypes.CDLL(None).sigaction(signal.SIGTERM, ctypes.create_string_buffer(256), self.handler)

    def __getattr__(self, name: str) -> Any:
        self.state.preemption_sync_manager = self.manager
        if signal.getsignal(signal.SIGTERM) == signal.SIG_DFL:
            ctypes.CDLL(None).sigaction(signal.SIGTERM, self.handler, None)
        return getattr(self.manager, name)


def is_left_to_rsrun(given: dict[str, object]) -> bool:
    """A program that says where or how its processes meet keeps that, and TPUs have a way of their own."""
    has_chosen = {"coordinator_address", "cluster_detection_method", "process_id", "num_processes"} & set(given)
    is_elsewhere = "JAX_COORDINATOR_ADDRESS" in os.environ or importlib.util.find_spec("libtpu")
    return "RSRUN_MASTER_ADDR" in os.environ and not has_chosen and not is_elsewhere


def settings(timeout: float) -> dict[str, object]:
    rank = int(os.environ["RANK"])
    if rank == 0:
        store_client.put(ADDRESS_KEY, choose_address().encode())
    address = store_client.wait_for(ADDRESS_KEY, timeout).decode()
    found: dict[str, object] = {"coordinator_address": address, "process_id": rank}
    found["num_processes"] = int(os.environ["WORLD_SIZE"])
    # JAX would listen on every interface, and admits anyone.
    if "JAX_COORDINATOR_BIND_ADDRESS" not in os.environ:
        found["coordinator_bind_address"] = address
    # Otherwise JAX would pick devices by Slurm's or MPI's variables, which describe the agent.
    found["cluster_detection_method"] = "deactivate"
    # A node's only rank gets all of its GPUs.
    if os.environ["LOCAL_WORLD_SIZE"] != "1" and "JAX_LOCAL_DEVICE_IDS" not in os.environ:
        found["local_device_ids"] = [int(os.environ["LOCAL_RANK"])]
    return found


def choose_address() -> str:
    host = os.environ["RSRUN_ADDRESS"]
    with socket.socket(socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        probe.bind((host, 0))
        port = os.environ.get("JAX_COORDINATOR_PORT") or probe.getsockname()[1]
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
