"""rsrun with --preload torch beside torchrun: the seconds until 8 ranks are through init_process_group, from a
rank's exception until they are through it again, and for the whole of a job that does one all-reduce.

Usage: .venv/bin/python benches/start_up.py [RSRUN]. The two take turns, and each figure is a median.
"""

import os
import statistics
import subprocess
import sys
import time
from pathlib import Path

RANKS = 8
ROUNDS = 5
LAUNCHERS = {"rsrun": ["--preload=torch"], "torchrun": []}


def rank() -> None:
    import torch.distributed as dist

    attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
    # torchrun keeps its store, in which a restart would find the last attempt's addresses.
    store = dist.PrefixStore(attempt, dist.TCPStore(os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])))
    dist.init_process_group("gloo", store=store, rank=int(os.environ["RANK"]), world_size=RANKS)
    os.write(1, f"joined{attempt} {time.time()}\n".encode())
    dist.barrier()
    if attempt == "0":
        time.sleep(0.5 if dist.get_rank() == 3 else 100)
        os.write(1, f"failed {time.time()}\n".encode())
        raise OSError("on purpose")


def short_job() -> None:
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo")
    dist.all_reduce(total := torch.ones(1))
    assert total.item() == RANKS
    dist.destroy_process_group()


def measure(launcher: str) -> tuple[float, float, float]:
    program = sys.argv[1] if launcher == "rsrun" and sys.argv[1:] else Path(sys.executable).with_name(launcher)
    flags = ["--standalone", f"--nproc-per-node={RANKS}", "--max-restarts=1", *LAUNCHERS[launcher]]
    begun = time.time()
    job = subprocess.run([program, *flags, __file__], capture_output=True, check=True)
    events = sorted((float(when), event) for event, when in map(str.split, job.stdout.decode().splitlines()))
    last = {event: when for when, event in events}
    second = time.time()
    subprocess.run([program, *flags, __file__, "short"], capture_output=True, check=True)
    return last["joined0"] - begun, last["joined1"] - last["failed"], time.time() - second


def main() -> None:
    rounds = [[measure(launcher) for launcher in LAUNCHERS] for _ in range(ROUNDS)]
    for index, title in enumerate(["first start", "after a failure", "a whole short job"]):
        ours, theirs = (statistics.median(pair[side][index] for pair in rounds) for side in (0, 1))
        print(f"{title:18} rsrun {ours:5.2f} s, torchrun {theirs:5.2f} s, ratio {theirs / ours:.1f}")


if __name__ == "__main__":
    main() if "RANK" not in os.environ else short_job() if sys.argv[1:] else rank()
