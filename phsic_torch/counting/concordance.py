"""Each occurrence of a word in its context.

As in counting, only the distinct pieces between white space go through the rules for words.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from phsic_kernels.checks import one_of, whole_number
from phsic_kernels.devices import DeviceLike, in_plain_mode, resolve_device
from phsic_streaming.backends import Backend
from phsic_streaming.pairing import Pairing
from phsic_streaming.sentences import split_sentences
from phsic_streaming.utf8 import text_bytes
from phsic_streaming.word_rules import LATEST_RULES, RULES
from phsic_streaming.word_table import Ints, Word
from phsic_streaming.words import Vocabulary
from phsic_torch.counting.batching import document_batches
from phsic_torch.results import Table, progress_bar


class Occurrence(NamedTuple):
    """One place of a word, from `concordance`. Tabs and line ends are shown as one space.

    Args:
        document: The number of its text, from 0.
        left: The words before it, with their punctuation.
        word: The word as it is written there.
        right: The words after it.

    Example:
        >>> from phsic_torch import concordance
        >>> concordance(["No, strong tea, please."], "tea")[0]
        Occurrence(document=0, left='No, strong', word='tea', right=', please')
    """

    document: int
    left: str
    word: str
    right: str


def concordance(
    texts: Any,
    word: Word,
    near: Word | None = None,
    window: int = 5,
    *,
    lowercase: bool = False,
    tokenizer: str = "words",
    sentences: bool = False,
    paragraphs: bool = False,
    device: DeviceLike = None,
) -> Table[Occurrence]:
    """List each occurrence of a word in its context. Words are split as a new count splits them.

    Args:
        texts: Texts or lists of tokens: any iterable, a column, or `read_texts(...)`. They are
            read once, a batch at a time.
        word: What to look for. It may be several words in a row.
        near: Keep only the occurrences that have this within their window, on either side.
        window: How many words to show on each side. No context leaves its text.
        lowercase: Match in any case.
        tokenizer: How texts are split: "words" or "whitespace".
        sentences: End each context with its sentence.
        paragraphs: Search and number paragraphs, as `update_documents` makes them.
        device: Where to match, such as "cpu" (the default) or "cuda".

    Returns:
        Rows of `Occurrence` (document, left, word, right), in the order of the texts.

    Example:
        >>> from phsic_torch import concordance
        >>> texts = ["The war is over.", "In the late war we lost much."]
        >>> concordance(texts, "war", near="late", window=2)
        [Occurrence(document=1, left='the late', word='war', right='we lost')]
    """
    pairing = Pairing(whole_number("window", window, 1), False, sentences, paragraphs)
    search = WordSearch(word, near, pairing, lowercase, tokenizer, device)
    rows = Table[Occurrence](columns=Occurrence._fields)
    with progress_bar("Searching", unit=" documents") as bar:
        for (batch,) in document_batches(texts, pairing):
            rows += search.occurrences(batch)
            bar.update(len(batch))
    return rows


class _Pieces(NamedTuple):
    """Distinct pieces of text, with their tokens end to end."""

    texts: list[str]
    sizes: Ints  # the tokens of each
    tokens: list[str | None]
    spans: Ints  # (tokens, 2): where each starts and stops in its piece


class WordSearch:
    """Looks for one word through batches of documents, which it numbers as they come."""

    def __init__(
        self,
        word: Word,
        near: Word | None,
        pairing: Pairing,
        lowercase: bool,
        tokenizer: str,
        device: DeviceLike,
    ) -> None:
        asked = [word] if near is None else [word, near]
        for one in asked:
            if not (isinstance(one, int | np.integer) or (isinstance(one, str) and one.strip())):
                raise ValueError(f"give one word or phrase to look for, got {one!r:.60}")
        self.asked = list(map(str, asked))
        known = RULES[LATEST_RULES].tokenizers
        self.tokenizer = known[one_of("tokenizer", tokenizer, known)]
        self.pairing, self.lowercase, self.documents = pairing, lowercase, 0
        self.backend = Backend(resolve_device(device))

    @in_plain_mode
    def occurrences(self, batch: pa.Array) -> Iterator[Occurrence]:
        """Those in an array of texts, or of token lists, which are never cut further."""
        numbers = self.documents + np.arange(len(batch))
        self.documents += len(batch)
        if pa.types.is_large_list(batch.type):
            lists, cut = batch, _whole
            # "New York" may be one token or two.
            sought = [{(text,), tuple(text.split())} for text in self.asked]
        else:
            if self.pairing.sentences:
                bounds, batch = text_bytes(batch)[1], split_sentences(batch)
                numbers = numbers[0] + bounds[1:-1].searchsorted(text_bytes(batch)[1][:-1], "right")
            lists, cut = pc.ascii_split_whitespace(batch.cast(pa.large_string())), self._cut
            sought = [{self._words_of(text)} for text in self.asked]
        encoded = lists.flatten().cast(pa.large_string()).fill_null("").dictionary_encode()
        pieces, places = cut(encoded.dictionary.to_pylist()), encoded.indices.to_numpy()

        # For each token of the batch: which piece holds it, and its place in `pieces.tokens`.
        sizes = pieces.sizes[places]
        owners, before = np.arange(len(places)).repeat(sizes), _sums_before(sizes)
        tokens = (_sums_before(pieces.sizes)[places] - before[:-1])[owners] + np.arange(len(owners))
        edges = before[_sums_before(pc.list_value_length(lists).fill_null(0).to_numpy())]
        vocabulary = Vocabulary(self.lowercase, (), 0, LATEST_RULES)
        ids = self.backend.upload(vocabulary.add(pieces.tokens)[tokens])
        found = (_spans(ids, [vocabulary.add(words) for words in forms]) for forms in sought)
        units, *marks = self._hits(self.backend.upload(edges), *found)
        if not len(units):
            return iter(())

        text = " ".join(np.array(pieces.texts, object)[places])
        offsets = _sums_before(np.array(list(map(len, pieces.texts)))[places] + 1)
        ends = zip(marks, (0, 0, 1, 1), strict=True)
        cuts = ((offsets[owners[at]] + pieces.spans[tokens[at], end]).tolist() for at, end in ends)
        return (
            Occurrence(number, text[a:b].strip(), text[b:c], text[c:d].strip())
            for number, a, b, c, d in zip(numbers[units].tolist(), *cuts, strict=True)
        )

    def _words_of(self, text: str) -> tuple[str, ...]:
        words = tuple(self.tokenizer.cut(" ".join(text.split())))
        if not words or "" in words:
            raise ValueError(
                f'{text!r} is no word to a count, except with `tokenizer="whitespace"`'
            )
        return words

    def _cut(self, texts: list[str]) -> _Pieces:
        lines = self.tokenizer.cleaned("\n".join([*texts, ""]))
        found = list(self.tokenizer.pattern().finditer(lines))
        tokens = np.array([match[1] for match in found], object)
        spans = np.array([match.span() for match in found], np.int64).reshape(-1, 2)
        is_end = tokens == "\n"
        sizes = np.diff(np.flatnonzero(is_end), prepend=-1) - 1
        spans = spans[~is_end] - np.append(0, spans[is_end, 1])[:-1].repeat(sizes)[:, None]
        return _Pieces(lines.split("\n")[:-1], sizes, tokens[~is_end].tolist(), spans)

    def _hits(self, edges: Tensor, word: Tensor, near: Tensor | None = None) -> list[Ints]:
        """For each hit, its document and four tokens: context's first, own first and last, last."""
        window, (starts, stops) = self.pairing.window or 0, word
        units = torch.searchsorted(edges, starts, right=True) - 1
        low, high = edges[units].maximum(starts - window), edges[units + 1].minimum(stops + window)
        kept = stops <= high
        if near is not None:
            left, right = (
                torch.searchsorted(near[0], first) < torch.searchsorted(near[1], stop, right=True)
                for first, stop in ((low, starts), (stops, high))
            )
            kept &= left | right
        hits = torch.stack([units, low, starts, stops - 1, high - 1])[:, kept]
        return list(hits.numpy(force=True))


def _whole(texts: list[str]) -> _Pieces:
    lengths = np.array(list(map(len, texts)), np.int64)
    return _Pieces(texts, np.ones_like(lengths), [*texts], np.stack([0 * lengths, lengths], 1))


def _sums_before(sizes: Ints) -> Ints:
    return np.append(0, sizes.cumsum())


def _spans(ids: Tensor, forms: list[Ints]) -> Tensor:
    """(2, n): the starts and the stops, ascending, of the runs that spell one of these forms."""
    spans = []
    for first, *rest in (form.tolist() for form in forms):
        starts = (ids[: max(len(ids) - len(rest), 0)] == first).nonzero()[:, 0]
        for step, number in enumerate(rest, 1):
            starts = starts[ids[starts + step] == number]
        spans.append(torch.stack([starts, starts + 1 + len(rest)]))
    return torch.cat(spans, 1).sort().values
