"""Fitting a Reranker: its kernel on all the pairs, and its judges on some that are held out."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from phsic_kernels.checks import warn
from phsic_kernels.devices import column_products, inner_products
from phsic_kernels.encoders.base import Encoder, is_blank
from phsic_kernels.encoders.sentence import default_encoder
from phsic_kernels.encoders.static import StaticEncoder
from phsic_kernels.features import Inputs
from phsic_torch.data.columns import Column, Contexts, Positions, Texts, Turns
from phsic_torch.data.pairs import as_pairs
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.judging.judge import Groups, Judge, calibration
from phsic_torch.judging.replies.fitted import Fallback, FittedReranker, Judges, plain_cosine
from phsic_torch.judging.replies.fluency import Fluency
from phsic_torch.judging.replies.signals import (
    BATCH_ROWS,
    MIXED_TURNS,
    NAMES,
    NEAREST,
    UNLIKE_NEGATIVES,
    EncodedContexts,
    Signals,
    mixed,
    newest_turns,
    padded_places,
)
from phsic_torch.judging.replies.terms import LEAST_TEXTS, Bags, Postings, Rarity
from phsic_torch.scoring.form import Form, quantiles
from phsic_torch.scoring.moments import Moments, added
from phsic_torch.scoring.solver import PMISolver, leading_svd
from phsic_torch.scoring.space import LEFT_OUT, SIDES, Space, Tally, pmi_recipes

_LEAST_PAIRS, _SAMPLE_ROWS, _HISTORY_ROWS, _ANCHORS, _QUANTILES = 10, 10_000, 3072, 256, 2048
_FOLDS, _LEAST_HELD, _MOST_HELD, _MOST_WITH_NEGATIVES, _LONGEST_BLOCK = 5, 1000, 5000, 4000, 100
_COMPONENTS_PER_FEATURE, _RANK, _NEGATIVES_RIDGE, _FEW_PAIRS = 320 / 3072, 192, 2.0, 100
# Means of word vectors hold less than a transformer's, and so suit smaller sizes and more ridge.
_STATIC_RANK, _STATIC_HELD, _STATIC_RIDGE = 128, 3000, 0.4
_COMMON_AXES, _WHITENING_RIDGE = 32, 3.0  # that ridge is in mean variances
_TOO_FEW = f"a Reranker needs at least {_LEAST_PAIRS} usable pairs, and a few hundred to do well"

# A context's group of replies: how many of each kind it has, and where they stand.
_SIZES = {"true": 1, "random": 16, "borrowed": 4, "given": 8}
_KINDS = [kind for kind, size in _SIZES.items() for _ in range(size)]
_COLUMNS = {kind: [at for at, other in enumerate(_KINDS) if other == kind] for kind in _SIZES}
# How much one such reply counts, against the true one.
# In conversation a shared word is often a false lead. For a lone question it is the best clue.
_BORROWED_WEIGHT, _BORROWED_WEIGHT_WITHOUT_HISTORY = 0.35, 0.01
_GIVEN_WEIGHT = 64.0  # of a pair's given negatives together: four times that of its random ones
_PRIOR, _NEGATIVES_PRIOR, _TRIAL_ROWS = 10.0, 30.0, 128
_COSINE_AT_HOME = 0.7  # the most log-odds that a standard deviation of the plain cosine adds
_COSINE_ABROAD = 1.0  # the least that it adds on unlike text, even if it told nothing in the fit


class TooFewPairsError(ValueError):
    """The pairs are too few, or too much alike, to make wrong replies from."""


class HeldOut(NamedTuple):
    """The pairs from which the judges learn."""

    contexts: Contexts
    replies: Texts
    folds: Positions
    blocks: Positions


class Trial(NamedTuple):
    """Some held-out contexts, each with its true reply and then random ones, to weigh more by."""

    contexts: list[Turns]
    replies: list[list[str]]
    logits: Tensor  # from a fit that left them out, before the guards; NaN for an empty place


class RowFacts(NamedTuple):
    """What one pass tells of every row."""

    is_new: Any  # whether no earlier row is the same
    has_new_reply: Any
    has_shared_reply: Any  # as a canned reply or a category is
    has_negatives: Any

    @classmethod
    def of(cls, pairs: Passes) -> "RowFacts":
        pairs.allow_rereading()
        rows, replies, has_negatives = np.hstack(pairs.each("reading", _fingerprints))
        is_new, has_new_reply = np.zeros((2, len(rows)), bool)
        is_new[np.unique(rows, return_index=True)[1]] = True
        _, firsts, places = np.unique(replies, return_index=True, return_inverse=True)
        has_new_reply[firsts] = True
        is_shared = np.bincount(places, is_new)[places] >= LEAST_TEXTS
        return cls(is_new, has_new_reply, is_shared, has_negatives > 0)


def _fingerprints(shard: Shard) -> Any:
    """Of each row, of its reply, and whether it has negatives."""
    found = [np.zeros((3, 0), np.uint64)]
    for _, contexts, replies in shard.batches(BATCH_ROWS):
        negatives, of_replies = cast(Contexts, contexts).negatives, replies.fingerprints()
        of_rows = Contexts.of(negatives).fingerprints(contexts.fingerprints(of_replies))
        found.append(np.stack([of_rows, of_replies, np.fromiter(map(bool, negatives), np.uint64)]))
    return np.hstack(found)


def fit_reranker(
    pairs: Passes, encoder: Encoder | None, device: torch.device, seed: int
) -> tuple[FittedReranker, Trial]:
    """A row that is repeated counts once, or the judges would meet pairs that the kernel knows."""
    facts = RowFacts.of(pairs)
    if len(distinct := np.flatnonzero(facts.is_new)) < _LEAST_PAIRS:
        raise TooFewPairsError(f"{_TOO_FEW}: got {len(distinct)} that differ")
    drawn = np.random.default_rng(seed).permutation(distinct)[:_SAMPLE_ROWS]
    contexts, replies = cast(tuple[Contexts, Texts], pairs.rows_at(drawn))
    encoder = encoder or default_encoder("auto", contexts.values + replies.values)
    recipes = pmi_recipes(dict.fromkeys(SIDES, encoder), (replies, replies), None, 0)
    space = Space.fit(recipes, Passes(as_pairs(contexts, replies)), device, seed)
    solver, most_held = PMISolver(rank=_RANK, seed=seed), _MOST_HELD
    if is_static := isinstance(encoder, StaticEncoder):
        ridge, most_held = _STATIC_RIDGE * math.sqrt(len(distinct)), _STATIC_HELD
        solver = replace(solver, rank=_STATIC_RANK, ridge_pairs=ridge)
    history = History.fit(space, solver, contexts[:_HISTORY_ROWS])

    positions, held = _held_out(pairs, facts, most_held, seed)
    folds = [np.flatnonzero(held.folds == fold) for fold in np.unique(held.folds)]
    shards = (Shard(as_pairs(held.contexts[rows], held.replies[rows])) for rows in folds)
    parts = [history.gathered(np.ones(len(positions), bool), shard) for shard in shards]
    others = facts.is_new.copy()
    others[positions] = False
    rest = pairs.total("fitting", functools.partial(history.gathered, others), added)
    moments, tally = functools.reduce(added, parts, rest)
    del rest  # its moments take some 300 MB
    if moments.count - max(part[0].count for part in parts) < _LEAST_PAIRS // 2:
        raise TooFewPairsError(f"{_TOO_FEW}: got {moments.count} among {tally.rows}")
    tally.warn(LEFT_OUT)
    if moments.count < _FEW_PAIRS:
        warn(f"{moments.count} pairs are few for a Reranker: trust its scores from a few hundred")

    count_terms = functools.partial(_rarity, facts.has_new_reply, device)
    rarity = pairs.total("counting words", count_terms, operator.add).of_common_terms()
    direction, left_out = _against_negatives(history, moments, held)
    signals = Signals(*history.solve(moments, direction), rarity, direction[:0])
    if is_static:
        signals = replace(signals, common=_common_part(_anchors(signals, contexts)[0]))
    anchors, probes = _anchors(signals, contexts)
    signals = replace(
        signals, anchors=anchors, fluency=Fluency.of_turns(replies.values, device, seed)
    )
    groups = []
    for rows, part in zip(folds, parts, strict=True):
        form, offset = history.solve(moments - part[0], direction)
        without = replace(signals, form=form, offset=offset, fluency=None)
        groups.append(_WrongReplies(without, held, rows, seed).groups(left_out))
    values, weights, familiarity, sources = map(torch.cat, zip(*groups, strict=True))
    judges, wrong = _fit_judges(values, weights, familiarity, signals.has_history, seed)
    mismatched = quantiles(judges.logits(wrong).sort().values, _QUANTILES)
    count = moments.count + len(facts.is_new) - len(distinct)
    trial = _trial(held, sources, judges, values, weights)
    return FittedReranker(signals, judges, count, mismatched, probes), trial


def _trial(
    held: HeldOut, sources: Tensor, judges: Judges, values: Tensor, weights: Tensor
) -> Trial:
    whole, width = weights[:, 0].nonzero()[:, 0], sources.shape[1]
    some = whole[:: max(1, len(whole) // _TRIAL_ROWS)][:_TRIAL_ROWS]
    logits = judges.logits(values[some, :width]).where(weights[some, :width] > 0, math.nan)
    rows, turns, texts = sources[some].tolist(), held.contexts.turns, held.replies.values
    return Trial([turns[row[0]] for row in rows], [[texts[at] for at in r] for r in rows], logits)


def _rarity(is_counted: Any, device: torch.device, shard: Shard) -> Rarity:
    rarity = Rarity.of(Bags.of([], device))
    for rows, _, replies in shard.batches(BATCH_ROWS):
        rarity += Rarity.of(Bags.of(replies[np.flatnonzero(is_counted[rows])].listed(), device))
    return rarity


def _anchors(signals: Signals, contexts: Contexts) -> tuple[Tensor, Tensor]:
    """Embeddings and variates that vary as those of last turns do, and are no one text's."""
    texts = [text for text in dict.fromkeys(contexts.values) if not is_blank(text)]
    last = Contexts.of([text] for text in texts[: _ANCHORS * LEAST_TEXTS])
    sample, count = signals.encode_contexts(last, Tally()), len(last) // LEAST_TEXTS

    def blended(rows: Tensor) -> Tensor:
        if not count:
            return torch.zeros_like(rows[:1])
        means = rows[: count * LEAST_TEXTS].reshape(count, LEAST_TEXTS, -1).mean(dim=1)
        return means.mean(dim=0).lerp(means, math.sqrt(LEAST_TEXTS))  # a mean varies less

    return blended(sample.turns.embedding), blended(signals.variates(sample))


