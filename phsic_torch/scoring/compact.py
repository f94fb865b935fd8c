"""A scorer without its training statistics: small to store, and good only for scoring."""

import functools
from dataclasses import dataclass, replace
from typing import Any, cast

import torch
from torch import Tensor

from phsic_kernels.blending import blended, lookalikes
from phsic_kernels.checks import positive_number, saved_floats, warn, whole_number
from phsic_kernels.features import FeatureMap, StackedMap
from phsic_kernels.kernels.base import Kernel, LandmarkMap, stand_in_well, whitening_for
from phsic_kernels.restoring import VECTOR_KERNELS
from phsic_torch.saving import rounded, unrounded
from phsic_torch.scoring.fitted import Fitted
from phsic_torch.scoring.form import Form, quantiles
from phsic_torch.scoring.link import Link
from phsic_torch.scoring.space import SIDES, Space

_QUANTILES = 16_384
_TRIAL_ROWS = 256
_TOLERANCE = 0.003  # the most that rounding one matrix may move its products, of their spread


@dataclass(frozen=True)
class Compacted:
    """Stands in for `Fitted` in a model that was loaded from a compact file."""

    form: Form
    count: int
    hsic: float
    mismatched: Tensor
    probes: Tensor
    link: Link | None

    @property
    def space(self) -> Space:
        return self.form.space

    def to(self, device: torch.device) -> "Compacted":
        form = self.form.within(self.space.to(device))
        mismatched, probes = self.mismatched.to(device), self.probes.to(device)
        return replace(self, form=form, mismatched=mismatched, probes=probes)

    @classmethod
    def state_of(cls, fitted: "Fitted | Compacted") -> dict[str, Any]:
        """A whole fit's sample of features is where rounding is tried."""
        sample = None if isinstance(fitted, Compacted) else fitted.reference.features
        mismatched = quantiles(fitted.mismatched, min(len(fitted.mismatched), _QUANTILES))
        probes = rounded(lookalikes(fitted.probes))
        state = {"count": fitted.count, "hsic": fitted.hsic, "probes": probes}
        if fitted.form.gains is not None and fitted.link:
            state["link"] = vars(fitted.link)
        return state | {"mismatched": mismatched} | compact_state(fitted.form, sample)

    @classmethod
    def from_state(cls, state: dict[str, Any], space: Space) -> "Compacted":
        matrices = restored_matrices(state["form"]["matrices"], space)
        form = Form.from_state(state["form"] | {"matrices": matrices}, space)
        return cls(
            form,
            whole_number("count", state["count"], 2, 2**62),
            positive_number("hsic", state["hsic"], or_zero=True),
            saved_floats("the mismatched scores", state["mismatched"], None).double(),
            saved_floats("the sample queries", state["probes"], None, form.width).float(),
            Link.from_state(state["link"]) if "link" in state else None,
        )


def compact_state(form: Form, sample: dict[str, Tensor] | None) -> dict[str, Any]:
    """A form and its space. Each side's matrix becomes one block for each of its kernels.

    A landmark map's whitening absorbs its block, which is then the identity and is stored as None.
    With no `sample`, the form came from a compact file: its other blocks are rounded if they were.
    """
    space, state = form.space.to_state(), form.to_state()
    state["means"], state["matrices"] = {}, {}
    for side in SIDES:
        stacked, matrix = form.space.maps[side], form.matrices[side]
        kernels, parts = form.space.recipes[side].learnt, space[side]["map"]["parts"]
        pairs = zip(kernels, stacked.parts, strict=False)
        if matrix is None and any(_is_telling(p) and not _can_fold(k, p) for k, p in pairs):
            matrix = torch.eye(len(form.means[side]), dtype=torch.float64, device=form.space.device)
        means, blocks = [], []
        for at, kernel in enumerate(kernels):
            part, columns = stacked.parts[at], stacked.columns_of(at)
            mean = form.means[side][columns].double()
            block: Any = None if matrix is None else matrix[columns].double()
            if _is_telling(part):
                # An older compact file has folded its block already, and its mean with it.
                was_folded = isinstance(part, LandmarkMap) and not part.is_whitened()
                part, change = _on_safe_landmarks(part, mean.device)
                parts[at] |= part.to_state()
                mean = torch.linalg.pinv(change.T) @ mean if was_folded else change @ mean
                block = change if block is None else change @ block
            if _can_fold(kernel, part):
                parts[at] |= _folded(part, block)
                mean, block = mean if block is None else mean @ block, None
            elif block is not None and sample is not None and part is stacked.parts[at]:
                block = _rounded_if_harmless(block, sample[side][:, columns].double() - mean)
            elif block is not None and torch.equal(block.float().double(), block):
                block = rounded(block)
            means.append(mean)
            blocks.append(block)
        state["means"][side] = torch.cat(means)
        state["matrices"][side] = None if matrix is None else blocks
    return {"space": space, "form": state}


