"""The rerank server: its routes, limits and key. No text of a request is ever logged."""

import asyncio
import hmac
import json
import logging
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar

from fastapi import FastAPI, Request, Response
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from phsic_torch.data.columns import Turns, as_turns
from phsic_torch.integrations.batcher import Batcher
from phsic_torch.integrations.protocols import (
    Query,
    RerankQuery,
    SearchQuery,
    TeiQuery,
    error_body,
)
from phsic_torch.integrations.relevance import Relevance
from phsic_torch.scoring.index import Index

Parsed = TypeVar("Parsed", bound=Query)

_UPLOAD_SECONDS = 30
_log = logging.getLogger("phsic_torch")


class Service:
    """Answers the requests for one model. `app` is its ASGI application."""

    def __init__(
        self,
        model: Any,
        api_key: str | None,
        *,
        max_body_bytes: int,
        max_documents: int,
        max_queue: int,
    ) -> None:
        self._relevance, self._key = Relevance(model), api_key
        self._max_body_bytes, self._max_documents = max_body_bytes, max_documents
        self._max_queue = max_queue
        self._ranking = Batcher(self._relevance.rank_all)
        self._searching = Batcher(self._relevance.search_all)
        # Loads the encoder now, and refuses a model that reads no texts.
        self._relevance.rank("Ready?", ["Ready."])

        self.app = FastAPI(openapi_url=None, exception_handlers={HTTPException: _refusal})
        self.app.add_route("/health", self._health, ["GET"])
        for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
            self.app.add_route(path, _answering(self._rerank), ["POST"])
        self.app.add_route("/search", _answering(self._search), ["POST"])

    async def _health(self, request: Request) -> Response:
        return _json({"status": "ok", "measure": self._relevance.model.kind})

    async def _rerank(self, request: Request) -> Any:
        form: Any = TeiQuery if request.url.path == "/rerank" else RerankQuery
        asked, turns = await self._read(request, form)
        try:
            documents = asked.candidates()
        except ValueError as error:
            raise HTTPException(400, str(error)) from None
        self._admit(len(documents))
        question = turns, documents
        return asked.reply(await self._ranking.submit(question, len(turns) + len(documents)))

    async def _search(self, request: Request) -> Any:
        asked, turns = await self._read(request, SearchQuery)
        if not isinstance(self._relevance.model, Index):
            raise HTTPException(404, "this server has no index: serve a file from phsic index")
        self._admit(asked.top_n)
        results = []
        for hit in await self._searching.submit((turns, asked.top_n), len(turns) + asked.top_n):
            relevance = self._relevance.of_score(hit["score"])
            result = {"index": hit["corpus_id"], "relevance_score": relevance}
            if asked.return_documents and hit.get("text"):
                result["document"] = {"text": hit["text"]}
            results.append(result)
        return {"results": results}

    async def _read(self, request: Request, form: type[Parsed]) -> tuple[Parsed, Turns]:
        self._check_key(request)
        self._admit(0)
        try:
            asked = form.model_validate_json(await self._body(request))
            turns = as_turns(asked.query)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            field = first["loc"][0] if first["loc"] else "the body"
            raise HTTPException(400, f"{field}: {first['msg']}") from None
        except (ValueError, TypeError):
            turns = ()
        if not any(turn.strip() for turn in turns):
            raise HTTPException(
                400,
                "query has no text: give a text, or a list of texts or of messages "
                "with a role and content",
            )
        return asked, turns

    async def _body(self, request: Request) -> bytearray:
        limit, body = self._max_body_bytes, bytearray()
        too_large = HTTPException(413, f"the body is larger than the limit of {limit:,} bytes")
        if int(request.headers.get("content-length", 0)) > limit:
            raise too_large
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                async for chunk in request.stream():
                    body += chunk
                    if len(body) > limit:
                        raise too_large
        except (TimeoutError, ClientDisconnect):
            raise HTTPException(408, f"the body did not arrive in {_UPLOAD_SECONDS} s") from None
        return body

    def _check_key(self, request: Request) -> None:
        if not self._key:
            return
        scheme, _, token = request.headers.get("authorization", "").partition(" ")
        is_right = hmac.compare_digest(token.strip().encode("latin-1"), self._key.encode())
        if scheme.lower() != "bearer" or not is_right:
            message = "the API key is missing or wrong: send 'Authorization: Bearer KEY'"
            raise HTTPException(401, message, {"WWW-Authenticate": "Bearer"})

    def _admit(self, documents: int) -> None:
        if documents > self._max_documents:
            raise HTTPException(
                413, f"{documents:,} documents are more than the limit of {self._max_documents:,}"
            )
        if len(self._ranking) + len(self._searching) >= self._max_queue:
            message = f"the queue is full, with {self._max_queue:,} requests: try again shortly"
            raise HTTPException(503, message, {"Retry-After": "1"})


def _answering(
    route: Callable[[Request], Awaitable[Any]],
) -> Callable[[Request], Awaitable[Response]]:
    async def answer(request: Request) -> Response:
        try:
            return _json(await route(request))
        except HTTPException:
            raise
        except Exception as error:  # its message and traceback may quote the request
            _log.error("a request failed with %s", type(error).__name__)
            raise HTTPException(500, f"the model failed with {type(error).__name__}") from None

    return answer


async def _refusal(request: Request, error: HTTPException) -> Response:
    body = error_body(request.url.path, error.status_code, error.detail)
    return _json(body, error.status_code, error.headers)


def _json(body: Any, status: int = 200, headers: Any = None) -> Response:
    # As ASCII, since an indexed text may hold half of a surrogate pair, which UTF-8 cannot.
    return Response(json.dumps(body), status, headers, "application/json")
