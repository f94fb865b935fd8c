"""Plots of a streaming count."""

import itertools
import math
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

from phsic_kernels.checks import whole_number
from phsic_streaming.queries import Associate, WordPair
from phsic_streaming.word_table import Word
from phsic_torch.counting.streaming_pmi import StreamingPMI
from phsic_torch.errors import import_extra
from phsic_torch.plots.canvas import NEGATIVE, POSITIVE, axes_or_new, label, text_style

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_DIRECTIONS = {POSITIVE: "more often than chance", NEGATIVE: "less often than chance"}
_SECOND = "#e08214"
_RING_COLOURS = ("#fdd49e", "#d1e5f0", "white")
_RING_NAMES = ("given", "an associate", "further out")
_BRANCHES = 5
_Link = tuple[Word, Associate | WordPair]


def plot_associates(counts: StreamingPMI, word: str | int, *, ax: "Axes | None" = None) -> "Axes":
    """Draw a word's best associates as bars, each with the number of times it was seen.

    A red bar is a word that it avoids: the two meet less often than chance.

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
        raise _no_associates(word)
    ax = axes_or_new(ax, 7, 1.1 + 0.3 * len(rows))
    colours = [NEGATIVE if row.avoids else POSITIVE for row in rows]
    bars = ax.barh(range(len(rows)), [row.score for row in rows], color=colours)
    ax.bar_label(bars, [f"{row.count:,}×" for row in rows], padding=3, fontsize=8)
    _frame_bars(ax, counts, word, [row.y for row in rows])
    if NEGATIVE in colours:
        shown = {name: bars[colours.index(c)] for c, name in _DIRECTIONS.items() if c in colours}
        ax.legend(shown.values(), shown, fontsize=8, loc="lower right")
    return ax


def plot_comparison(
    first: StreamingPMI,
    second: StreamingPMI,
    word: str | int,
    *,
    names: tuple[str, str] = ("first", "second"),
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw a word's associates in two counts as pairs of bars, in the order of `compare`.

    Args:
        first: A `StreamingPMI`.
        second: Another, listed by the same measure.
        word: The word whose lists to compare. It must have associates in at least one.
        names: What the legend calls the two counts.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The matplotlib axes that were drawn on.

    Example:
        >>> from phsic_torch import StreamingPMI, plot_comparison
        >>> old = StreamingPMI(min_count=1).update(["cold", "hot"], ["rain", "tea"])
        >>> new = StreamingPMI(min_count=1).update(["cold", "hot"], ["war", "tea"])
        >>> plot_comparison(old, new, "cold", names=("1850", "1950")).get_title()
        'associates of cold'
    """
    if isinstance(names, str) or len(names) != 2:
        raise ValueError(f"names must be two texts, one for each count, got {names!r}")
    rows = first.compare(second, word)
    if not rows:
        raise _no_associates(word)
    ax = axes_or_new(ax, 7, 1.4 + 0.36 * len(rows))
    ys, scores, other_scores, counts, other_counts = zip(*rows, strict=True)
    sides = (-0.2, POSITIVE, scores, counts), (0.2, _SECOND, other_scores, other_counts)
    handles = []
    for shift, colour, values, seen in sides:
        bars = ax.barh(np.arange(len(rows)) + shift, np.nan_to_num(values), 0.4, color=colour)
        texts = [f"{count:,}×" if count else "never" for count in seen]
        ax.bar_label(bars, texts, padding=3, fontsize=7, color=colour)
        handles.append(bars)
    _frame_bars(ax, first, word, ys, pad=22)
    _legend(ax, handles, [label(name, 30) for name in names], "lower center", 1)
    return ax


def _frame_bars(ax: "Axes", counts: StreamingPMI, word: Word, ys: Any, pad: Any = None) -> None:
    labels, title = [label(y, 30) for y in ys], f"associates of {label(word, 40)}"
    ax.set_yticks(range(len(labels)), labels, **text_style(labels))
    ax.set_title(title, pad=pad, **text_style([title]))
    ax.axvline(0, color="black", linewidth=0.8)
    ax.margins(x=0.12)
    ax.set(xlabel=counts.summary()["measure"], ylim=(len(labels) - 0.4, -0.6))


