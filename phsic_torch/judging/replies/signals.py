"""What a Reranker knows of a pair: from texts to the signals that its judges weigh.

Its KernelPMI reads a context's history. Each turn is projected once, and a context mixes its
turns. With f a turn's kernel features and p their leading principal components, x is

    [f(last) + 0.3 f(earlier), 0.6 p(turn before), 0.7 p(the last speaker's), 0.7 p(the other's)]

where a group of turns gives its mean, weighted by 0.8 for each turn of age.

A saved judge depends on the signals' names, order and meaning, so they are part of the format.
"""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag, normalize

from phsic_kernels.encoders.base import Encoder, Side, composed
from phsic_kernels.features import Inputs
from phsic_torch.data.columns import Contexts
from phsic_torch.judging.replies.fluency import Fluency
from phsic_torch.judging.replies.guards import Words
from phsic_torch.judging.replies.terms import KINDS, Bags, Rarity, joined, overlap
from phsic_torch.scoring.form import Form
from phsic_torch.scoring.space import Tally

DEPTH, MIXED_TURNS = 32, 12  # the turns that are read, and those that weigh anything in x
BATCH_ROWS = 2048
_DECAY, _EARLIER, _BEFORE, _SPEAKER = 0.8, 0.3, 0.6, 0.7
_LEADING = 16  # variates, which hold the kind of utterance and the broadest topics
_SIGNALS_AT_ONCE, _TERMS_AT_ONCE = 2**13, 2**20

_LIKENESSES = ("cosine", "inner cosine", *KINDS)
_VIEWS = ("last turn", "turn before", "history", "nearest turn")
NAMES = (
    *(f"kernel: {part}" for part in ("all", "leading", "last turn", "angle", "reply", "context")),
    *(f"{likeness}: {view}" for likeness in _LIKENESSES for view in _VIEWS),
    *(f"{kind}: {what}" for what in ("shared", "new", "covered", "rarest") for kind in KINDS),
    *(f"cosine: {what}" for what in ("usual for the reply", "its spread", "common part")),
    "words: bm25",
    *(f"length: {what}" for what in ("reply", "last turn", "history", "turns")),
    "taught: reply",  # how little the reply alone looks like the user's negatives
)
NEAREST = [at for at, name in enumerate(NAMES) if name.endswith("nearest turn")]
UNLIKE_NEGATIVES = NAMES.index("taught: reply")


def padded_places(rows: Iterable[Sequence[str]], places: dict[str, int], device: Any) -> Tensor:
    """Each text's place among the distinct ones, which grow as it goes. Short rows end in -1."""
    found = [[places.setdefault(text, len(places)) for text in row] for row in rows]
    depth = max(map(len, found), default=1)
    padded = [row + [-1] * (depth - len(row)) for row in found]
    return torch.tensor(padded, dtype=torch.long, device=device).view(len(found), depth)


def newest_turns(contexts: Contexts, most: int, device: torch.device) -> tuple[list[str], Tensor]:
    """The distinct turns, and for each context their places, newest first, padded with -1."""
    places: dict[str, int] = {}
    newest = (turns[: -most - 1 : -1] or [""] for turns in contexts.turns)
    slots = padded_places(newest, places, device)
    return list(places), slots


def mixed(blocks: Sequence[Tensor], slots: Tensor) -> list[Tensor]:
    """The parts of x, each from its own block of rows for the turns. Without history, one part."""
    slots = slots[:, :MIXED_TURNS]
    ages = torch.arange(slots.shape[1], device=slots.device)
    faded = (slots >= 0) * _DECAY ** ages.float()

    def mean_of(members: Tensor) -> Tensor:
        return faded * members / (faded * members).sum(dim=1, keepdim=True).clamp(min=1e-6)

    weights = [mean_of(ages == 0)]
    if len(blocks) > 1:
        speakers = (_SPEAKER * mean_of((ages > 1) & (ages % 2 == side)) for side in (0, 1))
        last = weights[0] + _EARLIER * mean_of(ages > 0)
        weights = [last, _BEFORE * mean_of(ages == 1), *speakers]
    bag = functools.partial(embedding_bag, slots.clamp(min=0), mode="sum")
    return [bag(rows, per_sample_weights=w) for rows, w in zip(blocks, weights, strict=True)]


