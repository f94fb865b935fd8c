"""Fitting a Reranker: its kernel on all the pairs, and its judges on some that are held out."""

import functools
import itertools
import math
import random
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import regex
import torch
from torch import Tensor
from torch.nn.functional import pad

from phsic_kernels.checks import warn
from phsic_kernels.devices import column_products, inner_products
from phsic_kernels.encoders.base import Encoder, is_blank
from phsic_kernels.features import Inputs
from phsic_torch.data.columns import Column, Contexts, Positions, Texts, Turns
from phsic_torch.data.pairs import as_pairs
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.judging.judge import Groups, Judge, calibration
from phsic_torch.judging.replies.fitted import (
    BATCH_ROWS,
    DEPTH,
    ECHO_NAMES,
    MIXED_TURNS,
    NAMES,
    NEAREST,
    OF_ECHOES,
    UNLIKE_NEGATIVES,
    EncodedContexts,
    FittedReranker,
    Judges,
    Signals,
    mixed,
    newest_turns,
    padded_places,
)
from phsic_torch.judging.replies.terms import Bags, Postings, Rarity
from phsic_torch.scoring.form import Form, quantiles
from phsic_torch.scoring.moments import Moments, added
from phsic_torch.scoring.solver import PMISolver, leading_svd
from phsic_torch.scoring.space import LEFT_OUT, SIDES, Space, Tally, pmi_recipes

_LEAST_PAIRS, _SAMPLE_ROWS, _ANCHORS, _QUANTILES = 10, 3072, 256, 2048
_FOLDS, _LEAST_HELD, _MOST_HELD, _MOST_WITH_NEGATIVES, _LONGEST_BLOCK = 5, 1000, 5000, 4000, 100
_COMPONENTS, _RANK, _NEGATIVES_RIDGE, _FEW_PAIRS = 320, 192, 2.0, 100
_TOO_FEW = f"a Reranker needs at least {_LEAST_PAIRS} usable pairs, and a few hundred to do well"

# A context's group of replies: how many of each kind it has, and where they stand.
_SIZES = {"true": 1, "random": 16, "borrowed": 4, "echo": 4, "given": 8}
_KINDS = [kind for kind, size in _SIZES.items() for _ in range(size)]
_COLUMNS = {kind: [at for at, other in enumerate(_KINDS) if other == kind] for kind in _SIZES}
# How much one reply of each kind counts, against the true one.
_OWN_TURN_WEIGHT, _REWORDED_WEIGHT = 0.5, 2.0
# In conversation a shared word is often a false lead. For a lone question it is the best clue.
_BORROWED_WEIGHT, _BORROWED_WEIGHT_WITHOUT_HISTORY = 0.35, 0.01
_REWORDED_ROWS = 600  # each is one more text to encode
_GIVEN_WEIGHT = 64.0  # of a pair's given negatives together: four times that of its random ones
_PRIOR, _NEGATIVES_PRIOR = 10.0, 30.0


class TooFewPairsError(ValueError):
    """The pairs are too few, or too much alike, to make wrong replies from."""


class HeldOut(NamedTuple):
    """The pairs from which the judges learn."""

    contexts: Contexts
    replies: Texts
    folds: Positions
    blocks: Positions


