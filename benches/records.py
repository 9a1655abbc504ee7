"""How long `rsrun jobs` and `rsrun logs` take among 10,000 records.

Usage: .venv/bin/python benches/records.py
"""

import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

RSRUN = str(Path(sys.executable).with_name("rsrun"))
SAMPLE = Path(__file__).parent.parent / "tests/samples/record-v1"
RECORDS = 10_000
ROUNDS = 11


def milliseconds(arguments: list[str], state: str) -> float:
    begun = time.perf_counter()
    subprocess.run([RSRUN, *arguments], env=os.environ | {"XDG_STATE_HOME": state}, capture_output=True, check=True)
    return 1000 * (time.perf_counter() - begun)


def main() -> None:
    with tempfile.TemporaryDirectory() as state:
        directory = Path(state, "rsrun/jobs")
        directory.mkdir(parents=True)
        for number in range(RECORDS):
            for file in SAMPLE.iterdir():
                shutil.copy(file, directory / f"{number:013}+1+job{number}{file.suffix}")
        for arguments in ["jobs"], ["logs", "job17"], ["jobs", "--nodes"], ["jobs", "--all"]:
            median = statistics.median(milliseconds(arguments, state) for _ in range(ROUNDS))
            print(f"rsrun {' '.join(arguments)}: {median:.0f} ms")


if __name__ == "__main__":
    main()
