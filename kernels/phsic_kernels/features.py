"""From one side's texts or vectors to features, whose inner products give a kernel."""

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import Tensor

from phsic_kernels.devices import inner_products, is_cpu, upload
from phsic_kernels.encoders.base import Encoded, Encoder, Side
from phsic_kernels.scaling import Fields, Scaling

Values = list[str] | Tensor | Fields
Projection = Callable[["Inputs"], Tensor]

_FLOAT32_RANGE = 1e7  # a linear score is of the fourth power of the vectors' size


class FiniteCheck:
    """Looks for NaN and infinity in many batches of vectors, and reads the answer back once."""

    def __init__(self) -> None:
        self._first: dict[Side, float] = {}
        self._batches: list[tuple[Side, Sequence[int], Tensor, Tensor]] = []

    def largest(self, vectors: Tensor, side: Side, rows: Sequence[int]) -> float:
        """The largest absolute value of the side's first batch, which stands for all of them."""
        if side not in self._first:
            self._first[side] = _largest(vectors, side, rows)
        size, place = torch.linalg.vector_norm(vectors.detach(), math.inf, dim=1).max(dim=0)
        self._batches.append((side, rows, size, place))
        return self._first[side]

    def settle(self) -> None:
        if self._batches:
            are_finite = torch.stack([batch[2] for batch in self._batches]).isfinite().tolist()
            if not all(are_finite):
                side, rows, _, place = self._batches[are_finite.index(False)]
                raise _not_finite(side, rows[int(place)])


class Inputs:
    """Texts or (n, d) vectors. Encodes them once per encoder, and notes the unscorable rows."""

    def __init__(
        self,
        values: Values,
        side: Side,
        device: torch.device,
        rows: Sequence[int] | None = None,
        check: FiniteCheck | None = None,
    ) -> None:
        """`rows` are the positions by which errors name the values. A `check` puts those off."""
        self.side, self.device = side, device
        self.values = upload(values, device) if isinstance(values, Tensor) else values
        is_double = isinstance(values, Tensor) and values.dtype == torch.float64
        self.dtype = torch.float64 if is_double else torch.float32
        self.mask: Tensor | None = None  # the usable rows; None for all
        self.truncated = 0
        self._encoded: dict[object, Encoded] = {}
        self.is_extreme = False  # whether the given numbers are too large or small for float32
        given = self.values
        if isinstance(given, Tensor) and given.is_floating_point() and given.numel():
            named = range(len(given)) if rows is None else rows
            if check is None and self._are_plainly_ordinary(given):
                return
            size = (_largest if check is None else check.largest)(given, side, named)
            self.is_extreme = size != 0 and not 1 / _FLOAT32_RANGE < size < _FLOAT32_RANGE

    def _are_plainly_ordinary(self, given: Tensor) -> bool:
        """Told by one quick pass."""
        if given.dtype != self.dtype or not given.is_contiguous():
            return False
        flat = given.detach().view(-1)
        return len(flat) / _FLOAT32_RANGE**2 < float(flat @ flat) < _FLOAT32_RANGE**2

    @property
    def usable(self) -> Tensor:
        if self.mask is None:
            return torch.ones(len(self), dtype=torch.bool, device=self.device)
        return self.mask

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_text(self) -> bool:
        return isinstance(self.values, list)

    def vectors(self, encoder: Encoder | None) -> Tensor:
        """The given vectors, or the encoded texts with zeros for those that are unscorable."""
        if isinstance(self.values, Tensor):
            return self.values.to(self.dtype)
        if isinstance(self.values, Fields):
            raise ValueError(self.values.refusal(self.side))
        if encoder is None:
            raise ValueError(
                f"{self.side} is text, but the model was fitted on vectors and has no encoder: "
                "pass vectors, or give the kernel the encoder that made them"
            )
        if encoder._source not in self._encoded:
            encoded = encoder.encode_side(self.values, self.side, self.device)
            self._encoded[encoder._source] = encoded
            self.leave_out(~encoded.usable)
            self.truncated = max(self.truncated, encoded.truncated)
        return encoder._select(self._encoded[encoder._source].vectors)

    def scaled(self, scaling: Scaling, encoder: Encoder | None) -> Tensor:
        """Vectors or a table as `scaling` gives them. A blank text is a gap, and so usable."""

        def encode(texts: list[str]) -> Tensor:
            return Inputs(texts, self.side, self.device).vectors(encoder)

        return scaling(self.values, self.side, self.dtype, encode)

    def leave_out(self, unscorable: Tensor) -> None:
        if not is_cpu(self.device) or unscorable.any():
            self.mask = ~unscorable if self.mask is None else self.mask & ~unscorable