def fit_reranker(
    pairs: Passes, encoder: Encoder, device: torch.device, seed: int
) -> FittedReranker:
    if pairs.count() < _LEAST_PAIRS:
        raise TooFewPairsError(f"{_TOO_FEW}: got {pairs.count()}")
    contexts, replies = cast(tuple[Contexts, Texts], pairs.sample(_SAMPLE_ROWS, seed)[1])
    recipes = pmi_recipes(dict.fromkeys(SIDES, encoder), (replies, replies), None, 0)
    solver = PMISolver(rank=_RANK, seed=seed)
    history = History.fit(Space.fit(recipes, pairs, device, seed), solver, contexts)

    positions, held = _held_out(pairs, seed)
    folds = [np.flatnonzero(held.folds == fold) for fold in np.unique(held.folds)]
    shards = (Shard(as_pairs(held.contexts[rows], held.replies[rows])) for rows in folds)
    parts = [history.gathered(positions[:0], shard) for shard in shards]
    rest = pairs.total("fitting", functools.partial(history.gathered, positions), added)
    moments, rarity, tally = functools.reduce(added, parts, rest)
    del rest  # its moments take some 300 MB
    if moments.count - max(part[0].count for part in parts) < _LEAST_PAIRS // 2:
        raise TooFewPairsError(f"{_TOO_FEW}: got {moments.count} among {tally.rows}")
    tally.warn(LEFT_OUT)
    if moments.count < _FEW_PAIRS:
        warn(f"{moments.count} pairs are few for a Reranker: trust its scores from a few hundred")

    direction, left_out = _against_negatives(history, moments, held)
    signals = Signals(*history.solve(moments, direction), rarity, direction[:0])
    sample = signals.encode_contexts(contexts[:_ANCHORS], Tally())
    signals = replace(signals, anchors=sample.turns.embedding[sample.slots[:, 0]])
    groups = []
    for rows, part in zip(folds, parts, strict=True):
        without = Signals(*history.solve(moments - part[0], direction), rarity, signals.anchors)
        groups.append(_WrongReplies(without, held, rows, seed).groups(left_out))
    values, weights = map(torch.cat, zip(*groups, strict=True))
    judges, wrong = _fit_judges(values, weights, signals.has_history, seed)
    mismatched = quantiles(judges.logits(wrong).sort().values, _QUANTILES)
    return FittedReranker(signals, judges, moments.count, mismatched, signals.variates(sample))


@dataclass(frozen=True)
class History:
    """KernelPMI with a context's history as x, and what a sample has settled about its turns."""

    space: Space
    solver: PMISolver
    centre: Tensor  # of a turn's features, so that a missing turn counts as an average one
    components: Tensor | None  # None where no context has more than one turn

    @classmethod
    def fit(cls, space: Space, solver: PMISolver, contexts: Contexts) -> "History":
        inputs = Inputs(contexts.values, "x", space.device)
        if not len(features := space.maps["x"](inputs)[inputs.usable]):
            raise ValueError("every x is blank or has no known word: nothing to fit")
        centre, components = features.mean(dim=0), None
        if any(len(turns) > 1 for turns in contexts.turns):
            scale = solver.feature_weights(space, "x", features.var(dim=0, correction=0)).sqrt()
            axes = leading_svd((features - centre) * scale, _COMPONENTS, solver.seed)[2]
            components = (axes[:, :_COMPONENTS].T * scale).contiguous()
        return cls(space, solver, centre, components)

    @torch.no_grad()
    def gathered(self, skipped: Positions, shard: Shard) -> list[Any]:
        """The moments, rarity and tally of a shard's pairs, but for those that are `skipped`."""
        widths, device, tally = self.space.widths, self.space.device, Tally()
        widths["x"] += 0 if self.components is None else 3 * len(self.components)
        moments = Moments.empty(widths, self.solver.comoments, device)
        rarity = Rarity.of(Bags.of([], device))
        for rows, contexts, replies in shard.batches(BATCH_ROWS):
            assert isinstance(contexts, Contexts)
            # A row with negatives and no reply is there for the judge alone.
            given = zip(contexts.negatives, replies.listed(), strict=True)
            is_pair = [not (wrong and is_blank(y)) for wrong, y in given]
            if len(kept := np.flatnonzero(~np.isin(rows, skipped) & is_pair)):
                moments.absorb(self._features(contexts[kept], replies[kept], tally), torch.float32)
                rarity += Rarity.of(Bags.of(replies[kept].distinct()[0].listed(), device))
        return [moments, rarity, tally]

    def _features(self, contexts: Contexts, replies: Column, tally: Tally) -> dict[str, Tensor]:
        texts, slots = newest_turns(contexts, MIXED_TURNS, self.space.device)
        x, y = Inputs(texts, "x", slots.device), Inputs(replies.values, "y", slots.device)
        turns, fy = self.space.maps["x"](x) - self.centre, self.space.maps["y"](y)
        usable = x.usable[slots[:, 0]] & y.usable
        reduced = [] if self.components is None else [inner_products(turns, self.components)] * 3
        parts = mixed([turns, *reduced], slots.masked_fill(~x.usable[slots], -1))
        tally.count(len(usable), usable)
        tally.truncated += x.truncated + y.truncated
        return {"x": torch.cat(parts, dim=1)[usable], "y": fy[usable]}

    def solve(self, moments: Moments, against_negatives: Tensor) -> tuple[Form, Tensor]:
        """The form and the offset that `Signals` takes."""
        form = self.solver.solve(self.space, moments, torch.float32)  # enough, under its ridge
        x, y = cast(Iterable[Tensor], form.matrices.values())
        blocks = [x[: len(self.centre)]]
        if self.components is not None:
            blocks += [self.components.T @ block for block in x[len(self.centre) :].chunk(3)]
        form = replace(
            form,
            means={"x": self.centre, "y": moments.means["y"].float()},
            matrices={"x": torch.hstack(blocks), "y": torch.column_stack([y, against_negatives])},
        )
        return form, moments.means["x"].float() @ x


