"""All that a GPU should confirm, in one table: the CUDA tests, and four jobs beside their bounds.

It needs no data and no download. On a CPU the jobs run small, to show that this program works.
"""

import argparse
import random
import re
import subprocess
import sys
from functools import partial
from tempfile import TemporaryDirectory

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.common import ROOT, print_row, timed
from phsic_torch import (
    PHSIC,
    KernelPMI,
    Linear,
    SentenceEncoder,
    StreamingPMI,
    read_pairs,
    sample_path,
)

WIDTH = 384


def sized(device, on_a_gpu, on_a_cpu):
    return on_a_cpu if torch.device(device).type == "cpu" else on_a_gpu


def related_vectors(count, device):
    generator = torch.Generator(device).manual_seed(0)
    xs, ys = torch.randn(2, count, WIDTH, generator=generator, device=device)
    return xs, ys.add_(xs, alpha=0.3)


def linear(device):
    xs, ys = related_vectors(sized(device, 4_000_000, 100_000), device)
    model = PHSIC(Linear(), device=device)
    works = [lambda: model.fit(xs, ys), lambda: model.score(xs, ys), lambda: xs.T @ ys]
    turns = [[timed(work)[0] for work in works] for _ in range(5)]
    fit, score, product = map(min, zip(*turns, strict=True))
    for name, seconds in ("fit", fit), ("score", score):
        yield f"Linear PHSIC, {len(xs):,} vectors: {name}", seconds, "one product", product, 1.3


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
    xs, ys = related_vectors(sized(device, 1_000_000, 3000), device)
    model = KernelPMI(device=device)
    for work in (model.fit, model.score):
        with Products() as products:
            work(xs, ys)
        seconds, alone = timed(partial(work, xs, ys))[0], products.seconds(device)
        name = f"KernelPMI, {len(xs):,} vectors: {work.__name__}"
        yield name, seconds, "its products", alone, 1 / 0.7


def made_up_turns(count):
    """Turns of 3 to 30 of the sample's words, and those words."""
    words = re.findall(r"\w+", " ".join(map(" ".join, read_pairs(sample_path()))).lower())
    draw = random.Random(0)
    turns = [" ".join(draw.choices(words, k=draw.randint(3, 30))) for _ in range(count)]
    return turns, sorted(set(words))


def save_untrained_model(folder, words):
    """The shape of all-MiniLM-L6-v2, which decides its speed, with random weights."""
    from transformers import BertConfig, BertModel, BertTokenizer

    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words]
    shape = {"num_hidden_layers": 6, "num_attention_heads": 12, "intermediate_size": 1536}
    torch.manual_seed(0)
    BertModel(BertConfig(vocab_size=len(tokens), hidden_size=WIDTH, **shape)).save_pretrained(
        folder
    )
    vocabulary = {token: number for number, token in enumerate(tokens)}
    BertTokenizer(vocabulary, model_max_length=256).save_pretrained(folder)


def text_to_model(device):
    from sentence_transformers import SentenceTransformer

    count = sized(device, 100_000, 200)
    turns, words = made_up_turns(count + 1)
    xs, ys = turns[:-1], turns[1:]  # as in a dialogue, each reply is the next context
    precision = sized(device, "float16", "float32")  # a CPU may only emulate float16
    with TemporaryDirectory() as folder:
        save_untrained_model(folder, words)
        peer = SentenceTransformer(folder, device=device).to(getattr(torch, precision))
        model = PHSIC(SentenceEncoder(folder, precision=precision), device=device)
        model.fit(["warm", "up"], ["warm", "up"])
        peer.encode(["warm"])
        ours = timed(lambda: model.fit(xs, ys))[0]
        theirs, vectors = timed(lambda: [peer.encode(side, batch_size=1024) for side in (xs, ys)])
        scores = model.score(xs, ys).cpu(), PHSIC().fit(*vectors).score(*vectors)
    assert torch.stack(scores).corrcoef()[0, 1] > 0.99
    yield f"Text to model, {count:,} pairs, {precision}", ours, "encode", theirs, 0.5


def counting(device):
    size = sized(device, 100_000_000, 1_000_000)
    draws = torch.rand(2, size, generator=torch.Generator(device).manual_seed(0), device=device)
    xs, ys = (50_000**draws).long()  # their frequencies fall as those of words do
    bound, _ = timed(partial(torch.unique, xs << 32 | ys, return_counts=True), 3)
    seconds, _ = timed(lambda: StreamingPMI(top_k=5, device=device).update(xs, ys).lists(), 2)
    yield f"Counting {size:,} pairs of ids, with lists", seconds, "one torch.unique", bound, 3.0


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--tests", action="store_true", help="run the CUDA tests first")
    arguments = parser.parse_args()
    device, verdict, failed = arguments.device, "not run", False
    if arguments.tests:
        command = [sys.executable, "-m", "pytest", "-q", "-m", "cuda"]
        tests = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True)
        verdict, failed = tests.stdout.splitlines()[-1], tests.returncode != 0
        if failed:
            print(tests.stdout, file=sys.stderr)
    rows = [row for job in (linear, kernel_pmi, text_to_model, counting) for row in job(device)]
    if torch.device(device).type == "cpu":
        print("No GPU: the tests are a pretence, and these times on a CPU say nothing of a GPU.")
    else:
        print(f"{torch.cuda.get_device_name(device)}, torch {torch.__version__}")
    print_row("work", "seconds", "beside", "its seconds", "ratio", "on a GPU, at most")
    for work, seconds, bound, bound_seconds, target in rows:
        print_row(work, seconds, bound, bound_seconds, seconds / bound_seconds, target)
    print_row("CUDA tests", verdict, "", "", "", "")
    sys.exit(failed)


if __name__ == "__main__":
    main()
