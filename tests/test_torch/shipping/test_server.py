import asyncio
import contextlib
import http.client
import json
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import uvicorn

from phsic_torch import PHSIC, HashedNgrams, save
from phsic_torch.cli.serving import bound_socket, exposure
from phsic_torch.integrations.batcher import Batcher
from phsic_torch.integrations.relevance import Relevance
from phsic_torch.integrations.server import Service
from tests.run_cli import run_cli

from .conftest import XS, YS, order

QUERY, DOCUMENTS = XS[160], YS[150:170]
ASK = {"query": QUERY, "documents": DOCUMENTS}


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


@contextlib.contextmanager
def serving(model, key=None, max_queue=16):
    service = Service(model, key, max_body_bytes=20_000, max_documents=30, max_queue=max_queue)
    server = uvicorn.Server(uvicorn.Config(service.app, log_config=None, ws="none"))
    with bound_socket("127.0.0.1", 0) as listener:
        listener.listen()
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        try:
            yield listener.getsockname()[1], service
        finally:
            server.should_exit = True
            thread.join()


def call(port, path, body=None, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as client:
        data = json.dumps(body) if isinstance(body, dict) else body
        client.request("GET" if body is None else "POST", path, data, headers)
        reply = client.getresponse()
        return reply.status, json.loads(reply.read())


def test_each_protocol_gives_the_models_order(model):
    import cohere

    expected = order(model, QUERY, DOCUMENTS)
    with serving(model, "key") as (port, _):
        url, key = f"http://127.0.0.1:{port}", {"Authorization": "Bearer key"}
        results = cohere.ClientV2("key", base_url=url).rerank(model="any", **ASK).results
        assert [result.index for result in results] == expected
        scores = [result.relevance_score for result in results]
        assert [1, *scores, 0] == sorted({1, *scores, 0}, reverse=True)
        first = cohere.Client("key", base_url=url).rerank(
            query=QUERY, documents=[{"text": y} for y in DOCUMENTS], top_n=2, return_documents=True
        )
        assert [r.document.text for r in first.results] == [DOCUMENTS[at] for at in expected[:2]]
        with pytest.raises(cohere.UnauthorizedError):
            cohere.ClientV2("wrong", base_url=url).rerank(model="any", **ASK)

        tei = {"query": QUERY, "texts": DOCUMENTS, "raw_scores": True, "return_text": True}
        assert call(port, "/rerank", tei, **key)[1] == [
            {
                "index": h["corpus_id"],
                "score": pytest.approx(h["score"], abs=1e-4),
                "text": h["text"],
            }
            for h in model.rank(QUERY, DOCUMENTS, return_documents=True)
        ]
        turns = [XS[3], QUERY]
        messages = [{"role": "assistant", "content": XS[3]}, {"role": "user", "content": QUERY}]
        read = order(model, turns if model.kind == "reranker" else QUERY, DOCUMENTS)
        for query in (turns, messages):
            reply = call(port, "/v1/rerank", {"query": query, "documents": [*DOCUMENTS, ""]}, **key)
            assert [result["index"] for result in reply[1]["results"]] == [*read, 20]
            assert reply[1]["results"][-1]["relevance_score"] == 0
        assert call(port, "/health")[0] == 200


def test_far_out_scores_keep_their_order(scorer):
    relevances = list(map(Relevance(scorer).of_score, [-1e4, -1e3, 0, 1e3, 1e3 + 1, 1e4]))
    assert [0, *relevances, 1] == sorted({0, *relevances, 1})


def test_an_index_is_searched_and_reranks(model):
    index = model.index(DOCUMENTS)
    with serving(index) as (port, _):
        found = call(port, "/search", {"query": [QUERY], "top_n": 3})[1]["results"]
        ranked = call(port, "/v2/rerank", ASK)[1]["results"]
    assert [(hit["index"], hit["document"]["text"]) for hit in found] == [
        (hit["corpus_id"], hit["text"]) for hit in index.search(QUERY, 3)[0]
    ]
    assert all(0 < hit["relevance_score"] < 1 for hit in found)
    assert [result["index"] for result in ranked] == order(model, QUERY, DOCUMENTS)


def test_bad_requests_are_refused_in_the_protocols_form(fitted):
    with serving(fitted("phsic")) as (port, _):
        for body, status, words in [
            ("{", 400, "Invalid JSON"),
            ({"query": QUERY}, 400, "documents: Field required"),
            (ASK | {"query": " "}, 400, "query has no text"),
            (ASK | {"query": [{"a": 1}]}, 400, "query has no text"),
            (ASK | {"top_n": -1}, 400, "top_n"),
            (ASK | {"documents": ["a", {"title": "b"}]}, 400, "documents.1"),
            (ASK | {"documents": ["a"] * 31}, 413, "limit of 30"),
            (ASK | {"query": "a" * 20_000}, 413, "20,000 bytes"),
            (iter([b" " * 30_000]), 413, "20,000 bytes"),
        ]:
            found, reply = call(port, "/v2/rerank", body)
            assert found == status
            assert words in reply["message"]
        assert call(port, "/rerank", ASK) == (
            400,
            {"error": "texts: Field required", "error_type": "Validation"},
        )
        assert call(port, "/search", {"query": QUERY})[0] == 404
        assert call(port, "/v2/rerank", ASK | {"documents": []})[1]["results"] == []


def test_waiting_requests_are_encoded_together_and_a_full_queue_refuses(caplog):
    hashed, calls, gate = HashedNgrams(32), [], threading.Event()

    def encoder(texts):
        calls.append(texts)
        assert gate.wait(60)
        if "secret" in texts:
            raise ValueError("cannot read secret")
        return hashed(texts)

    gate.set()
    model = PHSIC(encoder).fit(XS, YS)
    with serving(model, max_queue=3) as (port, service), ThreadPoolExecutor(4) as pool:
        gate.clear()
        calls.clear()
        replies = [pool.submit(call, port, "/v2/rerank", ASK | {"query": XS[0]})]
        wait_until(lambda: calls)
        replies += [pool.submit(call, port, "/v2/rerank", ASK | {"query": x}) for x in XS[1:4]]
        wait_until(lambda: len(service._ranking) == 3)
        status, reply = call(port, "/rerank", {"query": QUERY, "texts": DOCUMENTS})
        gate.set()
        assert (status, reply["error_type"]) == (503, "Overloaded")
        orders = [[result["index"] for result in r.result()[1]["results"]] for r in replies]
        assert set(XS[1:4]) in map(set, calls)
        assert orders == [order(model, x, DOCUMENTS) for x in XS[:4]]
        assert call(port, "/v2/rerank", ASK | {"query": "secret"})[0] == 500
    assert "failed with ValueError" in caplog.text
    assert "secret" not in caplog.text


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
def test_sigterm_finishes_what_is_in_flight(fitted, tmp_path):
    save(fitted("phsic"), tmp_path / "model", compact=True)
    command = [sys.executable, "-m", "phsic_torch", "serve", tmp_path / "model", "--port", "0"]
    environment = os.environ | {"PHSIC_API_KEY": "key"}
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=environment) as server:
        try:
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
