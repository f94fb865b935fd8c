"""Which columns of a table go together, from a count of each pair of their levels."""

import math
from collections.abc import Mapping
from typing import Any, NamedTuple, Unpack

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.checks import one_of, require_memory, warn
from phsic_kernels.devices import DeviceLike, in_plain_mode, resolve_device, upload
from phsic_torch.io import ColumnFile, FileOptions, counted
from phsic_torch.results import Table, progress_bar
from phsic_torch.scoring.independence import shuffled_tail
from phsic_torch.tables.levels import Levels, Ranges, levels_of, sampled

_COSINES, _PAIRS_AT_ONCE, _CELLS_AT_ONCE = 8, 512, 2**21


class Association(NamedTuple):
    """One row of `associations`, which says what the fields mean."""

    x: str
    y: str
    strength: float
    p_value: float
    q_value: float
    n: int


@in_plain_mode
def associations(
    table: Any,
    target: str | int | None = None,
    *,
    device: DeviceLike = None,
    **options: Unpack[FileOptions],
) -> Table[Association]:
    """Rank the pairs of a table's columns by how strongly they depend on each other, in any way.

    A file is read twice, and never held whole. Columns that are constant, or that identify rows,
    are left out, and a warning names them.

    Args:
        table: A path, a data frame, a dict of columns or a list of dicts. Columns hold numbers,
            dates or categories, and may have gaps.
        target: The name of a column to be every pair's `y`. None gives all the pairs.
        device: "cpu" (the default) or "cuda".
        **options: How to read a file, as for `read_pairs`.

    Returns:
        A `Table`, strongest first, of the columns `x` and `y`; their `strength`, the highest
        correlation of a function of x with a function of y, less what chance gives; the `p_value`
        of independence; the `q_value`, the share of false finds to expect among the pairs with
        so low a p-value; and `n`, the number of rows that have both.

    Example:
        >>> from phsic_torch import associations
        >>> x = [step / 100 for step in range(-100, 101)]
        >>> table = {"x": x, "square": [v * v for v in x], "letter": list("abc" * 67)}
        >>> associations(table)[0][:2]
        ('x', 'square')
    """
    resolved, file = resolve_device(device), ColumnFile(table, **options)
    targets = [] if target is None else [one_of("target", str(target), file.names)]
    sample, rows = sampled(file)
    found = {name: levels_of(sample[name], rows) for name in dict.fromkeys(targets + file.names)}
    levels = {name: each for name, each in found.items() if each is not None}
    _require_pair(list(levels), targets, file.names)
    names, firsts = list(levels), len(targets) or len(levels) - 1
    counts, totals = _counted(file, levels, firsts, rows, resolved)
    varies = (totals[:, 1:] > 0).sum(dim=1).cpu() > 1
    varying = [name for name, it_does in zip(names, varies.tolist(), strict=True) if it_does]
    _require_pair(varying, targets, file.names)
    for why, listed in {
        "left out, since they hold ids, free text or lists": [
            name for name in found if name not in levels
        ],
        "left out, since they are constant": [name for name in names if name not in varying],
        "words among numbers count as gaps": [
            f"{name} ({counted(each.unread, 'cell')})"
            for name, each in levels.items()
            if isinstance(each, Ranges) and each.unread
        ],
    }.items():
        if listed:
            warn(f"{why}: {', '.join(listed)}")

    pairs = torch.triu_indices(firsts, len(names), 1, device="cpu").T
    ordered = torch.from_numpy(np.array([isinstance(each, Ranges) for each in levels.values()]))
    chunks = (
        torch.split(each, _PAIRS_AT_ONCE) for each in (counts, upload(ordered[pairs], resolved))
    )
    kept = varies[pairs].all(dim=1)
    strengths, p_values, ns = torch.cat(list(map(_measured, *chunks)), dim=1).cpu()[:, kept]
    xs, ys = np.array(names, object)[pairs[kept].numpy()].T[:: -1 if targets else 1]
    numbers = (each.tolist() for each in (strengths, p_values, _q_values(p_values), ns.long()))
    results = map(Association, xs, ys, *numbers)
    return Table(sorted(results, key=lambda row: (-row.strength, row.p_value)), Association._fields)


def _require_pair(usable: list[str], targets: list[str], names: list[str]) -> None:
    if len(usable) < 2 or any(name not in usable for name in targets):
        needed = "the target and another column" if targets else "two columns"
        raise ValueError(
            f"{needed} must vary, and not identify rows, but of {names} only {usable} can be used"
        )


