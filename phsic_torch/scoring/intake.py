"""Taking batches of features into the statistics, with nothing read back until the last."""

import torch
from torch import Tensor

from phsic_kernels.checks import warn
from phsic_kernels.devices import is_cpu
from phsic_kernels.products import column_products, inner_products, transposed

_BLOCK = 384  # rows of a product at a time, which stay in the cache and skip a symmetric half
OPEN_BATCHES = 64  # on a CPU, whose batches are many, the most whose sums are kept apart
_PROVISIONAL_ROWS, _RUN = 64, 16
_OUTLYING = 20  # times the length that nine rows in ten stay within
BOUNDED = 4  # longer than the features of kernels that end at 1, even of a sum of several


class Notes:
    """A row of numbers for each open batch.

    On a CPU they go into one table. Small tensors that outlive their batches would keep the
    allocator from reusing the large blocks between them, and memory would grow by gigabytes.
    """

    def __init__(self, width: int, device: torch.device) -> None:
        self._rows: list[Tensor] = []
        self._table, self._length = None, 0
        if is_cpu(device):
            self._table = torch.empty(OPEN_BATCHES, width, dtype=torch.float64, device=device)

    def append(self, row: Tensor) -> None:
        if self._table is None:
            self._rows.append(row)
        else:
            self._table[self._length] = row
            self._length += 1

    def stacked(self) -> Tensor:
        """As (batches, width), in float64."""
        if self._table is None:
            return torch.stack(self._rows).double().view(len(self._rows), -1)
        return self._table[: self._length]


class Intake:
    """Adds the products of batches to `comoments`, each batch about a rough mean of its own."""

    def __init__(self, comoments: dict[str, Tensor]) -> None:
        self._comoments = comoments
        self._counts: list[int | Tensor] = []
        device, widths = comoments["xy"].device, dict(zip("xy", comoments["xy"].shape, strict=True))
        self._shifts = {side: Notes(width, device) for side, width in widths.items()}
        self._sums = {side: Notes(width, device) for side, width in widths.items()}

    def __len__(self) -> int:
        return len(self._counts)

    def add(self, features: dict[str, Tensor], dtype: torch.dtype, usable: Tensor | None) -> None:
        """Multiply in `dtype`. The rows that are not `usable` count for nothing."""
        count = len(features["x"])
        step, centred = max(1, count // _PROVISIONAL_ROWS), {}
        if usable is not None:
            shares = usable[::step] / usable[::step].sum().clamp(min=1)
        for side, rows in features.items():
            sample = rows[::step]
            shift = sample.mean(dim=0) if usable is None else shares.to(rows.dtype) @ sample
            if is_cpu(rows.device) and _is_small(shift, sample):
                shift, rows = shift * 0, rows.to(dtype)
            else:
                rows = (rows - shift).to(dtype)
            centred[side] = rows if usable is None else rows * usable[:, None]
            self._shifts[side].append(shift)
            self._sums[side].append(_column_sums(centred[side]))
        kept = count if usable is None else usable.sum()
        self._counts.append(int(kept) if is_cpu(features["x"].device) else kept)
        self._add_products(centred)

    def _add_products(self, centred: dict[str, Tensor]) -> None:
        if len(self._comoments) == 1:
            self._comoments["xy"] += column_products(centred["x"], centred["y"])
            return
        columns = {side: transposed(rows) for side, rows in centred.items()}
        for name, total in self._comoments.items():
            left, right = columns[name[0]], columns[name[1]]
            if name == "xy":
                total += inner_products(left, right)
                continue
            block = _BLOCK if is_cpu(total.device) else -(-len(total) // 2)
            for at in range(0, len(total), block):
                total[at : at + block, at:].add_(inner_products(left[at : at + block], right[at:]))

    def close(self) -> tuple[int, dict[str, Tensor]]:
        """Move the products to the mean of all the rows. Gives their number, and that mean."""
        on_device = [count for count in self._counts if isinstance(count, Tensor)]
        read = iter(torch.stack(on_device).tolist() if on_device else [])
        listed = [next(read) if isinstance(count, Tensor) else count for count in self._counts]
        counts = self._comoments["xy"].new_tensor(listed)[:, None]
        means, gaps = {}, {}
        for side in "xy":
            rests = self._sums[side].stacked() / counts.clamp(min=1)
            each = self._shifts[side].stacked() + rests
            means[side] = each[0] + (counts * (each - each[0])).sum(dim=0) / max(sum(listed), 1)
            gaps[side] = torch.cat([each - means[side], rests])
        weights = torch.cat([counts, -counts])
        for name, total in self._comoments.items():
            total.addmm_((gaps[name[0]] * weights).T, gaps[name[1]])
        return sum(listed), means


def _column_sums(rows: Tensor) -> Tensor:
    if is_cpu(rows.device) and len(rows) % _RUN**2 == 0:
        # As a few long runs at a time, so that a CPU's threads read memory in order.
        runs = rows.reshape(-1, _RUN, _RUN * rows.shape[1]).sum(dim=1)
        return runs.view(-1, rows.shape[1]).sum(dim=0)
    return rows.sum(dim=0)


def _is_small(mean: Tensor, sample: Tensor) -> bool:
    """So small a mean costs no digits, and subtracting it would cost a pass."""
    return bool((mean.abs() <= (sample - mean).abs().mean(dim=0) * 2).all())


def warn_of_outliers(side: str, mean_square: float, sample: Tensor) -> None:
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
