"""The best associates of every word, from one pass over a stream."""

import math
from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Self

import pyarrow as pa
import torch

from phsic_kernels.checks import warn
from phsic_kernels.devices import DeviceLike, in_plain_mode, resolve_device
from phsic_streaming import queries
from phsic_streaming.backends import is_gpu
from phsic_streaming.counts import StreamCounts
from phsic_streaming.health import CountHealth
from phsic_streaming.measures import Measure, check_measure, measure_label, try_measure
from phsic_streaming.pairing import describe_units, pairing_keywords
from phsic_streaming.queries import Associate, MutualInformation, WordPair
from phsic_streaming.settings import (
    CountSettings,
    check_budget,
    checked_integer,
    format_size,
    parse_size,
)
from phsic_streaming.word_rules import RULES, SEGMENTING_HINT, UNSPACED_SCRIPT
from phsic_streaming.words import Word
from phsic_torch.counting.batching import (
    batches_of_pairs,
    document_batches,
    is_collection,
    pair_batches,
)
from phsic_torch.counting.checkpoints import checkpoints, sole_writer
from phsic_torch.counting.cluster import check_distributable, count_on_cluster
from phsic_torch.counting.exploring import ExploringMethods
from phsic_torch.counting.feed import Feed
from phsic_torch.counting.ingest import Input, Reading
from phsic_torch.counting.ledger import Ledger
from phsic_torch.counting.resume import count_rest, surveyed
from phsic_torch.errors import InputError
from phsic_torch.io import PathLike, Paths, check_outputs, expand_globs
from phsic_torch.results import Table, html_table, progress_bar
from phsic_torch.saving import save

_NOT_GIVEN: Any = ...


