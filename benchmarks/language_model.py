"""`Reranker(language_model=True)` and `LanguageModelPMI`: quality, speed and memory.

The language model is slow on a CPU, so large sets are sampled and its answers are kept on disk.
"""

import functools
import random
import sqlite3
import sys
import time
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from scipy.stats import spearmanr

from benchmarks.common import DATA, SCRATCH, measure_command, print_row, run_parts
from benchmarks.dialogue import cached_encoder
from benchmarks.reranking import records, reworded, turns_of
from phsic_torch import LanguageModelPMI, Reranker
from phsic_torch.judging.replies.causal_model import DEFAULT_MODEL, CausalModel, Run, causal_model

CONTEXTS, CONTEXTS_FOR_MODELS, RATED, TRAINING_PAIRS = 200, 30, 200, 10_000
MODELS = [DEFAULT_MODEL, f"{DEFAULT_MODEL}-Instruct", "distilbert/distilgpt2"]
MODELS += ["HuggingFaceTB/SmolLM2-360M"]
_uncached = CausalModel.log_probabilities


def _cached(model, runs):
    def key(run, reply):
        return str((model.model.name_or_path, run.context, reply))

    def kept(run, reply):
        return store.execute("SELECT logs FROM pairs WHERE key = ?", [key(run, reply)]).fetchone()

    store = sqlite3.connect(SCRATCH / "language-model.sqlite")
    store.execute("CREATE TABLE IF NOT EXISTS pairs (key PRIMARY KEY, logs)")
    new = [Run(run.context, [y for y in run.replies if not kept(run, y)]) for run in runs]
    new = [run for run in new if run.replies]
    for some in (new[at : at + 16] for at in range(0, len(new), 16)):
        pairs = [(run, reply) for run in some for reply in run.replies]
        logs = _uncached(model, some).cpu().split([len(reply) for _, reply in pairs])
        with store:
            rows = zip((key(*pair) for pair in pairs), map(torch.Tensor.numpy, logs), strict=True)
            store.executemany("REPLACE INTO pairs VALUES (?, ?)", rows)
    logs = bytearray().join(kept(run, reply)[0] for run in runs for reply in run.replies)
    return torch.frombuffer(logs, dtype=torch.float32).to(model.device)


with_cache = mock.patch.object(CausalModel, "log_probabilities", _cached)


def scores_of(model, contexts, candidates):
    """A row for each context."""
    xs = [turns for turns, row in zip(contexts, candidates, strict=True) for _ in row]
    return model.score(xs, [y for row in candidates for y in row]).cpu().view(len(contexts), -1)


def share_first(scores, rivals):
    return float((scores[:, :1] > scores[:, rivals]).all(dim=1).float().mean())


def daily_dialog(model, count):
    """Recall@1 of the first right reply against five random ones, and five adversarial ones."""
    dev = records("conversations/dailydialog-pp.dev")
    random.Random(0).shuffle(dev)
    rows = [[r["response"], *r["random_negatives"], *r["adversarial_negatives"]] for r in dev]
    scores = scores_of(model, [r["context"] for r in dev[:count]], rows[:count])
    pairwise = float((scores[:, :1] > scores[:, 1:]).float().mean())
    return share_first(scores, slice(1, 6)), share_first(scores, slice(6, 11)), pairwise


def read_table(path):
    return [line.split("\t") for line in path.read_text("utf-8").splitlines()[1:]]


@with_cache
def restated(device):
    rows, generator = read_table(DATA / "conversations/restated-answers.tsv"), random.Random(0)
    others = [y for row in records("conversations/dailydialog-pp.dev") for y in row["positives"]]
    candidates = [[y, x, *generator.sample(others, 2)] for x, y in rows]
    print_row("Recall@1", "against the echo and two random replies", "against the echo")
    for model in Reranker(device=device, language_model=True), LanguageModelPMI(device=device):
        scores = scores_of(model, [x for x, _ in rows], candidates)
        print_row(type(model).__name__, share_first(scores, [1, 2, 3]), share_first(scores, [1]))


