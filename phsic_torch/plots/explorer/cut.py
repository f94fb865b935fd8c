"""A filter's result: drag the cut, and read the pairs on either side of it."""

import math
from typing import Any

import altair as alt
import numpy as np
import pyarrow as pa

from phsic_torch.filter import FilterResult
from phsic_torch.plots.canvas import NEGATIVE, POSITIVE
from phsic_torch.plots.explorer import parts
from phsic_torch.plots.explorer.parts import GREY, LISTED, Rows, dataset, text

_STEPS, _NEAR = 80, LISTED // 2


def cut_chart(result: FilterResult) -> Any:
    scores, kept, reasons = result.scores.numpy(), result.kept.numpy(), result.reasons
    if not np.isfinite(scores).any():
        raise ValueError(f"there is nothing to explore: no {result.unit} has a score")
    coded = pa.array(reasons, pa.string()).fill_null("kept").dictionary_encode()
    kinds = np.array([name.split(" in ")[0] for name in coded.dictionary.to_pylist()])
    faults = sorted(set(kinds.tolist()) - {"kept", "low score", "length"})
    of_fault = [np.flatnonzero((kinds == name)[coded.indices.to_numpy()]) for name in faults]
    is_sound = ~np.isin(kinds, faults)[coded.indices.to_numpy()]
    sound = np.flatnonzero(is_sound)
    sound = sound[np.lexsort((~kept[sound], -scores[sound]))]  # any cut keeps the first of these
    steps, own = _steps(scores, is_sound, result.cut)
    steps[own]["kept"] = int(kept.sum())  # a share to keep may part equal scores

    near = np.add.outer([step["kept"] for step in steps], np.arange(-_NEAR, _NEAR))
    listed = [(0, at, sound[at]) for at in np.unique(near[(near >= 0) & (near < len(sound))])]
    for group, rows in enumerate(of_fault, 1):
        evenly = np.unique(np.linspace(0, len(rows) - 1, LISTED).round().astype(int))
        listed += [(group, at, row) for at, row in enumerate(rows[evenly])]
    pairs, note = parts.with_texts(
        [
            {"group": group, "place": int(at), "row": int(row), "shown": f"{scores[row]:.4g}"}
            | {"reason": reasons[row] or "low score"}
            for group, at, row in listed
        ],
        *result.texts([int(row) for *_, row in listed]),
    )
    groups = ["near the cut"]
    groups += [f"{name} ({len(rows):,})" for name, rows in zip(faults, of_fault, strict=True)]
    return parts.framed(
        _drawn(steps, own, pairs, groups, len(scores), result.unit),
        "Where to cut",
        "Drag the cut, or double-click to put it back. Grey ones have a fault, and go whatever "
        "the cut is.",
        f"The counts are of all {result.unit}s. The texts are a sample: those next to each cut, "
        f"and up to {LISTED} with each fault. {note}",
    )


def _steps(scores: Any, is_sound: Any, cut: float) -> tuple[Rows, int]:
    """Each cut on offer, with the bar to its right, and which is the filter's own."""
    finite = scores[np.isfinite(scores)].astype(float)
    low, high = np.quantile(finite, [0.002, 0.998])  # outliers join the end bars
    cut = min(cut, finite.max() + max(high - low, 1e-3) / _STEPS)  # past all, if none is kept
    low, high = min(low, cut), max(high, cut)
    width = (high - low) / _STEPS or 0.01
    own = math.ceil((cut - low) / width)
    starts = cut + width * np.arange(-own, math.floor((high - cut) / width) + 1)
    cuts = starts.round(1 - math.floor(math.log10(width)))
    cuts[0] = min(cuts[0], finite.min())
    cuts[own] = cut
    bars = (np.searchsorted(cuts.astype(scores.dtype), scores, "right") - 1).clip(0)
    sound, scored = (
        np.bincount(bars[on], minlength=len(cuts)) for on in (is_sound, ~np.isnan(scores))
    )
    fields = {"step": np.arange(len(cuts)), "start": starts, "end": starts + width, "cut": cuts}
    fields |= {"sound": sound, "scored": scored, "kept": sound[::-1].cumsum()[::-1]}
    return pa.table(fields).to_pylist(), own


def _drawn(steps: Rows, own: int, pairs: Any, groups: list[str], total: int, unit: str) -> Any:
    moves = "pointerdown, [pointerdown, window:pointerup] > pointermove"
    drag = alt.selection_point("drag", fields=["step"], on=moves, toggle=False, nearest=True)
    menu = alt.binding_select(options=list(range(len(groups))), labels=groups, name="Read those ")
    params = [
        alt.param("step", expr=f"isValid(drag.step) ? drag.step[0] : {own}"),
        alt.param("kept", expr=f"{[step['kept'] for step in steps]}[step]"),
        alt.param("group", 0, bind=menu),
    ]
    across = (
        alt.X("start:Q", title="score").scale(nice=False, zero=False).axis(grid=False, tickCount=8)
    )
    bars = alt.Chart(dataset(steps)).encode(x=across)
    at_cut = bars.transform_filter("datum.step == step")
    verdict = alt.expr(f"datum.step >= step ? '{POSITIVE}' : '{NEGATIVE}'")
    tally = (
        f"'Cut at ' + format(datum.cut, '.6~g') + ': keeps ' + format(kept, ',') + "
        f"' of {total:,} {unit}s (' + format(kept / {total}, '.1%') + ')'"
    )
    height = alt.Y("scored:Q", title=f"{unit}s").scale(type="sqrt").axis(tickCount=6)
    up = {"x2": "end:Q", "y2": alt.datum(0)}
    histogram = alt.layer(
        bars.mark_rect(color="#c4c4c4").encode(y=height, **up),
        bars.mark_rect(color=verdict).encode(y="sound:Q", **up),
        at_cut.mark_rule(strokeWidth=2),
        text(at_cut, "'◀ ▶'", y=-6, align="center"),
        text(at_cut, tally, y=-26, fontSize=14, fontWeight="bold").encode(x=alt.value(0)),
        bars.mark_rule(opacity=0, cursor="ew-resize").add_params(drag),
    )
    pointed, is_kept = parts.pointer(), "!group && datum.place < kept"
    listed = (
        alt.Chart(pairs)
        .transform_calculate(line=f"group ? datum.place : kept + {_NEAR - 1} - datum.place")
        .transform_filter(f"datum.group == group && inrange(datum.line, [0, {LISTED - 1}])")
    )
    colour = f"group ? '{GREY}' : {is_kept} ? '{POSITIVE}' : '{NEGATIVE}'"
    words = f"{is_kept} ? 'kept' : datum.reason"
    chart = parts.with_reading(histogram, alt.Chart(pairs), listed, pointed, words, colour)
    return chart.add_params(*params)