def joint_mask(*sides: Inputs) -> Tensor | None:
    """The rows that are usable on every side. None stands for all."""
    masks = [side.mask for side in sides if side.mask is not None]
    return functools.reduce(torch.logical_and, masks) if masks else None


def _largest(vectors: Tensor, side: Side, rows: Sequence[int]) -> float:
    """The largest absolute value, which is finite only if they all are."""
    largest = float(torch.stack(torch.aminmax(vectors.detach())).abs().max())
    if not math.isfinite(largest):
        bad = (~vectors.isfinite().all(dim=1)).nonzero()[:, 0]
        raise _not_finite(side, min(rows[at] for at in bad.tolist()))  # a sample is shuffled
    return largest


def _not_finite(side: Side, row: int) -> ValueError:
    return ValueError(
        f"row {row} of {side} (counted from 0) holds a NaN or an infinite value: "
        "remove or repair that row"
    )


class FeatureMap(ABC):
    """f, such that k(u, v) is f(u) . f(v). A map never changes once it is made."""

    width: int
    input_width = 1

    @abstractmethod
    def __call__(self, inputs: Inputs) -> Tensor:
        """The (n, width) features, in `inputs.dtype` or wider."""

    @abstractmethod
    def to_state(self) -> dict[str, Any]:
        """What was fitted. The kernel that fitted it restores the map from this."""

    def projection(self, mean: Tensor, matrix: Tensor | None) -> Projection:
        """The function (f(inputs) - mean) @ matrix. None stands for the identity."""
        parts = functools.cache(functools.partial(_split, mean))
        rows = None if matrix is None else by_dtype(matrix.T)

        def project(inputs: Inputs) -> Tensor:
            features = self(inputs)
            rounded, rest = parts(features.dtype)
            moved = features - rounded
            moved = (moved if rest is None else moved.sub_(rest)).to(inputs.dtype)
            return moved if rows is None else inner_products(moved, rows(inputs.dtype))

        return project

    def covering(self, inputs: Inputs) -> Self:
        """This map, with new columns if it needs them for `inputs`. Only `Delta`'s ever does."""
        return self

    def union(self, other: Self) -> Self:
        """A map that serves for both, or an error if their features are not comparable."""
        theirs = other.to_state()
        for name, mine in self.to_state().items():
            if isinstance(mine, Tensor | dict):
                if not _are_equal(mine, theirs.get(name)):
                    raise ValueError(
                        "they were fitted on different samples, so their features differ. Fit one "
                        "model, then partial_fit each other shard into its empty_copy(), "
                        "or use phsic fit --like"
                    )
            elif mine != theirs[name]:
                raise ValueError(f"their {name.replace('_', ' ')} is {mine} and {theirs[name]}")
        return self

    def columns_in(self, union: Self, device: torch.device) -> Tensor:
        """Where this map's columns stand among those of a map that grew out of it."""
        return torch.arange(self.width, device=device)


