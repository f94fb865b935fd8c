"""The associations of a table's columns, as a heat map."""

from typing import Any

import altair as alt
import numpy as np

from phsic_torch.plots.canvas import label
from phsic_torch.plots.explorer.parts import dataset, framed, text
from phsic_torch.tables.associations import Association

_MOST_COLUMNS = 60


def heat_map(found: list[Association]) -> Any:
    if not found:
        raise ValueError("there is nothing to explore: there are no associations")
    found = sorted(found, key=lambda row: -row.strength)
    every = list(dict.fromkeys(name for row in found for name in (row.y, row.x)))
    places = {name: at for at, name in enumerate(every[:_MOST_COLUMNS])}
    shown = [row for row in found if row.x in places and row.y in places]
    if len({row.y for row in found}) == 1:  # a target
        across, down = every[:1], list(places)[1:]
    else:
        shown += [row._replace(x=row.y, y=row.x) for row in shown]
        strengths = np.zeros((len(places), len(places)))
        for row in shown:
            strengths[places[row.x], places[row.y]] = row.strength
        across = down = [every[at] for at in _related_together(strengths)]
    cells = [
        row._asdict()
        | {"x": label(row.x, 40), "y": label(row.y, 40)}
        | {"down": down.index(row.x), "across": across.index(row.y)}
        for row in shown
    ]
    return framed(
        _drawn(cells, across, down),
        "Which columns go together",
        "Point at a cell for its figures. The q-value is the share of false finds to expect.",
        f"Cut to the {len(places)} most related of {len(every):,} columns."
        * (len(places) < len(every)),
    )


def _related_together(strengths: Any) -> list[int]:
    """Join the two groups with the highest mean strength, at their most related ends, to one."""
    groups = [[at] for at in range(len(strengths))]
    while len(groups) > 1:
        members = np.array([np.bincount(g, minlength=len(strengths)) / len(g) for g in groups])
        means = members @ strengths @ members.T - 2 * np.eye(len(groups))
        first, second = sorted(divmod(int(means.argmax()), len(groups)))
        a, b = groups[first], groups.pop(second)
        ways = [(left, right) for left in (a, a[::-1]) for right in (b, b[::-1])]
        left, right = max(ways, key=lambda way: strengths[way[0][-1], way[1][0]])
        groups[first] = left + right
    return groups[0]


def _drawn(cells: list[dict[str, Any]], across: list[str], down: list[str]) -> Any:
    side = int(np.clip(640 // len(down), 14, 32))
    levels = [1, 0.1, 0.05, 0.01, 0.001]
    names = ["nothing", *(f"q-values over {level}" for level in levels[1:])]
    menu = alt.binding_select(options=levels, labels=names, name="Hide ")
    over = alt.selection_point("over", fields=["down", "across"], on="pointerover", empty=False)
    figures = [
        alt.Tooltip(f"{name}:Q", format=".3~g") for name in ("strength", "p_value", "q_value")
    ]
    grid = alt.Chart(dataset(cells)).encode(
        x=alt.X("across:O", axis=None).scale(domain=list(range(len(across)))),
        y=alt.Y("down:O", axis=None).scale(domain=list(range(len(down)))),
        tooltip=["x:N", "y:N", *figures, alt.Tooltip("n:Q", format=",", title="rows")],
    )
    strong = grid.transform_filter("datum.q_value <= level")
    shade = alt.Color("strength:Q").scale(scheme="blues", domain=[0, 1])
    outline = alt.when(over).then(alt.value("black")).otherwise(alt.value("white"))
    ink = "=datum.strength > 0.55 ? 'white' : 'black'"
    figure = "replace(format(datum.strength, '.2f'), '0.', '.')" if side >= 24 else "''"
    top, left = (
        alt.Chart(
            dataset([{"at": side * (at + 0.5), "name": label(n, 40)} for at, n in enumerate(each)])
        )
        for each in (across, down)
    )
    return (
        alt.layer(
            grid.mark_rect(color="#f6f6f6", stroke="white"),
            strong.mark_rect().encode(color=shade, stroke=outline).add_params(over),
            text(strong, figure, align="center", fontSize=10, color=ink),
            text(
                top, "datum.name", x="=datum.at", y=-6, angle=300 if side >= 24 else 270, limit=170
            ),
            text(left, "datum.name", x=-6, y="=datum.at", align="right", limit=170),
        )
        .properties(width=side * len(across), height=side * len(down))
        .add_params(alt.param("level", 0.05, bind=menu))
    )