def _common_part(anchors: Tensor) -> Tensor:
    """Means of word vectors are all alike, and differ most by their commonest words."""
    mean = anchors.mean(dim=0)
    _, sizes, axes = torch.linalg.svd(anchors - mean, full_matrices=False)
    variances = sizes.square() / (sizes.square().mean() + 1e-12)
    shrinkage = 1 - (1 + variances / _WHITENING_RIDGE).rsqrt()
    return torch.vstack([mean, (axes * shrinkage.sqrt()[:, None])[:_COMMON_AXES]])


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
            count = max(round(_COMPONENTS_PER_FEATURE * len(centre)), solver.rank or _RANK)
            axes = leading_svd((features - centre) * scale, count, solver.seed)[2]
            components = (axes[:, :count].T * scale).contiguous()
        return cls(space, solver, centre, components)

    @torch.no_grad()
    def gathered(self, is_wanted: Any, shard: Shard) -> list[Any]:
        """The moments and the tally of some of a shard's pairs."""
        widths, device, tally = self.space.widths, self.space.device, Tally()
        widths["x"] += 0 if self.components is None else 3 * len(self.components)
        moments = Moments.empty(widths, self.solver.comoments, device)
        for rows, contexts, replies in shard.batches(BATCH_ROWS):
            assert isinstance(contexts, Contexts)
            # A row with negatives and no reply is there for the judge alone.
            given = zip(contexts.negatives, replies.listed(), strict=True)
            is_pair = [not (wrong and is_blank(y)) for wrong, y in given]
            if len(kept := np.flatnonzero(is_wanted[rows] & is_pair)):
                moments.absorb(self._features(contexts[kept], replies[kept], tally), torch.float32)
        return [moments, tally]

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


