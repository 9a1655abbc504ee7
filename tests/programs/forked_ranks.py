"""Ranks that are forks of one process, so that torch is imported once and no launcher stops them."""

import os
import sys
import tempfile
import traceback
from datetime import timedelta

import torch
import torch.distributed as dist


def on_ranks(ranks, work, backend="rsrun"):
    """Returns their exit codes."""
    with tempfile.TemporaryDirectory() as directory:
        children = []
        for rank in range(ranks):
            children.append(os.fork())
            if children[-1] == 0:
                os._exit(run_rank(work, backend, f"file://{directory}/store", rank, ranks))
        return [os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) for child in children]


def run_rank(work, backend, store, rank, ranks):
    try:
        torch.set_num_threads(1)
        dist.init_process_group(backend, store, timedelta(seconds=60), ranks, rank)
        work(rank)
        return 0
    except BaseException:
        traceback.print_exc()
        return 1
    finally:
        sys.stdout.flush()
