"""One side of a batch of pairs, on its way to becoming features."""

import functools
import math
from collections.abc import Sequence

import torch
from torch import Tensor

from phsic_kernels.devices import is_cpu, upload
from phsic_kernels.encoders.base import Encoded, Encoder, Side

Values = list[str] | Tensor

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
        self._squares: Tensor | None = None
        given = self.values
        if isinstance(given, Tensor) and given.is_floating_point() and given.numel():
            named = range(len(given)) if rows is None else rows
            if check is None and self._are_plainly_ordinary(given):
                return
            size = (_largest if check is None else check.largest)(given, side, named)
            self.is_extreme = size != 0 and not 1 / _FLOAT32_RANGE < size < _FLOAT32_RANGE

    def _are_plainly_ordinary(self, given: Tensor) -> bool:
        """Told by one pass, which a linear fit needs anyway."""
        if given.dtype != self.dtype or not given.is_contiguous():
            return False
        self._squares = self.squares_of(given)
        return given.numel() / _FLOAT32_RANGE**2 < float(self._squares) < _FLOAT32_RANGE**2

    def squares_of(self, features: Tensor) -> Tensor:
        """The sum of their squares, which is known already if they are the given vectors."""
        if features is self.values and self._squares is not None:
            return self._squares
        flat = features.detach().reshape(-1)
        return torch.dot(flat, flat)

    @property
    def usable(self) -> Tensor:
        if self.mask is None:
            return torch.ones(len(self), dtype=torch.bool, device=self.device)
        return self.mask

    def __len__(self) -> int:
        return len(self.values)

    @property
    def is_text(self) -> bool:
        return not isinstance(self.values, Tensor)

    def vectors(self, encoder: Encoder | None) -> Tensor:
        """The given vectors, or the encoded texts with zeros for those that are unscorable."""
        if isinstance(self.values, Tensor):
            return self.values.to(self.dtype)
        if encoder is None:
            raise ValueError(
                f"{self.side} is text, but the model was fitted on vectors and has no encoder: "
                "pass vectors, or give the kernel the encoder that made them"
            )
        if encoder._source not in self._encoded:
            encoded = encoder._encode_side(self.values, self.side, self.device)
            self._encoded[encoder._source] = encoded
            self.leave_out(~encoded.usable)
            self.truncated = max(self.truncated, encoded.truncated)
        return encoder._select(self._encoded[encoder._source].vectors)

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
        bad = (~vectors.isfinite().all(dim=1)).nonzero()
        raise _not_finite(side, rows[int(bad[0])])
    return largest


def _not_finite(side: Side, row: int) -> ValueError:
    return ValueError(
        f"row {row} of {side} (counted from 0) holds a NaN or an infinite value: "
        "remove or repair that row"
    )
