"""Passes over the pairs: in this process, or shard by shard on a Dask cluster."""

import functools
import io
import itertools
import pickle
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy as np
from torch import Tensor

from phsic_kernels.devices import in_plain_mode
from phsic_torch.data.columns import Column, joined
from phsic_torch.data.pairs import Batch, Pairs
from phsic_torch.errors import import_extra
from phsic_torch.results import progress_bar

Result = TypeVar("Result")
_Parcel = tuple[bytes, list[tuple[Tensor, str]]]  # a pickle, and its tensors with their devices

_SHARDS_PER_WORKER = 2
_SKIMMING_ROWS = 16_384


@dataclass(frozen=True)
class Shard:
    pairs: Pairs
    first_row: int = 0
    on_rows: Callable[[int], object] | None = None

    def batches(self, size: int) -> Iterator[tuple[range, Column, Column]]:
        """Batches, each with the positions of its rows among all the pairs."""
        start = self.first_row
        for xs, ys in self.pairs.batches(size):
            yield range(start, start + len(xs)), xs, ys
            start += len(xs)
            if self.on_rows:
                self.on_rows(len(xs))


class Passes:
    """Runs a function on every shard. Without a client there is one shard: all the pairs."""

    def __init__(self, pairs: Pairs, client: Any = None) -> None:
        self._client, self._count = client, pairs.known_count()
        self._shards = [Shard(pairs)]
        if client is not None:
            workers = max(len(client.nthreads()), 1)
            self._shards = [Shard(piece) for piece in pairs.shards(workers * _SHARDS_PER_WORKER)]
            *starts, self._count = 0, *itertools.accumulate(self.each("reading", _count_rows))
            self._shards = [Shard(s.pairs, at) for s, at in zip(self._shards, starts, strict=True)]

    def first(self) -> Batch:
        return self._shards[0].pairs.first()

    def allow_rereading(self) -> None:
        self._shards = [replace(shard, pairs=shard.pairs.rereadable()) for shard in self._shards]

    @property
    def is_counted(self) -> bool:
        """If so, the pairs can be read again."""
        return self._count is not None

    def count(self) -> int:
        if self._count is None:
            self.allow_rereading()
            self._count = sum(self.each("reading", _count_rows))
        return self._count

    def rows_at(self, positions: Any) -> Batch:
        """The pairs at a numpy array of distinct positions, in that order."""
        self.allow_rereading()
        order = np.argsort(positions)
        found = self.each("sampling", functools.partial(_rows_at, positions=positions[order]))
        xs, ys = zip(*itertools.chain(*found), strict=True)
        places = np.argsort(order)
        return joined(xs)[places], joined(ys)[places]

    def sample(self, size: int, seed: int) -> tuple[Any, Batch]:
        """Positions drawn from all the rows, in random order, and the pairs there."""
        count = self.count()
        positions = np.random.default_rng(seed).choice(count, min(size, count), replace=False)
        return positions, self.rows_at(positions)

    def each(self, label: str, work: Callable[[Shard], Result]) -> list[Result]:
        """The result for each shard, in order."""
        if self._client is not None:
            return self._gathered(label, self._submitted(work))
        with progress_bar(label, self._count) as bar:
            return [work(replace(self._shards[0], on_rows=bar.update))]

    def total(
        self, label: str, work: Callable[[Shard], Result], merge: Callable[[Result, Result], Result]
    ) -> Result:
        """The results merged in a tree, whose shape does not depend on which worker is faster."""
        if self._client is None:
            return self.each(label, work)[0]
        level = self._submitted(work)
        while len(level) > 1:
            twos = zip(level[::2], level[1::2], strict=False)
            merged = [self._client.submit(_merged, merge, *two, pure=False) for two in twos]
            level = merged + level[2 * len(merged) :]
        result: Result = self._gathered(label, level)[0]
        return result

    def _submitted(self, work: Callable[[Shard], Any]) -> list[Any]:
        # As tasks and not scattered, so that the scheduler can replace what a dead worker held.
        dumps = import_extra("cloudpickle", "dask").dumps
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Sending large graph")
            sent = self._client.submit(bytes, dumps(work), pure=False)
            return [self._client.submit(_run, sent, dumps(s), pure=False) for s in self._shards]

    def _gathered(self, label: str, futures: list[Any]) -> list[Any]:
        distributed = import_extra("distributed", "dask")
        results = []
        try:
            with progress_bar(label, len(futures), " shards") as bar:
                for future in futures:
                    results.append(_unpacked(future.result()))
                    bar.update()
        except distributed.KilledWorker as error:
            raise OSError(
                f"workers keep dying while {label}: see their logs, or give them more memory"
            ) from error
        return results


@in_plain_mode
def _run(work: bytes, shard: bytes) -> _Parcel:
    return _packed(pickle.loads(work)(pickle.loads(shard)))


@in_plain_mode
def _merged(merge: Callable[[Any, Any], Any], first: _Parcel, second: _Parcel) -> _Parcel:
    return _packed(merge(_unpacked(first), _unpacked(second)))


def _packed(result: Any) -> _Parcel:
    """Dask cannot serialise a tensor on a GPU or with a gradient, so they travel on the CPU."""
    tensors: list[tuple[Tensor, str]] = []

    def set_aside(_: object, value: object) -> int | None:
        if not isinstance(value, Tensor):
            return None
        tensors.append((value.detach().cpu(), str(value.device)))
        return len(tensors) - 1

    base = import_extra("cloudpickle", "dask").Pickler
    rest = io.BytesIO()
    type("Packer", (base,), {"persistent_id": set_aside})(rest).dump(result)
    return rest.getvalue(), tensors


def _unpacked(parcel: _Parcel) -> Any:
    rest, tensors = parcel

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, place: int) -> Tensor:
            tensor, device = tensors[place]
            return tensor.to(device)

    return Unpacker(io.BytesIO(rest)).load()


def _count_rows(shard: Shard) -> int:
    return sum(len(rows) for rows, _, _ in shard.batches(_SKIMMING_ROWS))


def _rows_at(shard: Shard, positions: Any) -> list[Batch]:
    found = []
    for rows, xs, ys in shard.batches(_SKIMMING_ROWS):
        start, stop = np.searchsorted(positions, [rows.start, rows.stop])
        wanted = positions[start:stop] - rows.start
        found.append((xs[wanted], ys[wanted]))
    return found
