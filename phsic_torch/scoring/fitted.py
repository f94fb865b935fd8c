"""A kernel scorer's fit: a pass over the pairs, what is kept of them, and what follows."""

import functools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.checks import saved_floats, warn
from phsic_kernels.devices import on_device, upload
from phsic_kernels.kernels.linear import Linear
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.scoring.form import TOO_LARGE, Form
from phsic_torch.scoring.held_out import Calibration, calibrated_on_sample
from phsic_torch.scoring.independence import p_value
from phsic_torch.scoring.link import Link
from phsic_torch.scoring.moments import BOUNDED, Intake, Moments, added, require_room
from phsic_torch.scoring.solver import PMISolver, Sided, Solver
from phsic_torch.scoring.space import SIDES, Rows, Space, Tally

_REFERENCE_ROWS, _LEAST_TO_HOLD_OUT = 512, 100
_GROWTH = 8
_OUTLYING = 20  # times the length that nine rows in ten stay within


@dataclass(frozen=True)
class Reference:
    """The features of a small random sample of the pairs, for percentiles and p-values.

    It holds the rows with the lowest lots. Lots depend on position alone, not on batching.
    """

    lots: Tensor
    features: dict[str, Tensor]

    def __getitem__(self, rows: Tensor) -> "Reference":
        features = {side: each.index_select(0, rows) for side, each in self.features.items()}
        return Reference(self.lots[rows], features)

    def lowest(self) -> "Reference":
        return self[self.lots.topk(min(len(self.lots), _REFERENCE_ROWS), largest=False).indices]

    def merged(self, *others: "Reference") -> "Reference":
        parts = on_device([vars(part) for part in (self, *others)], self.lots.device)
        features = {s: torch.cat([part["features"][s] for part in parts]) for s in self.features}
        return Reference(torch.cat([part["lots"] for part in parts]), features).lowest()

    __add__ = merged


class Gathering:
    """The moments and the reference sample of the batches so far. They stay on the device."""

    def __init__(self, space: Space, solver: Solver, tally: Tally) -> None:
        self._space, self._seed, self._tally = space, solver.seed, tally
        self._moments = Moments.empty(space.widths, solver.comoments, space.device)
        self._intake, zeros = Intake(self._moments), self._moments.means["x"].new_zeros
        features = {side: zeros(0, width).float() for side, width in space.widths.items()}
        self._reference = Reference(zeros(0), features)
        self._waiting: list[Reference] = []  # since a merge copies the whole sample

    def add(self, batch: Rows, first_lot: int) -> None:
        x, y = self._space.inputs(batch, self._tally.check)
        features = {"x": self._space.maps["x"](x), "y": self._space.maps["y"](y)}
        usable = self._tally.note(x, y)
        self._intake.add(features, torch.promote_types(x.dtype, y.dtype), usable)
        generator = np.random.Generator(np.random.PCG64(self._seed).advance(first_lot))
        lots = upload(torch.from_numpy(generator.random(len(x))), x.device)
        lots = lots if usable is None else lots.masked_fill(~usable, 1)  # a blank never wins
        new, held = Reference(lots, features), self._reference.lots
        can_sift = lots.is_cpu and len(held) == _REFERENCE_ROWS  # a GPU would have to be waited for
        new = new[(lots < held[-1]).nonzero()[:, 0]] if can_sift else new.lowest()
        if len(new.lots):
            self._waiting.append(new)
        if sum(len(part.lots) for part in self._waiting) >= _REFERENCE_ROWS:
            self._reference, self._waiting = self._reference.merged(*self._waiting), []

    def gathered(self) -> tuple[Moments, Reference]:
        self._intake.close()
        sample = self._reference.merged(*self._waiting)
        sample = sample[(sample.lots < 1).nonzero()[:, 0]]
        for side, mean in self._moments.means.items():
            mean_square = float(self._moments.variances(side).sum() + mean @ mean)
            _warn_of_outliers(side, mean_square, sample.features[side])
        return self._moments, sample


