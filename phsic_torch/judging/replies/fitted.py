"""A fitted Reranker: from texts to signals, and from signals to log-odds.

Its KernelPMI reads a context's history. Each turn is projected once, and a context mixes its
turns. With f a turn's kernel features and p their leading principal components, x is

    [f(last) + 0.3 f(earlier), 0.6 p(turn before), 0.7 p(the last speaker's), 0.7 p(the other's)]

where a group of turns gives its mean, weighted by 0.8 for each turn of age.

A saved judge depends on the signals' names, order and meaning, so they are part of the format.
"""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, logsigmoid, normalize

from phsic_kernels.blending import lookalikes
from phsic_kernels.checks import positive_number, saved_floats, whole_number
from phsic_kernels.devices import on_device
from phsic_kernels.encoders.base import Encoder, Side, composed
from phsic_kernels.features import Inputs
from phsic_torch.data.columns import Contexts, Texts, as_contexts, as_replies
from phsic_torch.judging.judge import Judge
from phsic_torch.judging.replies.fluency import Fluency
from phsic_torch.judging.replies.guards import Words, penalties
from phsic_torch.judging.replies.terms import KINDS, Bags, Rarity, overlap
from phsic_torch.scoring.compact import compact_state, restored_matrices
from phsic_torch.scoring.form import NO_SCORE, Form
from phsic_torch.scoring.space import SIDES, Rows, Space, Tally

Effect = tuple[str, float, float]  # a signal's name, its value and its part in the log-odds

DEPTH, MIXED_TURNS = 32, 12  # the turns that are read, and those that weigh anything in x
BATCH_ROWS = 2048
_DECAY, _EARLIER, _BEFORE, _SPEAKER = 0.8, 0.3, 0.6, 0.7
_LEADING = 16  # variates, which hold the kind of utterance and the broadest topics
_SIGNALS_AT_ONCE, _TERMS_AT_ONCE, _PAIRS_AT_ONCE = 2**13, 2**20, 2**17
_SURE = 8.0
# The judges lose trust between so many standard deviations below the usual familiarity.
_STRANGE, _ALIEN, _LEAST_TRUST = 1.5, 4.0, 0.35

_LIKENESSES = ("cosine", "inner cosine", *KINDS)
_VIEWS = ("last turn", "turn before", "history", "nearest turn")
NAMES = (
    *(f"kernel: {part}" for part in ("all", "leading", "last turn", "angle", "reply", "context")),
    *(f"{likeness}: {view}" for likeness in _LIKENESSES for view in _VIEWS),
    *(f"{kind}: {what}" for what in ("shared", "new", "covered", "rarest") for kind in KINDS),
    *(f"cosine: {what}" for what in ("usual for the reply", "its spread", "common part")),
    "words: bm25",
    *(f"length: {what}" for what in ("reply", "last turn", "history", "turns")),
    "taught: reply",  # how little the reply alone looks like the user's negatives
)
NEAREST = [at for at, name in enumerate(NAMES) if name.endswith("nearest turn")]
UNLIKE_NEGATIVES = NAMES.index("taught: reply")
_LAST, _BEFORE_LAST = (NAMES.index(f"cosine: {view}") for view in _VIEWS[:2])
# What shows that a reply only says again what a turn has said.
OF_ECHOES = [
    *(at for at in NEAREST if not NAMES[at].startswith("style")),
    *map(NAMES.index, ("spelling: covered", "words: covered", "length: reply")),
]
ECHO_NAMES = tuple(NAMES[at] for at in OF_ECHOES)
# The families that `explain` shows, and the signal that gives each its value.
_FAMILIES = dict.fromkeys(("cosine", "words", "spelling", "style"), "last turn")
_FAMILIES = {"kernel": "all", **_FAMILIES, "length": "reply", "taught": "reply"}


def padded_places(rows: Iterable[Sequence[str]], places: dict[str, int], device: Any) -> Tensor:
    """Each text's place among the distinct ones, which grow as it goes. Short rows end in -1."""
    found = [[places.setdefault(text, len(places)) for text in row] for row in rows]
    depth = max(map(len, found), default=1)
    padded = [row + [-1] * (depth - len(row)) for row in found]
    return torch.tensor(padded, dtype=torch.long, device=device).view(len(found), depth)


