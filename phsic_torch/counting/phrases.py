"""Expressions of several words, such as "secretary of state": found in texts, and joined there."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Self, overload

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import regex
import torch

from phsic_kernels.checks import whole_number
from phsic_kernels.devices import DeviceLike, in_plain_mode, resolve_device
from phsic_streaming.backends import Backend
from phsic_streaming.ngrams import scored_runs
from phsic_streaming.pairing import Pairing
from phsic_streaming.sentences import BLANK_LINE
from phsic_streaming.word_rules import LATEST_RULES, RULES, Tokenizer
from phsic_streaming.words import LEFT_OUT, Vocabulary, distinct_values, tokenize
from phsic_torch.counting.batching import document_batches
from phsic_torch.results import Table, progress_bar

MOST_WORDS = 5
_ENGLISH_CONNECTORS = """
    a an the this that these those some any no each every all both such other more most many much
    of in on at to for from by with without within into onto upon over under about as than through
    between among against during before after above below up down out off per via toward towards
    and or but nor so if because while when where whether though although unless until since
    i me my we us our you your he him his she her it its they them their who whom whose which what
    myself ourselves yourself himself herself itself themselves there here how why then not also
    very too just only am is are was were be been being have has had having do does did
    will would shall should can cannot could may might must
    i'm i've i'll i'd we're we've we'll you're you've you'll he's she's it's they're they've
    that's there's what's let's isn't aren't wasn't weren't don't doesn't didn't won't can't
    haven't hasn't wouldn't couldn't shouldn't
