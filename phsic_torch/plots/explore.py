"""`explore`: an interactive chart of whatever it is given."""

from typing import Any

import torch

from phsic_kernels.devices import in_plain_mode
from phsic_torch.counting.streaming_pmi import StreamingPMI
from phsic_torch.errors import import_extra
from phsic_torch.filter import FilterResult
from phsic_torch.tables.associations import Association


@in_plain_mode
@torch.no_grad()
def explore(subject: Any, xs: Any = None, ys: Any = None) -> Any:
    """Make a chart to search, drag and point at, which needs no server or kernel behind it.

    It holds at most 4 MB of data, and says under its title what it has left out.

    Args:
        subject: A `StreamingPMI`, to walk from word to word; a `FilterResult`, to drag its cut;
            the rows of `associations`, for a heat map; or a fitted scorer, for a map of pairs.
        xs: For a scorer, the texts or vectors, or the pairs, as its `score` takes them.
        ys: Their other side.

    Returns:
        An Altair chart. `chart.save("page.html", inline=True)` writes one that opens offline.

    Example:
        >>> from phsic_torch import StreamingPMI, explore
        >>> counts = StreamingPMI(min_count=1).update_documents(["hot tea", "wet rain"], 1)
        >>> explore(counts).save("words.html")
    """
    import_extra("altair", "explore")
    from phsic_torch.plots.explorer import columns, cut, pairs, words

    if isinstance(subject, StreamingPMI):
        draw: Any = words.word_chart
    elif isinstance(subject, FilterResult):
        draw = cut.cut_chart
    elif isinstance(subject, list) and all(isinstance(row, Association) for row in subject):
        draw = columns.heat_map
    elif hasattr(type(subject), "score"):
        if xs is None:
            raise TypeError("a scorer needs pairs to show: call explore(scorer, xs, ys)")
        return pairs.pair_map(subject, xs, ys)
    else:
        raise TypeError(
            "explore takes a StreamingPMI, the result of filter_pairs or of associations, "
            f"or a scorer with pairs. Got {type(subject).__name__}"
        )
    if xs is not None or ys is not None:
        raise TypeError(f"xs and ys go with a scorer, and not with a {type(subject).__name__}")
    return draw(subject)
