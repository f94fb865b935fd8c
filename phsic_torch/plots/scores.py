"""Plots of a kernel scorer."""

from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.checks import one_of, whole_number
from phsic_kernels.encoders.base import Side
from phsic_torch.data.columns import Column, as_contexts, as_replies
from phsic_torch.judging.replies.reranker import Reranker
from phsic_torch.judging.replies.scorer import ReplyScorer
from phsic_torch.plots.canvas import NEGATIVE, NEUTRAL, POSITIVE, axes_or_new, label, text_style
from phsic_torch.scoring.form import Form
from phsic_torch.scoring.scorer import Scorer
from phsic_torch.scoring.space import Tally

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LABELS = 40
_MOST_NUMBERED = 12


@torch.no_grad()
def plot_heatmap(
    model: Scorer | ReplyScorer[Any], xs: Any, ys: Any, *, ax: "Axes | None" = None
) -> "Axes":
    """Draw the score of every x with every y.

    Args:
        model: A fitted scorer.
        xs: The texts or vectors of the rows, or a `Reranker`'s contexts.
        ys: Those of the columns.
        ax: The matplotlib `Axes` to draw on. None makes a new figure.

    Returns:
        The `Axes`.

    Example:
        >>> from phsic_torch import PHSIC, HashedNgrams, plot_heatmap
        >>> xs, ys = ["Tea?", "Coffee?", "Where?"], ["Yes, green.", "Yes, black.", "In Paris."]
        >>> model = PHSIC(HashedNgrams(256)).fit(xs, ys)
        >>> plot_heatmap(model, xs, ys).figure.savefig("heatmap.png")
    """
    if isinstance(model, ReplyScorer):
        sides: tuple[Column, Column] = as_contexts(xs), as_replies(ys)
    else:
        sides = model.fitted().form.as_column(xs, "x"), model.fitted().form.as_column(ys, "y")
    scores = model.score_matrix(*sides).cpu().numpy()
    if not scores.size:
        raise ValueError("there is nothing to plot: xs or ys is empty")
    rows, columns = (min(size, _MOST_LABELS) for size in scores.shape)
    ax = axes_or_new(ax, min(5 + 0.55 * columns, 15), min(2.6 + 0.4 * rows, 12))
    limit = float(np.abs(np.nan_to_num(scores)).max()) or 1.0
    ax.set_facecolor("lightgrey")  # shows through where a pair is unscorable
    middle, reach = (0.5, 0.5) if isinstance(model, Reranker) else (0, limit)
    image = ax.imshow(scores, cmap="RdBu", vmin=middle - reach, vmax=middle + reach, aspect="auto")
    ax.figure.colorbar(image, ax=ax, label="probability" if middle else "score")
    for column, axis, slant in [(sides[0], ax.yaxis, 0), (sides[1], ax.xaxis, 35)]:
        if isinstance(column.values, list) and len(column) <= _MOST_LABELS:
            labels = [label(text, 40) for text in column.values]
            placing: dict[str, Any] = {"rotation": slant, "ha": "right", "rotation_mode": "anchor"}
            axis.set_ticks(range(len(labels)), labels, **placing, **text_style(labels))
    if max(scores.shape) <= _MOST_NUMBERED:
        digits = int(np.clip(1 - np.floor(np.log10(reach / 3)), 0, 5))
        for (row, place), score in np.ndenumerate(scores):
            colour = "white" if abs(score - middle) > 0.6 * reach else "black"
            text = f"{score:z.{digits}f}"
            ax.text(place, row, text, ha="center", va="center", color=colour, fontsize=8)
    return ax


