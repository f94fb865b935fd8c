"""The wrong replies against which a Reranker's judges learn."""

import random
from typing import NamedTuple

import regex
import torch
from torch import Tensor

from phsic_torch.data.columns import Positions, Texts
from phsic_torch.data.contexts import Contexts, Turns
from phsic_torch.judging.replies.history import DEPTH
from phsic_torch.judging.replies.signals import NAMES, Described, Queries, Signals
from phsic_torch.judging.replies.terms import Postings
from phsic_torch.scoring.space import Tally

_RANDOM, _BORROWED, _OWN_TURNS, MOST_GIVEN = 16, 4, 3, 8
_SIZES = {
    "true": 1,
    "random": _RANDOM,
    "borrowed": _BORROWED,
    "echo": _OWN_TURNS + 1,
    "given": MOST_GIVEN,
}
_KINDS = [kind for kind, size in _SIZES.items() for _ in range(size)]
# Where each kind of reply stands in a context's group.
COLUMNS = {kind: [at for at, other in enumerate(_KINDS) if other == kind] for kind in _SIZES}

# How much one reply of each kind counts, against the true one.
_OWN_TURN_WEIGHT, _REWORDED_WEIGHT = 0.5, 2.0
# In conversation a shared word is often a false lead. For a lone question it is the best clue.
_BORROWED_WEIGHT, _BORROWED_WEIGHT_WITHOUT_HISTORY = 0.35, 0.01
_REWORDED_ROWS = 600  # each is one more text to encode


def of_kind(kind: str, measured: Tensor, weights: Tensor) -> Tensor:
    """The signals of all the replies of one kind in a lesson's groups."""
    return measured[:, COLUMNS[kind]][weights[:, COLUMNS[kind]] > 0]


class Held(NamedTuple):
    """The pairs that teach the judges."""

    contexts: Contexts
    replies: Texts
    folds: Positions
    blocks: Positions


