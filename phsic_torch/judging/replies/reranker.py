"""`Reranker`: the probability that a reply is the true one for its context."""

import functools
from typing import Any, Self

import torch
from torch import Tensor

from phsic_kernels.checks import require_memory, warn, whole_number
from phsic_kernels.devices import DeviceLike, in_plain_mode, on_device, resolve_device
from phsic_kernels.encoders.sentence import default_encoder
from phsic_kernels.kernels.base import EncoderLike, Kernel, as_encoder
from phsic_kernels.restoring import Restorer
from phsic_torch.data.contexts import Contexts, as_contexts, as_replies, as_turns
from phsic_torch.data.pairs import Pairs, as_conversations
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.judging.replies.history import BATCH_ROWS
from phsic_torch.judging.replies.search import RerankerIndex
from phsic_torch.judging.replies.teaching import teach
from phsic_torch.judging.replies.verdicts import Verdicts, probabilities
from phsic_torch.results import Hits, Table, as_hits, html_table
from phsic_torch.scoring.diagnostics import percentiles
from phsic_torch.scoring.estimator import Estimator, one_number_for_sklearn
from phsic_torch.scoring.form import best_first
from phsic_torch.scoring.kernel_pmi import default_recipes
from phsic_torch.scoring.space import SIDES, Space, Tally

_NAN = "their scores are nan"