def _are_equal(mine: Any, theirs: Any) -> bool:
    if isinstance(mine, dict) and isinstance(theirs, dict):
        return all(_are_equal(value, theirs[name]) for name, value in mine.items())
    return torch.equal(mine, theirs.to(mine.device)) if isinstance(mine, Tensor) else mine == theirs


class VectorMap(FeatureMap):
    """A map of vectors of one width, which an encoder makes where the inputs are texts.

    Its features are as many, unless a subclass sets another `width`.
    """

    scaling: Scaling | None = None  # which then makes the vectors, out of the inputs' columns

    def __init__(self, encoder: Encoder | None, input_width: int) -> None:
        self.encoder, self.input_width, self.width = encoder, input_width, input_width

    def to_state(self) -> dict[str, Any]:
        scaling = {"scaling": self.scaling.to_state()} if self.scaling else {}
        return {"input_width": self.input_width} | scaling

    def vectors(self, inputs: Inputs) -> Tensor:
        if self.scaling:
            return inputs.scaled(self.scaling, self.encoder)
        vectors = inputs.vectors(self.encoder)
        if vectors.shape[1] != self.input_width:
            source = f" from {self.encoder!r}" if self.encoder else ""
            raise ValueError(
                f"{inputs.side} has vectors of width {vectors.shape[1]}, but the model was fitted "
                f"on width {self.input_width}{source}: pass the kind of input that it was fitted on"
            )
        return vectors


def _split(mean: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor | None]:
    """A mean in `dtype`, and the digits that this drops of a large one."""
    rounded = mean.to(dtype)
    return rounded, None if dtype == mean.dtype else (mean - rounded).to(dtype)


def by_dtype(tensor: Tensor) -> Callable[[torch.dtype], Tensor]:
    """`tensor` in any dtype, contiguous, converted once."""
    return functools.cache(lambda dtype: tensor.to(dtype).contiguous())


class StackedMap(FeatureMap):
    """f = [sqrt(w1) f1, sqrt(w2) f2, ...], the features of w1 k1 + w2 k2 + ..."""

    def __init__(self, weights: Sequence[float], parts: Sequence[FeatureMap]) -> None:
        self.weights, self.parts = list(weights), list(parts)
        self.edges = [0, *itertools.accumulate(part.width for part in parts)]
        self.width = self.edges[-1]
        self.input_width = max(part.input_width for part in parts)

    def __call__(self, inputs: Inputs) -> Tensor:
        blocks = [
            part(inputs) if weight == 1 else part(inputs) * weight**0.5
            for weight, part in zip(self.weights, self.parts, strict=True)
        ]
        return blocks[0] if len(blocks) == 1 else torch.cat(blocks, dim=1)

    def columns_of(self, part: int) -> slice:
        return slice(self.edges[part], self.edges[part + 1])

    def projection(self, mean: Tensor, matrix: Tensor | None) -> Projection:
        """A matrix with rows for only the first parts leaves the others out."""
        if matrix is None:
            return super().projection(mean, None)
        first, *others = (
            part.projection(mean[columns] / weight**0.5, matrix[columns] * weight**0.5)
            for index, (weight, part) in enumerate(zip(self.weights, self.parts, strict=True))
            if (columns := self.columns_of(index)).stop <= len(matrix)
        )
        return lambda inputs: sum((project(inputs) for project in others), first(inputs))

    def to_state(self) -> dict[str, Any]:
        return {"parts": [part.to_state() for part in self.parts]}

    def covering(self, inputs: Inputs) -> Self:
        return type(self)(self.weights, [part.covering(inputs) for part in self.parts])

    def union(self, other: Self) -> Self:
        pairs = zip(self.parts, other.parts, strict=True)
        return type(self)(self.weights, [mine.union(theirs) for mine, theirs in pairs])

    def columns_in(self, union: Self, device: torch.device) -> Tensor:
        parts = zip(self.parts, union.parts, union.edges, strict=False)
        return torch.cat([mine.columns_in(grown, device) + edge for mine, grown, edge in parts])
