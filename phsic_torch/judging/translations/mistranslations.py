"""Wrong pairs made from the pairs of a parallel corpus, for a judge to learn from."""

from typing import NamedTuple

import numpy as np
import torch

from phsic_kernels.encoders.hashed import HashedNgrams
from phsic_torch.judging.translations.wording import MOST_CHARACTERS, Ints, Wording

_NEAR_WIDTH, _NEAR_ROWS = 1024, 512
_SHORTEST_CUT, _LONGEST_CUT = 0.3, 0.7


class WrongPairs(NamedTuple):
    """One wrong pair for each given pair."""

    weight: float  # how much this kind counts against the others
    xs: list[str]
    ys: list[str]
    lenders: Ints | None = None  # the rows from which one side was taken


def wrong_pairs(
    xs: list[str], ys: list[str], folds: Ints, random: np.random.Generator
) -> list[WrongPairs]:
    """Near misses on either side, swaps, cut-off sides and, last, copies."""
    meanings = [_meanings(xs), _meanings(ys)]
    near_x, near_y = (_nearest(texts, meanings) for texts in (xs, ys))
    swaps = shuffled_within(folds, random)
    copies = [(x, y)[row % 2] for row, (x, y) in enumerate(zip(xs, ys, strict=True))]
    cut_xs = [_cut_off(x, random) if row % 2 else x for row, x in enumerate(xs)]
    cut_ys = [y if row % 2 else _cut_off(y, random) for row, y in enumerate(ys)]
    return [
        WrongPairs(2, [xs[row] for row in near_x], ys, near_x),
        WrongPairs(2, xs, [ys[row] for row in near_y], near_y),
        WrongPairs(2, xs, [ys[row] for row in swaps], swaps),
        WrongPairs(1, cut_xs, cut_ys),
        WrongPairs(0.5, copies, copies),
    ]


def shuffled_within(folds: Ints, random: np.random.Generator) -> Ints:
    """For each row another of its fold, so that one fit has seen neither."""
    lenders = np.arange(len(folds))
    for fold in np.unique(folds):
        rows = random.permutation(np.flatnonzero(folds == fold))
        lenders[rows] = np.roll(rows, 1)
    return lenders


def _meanings(texts: list[str]) -> torch.Tensor:
    """A number that is the same for texts with the same stems and numbers."""
    wording = Wording(texts)
    return torch.from_numpy(sum(bags.sums(bags.items) for bags in (wording.stems, wording.numbers)))


def _nearest(texts: list[str], meanings: list[torch.Tensor]) -> Ints:
    """For each text the one most like it, as when a template holds another product or town."""
    vectors = HashedNgrams(_NEAR_WIDTH, style=False)([text[:MOST_CHARACTERS] for text in texts])
    nearest = []
    for start in range(0, len(texts), _NEAR_ROWS):
        rows = slice(start, start + _NEAR_ROWS)
        cosines = vectors[rows] @ vectors.T
        for meaning in meanings:  # a pair that shares a side would lend a right translation
            cosines.masked_fill_(meaning[rows, None] == meaning, -2)
        nearest.append(cosines.argmax(dim=1))
    return torch.cat(nearest).numpy()


def _cut_off(text: str, random: np.random.Generator) -> str:
    text = text.strip()
    start = text[: max(1, int(len(text) * random.uniform(_SHORTEST_CUT, _LONGEST_CUT)))]
    # Half keep the final mark, as when a sentence is missing, or that alone would give them away.
    mark = "" if text[-1].isalnum() or random.random() < 0.5 else text[-1]
    return start.rsplit(" ", 1)[0] + mark
