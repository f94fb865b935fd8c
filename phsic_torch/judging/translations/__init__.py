"""The translation scorer: what it measures of a pair, and how it learns from a noisy corpus."""
