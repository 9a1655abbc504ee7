"""For a rank that launches ranks of its own, through torchrun or `accelerate launch`."""

import os


def before_import(directory: str) -> None:
    # It serves them a store of its own, so they must not be led to the job's.
    os.environ.pop("RSRUN_MASTER_PORT", None)
