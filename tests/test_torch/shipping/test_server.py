import asyncio
import contextlib
import copy
import http.client
import json
import math
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from phsic_torch import PHSIC, HashedNgrams, save
from phsic_torch.cli.serving import bound_socket, exposure
from phsic_torch.data.columns import Contexts
from phsic_torch.integrations.batcher import Batcher
from phsic_torch.integrations.relevance import Relevance
from phsic_torch.integrations.server import Limits, Service
from tests.run_cli import run_cli

from .conftest import XS, YS, order

QUERY, DOCUMENTS = XS[160], YS[150:170]
ASK = {"query": QUERY, "documents": DOCUMENTS}
KEY = {"Authorization": "Bearer key"}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def serving(model, key=None, **limits):
    limits = Limits(**{"body_bytes": 250_000, "documents": 30, "queue": 16} | limits)
    service, stop = Service(model, key, limits), threading.Event()
    with bound_socket("127.0.0.1", 0) as listener, ThreadPoolExecutor(1) as pool:
        listener.listen()
        port = listener.getsockname()[1]
        run = pool.submit(asyncio.run, service.run(listener, lambda: asyncio.to_thread(stop.wait)))
        try:
            yield port, service
        finally:
            stop.set()
            run.result(60)


def call(port, path, body=None, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        data = json.dumps(body) if isinstance(body, dict) else body
        client.request("GET" if body is None else "POST", path, data, headers)
        reply = client.getresponse()
        return reply.status, json.loads(reply.read(), parse_constant=pytest.fail)


def sent(port, data):
    """A connection that has sent these bytes, or this request, and has read nothing."""
    if isinstance(data, dict):
        body = json.dumps(data)
        data = f"POST /rerank HTTP/1.1\r\nHost: a\r\nContent-Length: {len(body)}\r\n\r\n{body}"
    client = socket.create_connection(("127.0.0.1", port), timeout=60)
    client.sendall(data.encode())
    return client


def indices(reply):
    return [result["index"] for result in reply[1]["results"]]


class Gated:
    """An encoder that notes its calls, and runs a network until its gate is open."""

    def __init__(self):
        self.calls, self.gate, self._hashed = [], threading.Event(), HashedNgrams(32)
        self.gate.set()
        self.model = PHSIC(self.encode).fit(XS[:60], YS[:60])

    def encode(self, texts):
        self.calls.append(texts)
        wait_until(lambda: torch.nn.Identity()(self.gate.is_set()))
        if "secret" in texts:
            raise ValueError("cannot read secret")
        return self._hashed(texts)

    def close(self):
        self.gate.clear()
        self.calls.clear()


def test_each_protocol_gives_the_models_order_on_each_route(model):
    hits, turns = model.rank(QUERY, DOCUMENTS), [XS[3], QUERY]
    with serving(model) as (port, _):
        for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
            results = call(port, path, ASK)[1]["results"]
            assert [result["index"] for result in results] == [hit["corpus_id"] for hit in hits]
            scores = [result["relevance_score"] for result in results]
            assert [1, *scores, 0] == sorted({1, *scores, 0}, reverse=True)
            tei = call(port, path, {"query": QUERY, "texts": DOCUMENTS, "return_text": True})[1]
            assert [(r["score"], r["text"]) for r in tei] == [
                (r["relevance_score"], DOCUMENTS[r["index"]]) for r in results
            ]
        asked = {"query": QUERY, "texts": [" ", *DOCUMENTS], "raw_scores": True}
        *raw, blank = (result["score"] for result in call(port, "/rerank", asked)[1])
        assert blank < raw[-1]
        own = [1 / (1 + math.exp(-score)) for score in raw] if model.kind == "reranker" else raw
        assert own == pytest.approx([hit["score"] for hit in hits], abs=1e-4)

        messages = [{"role": "assistant", "content": XS[3]}, {"role": "user", "content": QUERY}]
        read = order(model, turns if model.kind == "reranker" else QUERY, DOCUMENTS)
        for query in (turns, messages):
            reply = call(port, "/v1/rerank", {"query": query, "documents": [*DOCUMENTS, ""]})
            assert indices(reply) == [*read, 20]
            assert reply[1]["results"][-1]["relevance_score"] == 0


def test_questions_of_any_size_get_together_what_they_get_alone(model, device):
    questions = [((XS[n], XS[n + 1]), YS[n : 2 * n]) for n in (5, 0, 7, 1, 40, 4)]
    together = Relevance(copy.copy(model).to(device)).rank_all(questions)
    for (turns, texts), ranking in zip(questions, together, strict=True):
        alone = Relevance(model).rank(turns, texts)
        assert len(alone) == len(texts)
        assert sorted(ranking) == [pytest.approx(ranked, abs=1e-3) for ranked in sorted(alone)]


def test_a_context_is_handed_over_once_for_all_its_replies(fitted, monkeypatch):
    relevance, made, of = Relevance(fitted("reranker")), [], Contexts.of
    monkeypatch.setattr(Contexts, "of", lambda turns: made.append(of(turns)) or made[-1])
    assert len(relevance.rank(XS[:32], YS[:100])) == 100
    assert set(map(len, made)) == {1}


def test_coheres_sdk(fitted):
    import cohere

    expected = order(model := fitted("phsic"), QUERY, DOCUMENTS)
    with serving(model, "key") as (port, _):
        url = f"http://127.0.0.1:{port}"
        reply = cohere.ClientV2("key", base_url=url).rerank(model="any", **ASK)
        assert [result.index for result in reply.results] == expected
        assert reply.meta.billed_units.search_units == 1
        first = cohere.Client("key", base_url=url).rerank(
            query=QUERY, documents=[{"text": y} for y in DOCUMENTS], top_n=2, return_documents=True
        )
        assert [r.document.text for r in first.results] == [DOCUMENTS[at] for at in expected[:2]]
        with pytest.raises(cohere.UnauthorizedError):
            cohere.ClientV2("wrong", base_url=url).rerank(model="any", **ASK)


def test_litellm(fitted, monkeypatch):
    for name in ("LITELLM_LOCAL_MODEL_COST_MAP", "LITELLM_OFFLINE_MODE"):
        monkeypatch.setenv(name, "True")  # or it fetches prices and tokenizers
    monkeypatch.setenv("LITELLM_MODE", "PRODUCTION")  # or it reads a .env file
    import litellm

    monkeypatch.setattr(litellm, "telemetry", False, raising=False)
    best = order(model := fitted("phsic"), QUERY, DOCUMENTS)[:3]
    with serving(model, "key") as (port, _):
        for provider, route, has_texts in [
            ("cohere", "", True),
            ("jina_ai", "", True),
            ("huggingface", "", True),
            ("hosted_vllm", "/v1", True),
            ("hosted_vllm", "", False),
            ("infinity", "", False),
        ]:
            url = f"http://127.0.0.1:{port}{route}"
            reply = litellm.rerank(f"{provider}/any", **ASK, top_n=3, api_base=url, api_key="key")
            assert [result["index"] for result in reply.results] == best
            assert not has_texts or reply.results[0]["document"]["text"] == DOCUMENTS[best[0]]


def test_replies_hold_what_dify_langchain4j_and_jinas_clients_read(fitted):
    with serving(fitted("phsic"), "key") as (port, _):
        info = call(port, "/info", **KEY)[1]
        assert (list(info["model_type"]), info["max_client_batch_size"]) == (["reranker"], 30)
        assert (call(port, "/info")[0], call(port, "/health")[0]) == (401, 200)
        for top_n in (None, 0, 20, 99):
            reply = call(port, "/v1/rerank", ASK | {"model": "m", "top_n": top_n}, **KEY)[1]
            texts = {result["index"]: result["document"]["text"] for result in reply["results"]}
            assert texts == dict(enumerate(DOCUMENTS))
        assert (reply["model"], reply["usage"]) == ("m", {"prompt_tokens": 0, "total_tokens": 0})
        for path, asked in (("/v2/rerank", ASK), ("/v1/rerank", ASK | {"return_documents": False})):
            assert "document" not in call(port, path, asked, **KEY)[1]["results"][0]


def test_any_document_comes_back_as_valid_json(fitted):
    document = r'{"text": "Half \ud83d", "a": 1e999, "b": [NaN, -Infinity], "c": 1e308}'
    with serving(fitted("reranker")) as (port, _):
        reply = call(port, "/rerank", f'{{"query": "Tea?", "documents": [{document}]}}')[1]
    expected = {"text": "Half \ud83d", "a": None, "b": [None, None], "c": 1e308}
    assert reply["results"][0]["document"] == expected


def test_far_out_scores_keep_their_order(scorer):
    relevances = list(map(Relevance(scorer).of_score, [-1e4, -1e3, 0, 1e3, 1e3 + 1, 1e4]))
    assert [0, *relevances, 1] == sorted({0, *relevances, 1})


def test_an_index_is_searched_and_reranks(model):
    index = model.index(DOCUMENTS)
    with serving(index) as (port, _):
        found = call(port, "/search", {"query": [QUERY], "top_n": 3})[1]["results"]
        assert len(indices(call(port, "/search", {"query": QUERY, "top_n": 0}))) == 20
        assert call(port, "/search", {"query": QUERY, "top_n": 31})[0] == 413
        ranked = call(port, "/v2/rerank", ASK)[1]["results"]
    assert [(hit["index"], hit["document"]["text"]) for hit in found] == [
        (hit["corpus_id"], hit["text"]) for hit in index.search(QUERY, 3)[0]
    ]
    assert all(0 < hit["relevance_score"] < 1 for hit in found)
    assert [result["index"] for result in ranked] == order(model, QUERY, DOCUMENTS)


def test_bad_requests_are_refused_and_those_at_a_limit_are_not(fitted):
    titled = ASK | {"documents": [{"title": "b"}]}
    with serving(fitted("phsic")) as (port, _):
        for body, status, words in [
            ("{", 400, "not valid JSON"),
            ("[" * 40_000, 400, "not valid JSON"),
            (ASK | {"more": [[]] * 49_998}, 400, "more than 50,000 lists"),
            ("[]", 400, "must be a JSON object"),
            ({"query": QUERY}, 400, "documents: Field required"),
            (ASK | {"query": " "}, 400, "query has no text"),
            (ASK | {"query": [{"a": 1}]}, 400, "query has no text"),
            (ASK | {"query": [""] * 10_000 + ["a"]}, 400, "limit of 10,000"),
            (ASK | {"top_n": -1}, 400, "top_n"),
            (ASK | {"documents": ["a", {"title": "b"}]}, 400, "documents.1"),
            ({"query": QUERY, "texts": [1]}, 400, "documents.0"),
            (titled | {"rank_fields": ["title"] * 101}, 400, "at most 100"),
            (ASK | {"documents": ["a"] * 31}, 413, "limit of 30"),
            (ASK | {"query": "a" * 250_000}, 413, "250000"),
            (iter([b" " * 260_000]), 413, "250000"),
        ]:
            found, reply = call(port, "/v2/rerank", body)
            assert (found, reply["error_type"]) == (status, "Validation")
            assert all(words in reply[name] for name in ("message", "detail", "error"))
        for body, count in [
            (ASK | {"query": [""] * 9_999 + ["a"]}, 20),
            (titled | {"rank_fields": ["title"] * 100}, 1),
            (ASK | {"documents": ["a"] * 30}, 30),
            (ASK | {"documents": []}, 0),
            (ASK | {"more": [[]] * 49_997, "text": '"[{' * 9}, 20),
        ]:
            assert len(indices(call(port, "/v2/rerank", body))) == count
        assert call(port, "/search", {"query": QUERY})[0] == call(port, "/other")[0] == 404


def test_waiting_requests_are_encoded_together_and_a_full_queue_refuses(caplog):
    gated = Gated()
    with serving(gated.model, queue=3) as (port, service), ThreadPoolExecutor(4) as pool:
        gated.close()
        replies = [pool.submit(call, port, "/v2/rerank", ASK | {"query": XS[0]})]
        wait_until(lambda: gated.calls)
        replies += [pool.submit(call, port, "/v2/rerank", ASK | {"query": x}) for x in XS[1:4]]
        wait_until(lambda: len(service._ranking) == 3)
        status, reply = call(port, "/rerank", {"query": QUERY, "texts": DOCUMENTS})
        assert call(port, "/health")[0] == 200
        gated.gate.set()
        assert (status, reply["error_type"]) == (503, "Overloaded")
        orders = [indices(reply.result()) for reply in replies]
        assert set(XS[1:4]) in map(set, gated.calls)
        assert orders == [order(gated.model, x, DOCUMENTS) for x in XS[:4]]
        assert call(port, "/v2/rerank", ASK | {"query": "secret"})[0] == 500
        with sent(port, "POST /rerank HTTP/1.1\r\nsecret\r\n\r\n") as malformed:
            assert b" 400 " in malformed.recv(99)
    assert "failed with ValueError" in caplog.text
    assert "secret" not in caplog.text


def test_the_work_of_clients_that_have_gone_is_dropped():
    gated = Gated()
    with serving(gated.model) as (port, service):
        gated.close()
        with sent(port, ASK | {"query": "Begun?"}):
            wait_until(lambda: gated.calls)
            with sent(port, ASK | {"query": "Waiting?"}):
                wait_until(lambda: len(service._ranking) == 1)
            wait_until(lambda: not len(service._ranking))
        wait_until(service._ranking._worker.done)  # though the gate never opened
        assert gated.calls == [["Begun?"]]
        gated.gate.set()
        assert call(port, "/rerank", ASK)[0] == 200


def test_silent_slow_and_deaf_clients_time_out(fitted):
    limits = {"idle_seconds": 0.5, "transfer_seconds": 1, "body_bytes": 2**23}
    with serving(fitted("phsic"), **limits) as (port, service):
        start = "POST /rerank HTTP/1.1\r\nHost: a\r\nContent-Length: 9\r\n"
        with (
            sent(port, "") as silent,
            sent(port, start) as half,
            sent(port, f"{start}\r\n") as slow,
        ):
            assert (silent.recv(99), half.recv(99)) == (b"", b"")
            assert b" 408 " in slow.recv(99)
        large = {"query": QUERY, "documents": [{"text": "a", "more": "a" * 8_000_000}]}
        with sent(port, large) as deaf:
            assert b" 200 " in deaf.recv(99)
            wait_until(lambda: not service._in_flight)
            with contextlib.suppress(ConnectionResetError), deaf.makefile("rb") as rest:
                assert len(rest.read()) < 8_000_000


def test_shutting_down_does_not_wait_for_ever():
    gated = Gated()
    with contextlib.ExitStack() as clients:
        with serving(gated.model, shutdown_seconds=0.1) as (port, _):
            gated.close()
            waiting = clients.enter_context(sent(port, ASK))
            wait_until(lambda: gated.calls)
        assert waiting.recv(99) == b""


def test_a_bad_item_fails_alone():
    async def together():
        batcher = Batcher(lambda numbers: [1 / number for number in numbers])
        return await asyncio.gather(
            *(batcher.submit(n, 1) for n in (2, 0, 4)), return_exceptions=True
        )

    half, error, quarter = asyncio.run(together())
    assert (half, type(error), quarter) == (0.5, ZeroDivisionError, 0.25)


def test_only_an_open_server_without_a_key_is_warned_of():
    assert "PHSIC_API_KEY" in exposure("0.0.0.0", "")
    assert exposure("0.0.0.0", "key") is exposure("127.0.0.1", "") is exposure("::1", "") is None


def test_a_port_in_use_is_told_at_once():
    with bound_socket("127.0.0.1", 0) as taken:
        taken.listen()
        result = run_cli("serve", "absent.phsic", "--port", str(taken.getsockname()[1]))
    assert result.code == 1
    assert "Choose another --host or --port" in result.err


@pytest.mark.skipif(os.name != "posix", reason="needs SIGTERM")
def test_only_serving_imports_a_framework_and_sigterm_finishes_what_is_in_flight(fitted, tmp_path):
    save(fitted("phsic"), tmp_path / "model", compact=True)
    code = "import sys; from phsic_torch import *; print(*sys.modules, file=sys.stderr); "
    code += "from phsic_torch.cli.app import main; main()"
    command = [sys.executable, "-c", code, "serve", tmp_path / "model", "--port", "0"]
    environment = os.environ | {"PHSIC_API_KEY": "key"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
            loaded = set(server.stderr.readline().split())
            assert "phsic_torch.scoring.estimator" in loaded
            assert not loaded & {"aiohttp", "langchain_core", "llama_index", "sklearn"}
            line = next(line for line in server.stderr if "serving on http://127.0.0.1:" in line)
            port, body = int(line.rpartition(":")[2]), json.dumps(ASK).encode()

            def slowly():
                yield body[:9]
                assert call(port, "/v2/rerank", ASK)[0] == 401  # by now the first has been begun
                server.send_signal(signal.SIGTERM)
                time.sleep(0.5)
                yield body[9:]

            status, reply = call(port, "/v2/rerank", slowly(), Authorization="bearer key")
            assert (status, len(reply["results"])) == (200, 20)
            assert (server.wait(60), server.stderr.read()) == (0, "")
        finally:
            server.kill()
