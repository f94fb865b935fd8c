"""What `filter_pairs` returns."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from phsic_torch.data.columns import Texts
from phsic_torch.data.pairs import Pairs
from phsic_torch.data.passes import Passes
from phsic_torch.errors import import_extra
from phsic_torch.filter.answers import ANSWER_FAULTS
from phsic_torch.io import Conversations, write_selected
from phsic_torch.judging.translations.scorer import FAULTS
from phsic_torch.results import Table, html_table

# Those before "length" reject a pair whatever its score.
REASONS = (*ANSWER_FAULTS, *FAULTS, "duplicate", "unscorable")
LENGTH, LOW_SCORE, DUPLICATE, UNSCORABLE, KEPT = range(len(REASONS) - 4, len(REASONS) + 1)


class FilteredPair(NamedTuple):
    row: int
    x: Any
    y: Any
    score: float
    kept: bool


class Corpus(NamedTuple):
    """What was filtered."""

    pairs: Pairs
    conversations: Conversations | None
    deciding: Any  # for each conversation, the pair that gave its verdict, or -1
    frame: Any  # the index of a pandas frame or series, and its names, or None

    def sides(self, rows: Any, passes: Passes) -> list[list[Any]]:
        places = np.asarray(rows if self.deciding is None else self.deciding[rows], np.intp)
        wanted, at = np.unique(places.clip(0), return_inverse=True)
        columns = (column[at].listed() for column in passes.rows_at(wanted))
        return [[v if p >= 0 else None for v, p in zip(c, places, strict=True)] for c in columns]


@dataclass(frozen=True, repr=False)
class FilterResult:
    """What `filter_pairs` decided about each pair, or about each conversation of a chat file.

    Attributes:
        scores: One score for each, NaN where it has none. A conversation has its worst turn's,
            or infinity if it only calls a tool.
        kept: One boolean for each.
        cut: The lowest score that is kept.
        near_cut: A few pairs from either side of the cut.
        mismatched: The scores of up to 1,000 shuffled pairs, by which to judge the cut.
        bad_share: The estimated share that is bad, if no cut was given. Blank pairs, and any
            duplicates that were dropped, are not counted.
        model: The fitted model that gave the scores, to `save` or to use on another file. None
            where the pairs were scored by several fits of a `KernelPMI` or `PHSIC`.

    Example:
        >>> from phsic_torch import PHSIC, HashedNgrams, filter_pairs, read_pairs, sample_path
        >>> pairs = read_pairs(sample_path())
        >>> result = filter_pairs(pairs, keep=0.5, model=PHSIC(HashedNgrams(64)))
        >>> result.write("kept.tsv", "rejected.tsv")
    """

    scores: Tensor
    kept: Tensor
    cut: float
    near_cut: Table[FilteredPair]
    mismatched: Tensor
    model: Any
    _codes: NDArray[np.uint8]  # places in REASONS, or KEPT
    _corpus: Corpus
    bad_share: float | None = None

    @property
    def unit(self) -> str:
        """What is counted: "pair", "conversation", or "record" where one holds several pairs."""
        return self._corpus.conversations.noun if self._corpus.conversations else "pair"

    @property
    def counts(self) -> dict[str, int]:
        """The numbers `kept`, `low_score` and `unscorable`, and of any other reason that came.

        A key is the reason with an underscore for each space.
        """
        counts = np.bincount(self._codes, minlength=KEPT + 1).tolist()
        shown = [LOW_SCORE, UNSCORABLE, *(code for code in range(KEPT) if counts[code])]
        return {"kept": counts[KEPT]} | {REASONS[c].replace(" ", "_"): counts[c] for c in shown}

    @cached_property
    def reasons(self) -> list[str | None]:
        """Why each was rejected, such as "garbled" or "echo in turn 4", or None if it was kept."""
        reasons: list[Any] = np.array([*REASONS, None])[self._codes].tolist()
        _, chats, deciding, _ = self._corpus
        if chats:
            part = "turn" if chats.noun == "conversation" else "pair"
            for row in np.flatnonzero((self._codes < DUPLICATE) & (deciding >= 0)):
                reasons[row] += f" in {part} {chats.turns[deciding[row]]}"
        return reasons

    def write(self, kept: Any, rejected: Any = ()) -> None:
        """Copy the records of a `read_pairs` file, unchanged and in order.

        Args:
            kept: The path for the kept records, or two paths for aligned files.
            rejected: Likewise for the others. By default they are not written.
        """
        if (file := self._corpus.pairs.file) is None:
            raise ValueError("only a read_pairs file can be written: select rows by kept.numpy()")
        write_selected(file, self.kept.numpy(), kept, rejected)

    def texts(self, rows: Sequence[int]) -> list[list[Any]]:
        """The xs and the ys at some places in `scores`. A file is read again for them.

        Args:
            rows: The places. A conversation gives the turn that decided it, and the one before.
        """
        return self._corpus.sides(np.asarray(rows, np.intp), Passes(self._corpus.pairs))

    def to_pandas(self) -> Any:
        """Each one's `score`, `kept`, `reason` and, as `x` and `y`, its `texts`.

        After a data frame or series it has that one's rows and index, and no text column whose
        name is taken, so that `frame.join` takes it.
        """
        pairs, chats, _, frame = self._corpus
        columns = {"score": self.scores.numpy(), "kept": self.kept.numpy(), "reason": self.reasons}
        if all(isinstance(side, Texts) for side in pairs.first()):
            texts = zip("xy", self.texts(range(len(self.kept))), strict=True)
            columns |= {name: side for name, side in texts if not (frame and name in frame[1])}
        table = import_extra("pandas", "pandas").DataFrame(columns)
        if frame is None:
            return table
        return (table.iloc[chats.of_records[0]] if chats else table).set_axis(frame[0])

    def __repr__(self) -> str:
        size = f"{len(self.kept):,} {self.unit}s"
        return f"<FilterResult of {size}: {self.counts}, cut at {self.cut:.4g}>"

    def _repr_html_(self) -> str:
        facts: dict[str, float] = {**self.counts, "cut": self.cut}
        if self.bad_share is not None:
            facts["bad_share"] = self.bad_share
        summary = html_table(list(facts), [facts.values()])
        return summary + html_table(FilteredPair._fields, self.near_cut, "pairs near the cut")