def newest_turns(contexts: Contexts, most: int, device: torch.device) -> tuple[list[str], Tensor]:
    """The distinct turns, and for each context their places, newest first, padded with -1."""
    places: dict[str, int] = {}
    newest = (turns[: -most - 1 : -1] or [""] for turns in contexts.turns)
    slots = padded_places(newest, places, device)
    return list(places), slots


def mixed(blocks: Sequence[Tensor], slots: Tensor) -> list[Tensor]:
    """The parts of x, each from its own block of rows for the turns. Without history, one part."""
    slots = slots[:, :MIXED_TURNS]
    ages = torch.arange(slots.shape[1], device=slots.device)
    faded = (slots >= 0) * _DECAY ** ages.float()

    def mean_of(members: Tensor) -> Tensor:
        return faded * members / (faded * members).sum(dim=1, keepdim=True).clamp(min=1e-6)

    weights = [mean_of(ages == 0)]
    if len(blocks) > 1:
        speakers = (_SPEAKER * mean_of((ages > 1) & (ages % 2 == side)) for side in (0, 1))
        last = weights[0] + _EARLIER * mean_of(ages > 0)
        weights = [last, _BEFORE * mean_of(ages == 1), *speakers]
    bag = functools.partial(embedding_bag, slots.clamp(min=0), mode="sum")
    return [bag(rows, per_sample_weights=w) for rows, w in zip(blocks, weights, strict=True)]


def probabilities(logits: Tensor) -> Tensor:
    """Log-odds beyond 8 either way are drawn in, or float32 would round them all to 1 or 0."""
    beyond = (logits.abs() - _SURE).clamp(min=0)
    return (logits - logits.sign() * (beyond - beyond.log1p())).sigmoid()


@dataclass(frozen=True)
class Wording:
    """What is known of texts without their encoder."""

    bags: Bags
    words: Words
    form: Tensor  # what a reply's form adds to its log-odds

    @classmethod
    def of(cls, texts: list[str], fluency: Fluency | None, device: torch.device) -> "Wording":
        bags = Bags.of(texts, device)
        form = fluency.penalties(texts) if fluency else bags.counts.new_zeros(len(texts))
        return cls(bags, Words.of(texts, device), form)

    @classmethod
    def joined(cls, parts: Sequence["Wording"]) -> "Wording":
        bags, words, forms = zip(*(vars(part).values() for part in parts), strict=True)
        return cls(Bags.joined(bags), Words.joined(words), torch.cat(forms))

    def __getitem__(self, rows: Tensor) -> "Wording":
        return Wording(*(part[rows] for part in vars(self).values()))


@dataclass(frozen=True)
class EncodedTexts:
    """Texts of one side, with all that their signals need."""

    projected: Tensor
    embedding: Tensor  # of length 1
    inner: Tensor  # a sentence model's middle layer; no columns for other encoders
    length: Tensor  # the logarithm of the number of characters
    usable: Tensor
    wording: Wording

    @property
    def bags(self) -> Bags:
        return self.wording.bags

    def __getitem__(self, rows: Tensor) -> "EncodedTexts":
        return EncodedTexts(*(part[rows] for part in vars(self).values()))


class EncodedContexts(NamedTuple):
    """Contexts, as places among their distinct turns: newest first, with -1 for none."""

    turns: EncodedTexts
    slots: Tensor

    @property
    def usable(self) -> Tensor:
        return self.turns.usable[self.slots[:, 0]]


