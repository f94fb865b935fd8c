"""`phsic serve` on loopback, with a compact Reranker for each encoder.

python -m benchmarks.serving [load-test] [large]

PHSIC_ENCODERS  the encoders, with commas between (default,static)
PHSIC_BASELINE  another checkout, whose default Reranker and server come first
PHSIC_SECONDS   how long the load lasts (60)
PHSIC_PAIRS     how many pairs each model is fitted on (10000)
"""

import contextlib
import http.client
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil

from benchmarks.common import ROOT, inside, print_row, read_columns, read_lines, run_parts

CLIENTS, CANDIDATES, MEMORY_READINGS = 16, 20, 10
SECONDS = float(os.environ.get("PHSIC_SECONDS", 60))
PAIRS = int(os.environ.get("PHSIC_PAIRS", 10_000))
FOLDER = tempfile.TemporaryDirectory()


def servers(device):
    """Each model's name, and the process and port that serve it, one at a time."""
    names = os.environ.get("PHSIC_ENCODERS", "default,static").split(",")
    models = [(name, ROOT, [] if name == "default" else ["--encoder", name]) for name in names]
    if baseline := os.environ.get("PHSIC_BASELINE"):
        models.insert(0, ("baseline", Path(baseline).resolve(), []))
    pairs = Path(FOLDER.name, "pairs.tsv")
    lines = read_lines("dialogue/selfdialogue.train40k.tsv.gz")[:PAIRS]
    pairs.write_text("\n".join(lines), encoding="utf-8")
    for name, root, encoder in models:
        place = inside(root)
        phsic = [sys.executable, "-m", "phsic_torch"]
        if not (path := Path(FOLDER.name, name.replace("/", "-"))).exists():
            fit = ["fit", pairs, "-o", path, "--measure", "reranker", "--compact", *encoder]
            subprocess.run([*phsic, *fit], check=True, stdout=subprocess.DEVNULL, **place)
        command = [*phsic, "serve", path, "--port", "0", "--device", device]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, **place) as server:
            try:
                line = next(line for line in server.stderr if line.startswith("serving on"))
                yield name, psutil.Process(server.pid), int(line.rpartition(":")[2])
            finally:
                server.terminate()


def turns():
    texts = list(dict.fromkeys(read_columns("dialogue/selfdialogue.train300k.tsv.gz")[1]))
    random.Random(0).shuffle(texts)
    return texts


def answers(port, path, bodies):
    """The status and the seconds of each request, one after another on one connection."""
    found = []
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", port, timeout=600)) as client:
        for body in bodies:
            data, start = body and json.dumps(body).encode(), time.perf_counter()
            client.request("POST" if body else "GET", path, data)
            reply = client.getresponse()
            reply.read()
            found.append((reply.status, time.perf_counter() - start))
    return found


def new_requests(texts, seconds):
    """Requests for so long. Once the texts run out they come again, each with a number after it."""
    stop, step = time.perf_counter() + seconds, CANDIDATES + 1
    for lap, at in ((n, at) for n in itertools.count() for at in range(0, len(texts) - step, step)):
        if time.perf_counter() > stop:
            return
        query, *documents = (f"{text} {lap}" if lap else text for text in texts[at : at + step])
        yield {"query": query, "documents": documents}


def load_test(device):
    texts, first = turns(), None
    print_row("model", "requests", "a second", "ratio", "CPU ms each", "p50", "p99", "errors", "MB")
    for name, server, port in servers(device):
        start, used, memory = time.perf_counter(), sum(server.cpu_times()[:2]), []
        with ThreadPoolExecutor(CLIENTS) as pool:
            shares = (new_requests(texts[at::CLIENTS], SECONDS) for at in range(CLIENTS))
            runs = [pool.submit(answers, port, "/v2/rerank", share) for share in shares]
            for _ in range(MEMORY_READINGS):
                time.sleep(SECONDS / MEMORY_READINGS)
                memory.append(server.memory_info().rss >> 20)
        statuses, seconds = np.array([answer for run in runs for answer in run.result()]).T
        rate = len(seconds) / (time.perf_counter() - start)
        first, used = first or rate, sum(server.cpu_times()[:2]) - used
        times = [1e3 * used / len(seconds), *np.percentile(seconds, [50, 99]) * 1e3]
        print_row(
            name, len(seconds), rate, rate / first, *times, int((statuses != 200).sum()), memory
        )


def large(device):
    texts = turns()
    prose = " ".join(texts[1000:])
    pieces = [prose[at : at + 1000] for at in range(0, 32_000, 1000)]
    requests = {
        "32 turns of 1,000 characters, 1,000 replies": (pieces, texts[:1000]),
        "a letter with 60,000 marks": ("Tea?", ["a" + "\u0301\u0316" * 30_000]),
        "a reply of 3.5 MB": ("Tea?", [prose[:3_500_000]]),
        "a turn of 3.5 MB, 1,000 replies": (prose[:3_500_000], texts[:1000]),
    }
    print_row("model", "request", "status", "seconds", "slowest /health", "peak MB")
    for name, server, port in servers(device):
        for what, (query, documents) in requests.items():
            body, peak = {"query": query, "documents": documents}, 0
            with ThreadPoolExecutor(2) as pool:
                run = pool.submit(answers, port, "/v2/rerank", [body])
                health = pool.submit(answers, port, "/health", polls_during(run))
                while not run.done():
                    peak = max(peak, server.memory_info().rss >> 20)
                    time.sleep(0.005)
            slowest = max(seconds for _, seconds in health.result())
            print_row(name, what, *run.result()[0], slowest, peak)


def polls_during(run):
    yield None
    while not run.done():
        time.sleep(0.05)
        yield None


if __name__ == "__main__":
    run_parts(load_test, large)
