"""What the charts share: their data, their frame, and a list of pairs to read.

Users' text enters a chart only as the values of `dataset`: never as a name, a key or code.
"""

import json
from typing import Any

import altair as alt

from phsic_torch.plots.canvas import label
from phsic_torch.results import cell_text

Rows = list[dict[str, Any]]

MOST_BYTES = 3_900_000  # the page's scripts take another 900,000
LISTED, GREY = 10, "#666666"
_WIDTH, _HEIGHT, _PANE, _ROW, _TEXT_COLUMNS = 880, 350, 360, 36, 520


def _packed(value: Any) -> str:
    """Altair pastes its data into a script as it is, where "</script>" would end it."""
    return json.dumps(value, ensure_ascii=False, separators=(",", ":")).replace("<", r"\u003c")


def size(value: Any) -> int:
    """The bytes that it takes in a page."""
    return len(json.dumps(_packed(value)))


def dataset(rows: Rows) -> Any:
    return alt.InlineData(values=_packed(rows), format=alt.JsonDataFormat(type="json"))


def text(chart: Any, expression: str, **style: Any) -> Any:
    """A text for each row. Keywords that are strings with a leading "=" are expressions."""
    style = {k: alt.expr(v[1:]) if str(v)[0] == "=" else v for k, v in style.items()}
    return chart.mark_text(**{"align": "left", "text": alt.expr(expression)} | style)


def framed(chart: Any, title: str, *notes: str) -> Any:
    # The other actions show the data elsewhere, and one sends it to a website.
    actions = {"export": True, "source": False, "compiled": False, "editor": False}
    heading = alt.Title(title, subtitle=[note for note in notes if note], anchor="start", offset=16)
    return (
        chart.properties(title=heading, usermeta={"embedOptions": {"actions": actions}})
        .configure_title(fontSize=17, subtitleFontSize=12, subtitleColor=GREY, subtitlePadding=6)
        .configure_axis(titleFontWeight="normal", titleFontSize=12, gridColor="#eeeeee")
        .configure_legend(titleFontWeight="normal", titleFontSize=12, labelFontSize=12)
        .configure_text(fontSize=12)
        .configure_view(stroke=None)
    )


def with_texts(rows: Rows, xs: list[Any], ys: list[Any]) -> tuple[Any, str]:
    """The rows with their texts, as long as there is room for, and a note if any was cut."""
    sides, columns = [list(map(_as_text, side)) for side in (xs, ys)], _TEXT_COLUMNS
    while True:
        cut = [[label(each[: columns + 1], columns) for each in side] for side in sides]
        full = [row | {"x": x, "y": y} for row, x, y in zip(rows, *cut, strict=True)]
        if size(full) < MOST_BYTES:
            return dataset(full), "" if cut == sides else "Long texts are cut, and end in “…”."
        columns //= 2


def _as_text(value: Any) -> str:
    if isinstance(value, list) and value and isinstance(value[-1], str):
        value = value[-1]  # of a context, its last turn
    if isinstance(value, list):
        return ", ".join(map(cell_text, value[:_TEXT_COLUMNS]))
    return "" if value is None else cell_text(value)


def pointer() -> Any:
    """The pair that was last pointed at."""
    over = "pointerover[event.item && event.item.datum && isValid(event.item.datum.row)]"
    return alt.selection_point("pointed", fields=["row"], on=over, clear=False, empty=False)


def with_reading(plot: Any, pairs: Any, listed: Any, pointed: Any, *verdict: str) -> Any:
    """A plot with the pair that is pointed at beside it, and a list of pairs below.

    Args:
        plot: The chart at the top left.
        pairs: A chart of all the pairs.
        listed: Of those to list, by their field `line`, from 0.
        pointed: What `pointer` gave.
        *verdict: Expressions for the words under a score, and for their colour.
    """
    top, (words, colour) = f"=datum.line * {_ROW} + ", verdict
    shade = alt.when(pointed).then(alt.value("#e8eef6")).otherwise(alt.value("white"))
    band = listed.mark_rect(x=0, x2=_WIDTH, y=alt.expr(top[1:] + "18"), height=_ROW)
    rows = alt.layer(
        band.encode(color=shade).add_params(pointed),
        text(listed, "datum.shown", x=4, y=top + "11", color="=" + colour, fontWeight="bold"),
        text(listed, words, x=4, y=top + "26", color="=" + colour, limit=140),
        text(listed, "datum.x", x=150, y=top + "11", limit=_WIDTH - 150, color=GREY),
        text(listed, "datum.y", x=150, y=top + "26", limit=_WIDTH - 150),
    ).properties(width=_WIDTH, height=_ROW * LISTED)
    one = pairs.transform_filter(pointed).transform_calculate(xs=_wrapped("x"), ys=_wrapped("y"))
    none = alt.Chart(dataset([{}])).transform_filter("!isValid(pointed.row)")
    style = {"x": 10, "baseline": "top", "lineHeight": 14, "limit": _PANE - 12}
    pane = alt.layer(
        text(none, "'Point at a pair to read it here.'", y=10, color=GREY, **style),
        text(one, "'Row ' + datum.row + ', score ' + datum.shown", y=10, fontWeight=700, **style),
        text(one, "datum.xs", y=30, color=GREY, **style),
        text(one, "datum.ys", y="=36 + 14 * length(datum.xs)", **style),
    ).properties(width=_PANE, height=_HEIGHT, view=alt.ViewBackground(fill="#f7f7f7"))
    return (plot.properties(width=_WIDTH - _PANE - 20, height=_HEIGHT - 36) | pane) & rows


def _wrapped(field: str) -> str:
    """Vega wraps no text, so this is an expression for its lines."""
    most = rf"(test(/[\u2e80-\ud7ff]/, datum.{field}) ? 28 : 54)"  # East Asian letters are wider
    line = rf"regexp('(.{{1,' + {most} + '}})(?: |$)|(.{{' + {most} + '}})', 'gu')"
    return rf"split(trim(replace(datum.{field}, {line}, '$1$2\n')), '\n')"
