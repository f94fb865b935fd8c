"""The translation scorer: the signals of a pair, and how it learns from a noisy corpus."""
