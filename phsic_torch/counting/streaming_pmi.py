"""The best associates of every word, from one pass over a stream."""

import copy
import math
from collections.abc import Iterable, Iterator, Sized
from contextlib import nullcontext
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch

from phsic_kernels.checks import memory_limit, warn, whole_number
from phsic_kernels.devices import DeviceLike, in_plain_mode, on_device, resolve_device
from phsic_streaming import exploring, queries
from phsic_streaming.counts import StreamCounts
from phsic_streaming.exploring import Contrast, WordFrequency
from phsic_streaming.health import CountHealth
from phsic_streaming.measures import Measure, try_measure
from phsic_streaming.pairing import Pairing
from phsic_streaming.queries import Associate, MutualInformation, WordPair, rows_of
from phsic_streaming.settings import CountSettings, format_size, parse_size
from phsic_streaming.word_table import Word
from phsic_torch.counting import batching
from phsic_torch.counting.checkpoints import checkpoints, sole_writer
from phsic_torch.counting.cluster import count_on_cluster
from phsic_torch.counting.feed import Feed
from phsic_torch.counting.inputs import Input
from phsic_torch.counting.ledger import Ledger
from phsic_torch.counting.resume import Bookmark, count_from, shared_starts
from phsic_torch.errors import InputError, import_extra
from phsic_torch.io import PairFile, PathLike, Paths, check_outputs, expand_globs
from phsic_torch.results import Summarised, Table, progress_bar
from phsic_torch.saving import save

if TYPE_CHECKING:
    from phsic_torch.counting.vectors import CountedVectors

_NOT_GIVEN: Any = ...


