"""Training that can be stopped at any moment and resumed on any number of ranks, with the same result.

    rsrun --max-restarts 3 --requeue examples/checkpoint.py FILE

It writes FILE every few steps, on SIGUSR1, and on SIGTERM before it stops.
"""

from __future__ import annotations

import argparse
import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist

BATCH = 60
FEATURES = 16


def save(path: Path, step: int, weights: torch.Tensor) -> None:
    """A rename is atomic, so a kill leaves the last checkpoint whole."""
    draft = path.with_name(f"{path.name}.{os.environ['TORCHELASTIC_RESTART_COUNT']}.draft")
    with draft.open("wb") as file:
        torch.save({"step": step, "weights": weights}, file)
        file.flush()
        os.fsync(file.fileno())
    draft.replace(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("checkpoint", metavar="FILE", type=Path)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--every", type=int, default=10, help="steps between checkpoints")
    parser.add_argument("--pause", type=float, default=0.0, help="seconds that stand in for a larger model's step")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()
    # A handler only takes note. The ranks then agree, because a signal may reach them in different steps.
    signals: list[int] = []
    for number in signal.SIGUSR1, signal.SIGTERM:
        signal.signal(number, lambda number, frame: signals.append(number))

    saved = [torch.load(args.checkpoint) if rank == 0 and args.checkpoint.exists() else None]
    dist.broadcast_object_list(saved)
    state = saved[0] or {"step": 0, "weights": torch.zeros(FEATURES, dtype=torch.float64)}
    step, weights = state["step"], state["weights"]
    if rank == 0:
        print(f"starting at step {step} on {ranks} ranks")

    while step < args.steps:
        batch = torch.randn(BATCH, FEATURES, dtype=torch.float64, generator=torch.manual_seed(step))[rank::ranks]
        gradient = batch.T @ (batch @ weights - batch.sum(1).sin()) / BATCH
        dist.all_reduce(gradient)
        weights -= 0.001 * gradient
        step += 1
        time.sleep(args.pause)

        wishes = torch.tensor([bool(signals), signal.SIGTERM in signals], dtype=torch.int32)
        dist.all_reduce(wishes)
        should_save, should_stop = wishes.tolist()
        signals[:] = [number for number in signals if not should_save or number == signal.SIGTERM]
        if rank == 0 and (should_save or step % args.every == 0 or step == args.steps):
            save(args.checkpoint, step, weights)
        if should_stop:
            break

    if rank == 0:
        print(f"{'finished' if step == args.steps else 'stopped'} at step {step}: {weights.norm():.12f}")
    dist.destroy_process_group()
    # Without this, Slurm's SIGTERM to the ranks alone would look like the end of training.
    raise SystemExit(0 if step == args.steps else 128 + signal.SIGTERM)


if __name__ == "__main__":
    main()
