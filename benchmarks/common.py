"""What the benchmarks share: data, options, timing, peak memory and reporting."""

import argparse
import gzip
import os
import subprocess
import sys
import time
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("PHSIC_DATA", ROOT.parent / "shared" / "data"))
SCRATCH = ROOT / ".bench"

# A child starts with its parent's peak, so the measured command runs under this small parent.
_MEASURE = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)
"""


def run_parts(*parts):
    """Run the parts named on the command line, or all of them. Each takes the device."""
    by_name = {part.__name__.replace("_", "-"): part for part in parts}
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", help=f"any of: {', '.join(by_name)}")
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    if not DATA.is_dir():
        sys.exit(f"{DATA} is absent: set PHSIC_DATA to the folder that docs/benchmarks.md lists")
    SCRATCH.mkdir(exist_ok=True)
    for name in arguments.parts or by_name:
        print(f"\n## {name} ({arguments.device})", flush=True)
        by_name[name](arguments.device)


def read_lines(name):
    with gzip.open(DATA / name, "rt", encoding="utf-8", newline="\n") as lines:
        return [line.removesuffix("\n") for line in lines]


def read_columns(name):
    xs, ys = zip(*(line.split("\t") for line in read_lines(name)), strict=True)
    return list(xs), list(ys)


def timed(work, repeats=1):
    """The least wall time of `work()` in seconds, and its result."""
    best = float("inf")
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        best = min(best, time.perf_counter() - start)
    return best, result


def measure_command(*command):
    """Wall seconds and peak resident MB of a command, start-up included."""
    wrapped = [sys.executable, "-c", _MEASURE, *map(str, command)]
    seconds, output = timed(lambda: subprocess.check_output(wrapped, cwd=ROOT))
    return seconds, int(output) / (2**20 if sys.platform == "darwin" else 2**10)


def inside(checkout):
    """The options of a subprocess that runs this checkout's code, with no cached embeddings."""
    paths = [str(checkout / part) for part in ("", "kernels", "streaming")]
    path = os.pathsep.join([*paths, os.environ.get("PYTHONPATH", "")])
    return {"cwd": checkout, "env": os.environ | {"PYTHONPATH": path, "PHSIC_CACHE": ""}}


def print_row(*cells):
    texts = (f"{cell:.4g}" if isinstance(cell, float) else str(cell) for cell in cells)
    print("| " + " | ".join(texts) + " |", flush=True)
