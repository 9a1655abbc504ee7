"""Lets a program say itself where its ranks meet, with tcp:// or by overwriting MASTER_ADDR and MASTER_PORT.

torch must know whether a store is there already or rank 0 has to start one. It goes by variables that such a program
has made untrue, and then every rank waits for a store that nobody serves, or rank 0 finds the port taken.
"""

from __future__ import annotations

import functools
import os
import sys

from _rsrun.frameworks import tell_agent

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any


def guide_rendezvous() -> None:
    rendezvous: Any = sys.modules.get("torch.distributed.rendezvous")
    if not hasattr(rendezvous, "_create_c10d_store"):
        return
    create = rendezvous._create_c10d_store

    @functools.wraps(create)
    def create_guided(hostname: str, port: int, rank: int, world_size: int, *arguments: Any, **options: Any) -> Any:
        if world_size > 1 and (str(rank), str(world_size)) != (os.environ.get("RANK"), os.environ.get("WORLD_SIZE")):
            tell_agent({"MakesOwnWorld": None})
        corrected = corrected_variables(port, rank, world_size)
        before = {name: os.environ.get(name) for name in corrected}
        os.environ.update(corrected)
        try:
            return create(corrected.get("MASTER_ADDR", hostname), port, rank, world_size, *arguments, **options)
        finally:
            for name, value in before.items():
                if value is None:
                    del os.environ[name]
                else:
                    os.environ[name] = value

    rendezvous._create_c10d_store = create_guided


def corrected_variables(port: int, rank: int, world_size: int) -> dict[str, str]:
    """The variables that lead torch to do the right thing."""
    jobs_port = os.environ.get("RSRUN_MASTER_PORT")
    if jobs_port is None:
        return {}
    if str(port) != jobs_port:
        return {"TORCHELASTIC_USE_AGENT_STORE": "False"}
    if (str(rank), str(world_size)) != (os.environ.get("RANK"), os.environ.get("WORLD_SIZE")):
        # A world of the program's own may meet on another host, at what happens to be the same port.
        return {}
    # Whatever the program calls rank 0's host, the store listens only on the addresses that the job needs.
    host = os.environ["RSRUN_MASTER_ADDR"]
    return {"TORCHELASTIC_USE_AGENT_STORE": "True", "MASTER_ADDR": host, "MASTER_PORT": jobs_port}