class StreamingPMI(Summarised):
    """Counts pairs of words in bounded memory, and lists the best y for every x.

    PMI, or pointwise mutual information, is log2 of how much more often two words occur together
    than chance would have it. Feed the counter with `update`, `update_documents` or
    `update_files`, and read it at any time with `top`, `lists` or `best_pairs`.

    Args:
        top_k: The length of each word's list.
        min_count: Pairs seen fewer times are left out of all lists.
        memory: The budget of the pair counter, in bytes or as a size such as "32MB".
        counter: "compact" is exact until `memory` is full and then forgets its rarest pairs;
            "exact" ignores `memory`; "count-min" and "tomb" are sketches, whose pairs share cells.
        measure: What lists are ranked by: "pmi", "ppmi", "smoothed-pmi", "npmi", "log-dice",
            "t-score", "log-likelihood", "signed-log-likelihood" or "average-mi"; or a function
            such as `lambda c: c.joint / c.x`, which gets a `PairCounts` and scores each pair.
            A file holds no function, so after `load` hand it back with `relist(measure=...)`.
        candidates: Keep lists by Van Durme and Lall's buffered algorithm, with this many pairs
            for each word. By default the sketches keep max(20, 2 * top_k), and the other counters
            choose among all their pairs.
        buffer: The most records, pairs or documents, to gather before counting them.
        tokenizer: How texts are split: "words" or "whitespace".
        lowercase: Lower-case every word, in queries too.
        stop_words: Words to leave out, in any case. They keep their place in a window.
        seed: A whole number from 0 that seeds the hashes. Counters merge only if it is the same.
        device: Where to count, such as "cpu" (the default) or "cuda".

    Example:
        >>> from phsic_torch import StreamingPMI
        >>> counts = StreamingPMI(min_count=1).update_documents(["hot tea", "wet rain"], window=1)
        >>> counts.top("hot")[0]
        Associate(y='tea', score=1.0, count=1)
    """

    @in_plain_mode
    def __init__(
        self,
        top_k: int = 10,
        min_count: int = 6,
        memory: str | int = "256MB",
        *,
        counter: str = "compact",
        measure: Measure = "pmi",
        candidates: int | None = None,
        buffer: int | None = None,
        tokenizer: str = "words",
        lowercase: bool = False,
        stop_words: Iterable[str] = (),
        seed: int = 0,
        device: DeviceLike = None,
    ) -> None:
        budget, resolved = parse_size(memory), resolve_device(device)
        counting = budget, counter, measure, candidates, buffer, seed
        settings = CountSettings(top_k, min_count, *counting, tokenizer, lowercase, stop_words)
        if budget > memory_limit(resolved):
            raise ValueError(
                f"memory is {format_size(budget)}, but this {resolved.type} has "
                f"{format_size(memory_limit(resolved))} in all: give a smaller budget as `memory=`"
            )
        try_measure(measure, resolved)
        self.ledger = Ledger(StreamCounts(settings, resolved))

    def update(self, xs: Any, ys: Any = _NOT_GIVEN, weights: Any = None) -> Self:
        """Count pairs of words, which are strings or integer ids.

        If this fails, nothing was counted, except the earlier batches of an iterator or file.

        Args:
            xs: The left words: a list, array, tensor, column or iterator, or one word. With no
                `ys`, the pairs themselves: an iterable of (x, y) or of batches (xs, ys), a table
                of two columns, or `read_pairs(...)`, whose `weight` field is used if it has one.
            ys: The right words, one for each of `xs`.
            weights: How many times each pair counts: whole numbers from 0. By default once.

        Returns:
            This counter.

        Example:
            >>> from phsic_torch import StreamingPMI
            >>> counts = StreamingPMI().update(["hot", "wet"], ["tea", "rain"], weights=[5, 2])
            >>> counts.update([("hot", "tea")]).count("hot", "tea")
            6
        """
        # One word with None is a pair that lacks its y.
        alone = ys is _NOT_GIVEN or (ys is None and batching.is_collection(xs))
        sides = (xs if isinstance(xs, PairFile) else batching.sides_of(xs)) if alone else (xs, ys)
        if not isinstance(sides, PairFile):
            batches: Any = batching.pair_batches(sides, weights, self.ledger.stream.backend.step)
        elif weights is not None:
            raise ValueError("the weights of a pair file are one of its fields: give `weight=`")
        else:
            batches = sides.batches(batching.PAIRS_PER_BATCH, once=True, arrow=True)
        return self._feed(Pairing(pairs=True), batches, xs)

    def update_documents(
        self,
        documents: Any,
        window: int | None = None,
        *,
        two_sided: bool = False,
        sentences: bool = False,
        paragraphs: bool = False,
    ) -> Self:
        """Count the pairs of words that occur together in documents.

        If this fails, nothing was counted, except the earlier batches of an iterator or file.

        Args:
            documents: Texts to tokenise, or lists of tokens, in which None holds a place. Give
                one list of tokens as `[tokens]`.
            window: Pair each word with this many words after it. By default it pairs with every
                other place in its document.
            two_sided: Also pair each word with the `window` words before it.
            sentences: Cut each text into sentences, so that no pair spans two. One ends at a
                blank line, and at . ! ? or … before white space, or their like in other scripts.
                None ends after a title, or at a closing quote before a small letter; after an
                initial or an English abbreviation, only before a usual first word such as "The".
            paragraphs: Count paragraphs in place of the texts: single lines are joined up to each
                blank one, and a text of several lines is cut at its blank lines.

        Returns:
            This counter.

        Example:
            >>> from phsic_torch import StreamingPMI
            >>> counts = StreamingPMI().update_documents("We won. The end.", 1, sentences=True)
            >>> counts.count("We", "won"), counts.count("won", "The")
            (1, 0)
        """
        pairing = Pairing(window, two_sided, sentences, paragraphs)
        return self._feed(pairing, batching.document_batches(documents, pairing), documents)

    def update_files(
        self,
        paths: Paths,
        window: int | None = None,
        *,
        two_sided: bool = False,
        sentences: bool | None = None,
        paragraphs: bool | None = None,
        pairs: bool = False,
        baskets: bool | None = None,
        pos: str | Iterable[str] | None = None,
        lemmas: bool = False,
        checkpoint: PathLike | None = None,
        checkpoint_every: float = 300,
        client: Any = None,
        **options: Any,
    ) -> Self:
        """Count files: text with a document a line, CoNLL-U, baskets, or tables of pairs.

        The counter remembers how far it got in each input, and skips those records if it is given
        that input again, even grown, renamed or compressed. So after an error, Ctrl-C or `load`,
        the same call finishes the count. An input that:

        - starts with all the records of a counted one goes on from there. A file is read twice up
          to that place. A pipe is held meanwhile, and refused if it first differs after 64 MB.
        - has finished a half-written last line counts the whole in place of the half. An
          approximate count cannot take back the pairs of a cut word, and says so.
        - could be another log that starts alike goes on with a warning, unless the original is
          still there: the counted records are all the same, or under 64 and from another folder.
        - repeats a counted one but seems separate is counted whole, with a warning: the original
          is given too or, with under 1,000 records, is still there.
        - has a counted file's name but other records, shares only another's first 32, or holds
          the end of a counted one further on, is counted whole, with a warning.
        - seems edited is refused: it has a counted file's name and first 16 records, and also its
          first 64 or its last few.

        Args:
            paths: A path, a folder, a glob, "-" for standard input, or a list of them.
            window: Pair each word with this many words after it; by default, with its document.
            two_sided: Also pair each word with the `window` words before it.
            sentences: Cut each document into sentences, so that no pair spans two. By default,
                as in this counter's earlier counting.
            paragraphs: Join the lines up to each blank one into a document, for hard-wrapped
                text. The rows of a table are never joined. By default, likewise as earlier.
            pairs: Read each record as one pair, not as a document.
            baskets: Read each row as a document whose words are its cells, such as "whole milk".
                By default, as earlier.
            pos: For CoNLL-U, the tags to keep, as a list or as "VERB,NOUN". By default all.
            lemmas: For CoNLL-U, count lemmas in place of word forms.
            checkpoint: A file to save to at intervals, on Ctrl-C and at the end. It is refused
                while another count is saving to it.
            checkpoint_every: The seconds between those saves.
            client: A `distributed.Client` whose workers can read the files, to count there.
            **options: Those of `read_texts` or `read_pairs`, such as `field` or `weight`.

        Returns:
            This counter.
        """
        ledger, names = self.ledger, expand_globs(paths)
        before = [Pairing(), *(p for p in ledger.stream.pairings if not (p.pairs or pairs))][-1]
        sentences = before.sentences if sentences is None else sentences
        paragraphs = before.paragraphs if paragraphs is None else paragraphs
        baskets = before.baskets if baskets is None else baskets
        pairing = Pairing(window, two_sided, sentences, paragraphs, pairs, pos, lemmas, baskets)
        options = {name: value for name, value in options.items() if value is not None}
        check_outputs([checkpoint], names)
        may_be_empty = len(names) > 1 or bool(ledger.bookmarks)
        sources = [Input(name, pairing, options, may_be_empty).opened() for name in names]
        if client is not None and ledger.stream.candidates:
            raise ValueError(
                "a cluster needs the compact or exact counter, without candidates: candidate lists "
                "lose the pairs that are under the threshold in every shard but over it in total"
            )
        if client is not None and not all(source.is_file for source in sources):
            raise ValueError("a cluster counts files that its workers can read, not pipes")
        write = partial(save, self, checkpoint or "")
        saves = checkpoints(write, ledger.records_read, checkpoint_every)
        with sole_writer(checkpoint, wait=False), nullcontext() if checkpoint is None else saves:
            self._count_files(sources, client)
        return self

    def _count_files(self, sources: list[Input], client: Any) -> None:
        """An input that was begun before is finished here, even if there is a cluster."""
        ledger, marks, remote = self.ledger, list(self.ledger.bookmarks), []
        with progress_bar("Counting", unit=" records") as bar:
            for start in shared_starts(sources, marks):
                source = start.source
                if client is None or start.mark:
                    cursor = start.resume(ledger)
                    cursor.sought = start.sought(marks)
                    for message in count_from(cursor, ledger, bar.update):
                        warn(message)
                elif source.nbytes > 4096 or next(source.columns(), None):
                    whole = Input(str(Path(source.path).absolute()), source.pairing, source.options)
                    remote.append((whole.opened(), start.sought(marks)))
            if remote:
                count_on_cluster(ledger, remote, client, bar.update)
        if not ledger.bookmarks:
            raise InputError(f"{sources[0].label} and the others hold no records")

    def _feed(self, pairing: Pairing, batches: Iterator[Any], given: Any) -> Self:
        total = len(given) if isinstance(given, Sized) and getattr(given, "ndim", 1) != 0 else None
        feed = Feed(self.ledger.stream, pairing)
        with progress_bar("Counting", total, " records") as bar:
            # A stream may be endless, so it cannot be checked whole before it is counted.
            for group in ([batch] for batch in batches) if total is None else [batches]:
                with self.ledger.changing():
                    feed.add(group, bar.update)
        for message in feed.warnings():
            warn(message)
        return self

    def merge(self, other: "StreamingPMI") -> Self:
        """Add the counts of another counter, as if this one had seen both streams.

        Args:
            other: A `StreamingPMI` with the same counter, budget, seed, treatment of words and
                way of pairing. It is left as it was. The lists stay as this counter makes them.
                If its word rules are of another version, the older stay, with a warning.

        Returns:
            This counter.
        """
        if not isinstance(other, StreamingPMI):
            raise TypeError(f"cannot merge a {type(other).__name__} into a StreamingPMI")
        self.ledger.merge(other.ledger)
        return self

    def relist(
        self,
        *,
        top_k: int | None = None,
        min_count: int | None = None,
        measure: Measure | None = None,
    ) -> Self:
        """Change how lists are made from the same counts. What is not given stays as it is.

        A counter that keeps candidates refuses a change that would have chosen other ones.

        Args:
            top_k: The length of each word's list.
            min_count: Pairs seen fewer times are left out.
            measure: What lists are ranked by: a name or a function, as for `StreamingPMI`.

        Returns:
            This counter.

        Example:
            >>> from phsic_torch import StreamingPMI
            >>> counts = StreamingPMI().update([("hot", "tea"), ("hot", "sun")], weights=[3, 1])
            >>> counts.relist(min_count=1, measure=lambda c: c.joint / c.x).top("hot")[0]
            Associate(y='tea', score=0.75, count=3)
        """
        asked: dict[str, Any] = {"top_k": top_k, "min_count": min_count, "measure": measure}
        changes = {name: value for name, value in asked.items() if value is not None}
        with self.ledger.changing() as stream:
            stream.relist(**changes)
        return self

    def top(self, x: Word) -> Table[Associate]:
        """List the words that go most strongly with one word.

        Where order does not matter, the third call builds a reversed table of about the same size.

        Args:
            x: The word: a string or an integer id.

        Returns:
            Up to `top_k` rows of `Associate` (y, score, count), best first. An unknown word
            gives none, and a warning.
        """
        with self.ledger.lock:
            if (number := self.ledger.stream.id_of(x)) < 0:
                # One text for all words, so that a loop over many warns once.
                warn("this word has not been counted, so its list is empty")
            rows = rows_of(Associate, self.ledger.stream, self.ledger.top(number))
            return Table(rows, Associate._fields)

    def lists(self) -> Table[WordPair]:
        """List the best associates of every word.

        Like every read, this goes to a copy that has also counted the waiting records. The copy
        shares the counter's memory, but takes as much again if it is pruned or is a sketch. With
        `candidates`, it is made afresh after each update.

        Returns:
            Rows of `WordPair` (x, y, score, count): x in order of first appearance, best y first.
        """
        with self.ledger.reading(checked=True) as stream:
            return Table(rows_of(WordPair, stream, self.ledger.lists()), WordPair._fields)

    def best_pairs(self, k: int = 20) -> Table[WordPair]:
        """List the pairs that go together most strongly, whatever their words.

        Args:
            k: The most pairs to give.

        Returns:
            Rows of `WordPair` (x, y, score, count), best first. Where order matters to neither
            the counts nor the score, each pair is given once.
        """
        with self.ledger.reading(checked=True) as stream:
            best = queries.best_pairs(stream, whole_number("k", k, 0))
            return Table(rows_of(WordPair, stream, best), WordPair._fields)

    def top_for_cues(self, cues: Iterable[Word]) -> Table[Associate]:
        """List the best associates of several words together, by PMI summed over those words.

        Args:
            cues: The words. Unknown ones, and pairs under `min_count`, add nothing.

        Returns:
            Up to `top_k` rows of `Associate`, whose `count` sums the counts that were used.
        """
        with self.ledger.reading(checked=True) as stream:
            ids = set(map(stream.id_of, [cues] if isinstance(cues, str | int) else cues))
            best = queries.cue_list(stream, sorted(ids - {-1}), stream.settings.top_k)
            return Table(rows_of(Associate, stream, best, cued=True), Associate._fields)

    def count(self, x: Word, y: Word) -> int:
        """Tell how often a pair was seen.

        Args:
            x: The left word: a string or an integer id.
            y: The right word.

        Returns:
            The count, which is an estimate unless `health().exact`.
        """
        with self.ledger.reading() as stream:
            key = self._key(x, y)
            return 0 if key is None else int(stream.joint(key))

    def pmi(self, x: Word, y: Word) -> float:
        """Give the PMI of any pair, whatever `min_count` and `measure` are.

        Args:
            x: The left word: a string or an integer id.
            y: The right word.

        Returns:
            The PMI in bits: -inf if the words were never together, nan if one was never seen.
        """
        return self.score(x, y, "pmi")

    def score(self, x: Word, y: Word, measure: Measure | None = None) -> float:
        """Score any pair by any measure, whatever `min_count` is.

        With the observed count O = c(x,y) and the expected one E = c(x) c(y) / n:

        - "pmi" is log2(O / E), and "ppmi" is max(PMI, 0).
        - "smoothed-pmi" is PMI with P(y) proportional to c(y)^0.75.
        - "npmi" is PMI / log2(n / O), from -1 to 1.
        - "log-dice" is 14 + log2(2 O / (f(x) + f(y))). f is a word's occurrences, or c where those
          are unknown. It passes 14 where one occurrence meets several, as in whole documents.
        - "t-score" is (O - E) / sqrt(O).
        - "log-likelihood" is Dunning's G^2 of the 2 x 2 table, which is large for avoidance too.
          "signed-log-likelihood" is negative where O < E.
        - "average-mi" is G^2 / (2 n ln 2), in bits: Rosenfeld's measure for trigger pairs.

        Args:
            x: The left word: a string or an integer id.
            y: The right word.
            measure: A name or a function, as for `StreamingPMI`. By default that of the lists.

        Returns:
            The score, or nan if a word was never seen on its side.
        """
        with self.ledger.reading() as stream:
            key = self._key(x, y)
            if key is None or not all(stream.marginals.of(key)):
                return math.nan
            return float(stream.score(key, stream.joint(key), measure))

    def mutual_information(self) -> MutualInformation:
        """Tell how much x says about y over the whole stream: the mean PMI of its pairs.

        Returns:
            A `MutualInformation` (bits, exact). It is an estimate if the counts are.
        """
        with self.ledger.reading() as stream:
            return queries.mutual_information(stream)

    def health(self) -> CountHealth:
        """Tell how far the lists can be trusted, the memory in use, and a budget that would do.

        Returns:
            A `CountHealth`.
        """
        return self.ledger.health()

    def frequencies(self) -> Table[WordFrequency]:
        """List every word with its occurrences and the pairs that it is in. These are always exact.

        Returns:
            Rows of `WordFrequency` (word, as_x, as_y), the most frequent first. A row's `count` is
            the word's occurrences, or None if those are unknown.

        Example:
            >>> from phsic_torch import StreamingPMI
            >>> StreamingPMI().update_documents(["hot tea", "tea time"], 1).frequencies()[0]
            WordFrequency(word='tea', as_x=1, as_y=1, count=2)
        """
        with self.ledger.reading() as stream:
            return Table(exploring.frequencies(stream), [*WordFrequency._fields, "count"])

    def to_sparse(self, measure: Measure | None = None, *, min_count: int = 1) -> tuple[Any, Any]:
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
        with self.ledger.reading(checked=True) as stream:
            least = whole_number("min_count", min_count)
            matrix = exploring.to_sparse(stream, sparse, measure, least)
            return matrix, stream.vocabulary.words[:]

    def word_vectors(self, dim: int = 100, *, max_words: int | None = None) -> "CountedVectors":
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
        from phsic_torch.counting.vectors import counted_vectors  # it brings in the encoders

        with self.ledger.reading(checked=True) as stream:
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
        with self.ledger.reading() as stream:
            ids = {word: stream.id_of(word) for word in words}
            if unknown := [repr(word) for word, number in ids.items() if number < 0]:
                raise ValueError(f"these words were not counted: {', '.join(unknown[:10])}")
            return exploring.coherence(stream, sorted(set(ids.values())))

    def compare(self, other: "StreamingPMI", word: Word) -> Table[Contrast]:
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
        if not isinstance(other, StreamingPMI):
            raise TypeError(f"other must be a StreamingPMI, got {type(other).__name__}")
        if (mine := self.summary()["measure"]) != (theirs := other.summary()["measure"]):
            raise ValueError(
                f"the two counts are listed by different measures, {mine} and {theirs}: "
                "give one the other's with relist(measure=...)"
            )
        listed = (side for side in (self, other) if side.ledger.stream.id_of(word) >= 0)
        ys = list(dict.fromkeys(row.y for side in listed for row in side.top(word)))
        with self.ledger.reading() as stream:
            scores, counts = exploring.scored_pairs(stream, word, ys)
        with other.ledger.reading() as stream:
            other_scores, other_counts = exploring.scored_pairs(stream, word, ys)
        rows = map(Contrast, ys, scores, other_scores, counts, other_counts)
        return Table(sorted(rows, key=exploring.lead, reverse=True), Contrast._fields)

    def summary(self) -> dict[str, str | int | float]:
        """Tell how much was counted, and with which settings.

        Returns:
            The facts by name, as `phsic info` shows them.
        """
        return self.ledger.stream.summary()

    def _key(self, x: Word, y: Word) -> torch.Tensor | None:
        stream = self.ledger.stream
        key = stream.id_of(x) << 32 | stream.id_of(y)
        return None if key < 0 else stream.marginals.left.new_tensor([key])

    @in_plain_mode
    def to_state(self) -> dict[str, Any]:
        """A snapshot, which later counting does not change."""
        with self.ledger.lock:
            state: dict[str, Any] = copy.deepcopy(on_device(self.ledger.stream.to_state(), "cpu"))
            return state | {"bookmarks": list(map(asdict, self.ledger.bookmarks))}

    @classmethod
    def from_state(cls, state: dict[str, Any], device: torch.device, **given: Any) -> Self:
        """Rebuild it from what `load` has read.

        Args:
            state: What `to_state` gave.
            device: Where it is to live.
            **given: The other options of `load`, which it does not need.
        """
        model, marks = cls.__new__(cls), list(map(Bookmark.from_state, state["bookmarks"]))
        model.ledger = Ledger(StreamCounts.from_state(state, device), marks)
        return model

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in list(self.summary().items())[:6])
        return f"StreamingPMI({shown})"
