"""`Reranker`: the probability that a reply is the true one for its context."""

from typing import Any, Self

import torch
from torch import Tensor

from phsic_kernels.checks import require_memory, warn, whole_number
from phsic_kernels.devices import DeviceLike, in_plain_mode, on_device, resolve_device
from phsic_kernels.encoders.sentence import default_encoder
from phsic_kernels.kernels.base import EncoderLike, Kernel, as_encoder
from phsic_kernels.restoring import Restorer
from phsic_torch.data.columns import Contexts, as_contexts, as_replies, as_turns
from phsic_torch.data.pairs import Pairs, as_conversations
from phsic_torch.data.passes import Passes
from phsic_torch.judging.replies.fitted import FittedReranker, probabilities
from phsic_torch.judging.replies.search import RerankerIndex
from phsic_torch.judging.replies.training import fit_reranker
from phsic_torch.results import Hits, Table
from phsic_torch.scoring.estimator import Estimator, one_number_for_sklearn, percentiles, ranked
from phsic_torch.scoring.form import NO_SCORE, best_first, score_pairs
from phsic_torch.scoring.space import SCORED_NAN, Space, Tally


class Reranker(Estimator[FittedReranker]):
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

    kind = "reranker"

    def __init__(
        self, encoder: EncoderLike | None = None, device: DeviceLike = None, *, seed: int = 0
    ) -> None:
        if isinstance(encoder, Kernel):
            raise TypeError(f"a Reranker chooses its own kernels: give an encoder, not {encoder!r}")
        self._encoder = None if encoder is None else as_encoder(encoder)
        self._device = resolve_device(device)
        self._seed = whole_number("seed", seed, 0, 2**32)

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
        pairs.first()  # refuses a source with none
        encoder = self._encoder or default_encoder(precision="auto")
        self._fitted = fit_reranker(Passes(pairs, client), encoder, self._device, self._seed)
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
        return score_pairs(self.fitted(), Passes(_pairs(contexts, responses), client))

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
        scores = probabilities(self.fitted().logits(rows, replies, None, tally))
        tally.warn(SCORED_NAN)
        return scores

    @in_plain_mode
    def rank(
        self,
        query: Any,
        documents: Any,
        top_k: int | None = None,
        return_documents: bool = False,
        **keywords: Any,
    ) -> Hits:
        """Order candidate replies for one context, as `CrossEncoder.rank` does.

        Args:
            query: One context: a text, or a list of turns or messages.
            documents: The candidates.
            top_k: How many to give. None gives all.
            return_documents: Whether each hit includes its `text`.
            **keywords: Those of `CrossEncoder`, as `predict` takes them.

        Returns:
            Dicts of `corpus_id` (the position in `documents`) and `score`, best first.
        """
        if isinstance(documents, str) and not isinstance(query, str):
            raise TypeError("rank takes the context first, then a list of replies: got one reply")
        context, replies, tally = Contexts.of([as_turns(query)]), as_replies(documents), Tally()
        if not context.values[0].strip():
            warn("the context is blank, or holds only system and tool messages")
        logits = self.fitted().logits(context, replies, None, tally)[0].cpu()
        tally.warn(SCORED_NAN)
        shown = replies if return_documents else None
        return ranked(
            self._activation(keywords)(probabilities(logits)), best_first(logits), top_k, shown
        )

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
        return RerankerIndex(self.fitted(), method).add(responses)

    def percentile(self, contexts: Any, responses: Any = None) -> Tensor:
        """Compare each pair's score with those of random replies.

        Args:
            contexts: The contexts, or the pairs, as `score` takes them.
            responses: The replies.

        Returns:
            For each pair, the percentage of mismatched training pairs that it outscores. It is
            rough for low scores, which lie close together.
        """
        return self.percentiles(self.score(contexts, responses))

    @in_plain_mode
    def percentiles(self, scores: Tensor) -> Tensor:
        """Give the `percentile` of scores that are already worked out.

        Args:
            scores: As `score` gave them.
        """
        mismatched = probabilities(self.fitted().mismatched).double().logit()
        return percentiles(scores.double().logit(), mismatched).float()

    @in_plain_mode
    @torch.no_grad()
    def explain(self, context: Any, response: str) -> Table[dict[str, Any]]:
        """Show what each signal gave to one pair's score.

        Args:
            context: One context.
            response: One reply.

        Returns:
            A row for each family of signals, strongest first: its name as `signal`, the `value`
            of its chief signal, and its `effect` on the log-odds. With the last row, "baseline",
            the effects sum to the log-odds. A score compresses log-odds beyond 8 either way.
        """
        fitted, replies = self.fitted(), as_replies(response)
        if len(replies) != 1:
            raise ValueError(f"expected one response, got {len(replies)}")
        contexts = fitted.signals.encode_contexts(Contexts.of([as_turns(context)]), Tally())
        reply = fitted.signals.encode(replies.values, "y", Tally())
        if not (contexts.usable & reply.usable).all():
            raise ValueError(NO_SCORE)
        values = fitted.signals.of(contexts, reply, contexts.slots.new_zeros(1, 1))
        rows = fitted.judges.effects(values[0, 0])
        return Table(dict(zip(("signal", "value", "effect"), row, strict=True)) for row in rows)

    def __repr__(self) -> str:
        state = f"fitted on {self.n_pairs:,} pairs" if self._fitted else "not fitted"
        return f"<Reranker({'' if self._encoder is None else repr(self._encoder)}), {state}>"

    def summary(self) -> dict[str, str | int | float]:
        """The facts that `phsic info` and Jupyter show."""
        if (fitted := self._fitted) is None:
            return {"pairs": 0}
        return {
            "pairs": fitted.count,
            "kernel": " + ".join(map(repr, fitted.space.recipes["y"].learnt)),
            "history": "learnt" if fitted.signals.has_history else "none in the training pairs",
            "negatives": "learnt" if fitted.judges.negatives else "its own",
        }

    def to_state(self, compact: bool = False) -> dict[str, Any]:
        """Give what `save` writes.

        Args:
            compact: Whether to keep only what scoring needs.
        """
        fitted, encoder = self.fitted(), None if self._encoder is None else self._encoder.to_state()
        state = {"encoder": encoder, "seed": self._seed, "space": fitted.space.to_state()}
        return state | fitted.to_state(compact)

    @classmethod
    def from_state(cls, state: dict[str, Any], device: torch.device, **given: Any) -> Self:
        """Rebuild it from what `load` has read.

        Args:
            state: What `to_state` gave.
            device: Where it is to live.
            **given: The `encoder`, `similarity` and `cache` of `load`.
        """
        state, restorer = on_device(state, device), Restorer(**given)
        encoder = None if state["encoder"] is None else restorer.encoder(state["encoder"], "x")
        model = cls(encoder, device, seed=state["seed"])
        space = Space.from_state(state["space"], restorer, device)
        model._fitted = FittedReranker.from_state(state, space)
        return model


def _pairs(contexts: Any, responses: Any) -> Pairs:
    if responses is None:
        return as_conversations(contexts)
    is_flat = isinstance(contexts, list | tuple) and all(isinstance(t, str) for t in contexts)
    rows = as_contexts([contexts] if isinstance(responses, str) and is_flat else contexts)
    replies = as_replies(responses)
    if len(rows) == 1:
        rows = Contexts.of(rows.turns * len(replies))
    if len(rows) != len(replies):
        raise ValueError(
            f"there are {len(rows):,} contexts but {len(replies):,} replies: they must pair "
            "up. For one context of several turns, write [context]"
        )
    return as_conversations(rows, replies)
