"""The calls that every scorer of replies has: `score`, `score_matrix` and `rank`."""

import functools
from typing import Any

import torch
from torch import Tensor

from phsic_kernels.checks import require_memory, warn
from phsic_kernels.devices import in_plain_mode
from phsic_torch.data.columns import Contexts, as_contexts, as_replies, as_turns
from phsic_torch.data.pairs import Pairs, as_conversations
from phsic_torch.data.passes import Passes, Shard
from phsic_torch.judging.replies.fitted import FittedReranker
from phsic_torch.judging.replies.signals import BATCH_ROWS
from phsic_torch.results import Hits
from phsic_torch.scoring.estimator import Estimator, Fit, one_number_for_sklearn, ranked
from phsic_torch.scoring.form import best_first, score_pairs
from phsic_torch.scoring.space import SCORED_NAN, Tally


class ReplyScorer(Estimator[Fit]):
    """A model whose x is a context of turns. Its fit has `logits`, as a `FittedReranker` does."""

    def fitted(self, least: int = 0) -> Fit:
        """Give a snapshot of the model, for the library's other jobs.

        Args:
            least: With fewer pairs than this, it counts as not fitted. A language model needs none.
        """
        return super().fitted(least)

    def _scores_of(self, logits: Tensor) -> Tensor:
        return logits

    @one_number_for_sklearn
    @in_plain_mode
    def score(self, contexts: Any, responses: Any = None, *, client: Any = None) -> Tensor:
        """Score each context with the reply in the same row.

        Args:
            contexts: The contexts, or the pairs, as `Reranker.fit` takes them. One context serves
                for all the replies. With one bare reply, a list of texts is one context's turns.
            responses: The replies.
            client: A `distributed.Client`, to do the work on a Dask cluster.

        Returns:
            A tensor (n,) of scores, with NaN where a side is blank.
        """
        fitted, passes = self.fitted(), Passes(_pairs(contexts, responses), client)
        if isinstance(fitted, FittedReranker):
            return score_pairs(fitted, passes)
        work = functools.partial(_row_logits, fitted)
        parts, tallies = zip(*passes.each("scoring", work), strict=True)
        sum(tallies, Tally()).warn(SCORED_NAN)
        return self._scores_of(torch.cat(parts).to(self._device))

    @in_plain_mode
    def score_matrix(self, contexts: Any, responses: Any) -> Tensor:
        """Score every context with every reply.

        Args:
            contexts: n contexts.
            responses: m replies.

        Returns:
            A tensor (n, m) of scores.
        """
        rows, replies, tally = as_contexts(contexts), as_replies(responses), Tally()
        what = f"{len(rows):,} x {len(replies):,} scores"
        require_memory(12 * len(rows) * len(replies), self._device, what, "use index and search")
        scores = self._scores_of(self.fitted().logits(rows, replies, None, tally))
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
            self._activation(keywords)(self._scores_of(logits)), best_first(logits), top_k, shown
        )


def _row_logits(fitted: Any, shard: Shard) -> tuple[Tensor, Tally]:
    """Of each context with the reply in its row."""
    tally, rows = Tally(), torch.arange(BATCH_ROWS, device="cpu")[:, None]
    batches = shard.batches(BATCH_ROWS)
    parts = [fitted.logits(xs, ys, rows[: len(xs)], tally)[:, 0].cpu() for _, xs, ys in batches]
    return torch.cat([rows[:0, 0].float(), *parts]), tally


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
