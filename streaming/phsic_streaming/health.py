"""Whether the lists can be trusted, judged against the audit's exact rows."""

import math
from typing import NamedTuple

import torch

from phsic_streaming.audit import Audit
from phsic_streaming.counters.base import Sketch
from phsic_streaming.counters.compact import FULL
from phsic_streaming.counters.exact import ExactCounter
from phsic_streaming.keys import concatenate, select
from phsic_streaming.rank_lists import Ranked, best_per_word
from phsic_streaming.sizes import format_size
from phsic_streaming.tally import Tally

RELIABLE_ACCURACY = 0.9
_MARGIN = 1.3


class Health(NamedTuple):
    """The state of a count. Shares are estimated unless `exact`; sizes are in bytes."""

    reliable: bool
    exact: bool  # whether every pair count is
    saturated: bool
    load: float
    list_accuracy: float  # the lesser of the lists' precision and recall
    wrongly_over: float  # of the pairs that read as min_count or more, the share that is not
    wrongly_under: float  # of the pairs that reach min_count, the share that reads as less
    distinct_pairs: int  # unordered ones, where order does not matter
    memory_needed: int
    counter_bytes: int
    vocabulary_bytes: int
    lists_bytes: int
    buffer_bytes: int
    audit_bytes: int


def check_health(tally: Tally, lists: Ranked) -> Health:
    counter, audit = tally.counter, tally.audit
    accuracy, over, under = _audited_rates(tally, audit, lists) if audit else (1.0, 0.0, 0.0)
    if isinstance(counter, ExactCounter) and tally.has_exact_counts:
        distinct = sum(len(keys) for keys, _ in counter.chunks())
        needed = math.ceil(counter.nbytes / FULL)
    else:
        assert audit
        distinct, needed = audit.distinct_pairs(), _table_bytes(audit)
        if isinstance(counter, Sketch):
            needed = distinct * counter.ample_bytes_per_key
        else:
            needed = max(needed, math.ceil(_MARGIN * counter.memory))
    candidate_bytes = tally.candidates.keys.nbytes if tally.candidates else 0
    return Health(
        reliable=accuracy >= RELIABLE_ACCURACY and not counter.saturated,
        exact=tally.has_exact_counts,
        saturated=counter.saturated,
        load=counter.load(),
        list_accuracy=accuracy,
        wrongly_over=over,
        wrongly_under=under,
        distinct_pairs=distinct,
        memory_needed=needed,
        counter_bytes=counter.nbytes,
        vocabulary_bytes=tally.vocabulary.nbytes + 2 * tally.marginals.left.nbytes,
        lists_bytes=candidate_bytes + sum(part.nbytes for part in lists),
        buffer_bytes=tally.buffer.peak_bytes,
        audit_bytes=audit.nbytes if audit else 0,
    )


def _table_bytes(audit: Audit) -> int:
    """The budget at which the default counter would never have pruned."""
    rows = audit.rows
    per_pair = rows.nbytes / rows.stored_keys() if rows.runs else 4
    return math.ceil(_MARGIN * per_pair * audit.distinct_pairs() / FULL)


def _audited_rates(tally: Tally, audit: Audit, lists: Ranked) -> tuple[float, float, float]:
    if not audit.rows.runs:
        return (math.nan,) * 3 if tally.marginals.total else (1.0, 0.0, 0.0)
    min_count = tally.settings.min_count
    keys, counts = concatenate(list(audit.rows.chunks()))
    frequent, read_frequent = counts >= min_count, tally.joint(keys) >= min_count
    over = int((read_frequent & ~frequent).sum()) / max(int(read_frequent.sum()), 1)
    under = int((frequent & ~read_frequent).sum()) / max(int(frequent.sum()), 1)

    truth = [select((keys, counts), frequent)]
    true_lists = best_per_word(truth, tally.score, tally.settings.top_k, Ranked.empty(tally.device))
    bars = lists.scores.new_full((len(tally.vocabulary),), math.inf)
    bars.scatter_reduce_(0, true_lists.keys >> 32, true_lists.scores, "amin")
    listed = lists.keys[audit.sampled(tally.vocabulary.hashes(tally.device))[lists.keys >> 32]]
    true_counts = audit.rows.get(listed)
    reaches = tally.score(listed, true_counts) >= bars[listed >> 32] - 1e-12
    right = int(torch.count_nonzero(reaches & (true_counts >= min_count)))
    size = max(len(listed), len(true_lists.keys))
    return right / size if size else 1.0, over, under


def complaint(tally: Tally, health: Health) -> str:
    """What is wrong with unreliable lists, and what would mend it."""
    name, needed = tally.settings.counter, format_size(health.memory_needed)
    if health.saturated:
        return f"{name} has saturated, so large counts read too low: use the default counter"
    if math.isnan(health.list_accuracy):
        error = "the lists may be unreliable (there are too few distinct x to estimate the error)"
    else:
        error = (
            f"the lists are unreliable: about {1 - health.list_accuracy:.0%} of their entries are "
            f"wrong or missing, with {health.wrongly_over:.1%} of pairs wrongly over the "
            f"threshold and {health.wrongly_under:.1%} wrongly under"
        )
    if health.exact:
        return f"{error}. Keep more candidates"
    assert tally.audit
    default = f"the default counter with memory {format_size(_table_bytes(tally.audit))}"
    if name == "tomb":
        return f"{error}. TOMB counts are noisy at any budget: {default} would do"
    if name == "count-min":
        return f"{error}. Memory {needed} would do, or {default}"
    return f"{error}. Memory {needed} would do"
