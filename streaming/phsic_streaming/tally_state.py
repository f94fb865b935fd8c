"""A tally as plain values and tensors, and back. The buffer is saved as it is, uncounted, so that
a resumed count goes on exactly as an unbroken one would."""

from collections.abc import Iterable
from dataclasses import asdict

import torch
from torch import Tensor

from phsic_streaming.audit import Audit
from phsic_streaming.counters.exact import ExactCounter
from phsic_streaming.keys import split
from phsic_streaming.saved_state import State, require, saved_vector
from phsic_streaming.settings import Settings
from phsic_streaming.tally import Tally


def to_state(tally: Tally) -> State:
    return {
        "settings": asdict(tally.settings) | {"stop_words": list(tally.settings.stop_words)},
        "symmetric": tally.symmetric,
        "pairings": list(tally.pairings),
        "vocabulary": tally.vocabulary.to_state(),
        "marginals": tally.marginals.to_state(len(tally.vocabulary)),
        "buffer": tally.buffer.to_state(),
        "counter": tally.counter.to_state(),
        "candidates": tally.candidates.keys if tally.candidates else None,
        "audit": tally.audit.to_state() if tally.audit else None,
    }


def from_state(state: State, device: torch.device) -> Tally:
    settings = Settings(**state["settings"])
    if settings.is_sketch:  # checked before the budget is allocated
        cells = state["counter"]["cells"]
        require(isinstance(cells, Tensor) and settings.memory < cells.nbytes + 16, "cells")
    tally = Tally(settings, device)
    tally.symmetric, tally.pairings = bool(state["symmetric"]), list(state["pairings"])
    require(all(isinstance(pairing, str) for pairing in tally.pairings), "pairings")
    tally.vocabulary.restore(state["vocabulary"])
    words = len(tally.vocabulary)
    require(tally.pairings or not tally.symmetric, "pairings")
    require(all(tally.vocabulary.normalize(w) == w for w in tally.vocabulary.words), "vocabulary")
    tally.marginals.restore(state["marginals"], words)
    tally.buffer.restore(state["buffer"], words, device)
    require(all(part.symmetric or not tally.symmetric for part in tally.buffer.parts), "buffer")
    tally.counter.restore(state["counter"])
    if tally.candidates:
        tally.candidates.keys = saved_vector(state, "candidates", device, within=(0, 2**62))
        _check_keys([tally.candidates.keys], tally)
    if state["audit"] is not None or tally.candidates or not tally.has_exact_counts:
        require(state["audit"] is not None, "audit")
        tally.audit = Audit(device)
        tally.audit.restore(state["audit"])
        _check_keys((keys for keys, _ in tally.audit.rows.chunks()), tally)
    if isinstance(tally.counter, ExactCounter):
        _check_keys((keys for keys, _ in tally.counter.chunks()), tally)
    return tally


def _check_keys(pieces: Iterable[Tensor], tally: Tally) -> None:
    for keys in pieces:
        require(all((side < len(tally.vocabulary)).all() for side in split(keys)), "word ids")
        require(all((counts > 0).all() for counts in tally.marginals.of(keys)), "marginals")
