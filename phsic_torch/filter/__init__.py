"""Keeping the pairs or conversations of a noisy corpus that fit the rest of it."""

from phsic_torch.filter.filtering import filter_pairs, translation_kernel
from phsic_torch.filter.result import FilteredPair, FilterResult

__all__ = ["FilterResult", "FilteredPair", "filter_pairs", "translation_kernel"]