def _held_out(passes: Passes, seed: int) -> tuple[Positions, HeldOut]:
    """Whole blocks of rows, since neighbours often come from one conversation or one document.

    One fold is enough where the pairs are many. Pairs with negatives are held out first.
    """
    count = passes.count()
    size = min(max(count // (4 * _FOLDS), 1), _LONGEST_BLOCK)
    ranks = np.random.default_rng(seed).permutation(-(-count // size))
    first = np.flatnonzero(np.concatenate(passes.each("reading", _have_negatives)))
    first = first[np.argsort(ranks[first // size], kind="stable")][:_MOST_WITH_NEGATIVES]
    per_fold = max(1, min(len(ranks) // _FOLDS, _MOST_HELD // size))
    folds = min(math.ceil(max(_LEAST_HELD, len(first)) / (per_fold * size)), _FOLDS)
    rows = (np.flatnonzero(ranks < folds * per_fold)[:, None] * size + np.arange(size)).flatten()
    positions = np.union1d(rows[rows < count], first)
    contexts, replies = cast(tuple[Contexts, Texts], passes.rows_at(positions))
    blocks = positions // size
    return positions, HeldOut(contexts, replies, ranks[blocks] % folds, blocks)


def _have_negatives(shard: Shard) -> Any:
    batches = (cast(Contexts, contexts).negatives for _, contexts, _ in shard.batches(BATCH_ROWS))
    return np.fromiter(map(bool, itertools.chain.from_iterable(batches)), bool)


def _against_negatives(
    history: History, moments: Moments, held: HeldOut
) -> tuple[Tensor, dict[str, float]]:
    """A ridge regression that tells true replies from given wrong ones, by the reply alone.

    Gives its weights, and for each text that it was fitted on the value without that text.
    """
    rows = list(zip(held.contexts.negatives, held.replies.values, strict=True))
    wrong = dict.fromkeys(text for negatives, _ in rows for text in negatives[: _SIZES["given"]])
    true = dict.fromkeys(y for negatives, y in rows if negatives and not is_blank(y))
    others = [y for _, y in rows if y not in true and not is_blank(y)]
    true |= dict.fromkeys(others[: max(0, min(len(wrong), _MOST_WITH_NEGATIVES) - len(true))])
    # A text on both lists is wrong only for its context, which this cannot see.
    good = [text for text in true if text not in wrong]
    texts = good + [text for text in wrong if text not in true][: 2 * _MOST_WITH_NEGATIVES]
    space, mean = history.space, moments.means["y"].float()
    if len(good) in (0, len(texts)):
        return torch.zeros_like(mean), {}
    scale = history.solver.feature_weights(space, "y", moments.variances("y")).sqrt().float()
    batches = (texts[at : at + BATCH_ROWS] for at in range(0, len(texts), BATCH_ROWS))
    features = torch.cat([space.maps["y"](Inputs(b, "y", space.device)) for b in batches])
    centre = features.mean(dim=0)
    features = features.sub_(centre).mul_(scale)
    targets = (torch.arange(len(texts), device=mean.device) < len(good)).double()
    targets -= targets.mean()
    gram = column_products(features, features).double()
    gram.diagonal().add_(_NEGATIVES_RIDGE * float(gram.trace()) / len(texts) + 1e-9)
    root = torch.linalg.cholesky(gram)
    whitened = torch.linalg.solve_triangular(root, features.T.double(), upper=False)
    along, leverage = whitened @ targets, whitened.square().sum(dim=0)
    direction = torch.linalg.solve_triangular(root.T, along[:, None], upper=True)[:, 0] * scale
    left_out = (along @ whitened - leverage * targets) / (1 - leverage)
    values = left_out + (centre - mean).double() @ direction
    return direction.float(), dict(zip(texts, values.tolist(), strict=True))


class _WrongReplies:
    """Gives the contexts of one fold their true reply and wrong ones of every kind."""

    def __init__(self, signals: Signals, held: HeldOut, rows: Positions, seed: int) -> None:
        self.signals, self.device = signals, signals.offset.device
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.contexts = held.contexts[rows]
        self.places: dict[str, int] = {}  # of every distinct reply, true or wrong
        self.true = self._placed([[reply] for reply in held.replies[rows].values], 1)
        self.blocks = torch.from_numpy(held.blocks[rows]).to(self.device)
        # Wrong replies come from the same fold, or the judge would learn that unseen means true.
        self.pool_blocks = self.blocks.new_zeros(len(self.places))
        self.pool_blocks.scatter_reduce_(0, self.true[:, 0], self.blocks, "amax")
        self.reworded_share = _REWORDED_ROWS / len(held.replies)

    def groups(self, left_out: dict[str, float]) -> Groups:
        """The signals and the weights that `Judge.fit` takes.

        `left_out` replaces the signal `UNLIKE_NEGATIVES` for the texts from which it was learnt.
        """
        turns = [row[-DEPTH:] for row in self.contexts.turns]
        own = [[*row[-2:], *self.random.sample(row[:-2], int(len(row) > 2))] for row in turns]
        written = [
            (self._placed(own, _SIZES["echo"] - 1), _OWN_TURN_WEIGHT),
            (self._placed(list(map(self._reworded, turns)), 1), _REWORDED_WEIGHT),
            (self._placed(self.contexts.negatives, _SIZES["given"]), 1.0),
        ]
        replies = self.signals.encode(list(self.places), "y", Tally())
        known = {at: left_out[text] for text, at in self.places.items() if text in left_out}
        replies.projected[list(known), -1] = replies.projected.new_tensor(list(known.values()))
        contexts = self.signals.encode_contexts(self.contexts, Tally())

        pool = replies.bags[torch.arange(len(self.pool_blocks), device=self.device)]
        borrowed = self._from_other_blocks(self._borrowing(contexts, pool))
        share = _BORROWED_WEIGHT if self.signals.has_history else _BORROWED_WEIGHT_WITHOUT_HISTORY
        drawn = self.true[self._drawn(len(turns), (len(turns), _SIZES["random"])), 0]
        kinds = [(self.true, 1), (self._from_other_blocks(drawn), 1), (borrowed, share), *written]
        rows = torch.cat([rows for rows, _ in kinds], dim=1)
        rows[:, 1:].masked_fill_(rows[:, 1:] == self.true, -1)
        weights = torch.cat([torch.full_like(r, w, dtype=torch.float32) for r, w in kinds], dim=1)
        weights *= (rows >= 0) & replies.usable[rows] & contexts.usable[:, None]
        needed = weights.any(dim=0)
        values = weights.new_zeros(*rows.shape, len(NAMES))
        if needed.any():
            values[:, needed] = self.signals.of(contexts, replies, rows[:, needed].clamp(min=0))
        return values, weights

    def _placed(self, texts: Sequence[Sequence[str]], count: int) -> Tensor:
        rows = padded_places((row[:count] for row in texts), self.places, self.device)
        return pad(rows, (0, count - rows.shape[1]), value=-1)

    def _drawn(self, limit: int, shape: tuple[int, ...]) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator, device="cpu").to(self.device)

    def _from_other_blocks(self, rows: Tensor) -> Tensor:
        """A neighbour's reply may well be a right one."""
        return rows.masked_fill(self.pool_blocks[rows] == self.blocks[:, None], -1)

    def _reworded(self, turns: Turns) -> list[str]:
        """A recent turn, with its case, its punctuation and a word or two changed."""
        choose = self.random.choice
        if not turns or self.random.random() > self.reworded_share:
            return []
        text = choose([turns[-1], *turns[-2:]])
        if self.random.random() < 0.7:
            text = regex.sub(r"\p{P}+(?=\s|$)", "", text) + choose(["", "", ".", "!", "?"])
        words = choose([text, text.lower(), text.lower(), text.upper()]).split()
        for _ in range(self.random.randint(0, 2) if len(words) > 2 else 0):
            at = self.random.randrange(len(words))
            other = choose(choose(self.contexts.values).split() or [""])
            words[at : at + 1] = choose([[], [other], [other, words[at]]])
        return [" ".join(words)]

    def _borrowing(self, contexts: EncodedContexts, pool: Bags) -> Tensor:
        """Replies that share one of the context's rarer words, and are otherwise random."""
        slots, bags, rarity = contexts.slots[:, :3], contexts.turns.bags, self.signals.rarity
        postings, chosen = Postings(pool, rarity), []
        entries, owners = bags.entries(slots.flatten().clamp(min=0))
        starts, sizes = postings.find(bags.terms[entries])
        found = ((sizes > 0) & (slots.flatten()[owners] >= 0)).nonzero()[:, 0]
        owners, idf = owners[found] // slots.shape[1], rarity.idf(bags.terms[entries[found]])
        for _ in range(_SIZES["borrowed"]):
            rows = postings.rows[starts[found] + self._drawn(2**30, found.shape) % sizes[found]]
            lots = idf + self._drawn(2**20, found.shape).float() / 2**20 * 4
            lots *= self.pool_blocks[rows] != self.blocks[owners]
            best = lots.new_zeros(len(slots)).scatter_reduce(0, owners, lots, "amax")
            winners = rows.masked_fill(lots < best[owners], -1)
            chosen.append(
                slots.new_full([len(slots)], -1).scatter_reduce(0, owners, winners, "amax")
            )
        return torch.stack(chosen, dim=1)


def _fit_judges(
    values: Tensor, weights: Tensor, has_history: bool, seed: int
) -> tuple[Judges, Tensor]:
    """From the signals and weights of the groups. Also gives the signals of the random replies."""

    def against(*kinds: str) -> Groups:
        columns = [column for kind in ("true", *kinds) for column in _COLUMNS[kind]]
        return values[:, columns], weights[:, columns]

    true, wrong = (values[:, _COLUMNS[k]][weights[:, _COLUMNS[k]] > 0] for k in ("true", "random"))
    if not len(true) or not len(wrong):
        raise TooFewPairsError("the replies are all alike: there is no wrong one to learn against")
    shown, counted = against("random", "borrowed")
    # Without history the nearest turn is the last one, which no longer holds once in use.
    unseen = [] if has_history else NEAREST
    shown[..., [UNLIKE_NEGATIVES, *unseen]] = 0
    main = Judge.fit(NAMES, shown, counted, units=32, seed=seed, prior=_PRIOR)
    shown, counted = against("echo")
    echo = Judge.fit(ECHO_NAMES, shown[..., OF_ECHOES], counted, units=8, seed=seed, steps=300)
    main = main.calibrated(true, wrong)
    if not weights[:, _COLUMNS["given"]].any():
        return Judges(main, echo), wrong

    shown, counted = against("random", "given")
    shown[..., unseen] = 0
    given = slice(1 + _SIZES["random"], None)
    rows = counted[:, given].any(dim=1)
    if counted[rows, 0].mean() < 0.5:  # the negatives came on rows with no true reply
        rows = counted.any(dim=1)
    shown, counted = shown[rows], counted[rows]
    counted[:, given] *= _GIVEN_WEIGHT / counted[:, given].sum(dim=1).mean().clamp(min=1)
    judges = Judges(main, echo, main.tuned(shown, counted, seed=seed, prior=_NEGATIVES_PRIOR))
    scale, shift = calibration(judges.suitability(true), judges.suitability(wrong))
    return replace(judges, scale=scale, shift=shift), wrong