@dataclass(frozen=True)
class Phrasing:
    """What is known of texts without their encoder."""

    bags: Bags
    words: Words
    form: Tensor  # what a reply's form adds to its log-odds

    @classmethod
    def of(cls, texts: list[str], fluency: Fluency | None, device: torch.device) -> "Phrasing":
        none = torch.zeros(len(texts), dtype=torch.float32, device=device)
        form = fluency.penalties(texts) if fluency and fluency.judges else none
        return cls(Bags.of(texts, device), Words.of(texts, device), form)

    def __getitem__(self, rows: Tensor) -> "Phrasing":
        return Phrasing(*(part[rows] for part in vars(self).values()))


@dataclass(frozen=True)
class EncodedTexts:
    """Texts of one side, with all that their signals need."""

    projected: Tensor
    embedding: Tensor  # of length 1
    inner: Tensor  # a sentence model's middle layer; no columns for other encoders
    length: Tensor  # the logarithm of the number of characters
    usable: Tensor
    phrasing: Phrasing

    @property
    def bags(self) -> Bags:
        return self.phrasing.bags

    def __getitem__(self, rows: Tensor) -> "EncodedTexts":
        return EncodedTexts(*(part[rows] for part in vars(self).values()))


class EncodedContexts(NamedTuple):
    """Contexts, as places among their distinct turns: newest first, with -1 for none."""

    turns: EncodedTexts
    slots: Tensor

    @property
    def usable(self) -> Tensor:
        return self.turns.usable[self.slots[:, 0]]