class StreamingPMI(ExploringMethods):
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
        if isinstance(stop_words, str):
            raise TypeError(f"stop_words must be a list of words, got the text {stop_words!r}")
        settings = CountSettings(
            top_k=top_k,
            min_count=min_count,
            memory=parse_size(memory),
            counter=counter,
            measure=measure,
            candidates=candidates,
            buffer=buffer,
            seed=seed,
            tokenizer=tokenizer,
            lowercase=bool(lowercase),
            stop_words=tuple(stop_words),
        )
        resolved = resolve_device(device)
        check_budget(settings.memory, resolved)
        try_measure(measure, resolved)
        self._ledger = Ledger(StreamCounts(settings, resolved))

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
        alone = ys is _NOT_GIVEN or (ys is None and is_collection(xs))
        gpu = is_gpu(self._ledger.stream.device)
        batches = (
            batches_of_pairs(xs, weights, gpu) if alone else pair_batches(xs, ys, weights, gpu)
        )
        self._feed(Feed(self._ledger.stream), batches, xs)
        return self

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

        Args:
            documents: Texts to tokenise, or lists of tokens, in which None holds a place.
            window: Pair each word with this many words after it. By default it pairs with every
                other place in its document.
            two_sided: Also pair each word with the `window` words before it.
            sentences: Cut each text into sentences, so that no pair spans two.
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
        units = describe_units(bool(sentences), bool(paragraphs))
        batches = document_batches(documents, paragraphs)
        feed = Feed(self._ledger.stream, window, two_sided, units)
        self._feed(feed, map(_texts_only, batches) if sentences else batches, documents)
        return self

    def update_files(
        self,
        paths: Paths,
        window: int | None = None,
        *,
        two_sided: bool = False,
        sentences: bool | None = None,
        paragraphs: bool | None = None,
        pairs: bool = False,
        pos: str | Iterable[str] | None = None,
        lemmas: bool = False,
        checkpoint: PathLike | None = None,
        checkpoint_every: float = 300,
        client: Any = None,
        **options: Any,
    ) -> Self:
        """Count files: text with a document a line, CoNLL-U, or tables of pairs.

        The counter remembers how far it got in each input, and skips those records if it is given
        that input again, even grown, renamed or compressed. So after an error, Ctrl-C or `load`,
        the same call finishes the count.

        Args:
            paths: A path, a folder, a glob, "-" for standard input, or a list of them.
            window: Pair each word with this many words after it; by default, with its document.
            two_sided: Also pair each word with the `window` words before it.
            sentences: Cut each document into sentences, so that no pair spans two. By default,
                as in this counter's earlier counting.
            paragraphs: Join the lines up to each blank one into a document, for hard-wrapped
                text. By default, likewise as earlier.
            pairs: Read each record as one pair, not as a document.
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
        ledger, names = self._ledger, expand_globs(paths)
        before = [pairing for pairing in ledger.stream.pairings if pairing != "pairs"]
        earlier = pairing_keywords(before[-1] if before and not pairs else "")
        sentences = earlier["sentences"] if sentences is None else bool(sentences)
        paragraphs = earlier["paragraphs"] if paragraphs is None else bool(paragraphs)
        reading = Reading.checked(
            window, two_sided, pairs, pos, lemmas, options, sentences, paragraphs
        )
        ledger.stream.check_can_grow()
        check_outputs([checkpoint], names)
        if client is not None:
            check_distributable(ledger.stream.settings)
            if not all(reading.open(name).is_file for name in names):
                raise ValueError("a cluster counts files that its workers can read, not pipes")
            names = [str(Path(name).absolute()) for name in names]
        may_be_empty = len(names) > 1 or bool(ledger.bookmarks)
        sources = [reading.open(name, may_be_empty) for name in names]
        with sole_writer(checkpoint, wait=False), self._checkpoints(checkpoint, checkpoint_every):
            _count_files(ledger, sources, client)
            if not ledger.bookmarks:
                raise InputError(f"{sources[0].label} and the others hold no records")
        return self

    def _checkpoints(self, path: PathLike | None, seconds: float) -> AbstractContextManager[None]:
        if path is None:
            return nullcontext()
        return checkpoints(partial(save, self, path), self._ledger.records_read, seconds)

    def _feed(self, feed: Feed, batches: Iterator[Any], given: Any) -> None:
        total = len(given) if isinstance(given, Sized) and getattr(given, "ndim", 1) != 0 else None
        with progress_bar("Counting", total, " records") as bar:
            # A stream may be endless, so it cannot be checked whole before it is counted.
            for group in ([batch] for batch in batches) if total is None else [batches]:
                with self._ledger.changing():
                    feed.add(group, bar.update)
        for message in feed.warnings():
            warn(message)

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
        self._ledger.merge(other._ledger)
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
        with self._ledger.changing() as stream:
            stream.relist(**changes)
        return self

    def top(self, x: Word) -> Table[Associate]:
        """List the words that go most strongly with one word.

        Args:
            x: The word: a string or an integer id.

        Returns:
            Up to `top_k` rows of `Associate` (y, score, count), best first. An unknown word
            gives none, and a warning.
        """
        with self._ledger.lock:
            number = self._id(x)
            if number < 0:  # one text for all words, so that a loop over many warns once
                warn("this word has not been counted, so its list is empty")
            rows = queries.associates(self._ledger.stream, self._ledger.lists(number))
            return Table(rows, Associate._fields)

    def lists(self) -> Table[WordPair]:
        """List the best associates of every word.

        Returns:
            Rows of `WordPair` (x, y, score, count): x in order of first appearance, best y first.
        """
        with self._ledger.reading() as stream:
            return Table(queries.word_pairs(stream, self._ledger.lists()), WordPair._fields)

    def best_pairs(self, k: int = 20) -> Table[WordPair]:
        """List the pairs that go together most strongly, whatever their words.

        Args:
            k: The most pairs to give.

        Returns:
            Rows of `WordPair` (x, y, score, count), best first. Where order matters to neither
            the counts nor the score, each pair is given once.
        """
        k = checked_integer("k", k, 0)
        with self._ledger.reading(checked=True) as stream:
            return Table(
                queries.word_pairs(stream, queries.best_pairs(stream, k)), WordPair._fields
            )

    def top_for_cues(self, cues: Iterable[Word]) -> Table[Associate]:
        """List the best associates of several words together, by PMI summed over those words.

        Args:
            cues: The words. Unknown ones, and pairs under `min_count`, add nothing.

        Returns:
            Up to `top_k` rows of `Associate`, whose `count` sums the counts that were used.
        """
        with self._ledger.reading(checked=True) as stream:
            ids = {self._id(cue) for cue in ([cues] if isinstance(cues, str | int) else cues)}
            best = queries.cue_list(stream, sorted(ids - {-1}), stream.settings.top_k)
            return Table(queries.associates(stream, best, of_cues=True), Associate._fields)

    def count(self, x: Word, y: Word) -> int:
        """Tell how often a pair was seen.

        Args:
            x: The left word: a string or an integer id.
            y: The right word.

        Returns:
            The count, which is an estimate unless `health().exact`.
        """
        with self._ledger.reading() as stream:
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

        Args:
            x: The left word: a string or an integer id.
            y: The right word.
            measure: A name or a function, as for `StreamingPMI`. By default that of the lists.

        Returns:
            The score, or nan if a word was never seen on its side.
        """
        with self._ledger.reading() as stream:
            measure = stream.settings.measure if measure is None else measure
            check_measure(measure)
            key = self._key(x, y)
            if key is None or not all(stream.marginals.of(key)):
                return math.nan
            return float(stream.marginals.score(measure, key, stream.joint(key)))

    def mutual_information(self) -> MutualInformation:
        """Tell how much x says about y over the whole stream: the mean PMI of its pairs.

        Returns:
            A `MutualInformation` (bits, exact). It is an estimate if the counts are.
        """
        with self._ledger.reading() as stream:
            return queries.mutual_information(stream)

    def health(self) -> CountHealth:
        """Tell how far the lists can be trusted, the memory in use, and a budget that would do.

        Returns:
            A `CountHealth`.
        """
        return self._ledger.health()

    def _id(self, word: Any) -> int:
        if not isinstance(word, str):
            word = checked_integer("a word that is not a string", word, -(2**63), 2**64)
        stream = self._ledger.stream
        number = stream.vocabulary.find(word)
        if number >= 0 or not isinstance(word, str):
            return number
        tokenizer = RULES[stream.settings.word_rules].tokenizers[stream.settings.tokenizer]
        pieces = tokenizer.cut(word) if UNSPACED_SCRIPT.search(word) else []
        if len(pieces) > 1 and min(map(stream.vocabulary.find, pieces)) >= 0:
            warn(f"{word!r} was counted as {' + '.join(pieces)}, since {SEGMENTING_HINT}")
        return stream.vocabulary.find(tokenizer.cleaned(word))

    def _key(self, x: Word, y: Word) -> torch.Tensor | None:
        key = self._id(x) << 32 | self._id(y)
        return None if key < 0 else torch.tensor([key], device=self._ledger.stream.device)

    def _to_state(self) -> dict[str, Any]:
        return self._ledger.to_state()

    @classmethod
    def _from_state(cls, state: dict[str, Any], device: torch.device) -> Self:
        model = cls.__new__(cls)
        model._ledger = Ledger.from_state(state, device)
        return model

    def _summary(self) -> dict[str, str | int | float]:
        stream, settings = self._ledger.stream, self._ledger.stream.settings
        return {
            "pairs": stream.marginals.total,
            "words": len(stream.vocabulary),
            "pairing": ", ".join(stream.pairings) or "none yet",
            "counter": settings.counter,
            "memory": format_size(settings.memory) if stream.counter.bounded else "unbounded",
            "measure": measure_label(settings.measure),
            "top_k": settings.top_k,
            "min_count": settings.min_count,
            "tokenizer": settings.tokenizer + ", lower-cased" * settings.lowercase,
            "stop_words": len(settings.stop_words),
            "seed": settings.seed,
        }

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in list(self._summary().items())[:6])
        return f"StreamingPMI({shown})"

    def _repr_html_(self) -> str:
        return html_table((), self._summary().items(), "StreamingPMI")


def _count_files(ledger: Ledger, sources: list[Input], client: Any) -> None:
    """An input that was begun before is finished here, even if there is a cluster."""
    distributed: list[Input] = []
    with progress_bar("Counting", unit=" records") as bar:
        for survey in surveyed(sources, list(ledger.bookmarks)):
            source = survey.source
            if client is None or survey.mark:
                for message in count_rest(ledger, survey, bar.update):
                    warn(message)
            elif not source.may_be_empty or source.nbytes > 4096 or next(source.columns(), None):
                distributed.append(source.reading.open(source.path))
        if distributed:
            result = count_on_cluster(ledger.stream, distributed, client, bar.update)
            ledger.merge(result.ledger)
            for message in result.warnings:
                warn(message)


def _texts_only(documents: pa.Array) -> pa.Array:
    if pa.types.is_large_list(documents.type):
        raise TypeError("`sentences=True` cuts texts. Give lists of tokens one for each sentence")
    return documents
