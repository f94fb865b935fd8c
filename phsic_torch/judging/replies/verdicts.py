"""What a fitted Reranker is: signals, and the judges that weigh them."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from phsic_kernels.checks import saved_floats, whole_number
from phsic_kernels.devices import on_device
from phsic_torch.data.columns import Texts
from phsic_torch.data.contexts import Contexts
from phsic_torch.judging.replies.history import BATCH_ROWS, Variates
from phsic_torch.judging.replies.panel import Panel
from phsic_torch.judging.replies.signals import Described, Queries, Signals
from phsic_torch.judging.replies.terms import Rarity
from phsic_torch.scoring.compact import compact_state, restored_matrices
from phsic_torch.scoring.form import Form
from phsic_torch.scoring.space import Space, Tally

_PAIRS_AT_ONCE = 2**17
_SURE = 8.0
_LINEAR = ("means", "matrices")  # what a compact file folds into the feature maps


def probabilities(logits: Tensor) -> Tensor:
    """Log-odds beyond 8 either way are drawn in, or float32 would round them all to 1 or 0."""
    beyond = (logits.abs() - _SURE).clamp(min=0)
    return (logits - logits.sign() * (beyond - beyond.log1p())).sigmoid()


def count_rows(tally: Tally, usable: Tensor) -> None:
    tally.rows += usable.numel()
    tally.unscorable += int((~usable).sum())


@dataclass(frozen=True)
class Verdicts:
    """It is replaced whole and never edited, so threads can share it and an index can keep it."""

    signals: Signals
    panel: Panel
    count: int  # of training pairs
    mismatched: Tensor  # evenly spaced quantiles of the log-odds of random replies
    probes: Tensor  # the variates of the anchors, from which an approximate search is fitted

    @torch.no_grad()
    def logits(
        self, contexts: Contexts, replies: Texts, rows: Tensor | None, tally: Tally
    ) -> Tensor:
        """The log-odds of n contexts, each with the m replies that `rows` picks, or with all.

        Each distinct text is encoded once, and equal replies get equal scores.
        """
        device = self.signals.space.device
        shape = (len(contexts), len(replies)) if rows is None else rows.shape
        if not math.prod(shape):
            return torch.zeros(shape, device=device)
        distinct, places = replies.distinct()
        places = places.to(device)
        described = self.signals.describe(distinct.values, "y", tally)
        every, blocks = torch.arange(len(distinct), device=device), []
        step = min(max(1, _PAIRS_AT_ONCE // shape[1]), BATCH_ROWS)
        for at in range(0, len(contexts), step):
            queries = self.signals.queries(contexts[at : at + step], tally)
            if rows is None:
                blocks.append(
                    self.judged(queries, described, every.expand(len(queries.slots), -1))[:, places]
                )
            else:
                blocks.append(
                    self.judged(queries, described, places[rows[at : at + step].to(device)])
                )
        logits = torch.cat(blocks)
        count_rows(tally, ~logits.isnan())
        return logits

    def judged(self, queries: Queries, replies: Described, rows: Tensor) -> Tensor:
        logits = self.panel.logits(self.signals.measure(queries, replies, rows))
        return logits.masked_fill(~(queries.usable[:, None] & replies.usable[rows]), math.nan)

    def scores(self, contexts: Contexts, replies: Texts, tally: Tally) -> Tensor:
        """The probability of each context with the reply in its row."""
        return probabilities(
            self.logits(contexts, replies, torch.arange(len(replies))[:, None], tally)[:, 0]
        )

    def to(self, device: torch.device) -> "Verdicts":
        return self.from_state(on_device(self.to_state(), device), self.signals.space.to(device))

    def to_state(self, compact: bool = False) -> dict[str, Any]:
        space, variates = self.signals.space, self.signals.variates.to_state()
        state = {"space": space.to_state()}
        if compact:
            means, matrices = ({s: t.double() for s, t in variates.pop(n).items()} for n in _LINEAR)
            state = compact_state(Form(space, means, dict(matrices)), None)
        return state | {
            "variates": variates,
            "rarity": self.signals.rarity.to_state(),
            "panel": self.panel.to_state(),
            "anchors": self.signals.anchors,
            "count": self.count,
            "mismatched": self.mismatched,
            "probes": self.probes,
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], space: Space) -> "Verdicts":
        saved = state["variates"]
        if "form" in state:
            saved = saved | {
                "means": state["form"]["means"],
                "matrices": restored_matrices(state["form"]["matrices"], space),
            }
        variates = Variates.from_state(saved, space)
        anchors = saved_floats("the anchors", state["anchors"], None, None).float()
        return cls(
            Signals(space, variates, Rarity.from_state(state["rarity"]), anchors),
            Panel.from_state(state["panel"]),
            whole_number("count", state["count"], 1, 2**62),
            saved_floats("the random replies' scores", state["mismatched"], None).float(),
            saved_floats(
                "the sample queries", state["probes"], len(anchors), len(variates.gains)
            ).float(),
        )
