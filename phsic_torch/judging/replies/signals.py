"""The signals by which the Reranker's judge tells a true reply from a wrong one.

A saved judge depends on their order and meaning, so they are part of the saved format.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import normalize

from phsic_kernels.encoders.base import Side, composed
from phsic_kernels.features import Projection
from phsic_kernels.inputs import Inputs
from phsic_torch.data.contexts import Contexts
from phsic_torch.judging.replies.history import BATCH_ROWS, DECAY, DEPTH, Variates, newest_turns
from phsic_torch.judging.replies.terms import KINDS, Bags, Rarity, overlap
from phsic_torch.scoring.space import SIDES, Space, Tally

_MEASURES = ("cosine", "inner cosine", *KINDS)
_VIEWS = ("last turn", "turn before", "history", "nearest turn")
_LEADING = 16  # variates, which hold the kind of utterance and the broadest topics
_PAIRS_AT_ONCE, _TERMS_AT_ONCE = 2**13, 2**20

NAMES = (
    *(f"kernel: {part}" for part in ("all", "leading", "last turn", "angle", "reply", "context")),
    *(f"{measure}: {view}" for measure in _MEASURES for view in _VIEWS),
    *(f"{kind}: {what}" for what in ("shared", "new", "covered", "rarest") for kind in KINDS),
    *(f"cosine: {what}" for what in ("usual for the reply", "its spread", "common part")),
    "words: bm25",
    *(f"length: {what}" for what in ("reply", "last turn", "history", "turns")),
    "taught: reply",
)
NEAREST = [at for at, name in enumerate(NAMES) if name.endswith("nearest turn")]
TAUGHT = NAMES.index("taught: reply")
# What shows that a reply only says again what a turn has said.
OF_ECHOES = [
    *(at for at in NEAREST if not NAMES[at].startswith("style")),
    *map(NAMES.index, ("spelling: covered", "words: covered", "length: reply")),
]


@dataclass(frozen=True)
class Described:
    """Texts of one side, with all that their signals need."""

    projected: Tensor
    embedding: Tensor  # of length 1
    inner: Tensor  # a sentence model's middle layer; no columns for other encoders
    length: Tensor  # the logarithm of the number of characters
    usable: Tensor
    bags: Bags

    def __len__(self) -> int:
        return len(self.usable)

    def __getitem__(self, rows: Tensor) -> "Described":
        return Described(*(getattr(self, field.name)[rows] for field in fields(self)))

    @classmethod
    def joined(cls, parts: Sequence["Described"]) -> "Described":
        if len(parts) == 1:
            return parts[0]
        tensors = {f.name: torch.cat([getattr(p, f.name) for p in parts]) for f in fields(cls)[:-1]}
        return cls(**tensors, bags=Bags.joined([part.bags for part in parts]))


@dataclass(frozen=True)
class Queries:
    """Contexts, as places among their distinct turns: newest first, with -1 for none."""

    turns: Described
    slots: Tensor

    @property
    def usable(self) -> Tensor:
        return self.turns.usable[self.slots[:, 0]]


@dataclass(frozen=True)
class Signals:
    """Measures pairs. It never changes once it is made."""

    space: Space
    variates: Variates
    rarity: Rarity
    anchors: Tensor  # the embeddings of a sample of last turns

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_projections"}

    @cached_property
    def _projections(self) -> dict[Side, Projection]:
        means, matrices = self.variates.means, self.variates.matrices
        return {
            s: self.space.maps[s].projection(means[s].double(), matrices[s].double()) for s in SIDES
        }

    def describe(self, texts: list[str], side: Side, tally: Tally) -> Described:
        starts = range(0, len(texts), BATCH_ROWS)
        return Described.joined(
            [self._describe(texts[at : at + BATCH_ROWS], side, tally) for at in starts]
        )

    def _describe(self, texts: list[str], side: Side, tally: Tally) -> Described:
        inputs, encoder = (
            Inputs(texts, side, self.space.device),
            self.space.recipes[side].main.encoder,
        )
        assert encoder is not None
        projected = self._projections[side](inputs)
        embedding = normalize(inputs.vectors(encoder._variant(inner_layer=False)), dim=1)
        inner = inputs.vectors(encoder)[:, embedding.shape[1] :]
        length = embedding.new_tensor([len(text.strip()) for text in composed(texts)]).log1p()
        tally.truncated += inputs.truncated
        return Described(
            projected, embedding, inner, length, inputs.usable, Bags.of(texts, inputs.device)
        )

    def queries(self, contexts: Contexts, tally: Tally) -> Queries:
        texts, slots = newest_turns(contexts, DEPTH, self.space.device)
        turns = self.describe(texts, "x", tally)
        slots[:, 1:].masked_fill_(~turns.usable[slots[:, 1:]], -1)
        return Queries(turns, slots)

    def measure(self, queries: Queries, replies: Described, rows: Tensor) -> Tensor:
        """The (n, m, signals) of n contexts, each with the m replies that `rows` picks."""
        terms = int(replies.bags.sizes.float().mean()) + 1
        pairs = max(1, min(_PAIRS_AT_ONCE, _TERMS_AT_ONCE // terms))
        if rows.numel() <= pairs:
            return self._measure(queries, replies, rows)
        step = max(1, pairs // rows.shape[1])
        blocks = []
        for slots, block in zip(
            torch.split(queries.slots, step), torch.split(rows, step), strict=True
        ):
            used, places = torch.unique(slots, return_inverse=True)
            few = Queries(queries.turns[used], places.masked_fill(slots < 0, -1))
            parts = [
                torch.unique(part, return_inverse=True) for part in torch.split(block, pairs, dim=1)
            ]
            blocks.append(
                torch.cat([self._measure(few, replies[at], to) for at, to in parts], dim=1)
            )
        return torch.cat(blocks)

    def _measure(self, queries: Queries, replies: Described, rows: Tensor) -> Tensor:
        turns, slots = queries.turns, queries.slots
        present = slots >= 0
        ages = torch.arange(slots.shape[1], device=slots.device)
        faded = normalize(present * (ages > 0) * DECAY ** ages.float(), p=1, dim=1)
        shared = overlap(turns.bags, slots, replies.bags, rows, self.rarity)
        cosines = [
            replies.embedding[rows] @ turns.embedding[slots].transpose(1, 2),
            replies.inner[rows] @ turns.inner[slots].transpose(1, 2),
        ]
        # (n, m, measures, turns)
        alike = (
            torch.cat([torch.stack(cosines, dim=2), shared.cosines], dim=2) * present[:, None, None]
        )
        history = (alike * faded[:, None, None]).sum(dim=3)
        nearest = alike.amax(dim=3).clamp(min=0)  # with or without the zeros of padded turns
        views = [alike[..., 0], alike[..., 1:2].sum(dim=3), history, nearest]
        lengths = turns.length[slots]
        sizes = [lengths[:, 0], (lengths * faded).sum(dim=1), present.sum(dim=1).float().log()]
        columns = [
            self._kernel(queries, replies.projected[rows][..., :-1]),
            torch.stack(views, dim=3).flatten(2),
            shared.shared.log1p(),
            shared.new.log1p(),
            shared.covered,
            shared.rarest,
            self._against_anchors(turns.embedding[slots[:, 0]], replies.embedding, rows),
            torch.stack([shared.bm25, replies.length[rows]], dim=2),
            torch.stack(sizes, dim=1)[:, None].expand(*rows.shape, -1),
            replies.projected[:, -1:][rows],
        ]
        return torch.cat(columns, dim=2)

    def _against_anchors(self, last: Tensor, replies: Tensor, rows: Tensor) -> Tensor:
        """A cosine says less of a reply that is near every context, or in a common direction."""
        of_replies, of_last = replies @ self.anchors.T, last @ self.anchors.T
        spread, usual = torch.std_mean(of_replies, dim=1, correction=0)
        common = (of_last - of_last.mean(dim=1, keepdim=True)) @ self.anchors / len(self.anchors)
        return torch.stack(
            [usual[rows], spread[rows], (replies[rows] @ common[..., None])[..., 0]], dim=2
        )

    def _kernel(self, queries: Queries, b: Tensor) -> Tensor:
        gains, penalties = self.variates.gains, self.variates.penalties
        a = self.variates.of_contexts(queries.turns.projected, queries.slots)[:, None]
        last = queries.turns.projected[queries.slots[:, :1], : len(gains)]
        terms = b * (a * gains)
        of_reply = (b.square() * penalties).sum(dim=2)
        of_context = (a.square() * penalties).sum(dim=2).expand_as(of_reply)
        joint = terms.sum(dim=2)
        angle = joint / (of_reply * of_context).sqrt().clamp(min=1e-6)
        leading, alone = terms[..., :_LEADING].sum(dim=2), (b * (last * gains)).sum(dim=2)
        return torch.stack(
            [joint + of_reply + of_context, leading, alone, angle, of_reply, of_context], dim=2
        )
