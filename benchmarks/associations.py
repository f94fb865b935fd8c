"""The test for dependence, and `associations`, beside their peers. Times are CPU times."""

import itertools
import sys
import time

import numpy as np
import pyarrow as pa
import pyarrow.csv

from benchmarks.common import SCRATCH, measure_command, print_row, run_parts
from phsic_torch import PHSIC, Delta, Gaussian, Linear, associations


def cpu_timed(work, *arguments, **options):
    start = time.process_time()
    result = work(*arguments, **options)
    return time.process_time() - start, result


def false_alarms(device):
    random = np.random.default_rng(0)
    cases = {
        "1 normal column, 300 rows": (Linear(), lambda: random.normal(size=(300, 1))),
        "384 normal columns, 600 rows": (Linear(), lambda: random.normal(size=(600, 384))),
        "1 Student(2) column, 300 rows": (Linear(), lambda: random.standard_t(2, (300, 1))),
        "10 log-normal columns, 3,000 rows": (Linear(), lambda: random.lognormal(size=(3000, 10))),
        "Zipf categories, 300 rows": (Delta(), lambda: list(map(str, random.zipf(1.7, 300)))),
        "Gaussian kernel, 200 rows": (Gaussian(rank=30), lambda: random.normal(size=(200, 5))),
    }
    print_row("Unrelated sides, 1,000 draws", "p < 0.05", "p < 0.01")
    for name, (kernel, draw) in cases.items():
        model = PHSIC(kernel, device=device)
        p_values = np.array([model.fit(draw(), draw()).p_value() for _ in range(1000)])
        print_row(name, (p_values < 0.05).mean(), (p_values < 0.01).mean())


def beside_hyppo(device):
    from hyppo.independence import Hsic

    random = np.random.default_rng(0)

    def draw(count, shape):
        x, y = random.normal(size=(2, count, 5))
        y[:, 0] += shape(x[:, 0])
        return x, y

    def ours(x, y, rank=512):
        return PHSIC(Gaussian(rank=rank), device=device).fit(x, y).p_value()

    def narrow(x, y):
        return ours(x, y, rank=100)

    def theirs(x, y):
        return Hsic().test(x, y, auto=True).pvalue  # its quickest test, with no shuffles

    print_row("Power at 5%, 300 rows, 100 draws", "ours", "ours at rank 100", "hyppo")
    shapes = {"none": np.zeros_like, "line": lambda v: v / 4, "square": lambda v: v * v / 2}
    for name, shape in shapes.items():
        draws = [draw(300, shape) for _ in range(100)]
        tests = ours, narrow, theirs
        print_row(name, *(np.mean([test(*d) < 0.05 for d in draws]) for test in tests))
    # One of hyppo's matrices would take 3.2 GB at 20,000 rows, so its time is scaled by the square.
    large = draw(20_000, np.sin)
    seconds = [min(cpu_timed(test, *large)[0] for _ in range(3)) for test in (ours, narrow)]
    print_row("hyppo's rows", "its seconds", "scaled to 20,000", "against ours", "at rank 100")
    for count in (2000, 4000):
        measured = cpu_timed(theirs, *draw(count, np.sin))[0]
        scaled = measured * (20_000 / count) ** 2
        print_row(count, measured, scaled, *(scaled / taken for taken in seconds))


def planted(count, seed=0):
    """50 columns, of which 0 and 1 form a ring, and 3 spreads with 2."""
    random = np.random.default_rng(seed)
    columns, angle = random.normal(size=(50, count)), random.uniform(0, 2 * np.pi, count)
    columns[:2] = np.array([np.cos(angle), np.sin(angle)]) + columns[:2] / 10
    columns[3] *= np.abs(columns[2])
    return {f"c{at}": column for at, column in enumerate(columns)}


def tables(device):
    from sklearn.feature_selection import mutual_info_regression

    associations(planted(100), device=device)  # so that imports are not timed
    table = planted(100_000)
    seconds, rows = cpu_timed(associations, table, device=device)
    few = np.stack(list(itertools.islice(table.values(), 1, 4)), axis=1)
    peer = cpu_timed(mutual_info_regression, few, table["c0"])[0] / 3 * len(rows)
    print_row("our seconds", "scikit-learn's, scaled from 3 pairs", "ratio")
    print_row(seconds, peer, peer / seconds)
    for row in rows[:3]:
        print_row(*row)
    print_row("other pairs with p < 0.05", np.mean([row.p_value < 0.05 for row in rows[2:]]))


def memory(device):
    path = SCRATCH / "associations.csv"
    with pa.csv.CSVWriter(path, pa.table(planted(1)).schema) as writer:
        for seed in range(10):
            writer.write(pa.table({name: v.round(4) for name, v in planted(100_000, seed).items()}))
    command = sys.executable, "-m", "phsic_torch", "associations", path, "--device", device
    print_row("A CSV file of 1,000,000 rows: wall seconds, peak MB", *measure_command(*command))
    path.unlink()


if __name__ == "__main__":
    run_parts(false_alarms, beside_hyppo, tables, memory)
