"""`phsic serve` under 16 clients on loopback, beside a plain loop over `rank` and a cross-encoder.

python -m benchmarks.serving [compact] [uncached] [cached] [cross-encoder]
"""

import http.client
import itertools
import json
import os
import random
import subprocess
import sys
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil

from benchmarks.common import ROOT, SCRATCH, print_row, read_columns, run_parts
from phsic_torch import KernelPMI, load, save

CLIENTS, CANDIDATES, SECONDS, LOOP_SECONDS = 16, 20, 60, 10
MODEL = os.environ.get("PHSIC_SERVED", SCRATCH / "served.phsic")  # `compact` writes the default
CROSS_ENCODER = "cross-encoder/ms-marco-MiniLM-L6-v2"


def compact(device):
    print_row("data", "rank", "compact MB", "largest error / deviation")
    for name, size in (("sgd", "20k"), ("selfdialogue", "40k")):
        xs, ys = read_columns(f"dialogue/{name}.train{size}.tsv.gz")
        model = KernelPMI(device=device).fit(xs[:10_000], ys[:10_000])
        path = SCRATCH / "served.phsic"
        save(model, path, compact=True)
        xs, ys = (side[:300] for side in read_columns(f"dialogue/{name}.test2k.tsv.gz"))
        exact, found = (m.score_matrix(xs, ys).cpu() for m in (model, load(path)))
        error = float((found - exact).abs().max() / exact.std())
        print_row(name, model.summary()["rank"], path.stat().st_size / 1e6, error)


def requests(pool=None):
    """(query, candidates): all new texts, or drawn again and again from the first `pool`."""
    texts = list(dict.fromkeys(read_columns("dialogue/selfdialogue.train300k.tsv.gz")[1]))
    generator, step = random.Random(0), CANDIDATES + 1
    generator.shuffle(texts)
    if pool:
        drawn = (generator.sample(texts[:pool], step) for _ in range(5000))
        return itertools.cycle([(some[0], some[1:]) for some in drawn])
    return iter(
        [(texts[at], texts[at + 1 : at + step]) for at in range(0, len(texts) - step, step)]
    )


def latencies(answer, source, seconds):
    stop, taken = time.perf_counter() + seconds, []
    while (start := time.perf_counter()) < stop:
        answer(*next(source))
        taken.append(time.perf_counter() - start)
    return taken


def report(name, taken, seconds, *more):
    print_row(name, len(taken) / seconds, *map(float, np.percentile(taken, [50, 99]) * 1e3), *more)


def loop(name, rank, source):
    rank(*next(source))
    taken = latencies(rank, source, LOOP_SECONDS)
    report(name, taken, sum(taken))


def compare(device, source, warming):
    warnings.simplefilter("ignore")
    print_row("", "requests/s", "p50 ms", "p99 ms", "errors", "MB after each 10 s")
    with tempfile.TemporaryDirectory() as folder:
        model = load(MODEL, device=device, cache=f"{folder}/loop")
        for request in warming:
            model.rank(*request)
        loop("loop over rank", model.rank, source)
        command = [sys.executable, "-m", "phsic_torch", "serve", MODEL, "--port", "0"]
        command += ["--device", device, "--cache", f"{folder}/server"]
        with subprocess.Popen(command, cwd=ROOT, stderr=subprocess.PIPE, text=True) as server:
            try:
                line = next(line for line in server.stderr if line.startswith("serving on"))
                load_test(int(line.rpartition(":")[2]), psutil.Process(server.pid), source, warming)
            finally:
                server.terminate()


def load_test(port, server, source, warming):
    statuses = []

    def client():
        connection = http.client.HTTPConnection("127.0.0.1", port, timeout=30)

        def ask(query, documents):
            body = json.dumps({"query": query, "documents": documents}).encode()
            connection.request("POST", "/v2/rerank", body)
            reply = connection.getresponse()
            reply.read()
            statuses.append(reply.status)

        return ask

    list(itertools.starmap(client(), warming))
    start, memory = time.perf_counter(), []
    with ThreadPoolExecutor(CLIENTS) as pool:
        runs = [pool.submit(latencies, client(), source, SECONDS) for _ in range(CLIENTS)]
        for _ in range(SECONDS // 10):
            time.sleep(10)
            memory.append(server.memory_info().rss >> 20)
        taken = [seconds for run in runs for seconds in run.result()]
    errors = len(statuses) - statuses.count(200)
    report(f"server, {CLIENTS} clients", taken, time.perf_counter() - start, errors, memory)


def uncached(device):
    compare(device, requests(), [])


def cached(device):
    source = requests(pool=300)
    compare(device, source, list(itertools.islice(source, 100)))


def cross_encoder(device):
    from sentence_transformers import CrossEncoder

    loop("loop over CrossEncoder.rank", CrossEncoder(CROSS_ENCODER, device=device).rank, requests())


if __name__ == "__main__":
    run_parts(compact, uncached, cached, cross_encoder)
