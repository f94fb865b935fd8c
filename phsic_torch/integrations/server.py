"""The rerank server: its routes, limits and key. No text of a request is ever logged."""

import asyncio
import hmac
import logging
import socket
from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from aiohttp import web
from aiohttp.typedefs import Handler

from phsic_torch.integrations import protocols
from phsic_torch.integrations.batcher import Batcher
from phsic_torch.integrations.relevance import Relevance
from phsic_torch.scoring.index import Index

Parsed = TypeVar("Parsed")

_SHORT_TEXT_BYTES = 256
_QUICKLY_PARSED_BYTES = 2**14  # a longer body goes to a thread, so that /health need not wait
_TRANSFERS = 1024  # requests on their way in or out, beside those in the queue
_log = logging.getLogger("phsic_torch")
# What aiohttp says of a malformed request quotes it. Outside the tree, this logger says nothing.
_unheard = logging.Logger("aiohttp", logging.CRITICAL)


@dataclass(frozen=True)
class Limits:
    body_bytes: int
    documents: int
    queue: int
    transfer_seconds: float = 30  # for a body to arrive, and for a reply to be read
    idle_seconds: float = 75  # longer than clients keep theirs, or one could reuse it as it closes
    shutdown_seconds: float = 20


class Service:
    """Answers the requests for one model."""

    def __init__(self, model: Any, api_key: str | None, limits: Limits) -> None:
        self._relevance, self._key, self._limits = Relevance(model), api_key, limits
        self._ranking = Batcher(self._relevance.rank_all)
        self._searching = Batcher(self._relevance.search_all)
        self._in_flight = 0
        # Loads the encoder now, and refuses a model that reads no texts.
        self._relevance.rank("Ready?", ["Ready."])

    async def run(self, listener: socket.socket, until: Callable[[], Awaitable[Any]]) -> None:
        """Serve while `until()` runs, and then give what is in flight time to finish."""
        limits = self._limits
        app = web.Application(client_max_size=limits.body_bytes, middlewares=[self._exchange])
        app.router.add_get("/health", self._health)
        app.router.add_get("/info", self._info)
        app.router.add_post("/search", self._search)
        for path in ("/v1/rerank", "/v2/rerank", "/rerank"):
            app.router.add_post(path, self._rerank)
        runner = web.AppRunner(
            app,
            handler_cancellation=True,
            keepalive_timeout=limits.idle_seconds,
            shutdown_timeout=0.1,
            access_log=None,
            logger=_unheard,
        )
        await runner.setup()
        try:
            await (site := web.SockSite(runner, listener, backlog=2048)).start()
            await until()
            await site.stop()
            # aiohttp's own wait would stop reading the bodies that are on their way.
            with suppress(TimeoutError):
                async with asyncio.timeout(limits.shutdown_seconds):
                    while self._in_flight:
                        await asyncio.sleep(0.05)
        finally:
            await runner.cleanup()

    @web.middleware
    async def _exchange(self, request: web.Request, handler: Handler) -> web.StreamResponse:
        """Answers in JSON, whatever happens, and hangs up on a client that does not read it."""
        self._in_flight += 1
        try:
            reply = await _reply_or_refusal(request, handler)
            if transport := request.transport:
                transport.set_write_buffer_limits(0)  # so that writing waits for the last byte
                try:
                    async with asyncio.timeout(self._limits.transfer_seconds):
                        await reply.prepare(request)
                        await reply.write_eof()
                except TimeoutError:
                    transport.abort()
                    raise ConnectionAbortedError from None
            return reply
        finally:
            self._in_flight -= 1

    async def _health(self, request: web.Request) -> web.Response:
        return web.json_response({"status": "ok", "measure": self._relevance.model.kind})

    async def _info(self, request: web.Request) -> web.Response:
        self._check_key(request)
        kind, limits = self._relevance.model.kind, self._limits
        return web.json_response(protocols.tei_info(kind, limits.documents, limits.queue))

    async def _rerank(self, request: web.Request) -> web.Response:
        def parse(fields: dict[str, Any]) -> tuple[protocols.RerankQuery, Any]:
            agent = request.headers.get("User-Agent", "")
            asked = protocols.rerank_query(fields, request.path, agent)
            self._check_count(len(asked.documents))
            return asked, (asked.turns(), asked.candidates())

        (asked, question), size = await self._read(request, parse)
        ranking = await self._ranking.submit(question, size + sum(map(len, question)))
        return web.json_response(asked.reply(ranking[: asked.top_n or None]))

    async def _search(self, request: web.Request) -> web.Response:
        def parse(fields: dict[str, Any]) -> tuple[protocols.SearchQuery, Any]:
            asked = protocols.SearchQuery.of(fields)
            self._check_count(asked.top_n)
            return asked, asked.turns()

        (asked, turns), size = await self._read(request, parse)
        if not isinstance(self._relevance.model, Index):
            raise web.HTTPNotFound(text="this server has no index: serve a file from phsic index")
        count, results = asked.top_n or self._limits.documents, []
        for hit in await self._searching.submit((turns, count), size + len(turns) + count):
            relevance = self._relevance.of_score(hit["score"])
            result = {"index": hit["corpus_id"], "relevance_score": relevance}
            if asked.return_documents and hit.get("text"):
                result["document"] = {"text": hit["text"]}
            results.append(result)
        return web.json_response({"results": results})

    async def _read(
        self, request: web.Request, parse: Callable[[dict[str, Any]], Parsed]
    ) -> tuple[Parsed, int]:
        """What `parse` makes of the body, and the body's size in short texts."""
        self._check_key(request)
        self._check_room()
        seconds, limit = self._limits.transfer_seconds, self._limits.body_bytes
        try:
            if (request.content_length or 0) > limit:
                raise web.HTTPRequestEntityTooLarge(limit, 0)
            async with asyncio.timeout(seconds):
                body = await request.read()
            if len(body) < _QUICKLY_PARSED_BYTES:
                parsed = parse(protocols.fields_of(body))
            else:
                parsed = await asyncio.to_thread(lambda: parse(protocols.fields_of(body)))
        except TimeoutError:
            raise web.HTTPRequestTimeout(text=f"the body did not arrive in {seconds} s") from None
        except (ValueError, web.RequestPayloadError) as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        self._check_room()
        return parsed, len(body) // _SHORT_TEXT_BYTES

    def _check_key(self, request: web.Request) -> None:
        if not self._key:
            return
        scheme, _, token = request.headers.get("Authorization", "").partition(" ")
        given, key = (text.encode(errors="surrogateescape") for text in (token.strip(), self._key))
        if scheme.lower() != "bearer" or not hmac.compare_digest(given, key):
            message = "the API key is missing or wrong: send 'Authorization: Bearer KEY'"
            raise web.HTTPUnauthorized(text=message, headers={"WWW-Authenticate": "Bearer"})

    def _check_count(self, documents: int) -> None:
        if documents > (limit := self._limits.documents):
            message = f"{documents:,} documents are more than the limit of {limit:,}"
            raise web.HTTPRequestEntityTooLarge(limit, documents, text=message)

    def _check_room(self) -> None:
        waiting, limit = len(self._ranking) + len(self._searching), self._limits.queue
        if waiting >= limit or self._in_flight > limit + _TRANSFERS:
            message = f"the queue is full, with {limit:,} requests: try again shortly"
            raise web.HTTPServiceUnavailable(text=message, headers={"Retry-After": "1"})


async def _reply_or_refusal(request: web.Request, handler: Handler) -> web.StreamResponse:
    try:
        return await handler(request)
    except web.HTTPException as refusal:
        status, message, headers = refusal.status, str(refusal.text), refusal.headers.copy()
        del headers["Content-Type"]
    except Exception as error:  # its message and traceback may quote the request
        _log.error("a request failed with %s", type(error).__name__)
        status, message, headers = 500, f"the model failed with {type(error).__name__}", None
    return web.json_response(protocols.error_body(status, message), status=status, headers=headers)
