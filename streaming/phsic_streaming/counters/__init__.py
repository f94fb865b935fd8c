"""Pair counters, one a file, by the names that users give them."""

from phsic_streaming.counters.base import Counter
from phsic_streaming.counters.compact import CompactCounter
from phsic_streaming.counters.count_min import CountMin
from phsic_streaming.counters.exact import ExactCounter
from phsic_streaming.counters.tomb import Tomb

COUNTERS: dict[str, type[Counter]] = {
    kind.name: kind for kind in (CompactCounter, ExactCounter, CountMin, Tomb)
}
