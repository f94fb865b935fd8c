"""Whether two sides are related at all, and how alike they are, from the moments of all the pairs.

Let A and B be the sides' centred Gram matrices, which are formed only for a sample. HSIC is the
sum of A * B. If the pairs are shuffled, each of its cumulants is a sum of products of an average
over A and the same average over B (Kazi-Aoual, Hitier, Sabatier and Lebreton, 1995).
"""

import math
from collections.abc import Collection

import torch
from torch import Tensor

from phsic_torch.scoring.moments import Moments

_FEW_PAIRS = 64  # up to here three cumulants describe the shuffles poorly, and shuffling is cheap
_SHUFFLES_AT_ONCE = 256
_LEAST_SKEW = 0.01


def p_value(
    moments: Moments,
    sample: dict[str, Tensor],
    *,
    standardised: Collection[str] = (),
    permutations: int = 999,
    seed: int = 0,
) -> float:
    """The chance of so high an HSIC if the pairs were shuffled.

    Args:
        moments: Those of all the pairs.
        sample: Each side's features for some hundred random pairs, or for all if they are fewer.
            Any columns of the moments beyond these are left out.
        standardised: The sides whose columns count alike, whatever their units.
        permutations: How many shuffles to make, if the pairs are few.
        seed: For those shuffles.
    """
    n, scales, grams, doubt = moments.count, {}, {}, 0.0
    for side, rows in sample.items():
        width, rounding = rows.shape[1], torch.finfo(rows.dtype).eps * moments.means[side]
        rows = rows.double() - rows.double().mean(dim=0)
        is_known = side in moments.comoments or side * 2 in moments.comoments
        variances = moments.variances(side)[:width] if is_known else rows.square().mean(dim=0)
        varies = variances > rounding[:width].square()
        if not varies.any():
            return 1.0
        weights = (1 / variances if is_known and side in standardised else varies).double()
        weights = weights.where(varies, 0)
        # Each side gets a total variance of 1, which makes the mean HSIC of shuffles about 1 / n.
        scales[side] = weights / (weights @ variances)
        gram = (rows * weights) @ rows.T
        grams[side] = gram / gram.diagonal().mean().clamp(min=torch.finfo(gram.dtype).tiny)
        if not is_known:  # an older file's variances are the sample's, and so is their error
            doubt += float(grams[side].diagonal().var()) * (1 / len(rows) - 1 / n)
    if n <= _FEW_PAIRS:
        return _share_of_shuffles(grams["x"], grams["y"], permutations, seed)
    x, y = scales["x"], scales["y"]
    statistic = x @ moments.comoments["xy"][: len(x), : len(y)].square() @ y
    mean = n * n / (n - 1)
    averages = _averages(grams["x"]) * _averages(grams["y"])
    return float(shuffled_tail(statistic - mean, averages, n, doubt * mean**2))


def shuffled_tail(
    excess: Tensor, averages: Tensor, n: Tensor | float, doubt: float = 0.0
) -> Tensor:
    """The chance that a shuffle's sum of A * B exceeds its mean by so much.

    `averages` are the products of the sides' `_averages`, and `doubt` is more variance. The tail
    is that of the gamma distribution with the same three cumulants (Pearson's type III).
    """
    counts = [2 * n * (n - 3), n * (n / (n - 2)) ** 2, 8 * n**3, 4 * n**2, 12 * n**2, 6 * n**2, n]
    terms = torch.stack([average * count for average, count in zip(averages, counts, strict=True)])
    variance, third = terms[:2].sum(dim=0) + doubt, terms[2:].sum(dim=0)
    shape = 4 / (third / variance**1.5).clamp(min=_LEAST_SKEW) ** 2
    tail = torch.igammac(shape, (shape + excess * (shape / variance).sqrt()).clamp(min=0))
    return tail.where(variance > 0, 1)


def debiased_cka(x: Tensor, y: Tensor) -> float:
    """The linear centred kernel alignment: about 0 if unrelated, at any width, and 1 for twins."""
    n, x, y = len(x), x - x.mean(dim=0), y - y.mean(dim=0)

    def unbiased(a: Tensor, b: Tensor) -> float:
        """HSIC, less its mean over shuffles and less each row's product with itself."""
        of_a, of_b = a.square().sum(dim=1), b.square().sum(dim=1)
        usual = of_a.mean() * of_b.mean()
        own = ((of_a * of_b).mean() - usual) / (n - 2)
        return float((a.T @ b / n).square().sum() - usual / (n - 1) - own)

    xx, yy = unbiased(x, x), unbiased(y, y)
    return min(1.0, unbiased(x, y) / math.sqrt(xx) / math.sqrt(yy)) if min(xx, yy) > 0 else 0.0


def off_diagonal(gram: Tensor) -> Tensor:
    """A centred Gram matrix with no diagonal, and rows that again add up to 0 (U-centring)."""
    n, diagonal = len(gram), gram.diagonal()
    shifts = (diagonal - diagonal.sum() / (2 * (n - 1))) / (n - 2)
    rest = gram + shifts + shifts[:, None]
    return rest - torch.diag(rest.diagonal())


def _averages(gram: Tensor) -> Tensor:
    """The means of the products of two entries that can meet in a cumulant, and then of three."""
    m, rest = len(gram), off_diagonal(gram)
    own, squares = gram.diagonal() - gram.diagonal().mean(), rest.square()
    return torch.stack(
        [
            squares.sum() / (m * (m - 3)),
            own.square().sum() / (m - 1),
            ((rest @ rest) * rest).sum() / (m * (m - 1) * (m - 2)),
            (squares * rest).sum() / m**2,
            own @ squares.sum(dim=1) / m**2,
            own @ rest @ own / m**2,
            own.pow(3).mean(),
        ]
    )


def _share_of_shuffles(x: Tensor, y: Tensor, permutations: int, seed: int) -> float:
    """The share of shuffles, counting the true order, whose HSIC reaches the true one."""
    generator, least, reached = torch.Generator().manual_seed(seed), (x * y).sum() * (1 - 1e-9), 1
    for start in range(0, permutations, _SHUFFLES_AT_ONCE):
        size = min(_SHUFFLES_AT_ONCE, permutations - start), len(x)
        lots = torch.rand(size, generator=generator, dtype=torch.float64, device="cpu")
        orders = lots.argsort(dim=1).to(x.device)
        reached += int(
            (y[orders[:, :, None], orders[:, None]].flatten(1) @ x.flatten() >= least).sum()
        )
    return reached / (1 + permutations)
