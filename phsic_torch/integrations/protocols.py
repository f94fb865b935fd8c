"""The requests, replies and errors of the Cohere, Jina and TEI rerank protocols."""

import json
import math
import re
import uuid
from typing import Any, Self

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from phsic_torch.data.columns import Turns, as_turns
from phsic_torch.integrations.relevance import RankedText

_MOST_TURNS, _MOST_RANK_FIELDS, _MOST_CONTAINERS = 10_000, 100, 50_000
_JSON_TEXT = re.compile(rb'"(?:[^"\\]++|\\.)*+"?')
_TEI_ERRORS = {500: "Backend", 503: "Overloaded"}


def fields_of(body: bytes) -> dict[str, Any]:
    """NaN and numbers too large for a float become null, so that any field can be sent back."""
    # A million empty lists fit in a body. Making them would take 100 MB, and hold up /health.
    if sum(map(_JSON_TEXT.sub(b"", body).count, b"[{")) > _MOST_CONTAINERS:
        raise ValueError(f"the body has more than {_MOST_CONTAINERS:,} lists and objects")
    try:
        fields = json.loads(body, parse_float=_finite, parse_constant=_finite)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError("the body must be a JSON object")
    return fields


def _finite(number: str) -> float | None:
    return value if math.isfinite(value := float(number)) else None


class Query(BaseModel):
    """Fields that are not listed, such as a limit on tokens, are accepted and ignored."""

    model_config = ConfigDict(strict=True)

    query: Any
    top_n: int | None = Field(None, ge=0, validation_alias=AliasChoices("top_n", "top_k"))

    @classmethod
    def of(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            raise ValueError(f"{first['loc'][0]}: {first['msg']}") from None

    def turns(self) -> Turns:
        given = self.query if isinstance(self.query, list) else [self.query]
        if len(given) > _MOST_TURNS:
            raise ValueError(f"query has more turns than the limit of {_MOST_TURNS:,}")
        try:
            turns = as_turns(given)
        except (ValueError, TypeError):
            turns = ()
        if not turns:
            raise ValueError(
                "query has no text: give a text, or a list of texts or of messages "
                "with a role and content"
            )
        return turns


class RerankQuery(Query):
    """Cohere's two versions, and Jina."""

    documents: list[Any]
    model: str | None = None
    return_documents: bool | None = None
    rank_fields: list[Any] | None = Field(None, max_length=_MOST_RANK_FIELDS)

    def candidates(self) -> list[str]:
        fields, texts = dict.fromkeys(map(str, self.rank_fields or ["text"])), []
        for position, document in enumerate(self.documents):
            parts = list(map(document.get, fields)) if isinstance(document, dict) else [document]
            if not all(isinstance(part, str) for part in parts):
                raise ValueError(
                    f"documents.{position} must be a text, or hold one under 'text' "
                    "or under each of rank_fields"
                )
            texts.append("\n".join(map(str, parts)))
        return texts

    def reply(self, ranking: list[RankedText]) -> Any:
        results = []
        for position, relevance, _ in ranking:
            result: dict[str, Any] = {"index": position, "relevance_score": relevance}
            if self.return_documents:
                given = self.documents[position]
                result["document"] = {"text": given} if isinstance(given, str) else given
            results.append(result)
        return {
            "id": str(uuid.uuid4()),
            "results": results,
            # Typed clients of Jina demand these two, and those of Cohere the last.
            "model": self.model or "phsic",
            "usage": {"prompt_tokens": 0, "total_tokens": 0},
            "meta": {"billed_units": {"search_units": 1}},
        }


class TeiQuery(RerankQuery):
    documents: list[Any] = Field(validation_alias="texts")
    raw_scores: bool | None = None
    return_text: bool | None = None

    def reply(self, ranking: list[RankedText]) -> Any:
        texts = self.candidates()
        return [
            {"index": position, "score": score if self.raw_scores else relevance}
            | ({"text": texts[position]} if self.return_text else {})
            for position, relevance, score in ranking
        ]


class SearchQuery(Query):
    top_n: int = Field(10, ge=0, validation_alias=AliasChoices("top_n", "top_k", "k"))
    return_documents: bool = True


def rerank_query(fields: dict[str, Any], path: str, agent: str) -> RerankQuery:
    """The body chooses the protocol. The route says only whether documents are sent back."""
    if "texts" in fields and "documents" not in fields:
        return TeiQuery.of(fields)
    asked = RerankQuery.of(fields)
    if asked.return_documents is None:
        asked.return_documents = path != "/v2/rerank"  # Jina sends them, and Cohere's v2 has none
    # LiteLLM's vLLM and Infinity providers send the same request here, and each fails on the
    # other's form of a document. Both do without one.
    if path == "/rerank" and agent.startswith("litellm"):
        asked.return_documents = False
    return asked


def tei_info(measure: str, max_documents: int, max_queue: int) -> dict[str, Any]:
    return {
        "model_id": f"phsic/{measure}",
        "model_type": {"reranker": {"id2label": {"0": "LABEL_0"}, "label2id": {"LABEL_0": 0}}},
        "max_client_batch_size": max_documents,
        "max_concurrent_requests": max_queue,
        "max_input_length": 512,  # only a hint: the encoder cuts a text that is too long for it
        "auto_truncate": True,
    }


def error_body(status: int, message: str) -> dict[str, str]:
    """In every protocol's form at once, since a request may be refused before it is read."""
    kind = _TEI_ERRORS.get(status, "Validation")
    return {"message": message, "detail": message, "error": message, "error_type": kind}