@dataclass(frozen=True)
class Signals:
    """Works out the signals of pairs. It never changes once it is made.

    The form projects a turn to one block of columns for each part of x, and the variates a are
    their mix, less `offset`. It projects a reply to b and one more column, `UNLIKE_NEGATIVES`.
    """

    form: Form
    offset: Tensor
    rarity: Rarity
    anchors: Tensor  # each a blend of the embeddings of a few last turns
    fluency: Fluency | None = None
    common: Tensor | None = None  # a mean to take from embeddings, then directions to shrink

    @property
    def has_history(self) -> bool:
        return cast(Tensor, self.form.matrices["x"]).shape[1] > len(self.offset)

    def encode(self, texts: list[str], side: Side, tally: Tally) -> EncodedTexts:
        space, parts, wordings = self.form.space, [], []
        fluency = self.fluency if side == "y" else None
        encoder = cast(Encoder, space.recipes[side].main.encoder)
        for at in range(0, len(texts), BATCH_ROWS):
            inputs = Inputs(texts[at : at + BATCH_ROWS], side, space.device)
            projected = self.form.projections[side](inputs)
            embedding = normalize(inputs.vectors(encoder.with_inner_layer(False)), dim=1)
            if self.common is not None:
                centred, axes = embedding - self.common[0], self.common[1:]
                embedding = normalize(centred - centred @ axes.T @ axes, dim=1)
            inner = inputs.vectors(encoder)[:, embedding.shape[1] :]
            parts.append((projected, embedding, inner, inputs.usable))
            wordings.append(Wording.of(texts[at : at + BATCH_ROWS], fluency, space.device))
            tally.truncated += inputs.truncated
        projected, embedding, inner, usable = map(torch.cat, zip(*parts, strict=True))
        length = embedding.new_tensor([len(text.strip()) for text in composed(texts)]).log1p()
        return EncodedTexts(projected, embedding, inner, length, usable, Wording.joined(wordings))

    def encode_contexts(self, contexts: Contexts, tally: Tally) -> EncodedContexts:
        texts, slots = newest_turns(contexts, DEPTH, self.offset.device)
        turns = self.encode(texts, "x", tally)
        slots[:, 1:].masked_fill_(~turns.usable[slots[:, 1:]], -1)
        return EncodedContexts(turns, slots)

    def variates(self, contexts: EncodedContexts) -> Tensor:
        """a, for each context."""
        blocks = torch.split(contexts.turns.projected, len(self.offset), dim=1)
        return sum(mixed(blocks, contexts.slots), -self.offset)

    def familiarity(self, contexts: EncodedContexts) -> Tensor:
        """How near each context is to the anchors. The nearest may hold it, so the next counts."""
        cosines = contexts.turns.embedding @ normalize(self.anchors, dim=1).T
        near, slots = cosines.topk(min(2, len(self.anchors))).values[:, -1], contexts.slots
        faded = (slots >= 0) * _DECAY ** torch.arange(slots.shape[1], device=slots.device).float()
        return (near[slots] * normalize(faded, p=1, dim=1)).sum(dim=1)

    def of(self, contexts: EncodedContexts, replies: EncodedTexts, rows: Tensor) -> Tensor:
        """The (n, m, signals) of n contexts, each with the m replies that `rows` picks."""
        terms = int(replies.bags.sizes.float().mean()) + 1
        pairs = max(1, min(_SIGNALS_AT_ONCE, _TERMS_AT_ONCE // terms))
        said = int((contexts.turns.bags.sizes[contexts.slots] * (contexts.slots >= 0)).sum())
        if rows.numel() <= pairs and said <= _TERMS_AT_ONCE:
            return self._of_block(contexts, replies, rows)
        step = max(1, min(pairs // rows.shape[1], _TERMS_AT_ONCE * len(rows) // (said + 1)))
        blocks = []
        for at in range(0, len(rows), step):
            slots = contexts.slots[at : at + step]
            parts = torch.split(rows[at : at + step], pairs, 1)
            used, places = torch.unique(slots, return_inverse=True)
            few = EncodedContexts(contexts.turns[used], places.masked_fill(slots < 0, -1))
            picks = (torch.unique(part, return_inverse=True) for part in parts)
            blocks.append(torch.hstack([self._of_block(few, replies[i], to) for i, to in picks]))
        return torch.cat(blocks)

    def _of_block(self, contexts: EncodedContexts, replies: EncodedTexts, rows: Tensor) -> Tensor:
        turns, slots = contexts
        present, ages = slots >= 0, torch.arange(slots.shape[1], device=slots.device)
        faded = normalize(present * (ages > 0) * _DECAY ** ages.float(), p=1, dim=1)
        shared = overlap(turns.bags, slots, replies.bags, rows, self.rarity)
        outer = replies.embedding[rows] @ turns.embedding[slots].mT
        cosines = torch.stack([outer, replies.inner[rows] @ turns.inner[slots].mT], dim=2)
        # (n, m, likenesses, turns)
        alike = torch.cat([cosines, shared.cosines], dim=2) * present[:, None, None]
        history = (alike * faded[:, None, None]).sum(dim=3)
        nearest = alike.amax(dim=3).clamp(min=0)  # with or without the zeros of padded turns
        views = [alike[..., 0], alike[..., 1:2].sum(dim=3), history, nearest]
        lengths = turns.length[slots]
        sizes = [lengths[:, 0], (lengths * faded).sum(dim=1), present.sum(dim=1).float().log()]
        columns = [
            self._kernel(contexts, replies.projected[rows][..., :-1]),
            torch.stack(views, dim=3).flatten(2),
            *(shared.shared.log1p(), shared.new.log1p(), shared.covered, shared.rarest),
            self._against_anchors(turns.embedding[slots[:, 0]], replies.embedding, rows),
            torch.stack([shared.bm25, replies.length[rows]], dim=2),
            torch.stack(sizes, dim=1)[:, None].expand(*rows.shape, -1),
            replies.projected[:, -1:][rows],
        ]
        return torch.cat(columns, dim=2)

    def _against_anchors(self, last: Tensor, replies: Tensor, rows: Tensor) -> Tensor:
        """A cosine says less of a reply that is near every context, or in a common direction."""
        of_replies, of_last = replies @ self.anchors.T, last @ self.anchors.T
        spread, usual = torch.std_mean(of_replies, dim=1, correction=0)
        common = (of_last - of_last.mean(dim=1, keepdim=True)) @ self.anchors / len(self.anchors)
        shared = (replies[rows] @ common[..., None])[..., 0]
        return torch.stack([usual[rows], spread[rows], shared], dim=2)

    def _kernel(self, contexts: EncodedContexts, b: Tensor) -> Tensor:
        a, (gains, penalties) = self.variates(contexts)[:, None], self.form.pmi_terms
        last = contexts.turns.projected[contexts.slots[:, :1], : len(gains)]
        terms = b * (a * gains)
        of_reply = (b.square() * penalties).sum(dim=2)
        of_context = (a.square() * penalties).sum(dim=2).expand_as(of_reply)
        joint = terms.sum(dim=2)
        angle = joint / (of_reply * of_context).sqrt().clamp(min=1e-6)
        leading, alone = terms[..., :_LEADING].sum(dim=2), (b * (last * gains)).sum(dim=2)
        whole = joint + of_reply + of_context
        return torch.stack([whole, leading, alone, angle, of_reply, of_context], dim=2)


def plain_cosine(signals: Tensor) -> Tensor:
    """With the last turn, and half that with the turn before."""
    return signals[..., _LAST] + signals[..., _BEFORE_LAST] / 2


class Fallback(NamedTuple):
    """The plain cosine, which takes over as contexts grow unlike those that the judges learnt."""

    slope: float = 0.0  # with `shift`, it turns the cosine into log-odds
    shift: float = 0.0
    share: float = 0.0  # of those log-odds, which counts for any context
    usual: float = -1.0  # the mean and spread of the training contexts' familiarity
    spread: float = 1.0

    def trust(self, familiarity: Tensor) -> Tensor:
        strangeness = ((self.usual - familiarity) / self.spread - _STRANGE) / (_ALIEN - _STRANGE)
        return 1 - (1 - _LEAST_TRUST) * strangeness.clamp(0, 1)

    def logits(self, signals: Tensor, trust: Tensor | float) -> Tensor:
        return (self.share + 2 * (1 - trust)) * (self.slope * plain_cosine(signals) + self.shift)


@dataclass(frozen=True)
class Judges:
    """Each judge has its own kinds of wrong reply, and a reply must pass them all."""

    main: Judge  # against random replies, and those that borrow a word
    negatives: Judge | None = None  # the main one, after learning the user's negatives too
    echo: Judge | None = None  # only in older files, where it stands in for the guards
    fallback: Fallback = Fallback()  # noqa: RUF009 - a tuple
    scale: float = 1.0
    shift: float = 0.0

    def logits(self, signals: Tensor, trust: Tensor | float = 1.0) -> Tensor:
        """The log-odds of true against random, from (..., signals)."""
        weighed = trust * self.suitability(signals) + self.fallback.logits(signals, trust)
        return weighed * self.scale + self.shift + self._echo_penalty(signals)

    def suitability(self, signals: Tensor) -> Tensor:
        """The odds against a reply add up over the kinds of wrong reply."""
        logits = self.main.logits(signals)
        if self.negatives is None:
            return logits
        return -torch.logaddexp(-logits, -self.negatives.logits(signals))

    def _echo_penalty(self, signals: Tensor) -> Tensor:
        """Next to nothing until a reply is more likely an echo than not, and then decisive."""
        if self.echo is None:
            return torch.zeros_like(signals[..., 0])
        return 2 * logsigmoid(4 * self.echo.logits(signals[..., OF_ECHOES]))

    def effects(self, signals: Tensor, trust: float, guard: float, form: float) -> list[Effect]:
        """For one pair, each family's name, chief value and part in the log-odds.

        The signals of a family are so alike that their separate parts largely cancel.
        """
        effects, baseline = self.main.effects(signals)
        effects[UNLIKE_NEGATIVES] = self.suitability(signals) - self.main.logits(signals)
        plain, of_average = (self.fallback.logits(s, trust) for s in (signals, self.main.centre))
        effects *= trust
        effects[_LAST] += plain - of_average
        echo = float(self._echo_penalty(signals)) + guard
        rows = [("echo", float(signals[NEAREST].max()), echo), ("form", form, form)]
        for family, chief in _FAMILIES.items():
            members = [at for at, name in enumerate(NAMES) if name.split(":")[0].endswith(family)]
            value = signals[NAMES.index(f"{family}: {chief}")]
            rows.append((family, float(value), float(effects[members].sum()) * self.scale))
        rows.sort(key=lambda row: -abs(row[2]))
        baseline = (baseline * trust + of_average) * self.scale + self.shift
        return [*rows, ("baseline", 0.0, float(baseline))]

    def to_state(self) -> dict[str, Any]:
        judges = {"main": self.main, "echo": self.echo, "taught": self.negatives}
        states = {name: judge and judge.to_state() for name, judge in judges.items()}
        return states | {"scale": self.scale, "shift": self.shift, "fallback": list(self.fallback)}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Judges":
        main = Judge.from_state(state["main"])
        negatives, echo = (state[n] and Judge.from_state(state[n]) for n in ("taught", "echo"))
        names = main.names, (negatives or main).names, echo.names if echo else ECHO_NAMES
        if names != (NAMES, NAMES, ECHO_NAMES):
            raise ValueError("its judges weigh other signals than this phsic-torch has")
        fallback = Fallback(*map(float, state.get("fallback", ())))
        scale = positive_number("scale", state["scale"])
        return cls(main, negatives, echo, fallback, scale, float(state["shift"]))


@dataclass(frozen=True)
class FittedReranker:
    """It is replaced whole and never edited, so threads can share it and an index can keep it."""

    signals: Signals
    judges: Judges
    count: int  # of training pairs
    mismatched: Tensor  # evenly spaced quantiles of the log-odds of random replies
    probes: Tensor  # the variates of the anchors, from which an approximate search is fitted

    @property
    def space(self) -> Space:
        return self.signals.form.space

    def score(self, batch: Rows, tally: Tally) -> Tensor:
        """The probability of each context with the reply in its row."""
        contexts, places = batch[1].distinct()
        if len(contexts) == 1:  # it is then read once for all its replies
            return probabilities(self.logits(contexts, batch[2], None, tally)[0])
        rows = torch.arange(len(places), device=self.space.device)[:, None]
        return probabilities(self.logits(batch[1], batch[2], rows, tally)[:, 0])

    @torch.no_grad()
    def logits(self, contexts: Any, replies: Any, rows: Tensor | None, tally: Tally) -> Tensor:
        """The log-odds of n contexts, each with the m replies that `rows` picks, or with all.

        Each distinct text is encoded once, and equal replies get equal scores.
        """
        contexts, replies, device = as_contexts(contexts), as_replies(replies), self.space.device
        shape = (len(contexts), len(replies)) if rows is None else rows.shape
        if not math.prod(shape):
            return self.probes.new_zeros(shape)
        distinct, places = replies.distinct()
        encoded, places = self.signals.encode(distinct.values, "y", tally), places.to(device)
        every, blocks = torch.arange(len(distinct), device=device), []
        step = min(max(1, _PAIRS_AT_ONCE // shape[1]), BATCH_ROWS)
        for at in range(0, len(contexts), step):
            some = self.signals.encode_contexts(contexts[at : at + step], tally)
            whole = every.expand(len(some.slots), -1)
            picked = whole if rows is None else places[rows[at : at + step].to(device)]
            blocks.append(self.judged(some, encoded, picked))
        logits = torch.cat(blocks)[:, places] if rows is None else torch.cat(blocks)
        tally.count(logits.numel(), ~logits.isnan())
        return logits

    def judged(self, contexts: EncodedContexts, replies: EncodedTexts, rows: Tensor) -> Tensor:
        signals, trust, guard, form = self._parts(contexts, replies, rows)
        logits = self.judges.logits(signals, trust) + guard + form
        return logits.masked_fill(~(contexts.usable[:, None] & replies.usable[rows]), math.nan)

    def effects(self, context: Contexts, reply: Texts) -> list[Effect]:
        """What each family of signals gave to one pair's log-odds. The baseline comes last."""
        contexts = self.signals.encode_contexts(context, Tally())
        replies = self.signals.encode(reply.values, "y", Tally())
        if not (contexts.usable & replies.usable).all():
            raise ValueError(NO_SCORE)
        signals, *others = self._parts(contexts, replies, contexts.slots.new_zeros(1, 1))
        return self.judges.effects(signals[0, 0], *map(float, others))

    def _parts(
        self, contexts: EncodedContexts, replies: EncodedTexts, rows: Tensor
    ) -> tuple[Tensor, ...]:
        """The signals, the trust in the judges, and what the guards and the replies' form add."""
        trust = self.judges.fallback.trust(self.signals.familiarity(contexts))[:, None]
        words = contexts.turns.wording.words, contexts.slots, replies.wording.words
        form = replies.wording.form[rows]
        guard = torch.zeros_like(form) if self.judges.echo else penalties(*words, rows)
        return self.signals.of(contexts, replies, rows), trust, guard, form

    def to(self, device: torch.device) -> "FittedReranker":
        return self.from_state(on_device(self.to_state(), device), self.space.to(device))

    def to_state(self, compact: bool = False) -> dict[str, Any]:
        """Only a compact state holds the space, since it folds the matrices into the maps."""
        form, offset, rarity, anchors, fluency, common = vars(self.signals).values()
        variates = {"offset": offset, "gains": form.gains, "penalties": form.penalties}
        linear = {} if compact else {"means": form.means, "matrices": form.matrices}
        state = {name: getattr(self, name) for name in ("count", "mismatched", "probes")}
        if compact and not fluency:  # an older fit: it kept whole turns, and every word's count
            anchors, rarity = lookalikes(anchors), rarity.of_common_terms()
            state["probes"] = lookalikes(self.probes)
        state |= {"variates": variates | linear, "rarity": rarity.to_state(), "anchors": anchors}
        state |= {"panel": self.judges.to_state(), "fluency": fluency and fluency.to_state()}
        state |= {} if common is None else {"common": common}
        return state | compact_state(form, None) if compact else state

    @classmethod
    def from_state(cls, state: dict[str, Any], space: Space) -> "FittedReranker":
        def floats(holder: dict[str, Any], name: str, *shape: int | None) -> Tensor:
            return saved_floats(name, holder[name], *shape)

        saved, widths, rank = state["variates"], space.widths, len(state["variates"]["gains"])
        means, matrices = (state.get("form", saved)[name] for name in ("means", "matrices"))
        matrices = restored_matrices(matrices, space) if "form" in state else matrices
        parts = 1 if floats(matrices, "x", None, None).shape[1] == rank else 4
        columns = {"x": parts * rank, "y": rank + 1}
        form = Form(
            space,
            {side: floats(means, side, widths[side]) for side in SIDES},
            {side: floats(matrices, side, widths[side], columns[side]) for side in SIDES},
            floats(saved, "gains", rank).float(),
            floats(saved, "penalties", rank).float(),
        )
        offset, anchors = floats(saved, "offset", rank), floats(state, "anchors", None, None)
        rarity, fluency = Rarity.from_state(state["rarity"]), state.get("fluency")
        fluency = fluency and Fluency.from_state(fluency)
        common = floats(state, "common", None, anchors.shape[1]) if "common" in state else None
        return cls(
            Signals(form, offset.float(), rarity, anchors.float(), fluency, common),
            Judges.from_state(state["panel"]),
            whole_number("count", state["count"], 1, 2**62),
            floats(state, "mismatched", None).float(),
            floats(state, "probes", len(anchors), rank).float(),
        )