@with_cache
def spoilt(device):
    """How often a real reply beats a spoilt one, with no fit."""
    dev, generator = records("conversations/dailydialog-pp.dev"), random.Random(0)
    generator.shuffle(dev)
    contexts, candidates = [r["context"] for r in dev[:60]], []
    for turns, reply in zip(contexts, (r["response"] for r in dev), strict=False):
        words, echoes = reply.split(), [turns[-1], turns[-2:][0], reworded(turns[-1], generator)]
        forms = [generator.sample(words, len(words)), words[:3] * 3, words[: -(-len(words) // 2)]]
        candidates.append([reply, *echoes, *map(" ".join, forms)])
    scores = scores_of(Reranker(device=device, language_model=True), contexts, candidates)
    print_row("echo", "turn before", "reworded echo", "shuffled", "looped", "cut in half")
    print_row(*(share_first(scores, [column]) for column in range(1, 7)))


@with_cache
def no_fit(device):
    print_row(f"{CONTEXTS} contexts", "random", "adversarial", "pairwise")
    for model in Reranker(device=device, language_model=True), LanguageModelPMI(device=device):
        print_row(type(model).__name__, *daily_dialog(model, CONTEXTS))


@with_cache
def fitted(device):
    print_row(f"{CONTEXTS} contexts", "random", "adversarial", "pairwise")
    for language_model in (False, True):
        model = Reranker(cached_encoder(), device, language_model=language_model)
        model.fit(*(side[:TRAINING_PAIRS] for side in turns_of("dailydialog-pp.train")))
        print_row(f"language_model={language_model}", *daily_dialog(model, CONTEXTS))


@with_cache
def ratings(device):
    model, found = Reranker(device=device, language_model=True), {}
    rated = records("ratings/grade") + records("ratings/usr-topicalchat")
    for corpus in dict.fromkeys(row.get("corpus", "usr") for row in rated):
        rows = [row for row in rated if row.get("corpus", "usr") == corpus]
        rows = random.Random(0).sample(rows, RATED)
        scores = model.score([row["context"] for row in rows], [row["response"] for row in rows])
        found[corpus] = float(spearmanr(scores.cpu(), [row["score"] for row in rows]).statistic)
        print_row(corpus, "Spearman", found[corpus])
    print_row("mean", "Spearman", float(np.mean(list(found.values()))))


@with_cache
def written(device):
    """Model-written conversations, each with a good reply and four bad ones. Misses are shown."""
    model, picks = Reranker(device=device, language_model=True), Counter()
    for cells in read_table(Path(__file__).with_name("written_for_language_model.tsv")):
        turns = cells[1].split(" | ")
        replies = [*cells[2:], turns[-1]]
        best = model.rank(turns, replies)[0]
        picks[kind := ("good", "wrong", "stock", "unrelated", "echo")[best["corpus_id"]]] += 1
        print_row(kind, cells[0], turns[-1], replies[best["corpus_id"]], best["score"])
    print_row(dict(picks))


@with_cache
def models(device):
    print_row(f"{CONTEXTS_FOR_MODELS} contexts", "random", "adversarial", "pairwise")
    for name in MODELS:
        model = Reranker(device=device, language_model=name)
        print_row(name, *daily_dialog(model, CONTEXTS_FOR_MODELS))


@torch.no_grad()
def pair_by_pair(model, turns, replies):
    """PMI from two plain forward passes for each pair."""

    def log_probability(before, reply):
        tokens = torch.tensor(before + reply, device=model.device)
        logits = model.model(tokens[None, :-1], logits_to_keep=len(reply)).logits[0]
        return -torch.nn.functional.cross_entropy(logits, tokens[len(before) :], reduction="sum")

    context, none = model.context_tokens([tuple(turns), ()])
    tokens = model.reply_tokens(replies)
    return torch.stack([log_probability(context, y) - log_probability(none, y) for y in tokens])


def speed(device):
    """In CPU time, on three contexts of four turns or more with ten replies each."""
    model, (contexts, replies) = LanguageModelPMI(device=device), turns_of("sgd.test")
    plain = functools.partial(pair_by_pair, causal_model(DEFAULT_MODEL, model.device))
    asked = random.Random(0).sample([at for at, turns in enumerate(contexts) if len(turns) > 3], 3)
    seconds, scores = [], []
    for score in (lambda turns, ys: model.score([turns], ys), plain):
        start = time.process_time()
        scores.append(torch.cat([score(contexts[at], replies[at : at + 10]) for at in asked]).cpu())
        seconds.append((time.process_time() - start) / len(asked))
    print_row("ten replies, s", "pair by pair, s", "speed-up", "largest difference, nats")
    print_row(*seconds, seconds[1] / seconds[0], float((scores[0] - scores[1]).abs().max()))


def memory(device):
    """Every one of 1,000 replies is read, after 32 turns of 1,000 characters."""
    program = f"""
from phsic_torch import LanguageModelPMI
turns = [("We talked about trains and tea. " * 32)[at:][:1000] for at in range(32)]
LanguageModelPMI(device={device!r}).rank(turns, [f"{{at}} trains" for at in range(1000)])
"""
    print_row("peak MB", measure_command(sys.executable, "-c", program)[1])


if __name__ == "__main__":
    run_parts(restated, spoilt, no_fit, fitted, ratings, written, models, speed, memory)
