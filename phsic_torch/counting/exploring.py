"""The methods of `StreamingPMI` that look at a count as a whole."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

from phsic_streaming import exploring
from phsic_streaming.exploring import Contrast, WordFrequency
from phsic_streaming.keys import split
from phsic_streaming.measures import Measure, measure_label
from phsic_streaming.words import Word
from phsic_torch.counting.ledger import Ledger
from phsic_torch.counting.vectors import CountedVectors, counted_vectors
from phsic_torch.errors import import_extra
from phsic_torch.results import Table


class ExploringMethods(ABC):
    """Frequencies, the matrix, word vectors, coherence and comparisons."""

    _ledger: Ledger

    @abstractmethod
    def _id(self, word: Any) -> int:
        """The id of a word as a user spells it, or -1."""

    def frequencies(self) -> Table[WordFrequency]:
        """List every word with the number of pairs that it takes part in. These are always exact.

        Returns:
            Rows of `WordFrequency` (word, as_x, as_y), the most frequent first.

        Example:
            >>> from phsic_torch import StreamingPMI
            >>> StreamingPMI().update_documents(["hot tea", "tea time"], 1).frequencies()[0]
            WordFrequency(word='tea', as_x=1, as_y=1)
        """
        with self._ledger.reading() as stream:
            return Table(exploring.frequencies(stream), WordFrequency._fields)

    def to_sparse(
        self, measure: Measure | None = None, *, min_count: int = 1
    ) -> tuple[Any, list[Word]]:
        """Give the score of every pair that was seen, as a SciPy matrix with its words.

        Args:
            measure: "count" for the counts themselves, or a name or a function as for
                `StreamingPMI`. By default that of the lists.
            min_count: Pairs seen fewer times are left out. The lists' own is not applied.

        Returns:
            `(matrix, words)`: a square `scipy.sparse.csr_array` with a row for each x and a column
            for each y, and the word of each row and column, in order of first appearance.

        Example:
            >>> from phsic_torch import StreamingPMI
            >>> matrix, words = StreamingPMI().update("hot", "tea", 3).to_sparse("count")
            >>> matrix.toarray().tolist(), words
            ([[0, 3], [0, 0]], ['hot', 'tea'])
        """
        sparse = import_extra("scipy.sparse", "plot")
        with self._ledger.reading(checked=True) as stream:
            matrix = exploring.to_sparse(stream, sparse, measure, min_count)
            return matrix, list(stream.vocabulary.words)

    def word_vectors(self, dim: int = 100, *, max_words: int | None = None) -> CountedVectors:
        """Make a vector for each word, so that words with like associates lie near each other.

        It factorises the smoothed positive PMI of all pairs, in either order, whatever
        `min_count` and `measure` are. Count with a window of 2 to 5 for this.

        Args:
            dim: The length of a vector: at most the number of words.
            max_words: How many of the most frequent words get one. By default those that make up
                98% of the pairs, and at least 5,000.

        Returns:
            A `CountedVectors`, which has `most_similar` and `save_word2vec` and is an encoder.

        Example:
            >>> from phsic_torch import StreamingPMI
            >>> counts = StreamingPMI().update_documents(["hot tea", "hot soup", "wet rain"], 1)
            >>> counts.word_vectors(5).most_similar("tea")[0].word
            'soup'
        """
        with self._ledger.reading(checked=True) as stream:
            return counted_vectors(stream, dim, max_words)

    def coherence(self, words: Iterable[Word]) -> float:
        """Tell how well some words, such as those of a topic, hang together.

        Args:
            words: Two or more words, all of which were counted.

        Returns:
            The mean NPMI of all their pairs, in either order and whatever `min_count` is: -1 if no
            two were ever together, 0 for chance, and at most 1.

        Example:
            >>> from phsic_torch import StreamingPMI
            >>> counts = StreamingPMI().update_documents(["hot tea", "wet rain"])
            >>> counts.coherence(["hot", "tea"]), counts.coherence(["hot", "rain"])
            (1.0, -1.0)
        """
        if isinstance(words, str):
            raise TypeError(f"words must be a list of words, got the text {words!r:.60}")
        with self._ledger.reading() as stream:
            ids = {word: self._id(word) for word in words}
            if unknown := [repr(word) for word, number in ids.items() if number < 0]:
                raise ValueError(f"these words were not counted: {', '.join(unknown[:10])}")
            return exploring.coherence(stream, sorted(set(ids.values())))

    def compare(self, other: "ExploringMethods", word: Word) -> Table[Contrast]:
        """Set a word's associates here beside its associates in another count.

        Args:
            other: A `StreamingPMI` whose lists are ranked by the same measure.
            word: The word: a string or an integer id.

        Returns:
            Rows of `Contrast` (y, score, other_score, count, other_count) for the words on either
            list: first those most typical of this count, last those most typical of the other.

        Example:
            >>> from phsic_torch import StreamingPMI
            >>> old = StreamingPMI(min_count=1).update(["cold", "hot"], ["rain", "tea"])
            >>> new = StreamingPMI(min_count=1).update(["cold", "hot"], ["war", "tea"])
            >>> [(row.y, row.count, row.other_count) for row in old.compare(new, "cold")]
            [('rain', 1, 0), ('war', 0, 1)]
        """
        if not isinstance(other, ExploringMethods):
            raise TypeError(f"other must be a StreamingPMI, got {type(other).__name__}")
        sides = self, other
        mine, theirs = (measure_label(side._ledger.stream.settings.measure) for side in sides)
        if mine != theirs:
            raise ValueError(
                f"the two counts are listed by different measures, {mine} and {theirs}: "
                "give one the other's with relist(measure=...)"
            )
        ys = list(dict.fromkeys(y for side in sides for y in side._listed_words(word)))
        rows = exploring.contrasts(ys, self._scored(word, ys), other._scored(word, ys))
        return Table(rows, Contrast._fields)

    def _listed_words(self, x: Word) -> list[Word]:
        with self._ledger.reading() as stream:
            keys = self._ledger.lists(self._id(x)).keys
            return stream.vocabulary.words.at(split(keys)[1].tolist())

    def _scored(self, x: Word, ys: list[Word]) -> list[tuple[float, int]]:
        with self._ledger.reading() as stream:
            return exploring.scored_pairs(stream, self._id(x), list(map(self._id, ys)))