def _held_out(passes: Passes, facts: RowFacts, most: int, seed: int) -> tuple[Positions, HeldOut]:
    """Whole blocks of rows, since neighbours often come from one conversation or one document.

    One fold is enough where the pairs are many. Pairs with negatives are held out first.
    """
    generator, order = np.random.default_rng(seed), np.flatnonzero(facts.is_new)
    # A reply that many rows share will be known in use, so no block may take all its rows away.
    is_shared, count = facts.has_shared_reply[order], len(order)
    order[is_shared] = generator.permutation(order[is_shared])
    size = min(max(count // (4 * _FOLDS), 1), _LONGEST_BLOCK)
    ranks = generator.permutation(-(-count // size))
    first = np.flatnonzero(facts.has_negatives[order])
    first = first[np.argsort(ranks[first // size], kind="stable")][:_MOST_WITH_NEGATIVES]
    per_fold = max(1, min(len(ranks) // _FOLDS, most // size))
    folds = min(math.ceil(max(_LEAST_HELD, len(first)) / (per_fold * size)), _FOLDS)
    rows = (np.flatnonzero(ranks < folds * per_fold)[:, None] * size + np.arange(size)).flatten()
    rows = np.union1d(rows[rows < count], first)
    contexts, replies = cast(tuple[Contexts, Texts], passes.rows_at(order[rows]))
    return order[rows], HeldOut(contexts, replies, ranks[rows // size] % folds, rows // size)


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
        self.generator = torch.Generator().manual_seed(seed)
        self.contexts, self.rows = held.contexts[rows], torch.from_numpy(rows).to(self.device)
        self.places: dict[str, int] = {}  # of every distinct reply, true or wrong
        self.true = self._placed([[reply] for reply in held.replies[rows].values], 1)
        self.blocks = torch.from_numpy(held.blocks[rows]).to(self.device)
        # Wrong replies come from the same fold, or the judge would learn that unseen means true.
        self.pool_blocks = self.blocks.new_zeros(len(self.places))
        self.pool_blocks.scatter_reduce_(0, self.true[:, 0], self.blocks, "amax")

    def groups(self, left_out: dict[str, float]) -> tuple[Tensor, ...]:
        """The signals and the weights that `Judge.fit` takes, each context's familiarity, and
        the held-out rows whose replies are its true one and its random ones.

        `left_out` replaces the signal `UNLIKE_NEGATIVES` for the texts from which it was learnt.
        """
        given, count = self._placed(self.contexts.negatives, _SIZES["given"]), len(self.true)
        replies = self.signals.encode(list(self.places), "y", Tally())
        known = {at: left_out[text] for text, at in self.places.items() if text in left_out}
        replies.projected[list(known), -1] = replies.projected.new_tensor(list(known.values()))
        contexts = self.signals.encode_contexts(self.contexts, Tally())

        pool = replies.bags[torch.arange(len(self.pool_blocks), device=self.device)]
        borrowed = self._from_other_blocks(self._borrowing(contexts, pool))
        share = _BORROWED_WEIGHT if self.signals.has_history else _BORROWED_WEIGHT_WITHOUT_HISTORY
        sources = self._drawn(count, (count, _SIZES["random"]))
        drawn, sources = self.true[sources, 0], torch.column_stack([self.rows, self.rows[sources]])
        kinds = [(self.true, 1), (self._from_other_blocks(drawn), 1), (borrowed, share), (given, 1)]
        rows = torch.cat([rows for rows, _ in kinds], dim=1)
        rows[:, 1:].masked_fill_(rows[:, 1:] == self.true, -1)
        weights = torch.cat([torch.full_like(r, w, dtype=torch.float32) for r, w in kinds], dim=1)
        weights *= (rows >= 0) & replies.usable[rows] & contexts.usable[:, None]
        needed = weights.any(dim=0)
        values = weights.new_zeros(*rows.shape, len(NAMES))
        if needed.any():
            values[:, needed] = self.signals.of(contexts, replies, rows[:, needed].clamp(min=0))
        return values, weights, self.signals.familiarity(contexts), sources

    def _placed(self, texts: Sequence[Sequence[str]], count: int) -> Tensor:
        rows = padded_places((row[:count] for row in texts), self.places, self.device)
        return pad(rows, (0, count - rows.shape[1]), value=-1)

    def _drawn(self, limit: int, shape: tuple[int, ...]) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator, device="cpu").to(self.device)

    def _from_other_blocks(self, rows: Tensor) -> Tensor:
        """A neighbour's reply may well be a right one."""
        return rows.masked_fill(self.pool_blocks[rows] == self.blocks[:, None], -1)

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
    values: Tensor, weights: Tensor, familiarity: Tensor, has_history: bool, seed: int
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
    judges = Judges(main.calibrated(true, wrong), fallback=_fallback(true, wrong, familiarity))
    if weights[:, _COLUMNS["given"]].any():
        shown, counted = against("random", "given")
        shown[..., unseen] = 0
        given = slice(1 + _SIZES["random"], None)
        rows = counted[:, given].any(dim=1)
        if counted[rows, 0].mean() < 0.5:  # the negatives came on rows with no true reply
            rows = counted.any(dim=1)
        shown, counted = shown[rows], counted[rows]
        counted[:, given] *= _GIVEN_WEIGHT / counted[:, given].sum(dim=1).mean().clamp(min=1)
        taught = judges.main.tuned(shown, counted, seed=seed, prior=_NEGATIVES_PRIOR)
        judges = replace(judges, negatives=taught)
    scale, shift = calibration(judges.logits(true), judges.logits(wrong))
    return replace(judges, scale=scale, shift=shift), wrong


def _fallback(true: Tensor, wrong: Tensor, familiarity: Tensor) -> Fallback:
    """Held-out pairs are like the rest, so the judges trust the kernel more than new data bears."""
    true, wrong = plain_cosine(true), plain_cosine(wrong)
    learnt, deviation = calibration(true, wrong)[0], max(float(wrong.std()), 1e-2)
    slope = max(learnt, _COSINE_ABROAD / deviation)
    shift = -slope * float(true.mean() + wrong.mean()) / 2
    share = min(learnt, _COSINE_AT_HOME / deviation) / slope
    spread, usual = map(float, torch.std_mean(familiarity))
    return Fallback(slope, shift, share, usual, max(spread, 1e-3))