class Reranker(Estimator):
    """Gives the probability that a reply is the true one, from a conversation or a question.

    It needs no labels. It fits KernelPMI over the history, and then a small judge that weighs
    that score with cosines, shared words and style, against wrong replies that it makes itself.
    A score of 0.5 means that the reply is as likely to be random as true.

    A context is a text, or a list of turns with the oldest first. A turn is a text or a
    `{"role": ..., "content": ...}` message. The last 32 turns are read.

    Args:
        encoder: An `Encoder`, a function, a sentence model's name, or "hashed", which needs no
            download. None is a small English sentence model, in the hardware's fastest precision.
        device: "cpu" (the default) or "cuda".
        seed: For the samples and the wrong replies.

    Example:
        >>> from phsic_torch import HashedNgrams, Reranker, read_pairs, sample_path
        >>> model = Reranker(HashedNgrams(256)).fit(read_pairs(sample_path()))
        >>> replies = ["When is the train?", "The train leaves at ten."]
        >>> model.rank(["Hello!", "When is the train?"], replies)[0]["corpus_id"]
        1
    """

    _measure = "reranker"

    def __init__(
        self, encoder: EncoderLike | None = None, device: DeviceLike = None, *, seed: int = 0
    ) -> None:
        if isinstance(encoder, Kernel):
            raise TypeError(
                f"a Reranker chooses its own kernels: give it an encoder, not {encoder!r}"
            )
        self._encoder = None if encoder is None else as_encoder(encoder)
        self._device = resolve_device(device)
        self._seed = whole_number("seed", seed, 0, 2**32)
        self._verdicts: Verdicts | None = None

    @property
    def n_pairs(self) -> int:
        """The number of pairs that it was fitted on."""
        return self._verdicts.count if self._verdicts else 0

    @in_plain_mode
    @torch.no_grad()
    def fit(
        self, contexts: Any, responses: Any = None, negatives: Any = None, *, client: Any = None
    ) -> Self:
        """Learn from contexts and their true replies, forgetting any earlier ones.

        Args:
            contexts: One context for each reply, with those of a conversation next to each other.
                With no `responses`, the pairs themselves: `read_conversations(...)`,
                `read_pairs(...)`, a table of two columns, or an iterable of (context, reply) or of
                whole conversations, each a list of turns or a dict with its `messages`.
            responses: The true replies.
            negatives: For each pair, a list of replies known to be wrong, which may be empty. A
                file gives them by its `rejected` fields and its rows labelled 0.
            client: A `distributed.Client`, to make the pass over the pairs on a Dask cluster.

        Returns:
            This model.
        """
        pairs = as_conversations(contexts, responses, negatives).with_negatives()
        reply, encoder = pairs.first()[1], self._encoder or default_encoder(precision="auto")
        recipes = default_recipes(dict.fromkeys(SIDES, encoder), (reply, reply), None, 0)
        self._verdicts = teach(Passes(pairs, client), recipes, self._device, self._seed)
        return self

    @one_number_for_sklearn
    @in_plain_mode
    def score(self, contexts: Any, responses: Any = None, *, client: Any = None) -> Tensor:
        """Score each context with the reply in the same row.

        Args:
            contexts: The contexts, or the pairs, as `fit` takes them. One context serves for all
                the replies. With one bare reply, a list of texts is the turns of one context.
            responses: The replies.
            client: A `distributed.Client`, to do the work on a Dask cluster.

        Returns:
            A tensor (n,) of probabilities, with NaN where a side is blank.
        """
        work = functools.partial(_scores_of, verdicts=self._ready())
        results = Passes(self._pairs(contexts, responses), client).each("scoring", work)
        sum((tally for _, tally in results), Tally()).warn(_NAN)
        return torch.cat([scores for scores, _ in results]).to(self._device)

    @in_plain_mode
    def score_matrix(self, contexts: Any, responses: Any) -> Tensor:
        """Score every context with every reply.

        Args:
            contexts: n contexts.
            responses: m replies.

        Returns:
            A tensor (n, m) of probabilities.
        """
        rows, replies, tally = as_contexts(contexts), as_replies(responses), Tally()
        what = f"{len(rows):,} x {len(replies):,} scores"
        require_memory(12 * len(rows) * len(replies), self._device, what, "use index and search")
        scores = probabilities(self._ready().logits(rows, replies, None, tally))
        tally.warn(_NAN)
        return scores

    @in_plain_mode
    def rank(
        self, query: Any, documents: Any, top_k: int | None = None, return_documents: bool = False
    ) -> Hits:
        """Order candidate replies for one context, as `CrossEncoder.rank` does.

        Args:
            query: One context: a text, or a list of turns or messages.
            documents: The candidates.
            top_k: How many to give. None gives all.
            return_documents: Whether each hit includes its `text`.

        Returns:
            Dicts of `corpus_id` (the position in `documents`) and `score`, best first.
        """
        top_k = None if top_k is None else whole_number("top_k", top_k, 0)
        if isinstance(documents, str) and not isinstance(query, str):
            raise TypeError("rank takes the context first, then a list of replies: got one reply")
        context, replies, tally = Contexts.of([as_turns(query)]), as_replies(documents), Tally()
        if not context.values[0].strip():
            warn("the context is blank, or holds only system and tool messages")
        logits = self._ready().logits(context, replies, None, tally)[0].cpu()
        tally.warn(_NAN)
        order = best_first(logits)[:top_k]
        text = replies.values.__getitem__ if return_documents else None
        return as_hits(order.tolist(), probabilities(logits[order]).tolist(), text)

    @in_plain_mode
    def index(self, responses: Any, *, method: str = "exact") -> RerankerIndex:
        """Prepare many replies or documents for repeated search.

        A search finds candidates by their vectors and by their words, and then judges those.

        Args:
            responses: Texts, or `read_texts(...)`.
            method: How vectors are searched: "exact", "faiss" (also exact) or "ivf" (approximate).

        Returns:
            An `Index`, whose `search` takes contexts.
        """
        return RerankerIndex(self._ready(), method).add(responses)

    @in_plain_mode
    def percentile(self, contexts: Any, responses: Any = None) -> Tensor:
        """Compare each pair's score with those of random replies.

        Args:
            contexts: The contexts, or the pairs, as `score` takes them.
            responses: The replies.

        Returns:
            For each pair, the percentage of mismatched training pairs that it outscores. It is
            rough for low scores, which lie close together.
        """
        return self._percentiles(self.score(contexts, responses))

    @in_plain_mode
    @torch.no_grad()
    def explain(self, context: Any, response: str) -> Table[dict[str, Any]]:
        """Show what each signal gave to one pair's score.

        Args:
            context: One context.
            response: One reply.

        Returns:
            A row for each family of signals, strongest first: its name as `signal`, the `value`
            of its chief measure, and its `effect` on the log-odds. With the last row, "baseline",
            the effects sum to the log-odds. A score compresses log-odds beyond 8 either way.
        """
        verdicts, replies = self._ready(), as_replies(response)
        if len(replies) != 1:
            raise ValueError(f"expected one response, got {len(replies)}")
        signals = verdicts.signals
        queries = signals.queries(Contexts.of([as_turns(context)]), Tally())
        reply = signals.describe(replies.values, "y", Tally())
        if not (queries.usable & reply.usable).all():
            raise ValueError("the pair has a blank text or no known word, so it has no score")
        values = signals.measure(queries, reply, queries.slots.new_zeros(1, 1))[0, 0]
        rows = verdicts.panel.effects(values)
        return Table(dict(zip(("signal", "value", "effect"), row, strict=True)) for row in rows)

    def _pairs(self, contexts: Any, responses: Any) -> Pairs:
        if responses is None:
            return as_conversations(contexts)
        rows = as_contexts(
            [contexts] if isinstance(responses, str) and _is_flat(contexts) else contexts
        )
        replies = as_replies(responses)
        if len(rows) == 1:
            rows = Contexts.of(rows.turns * len(replies))
        if len(rows) != len(replies):
            raise ValueError(
                f"there are {len(rows):,} contexts but {len(replies):,} replies: they must pair "
                "up. For one context of several turns, write [context]"
            )
        return as_conversations(rows, replies)

    def _percentiles(self, scores: Tensor) -> Tensor:
        logits = scores.double().logit()
        return percentiles(logits, probabilities(self._ready().mismatched).double().logit()).float()

    def _ready(self) -> Verdicts:
        if self._verdicts is None:
            raise ValueError(
                "this Reranker is not fitted yet: call fit(contexts, responses), or load one"
            )
        return self._verdicts

    def _move(self, device: torch.device) -> None:
        self._verdicts = self._verdicts and self._verdicts.to(device)

    def __repr__(self) -> str:
        state = f"fitted on {self.n_pairs:,} pairs" if self._verdicts else "not fitted"
        return f"<Reranker({'' if self._encoder is None else repr(self._encoder)}), {state}>"

    def _repr_html_(self) -> str:
        return html_table([], self._summary().items(), "Reranker")

    def _summary(self) -> dict[str, str | int | float]:
        if self._verdicts is None:
            return {"pairs": 0}
        signals = self._verdicts.signals
        return {
            "pairs": self.n_pairs,
            "kernel": " + ".join(map(repr, signals.space.recipes["y"].learnt)),
            "history": "learnt" if signals.variates.groups > 1 else "none in the training pairs",
            "negatives": "learnt" if self._verdicts.panel.taught else "its own",
        }

    def _to_state(self, compact: bool = False) -> dict[str, Any]:
        encoder = None if self._encoder is None else self._encoder._to_state()
        return {"encoder": encoder, "seed": self._seed, **self._ready().to_state(compact)}

    def _to_compact_state(self) -> dict[str, Any]:
        return self._to_state(compact=True)

    @classmethod
    def _from_state(cls, state: dict[str, Any], device: torch.device, **given: Any) -> Self:
        state, restorer = on_device(state, device), Restorer(**given)
        encoder = None if state["encoder"] is None else restorer.encoder(state["encoder"], "x")
        model = cls(encoder, device, seed=state["seed"])
        model._verdicts = Verdicts.from_state(
            state, Space.from_state(state["space"], restorer, device)
        )
        return model


def _is_flat(contexts: Any) -> bool:
    return isinstance(contexts, list | tuple) and all(isinstance(turn, str) for turn in contexts)


@in_plain_mode
def _scores_of(shard: Shard, verdicts: Verdicts) -> tuple[Tensor, Tally]:
    tally, scores = Tally(), [torch.zeros(0)]
    for _, contexts, replies in shard.batches(BATCH_ROWS):
        scores.append(verdicts.scores(as_contexts(contexts), as_replies(replies), tally).cpu())
    return torch.cat(scores), tally
