"""Other ways to score a response, trained and run on selfdialogue beside ours."""

import math
from collections import Counter

import torch

from benchmarks.common import print_row, run_parts, timed
from benchmarks.dialogue import cached_encoder, held_out_pairs, training_pairs
from phsic_torch import PHSIC, KernelPMI, SentenceEncoder
from phsic_torch.data.pairs import as_pairs
from phsic_torch.evaluation import drawn_questions, metrics

CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"


class CountedPmi:
    """PMI over whole sentences. A pair that was never seen gets minus infinity."""

    def __init__(self, xs, ys):
        self.xs, self.ys, self.pairs = Counter(xs), Counter(ys), Counter(zip(xs, ys, strict=True))
        self.count = len(xs)

    def score(self, xs, ys):
        return torch.tensor([self._pmi(*pair) for pair in zip(xs, ys, strict=True)])

    def _pmi(self, x, y):
        joint = self.pairs[x, y]
        return math.log2(self.count * joint / (self.xs[x] * self.ys[y])) if joint else -math.inf


def recall_at_1(score):
    """On one draw of the negatives, the same for every scorer."""
    questions = drawn_questions(as_pairs(*held_out_pairs("selfdialogue")), 10, seed=0)
    xs = [context for context in questions.contexts.values for _ in range(10)]
    ys = [questions.responses.values[row] for row in questions.candidates.flatten().tolist()]
    return metrics(score(xs, ys).cpu().view(-1, 10), questions.present)["recall_at_1"].value


def compare(count, device):
    xs, ys = training_pairs("selfdialogue", count)
    texts = list(dict.fromkeys(xs + ys))
    cold, part = SentenceEncoder(), texts[:4000]  # encoding is linear, so a slice is timed
    cold("loaded before the clock starts")
    encoding = timed(lambda: PHSIC(cold, device=device).fit(part, part))[0] * len(texts) / len(part)
    cached_encoder()(texts)
    print_row("scorer", "pairs", "Recall@1", "learning s", "with encoding s")
    for scorer in (PHSIC, KernelPMI):
        seconds, model = timed(lambda s=scorer: s(cached_encoder(), device=device).fit(xs, ys))
        print_row(scorer.__name__, count, recall_at_1(model.score), seconds, seconds + encoding)
    vectors = cached_encoder()(xs), cached_encoder()(ys)
    seconds = timed(lambda: PHSIC(device=device).fit(*vectors), 3)[0]
    print_row("PHSIC, vectors in memory", count, "", seconds, seconds + encoding)
    seconds, model = timed(lambda: CountedPmi(xs, ys))
    print_row("counted PMI", count, recall_at_1(model.score), seconds, seconds)


def small(device):
    compare(1000, device)


def medium(device):
    compare(10_000, device)


def large(device):
    compare(40_000, device)


def cross_encoder(device):
    from sentence_transformers import CrossEncoder

    peer = CrossEncoder(CROSS_ENCODER, device=device)

    def score(xs, ys):
        return peer.predict(list(zip(xs, ys, strict=True)), convert_to_tensor=True)

    print_row("cross-encoder, pretrained", "Recall@1", recall_at_1(score))


if __name__ == "__main__":
    run_parts(small, medium, large, cross_encoder)
