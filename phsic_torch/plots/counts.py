"""Plots of a streaming count."""

from typing import TYPE_CHECKING, Any

import numpy as np

from phsic_torch.counting.streaming_pmi import StreamingPMI
from phsic_torch.errors import import_extra
from phsic_torch.plots.canvas import NEGATIVE, POSITIVE, axes_or_new, label, text_style

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def plot_associates(counts: StreamingPMI, word: str | int, *, ax: "Axes | None" = None) -> "Axes":
    """Draw a word's best associates as bars, each with the number of times it was seen.

    Args:
        counts: A `StreamingPMI` that has counted some pairs.
        word: The word whose list to draw: a string or an integer id. It must have associates.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The matplotlib axes that were drawn on.

    Example:
        >>> from phsic_torch import StreamingPMI, plot_associates
        >>> counts = StreamingPMI(min_count=1).update_documents(["hot tea", "wet rain"], 1)
        >>> plot_associates(counts, "hot").get_title()
        'associates of hot'
    """
    rows = counts.top(word)
    if not rows:
        raise ValueError(
            f"{word!r} has no associates: it is unknown, or its pairs are under min_count"
        )
    ax = axes_or_new(ax, 7, 1.1 + 0.3 * len(rows))
    labels, title = [label(row.y, 30) for row in rows], f"associates of {label(word, 40)}"
    colours = [POSITIVE if row.score >= 0 else NEGATIVE for row in rows]
    bars = ax.barh(range(len(rows)), [row.score for row in rows], color=colours)
    ax.bar_label(bars, [f"{row.count:,}×" for row in rows], padding=3, fontsize=8)
    ax.set_yticks(range(len(rows)), labels, **text_style(labels))
    ax.set_title(title, **text_style([title]))
    ax.axvline(0, color="black", linewidth=0.8)
    ax.margins(x=0.12)
    ax.set(xlabel=counts._summary()["measure"], ylim=(len(rows) - 0.4, -0.6))
    return ax


def plot_network(counts: StreamingPMI, k: int = 30, *, ax: "Axes | None" = None) -> "Axes":
    """Draw the best pairs as a graph of words. A thicker line is a stronger score; red is negative.

    Args:
        counts: A `StreamingPMI` that has counted some pairs.
        k: How many of the best pairs to draw. Those of a word with itself are left out.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The matplotlib axes that were drawn on.

    Example:
        >>> from phsic_torch import StreamingPMI, plot_network
        >>> counts = StreamingPMI(min_count=1).update_documents(["hot tea", "wet rain"], 1)
        >>> sorted(text.get_text() for text in plot_network(counts).texts)
        ['hot', 'rain', 'tea', 'wet']
    """
    networkx = import_extra("networkx", "plot")
    pairs = [pair for pair in counts.best_pairs(k) if pair.x != pair.y]
    if not pairs:
        raise ValueError("there is nothing to plot: no pair of two words reaches min_count")
    graph = networkx.Graph([(pair.x, pair.y) for pair in pairs])
    places, (width, height) = _layout(networkx, graph)
    ax = axes_or_new(ax, max(width, 4), max(height, 2))
    strongest = max(abs(pair.score) for pair in pairs) or 1.0
    for pair in pairs:
        colour, thickness = POSITIVE if pair.score >= 0 else NEGATIVE, abs(pair.score) / strongest
        line = np.transpose([places[pair.x], places[pair.y]])
        ax.plot(*line, color=colour, linewidth=0.5 + 3 * thickness, alpha=0.6)
    labels = {word: label(word, 16) for word in graph}
    style: dict[str, Any] = text_style(labels.values()) | {
        "ha": "center",
        "va": "center",
        "fontsize": 9,
    }
    for word, text in labels.items():
        box = {"boxstyle": "round", "facecolor": "white", "edgecolor": "lightgrey"}
        ax.text(places[word][0], places[word][1], text, bbox=box, **style)
    ax.set(xlim=(0, width), ylim=(height, 0))
    ax.set_axis_off()
    return ax


def _layout(networkx: Any, graph: Any) -> tuple[dict[Any, Any], tuple[float, float]]:
    """Places in inches. Each connected group gets a box of its own, and the boxes fill rows."""
    places = {}
    left = top = bottom = right = 0.0
    for group in sorted(networkx.connected_components(graph), key=len, reverse=True):
        words = [word for word in graph if word in group]
        side = len(words) ** 0.6
        box = np.array([1.4, 1.1] if len(words) == 2 else [1.5 * side, 0.9 * side])
        if left and left + box[0] > 10:
            left, top = 0.0, bottom
        if len(words) == 2:
            local = dict(zip(words, np.array([[0, -1], [0, 1]]), strict=True))
        else:
            local = networkx.kamada_kawai_layout(graph.subgraph(words))
        for word, point in local.items():
            places[word] = np.array([left, top]) + box / 2 + point * (box / 2 - [0.6, 0.28])
        left, bottom = left + box[0], max(bottom, top + box[1])
        right = max(right, left)
    return places, (right, bottom)
