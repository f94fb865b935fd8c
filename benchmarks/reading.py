"""Reading: speed beside a Python loop, and time and memory at ten times the size."""

import csv
import itertools
import json
import sys

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.common import SCRATCH, measure_command, print_row, read_columns, run_parts, timed
from phsic_torch import read_pairs, read_texts

BATCH = 65_536
ROWS = 200_000

# Times itself, so that the start-up of Python is left out.
_READ = """
import sys, time
from pathlib import Path
from phsic_torch.io import read_pairs
start = time.perf_counter()
for _ in read_pairs(*sys.argv[2:]).batches(8192, arrow=True):
    pass
Path(sys.argv[1]).write_text(str(time.perf_counter() - start))
"""


def speed(device):
    xs, ys = read_columns("dialogue/selfdialogue.train300k.tsv.gz")
    words = " ".join(xs).split()
    files = {
        "word pairs, TSV": (itertools.pairwise(words), True),
        "sentence pairs, TSV": (zip(xs * 4, ys * 4, strict=True), True),
        "sentences, plain text": (zip(xs * 4, strict=True), False),
    }
    print_row("million rows a second", "Arrow batches", "list batches", "Python loop")
    path = SCRATCH / "speed.txt"
    for name, (rows, pairs) in files.items():
        path.write_text("".join("\t".join(row) + "\n" for row in rows), encoding="utf-8")
        runs = [
            timed(lambda way=way, pairs=pairs: way(path, pairs), repeats=3)
            for way in (_in_arrow, _in_lists, _in_a_loop)
        ]
        assert len({count for _, count in runs}) == 1
        print_row(name, *(count / seconds / 1e6 for seconds, count in runs))
    path.unlink()


def _in_arrow(path, pairs, arrow=True):
    if pairs:
        file = read_pairs(path, separator="tab", header=False)
        return sum(len(batch.xs) for batch in file.batches(BATCH, arrow=arrow))
    return sum(map(len, read_texts(path).batches(BATCH, arrow=arrow)))


def _in_lists(path, pairs):
    return _in_arrow(path, pairs, arrow=False)


def _in_a_loop(path, pairs):
    with path.open(encoding="utf-8", newline="\n") as lines:
        if pairs:
            return sum(1 for line in lines if line.removesuffix("\n").split("\t"))
        return sum(1 for line in lines if line.removesuffix("\n") is not None)


def scaling(device):
    xs, ys = (side[:ROWS] for side in read_columns("dialogue/selfdialogue.train300k.tsv.gz"))
    print_row("format", f"s, {ROWS:,} rows", "s, ten times", "peak MB", "peak MB, ten times")
    for kind in ("tsv", "csv", "jsonl", "chats.jsonl", "parquet"):
        path, clock = SCRATCH / f"scaling.{kind}", SCRATCH / "seconds"
        seconds, peaks = [], []
        for copies in (1, 10):
            _write(path, kind, xs, ys, copies)
            peaks.append(measure_command(sys.executable, "-c", _READ, clock, path)[1])
            seconds.append(float(clock.read_text()))
        print_row(kind, *seconds, *peaks)
        path.unlink()


def _write(path, kind, xs, ys, copies):
    if kind == "parquet":
        table = pa.table({"context": xs, "response": ys})
        pq.write_table(pa.concat_tables([table] * copies), path)
    elif kind == "csv":
        with path.open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows(list(zip(xs, ys, strict=True)) * copies)
    else:
        line = {
            "tsv": lambda x, y: f"{x}\t{y}",
            "jsonl": lambda x, y: json.dumps({"context": x, "response": y}),
            "chats.jsonl": lambda x, y: json.dumps(
                {"messages": [{"role": "user", "content": x}, {"role": "assistant", "content": y}]}
            ),
        }[kind]
        path.write_bytes("".join(text + "\n" for text in map(line, xs, ys)).encode() * copies)


if __name__ == "__main__":
    run_parts(speed, scaling)
