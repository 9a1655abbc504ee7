"""Where a JAX rank waits for others. Its collectives are inside compiled programs, so only its frames tell."""

from __future__ import annotations

import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from types import FrameType

    from _rsrun.hook.stacks import Frames

COMPUTATION = "a JAX computation"
# By module and function.
WAITS = {
    ("_rsrun.frameworks.jax", "initialize_in_job"): "jax.distributed.initialize",
    ("jax._src.distributed", "initialize"): "jax.distributed.initialize",
    ("jax._src.distributed", "shutdown"): "jax.distributed.shutdown",
    ("jax._src.xla_bridge", "backends"): "JAX's exchange of devices",
    ("jax._src.api", "block_until_ready"): COMPUTATION,
    ("jax._src.api", "clean_up"): "jax.distributed.shutdown",
    ("jax._src.array", "_value"): COMPUTATION,
    ("jax._src.interpreters.pxla", "__call__"): COMPUTATION,
    **{
        ("jax.experimental.multihost_utils", name): name
        for name in ("process_allgather", "sync_global_devices", "broadcast_one_to_all", "assert_equal")
    },
}


def name_of_wait(frame: FrameType) -> str | None:
    return WAITS.get((frame.f_globals.get("__name__", ""), frame.f_code.co_name))


def describe(frames: Frames) -> dict[str, object] | None:
    """`None` unless the program uses JAX with other processes."""
    state = getattr(sys.modules.get("jax._src.distributed"), "global_state", None)
    call = next((frame for frame, _ in frames if name_of_wait(frame)), None) if state else None
    is_starting = bool(call and name_of_wait(call) == "jax.distributed.initialize")
    if not state or not (is_starting or state.num_processes > 1):
        return None
    if not is_starting and not state.client:
        return {"stage": "Left"}
    # The mark tells whether it is still the call of the last answer.
    has_moved = bool(call and call.f_trace_lines)
    if call:
        call.f_trace_lines = False
    described = {"name": name_of_wait(call)} if call else None
    stage = "Imported" if is_starting else "Joined"
    return {"stage": stage, "call": described, "is_waiting": bool(call), "moved": has_moved}