def _warn_of_outliers(side: str, mean_square: float, sample: Tensor) -> None:
    """Under a kernel with no upper bound, a few rows can make up a covariance by themselves.

    They do if the squared length of all the rows averages twice that of a sample's usual rows.
    """
    if mean_square <= BOUNDED**2 or not len(sample):
        return
    lengths = torch.linalg.vector_norm(sample.double(), dim=1)
    usual = lengths.kthvalue(max(1, len(lengths) * 9 // 10)).values
    if usual > 0 and mean_square > 2 * lengths[lengths <= _OUTLYING * usual].square().mean():
        warn(
            f"a few rows of {side} are so much larger than the rest that they decide the fit: "
            "remove them, or use Cosine() or Gaussian(), which withstand outliers"
        )


@dataclass(eq=False)
class Fitted:
    """It is never changed, but for what is worked out on first use."""

    space: Space
    solver: Solver
    moments: Moments
    reference: Reference
    first_link: Link | None = None  # from the default fit, which held out a larger sample
    is_from_before_links: bool = False

    def __getstate__(self) -> dict[str, Any]:
        return vars(self).copy()  # another thread may be adding to it

    @property
    def count(self) -> int:
        return self.moments.count

    @cached_property
    def form(self) -> Form:
        return self.solver.solve(self.space, self.moments)

    @cached_property
    def link(self) -> Link | None:
        """The first fit's, until the pairs have changed too much in number for it to hold."""
        if self.first_link and 1 / _GROWTH <= self.count / self.first_link.count <= _GROWTH:
            return self.first_link
        found = None if self.is_from_before_links else self.calibrated()
        return found.link if found else None

    def calibrated(self) -> Calibration | None:
        """A link from the reference sample, and that sample's held-out bits."""
        assert isinstance(self.solver, PMISolver)
        return calibrated_on_sample(self.space, self.solver, self.moments, self.reference.features)

    @property
    def hsic(self) -> float:
        return self.solver.hsic(self.space, self.moments)

    def p_value(self, permutations: int = 999) -> float:
        """Under `Linear` the features are the user's columns, whose units must not matter."""
        space, features = self.space, self.reference.features
        return p_value(
            self.moments,
            {side: features[side][:, : space.kernel_width(side)] for side in SIDES},
            standardised=[s for s in SIDES if isinstance(space.recipes[s].main, Linear)],
            permutations=permutations,
            seed=self.solver.seed,
        )

    @property
    def probes(self) -> Tensor:
        """The vectors of sample queries, for which an index arranges its responses."""
        return self.form.vectors_of_features(self.reference.features["x"], "x").float()

    @cached_property
    def mismatched(self) -> Tensor:
        """The sorted scores of each sampled x with every other sampled y.

        The sample is first taken out of the moments: a model scores the texts that it has seen
        differently, even in other pairs.
        """
        space, moments, features = self.space, self.moments, self.reference.features
        if moments.count >= _LEAST_TO_HOLD_OUT:
            features = {side: rows[: moments.count // 4] for side, rows in features.items()}
            held = Moments.empty(space.widths, self.solver.comoments, space.device)
            held.absorb(features, torch.float64)
            moments = moments - held
        form = self.solver.solve(space, moments)
        a, b = (form.vectors_of_features(features[side], side) for side in SIDES)
        return (a @ b.T)[~torch.eye(len(a), dtype=torch.bool, device=a.device)].sort().values

    def warn_of_poor_start(self) -> None:
        """Say so if these pairs are too few, or too alike, to fix the features of all to come."""
        for side, recipe in self.space.recipes.items():
            rows = self.reference.features[side][:, self.space.columns(side, "main")]
            if recipe.main.rows_to_sample() and len(rows) > 1 and rows.allclose(rows[0], atol=1e-5):
                warn(
                    f"the first partial_fit fixes the landmarks, and its {side} is all one value, "
                    "so later values will hardly be told apart: shuffle the pairs, or use "
                    "Delta() for labels"
                )
        kernels = (k for r in self.space.recipes.values() for _, k in r.main.weighted_terms())
        if self.count < (rank := max((k.rank for k in kernels if k.rows_to_sample()), default=0)):
            warn(
                f"the first partial_fit fixes the landmarks, and it had only {self.count:,} pairs "
                f"for a rank of {rank:,}: give it more, or pass the whole stream to fit"
            )

    def __add__(self, other: "Fitted") -> "Fitted":
        union = self.space.union(other.space)
        if replace(other.solver, seed=self.solver.seed) != self.solver:
            raise ValueError(
                "cannot merge models that chose different settings. Fit one model, then "
                "partial_fit each other shard into its empty_copy(), or use phsic fit --like"
            )
        moments, reference = added(self._within(union), other._within(union))
        return replace(self, space=union, moments=moments, reference=reference)

    def _within(self, union: Space) -> tuple[Moments, Reference]:
        """What was kept, in the columns of a space that grew out of this one."""
        space, widths = self.space, union.widths
        if space.widths == widths:
            return self.moments, self.reference
        columns = Sided({s: space.maps[s].columns_in(union.maps[s], space.device) for s in SIDES})
        features = {
            side: rows.new_zeros(len(rows), widths[side]).index_copy_(1, columns[side], rows)
            for side, rows in self.reference.features.items()
        }
        return self.moments.widened(columns, widths), Reference(self.reference.lots, features)

    def to(self, device: torch.device) -> "Fitted":
        state = on_device(self.to_state(), device)
        return self.from_state(state, self.space.to(device), self.solver)

    def to_state(self) -> dict[str, Any]:
        statistics = {"moments": self.moments.to_state(), "reference": vars(self.reference)}
        state: dict[str, Any] = {
            "statistics": statistics,
            "form": self.form.to_state() if self.count >= 2 else None,
        }
        if isinstance(self.solver, PMISolver) and not self.is_from_before_links:
            state |= {
                "link": self.first_link and vars(self.first_link),
                "solver": vars(self.solver),
            }
        return state

    @classmethod
    def from_state(cls, state: dict[str, Any], space: Space, solver: Solver) -> "Fitted":
        moments = Moments.from_state(state["statistics"]["moments"], space.widths, solver.comoments)
        sample = state["statistics"]["reference"]
        lots = saved_floats("the lots", sample["lots"], None).double()[:_REFERENCE_ROWS]
        features = {
            side: saved_floats("the reference sample", sample["features"][side], len(lots), width)
            for side, width in space.widths.items()
        }
        link = Link.from_state(state["link"]) if state.get("link") else None
        solver = PMISolver(**state["solver"]) if "solver" in state else solver
        fitted = cls(space, solver, moments, Reference(lots, features), link, "link" not in state)
        if state["form"] is not None:
            fitted.form = Form.from_state(state["form"], space)
        return fitted


def fit_pairs(passes: Passes, space: Space, solver: Solver, before: int) -> tuple[Fitted, Tally]:
    """One pass over the pairs, which follow so many that were fitted `before`."""
    require_room(space.widths, solver.comoments, space.device)
    work = functools.partial(_gathered_from, space, solver, before)
    moments, reference, tally = passes.total("fitting", work, added)
    if not all(total.sum().isfinite() for total in moments.comoments.values()):
        raise ValueError(TOO_LARGE)
    return Fitted(space, solver, moments, reference), tally


@torch.no_grad()
def _gathered_from(space: Space, solver: Solver, before: int, shard: Shard) -> list[Any]:
    gathering = Gathering(space, solver, tally := Tally())
    with tally.put_off(space.device):
        for batch in shard.batches(space.fitting_rows()):
            gathering.add(batch, before + batch[0].start)
    return [*gathering.gathered(), tally]
