"""A fitted model as a LangChain document compressor."""

from collections.abc import Sequence
from typing import Any

from phsic_torch.errors import import_extra
from phsic_torch.integrations.relevance import Relevance

import_extra("langchain_core", "langchain")

from langchain_core.documents import BaseDocumentCompressor, Document  # noqa: E402
from pydantic import Field, PrivateAttr  # noqa: E402


class LangChainReranker(BaseDocumentCompressor):  # type: ignore[misc, unused-ignore]
    """Reorders retrieved documents for a query, and keeps the best.

    Args:
        model: A fitted `PHSIC`, `KernelPMI` or `Reranker`, or the path of a saved one.
        top_n: How many documents to keep. None keeps all.

    Example:
        >>> from langchain_core.documents import Document
        >>> from phsic_torch import PHSIC, HashedNgrams
        >>> from phsic_torch.integrations.langchain import LangChainReranker
        >>> xs, ys = ["Tea?", "Coffee?", "Where?"], ["Yes, green.", "Yes, black.", "In Paris."]
        >>> reranker = LangChainReranker(model=PHSIC(HashedNgrams(256)).fit(xs, ys))
        >>> reranker.compress_documents([Document(y) for y in ys], "Where?")[0].page_content
        'In Paris.'
    """

    model: Any = Field(exclude=True)
    top_n: int | None = Field(3, ge=0)
    _relevance: Relevance = PrivateAttr()

    def model_post_init(self, context: Any, /) -> None:
        self._relevance = Relevance(self.model)

    def compress_documents(
        self, documents: Sequence[Document], query: Any, callbacks: Any = None
    ) -> Sequence[Document]:
        """Rank the documents.

        Args:
            documents: The candidates, which are left as they are.
            query: A text, or a list of turns or of `{"role": ..., "content": ...}` messages.
            callbacks: Not used.

        Returns:
            Copies of the best, with a `relevance_score` from 0 to 1 in their metadata.
        """
        ranking = self._relevance.rank(query, [document.page_content for document in documents])
        return [
            documents[at].model_copy(
                update={"metadata": documents[at].metadata | {"relevance_score": relevance}}
            )
            for at, relevance, _ in ranking[: self.top_n]
        ]