@dataclass(frozen=True)
class Signals:
    """Works out the signals of pairs. It never changes once it is made.

    The form projects a turn to one block of columns for each part of x, and the variates a are
    their mix, less `offset`. It projects a reply to b and one more column, `UNLIKE_NEGATIVES`.
    """

    form: Form
    offset: Tensor
    rarity: Rarity
    anchors: Tensor  # each a blend of the embeddings of a few last turns
    fluency: Fluency | None = None
    common: Tensor | None = None  # a mean to take from embeddings, then directions to shrink

    @property
    def has_history(self) -> bool:
        return cast(Tensor, self.form.matrices["x"]).shape[1] > len(self.offset)

    def encode(self, texts: list[str], side: Side, tally: Tally) -> EncodedTexts:
        space, parts = self.form.space, []
        fluency = self.fluency if side == "y" else None
        encoder = cast(Encoder, space.recipes[side].main.encoder)
        for at in range(0, len(texts), BATCH_ROWS):
            inputs = Inputs(some := texts[at : at + BATCH_ROWS], side, space.device)
            projected = self.form.projections[side](inputs)
            embedding = normalize(inputs.vectors(encoder.with_inner_layer(False)), dim=1)
            if self.common is not None:
                centred, axes = embedding - self.common[0], self.common[1:]
                embedding = normalize(centred - centred @ axes.T @ axes, dim=1)
            inner = inputs.vectors(encoder)[:, embedding.shape[1] :]
            length = embedding.new_tensor([len(text.strip()) for text in composed(some)]).log1p()
            phrasing = Phrasing.of(some, fluency, space.device)
            parts.append(EncodedTexts(projected, embedding, inner, length, inputs.usable, phrasing))
            tally.truncated += inputs.truncated
        return cast(EncodedTexts, joined(parts))

    def encode_contexts(self, contexts: Contexts, tally: Tally) -> EncodedContexts:
        texts, slots = newest_turns(contexts, DEPTH, self.offset.device)
        turns = self.encode(texts, "x", tally)
        slots[:, 1:].masked_fill_(~turns.usable[slots[:, 1:]], -1)
        return EncodedContexts(turns, slots)

    def variates(self, contexts: EncodedContexts) -> Tensor:
        """a, for each context."""
        blocks = torch.split(contexts.turns.projected, len(self.offset), dim=1)
        return sum(mixed(blocks, contexts.slots), -self.offset)

    def familiarity(self, contexts: EncodedContexts) -> Tensor:
        """How near each context is to the anchors. The nearest may hold it, so the next counts."""
        cosines = contexts.turns.embedding @ normalize(self.anchors, dim=1).T
        near, slots = cosines.topk(min(2, len(self.anchors))).values[:, -1], contexts.slots
        faded = (slots >= 0) * _DECAY ** torch.arange(slots.shape[1], device=slots.device).float()
        return (near[slots] * normalize(faded, p=1, dim=1)).sum(dim=1)

    def of(self, contexts: EncodedContexts, replies: EncodedTexts, rows: Tensor) -> Tensor:
        """The (n, m, signals) of n contexts, each with the m replies that `rows` picks."""
        terms = int(replies.bags.sizes.float().mean()) + 1
        pairs = max(1, min(_SIGNALS_AT_ONCE, _TERMS_AT_ONCE // terms))
        said = int((contexts.turns.bags.sizes[contexts.slots] * (contexts.slots >= 0)).sum())
        if rows.numel() <= pairs and said <= _TERMS_AT_ONCE:
            return self._of_block(contexts, replies, rows)
        step = max(1, min(pairs // rows.shape[1], _TERMS_AT_ONCE * len(rows) // (said + 1)))
        blocks = []
        for at in range(0, len(rows), step):
            slots = contexts.slots[at : at + step]
            parts = torch.split(rows[at : at + step], pairs, 1)
            used, places = torch.unique(slots, return_inverse=True)
            few = EncodedContexts(contexts.turns[used], places.masked_fill(slots < 0, -1))
            picks = (torch.unique(part, return_inverse=True) for part in parts)
            blocks.append(torch.hstack([self._of_block(few, replies[i], to) for i, to in picks]))
        return torch.cat(blocks)

    def _of_block(self, contexts: EncodedContexts, replies: EncodedTexts, rows: Tensor) -> Tensor:
        turns, slots = contexts
        present, ages = slots >= 0, torch.arange(slots.shape[1], device=slots.device)
        faded = normalize(present * (ages > 0) * _DECAY ** ages.float(), p=1, dim=1)
        shared = overlap(turns.bags, slots, replies.bags, rows, self.rarity)
        outer = replies.embedding[rows] @ turns.embedding[slots].mT
        cosines = torch.stack([outer, replies.inner[rows] @ turns.inner[slots].mT], dim=2)
        # (n, m, likenesses, turns)
        alike = torch.cat([cosines, shared.cosines], dim=2) * present[:, None, None]
        history = (alike * faded[:, None, None]).sum(dim=3)
        nearest = alike.amax(dim=3).clamp(min=0)  # with or without the zeros of padded turns
        views = [alike[..., 0], alike[..., 1:2].sum(dim=3), history, nearest]
        lengths = turns.length[slots]
        sizes = [lengths[:, 0], (lengths * faded).sum(dim=1), present.sum(dim=1).float().log()]
        columns = [
            self._kernel(contexts, replies.projected[rows][..., :-1]),
            torch.stack(views, dim=3).flatten(2),
            *(shared.shared.log1p(), shared.new.log1p(), shared.covered, shared.rarest),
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
        shared = (replies[rows] @ common[..., None])[..., 0]
        return torch.stack([usual[rows], spread[rows], shared], dim=2)

    def _kernel(self, contexts: EncodedContexts, b: Tensor) -> Tensor:
        a, (gains, penalties) = self.variates(contexts)[:, None], self.form.pmi_terms
        last = contexts.turns.projected[contexts.slots[:, :1], : len(gains)]
        terms = b * (a * gains)
        of_reply = (b.square() * penalties).sum(dim=2)
        of_context = (a.square() * penalties).sum(dim=2).expand_as(of_reply)
        joint = terms.sum(dim=2)
        angle = joint / (of_reply * of_context).sqrt().clamp(min=1e-6)
        leading, alone = terms[..., :_LEADING].sum(dim=2), (b * (last * gains)).sum(dim=2)
        whole = joint + of_reply + of_context
        return torch.stack([whole, leading, alone, angle, of_reply, of_context], dim=2)
