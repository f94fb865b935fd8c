"""A fitted Reranker: its judges weigh the signals of a pair into log-odds."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from phsic_kernels.blending import lookalikes
from phsic_kernels.checks import positive_number, saved_floats, whole_number
from phsic_kernels.devices import on_device
from phsic_torch.data.columns import Contexts, Texts, as_contexts, as_replies
from phsic_torch.judging.judge import Judge
from phsic_torch.judging.replies.fluency import Fluency
from phsic_torch.judging.replies.guards import penalties
from phsic_torch.judging.replies.signals import (
    BATCH_ROWS,
    NAMES,
    NEAREST,
    UNLIKE_NEGATIVES,
    EncodedContexts,
    EncodedTexts,
    Signals,
)
from phsic_torch.judging.replies.terms import Rarity
from phsic_torch.scoring.compact import compact_state, restored_matrices
from phsic_torch.scoring.form import NO_SCORE, Form
from phsic_torch.scoring.space import SIDES, Rows, Space, Tally

Effect = tuple[str, float, float]  # a signal's name, its value and its part in the log-odds

_PAIRS_AT_ONCE = 2**17
_SURE = 8.0
# The judges lose trust between so many standard deviations below the usual familiarity.
_STRANGE, _ALIEN, _LEAST_TRUST = 1.5, 4.0, 0.35

_LAST, _BEFORE_LAST = map(NAMES.index, ("cosine: last turn", "cosine: turn before"))
# What shows that a reply only says again what a turn has said.
OF_ECHOES = [
    *(at for at in NEAREST if not NAMES[at].startswith("style")),
    *map(NAMES.index, ("spelling: covered", "words: covered", "length: reply")),
]
ECHO_NAMES = tuple(NAMES[at] for at in OF_ECHOES)
# The families that `explain` shows, and the signal that gives each its value.
_FAMILIES = dict.fromkeys(("cosine", "words", "spelling", "style"), "last turn")
_FAMILIES = {"kernel": "all", **_FAMILIES, "length": "reply", "taught": "reply"}


def probabilities(logits: Tensor) -> Tensor:
    """Log-odds beyond 8 either way are drawn in, or float32 would round them all to 1 or 0."""
    beyond = (logits.abs() - _SURE).clamp(min=0)
    return (logits - logits.sign() * (beyond - beyond.log1p())).sigmoid()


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
        words = contexts.turns.phrasing.words, contexts.slots, replies.phrasing.words
        form = replies.phrasing.form[rows]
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
