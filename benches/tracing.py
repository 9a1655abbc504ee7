"""What --trace costs an all-reduce of 1 MiB on two ranks. Usage: tracing.py [ROUNDS]. Traced runs take turns with
plain ones, and the ratio is the median of those of the pairs."""

import json
import statistics
import subprocess
import sys
import tempfile

from diagnosis import RSRUN


def microseconds(*flags: str) -> float:
    bench = "bench all_reduce --nproc-per-node 2 -b 1m -e 1m -n 4000 -w 100 -c 0 --json".split()
    report = subprocess.run([RSRUN, *bench, *flags], check=True, capture_output=True, text=True).stdout
    (row,) = json.loads(report)["rows"]
    return float(row["out_of_place"]["time_us"] + row["in_place"]["time_us"]) / 2


def main() -> None:
    pairs = []
    for _ in range(int(sys.argv[1]) if sys.argv[1:] else 41):
        with tempfile.TemporaryDirectory() as directory:
            pairs.append((microseconds(), microseconds("--trace", directory)))
    plain, traced = map(statistics.median, zip(*pairs, strict=True))
    low, ratio, high = statistics.quantiles(after / before for before, after in pairs)
    print(f"plain {plain:.1f} us, traced {traced:.1f} us, ratio {ratio:.3f} (quartiles {low:.3f} and {high:.3f})")


if __name__ == "__main__":
    main()
