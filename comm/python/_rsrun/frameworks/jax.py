"""Lets a bare `jax.distributed.initialize()` find the job's other ranks."""

from __future__ import annotations

import functools
import importlib.util
import inspect
import os
import socket
from typing import Any

from _rsrun.frameworks import store_client

ADDRESS_KEY = b"rsrun/jax/coordinator"


def after_import(distributed: Any) -> None:
    initialize = distributed.initialize

    @functools.wraps(initialize)
    def initialize_in_job(*arguments: object, **keywords: object) -> object:
        signature = inspect.signature(initialize)
        call = signature.bind(*arguments, **keywords)
        given = {name: value for name, value in call.arguments.items() if value is not None}
        if not is_left_to_rsrun(given):
            return initialize(*arguments, **keywords)
        found = settings(given.get("initialization_timeout", 300))
        # An older JAX has fewer parameters.
        return initialize(**{**{name: found[name] for name in found if name in signature.parameters}, **given})

    distributed.initialize = initialize_in_job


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
