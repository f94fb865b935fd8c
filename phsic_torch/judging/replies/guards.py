"""Rules that need no fit: a reply must add something to its context, and must not go in circles.

Words are compared without case or punctuation. The rules hold in any language, but their
exceptions, such as a greeting that is returned, need the lists.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import regex
import torch
from torch import Tensor
from torch.nn.functional import pad

from phsic_kernels.encoders.hashed import HashedNgrams, mixed_bits
from phsic_torch.judging.replies.terms import spans, text_chunks

PENALTY = 30.0  # what an echo or a loop takes from a reply's log-odds

_FILLERS = "so well oh ah um uh hmm er erm really just actually basically anyway"
_GREETINGS = """hi hello hey there bye goodbye good morning afternoon evening night cheers
    merry christmas happy new year holidays nice to meet see you later soon tomorrow take care
    hallo tschüss guten morgen tag abend bonjour bonsoir salut hola adiós buenos días ciao olá
    привет 你 您 好 再 见 こんにちは こんばんは おはよう さようなら 안녕하세요"""
_STANCES = """yes yeah yep no nope not never dont doesnt didnt isnt wasnt cant wont too also
    ja nein nicht oui non pas sí sim não да нет не 不 没 也 对"""
_CONFIRMATIONS = f"{_STANCES} ok okay sure right correct please thanks thank you"
# What changes when a statement is asked back.
_PERSONS = """i im ive id ill me my mine we our you youre youve youd youll your yours
    am is are was were do does did have has can will would said say mean"""
_CHOICES, _DIGITS = "or oder ou или", "0 1 2 3 4 5 6 7 8 9"
_QUESTION_MARKS = ("?", "？", "؟")
_OPENS_QUESTION = regex.compile(r"(?i)\W*(?:wh(?:at|en|ere|o|ich|y)|how)\b[^,.!]*.?$")
_PUNCTUATION = regex.compile(r"\p{P}+|(\p{S})(?=\1)")  # and all but one of a row of emoji
_SPLITTER = HashedNgrams(chars=(), style=False)

_LEAST_COPIED, _MOST_NEW = 0.6, 0.1  # of the turn's words; of the reply's, beyond one
_SHORT = 2  # words: so few are often shared by chance
_LEAST_LOOPED, _LEAST_LOOPED_SHARE = 4, 0.15  # "no, no, no" and "I know, I know" are speech
_WORDS_AT_ONCE = 2**19


@dataclass(frozen=True)
class Words:
    """The hashed words of texts in their order, text after text."""

    sizes: Tensor
    hashes: Tensor  # of 32 bits
    asks: Tensor  # for each text, whether it holds a question
    closed: Tensor  # whether it ends as a statement does

    @classmethod
    def of(cls, texts: Sequence[str], device: torch.device) -> "Words":
        bare = [_PUNCTUATION.sub("", text) for text in texts]
        asks = [
            any(mark in text for mark in _QUESTION_MARKS) or bool(_OPENS_QUESTION.match(text))
            for text in texts
        ]
        closed = [text.rstrip().endswith((".", "!", "。", "！")) for text in texts]
        flags = torch.tensor([asks, closed], dtype=torch.bool, device=device)
        return cls(*hashed_words(bare, device), *flags)

    @functools.cached_property
    def starts(self) -> Tensor:
        return self.sizes.cumsum(0) - self.sizes

    @functools.cached_property
    def owners(self) -> Tensor:
        """For each word, its text."""
        return torch.repeat_interleave(self.sizes, output_size=len(self.hashes))

    def __getitem__(self, rows: Tensor) -> "Words":
        hashes = self.hashes[spans(self.starts[rows], self.sizes[rows])[0]]
        return Words(self.sizes[rows], hashes, self.asks[rows], self.closed[rows])

    def among(self, listed: str) -> Tensor:
        """For each word, whether it is one of those listed."""
        return torch.isin(self.hashes, _hashed_list(listed).to(self.hashes.device))

    def count(self, marked: Tensor) -> Tensor:
        """For each text, how many of its words are marked."""
        return _sums(marked, self.sizes)

    def only(self, listed: str) -> Tensor:
        """For each text, whether it has no words but those listed."""
        return self.count(~self.among(listed)) == 0

    def without(self, listed: str) -> "Words":
        """A text that holds no other words stays whole."""
        kept = ~self.among(listed) | self.only(listed)[self.owners]
        return Words(self.count(kept), self.hashes[kept], self.asks, self.closed)


def hashed_words(texts: Sequence[str], device: torch.device) -> tuple[Tensor, Tensor]:
    """How many words each text has, and their hashes. A punctuation mark counts as a word."""
    sizes, hashes = ([torch.zeros(0, dtype=torch.long, device=device)] for _ in range(2))
    for _, chunk in text_chunks(texts):
        ((words, rows),) = _SPLITTER.ngrams(chunk, device)
        sizes.append(torch.bincount(rows, minlength=len(chunk)))
        hashes.append((mixed_bits(words) >> 32) & (2**32 - 1))
    return torch.cat(sizes), torch.cat(hashes)


@functools.cache
def _hashed_list(listed: str) -> Tensor:
    return hashed_words([listed], torch.device("cpu"))[1]


def _sums(values: Tensor, sizes: Tensor) -> Tensor:
    """The sums of consecutive runs of whole numbers."""
    totals, stops = pad(values.cumsum(0), (1, 0)), sizes.cumsum(0)
    return totals[stops] - totals[stops - sizes]


def penalties(turns: Words, slots: Tensor, replies: Words, rows: Tensor) -> Tensor:
    """What the guards add to the log-odds of each pair: 0 or less. See `echoes`."""
    return -PENALTY * (echoes(turns, slots, replies, rows) | loops(replies)[rows]).float()


def echoes(turns: Words, slots: Tensor, replies: Words, rows: Tensor) -> Tensor:
    """Whether each of n contexts' m replies only says again what one of its turns has said.

    An echo has most of a turn's words, in their order, and next to none of its own. An answer in
    the words of its question is none, nor is a greeting that is returned, or a second "Yes."

    Args:
        turns: The contexts' distinct turns.
        slots: (n, depth): each context's places in `turns`, newest first, with -1 for none.
        replies: The distinct replies.
        rows: (n, m): each context's places in `replies`.
    """
    turns, replies = turns.without(_FILLERS), replies.without(_FILLERS)
    said, size = turns.sizes[slots][:, None], replies.sizes[rows][..., None]
    is_last = torch.arange(slots.shape[1], device=slots.device) == 0
    greets, confirms = (replies.only(w)[rows][..., None] for w in (_GREETINGS, _CONFIRMATIONS))
    was_returned = (turns.only(_GREETINGS)[slots] & (slots >= 0))[:, 1:2].any(dim=1)
    greets = greets & ~was_returned[:, None, None]
    possible = (slots >= 0)[:, None] & ~greets.where(is_last, confirms) & (size <= 1.25 * said + 1)
    possible &= (size >= _LEAST_COPIED * said) | replies.asks[rows][..., None]
    context, reply, age = possible.nonzero().T
    found = torch.zeros_like(possible)
    found[context, reply, age] = _repeats(
        turns, slots[context, age], replies, rows[context, reply], age == 0
    )
    found = found.any(dim=2)

    context, reply = (replies.asks & ~replies.closed & ~replies.only(_GREETINGS))[rows].nonzero().T
    turns, asked = turns.without(_PERSONS), replies.without(_PERSONS)
    match = _matched(turns, slots[context, 0], asked, rows[context, reply])
    found[context, reply] |= match.is_ordered & (match.new == 0) & match.is_most
    return found


class _Match(NamedTuple):
    """How each reply stands to one turn."""

    copied: Tensor  # the number of the reply's words that the turn has
    new: Tensor  # and of its others
    is_most: Tensor  # whether it has most of the turn
    is_ordered: Tensor  # whether the words that they share are in one order
    opens_alike: Tensor
    informs: Tensor  # whether a new word takes a stance, or comes last, where the news usually is


def _repeats(turns: Words, turn: Tensor, replies: Words, reply: Tensor, is_last: Tensor) -> Tensor:
    match = _matched(turns, turn, replies, reply)
    asks, closed = replies.asks[reply], replies.closed[reply]
    may_answer = turns.asks[turn] & ~asks
    # "Do trains run on Sunday?" is answered by "Trains run on Sunday."
    copies = (match.new == 0) & ~(may_answer & closed & ~match.opens_alike)
    copies &= match.is_most | (is_last & asks & (match.copied > _SHORT + 1))
    rewords = is_last & match.is_most & (match.copied > _SHORT) & ~match.informs
    rewords &= match.new <= 1 + _MOST_NEW * match.copied
    rewords &= ~(may_answer & (closed | ~match.opens_alike))
    # "Tea or coffee first?" is answered by "Tea first."
    offers, keeps = (words.count(words.among(_CHOICES)) > 0 for words in (turns, replies))
    return match.is_ordered & (copies | rewords) & ~(may_answer & offers[turn] & ~keeps[reply])


def _matched(turns: Words, turn: Tensor, replies: Words, reply: Tensor) -> _Match:
    """For pairs of a place in `turns` and one in `replies`."""
    keys, places = (turns.owners << 32 | turns.hashes).sort(stable=True)
    places, is_stance, counts = pad(places, (0, 1)), replies.among(_STANCES), []
    step = max(1, _WORDS_AT_ONCE // (int(replies.sizes.max()) + 1))
    for of_turn, of_reply in zip(torch.split(turn, step), torch.split(reply, step), strict=True):
        sizes = replies.sizes[of_reply]
        entries, pairs = spans(replies.starts[of_reply], sizes)
        wanted = of_turn[pairs] << 32 | replies.hashes[entries]
        start, stop = (torch.searchsorted(keys, wanted, right=side) for side in (False, True))
        is_new, first, last = start == stop, places[start], places[stop - 1]
        opens = pairs.diff(prepend=pairs[:1] - 1) > 0
        goes_back = ~(opens | is_new | is_new.roll(1)) & (last <= first.roll(1))
        alike = opens & ~is_new & (first == turns.starts[of_turn[pairs]])
        leads = opens & replies.asks[of_reply[pairs]]  # as in "Fine, how are you?"
        informs = is_new & (is_stance[entries] | leads | opens.roll(-1))
        marks = (~is_new, is_new, goes_back, alike, informs)
        counts.append(torch.stack([_sums(marked, sizes) for marked in marks]))
    copied, new, back, alike, informs = torch.cat(counts, dim=1)
    is_most = copied >= _LEAST_COPIED * turns.sizes[turn].clamp(min=1)
    return _Match(copied, new, is_most, back == 0, alike > 0, informs > 0)


def loops(texts: Words) -> Tensor:
    """Whether each text goes in circles: a word or a phrase comes again at once, and at length."""
    hashes, owners = texts.hashes, texts.owners
    totals, stops = pad(hashes.cumsum(0), (1, 0)), (texts.starts + texts.sizes)[owners]
    edges = torch.zeros_like(totals)
    for openings in (hashes, (hashes * 31 + hashes.roll(-1)) & (2**32 - 1)):
        # A copy starts where a word, or two, were last seen, and has the same sum of hashes.
        keys, places = (owners << 32 | openings).sort(stable=True)
        again = (keys[1:] == keys[:-1]).nonzero()[:, 0]
        before, start = places[again], places[again + 1]
        stop = (2 * start - before).minimum(stops[start])
        is_copy = (totals[stop] - totals[start] == totals[start] - totals[before]).long()
        edges.index_add_(0, start, is_copy).index_add_(0, stop, -is_copy)
    looped = texts.count((edges.cumsum(0)[:-1] > 0) & ~texts.among(_DIGITS))
    return looped >= (_LEAST_LOOPED_SHARE * texts.sizes).clamp(min=_LEAST_LOOPED)
