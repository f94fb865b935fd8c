"""`phsic serve`."""

import asyncio
import ipaddress
import os
import signal
import socket
import warnings

from phsic_torch.cli.console import say
from phsic_torch.cli.model_options import INDEX_KINDS, SCORER_KINDS, LanguageOptions, RunOptions
from phsic_torch.cli.options import argument, option
from phsic_torch.errors import import_extra

KEY_VARIABLE = "PHSIC_API_KEY"


def serve(
    model: str | None = argument(
        "A fitted model, or an index. --language-model needs none.", default=None
    ),
    *,
    host: str = option(
        "ADDRESS", "Where to listen. 0.0.0.0 is every network.", default="127.0.0.1"
    ),
    port: int = option("N", "0 takes any free port.", default=8000, min=0, max=65535),
    max_documents: int = option("N", "The most candidates in one request.", default=1000, min=1),
    max_body_mb: float = option("MB", "The largest request.", default=4, min=0.001, max=4096),
    max_queue: int = option("N", "The most requests that may wait.", default=128, min=1),
    run: RunOptions,
    language: LanguageOptions,
) -> None:
    """Answer rerank requests over HTTP, as Cohere, Jina and TEI do.

    If PHSIC_API_KEY is set, requests must carry it as a bearer token.
    """
    for module in ("aiohttp", "pydantic"):
        import_extra(module, "serve")
    key = os.environ.get(KEY_VARIABLE, "").strip()
    with bound_socket(host, port) as listener:
        from phsic_torch.integrations.server import Limits, Service

        address, port = listener.getsockname()[:2]
        if warning := exposure(address, key):
            say(warning)
        # A blank or long text is for its client to mind, and would fill the log.
        warnings.filterwarnings("ignore", r"[\d,]+ (of [\d,]+ rows|texts are longer)")
        limits = Limits(int(max_body_mb * 2**20), max_documents, max_queue)
        service = Service(language.model(run, model, *SCORER_KINDS, *INDEX_KINDS), key, limits)
        url = f"http://{f'[{address}]' if ':' in address else address}:{port}"
        asyncio.run(service.run(listener, lambda: _until_sigterm(url)))


async def _until_sigterm(url: str) -> None:
    loop, told = asyncio.get_running_loop(), asyncio.Event()
    signal.signal(signal.SIGTERM, lambda *_: loop.call_soon_threadsafe(told.set))
    say(f"serving on {url}")
    await told.wait()


def exposure(address: str, key: str) -> str | None:
    """The warning for a server that strangers could use."""
    if key or ipaddress.ip_address(address).is_loopback:
        return None
    return (
        f"warning: anyone who can reach {address} can use this server: "
        f"set {KEY_VARIABLE} to demand an API key"
    )


def bound_socket(host: str, port: int) -> socket.socket:
    """Bound before the model is loaded, so that a port in use is told at once."""
    try:
        family, *_, place = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)[0]
        return socket.create_server(place, family=family, dualstack_ipv6=place[0] == "::")
    except OSError as error:
        raise ValueError(
            f"cannot listen on {host}, port {port}: {error.strerror}. "
            "Choose another `host=` or `port=`"
        ) from None
