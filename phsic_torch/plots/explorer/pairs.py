"""A scorer's pairs: a map coloured by score, and a list with the worst first."""

from typing import Any

import altair as alt
import numpy as np
import torch
from torch import Tensor

from phsic_kernels.encoders.hashed import HashedNgrams
from phsic_torch.data.columns import Column
from phsic_torch.data.pairs import as_conversations, as_pairs
from phsic_torch.data.passes import Passes
from phsic_torch.judging.replies.scorer import ReplyScorer
from phsic_torch.plots.explorer import parts
from phsic_torch.plots.explorer.parts import LISTED
from phsic_torch.scoring.scorer import Scorer
from phsic_torch.scoring.space import SIDES, Tally

_MOST_PAIRS, _WORST = 3000, 500
_NEIGHBOURS, _ROUNDS = 10, 200


def pair_map(model: Any, xs: Any, ys: Any) -> Any:
    pairs = (as_conversations if isinstance(model, ReplyScorer) else as_pairs)(xs, ys).rereadable()
    scores = model.score(pairs).numpy(force=True)
    rows = np.argsort(scores, kind="stable")[: (~np.isnan(scores)).sum()]
    if not (scored := len(rows)):
        raise ValueError("there is nothing to explore: no pair has a score")
    notes = [f"{len(scores) - scored:,} with no score are left out."] * (scored < len(scores))
    low, high = np.quantile(scores[rows], [0.02, 0.98]).tolist()
    if scored > _MOST_PAIRS:
        drawn = np.random.default_rng(0).choice(scored - _WORST, _MOST_PAIRS - _WORST, False)
        rows = np.concatenate([rows[:_WORST], rows[_WORST:][np.sort(drawn)]])
        notes.append(
            f"A sample of {scored:,} pairs: the worst {_WORST}, and {len(drawn):,} at random."
        )
    sides = Passes(pairs).rows_at(rows)
    places = _laid_out(_vectors(model, sides)).round(3).tolist()
    points = [
        {"row": row, "score": score, "shown": f"{score:.4g}", "left": left, "up": up}
        for row, score, (left, up) in zip(rows.tolist(), scores[rows].tolist(), places, strict=True)
    ]
    data, note = parts.with_texts(points, *(side.listed() for side in sides))
    return parts.framed(
        _drawn(alt.Chart(data), len(rows), [low, (low + high) / 2, high]),
        "A map of the pairs",
        "Similar pairs lie together. The list has the worst first: drag a box to narrow it.",
        " ".join([*notes, note]).strip(),
    )


def _vectors(model: Any, sides: tuple[Column, Column]) -> Tensor:
    """Each pair as the model sees it or, where that has no vectors, as it is spelt."""
    fitted = model.fitted() if isinstance(model, Scorer | ReplyScorer) else None
    signals = getattr(getattr(fitted, "cheap", fitted), "signals", None)
    halves = []
    for column, side in zip(sides, SIDES, strict=True):
        texts: Any = column.values
        if isinstance(model, Scorer):
            found = model.fitted().form.column_vectors(column, side, Tally())[0]
        else:
            found = (
                signals.encode(texts, side, Tally()).embedding
                if signals
                else HashedNgrams(512)(texts)
            )
        found = found.cpu().double()
        centred = found - found.mean(dim=0)
        halves.append(centred / centred.norm().clamp(min=1e-30))
    return torch.cat(halves, dim=1).float()


def _laid_out(vectors: Tensor) -> Any:
    """Places in a plane. As in UMAP, nearest neighbours attract each other and others repel."""
    count, random = len(vectors), np.random.default_rng(0)
    distances = torch.cdist(vectors, vectors)
    nearest = distances.topk(min(_NEIGHBOURS + 1, count), largest=False).indices.numpy()
    places, rows = random.normal(size=(count, 2)), vectors.double().numpy()
    for _ in range(10):  # start from the two main axes, by power iteration
        axes = np.linalg.qr(rows.T @ places)[0]
        places = rows @ axes
    places *= 3 / places.std(axis=0).clip(1e-12)
    places += random.normal(0, 0.01, places.shape)
    for rate in np.linspace(0.3, 0.01, _ROUNDS):
        near, far = (
            places[:, None] - places[each]
            for each in (nearest, random.integers(count, size=(count, 20)))
        )
        pull = near / (1 + (near**2).sum(axis=2, keepdims=True))
        gaps = (far**2).sum(axis=2, keepdims=True)
        places += rate * ((far / (0.05 + gaps) / (1 + gaps)).sum(axis=1) * 3 - pull.sum(axis=1))
        np.add.at(places, nearest, rate * pull)
    return places


def _drawn(pairs: Any, count: int, ends: list[float]) -> Any:
    frame = alt.BrushConfig(fillOpacity=0.04, stroke="black")
    pointed, box = parts.pointer(), alt.selection_interval("box", zoom=False, mark=frame)
    search = alt.param("search", "", bind=alt.binding(input="search", name="Containing "))
    slider = alt.binding_range(min=0, max=count - 1, step=1, name="Skip the worst ")
    matching = pairs.transform_filter("indexof(lower(datum.x + ' ' + datum.y), lower(search)) >= 0")
    shades = alt.Scale(
        domain=ends, range=["#b2182b", "#e0c890", "#2166ac"], clamp=True, interpolate="rgb"
    )
    plane = {
        "x": alt.X("left:Q", axis=None).scale(zero=False, nice=False, padding=8),
        "y": alt.Y("up:Q", axis=None).scale(zero=False, nice=False, padding=8),
    }
    key = {"orient": "none", "legendY": 318, "direction": "horizontal", "titleOrient": "left"}
    dots = matching.mark_circle(size=24, opacity=0.85).encode(
        color=alt.Color("score:Q", scale=shades).legend(**key),
        order=alt.Order("score:Q", sort="descending"),
        **plane,
    )
    atlas = alt.layer(
        pairs.mark_circle(size=6, color="#dddddd").encode(**plane),
        dots.add_params(box, pointed),
        pairs.transform_filter(pointed)
        .mark_point(size=130, color="black", fill=None)
        .encode(**plane),
    )
    listed = (
        matching.transform_filter(box)
        .transform_window(place="row_number()", sort=[alt.SortField("score")])
        .transform_joinaggregate(found="count()")
        .transform_calculate(line=f"datum.place - 1 - clamp(datum.found - {LISTED}, 0, skip)")
        .transform_filter(f"inrange(datum.line, [0, {LISTED - 1}])")
    )
    place = "format(datum.place, ',') + ' of ' + format(datum.found, ',')"
    chart = parts.with_reading(atlas, pairs, listed, pointed, place, "'black'")
    return chart.add_params(search, alt.param("skip", 0, bind=slider))
