"""Counting the rows that were left out or cut short, to warn once per call."""

import warnings
from dataclasses import dataclass

from phsic_kernels.inputs import Inputs


@dataclass
class Tally:
    rows: int = 0
    unscorable: int = 0
    truncated: int = 0

    def note(self, *sides: Inputs) -> None:
        """Count one batch of pairs, or of single inputs."""
        usable = sides[0].usable & sides[-1].usable
        self.rows += len(usable)
        self.unscorable += len(usable) - int(usable.sum())
        self.truncated += sum(side.truncated for side in sides)

    def __add__(self, other: "Tally") -> "Tally":
        return Tally(
            self.rows + other.rows,
            self.unscorable + other.unscorable,
            self.truncated + other.truncated,
        )

    def warn(self, consequence: str | None) -> None:
        """Warn of truncated texts, and of unscorable rows if there is a `consequence` to tell."""
        if self.unscorable and consequence:
            warnings.warn(
                f"{self.unscorable:,} of {self.rows:,} rows have a blank text, no known word or "
                f"a zero vector: {consequence}",
                stacklevel=4,
            )
        if self.truncated:
            warnings.warn(
                f"{self.truncated:,} texts are longer than the sentence model reads, and were "
                "truncated. keep='end' (--keep-end) keeps their ends instead of their starts",
                stacklevel=4,
            )