class Lesson:
    """The contexts of one fold, each with its true reply and wrong ones of every kind."""

    def __init__(self, signals: Signals, held: Held, rows: Positions, seed: int) -> None:
        self.signals, self.device = signals, signals.space.device
        self.random, self.generator = random.Random(seed), torch.Generator().manual_seed(seed)
        self.contexts = held.contexts[rows]
        self.places: dict[str, int] = {}  # of every distinct reply, true or wrong
        replies = self._placed([[reply] for reply in held.replies[rows].values], 1)
        blocks = torch.from_numpy(held.blocks[rows]).to(self.device)
        self.true, self.blocks = replies, blocks
        # Wrong replies come from the same fold, or the judge would learn that unseen means true.
        self.pool = replies[:, 0]
        self.pool_blocks = blocks.new_zeros(len(self.places)).scatter_reduce_(
            0, self.pool, blocks, "amax"
        )
        self.reworded_share = _REWORDED_ROWS / len(held.replies)

    def groups(self, taught: dict[str, float]) -> tuple[Tensor, Tensor]:
        """The signals and the weights that `Judge.fit` takes.

        `taught` replaces that signal for the texts from which it was learnt.
        """
        turns = [row[-DEPTH:] for row in self.contexts.turns]
        own = [[*row[-2:], *self.random.sample(row[:-2], int(len(row) > 2))] for row in turns]
        written = [
            (self._placed(own, _OWN_TURNS), _OWN_TURN_WEIGHT),
            (self._placed(list(map(self._reworded, turns)), 1), _REWORDED_WEIGHT),
            (self._placed(list(map(list, self.contexts.negatives)), MOST_GIVEN), 1.0),
        ]
        replies = self.signals.describe(list(self.places), "y", Tally())
        known = [text for text in self.places if text in taught]
        values = replies.projected.new_tensor([taught[text] for text in known])
        replies.projected[[self.places[text] for text in known], -1] = values
        queries = self.signals.queries(self.contexts, Tally())

        has_history = self.signals.variates.groups > 1
        borrowed = self._borrowing(
            queries, replies[torch.arange(len(self.pool_blocks), device=self.device)]
        )
        drawn = self.pool[self._drawn(len(self.pool), (len(turns), _RANDOM))]
        kinds = [
            (self.true, 1.0),
            (self._from_other_blocks(drawn), 1.0),
            (
                self._from_other_blocks(borrowed),
                _BORROWED_WEIGHT if has_history else _BORROWED_WEIGHT_WITHOUT_HISTORY,
            ),
            *written,
        ]
        rows = torch.cat([rows for rows, _ in kinds], dim=1)
        rows[:, 1:].masked_fill_(rows[:, 1:] == self.true, -1)
        weights = torch.cat([torch.full_like(r, w, dtype=torch.float32) for r, w in kinds], dim=1)
        weights *= (rows >= 0) & replies.usable[rows] & queries.usable[:, None]
        needed = weights.any(dim=0)
        measured = weights.new_zeros(*rows.shape, len(NAMES))
        if needed.any():
            measured[:, needed] = self.signals.measure(
                queries, replies, rows[:, needed].clamp(min=0)
            )
        return measured, weights

    def _placed(self, texts: list[list[str]], count: int) -> Tensor:
        rows = [[self.places.setdefault(t, len(self.places)) for t in row[:count]] for row in texts]
        padded = [row + [-1] * (count - len(row)) for row in rows]
        return torch.tensor(padded, dtype=torch.long, device=self.device)

    def _drawn(self, limit: int, shape: tuple[int, ...]) -> Tensor:
        return torch.randint(limit, shape, generator=self.generator).to(self.device)

    def _from_other_blocks(self, rows: Tensor) -> Tensor:
        """A neighbour's reply may well be a right one."""
        return rows.masked_fill(self.pool_blocks[rows] == self.blocks[:, None], -1)

    def _reworded(self, turns: Turns) -> list[str]:
        """A recent turn, with its case, its punctuation and a word or two changed."""
        choose = self.random.choice
        if not turns or self.random.random() > self.reworded_share:
            return []
        text = choose([turns[-1], *turns[-2:]])
        if self.random.random() < 0.7:
            text = regex.sub(r"\p{P}+(?=\s|$)", "", text) + choose(["", "", ".", "!", "?"])
        words = choose([text, text.lower(), text.lower(), text.upper()]).split()
        for _ in range(self.random.randint(0, 2) if len(words) > 2 else 0):
            at, other = (
                self.random.randrange(len(words)),
                choose(choose(self.contexts.values).split() or [""]),
            )
            words[at : at + 1] = choose([[], [other], [other, words[at]]])
        return [" ".join(words)]

    def _borrowing(self, queries: Queries, pool: Described) -> Tensor:
        """Replies that share one of the context's rarer words, and are otherwise random."""
        postings, slots, bags = (
            Postings(pool.bags, self.signals.rarity),
            queries.slots[:, :3],
            queries.turns.bags,
        )
        entries, owners = bags.entries(slots.flatten().clamp(min=0))
        starts, sizes = postings.find(bags.terms[entries])
        found = ((sizes > 0) & (slots.flatten()[owners] >= 0)).nonzero()[:, 0]
        owners, idf = (
            owners[found] // slots.shape[1],
            self.signals.rarity.idf(bags.terms[entries[found]]),
        )
        chosen = []
        for _ in range(_BORROWED):
            rows = postings.rows[starts[found] + self._drawn(2**30, found.shape) % sizes[found]]
            lots = idf + self._drawn(2**20, found.shape) / 2**20 * 4
            lots *= self.pool_blocks[rows] != self.blocks[owners]
            best = lots.new_zeros(len(slots)).scatter_reduce(0, owners, lots, "amax")
            winners = rows.masked_fill(lots < best[owners], -1)
            chosen.append(
                slots.new_full((len(slots),), -1).scatter_reduce(0, owners, winners, "amax")
            )
        return torch.stack(chosen, dim=1)
