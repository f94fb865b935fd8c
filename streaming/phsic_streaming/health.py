"""Whether the lists can be trusted, judged against the audit's exact rows."""

import math
from typing import NamedTuple

import torch

from phsic_streaming.audit import Audit
from phsic_streaming.counters.compact import MARGIN
from phsic_streaming.counters.exact import FULL
from phsic_streaming.counts import StreamCounts
from phsic_streaming.keys import concatenate, select
from phsic_streaming.lists import Ranked, best_per_word
from phsic_streaming.settings import format_size

RELIABLE_ACCURACY = 0.9
_STRONGEST = 10  # list entries of the sample, each of which stands for many in the whole
_FAULTLESS = (1.0, 0.0, 0.0, 0.0)


class CountHealth(NamedTuple):
    """How far a count's lists can be trusted, and the memory in use, from `StreamingPMI.health`.

    Shares are estimated from a sample of words, and sizes are in bytes.

    Args:
        reliable: Whether the lists are at least 90% right, hold half of the strongest pairs or
            more, and come from no saturated cell.
        exact: Whether every pair's count is exact.
        saturated: Whether some count has stopped at the most that its cell holds.
        load: The share of the budget, or of a sketch's cells, in use.
        list_accuracy: The lesser of the lists' precision and recall; nan if the sample is empty.
        wrongly_over: Of the pairs that read as `min_count` or more, the share that is not.
        wrongly_under: Of the pairs that reach `min_count`, the share that reads as less.
        distinct_pairs: How many pairs differ, with both orders as one where order does not matter.
        memory_needed: A budget at which this counter would be exact, or nearly free of collisions.
        counter_bytes: The pair counts, which are what `memory` bounds.
        vocabulary_bytes: The words and their own counts.
        lists_bytes: The lists, and any candidates for them.
        buffer_bytes: The most that records waiting to be counted have taken.
        audit_bytes: The exact sample by which the shares are estimated.
        strongest_missing: Of the sample's ten best list entries, the share that the lists lack.
            It shows the loss of a small topic, which hardly moves `list_accuracy`.

    Example:
        >>> from phsic_torch import StreamingPMI
        >>> health = StreamingPMI().update(["hot", "hot"], ["tea", "sun"]).health()
        >>> health.reliable, health.exact, health.distinct_pairs
        (True, True, 2)
    """

    reliable: bool
    exact: bool
    saturated: bool
    load: float
    list_accuracy: float
    wrongly_over: float
    wrongly_under: float
    distinct_pairs: int
    memory_needed: int
    counter_bytes: int
    vocabulary_bytes: int
    lists_bytes: int
    buffer_bytes: int
    audit_bytes: int
    strongest_missing: float = 0.0


def check_health(stream: StreamCounts, lists: Ranked) -> CountHealth:
    counter, audit = stream.counter, stream.audit
    accuracy, over, under, missing = _audited_rates(stream, audit, lists) if audit else _FAULTLESS
    if audit and not counter.is_exact:
        distinct, table_bytes = audit.distinct_pairs(), _table_bytes(audit)
    else:
        distinct, table_bytes = sum(len(keys) for keys, _ in stream.table.chunks()), counter.nbytes
    candidate_bytes = stream.candidates.keys.nbytes if stream.candidates else 0
    return CountHealth(
        reliable=accuracy >= RELIABLE_ACCURACY and missing <= 0.5 and not counter.saturated,
        exact=counter.is_exact,
        saturated=counter.saturated,
        load=counter.load(),
        list_accuracy=accuracy,
        wrongly_over=over,
        wrongly_under=under,
        distinct_pairs=distinct,
        memory_needed=counter.memory_needed(distinct, table_bytes),
        counter_bytes=counter.nbytes,
        vocabulary_bytes=stream.vocabulary.nbytes + stream.marginals.nbytes,
        lists_bytes=candidate_bytes + sum(part.nbytes for part in lists),
        buffer_bytes=stream.buffer.peak_bytes,
        audit_bytes=audit.nbytes if audit else 0,
        strongest_missing=missing,
    )


def _table_bytes(audit: Audit) -> int:
    """The budget at which the default counter would never have pruned."""
    rows = audit.rows
    per_pair = rows.nbytes / rows.stored_keys() if rows.runs else 4
    return math.ceil(MARGIN * per_pair * audit.distinct_pairs() / FULL)


def _audited_rates(stream: StreamCounts, audit: Audit, lists: Ranked) -> tuple[float, ...]:
    if not audit.rows.runs:
        return (math.nan,) * 4 if stream.marginals.total else _FAULTLESS
    min_count = stream.settings.min_count
    keys, counts = concatenate(list(audit.rows.chunks()))
    frequent, read_frequent = counts >= min_count, stream.joint(keys) >= min_count
    over = int((read_frequent & ~frequent).sum()) / max(int(read_frequent.sum()), 1)
    under = int((frequent & ~read_frequent).sum()) / max(int(frequent.sum()), 1)

    truth = [select((keys, counts), frequent)]
    true_lists = best_per_word(truth, stream.score, stream.settings.top_k, stream.device)
    bars = lists.scores.new_full((len(stream.vocabulary),), math.inf)
    bars.scatter_reduce_(0, true_lists.keys >> 32, true_lists.scores, "amin")
    listed = lists.keys[audit.is_sampled(lists.keys >> 32)]
    true_counts = audit.rows.get(listed)
    reaches = stream.score(listed, true_counts) >= bars[listed >> 32] - 1e-12
    right = int(torch.count_nonzero(reaches & (true_counts >= min_count)))
    size = max(len(listed), len(true_lists.keys))
    strongest = true_lists.best_first().keys[:_STRONGEST]
    missing = int((~torch.isin(strongest, listed)).sum()) / max(len(strongest), 1)
    return right / size if size else 1.0, over, under, missing


def complaint(stream: StreamCounts, health: CountHealth) -> str:
    """What is wrong with unreliable lists, and what would mend it."""
    name, needed = stream.settings.counter, format_size(health.memory_needed)
    if health.saturated:
        return f"{name} has saturated, so large counts read too low: use the default counter"
    error = (
        f"are unreliable: about {1 - health.list_accuracy:.0%} of their entries are wrong or "
        f"missing, with {health.wrongly_over:.1%} of pairs wrongly over the threshold and "
        f"{health.wrongly_under:.1%} wrongly under"
    )
    if math.isnan(health.list_accuracy):
        error = "may be unreliable (there are too few distinct x to estimate the error)"
    elif health.list_accuracy >= RELIABLE_ACCURACY:
        error = f"are unreliable: about {health.strongest_missing:.0%} of the strongest pairs are "
        error += "missing, as happens to a topic that arrives slowly"
    if health.exact or not stream.audit:
        return f"the lists {error}. Keep more candidates"
    default = f"the default counter with memory {format_size(_table_bytes(stream.audit))}"
    return f"the lists {error}. {stream.counter.remedy(needed, default)}"