def plot_network(
    counts: StreamingPMI,
    k: int = 30,
    *,
    words: Iterable[str | int] | str | int | None = None,
    depth: int = 2,
    title: str | None = None,
    ax: "Axes | None" = None,
) -> "Axes":
    """Draw words as a graph that grows outwards from given ones, or else draw the best pairs.

    A thicker line is a stronger score, and a red one joins words that avoid each other.

    Args:
        counts: A `StreamingPMI` that has counted some pairs.
        k: The most pairs to draw. Those of a word with itself are left out.
        words: A word or several to start from. Each is joined to the best of its list, and those
            to the best of theirs.
        depth: How many such steps to take from `words`.
        title: The title. By default it says what is drawn.
        ax: The matplotlib axes to draw on. By default a new figure is made.

    Returns:
        The matplotlib axes that were drawn on.

    Example:
        >>> from phsic_torch import StreamingPMI, plot_network
        >>> counts = StreamingPMI(min_count=1).update_documents(["hot tea time", "wet rain"], 1)
        >>> sorted(text.get_text() for text in plot_network(counts, words="hot").texts)
        ['hot', 'tea', 'time']
    """
    networkx = import_extra("networkx", "plot")
    rings: dict[Word, int] = {}
    if words is None:
        links: list[_Link] = [(pair.x, pair) for pair in counts.best_pairs(k) if pair.x != pair.y]
        subject = f"the {len(links)} best pairs"
    else:
        given = [words] if isinstance(words, str) or not isinstance(words, Iterable) else [*words]
        links, rings = _grown(counts, given, whole_number("k", k, 1), depth)
        subject = "around " + label(", ".join(map(str, given)), 60)
    if not links:
        raise ValueError("there is nothing to plot: no pair of two words reaches min_count")
    graph = networkx.Graph([(x, row.y) for x, row in links])
    places, (width, height) = _layout(networkx, graph)
    ax = axes_or_new(ax, max(width, 6), height + 1)
    scores = [row.score for _, row in links if math.isfinite(row.score)] or [0.0]
    least, most = min(scores), max(scores)

    def stroke(score: float, avoids: bool = False) -> dict[str, Any]:
        thickness = float(np.interp(score, [least, most], [0.8, 4])) if least < most else 2
        return {"color": NEGATIVE if avoids else POSITIVE, "linewidth": thickness, "alpha": 0.6}

    for x, row in links:
        ax.plot(*np.transpose([places[x], places[row.y]]), **stroke(row.score, row.avoids))
    labels = {word: label(word, 20) for word in graph}
    style: dict[str, Any] = text_style(labels.values()) | {"ha": "center", "va": "center"}
    for word, text in labels.items():
        fill = _RING_COLOURS[min(rings.get(word, 2), 2)]
        box = {"boxstyle": "round", "facecolor": fill, "edgecolor": "lightgrey"}
        ax.text(places[word][0], places[word][1], text, bbox=box, fontsize=9, **style)

    line_of = import_extra("matplotlib.lines", "plot").Line2D
    patch_of = import_extra("matplotlib.patches", "plot").Patch
    measure = counts.summary()["measure"]
    ends = {f"{measure} {end:,.{2 * (abs(end) < 100)}f}": end for end in (least, most)}
    key = {name: line_of([], [], **stroke(end)) for name, end in ends.items()}
    if any(row.avoids for _, row in links):
        key[_DIRECTIONS[NEGATIVE]] = line_of([], [], color=NEGATIVE, linewidth=2, alpha=0.6)
    for ring in sorted({min(ring, 2) for ring in rings.values()}):
        key[_RING_NAMES[ring]] = patch_of(facecolor=_RING_COLOURS[ring], edgecolor="lightgrey")
    _legend(ax, list(key.values()), list(key), "upper center", 0)
    title = subject if title is None else title
    ax.set_title(title, **text_style([title]))
    ax.set(xlim=(0, width), ylim=(height, 0))
    ax.set_axis_off()
    return ax


def _grown(
    counts: StreamingPMI, words: list[Any], k: int, depth: int
) -> tuple[list[_Link], dict[Word, int]]:
    """Up to k links outwards from the words, and each word's number of steps from them."""
    depth = whole_number("depth", depth, 1, 10)
    for word in words:
        if not counts.top(word):
            raise _no_associates(word)
    stream = counts.ledger.stream
    frontier = stream.vocabulary.words.at(list(map(stream.id_of, words)))
    rings = dict.fromkeys(frontier, 0)
    links: dict[frozenset[Word], _Link] = {}
    for ring in range(1, depth + 1):
        # Each step gets twice the links of the one before.
        steps_left = depth - ring + 1
        quota = len(links) + max(math.ceil((k - len(links)) / (2**steps_left - 1)), len(words))
        lists = [[(x, row) for row in counts.top(x)] for x in frontier]
        if ring == 1:  # the given words take turns
            offers = list(filter(None, itertools.chain(*itertools.zip_longest(*lists))))
        else:  # a rare word's list soon runs into function words, so the strongest go first
            offers = [link for offered in lists for link in offered[:_BRANCHES]]
            offers.sort(key=lambda link: -link[1].score)
        for x, row in offers:
            if len(links) < min(quota, k) and x != row.y:
                links.setdefault(frozenset((x, row.y)), (x, row))
                rings.setdefault(row.y, ring)
        frontier = [word for word, steps in rings.items() if steps == ring]
    return list(links.values()), rings


def _no_associates(word: object) -> ValueError:
    return ValueError(
        f"{word!r} has no associates: it is unknown, or its pairs are under min_count"
    )


def _legend(ax: "Axes", handles: list[Any], names: list[str], side: Any, height: float) -> None:
    """One row, just above or below the axes."""
    place: dict[str, Any] = {"loc": side, "bbox_to_anchor": (0.5, height), "borderaxespad": 0}
    legend = ax.legend(handles, names, ncols=len(names), frameon=False, fontsize=8, **place)
    style = text_style(names)
    for text in legend.get_texts():
        text.set(**style)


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