def plot_separation(
    scores: Any, mismatched: Any, cut: float | None = None, *, ax: "Axes | None" = None
) -> "Axes":
    """Draw how far the scores of given pairs lie from those of shuffled ones.

    Shuffled pairs are the easiest kind of noise: copies and near misses score higher.

    Args:
        scores: The given pairs' scores, such as a `FilterResult`'s.
        mismatched: The scores of pairs with their sides shuffled.
        cut: A score to mark with a line.
        ax: The matplotlib `Axes` to draw on. None makes a new figure.

    Returns:
        The `Axes`.

    Example:
        >>> from phsic_torch import plot_separation
        >>> plot_separation([2, 3, 4], [0, 1, 2], cut=1.5).figure.savefig("separation.png")
    """
    groups = [torch.as_tensor(group).numpy(force=True).ravel() for group in (scores, mismatched)]
    groups = [group[np.isfinite(group)] for group in groups]
    if not all(len(group) for group in groups):
        raise ValueError("there is nothing to plot: scores or mismatched holds no number")
    ax = axes_or_new(ax, 7, 3.5)
    # A few outliers would squeeze everything else into one bar, so they join the end bars.
    ends = np.quantile(np.concatenate(groups), [0.002, 0.998])
    edges = np.histogram_bin_edges(ends, int(np.clip(len(groups[0]) ** 0.5 * 2, 10, 60))).tolist()
    names = ("given pairs", "shuffled pairs")
    for group, name, colour in zip(groups, names, (POSITIVE, NEGATIVE), strict=True):
        ax.hist(group.clip(*ends), edges, density=True, alpha=0.55, color=colour, label=name)
    if cut is not None and np.isfinite(cut):
        passed = float((groups[1] >= cut).mean())
        caption = f"cut at {cut:.3g}: {passed:.0%} of shuffled pairs pass"
        ax.axvline(cut, color="black", label=caption)
    ax.set(xlabel="score", ylabel="density", ylim=(0, ax.get_ylim()[1] * 1.25))
    ax.legend(loc="upper center", frameon=True, framealpha=0.9, edgecolor="none")
    return ax


@torch.no_grad()
def plot_spectrum(
    model: Scorer, texts: Any, *, side: Side = "x", count: int = 8, ax: "Axes | None" = None
) -> "Axes":
    """Draw the strongest directions that a model has learnt, with the texts at either end of each.

    Args:
        model: A fitted `PHSIC` or `KernelPMI`.
        texts: The texts from which to pick the ends.
        side: Whether they are of "x" or of "y".
        count: How many directions to show.
        ax: The matplotlib `Axes` to draw on. None makes a new figure.

    Returns:
        The `Axes`.

    Example:
        >>> from phsic_torch import PHSIC, HashedNgrams, plot_spectrum
        >>> xs, ys = ["Tea?", "Coffee?", "Where?"], ["Yes, green.", "Yes, black.", "In Paris."]
        >>> model = PHSIC(HashedNgrams(256)).fit(xs, ys)
        >>> plot_spectrum(model, xs, count=2).figure.savefig("spectrum.png")
    """
    one_of("side", side, ("x", "y"))
    if not isinstance(model, Scorer):
        raise TypeError(f"model must be a PHSIC or a KernelPMI, got {type(model).__name__}")
    form = model.fitted().form
    values = form.as_column(texts, side)
    name, strengths, coordinates = _spectrum(form)
    strengths = strengths[: whole_number("count", count)]
    vectors, usable = form.column_vectors(values, side, Tally())
    if not usable.any():
        raise ValueError("there is nothing to plot: texts holds no scorable text")
    positions = vectors[usable].double() @ coordinates[:, : len(strengths)]
    shown = values.listed()
    ends = [
        [f"{sign} {label(shown[row], 70)}" for row in usable.nonzero()[rows, 0].tolist()]
        for sign, rows in [("+", positions.argmax(dim=0)), ("−", positions.argmin(dim=0))]
    ]
    labels = [f"{high}\n{low}" for high, low in zip(*ends, strict=True)]
    ax = axes_or_new(ax, 9, 0.9 + 0.5 * len(labels))
    ax.barh(range(len(labels)), strengths.tolist(), color=POSITIVE)
    ax.set_yticks(
        range(len(labels)), labels, ma="left", fontsize=9, **text_style(ends[0] + ends[1])
    )
    ax.yaxis.tick_right()
    ax.set(xlabel=name, ylabel="directions, strongest first", ylim=(len(labels) - 0.5, -0.5))
    ax.grid(axis="x", color=NEUTRAL, alpha=0.3)
    return ax


def _spectrum(form: Form) -> tuple[str, Tensor, Tensor]:
    """What the strengths are, their values, and the matrix from a side's vectors to directions."""
    if form.gains is not None:
        shape = form.width, len(form.gains)
        identity = torch.eye(*shape, dtype=torch.float64, device=form.gains.device)
        return "canonical correlation", form.correlations, identity
    covariance = next(matrix for matrix in form.matrices.values() if matrix is not None)
    _, strengths, right = torch.linalg.svd(covariance, full_matrices=False)
    return "singular value of the covariance", strengths, right.T
