"""A count: search for a word, see its associates, and go on from one of them."""

from functools import partial
from typing import Any

import altair as alt
import numpy as np
import torch

from phsic_streaming.counts import StreamCounts
from phsic_streaming.keys import select, split
from phsic_streaming.lists import best_per_word
from phsic_streaming.measures import UnsavedMeasure
from phsic_torch.counting.streaming_pmi import StreamingPMI
from phsic_torch.plots.canvas import NEGATIVE, POSITIVE, label
from phsic_torch.plots.explorer.parts import GREY, MOST_BYTES, Rows, dataset, framed, size, text

_MEASURES = "pmi", "log-dice", "t-score", "signed-log-likelihood"
_MOST_WORDS, _BEST, _MATCHES, _SIDE = 50_000, 12, 17, 340


def word_chart(counts: StreamingPMI) -> Any:
    with counts.ledger.reading(checked=True) as stream:
        own = stream.settings.measure
        measures: dict[str, Any] = {own if isinstance(own, str) else "own function": own}
        if not stream.candidates:  # which were chosen by one measure, and suit no other
            measures = {} if isinstance(own, UnsavedMeasure) else measures
            measures |= {name: name for name in _MEASURES}
        rows, words = _word_rows(stream, list(measures.values()))
        least = stream.settings.min_count
    return framed(
        _drawn(rows, list(measures)),
        "Words and their associates",
        "Search for a word, or click one. Red ones meet it less often than chance would have it.",
        f"Each word has its {_BEST} strongest associates by each measure, of those seen with it "
        f"at least {least:,} times.",
        f"Cut to the {len(rows):,} most frequent of {words:,} words." * (len(rows) < words),
    )


def _word_rows(stream: StreamCounts, measures: list[Any]) -> tuple[Rows, int]:
    """A row of lists for each word that there is room for, and how many words have associates."""
    places = stream.word_totals().argsort(descending=True, stable=True).argsort()
    has_list = torch.zeros_like(places, dtype=torch.bool)

    def frequent_pairs() -> Any:
        least = stream.settings.min_count
        for chunk in stream.listed_pairs() if stream.candidates else stream.stored_pairs(least):
            has_list[xs := split(chunk[0])[0]] = True
            yield select(chunk, places[xs] < _MOST_WORDS)

    scorers = [partial(stream.score, measure=measure) for measure in measures]
    lists = [best_per_word(frequent_pairs(), each, _BEST, stream.device).keys for each in scorers]
    if not len(keys := torch.unique(torch.cat(lists))):
        raise ValueError("there is nothing to explore: no pair reaches min_count")
    keys = keys[places[split(keys)[0]].argsort(stable=True)]
    joint, (xs, ys) = stream.joint(keys), (side.numpy(force=True) for side in split(keys))
    numbers = {f"m{at}": each(keys, joint).numpy(force=True) for at, each in enumerate(scorers)}
    pmi = stream.score(keys, joint, "pmi").numpy(force=True)
    seen, rows, room = joint.numpy(force=True), [], MOST_BYTES
    for span in np.split(np.arange(len(xs)), np.flatnonzero(np.diff(xs)) + 1):
        x, *others = stream.vocabulary.words.at([xs[span[0]], *ys[span]])
        row: dict[str, Any] = {"word": label(x, 200), "ys": [label(y, 200) for y in others]}
        row["count"] = (seen[span] * np.where(pmi[span] < 0, -1, 1)).tolist()  # - if avoided
        row |= {name: list(map(_short, scores[span])) for name, scores in numbers.items()}
        if (room := room - size(row)) < 0:
            break
        rows.append(((pmi[span] * np.log1p(seen[span])).max(), row))
    # The words with the most telling associates are offered first.
    return [row for _, row in sorted(rows, key=lambda each: -each[0])], int(has_list.sum())


def _short(score: float) -> float | None:
    return float(f"{score:.4g}") if np.isfinite(score) else None


