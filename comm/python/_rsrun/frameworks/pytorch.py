"""Gives PyTorch the NCCL shim, the "rsrun" backend and the job's store, and has its collectives noted."""

from __future__ import annotations

import os
from types import ModuleType

from _rsrun import call_log
from _rsrun.backend.registration import register_backend
from _rsrun.frameworks.own_address import guide_rendezvous
from _rsrun.shim import serve_nccl


def before_import(directory: str) -> None:
    serve_nccl(os.path.join(directory, "lib", "libtorch_cuda.so"))


def after_import(torch: ModuleType) -> None:
    register_backend(torch)
    guide_rendezvous()
    call_log.install(torch)
