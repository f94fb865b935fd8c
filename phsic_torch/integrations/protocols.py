"""The requests, replies and errors of the Cohere, Jina and TEI rerank protocols."""

import uuid
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field

from phsic_torch.integrations.relevance import RankedText

_TEI_ERRORS = {500: "Backend", 503: "Overloaded"}


class Query(BaseModel):
    """Fields that are not listed, such as a limit on tokens, are accepted and ignored."""

    model_config = ConfigDict(strict=True)

    query: str | list[str | dict[str, Any]]


class RerankQuery(Query):
    """Cohere's two versions, and Jina."""

    documents: list[str | dict[str, Any]]
    model: str | None = None
    top_n: int | None = Field(None, ge=0, validation_alias=AliasChoices("top_n", "top_k"))
    return_documents: bool | None = None
    rank_fields: list[str] | None = None

    def candidates(self) -> list[str]:
        fields, texts = self.rank_fields or ["text"], []
        for position, document in enumerate(self.documents):
            parts = [document] if isinstance(document, str) else [document.get(f) for f in fields]
            if not all(isinstance(part, str) for part in parts):
                raise ValueError(
                    f"documents.{position} must be a text, or hold one under 'text' "
                    "or under each of rank_fields"
                )
            texts.append("\n".join(map(str, parts)))
        return texts

    def reply(self, ranking: list[RankedText]) -> Any:
        results = []
        for position, relevance, _ in ranking[: self.top_n]:
            result: dict[str, Any] = {"index": position, "relevance_score": relevance}
            if self.return_documents:
                given = self.documents[position]
                result["document"] = {"text": given} if isinstance(given, str) else given
            results.append(result)
        # Jina's typed clients demand `model` and `usage`. No token is billed here.
        rest = {"model": self.model or "phsic", "usage": {"total_tokens": 0}}
        return {"id": str(uuid.uuid4()), "results": results, **rest}


class TeiQuery(Query):
    texts: list[str]
    raw_scores: bool | None = None
    return_text: bool | None = None

    def candidates(self) -> list[str]:
        return self.texts

    def reply(self, ranking: list[RankedText]) -> Any:
        return [
            {"index": position, "score": score if self.raw_scores else relevance}
            | ({"text": self.texts[position]} if self.return_text else {})
            for position, relevance, score in ranking
        ]


class SearchQuery(Query):
    top_n: int = Field(10, ge=0, validation_alias=AliasChoices("top_n", "top_k", "k"))
    return_documents: bool = True


def error_body(path: str, status: int, message: str) -> dict[str, str]:
    if path == "/rerank":
        return {"error": message, "error_type": _TEI_ERRORS.get(status, "Validation")}
    return {"message": message, "detail": message}  # Cohere reads the first, and Jina the second