def _drawn(rows: Rows, measures: list[str]) -> Any:
    fields = [f"m{at}" for at in range(len(measures))]
    menu = alt.binding_select(options=list(range(len(measures))), labels=measures, name="Measure ")
    measure = alt.param("measure", 0, bind=menu)
    click = "click[event.item && event.item.datum && event.item.datum.word]"
    box = alt.binding(input="search", name="Word ")
    pick = alt.selection_point("pick", fields=["word"], bind=box, on=click, clear=False)
    typed = alt.param("typed", expr="isValid(pick.word) ? trim(pick.word[0]) : ''")
    place = "indexof(lower(datum.word), lower(typed))"
    whole = "datum.word === typed ? 0 : lower(datum.word) === lower(typed) ? 1"
    every = alt.Chart(dataset(rows)).transform_window(offered="row_number()")
    matches = (
        every.transform_filter(f"{place} >= 0")
        .transform_calculate(fit=f"{whole} : {place} == 0 ? 2 : 3")
        .transform_window(match="row_number()", sort=[{"field": "fit"}, {"field": "offered"}])
        .transform_filter(f"datum.match <= {_MATCHES}")
    )
    weight = "=datum.match == 1 ? 'bold' : 'normal'"
    link = {"cursor": "pointer", "limit": 105}
    offered = text(matches, "datum.word", x=0, y="=datum.match * 20 - 6", fontWeight=weight, **link)
    nearest = every.transform_calculate(place=place).transform_aggregate(place="max(place)")
    missing = nearest.transform_filter("datum.place < 0")
    offers = offered.add_params(pick) + text(missing, "'No list for it'", x=0, y=14)
    by_score = [alt.SortField("score", "descending"), alt.SortField("together", "descending")]
    associates = (
        matches.transform_filter("datum.match == 1")
        .transform_flatten(["ys", "count", *fields])
        .transform_calculate(of="datum.word", score="datum['m' + measure]")
        .transform_calculate(word="datum.ys", together="abs(datum.count)")
        .transform_filter("isValid(datum.score)")
        .transform_window(rank="row_number()", sort=by_score)
        .encode(tooltip=["word:N", "score:Q", alt.Tooltip("together:Q", format=",")])
    )
    colour = alt.expr(f"datum.count < 0 ? '{NEGATIVE}' : '{POSITIVE}'")
    strength = alt.Axis(title="strength", tickCount=6)
    best = associates.transform_filter(f"datum.rank <= {_BEST}")
    ranked = best.encode(y=alt.Y("rank:O", axis=None).scale(domain=list(range(1, _BEST + 1))))
    bars = alt.layer(
        ranked.mark_bar(color=colour, cursor="pointer").encode(x=alt.X("score:Q", axis=strength)),
        text(ranked, "datum.word", x=-6, align="right", fontSize=13, **link),
        text(ranked, "format(datum.together, ',') + '×'", x=166, color=GREY),
        text(best.transform_filter("datum.rank == 1"), "datum.of", x=0, y=-14, **_HEADING),
    )
    return alt.hconcat(
        offers.properties(width=100, height=_SIDE),
        bars.properties(width=160, height=_SIDE),
        _scatter(associates, strength, colour).properties(width=_SIDE, height=_SIDE),
        bounds="flush",  # so that nothing moves when the words change
        spacing=120,
    ).add_params(measure, typed)


_HEADING: dict[str, Any] = {"fontSize": 17, "fontWeight": "bold", "limit": 220}


def _scatter(associates: Any, strength: Any, colour: Any) -> Any:
    """Strength against frequency. Names sit on lines, where there is room before the next dot."""
    often = alt.X("together:Q", title="times together").scale(type="log", nice=False, padding=10)
    placed = associates.encode(x=often.axis(tickCount=4, grid=False))
    scale = alt.Scale(zero=False, nice=False, padding=12)
    named = (
        placed.transform_joinaggregate(
            low="min(score)", high="max(score)", few="min(together)", many="max(together)"
        )
        .transform_calculate(step="(datum.high - datum.low) / 24 || 1")
        .transform_calculate(line="round((datum.score - datum.low) / datum.step)")
        .transform_calculate(level="datum.low + datum.line * datum.step")
        .transform_window(next="lead(together)", groupby=["line"], sort=[{"field": "together"}])
        .transform_filter(
            f"!datum.next || log(datum.next / datum.together) * {_SIDE} > "
            "log(datum.many / datum.few) * (20 + 8 * length(datum.word))"
        )
    )
    dots = placed.mark_circle(size=60, color=colour, cursor="pointer")
    return alt.layer(
        dots.encode(y=alt.Y("score:Q", axis=strength, scale=scale)),
        text(named, "datum.word", dx=7, limit=80, cursor="pointer").encode(y="level:Q"),
    )
