"""A Reranker with a language model: cheap signals make a shortlist, and the model reads that."""

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import normalize

from phsic_kernels.checks import saved_floats
from phsic_kernels.encoders.base import Encoder, Side
from phsic_kernels.encoders.sentence import default_encoder
from phsic_kernels.features import Inputs
from phsic_torch.data.columns import Contexts, Texts, as_contexts, as_replies
from phsic_torch.judging.replies.causal_model import characters_read
from phsic_torch.judging.replies.fitted import Effect, FittedReranker
from phsic_torch.judging.replies.guards import Words, penalties
from phsic_torch.judging.replies.language_pmi import LanguageModel, picked, usable
from phsic_torch.judging.replies.signals import DEPTH, newest_turns
from phsic_torch.judging.replies.training import Trial
from phsic_torch.scoring.form import NO_SCORE
from phsic_torch.scoring.space import Tally

_PAIRS_AT_ONCE = 2**13
_LIKELIHOOD = 0.5  # the weight of log P(reply | context) for each token, beside PMI / sqrt(tokens)
_DISCOUNT = 0.4  # on the PMI of a context's own words, which even a wrong reply can borrow
_WIDEST = 8.0  # a signal nears this and never reaches it, so the guards always outweigh it
_OF_RANDOM = -2.0  # the usual signal of a random reply
_TRIAL_REPLIES, _TRIAL_CHARACTERS = 3, 40_000  # of each context; of all, which bounds the time


class Weights(NamedTuple):
    """log-odds = cheap * those of the fitted signals + language * the model's signal + shift."""

    cheap: float
    language: float
    shift: float


_WITHOUT_FIT, _BEFORE_WEIGHING = Weights(0.0, 1.5, 0.5), Weights(0.7, 1.4, 0.0)
_DOUBT = Weights(0.2, 0.5, 1.0)  # the standard deviations of the prior about those
_LEAST, _MOST = Weights(0.3, 0.0, -math.inf), Weights(1.5, 2.0, math.inf)


