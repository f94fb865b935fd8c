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

from phsic_kernels.checks import positive_number, saved_floats, whole_number
from phsic_kernels.devices import on_device
from phsic_kernels.encoders.base import Encoder, Side, composed
from phsic_kernels.features import Inputs
from phsic_torch.data.columns import Contexts, as_contexts, as_replies
from phsic_torch.judging.judge import Judge
from phsic_torch.judging.replies.terms import KINDS, Bags, Rarity, overlap
from phsic_torch.scoring.compact import compact_state, restored_matrices
from phsic_torch.scoring.form import Form
from phsic_torch.scoring.space import SIDES, Rows, Space, Tally

DEPTH, MIXED_TURNS = 32, 12  # the turns that are read, and those that weigh anything in x
BATCH_ROWS = 2048
_DECAY, _EARLIER, _BEFORE, _SPEAKER = 0.8, 0.3, 0.6, 0.7
_LEADING = 16  # variates, which hold the kind of utterance and the broadest topics
_SIGNALS_AT_ONCE, _TERMS_AT_ONCE, _PAIRS_AT_ONCE = 2**13, 2**20, 2**17
_SURE = 8.0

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
class EncodedTexts:
    """Texts of one side, with all that their signals need."""

    projected: Tensor
    embedding: Tensor  # of length 1
    inner: Tensor  # a sentence model's middle layer; no columns for other encoders
    length: Tensor  # the logarithm of the number of characters
    usable: Tensor
    bags: Bags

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
    anchors: Tensor  # the embeddings of a sample of last turns

    @property
    def has_history(self) -> bool:
        return cast(Tensor, self.form.matrices["x"]).shape[1] > len(self.offset)

    def encode(self, texts: list[str], side: Side, tally: Tally) -> EncodedTexts:
        space, parts, bags = self.form.space, [], []
        encoder = cast(Encoder, space.recipes[side].main.encoder)
        for at in range(0, len(texts), BATCH_ROWS):
            inputs = Inputs(texts[at : at + BATCH_ROWS], side, space.device)
            projected = self.form.projections[side](inputs)
            embedding = normalize(inputs.vectors(encoder.with_inner_layer(False)), dim=1)
            inner = inputs.vectors(encoder)[:, embedding.shape[1] :]
            parts.append((projected, embedding, inner, inputs.usable))
            bags.append(Bags.of(texts[at : at + BATCH_ROWS], space.device))
            tally.truncated += inputs.truncated
        projected, embedding, inner, usable = map(torch.cat, zip(*parts, strict=True))
        length = embedding.new_tensor([len(text.strip()) for text in composed(texts)]).log1p()
        return EncodedTexts(projected, embedding, inner, length, usable, Bags.joined(bags))

    def encode_contexts(self, contexts: Contexts, tally: Tally) -> EncodedContexts:
        texts, slots = newest_turns(contexts, DEPTH, self.offset.device)
        turns = self.encode(texts, "x", tally)
        slots[:, 1:].masked_fill_(~turns.usable[slots[:, 1:]], -1)
        return EncodedContexts(turns, slots)

    def variates(self, contexts: EncodedContexts) -> Tensor:
        """a, for each context."""
        blocks = torch.split(contexts.turns.projected, len(self.offset), dim=1)
        return sum(mixed(blocks, contexts.slots), -self.offset)

    def of(self, contexts: EncodedContexts, replies: EncodedTexts, rows: Tensor) -> Tensor:
        """The (n, m, signals) of n contexts, each with the m replies that `rows` picks."""
        terms = int(replies.bags.sizes.float().mean()) + 1
        pairs = max(1, min(_SIGNALS_AT_ONCE, _TERMS_AT_ONCE // terms))
        if rows.numel() <= pairs:
            return self._of_block(contexts, replies, rows)
        step, blocks = max(1, pairs // rows.shape[1]), []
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


@dataclass(frozen=True)
class Judges:
    """Each judge has its own kinds of wrong reply, and a reply must pass them all.

    One judge for all the kinds would have to learn that likeness is good, but too much of it is
    bad. That spoils search, where the likest text is the right one.
    """

    main: Judge  # against random replies, and those that borrow a word
    echo: Judge
    negatives: Judge | None = None  # the main one, after learning the user's negatives too
    scale: float = 1.0
    shift: float = 0.0

    def logits(self, signals: Tensor) -> Tensor:
        """The log-odds of true against random, from (..., signals)."""
        return self.suitability(signals) * self.scale + self.shift + self._echo_penalty(signals)

    def suitability(self, signals: Tensor) -> Tensor:
        """The odds against a reply add up over the kinds of wrong reply."""
        logits = self.main.logits(signals)
        if self.negatives is None:
            return logits
        return -torch.logaddexp(-logits, -self.negatives.logits(signals))

    def _echo_penalty(self, signals: Tensor) -> Tensor:
        """Next to nothing until a reply is more likely an echo than not, and then decisive."""
        return 2 * logsigmoid(4 * self.echo.logits(signals[..., OF_ECHOES]))

    def effects(self, signals: Tensor) -> list[tuple[str, float, float]]:
        """For one pair, each family's name, chief value and part in the log-odds.

        The signals of a family are so alike that their separate parts largely cancel.
        """
        effects, baseline = self.main.effects(signals)
        effects[UNLIKE_NEGATIVES] = self.suitability(signals) - self.main.logits(signals)
        rows = [("echo", float(signals[NEAREST].max()), float(self._echo_penalty(signals)))]
        for family, chief in _FAMILIES.items():
            members = [at for at, name in enumerate(NAMES) if name.split(":")[0].endswith(family)]
            value = signals[NAMES.index(f"{family}: {chief}")]
            rows.append((family, float(value), float(effects[members].sum()) * self.scale))
        rows.sort(key=lambda row: -abs(row[2]))
        return [*rows, ("baseline", 0.0, float(baseline) * self.scale + self.shift)]

    def to_state(self) -> dict[str, Any]:
        judges = {"main": self.main, "echo": self.echo, "taught": self.negatives}
        states = {name: judge and judge.to_state() for name, judge in judges.items()}
        return states | {"scale": self.scale, "shift": self.shift}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Judges":
        main, echo = Judge.from_state(state["main"]), Judge.from_state(state["echo"])
        negatives = None if state["taught"] is None else Judge.from_state(state["taught"])
        if (main.names, (negatives or main).names, echo.names) != (NAMES, NAMES, ECHO_NAMES):
            raise ValueError("its judges weigh other signals than this phsic-torch has")
        scale = positive_number("scale", state["scale"])
        return cls(main, echo, negatives, scale, float(state["shift"]))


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
        rows = torch.arange(len(batch[1]), device=self.space.device)[:, None]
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
        logits = self.judges.logits(self.signals.of(contexts, replies, rows))
        return logits.masked_fill(~(contexts.usable[:, None] & replies.usable[rows]), math.nan)

    def to(self, device: torch.device) -> "FittedReranker":
        return self.from_state(on_device(self.to_state(), device), self.space.to(device))

    def to_state(self, compact: bool = False) -> dict[str, Any]:
        """Only a compact state holds the space, since it folds the matrices into the maps."""
        form, offset, rarity, anchors = vars(self.signals).values()
        variates = {"offset": offset, "gains": form.gains, "penalties": form.penalties}
        linear = {} if compact else {"means": form.means, "matrices": form.matrices}
        state = {name: getattr(self, name) for name in ("count", "mismatched", "probes")}
        state |= {"variates": variates | linear, "rarity": rarity.to_state(), "anchors": anchors}
        state |= {"panel": self.judges.to_state()}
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
        return cls(
            Signals(form, offset.float(), Rarity.from_state(state["rarity"]), anchors.float()),
            Judges.from_state(state["panel"]),
            whole_number("count", state["count"], 1, 2**62),
            floats(state, "mismatched", None).float(),
            floats(state, "probes", len(anchors), rank).float(),
        )
