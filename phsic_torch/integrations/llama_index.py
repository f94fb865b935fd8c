"""A fitted model as a LlamaIndex node postprocessor."""

from typing import Any

from phsic_torch.errors import import_extra
from phsic_torch.integrations.relevance import Relevance

import_extra("llama_index.core", "llamaindex")

from llama_index.core.postprocessor.types import BaseNodePostprocessor  # noqa: E402
from llama_index.core.schema import MetadataMode, NodeWithScore, QueryBundle  # noqa: E402
from pydantic import Field, PrivateAttr  # noqa: E402


class LlamaIndexReranker(BaseNodePostprocessor):  # type: ignore[misc, unused-ignore]
    """Reorders retrieved nodes for a query, keeps the best, and scores them from 0 to 1.

    Args:
        model: A fitted `PHSIC`, `KernelPMI` or `Reranker`, or the path of a saved one.
        top_n: How many nodes to keep. None keeps all.

    Example:
        >>> from llama_index.core.schema import NodeWithScore, TextNode
        >>> from phsic_torch import PHSIC, HashedNgrams
        >>> from phsic_torch.integrations.llama_index import LlamaIndexReranker
        >>> xs, ys = ["Tea?", "Coffee?", "Where?"], ["Yes, green.", "Yes, black.", "In Paris."]
        >>> reranker = LlamaIndexReranker(model=PHSIC(HashedNgrams(256)).fit(xs, ys))
        >>> nodes = [NodeWithScore(node=TextNode(text=y)) for y in ys]
        >>> reranker.postprocess_nodes(nodes, query_str="Where?")[0].text
        'In Paris.'
    """

    model: Any = Field(exclude=True)
    top_n: int | None = Field(3, ge=0)
    _relevance: Relevance = PrivateAttr()

    def model_post_init(self, context: Any, /) -> None:
        self._relevance = Relevance(self.model)

    @classmethod
    def class_name(cls) -> str:
        """The name under which LlamaIndex reports this step."""
        return "LlamaIndexReranker"

    def _postprocess_nodes(
        self, nodes: list[NodeWithScore], query_bundle: QueryBundle | None = None
    ) -> list[NodeWithScore]:
        if query_bundle is None:
            raise ValueError("reranking needs a query: pass query_str or query_bundle")
        # Without metadata, since the model was fitted on bare texts.
        texts = [scored.node.get_content(MetadataMode.NONE) for scored in nodes]
        ranking = self._relevance.rank(query_bundle.query_str, texts)[: self.top_n]
        return [NodeWithScore(node=nodes[at].node, score=relevance) for at, relevance, _ in ranking]
