"""How many list entries are right, for each counter and budget, against SciPy's true counts."""

import functools
import random
import warnings

from benchmarks.common import ROOT, SCRATCH, print_row, read_lines, run_parts
from benchmarks.counting_support.truth import MIN_COUNT, Truth
from phsic_torch import StreamingPMI, save

MB = 2**20
HEADER = (
    *("counter", "MB", "right %", "estimated", "wrongly over %", "estimated"),
    *("wrongly under %", "estimated", "MB needed", "mutual information", "file MB"),
)


@functools.cache
def stream(name, window=None):
    lines = read_lines(f"streams/{name}.txt.gz")
    return lines, Truth(lines, window)


def counted(lines, device, window=None, top_k=5, **settings):
    model = StreamingPMI(top_k, tokenizer="whitespace", device=device, **settings)
    return model.update_documents(lines, window)


def percent(share):
    return f"{100 * share:.2f}"


def paper_table(device, buffers=(500, 5000)):
    """Table 1 of Van Durme and Lall: exact counts, and k candidates a word."""
    lines, truth = stream("novel-verbs")
    print_row("buffer", "k", "in the top k", "k + 1", "k + 2")
    for buffer in buffers:
        for k in (1, 5, 10):
            model = counted(lines, device, top_k=k, counter="exact", candidates=k, buffer=buffer)
            rows = model.lists()
            print_row(buffer, k, *(percent(truth.accuracy(rows, k, slack)) for slack in range(3)))


def paper_table_short_buffers(device):
    paper_table(device, [50])


def drift(device):
    """The file keeps each novel together, so it drifts. Shuffled, it is nearly i.i.d."""
    lines, truth = stream("novel-verbs")
    orders = {"as written": lines, "shuffled": random.Random(0).sample(lines, len(lines))}
    print_row("order", "5 candidates", "20 candidates", "default")
    for name, ordered in orders.items():
        models = (
            counted(ordered, device, counter="exact", candidates=size, buffer=500)
            for size in (5, 20, None)
        )
        print_row(name, *(percent(truth.accuracy(model.lists(), 5)) for model in models))


def threshold_errors(model, truth):
    """The true rates that the health report estimates, over all pairs."""
    with model.ledger.reading() as counts:
        pairs = truth.joint.tocoo()
    assert counts.vocabulary.words[:] == list(truth.ids)
    keys = counts.marginals.left.new_tensor(pairs.row.astype("int64") << 32 | pairs.col)
    read, true = (counts.joint(keys) >= MIN_COUNT).cpu().numpy(), pairs.data >= MIN_COUNT
    return (read & ~true).sum() / read.sum(), (true & ~read).sum() / true.sum()


def report(name, window, counter, megabytes, device, buffer=None):
    lines, truth = stream(name, window)
    model = counted(
        lines, device, window, counter=counter, memory=int(megabytes * MB), buffer=buffer
    )
    save(model, SCRATCH / "count.phsic")
    accuracy, health = truth.accuracy(model.lists(), 5), model.health()
    over, under = threshold_errors(model, truth)
    shares = accuracy, health.list_accuracy, over, health.wrongly_over, under, health.wrongly_under
    sizes = health.memory_needed / MB, (SCRATCH / "count.phsic").stat().st_size / MB
    bits = model.mutual_information().bits
    print_row(counter, float(megabytes), *map(percent, shares), sizes[0], bits, sizes[1])
    return accuracy


def budgets(device):
    print(f"true mutual information {stream('novel-verbs')[1].mutual_information():.4f} bits")
    print_row(*HEADER)
    sweeps = {
        "compact": (1, 2, 4, 8, 16, 32, 64),
        "count-min": (4, 8, 16, 32, 64, 128),
        "tomb": (4, 8, 16, 32, 64),
    }
    plot(
        {
            counter: {size: report("novel-verbs", None, counter, size, device) for size in sizes}
            for counter, sizes in sweeps.items()
        }
    )


def plot(accuracies):
    from matplotlib import pyplot

    figure, axes = pyplot.subplots(figsize=(6.4, 3.8), layout="constrained")
    for (counter, points), marker in zip(accuracies.items(), "os^", strict=True):
        label = counter + " (default)" * (counter == "compact")
        axes.plot(list(points), [100 * p for p in points.values()], marker=marker, label=label)
    axes.set_xscale("log", base=2)
    axes.set_xticks([2**power for power in range(8)], [2**power for power in range(8)])
    axes.set(xlabel="Budget of the pair counter (MB)", ylabel="Top-5 entries right (%)")
    axes.set(title="240 million verb pairs, 10.5 million distinct", ylim=(-3, 103))
    axes.grid(alpha=0.3)
    axes.legend(loc=(0.33, 0.6))
    figure.savefig(ROOT / "docs" / "img" / "counting-accuracy.png", dpi=130)


def prose(device):
    """One-sided windows, at the bytes per distinct ordered pair of 32, 16, 8 and 4MB for verbs."""
    verbs = stream("novel-verbs")[1].joint.nnz
    for window in (1, 5):
        truth = stream("movie-reviews", window)[1]
        print(
            f"window {window}: {truth.joint.nnz:,} distinct, {truth.mutual_information():.4f} bits"
        )
        print_row(*HEADER)
        for megabytes in (32, 16, 8, 4):
            # Short buffers, since one of the usual size would hold much of this stream.
            budget = megabytes * truth.joint.nnz / verbs
            report("movie-reviews", window, "compact", budget, device, buffer=50)


if __name__ == "__main__":
    warnings.filterwarnings("ignore", "the lists are unreliable")
    (ROOT / "docs" / "img").mkdir(exist_ok=True)
    run_parts(paper_table, paper_table_short_buffers, drift, budgets, prose)