def restored_matrices(blocks: dict[str, Any], space: Space) -> dict[str, Tensor | None]:
    """Each side's matrix, from the blocks that `compact_state` made of it."""
    matrices: dict[str, Tensor | None] = {}
    for side, stacked in space.maps.items():
        eye = functools.partial(torch.eye, dtype=torch.float32, device=space.device)
        saved = zip(stacked.parts, blocks[side] or (), strict=False)
        whole = [eye(part.width) if block is None else block for part, block in saved]
        matrices[side] = torch.cat(whole) if whole else None
    return matrices


def _is_telling(part: FeatureMap) -> bool:
    if isinstance(part, StackedMap):
        return any(map(_is_telling, part.parts))
    return isinstance(part, LandmarkMap) and part.is_telling


def _on_safe_landmarks(part: Any, device: torch.device) -> tuple[FeatureMap, Tensor]:
    """A map on means of the landmarks, and the matrix from the old features to the new.

    A function of the old features becomes the nearest one in the span of the new. What it loses is
    mostly the narrow peak that it had at each training text.
    """
    if not _is_telling(part):
        return part, torch.eye(part.width, dtype=torch.float64, device=device)
    if isinstance(part, StackedMap):
        parts, changes = zip(*(_on_safe_landmarks(p, device) for p in part.parts), strict=True)
        return StackedMap(part.weights, parts), cast(Any, torch).block_diag(*changes)
    similarity_to, means = part.similarity_to, blended(part.landmarks, part.landmarks)
    if not stand_in_well(similarity_to, part.landmarks, means):
        warn(
            "this kernel is so narrow that the model rests on single training rows, which a "
            "compact file leaves out, so its scores will differ much: widen the kernel, or save "
            "it without `compact=True`"
        )
    whitening = whitening_for(similarity_to, means)
    across = similarity_to(part.landmarks.double())(means.double())
    change = whitening.double() @ across @ part.whitening.double().T
    return LandmarkMap(part.encoder, similarity_to, means, whitening, part.bandwidth, False), change


def _can_fold(kernel: Kernel, part: FeatureMap) -> bool:
    # A user's kernel keeps its true whitening, by which loading tells that its code has changed.
    return type(part) is LandmarkMap and type(kernel) in VECTOR_KERNELS.values()


def _folded(part: Any, block: Tensor | None) -> dict[str, Any]:
    """The matrices of the landmark map whose features are those of `part` times `block`."""
    landmarks, whitening = part.landmarks.double(), part.whitening.double()
    whitening = whitening if block is None else block.T @ whitening
    # Between two landmarks lies a row that is like the data, and is itself no landmark.
    trial = torch.lerp(landmarks, landmarks.roll(1, 0), 0.25)[:_TRIAL_ROWS]
    exact = part.similarity_to(landmarks)(trial)
    stored: Any = rounded(landmarks)
    moved = part.similarity_to(unrounded(stored).double())(trial)
    if not _is_close(moved @ whitening.T, exact @ whitening.T):
        stored = part.landmarks
    small: Any = rounded(whitening)
    if not _is_close(exact @ unrounded(small).double().T, exact @ whitening.T):
        small = whitening.to(part.whitening.dtype)
    return {"landmarks": stored, "whitening": small}


def _rounded_if_harmless(block: Tensor, rows: Tensor) -> Any:
    small = rounded(block)
    return small if _is_close(rows @ unrounded(small).double(), rows @ block) else block


def _is_close(found: Tensor, exact: Tensor) -> bool:
    return bool((found - exact).norm() <= _TOLERANCE * (exact - exact.mean(dim=0)).norm())
