"""Makes rsrun's CPU backend known to torch, and under --comm bundled puts it in gloo's place."""

from __future__ import annotations

import atexit
import os
import sys
from types import ModuleType

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def register_backend(torch: ModuleType) -> None:
    distributed = getattr(torch, "distributed", None)
    if not (distributed and distributed.is_available()):
        return
    registry = distributed.Backend
    registry.register_backend("rsrun", create, devices=["cpu"])
    # Registered this early, it runs after the program's own handlers, which may still use a group.
    atexit.register(end_groups)
    if os.environ.get("RSRUN_COMM") != "bundled":
        return
    if hasattr(registry, "_ensure_backend_registered"):
        # Its type must stay that of a custom backend: DDP casts one of gloo's type to gloo's class.
        registry.register_backend("gloo", create, devices=registry.backend_capability["gloo"])
    else:
        redirect_gloo(distributed.distributed_c10d, torch.__version__)


def create(*arguments: Any) -> object:
    from _rsrun.backend import process_group

    return process_group.create(*arguments)


def end_groups() -> None:
    if "_rsrun.backend.endpoint" in sys.modules:
        sys.modules["_rsrun.backend.endpoint"].end_all()


def redirect_gloo(c10d: Any, version: str) -> None:
    """For a torch that ignores a registration as "gloo", and that cannot mix our backend with another in a group."""
    make_group, has_warned = c10d._new_process_group_helper, False

    def make_ours(size: int, rank: int, members: list[int], backend: str, *arguments: Any, **options: Any) -> Any:
        nonlocal has_warned
        config = c10d.BackendConfig(backend)
        names = set(config.get_device_backend_map().values())
        if names == {"gloo"}:
            group, store = make_group(size, rank, members, c10d.Backend("rsrun"), *arguments, **options)
            if group in c10d._world.pg_map:
                # Programs and torch itself ask for the backend's name, and act on it.
                c10d._world.pg_map[group], c10d._world.pg_backend_config[group] = (backend, store), str(config)
            return group, store
        if "gloo" in names and rank == 0 and not has_warned:
            has_warned = True
            print(
                f'rsrun: CPU tensors of the group "{config}" go to gloo, not to rsrun\'s library: '
                f"torch {version} cannot put that beside another backend",
                file=sys.stderr,
            )
        return make_group(size, rank, members, backend, *arguments, **options)

    c10d._new_process_group_helper = make_ours
