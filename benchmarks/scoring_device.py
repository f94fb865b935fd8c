"""The kernel engine on a GPU, each time beside its bound. On a CPU the same work runs small."""

from tempfile import TemporaryDirectory

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.common import print_row, read_columns, run_parts, timed
from phsic_kernels.encoders.sentence import DEFAULT_MODEL
from phsic_torch import PHSIC, KernelPMI, Linear, SentenceEncoder

WIDTH = 384


def sized(device, on_a_gpu, on_a_cpu):
    return on_a_cpu if torch.device(device).type == "cpu" else on_a_gpu


def related_vectors(count, device):
    generator = torch.Generator(device).manual_seed(0)
    xs, ys = torch.randn(2, count, WIDTH, generator=generator, device=device)
    return xs, ys.add_(xs, alpha=0.3)


def linear(device):
    xs, ys = related_vectors(sized(device, 4_000_000, 200_000), device)
    model = PHSIC(Linear(), device=device)
    works = [lambda: model.fit(xs, ys), lambda: model.score(xs, ys), lambda: xs.T @ ys]
    turns = [[timed(work)[0] for work in works] for _ in range(5)]
    fit, score, product = map(min, zip(*turns, strict=True))
    print_row(f"{len(xs):,} x {WIDTH}", "seconds", "over one bare product", "target on a GPU")
    print_row("fit", fit, fit / product, 1.3)
    print_row("score", score, score / product, 1.3)


class Products(TorchDispatchMode):
    """Notes the matrix products of some work, so that they can be run again alone."""

    def __init__(self):
        super().__init__()
        self.counts = {}

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__.rstrip("_")
        if name in ("mm", "addmm", "_linear_pointwise"):
            a, b = (args[0], args[1].T) if name == "_linear_pointwise" else args[-2:]
            shape = *a.shape, b.shape[1], a.dtype
            self.counts[shape] = self.counts.get(shape, 0) + 1
        return func(*args, **(kwargs or {}))

    def seconds(self, device):
        total = 0
        for (rows, inner, columns, dtype), count in self.counts.items():
            a, b = (torch.ones(n, inner, dtype=dtype, device=device) for n in (rows, columns))
            total += count * timed(lambda a=a, b=b: a @ b.T, 2)[0]
        return total


def kernel_pmi(device):
    xs, ys = related_vectors(sized(device, 1_000_000, 10_000), device)
    model = KernelPMI(device=device)
    print_row(f"{len(xs):,} x {WIDTH}", "seconds", "its products alone", "share", "target on a GPU")
    for work in (model.fit, model.score):
        with Products() as products:
            work(xs, ys)
        seconds, alone = timed(lambda w=work: w(xs, ys))[0], products.seconds(device)
        print_row(work.__name__, seconds, alone, alone / seconds, 0.7)


def text_to_model(device):
    from sentence_transformers import SentenceTransformer

    count = sized(device, 100_000, 300)
    xs, ys = (side[:count] for side in read_columns("dialogue/selfdialogue.train300k.tsv.gz"))
    precision = sized(device, "float16", "float32")  # a CPU may only emulate float16
    peer = SentenceTransformer(DEFAULT_MODEL, device=device).to(getattr(torch, precision))
    with TemporaryDirectory() as cold_cache:
        model = PHSIC(SentenceEncoder(precision=precision, cache=cold_cache), device=device)
        model.fit(["warm", "up"], ["warm", "up"])
        peer.encode(["warm"])
        ours = timed(lambda: model.fit(xs, ys))[0]
        theirs, vectors = timed(lambda: [peer.encode(side, batch_size=1024) for side in (xs, ys)])
        scores = model.score(xs, ys).cpu(), PHSIC().fit(*vectors).score(*vectors)
    assert torch.stack(scores).corrcoef()[0, 1] > 0.999
    print_row(
        f"{count:,} pairs, {precision}", "our fit s", "encode s", "speed-up", "target on a GPU"
    )
    print_row("cold cache", ours, theirs, theirs / ours, 2)


if __name__ == "__main__":
    run_parts(linear, kernel_pmi, text_to_model)
