"""The best associates of every word, from one pass over a stream."""

import copy
import dataclasses
import math
import threading
import warnings
from collections.abc import Iterable, Iterator, Sized
from contextlib import contextmanager
from typing import Any, Self

import torch

from phsic_streaming import merging, queries, tally_state
from phsic_streaming.health import Health, check_health, complaint
from phsic_streaming.measures import MEASURES
from phsic_streaming.queries import MutualInformation
from phsic_streaming.rank_lists import Ranked
from phsic_streaming.settings import Settings, check_choice, whole_number
from phsic_streaming.sizes import check_budget, format_size, parse_size
from phsic_streaming.tally import Tally
from phsic_streaming.vocabulary import Word
from phsic_torch.counting.batching import document_batches, pair_batches
from phsic_torch.counting.bookmarks import Bookmark
from phsic_torch.counting.feeding import Feed
from phsic_torch.counting.inputs import Reading
from phsic_torch.counting.interrupts import uninterrupted
from phsic_torch.counting.results import Associate, ScoredPair, associates, scored_pairs
from phsic_torch.counting.runs import update_files
from phsic_torch.devices import DeviceLike, resolve_device
from phsic_torch.io import PathLike, Paths
from phsic_torch.results import Table, html_table, progress_bar


class StreamingPMI:
    """Counts pairs of words in bounded memory, and lists the best y for every x.

    >>> pmi = StreamingPMI(top_k=1, min_count=1).update(list("pppxx"), list("dyyyd"))
    >>> [(y, round(score, 3), count) for y, score, count in pmi.top("x")]
    [('d', 0.322, 1)]

    Args:
        top_k: The length of each word's list.
        min_count: Pairs seen fewer times are left out of all lists.
        memory: The budget of the pair counter. The exact counter ignores it.
        counter: "compact", "exact", "count-min" or "tomb".
        measure: What lists are ranked by: "pmi", "ppmi", "smoothed-pmi", "npmi", "log-dice",
            "t-score", "log-likelihood" or "average-mi".
        candidates: Keep lists by Van Durme and Lall's buffered algorithm, with this many pairs
            for each word. By default the sketches keep max(20, 2 * top_k), and the other counters
            choose among all their pairs.
        buffer: The most records, pairs or documents, to gather before counting them.
        tokenizer: How texts are split: "words" or "whitespace".
        lowercase: Lower-case every word, in queries too.
        stop_words: Words to leave out, in any case. They keep their place in a window.
    """

    def __init__(
        self,
        top_k: int = 10,
        min_count: int = 6,
        memory: str | int = "256MB",
        *,
        counter: str = "compact",
        measure: str = "pmi",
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
        settings = Settings(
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
        self._start(Tally(settings, resolved))

    def _start(self, tally: Tally) -> None:
        self._tally = tally
        self._lists: Ranked | None = None
        self._bookmarks: list[Bookmark] = []
        self._lock = threading.RLock()

    def update(self, xs: Any, ys: Any, weights: Any = None) -> Self:
        """Count the pairs (xs[i], ys[i]) of strings or integer ids, each weights[i] times.

        If this fails, nothing was counted, except the earlier batches of an iterator.
        """
        self._feed(Feed(self._tally), pair_batches(xs, ys, weights), xs)
        return self

    def update_documents(
        self, documents: Any, window: int | None = None, *, two_sided: bool = False
    ) -> Self:
        """Count the pairs in documents, which are lists of tokens or texts to tokenise.

        Each word pairs with the `window` words after it, and with those before it if `two_sided`.
        With no window it pairs with every other place in its document. None holds a place.
        """
        self._feed(Feed(self._tally, window, two_sided), document_batches(documents), documents)
        return self

    def update_files(
        self,
        paths: Paths,
        window: int | None = None,
        *,
        two_sided: bool = False,
        pairs: bool = False,
        pos: str | Iterable[str] | None = None,
        lemmas: bool = False,
        checkpoint: PathLike | None = None,
        checkpoint_every: float = 300,
        client: Any = None,
        **options: Any,
    ) -> Self:
        """Count text with a document a line, CoNLL-U, or with `pairs` a table of pairs.

        The counter remembers how far it got in each input, and skips those records if it is given
        that input again. So after an error, Ctrl-C or `load`, the same call finishes the count.

        Args:
            paths: A path, a glob, "-" for standard input, or a list of them.
            window, two_sided: As in `update_documents`.
            pos, lemmas: For CoNLL-U, the tags to keep, and whether to count lemmas.
            checkpoint: Where to save every `checkpoint_every` seconds, on Ctrl-C and at the end.
            client: A `distributed.Client` whose workers can read the files.
            options: Those of `read_texts` or `read_pairs`, such as `field`, `weight` or `format`.
        """
        reading = Reading.checked(window, two_sided, pairs, pos, lemmas, options)
        update_files(self, paths, reading, checkpoint, checkpoint_every, client)
        return self

    def _feed(self, feed: Feed, batches: Iterator[Any], given: Any) -> None:
        total = len(given) if isinstance(given, Sized) and getattr(given, "ndim", 1) != 0 else None
        with progress_bar("Counting", total, " records") as bar:
            # A stream may be endless, so it cannot be checked whole before it is counted.
            for group in ([batch] for batch in batches) if total is None else [batches]:
                with self._changing():
                    feed.add(group, bar.update)
        for message in feed.warnings():
            warnings.warn(message, stacklevel=3)

    def merge(self, other: "StreamingPMI") -> Self:
        """Add the counts of another `StreamingPMI` that was counted in the same way."""
        if not isinstance(other, StreamingPMI):
            raise TypeError(f"cannot merge a {type(other).__name__} into a StreamingPMI")
        if other is self or other._tally.buffer.parts:  # merging would empty the other's buffer
            other = other._copy()
        with self._changing(), uninterrupted():
            merging.merge(self._tally, other._tally)
            self._bookmarks += [dataclasses.replace(mark) for mark in other._bookmarks]
        return self

    def relist(
        self, *, top_k: int | None = None, min_count: int | None = None, measure: str | None = None
    ) -> Self:
        """Change how lists are made from the same counts."""
        asked: dict[str, Any] = {"top_k": top_k, "min_count": min_count, "measure": measure}
        changes = {name: value for name, value in asked.items() if value is not None}
        with self._changing():
            old = self._tally.settings
            new = dataclasses.replace(old, **changes)
            chosen_by = [(s.candidates_kept, s.min_count, s.measure) for s in (old, new)]
            if old.candidates_kept and chosen_by[0] != chosen_by[1]:
                raise ValueError(
                    f"this counter kept only {old.candidates_kept} candidates a word, chosen by "
                    f"{old.measure} with min_count {old.min_count}: count again with the new "
                    "settings, or use the default counter, which can be listed in any way"
                )
            self._tally.settings = new
        return self

    def top(self, x: Word) -> Table[Associate]:
        """The list of x: (y, score, count), best first. It is empty for an unknown word."""
        with self._reading() as tally:
            lists, first = self._checked_lists(), self._id(x) << 32
            # Keys are in order of x alone, which is all that these two searches compare.
            bounds = torch.searchsorted(lists.keys, lists.keys.new_tensor([first, first + 2**32]))
            return associates(lists.at(slice(*bounds.tolist())), tally.vocabulary.words)

    def lists(self) -> Table[ScoredPair]:
        """Every word's list as rows of (x, y, score, count), x in order of first appearance."""
        with self._reading() as tally:
            return scored_pairs(self._checked_lists(), tally.vocabulary.words)

    def best_pairs(self, k: int = 20) -> Table[ScoredPair]:
        """The k best pairs overall. Where order does not matter, each is given once."""
        k = whole_number("k", k, 0)
        with self._reading() as tally:
            if tally.audit:
                self._checked_lists()
            return scored_pairs(queries.best_pairs(tally, k), tally.vocabulary.words)

    def top_for_cues(self, cues: Iterable[Word]) -> Table[Associate]:
        """The best associates of several words together, by PMI summed over those words.

        A pair under `min_count` adds nothing. `count` is the sum of the counts that were used.
        """
        with self._reading() as tally:
            if tally.audit:
                self._checked_lists()
            ids = {self._id(cue) for cue in ([cues] if isinstance(cues, str | int) else cues)}
            best = queries.cue_list(tally, sorted(ids - {-1}), tally.settings.top_k)
            return associates(best, tally.vocabulary.words)

    def count(self, x: Word, y: Word) -> int:
        """How often the pair was seen: an estimate unless `health().exact`."""
        with self._reading() as tally:
            key = self._key(x, y)
            return 0 if key is None else int(tally.joint(key))

    def pmi(self, x: Word, y: Word) -> float:
        """In bits, whatever `min_count` is: -inf if never together, nan for an unseen word."""
        return self.score(x, y, "pmi")

    def score(self, x: Word, y: Word, measure: str | None = None) -> float:
        """The score of any pair under any measure, by default that of the lists."""
        with self._reading() as tally:
            measure = tally.settings.measure if measure is None else measure
            check_choice("measure", measure, MEASURES)
            key = self._key(x, y)
            if key is None or not all(tally.marginals.of(key)):
                return math.nan
            return float(tally.marginals.score(measure, key, tally.joint(key)))

    def mutual_information(self) -> MutualInformation:
        """The mean PMI over the stream as (bits, exact). It is an estimate if the counts are."""
        with self._reading() as tally:
            return queries.mutual_information(tally)

    def health(self) -> Health:
        """How far the lists can be trusted, the memory in use, and a budget that would do."""
        with self._reading() as tally:
            return check_health(tally, self._lists or queries.word_lists(tally))

    def _id(self, word: Any) -> int:
        if not isinstance(word, str):
            word = whole_number("a word that is not a string", word, -(2**63), 2**64)
        return self._tally.vocabulary.find(word)

    def _key(self, x: Word, y: Word) -> torch.Tensor | None:
        key = self._id(x) << 32 | self._id(y)
        return None if key < 0 else torch.tensor([key], device=self._tally.device)

    def _checked_lists(self) -> Ranked:
        if self._lists is None:
            lists = queries.word_lists(self._tally)
            if self._tally.audit and not (health := check_health(self._tally, lists)).reliable:
                warnings.warn(complaint(self._tally, health), stacklevel=3)
            self._lists = lists
        return self._lists

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with self._lock:
            self._lists = None
            yield

    @contextmanager
    def _reading(self) -> Iterator[Tally]:
        with self._lock:
            if self._tally.buffer.parts:
                with uninterrupted():
                    self._tally.flush()
            yield self._tally

    def _to_state(self) -> dict[str, Any]:
        with self._lock:
            bookmarks = [dataclasses.asdict(mark) for mark in self._bookmarks]
            return tally_state.to_state(self._tally) | {"bookmarks": bookmarks}

    @classmethod
    def _from_state(cls, state: dict[str, Any], device: torch.device) -> Self:
        model = cls._of(tally_state.from_state(state, device))
        model._bookmarks = [Bookmark.from_state(mark) for mark in state["bookmarks"]]
        return model

    @classmethod
    def _of(cls, tally: Tally) -> Self:
        model = cls.__new__(cls)
        model._start(tally)
        return model

    def _copy(self) -> Self:
        with self._lock:
            model = self._of(copy.deepcopy(self._tally))
            model._bookmarks = copy.deepcopy(self._bookmarks)
        return model

    def __reduce__(self) -> tuple[Any, ...]:
        return self._of, (self._tally,), {"_bookmarks": self._bookmarks}

    def _summary(self) -> dict[str, str | int | float]:
        tally, settings = self._tally, self._tally.settings
        return {
            "pairs": tally.marginals.total,
            "words": len(tally.vocabulary),
            "pairing": ", ".join(tally.pairings) or "none yet",
            "counter": settings.counter,
            "memory": "unbounded" if settings.counter == "exact" else format_size(settings.memory),
            "measure": settings.measure,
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