def _counted(
    file: ColumnFile, levels: Mapping[str, Levels], firsts: int, rows: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """The rows at each two levels, for the `firsts` with every later column, and at each level."""
    size, later = max(map(len, levels.values())), [len(levels) - 1 - at for at in range(firsts)]
    what = f"the counts of {sum(later):,} pairs of columns"
    require_memory(8 * sum(later) * size**2, device, what, "pass `target=`, or fewer columns")
    counts = torch.zeros(sum(later), size * size, dtype=torch.int64, device=device)
    totals, blocks = counts.new_zeros(len(levels), size), torch.split(counts, later)
    with progress_bar("counting", rows) as bar:
        for batch in file:
            coded = np.stack([each(batch[name]) for name, each in levels.items()], dtype=np.int64)
            step = max(1, _CELLS_AT_ONCE // len(levels))
            for codes in torch.split(upload(torch.from_numpy(coded), device), step, dim=1):
                ones = codes.new_ones(1, 1).expand_as(codes)
                totals.scatter_add_(1, codes, ones)
                for at, block in enumerate(blocks):
                    block.scatter_add_(1, codes[at + 1 :] + size * codes[at], ones)
            bar.update(coded.shape[1])
    return counts.view(-1, size, size)[:, 1:, 1:], totals


def _measured(counts: Tensor, ordered: Tensor) -> Tensor:
    """Each table's strength, p-value and number of rows, by canonical correlation analysis."""
    n = counts.sum(dim=(1, 2)).double()
    joint = counts / n.clamp(min=1)[:, None, None]
    shares = joint.sum(dim=2), joint.sum(dim=1)
    x, y = (_whitened(shares[side], ordered[:, side], n) for side in (0, 1))
    squares = n[:, None] * torch.linalg.svdvals(x.mT @ joint @ y).square()
    width_x, of_x = _averages(x @ x.mT, shares[0], n)
    width_y, of_y = _averages(y @ y.mT, shares[1], n)
    chance = (width_x.sqrt() + width_y.sqrt()).square()  # about the most that unrelated sides give
    strengths = ((squares[:, 0] - chance) / (n - chance).clamp(min=1e-6)).clamp(0, 1).sqrt()
    excess = n * (squares.sum(dim=1) - width_x * width_y * n / (n - 1))
    p_values = shuffled_tail(excess, of_x * of_y, n).where((n > 3) & (width_x * width_y > 0), 1)
    return torch.stack([strengths.where(n > 3, 0), p_values, n])


def _whitened(shares: Tensor, ordered: Tensor, n: Tensor) -> Tensor:
    """Uncorrelated features of each level: cosines of its rank, or else its indicator."""
    size = shares.shape[1]
    waves = torch.arange(1, size + 1, dtype=shares.dtype, device=shares.device)
    ranks = shares.cumsum(dim=1) - shares / 2
    wanted = waves <= (n.sqrt() / 2).clamp(1, _COSINES)[:, None]  # few rows bear few features
    cosines = (math.pi * ranks[:, :, None] * waves).cos() * wanted[:, None]
    cosines = (cosines - shares[:, None] @ cosines)[:, :, :_COSINES]
    variances, axes = torch.linalg.eigh(cosines.mT @ (shares[:, :, None] * cosines))
    smooth = cosines @ axes * variances.rsqrt().where(variances > 1e-10, 0)[:, None]
    smooth = torch.nn.functional.pad(smooth, (0, size - smooth.shape[2]))
    indicators = torch.diag_embed(shares.rsqrt().where(shares > 0, 0)) - shares.sqrt()[:, None]
    return smooth.where(ordered[:, None, None], indicators)


def _averages(gram: Tensor, shares: Tensor, n: Tensor) -> tuple[Tensor, Tensor]:
    """The number of whitened features, and what `shuffled_tail` needs to know of their rows."""
    lengths = gram.diagonal(dim1=1, dim2=2)
    width = (shares * lengths).sum(dim=1).round()
    own, both = lengths - width[:, None], shares[:, :, None] * shares[:, None]
    spread = (shares * own.square()).sum(dim=1)
    pairs = n * (width - width**2 / (n - 1) - spread / (n - 2)).clamp(min=0) / (n - 3)
    threes = gram.square(), own[:, :, None] * gram, own[:, :, None] * own[:, None]
    cubes = [(both * gram * each).sum(dim=(1, 2)) for each in threes]
    own_cubes = (shares * own**3).sum(dim=1)
    return width, torch.stack([pairs, spread * n / (n - 1), width, *cubes, own_cubes])


def _q_values(p_values: Tensor) -> Tensor:
    """By Benjamini and Hochberg's rule."""
    ranked, order = p_values.sort(descending=True)
    ranks = torch.arange(len(ranked), 0, -1, device="cpu")
    return ranked.scatter(0, order, (ranked * len(ranked) / ranks).cummin(dim=0).values)
