"""Puts rsrun's library in the place of NCCL."""

import os
import sys


def serve_nccl(client: str) -> None:
    if os.environ.get("RSRUN_NCCL") != "bundled" or not os.path.exists(client):
        return
    try:
        from _rsrun import library

        library.call("rsrunServeNccl", os.fsencode(client))
    except (OSError, RuntimeError) as error:
        # A container may be unable to load the library. NVIDIA's then serves, which is no reason to fail.
        if os.environ.get("RANK") == "0":
            print(f"rsrun: NCCL calls go to NVIDIA's library, not to rsrun's: {error}", file=sys.stderr)
