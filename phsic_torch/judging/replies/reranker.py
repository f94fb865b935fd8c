"""`Reranker`: the probability that a reply is the true one for its context."""

import copy
import os
from dataclasses import replace
from typing import Any, Self, cast

import torch
from torch import Tensor

from phsic_kernels.checks import whole_number
from phsic_kernels.devices import DeviceLike, in_plain_mode, on_device, resolve_device
from phsic_kernels.kernels.base import EncoderLike, Kernel, as_encoder
from phsic_kernels.restoring import Restorer
from phsic_torch.data.columns import Contexts, as_replies, as_turns
from phsic_torch.data.pairs import as_conversations
from phsic_torch.data.passes import Passes
from phsic_torch.judging.replies.blend import Blend
from phsic_torch.judging.replies.fitted import FittedReranker, probabilities
from phsic_torch.judging.replies.language_pmi import LanguageModel
from phsic_torch.judging.replies.scorer import ReplyScorer
from phsic_torch.judging.replies.search import RerankerIndex
from phsic_torch.judging.replies.training import fit_reranker
from phsic_torch.results import Table
from phsic_torch.scoring.estimator import percentiles
from phsic_torch.scoring.space import Space


class Reranker(ReplyScorer[FittedReranker | Blend]):
    """Gives the probability that a reply is the true one, from a conversation or a question.

    It needs no labels. It fits KernelPMI over the history, and then a small judge that weighs
    that score with cosines, shared words and style, against wrong replies that it makes itself.
    A score of 0.5 means that the reply is as likely to be random as true.

    With a language model it works at once, with no fit. A fit then adds the other signals, and
    weighs the language model against them on a sample of the pairs.

    A context is a text, or a list of turns with the oldest first. A turn is a text or a
    `{"role": ..., "content": ...}` message. The last 32 turns are read.

    Args:
        encoder: An `Encoder`, a function, a sentence model's name, or "hashed", which needs no
            download. None is a small English sentence model, or a multilingual one where the
            training texts are in other scripts, in the hardware's fastest precision.
        device: "cpu" (the default) or "cuda".
        seed: For the samples and the wrong replies.
        language_model: True for that of `LanguageModelPMI`, or the name or folder of another.
        shortlist: In `rank` and `score_matrix`, the language model reads only this many replies to
            a context: the best by the other signals, or by cosine before a fit. The rest score
            below them. `score` and `predict` have it read every pair.

    Example:
        >>> from phsic_torch import HashedNgrams, Reranker, read_pairs, sample_path
        >>> model = Reranker(HashedNgrams(256)).fit(read_pairs(sample_path()))
        >>> replies = ["When is the train?", "The train leaves at ten."]
        >>> model.rank(["Hello!", "When is the train?"], replies)[0]["corpus_id"]
        1
    """

    kind = "reranker"

    def __init__(
        self,
        encoder: EncoderLike | None = None,
        device: DeviceLike = None,
        *,
        seed: int = 0,
        language_model: bool | str | os.PathLike[str] | None = False,
        shortlist: int = 20,
    ) -> None:
        if isinstance(encoder, Kernel):
            raise TypeError(f"a Reranker chooses its own kernels: give an encoder, not {encoder!r}")
        self._encoder = None if encoder is None else as_encoder(encoder)
        self._device = resolve_device(device)
        self._seed = whole_number("seed", seed, 0, 2**32)
        self._shortlist = whole_number("shortlist", shortlist)
        if language_model is not None and language_model is not False:
            model = LanguageModel.named(language_model, self._device)
            self._fitted = Blend(model, self._shortlist, self._encoder)

    @property
    def language_model(self) -> str | None:
        """The name of its language model, if it has one."""
        return self._fitted.model.name if isinstance(self._fitted, Blend) else None

    def with_language_model(self, model: str | os.PathLike[str] | None = None) -> Self:
        """Give a copy that has a language model, which is not weighed until the next fit.

        Args:
            model: Its name or folder. If there is one already, this is the place to which it has
                moved, and None keeps it.
        """
        other, fitted = copy.copy(self), self.fitted()
        named = LanguageModel.named(model or self.language_model, self._device)
        if isinstance(fitted, Blend):
            other._fitted = replace(fitted, model=named)
        else:
            other._fitted = Blend(named, self._shortlist, self._encoder).beside(fitted)
        other._arguments = self._arguments | {"language_model": named.name}
        return other

    def _scores_of(self, logits: Tensor) -> Tensor:
        return probabilities(logits)

    def _cheap(self) -> FittedReranker:
        """All that was fitted but the language model."""
        fitted = self.fitted(least=2)
        return cast(FittedReranker, fitted.cheap) if isinstance(fitted, Blend) else fitted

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
        if blend := self._fitted if isinstance(self._fitted, Blend) else None:
            blend.model.loaded()  # a wrong name is told before the long work
        fitted, trial = fit_reranker(Passes(pairs, client), self._encoder, self._device, self._seed)
        self._fitted = blend.weighed(fitted, trial) if blend else fitted
        return self

    @in_plain_mode
    def index(self, responses: Any, *, method: str = "exact") -> RerankerIndex:
        """Prepare many replies or documents for repeated search.

        A search finds candidates by their vectors and by their words, and then judges those. A
        language model takes no part in it: `rank` the hits to use that.

        Args:
            responses: Texts, or `read_texts(...)`.
            method: How vectors are searched: "exact", "faiss" (also exact) or "ivf" (approximate).

        Returns:
            An `Index`, whose `search` takes contexts.
        """
        return RerankerIndex(self._cheap(), method).add(responses)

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
        mismatched = probabilities(self.fitted(least=2).mismatched).double().logit()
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
        rows = fitted.effects(Contexts.of([as_turns(context)]), replies)
        return Table(dict(zip(("signal", "value", "effect"), row, strict=True)) for row in rows)

    def __repr__(self) -> str:
        state = f"fitted on {self.n_pairs:,} pairs" if self.n_pairs else "not fitted"
        state += f", with {self.language_model}" if self.language_model else ""
        return f"<Reranker({'' if self._encoder is None else repr(self._encoder)}), {state}>"

    def summary(self) -> dict[str, str | int | float]:
        """The facts that `phsic info` and Jupyter show."""
        language = {"language model": self.language_model} if self.language_model else {}
        if not self.n_pairs:
            return {"pairs": 0, **language}
        fitted = self._cheap()
        return {
            "pairs": fitted.count,
            "kernel": " + ".join(map(repr, fitted.space.recipes["y"].learnt)),
            "history": "learnt" if fitted.signals.has_history else "none in the training pairs",
            "negatives": "learnt" if fitted.judges.negatives else "its own",
            **language,
        }

    def to_state(self, compact: bool = False) -> dict[str, Any]:
        """Give what `save` writes.

        Args:
            compact: Whether to keep only what scoring needs.
        """
        fitted, encoder = self.fitted(), None if self._encoder is None else self._encoder.to_state()
        state: dict[str, Any] = {"encoder": encoder, "seed": self._seed}
        if isinstance(fitted, Blend):
            state["language_model"] = fitted.to_state()
        if cheap := fitted.cheap if isinstance(fitted, Blend) else fitted:
            state |= {"space": cheap.space.to_state()} | cheap.to_state(compact)
        return state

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
        model, cheap = cls(encoder, device, seed=state["seed"]), None
        if "space" in state or "language_model" not in state:
            space = Space.from_state(state["space"], restorer, device)
            model._fitted = cheap = FittedReranker.from_state(state, space)
        if saved := state.get("language_model"):
            model.set_params(language_model=saved["name"], shortlist=saved["shortlist"])
            model._fitted = cast(Blend, model._fitted).restored(saved, cheap)
        return model
