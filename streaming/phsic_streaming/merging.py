"""Adding one tally to another, whose vocabulary may differ."""

from dataclasses import asdict

import torch
from torch import Tensor

from phsic_streaming.counters.compact import CompactCounter
from phsic_streaming.counters.count_min import CountMin
from phsic_streaming.counters.exact import ExactCounter
from phsic_streaming.keys import STEP, gathered, join, join_unordered, split, sum_by_key
from phsic_streaming.tally import Tally


def check_mergeable(tally: Tally, other: Tally) -> None:
    mine, theirs = asdict(tally.settings), asdict(other.settings)
    if tally.pairings and other.pairings:
        mine["pairing"], theirs["pairing"] = (
            " and ".join(sorted(t.pairings)) for t in (tally, other)
        )
    harmless = {"buffer", "memory"} if tally.settings.counter == "exact" else {"buffer"}
    if not tally.settings.candidates_kept:  # then no setting of the lists has shaped the counts
        harmless |= {"top_k", "min_count", "measure"}
    differences = [
        name if name == "stop_words" else f"{name} ({mine[name]} against {theirs[name]})"
        for name in mine
        if mine[name] != theirs[name] and name not in harmless
    ]
    if differences:
        raise ValueError(f"cannot merge counters that differ in {', '.join(differences)}")
    if tally.settings.counter == "tomb":
        raise ValueError(
            "TOMB counters cannot be merged, since their cells hold logarithms: "
            "count with the compact, exact or count-min counter"
        )
    tally.marginals.check_room_for(other.marginals.total)


def merge(tally: Tally, other: Tally) -> None:
    """Add `other`, a different object, to `tally`. Both end with empty buffers."""
    check_mergeable(tally, other)
    if not other.pairings:
        return
    tally.flush()
    other.flush()
    tally.adopt(other.symmetric, other.pairings)
    new_ids = torch.from_numpy(tally.vocabulary.add(other.vocabulary.words)).to(tally.device)
    tally.marginals.make_room(len(tally.vocabulary))
    tally.marginals.merge(other.marginals, new_ids)

    def renumber(keys: Tensor, symmetric: bool) -> Tensor:
        xs, ys = (new_ids.index_select(0, side) for side in split(keys.to(tally.device)))
        return join_unordered(xs, ys) if symmetric else join(xs, ys)

    if other.audit:
        if tally.audit is None:
            assert isinstance(tally.counter, ExactCounter)
            tally.audit = tally.audit_of(tally.counter, tally.symmetric)
        tally.audit.merge(other.audit, new_ids, tally.vocabulary.hashes(tally.device))
    if isinstance(tally.counter, CountMin) and isinstance(other.counter, CountMin):
        tally.counter.merge(other.counter)
    elif isinstance(other.counter, ExactCounter):
        # Where the other side had no audit its table is exact, and is audited as it comes in.
        add = tally.store if other.audit else tally.count
        for keys, counts in gathered(other.counter.chunks(), 2 * STEP):
            add(*sum_by_key(renumber(keys, tally.symmetric), counts.to(tally.device)))
    if isinstance(tally.counter, CompactCounter) and isinstance(other.counter, CompactCounter):
        tally.counter.prunings += other.counter.prunings
    if tally.candidates and other.candidates:
        keys = renumber(other.candidates.keys, symmetric=False)
        tally.candidates.keys = torch.cat([tally.candidates.keys, keys])
        tally.rebuild_candidates()