@dataclass(frozen=True)
class Blend:
    """It stands in for a `FittedReranker`, and like that it is never edited."""

    model: LanguageModel
    shortlist: int
    encoder: Encoder | None  # for the cosine, before a fit
    cheap: FittedReranker | None = None
    weights: Weights = _WITHOUT_FIT
    probe: float | None = None  # of the model that the weights were learnt for
    sampled: Tensor | None = None  # the sorted log-odds of random replies

    @property
    def count(self) -> int:
        return self.cheap.count if self.cheap else 0

    @property
    def mismatched(self) -> Tensor:
        none = torch.zeros(0, dtype=torch.float32, device=self.model.device)
        return none if self.sampled is None else self.sampled.to(none.device)

    def to(self, device: torch.device) -> "Blend":
        return replace(
            self, model=self.model.to(device), cheap=self.cheap and self.cheap.to(device)
        )

    def beside(self, cheap: FittedReranker) -> "Blend":
        """With weights that suit conversation in general."""
        weights = _BEFORE_WEIGHING
        sampled = weights.cheap * cheap.mismatched + weights.language * _OF_RANDOM + weights.shift
        return replace(self, cheap=cheap, weights=weights, probe=None, sampled=sampled)

    def weighed(self, cheap: FittedReranker, trial: Trial) -> "Blend":
        """With weights that suit the pairs of this fit, and that keep its scores calibrated."""
        blend, size, count = self.beside(cheap), 0, 0
        offered = [row[:_TRIAL_REPLIES] for row in trial.replies]
        while count < len(offered) and size < _TRIAL_CHARACTERS:
            size += characters_read(trial.contexts[count], offered[count])
            count += 1
        replies = as_replies([reply for row in offered[:count] for reply in row])
        rows = torch.arange(len(replies), device="cpu").view(count, _TRIAL_REPLIES)
        signal = blend.signal(Contexts.of(trial.contexts[:count]), replies, rows)
        parts = torch.stack([trial.logits[:count, :_TRIAL_REPLIES], signal, signal * 0 + 1], dim=2)
        true, wrong = (s[s.isfinite().all(dim=2)] for s in (parts[:, :1], parts[:, 1:]))
        weights = _regressed(true, wrong)
        sampled, probe = (wrong @ weights).sort().values, self.model.loaded().probe
        return replace(blend, weights=Weights(*weights.tolist()), probe=probe, sampled=sampled)

    @torch.no_grad()
    def logits(self, contexts: Any, replies: Any, rows: Tensor | None, tally: Tally) -> Tensor:
        """The log-odds of n contexts, each with the m replies that `rows` picks, or with all."""
        contexts, replies = as_contexts(contexts), as_replies(replies)
        rows, (replies, places) = picked(rows, contexts, replies), replies.distinct()
        rows, device, inner = places[rows], self.model.device, Tally()
        logits = torch.zeros(rows.shape, dtype=torch.float32, device=device)
        if not rows.numel():
            return logits
        guards = self.guards(contexts, replies, rows)
        if self.cheap:
            cheap = self.cheap.logits(contexts, replies, rows, inner)
        elif rows.shape[1] > self.shortlist:
            cheap = self._cosines(contexts, replies, rows) + guards
        else:
            cheap = logits
        cheap = cheap.where(usable(contexts, replies, rows).to(device), math.nan)
        is_read = _among_best(cheap, rows.to(device), self.shortlist)
        signal = self.signal(contexts, replies, rows.where(is_read.cpu(), -1))
        logits = self.weights.cheap * cheap + self.weights.language * signal + self.weights.shift
        logits += guards
        # The rest keep their order and their gaps, from a little below the last that was read.
        lowest = logits.where(is_read, math.inf).amin(dim=1, keepdim=True)
        cut = cheap.where(is_read, math.inf).amin(dim=1, keepdim=True)
        logits = logits.where(is_read, lowest - 1 + cheap - cut)
        tally.truncated += inner.truncated
        tally.count(logits.numel(), ~logits.isnan())
        return logits

    def signal(self, contexts: Contexts, replies: Texts, rows: Tensor) -> Tensor:
        """PMI says whether a reply follows from its context, and likelihood whether it is sound."""
        if self.probe is not None and abs(self.model.loaded().probe - self.probe) > 0.05:
            raise ValueError(
                f"{self.model.name} is not the language model that this Reranker was fitted with: "
                "restore that one, or fit again"
            )
        pmi, given, copied, tokens = self.model.likelihoods(contexts, replies, rows)
        signal = (pmi - _DISCOUNT * copied) / tokens.sqrt() + _LIKELIHOOD * given / tokens
        return _WIDEST * (signal / _WIDEST).tanh()

    def guards(self, contexts: Contexts, replies: Texts, rows: Tensor) -> Tensor:
        """A language model loves an echo, and a loop."""
        device, step = self.model.device, max(1, _PAIRS_AT_ONCE // rows.shape[1])
        words, blocks = Words.of(replies.values, device), []
        for at in range(0, len(rows), step):
            turns, slots = newest_turns(contexts[at : at + step], DEPTH, device)
            used, places = torch.unique(rows[at : at + step].to(device), return_inverse=True)
            blocks.append(penalties(Words.of(turns, device), slots, words[used], places))
        return torch.cat(blocks)

    def _cosines(self, contexts: Contexts, replies: Texts, rows: Tensor) -> Tensor:
        """With the last turn, and half that with the turn before."""
        encoder = self.encoder or default_encoder("auto", contexts.values + replies.values)
        device = self.model.device

        def vectors(texts: list[str], side: Side) -> Tensor:
            return normalize(Inputs(texts, side, device).vectors(encoder).float(), dim=1)

        turns, slots = newest_turns(contexts, 2, device)
        weights = (slots >= 0) * 0.5 ** torch.arange(slots.shape[1], device=device).float()
        x = (vectors(turns, "x")[slots] * weights[..., None]).sum(dim=1)
        y, step = vectors(replies.values, "y"), max(1, _PAIRS_AT_ONCE // rows.shape[1])
        blocks = zip(torch.split(x, step), torch.split(rows.to(device), step), strict=True)
        return torch.cat([(y[picks] @ some[..., None])[..., 0] for some, picks in blocks])

    def effects(self, context: Contexts, reply: Texts) -> list[Effect]:
        """For one pair, with those of its fitted signals. The baseline comes last."""
        cheap = self.cheap.effects(context, reply) if self.cheap else []
        rows = picked(None, context, reply)
        if math.isnan(signal := float(self.signal(context, reply, rows))):
            raise ValueError(NO_SCORE)
        guard = float(self.guards(context, reply, rows))
        found = {name: (value, self.weights.cheap * effect) for name, value, effect in cheap}
        baseline = found.pop("baseline", (0, 0))[1] + self.weights.shift
        value, effect = found.get("echo", (float(guard < 0), 0))
        found["echo"] = value, effect + guard
        found["language model"] = signal, self.weights.language * signal
        ordered = sorted(found.items(), key=lambda item: -abs(item[1][1]))
        return [*((name, *numbers) for name, numbers in ordered), ("baseline", 0.0, baseline)]

    def to_state(self) -> dict[str, Any]:
        state = {name: getattr(self, name) for name in ("shortlist", "probe", "sampled")}
        return state | {"name": self.model.name, "weights": list(self.weights)}

    def restored(self, state: dict[str, Any], cheap: FittedReranker | None) -> "Blend":
        probe, sampled = state["probe"], state["sampled"]
        return replace(
            self,
            cheap=cheap,
            weights=Weights(*map(float, state["weights"])),
            probe=None if probe is None else float(probe),
            sampled=None if sampled is None else saved_floats("sampled", sampled, None),
        )


def _regressed(true: Tensor, wrong: Tensor) -> Tensor:
    """The weights of a logistic regression at even odds, held near the general ones by a prior."""
    prior, doubt, least, most = true.new_tensor([_BEFORE_WEIGHING, _DOUBT, _LEAST, _MOST])
    rows = torch.cat([true, -wrong])
    counts = rows.new_ones(len(rows))
    counts[len(true) :] = len(true) / max(len(wrong), 1)
    # No step by this bound on the curvature can overshoot, however far apart the two kinds lie.
    steps, weights = 1 / (counts @ rows.square() * 3 / 4 + doubt**-2), prior
    for _ in range(500):
        slope = (counts * (-rows @ weights).sigmoid()) @ rows - (weights - prior) / doubt**2
        weights = (weights + steps * slope).clamp(least, most)
    return cast(Tensor, weights)


def _among_best(scores: Tensor, rows: Tensor, count: int) -> Tensor:
    """Which are among each row's best `count` distinct replies. Copies stand or fall together."""
    ordered, by_reply = rows.sort(dim=1, stable=True)
    known = scores.gather(1, by_reply).nan_to_num(-math.inf)
    best = known.argsort(dim=1, descending=True, stable=True)
    ordered, places = ordered.gather(1, best), by_reply.gather(1, best)
    ranks = (ordered.diff(dim=1, prepend=ordered[:, :1] - 1) != 0).cumsum(dim=1)
    return (ranks.scatter(1, places, ranks) <= count) & ~scores.isnan()
