"""Passing chosen records through unchanged."""

import contextlib
import os
from collections.abc import Sequence
from typing import Any, BinaryIO

import numpy as np

from phsic_torch.errors import InputError
from phsic_torch.io import PairFile, sinks
from phsic_torch.io.atomic import PathLike, atomic_writes, check_outputs
from phsic_torch.io.chunks import take


def write_selected(
    pairs: PairFile,
    keep: Any,
    outputs: Sequence[PathLike],
    rejected: Sequence[PathLike] = (),
) -> None:
    """Write the records whose flag in `keep` is true, in order and in the input's format.

    `outputs` has one path for a table and two for aligned files. The other records go to
    `rejected`, if given. No file is replaced until all are complete.
    """
    keep = np.asarray(keep)
    if keep.dtype != bool or keep.ndim != 1:
        raise TypeError(f"keep must hold one bool a pair, got {keep.dtype} of shape {keep.shape}")
    groups = [_as_list(outputs), *([_as_list(rejected)] if rejected else [])]
    side_count = len(pairs._parts[0].sides)
    if any(len(group) != side_count for group in groups):
        raise ValueError(
            "two aligned files need two outputs, one for each side"
            if side_count == 2
            else "one table needs one output"
        )
    paths = [path for group in groups for path in group]
    check_outputs(paths, pairs.paths)
    with atomic_writes(paths) as streams:
        _copy(pairs, [keep, ~keep][: len(groups)], paths, streams)


def _as_list(paths: Sequence[PathLike] | PathLike) -> list[PathLike]:
    return [paths] if isinstance(paths, str | os.PathLike) else list(paths)


def _copy(
    pairs: PairFile, masks: list[Any], paths: list[PathLike], streams: list[BinaryIO]
) -> None:
    by_side = zip(*(part.sides for part in pairs._parts), strict=True)
    tables = [sinks.common_table(list(sides)) for sides in by_side]
    targets = [(mask, side) for mask in masks for side in range(len(tables))]
    total = len(masks[0])
    with contextlib.ExitStack() as stack:
        opened = []
        for (mask, side), path, stream in zip(targets, paths, streams, strict=True):
            sinks.warn_of_other_suffix(os.fspath(path), tables[side].format)
            sink = sinks.verbatim_sink(stream, tables[side], int(mask.sum()))
            opened.append(stack.enter_context(sinks.closing(sink)))
        done = 0
        for part, chunk in pairs._chunks(records=True):
            for (mask, side), sink in zip(targets, opened, strict=True):
                rows = np.flatnonzero(mask[done : done + len(chunk)])
                sink.write(part.sides[side].table, take(chunk.records[side], rows))
            done += len(chunk)
        if done != total:
            raise InputError(
                f"{pairs.paths[0]} holds {done:,} pairs, but {total:,} were judged. "
                "Did it change while it was being read?"
            )