"""

_RUN = r"[\p{L}\p{N}][\p{L}\p{N}\p{M}\xad\u200c\u200d]*"
_WORD = rf"{_RUN}(?:(?:[-\u2010\u2011'’.&_·]|(?<=\d),(?=\d)){_RUN})*"
# Every punctuation mark is a gap, so no phrase spans a sentence's end, or even a comma.
_TOKENIZER = Tokenizer(_WORD, pc.ascii_is_alnum, gap=r"[^\s\p{L}\p{N}]+")
_AROUND_WORDS = regex.compile(f"({_WORD})")
_GIVEN_WORD = regex.compile(r"[^\s\p{L}\p{N}]*+[\p{L}\p{N}]\S*(?<![\p{STerm}…,;:][\p{P}]*)")
_END = ""  # in the tree of phrases, the key that marks a whole one


class Phrase(NamedTuple):
    """One expression that was found, from `Phrases.lists`.

    Args:
        phrase: Its words in lower case, joined by underscores.
        score: The NPMI of its weakest joint: 0 for chance, 1 for parts that never occur apart.
        count: How often it was seen, on its own or inside a longer one.

    Example:
        >>> from phsic_torch import Phrases
        >>> Phrases(min_count=2).fit(["To New York.", "In New York."]).lists()[0]
        Phrase(phrase='new_york', score=1.0, count=2)
    """

    phrase: str
    score: float
    count: int  # type: ignore[assignment]


class Phrases:
    """Finds expressions of two to five words in documents, and joins them into single tokens.

    A phrase is a run of words that occurs far more often than its parts would by chance. It
    spans no punctuation, and so no sentence's end. Phrases are found and matched in any case.

    Args:
        min_count: Runs of words seen fewer times are no phrases.
        threshold: The least score of a phrase, from -1 to 1. Higher gives fewer and surer ones.
        max_words: The most words in a phrase, connectors included: from 2 to 5.
        connectors: Words such as "of", which may stand inside a phrase but at neither end. By
            default, English function words.
        lowercase: Whether `merge` puts everything in lower case.
        device: Where to count, such as "cpu" (the default) or "cuda".

    Example:
        >>> from phsic_torch import Phrases
        >>> phrases = Phrases(min_count=2).fit(["The Secretary of State.", "A secretary of state?"])
        >>> phrases.merge(["ask", "the", "secretary", "of", "state"])
        ['ask', 'the', 'secretary_of_state']
        >>> phrases.merge("Ask the Secretary of State!")
        'Ask the Secretary_of_State!'
    """

    def __init__(
        self,
        min_count: int = 5,
        threshold: float = 0.4,
        *,
        max_words: int = MOST_WORDS,
        connectors: Iterable[str] | None = None,
        lowercase: bool = False,
        device: DeviceLike = None,
    ) -> None:
        if not (isinstance(threshold, int | float | np.floating) and -1 <= float(threshold) <= 1):
            raise ValueError(f"`threshold=` must be a number from -1 to 1, got {threshold!r}")
        given = _ENGLISH_CONNECTORS.split() if connectors is None else list(connectors)
        if isinstance(connectors, str) or not all(isinstance(word, str) for word in given):
            raise TypeError(f"connectors must be a list of words, got {connectors!r:.60}")
        self.min_count = whole_number("`min_count=`", min_count, 1)
        self.threshold = float(threshold)
        self.max_words = whole_number("`max_words=`", max_words, 2, MOST_WORDS)
        self.connectors = tuple(sorted(set(given)))
        self.lowercase = bool(lowercase)
        self.device = resolve_device(device)
        self._found: _Found | None = None

    @in_plain_mode
    def fit(self, documents: Any) -> Self:
        """Find the phrases of some documents, in place of any that were found before.

        The documents are read once, and held in memory as word ids.

        Args:
            documents: Texts, or lists of tokens: any iterable, a column, or `read_texts(...)`.
                In a list, None or a token of punctuation ends a phrase.

        Returns:
            This object.
        """
        vocabulary, batches = Vocabulary(True, (), 0, LATEST_RULES), []
        backend = Backend(self.device)
        with progress_bar("Reading", unit=" documents") as bar:
            for (batch,) in document_batches(documents, Pairing()):
                batches.append(backend.upload(_word_ids(batch, vocabulary, backend)))
                bar.update(len(batch))
        if not len(vocabulary):
            raise ValueError("the documents hold no words to find phrases in")
        tokens = int(sum((ids >= 0).sum() for ids in batches))
        words = np.array(vocabulary.words[:], object)
        known = list(map(vocabulary.find, self.connectors))
        is_connector = backend.upload(np.isin(np.arange(len(words)), known))
        rows: list[tuple[str, float, int]] = []
        for runs in scored_runs(batches, is_connector, self.min_count, self.max_words):
            ids, scores, counts = (part[runs[1] >= self.threshold].cpu() for part in runs)
            phrases = map(" ".join, words[ids.numpy()])
            rows += zip(phrases, scores.tolist(), counts.tolist(), strict=True)
        rows.sort(key=lambda row: (-row[2], row[0]))
        self._found = _Found(rows, tokens, LATEST_RULES)
        return self

    def lists(self) -> Table[Phrase]:
        """List the phrases that were found.

        Returns:
            Rows of `Phrase` (phrase, score, count), the most frequent first.
        """
        rows = (Phrase(row[0].replace(" ", "_"), *row[1:]) for row in self._fitted().rows)
        return Table(rows, Phrase._fields)

    @overload
    def merge(self, tokens: str) -> str: ...  # type: ignore[overload-overlap]
    @overload
    def merge(self, tokens: Iterable[str | None]) -> list[Any]: ...
    def merge(self, tokens: Any) -> Any:
        """Join the words of each phrase in one document by underscores, leftmost and longest first.

        Args:
            tokens: A list of tokens, or a text, which keeps its punctuation and spacing.

        Returns:
            A new list of tokens for a list, and a text for a text.
        """
        found = self._fitted()
        if isinstance(tokens, str):
            parts = _AROUND_WORDS.split(tokens)  # what lies between, and words, in turn
            for start, stop in found.spans(parts[1::2], parts[2::2]):
                parts[2 * start + 2 : 2 * stop : 2] = "_" * (stop - start - 1)
            return "".join(parts).lower() if self.lowercase else "".join(parts)
        given = list(tokens) if isinstance(tokens, Iterable) else [tokens]
        if odd := [token for token in given if not (token is None or isinstance(token, str))]:
            raise TypeError(f"merge takes one document, a text or its tokens, got {odd[0]!r:.40}")
        merged, done = [], 0
        for start, stop in found.spans(given):
            merged += [*given[done:start], "_".join(given[start:stop])]
            done = stop
        merged += given[done:]
        return [token and token.lower() for token in merged] if self.lowercase else merged

    def __iter__(self) -> Iterator[str]:
        """The phrases as `lists` spells them, so that `"new_york" in phrases` works."""
        return (row.phrase for row in self.lists())

    def _fitted(self) -> "_Found":
        if self._found is None:
            raise ValueError("this Phrases has not been fitted: call fit(documents) first")
        return self._found

    def to_state(self) -> dict[str, Any]:
        """Give what `save` writes."""
        found = self._fitted()
        return {
            "settings": self._settings(),
            "word_rules": found.word_rules,
            "tokens": found.tokens,
            "phrases": [row[0] for row in found.rows],
            "scores": torch.from_numpy(np.array([row[1] for row in found.rows], np.float64)),
            "counts": torch.from_numpy(np.array([row[2] for row in found.rows], np.int64)),
        }

    @classmethod
    def from_state(cls, state: dict[str, Any], device: torch.device, **given: Any) -> Self:
        """Rebuild it from what `load` has read.

        Args:
            state: What `to_state` gave.
            device: Where it is to live.
            **given: The other options of `load`, which it does not need.
        """
        model = cls(**state["settings"], device=device)
        columns = state["phrases"], state["scores"].tolist(), state["counts"].tolist()
        if state["word_rules"] not in RULES:
            raise ValueError("its rules for words are unknown: install a newer phsic-torch")
        rows = list(zip(*columns, strict=True))
        model._found = _Found(rows, int(state["tokens"]), state["word_rules"])
        return model

    def summary(self) -> dict[str, str | int | float]:
        """Tell how many phrases were found, and with which settings.

        Returns:
            The facts by name, as `phsic info` shows them.
        """
        found = self._found
        sizes = {"phrases": len(found.rows), "tokens": found.tokens} if found else {}
        return {**sizes, **self._settings(), "connectors": len(self.connectors)}

    def _settings(self) -> dict[str, Any]:
        names = ("min_count", "threshold", "max_words", "connectors", "lowercase")
        return {name: getattr(self, name) for name in names}

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self.summary().items())
        return f"Phrases({shown})"


class _Found:
    """The phrases, with their words apart by spaces, and a tree by which to match them."""

    def __init__(self, rows: list[tuple[str, float, int]], tokens: int, word_rules: int) -> None:
        self.rows, self.tokens, self.word_rules = rows, tokens, word_rules
        self._tree: dict[str, Any] = {}
        for phrase, _, _ in rows:
            words = [*phrase.split(" "), _END]
            functools.reduce(lambda node, word: node.setdefault(word, {}), words, self._tree)

    def spans(self, tokens: list[Any], gaps: list[str] | None = None) -> Iterator[tuple[int, int]]:
        """Where each phrase starts and stops. In a text, `gaps` is what follows each token."""
        spelling, tree = RULES[self.word_rules].spelling, self._tree
        words: list[Any] = [spelling(token, True) if token else None for token in (*tokens, None)]
        done = 0
        for start in [place for place, word in enumerate(words) if word in tree]:
            if start < done:
                continue
            node, at = tree[words[start]], start + 1
            while words[at] in node and (gaps is None or _only_separates(gaps[at - 1])):
                node, at = node[words[at]], at + 1
                done = at if _END in node else done
            if done > start:
                yield start, done


def _only_separates(gap: str) -> bool:
    return gap == " " or (gap.isspace() and not BLANK_LINE.search(gap))


def _word_ids(documents: pa.Array, vocabulary: Vocabulary, backend: Backend) -> Any:
    """The int32 ids of all words end to end, with `LEFT_OUT` wherever a phrase must end."""
    is_tokens = pa.types.is_large_list(documents.type)
    if pa.types.is_integer(documents.type.value_type if is_tokens else documents.type):
        raise TypeError("phrases are found in texts or in lists of strings, got integers")
    if is_tokens:
        tokens, places, _ = distinct_values(documents.flatten(), backend)
        words = [t if t and _GIVEN_WORD.fullmatch(t) else None for t in tokens.to_pylist()]
        ids = vocabulary.add(words).take(places)
        lengths = pc.list_value_length(documents).fill_null(0).to_numpy()
    else:
        texts = pc.replace_substring_regex(documents, BLANK_LINE.pattern, " . ")
        ids, lengths = tokenize(texts, _TOKENIZER, vocabulary, backend)
    return np.insert(ids.astype(np.int32), lengths.cumsum(), LEFT_OUT)
