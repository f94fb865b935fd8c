"""One side of a batch of pairs, on its way to becoming features."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from phsic_kernels.encoders.base import Encoded, Encoder, Side

Values = list[str] | Tensor


class Inputs:
    """Texts or (n, d) vectors. Encodes them once per encoder, and notes the unscorable rows."""

    def __init__(
        self, values: Values, side: Side, device: torch.device, rows: Sequence[int] | None = None
    ) -> None:
        """`rows` are the positions by which errors name the values."""
        self.side, self.device = side, device
        self.values = values.to(device) if isinstance(values, Tensor) else values
        is_double = isinstance(values, Tensor) and values.dtype == torch.float64
        self.dtype = torch.float64 if is_double else torch.float32
        self.usable = torch.ones(len(values), dtype=torch.bool, device=device)
        self.truncated = 0
        self._encoded: dict[object, Encoded] = {}
        self.largest = 1.0  # of the given numbers, by size
        if isinstance(self.values, Tensor):
            self.largest = _largest(self.values, side, range(len(values)) if rows is None else rows)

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
        self.usable = self.usable & ~unscorable


def _largest(vectors: Tensor, side: Side, rows: Sequence[int]) -> float:
    """The largest absolute value, which is finite only if they all are."""
    if not vectors.is_floating_point() or not vectors.numel():
        return 1.0
    largest = float(torch.stack(torch.aminmax(vectors.detach())).abs().max())
    if not math.isfinite(largest):
        bad = (~vectors.isfinite().all(dim=1)).nonzero()
        raise ValueError(
            f"row {rows[int(bad[0])]} of {side} (counted from 0) holds a NaN or an infinite "
            "value: remove or repair that row"
        )
    return largest
