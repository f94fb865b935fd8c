"""The Reranker's judges. Each has its own kinds of wrong reply, and a reply must pass them all.

One judge for all the kinds would have to learn that likeness is good, but too much of it is bad.
That spoils search, where the likest text is the right one.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import logsigmoid

from phsic_kernels.checks import positive_number
from phsic_torch.judging.judge import Judge, calibration
from phsic_torch.judging.replies.negatives import COLUMNS, of_kind
from phsic_torch.judging.replies.signals import NAMES, NEAREST, OF_ECHOES, TAUGHT

_ECHO_NAMES = tuple(NAMES[at] for at in OF_ECHOES)
_PRIOR, _TAUGHT_PRIOR = 10.0, 30.0
_GIVEN_WEIGHT = 64.0  # of a pair's given negatives together: four times that of its random ones
_FAMILIES = {
    "kernel": "all",
    **dict.fromkeys(("cosine", "words", "spelling", "style"), "last turn"),
    **dict.fromkeys(("length", "taught"), "reply"),
}


@dataclass(frozen=True)
class Panel:
    main: Judge  # against random replies, and those that borrow a word
    echo: Judge
    taught: Judge | None = None  # the main one, after learning the user's negatives too
    scale: float = 1.0
    shift: float = 0.0

    @classmethod
    def fit(cls, measured: Tensor, weights: Tensor, has_history: bool, seed: int) -> "Panel":
        """From the groups of a `Lesson`."""

        def against(*kinds: str) -> tuple[Tensor, Tensor]:
            columns = [column for kind in ("true", *kinds) for column in COLUMNS[kind]]
            return measured[:, columns], weights[:, columns]

        true, random = (of_kind(kind, measured, weights) for kind in ("true", "random"))
        shown, counted = against("random", "borrowed")
        # Without history the nearest turn is the last one, which no longer holds once in use.
        unseen = [] if has_history else NEAREST
        shown[..., [TAUGHT, *unseen]] = 0
        main = Judge.fit(NAMES, shown, counted, units=32, seed=seed, prior=_PRIOR)
        shown, counted = against("echo")
        echo = Judge.fit(_ECHO_NAMES, shown[..., OF_ECHOES], counted, units=8, seed=seed, steps=300)
        panel = cls(main.calibrated(true, random), echo)
        if not weights[:, COLUMNS["given"]].any():
            return panel

        shown, counted = against("random", "given")
        shown[..., unseen] = 0
        given = slice(1 + len(COLUMNS["random"]), None)
        rows = counted[:, given].any(dim=1)
        if counted[rows, 0].mean() < 0.5:  # the negatives came on rows with no true reply
            rows = counted.any(dim=1)
        shown, counted = shown[rows], counted[rows]
        per_row = counted[:, given].sum(dim=1).mean().clamp(min=1)
        counted[:, given] *= _GIVEN_WEIGHT / per_row
        taught = panel.main.tuned(shown, counted, seed=seed, prior=_TAUGHT_PRIOR)
        panel = replace(panel, taught=taught)
        scale, shift = calibration(panel._fit_of(true), panel._fit_of(random))
        return replace(panel, scale=scale, shift=shift)

    def logits(self, measured: Tensor) -> Tensor:
        """The log-odds of true against random, from (..., signals)."""
        return self._fit_of(measured) * self.scale + self.shift + self._echo_penalty(measured)

    def effects(self, measured: Tensor) -> list[tuple[str, float, float]]:
        """For one pair, each family's name, chief value and part in the log-odds.

        The signals of a family are so alike that their separate parts largely cancel.
        """
        effects, baseline = self.main.effects(measured)
        effects[TAUGHT] = self._fit_of(measured) - self.main.logits(measured)
        rows = [("echo", float(measured[NEAREST].max()), float(self._echo_penalty(measured)))]
        for family, chief in _FAMILIES.items():
            members = [at for at, name in enumerate(NAMES) if name.split(":")[0].endswith(family)]
            value = measured[NAMES.index(f"{family}: {chief}")]
            rows.append((family, float(value), float(effects[members].sum()) * self.scale))
        rows.sort(key=lambda row: -abs(row[2]))
        return [*rows, ("baseline", 0.0, float(baseline) * self.scale + self.shift)]

    def _fit_of(self, measured: Tensor) -> Tensor:
        """The odds against a reply add up over the kinds of wrong reply."""
        logits = self.main.logits(measured)
        if self.taught is None:
            return logits
        return -torch.logaddexp(-logits, -self.taught.logits(measured))

    def _echo_penalty(self, measured: Tensor) -> Tensor:
        """Next to nothing until a reply is more likely an echo than not, and then decisive."""
        return 2 * logsigmoid(4 * self.echo.logits(measured[..., OF_ECHOES]))

    def to_state(self) -> dict[str, Any]:
        return {k: v.to_state() if isinstance(v, Judge) else v for k, v in vars(self).items()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> "Panel":
        main, echo = Judge.from_state(state["main"]), Judge.from_state(state["echo"])
        taught = None if state["taught"] is None else Judge.from_state(state["taught"])
        if (main.names, (taught or main).names, echo.names) != (NAMES, NAMES, _ECHO_NAMES):
            raise ValueError("its judges weigh other signals than this phsic-torch measures")
        return cls(
            main, echo, taught, positive_number("scale", state["scale"]), float(state["shift"])
        )
