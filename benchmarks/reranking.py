"""The Reranker on conversations and in search, beside KernelPMI, cosine and BM25."""

import csv
import functools
import json
import random
import re
from collections import Counter
from pathlib import Path

import numpy as np
import torch

from benchmarks.common import DATA, SCRATCH, print_row, read_lines, run_parts, timed
from benchmarks.dialogue import cached_encoder
from phsic_torch import KernelPMI, Reranker, evaluate, load, read_conversations, save

DRAWS = 3
TAUGHT_CONTEXTS, FEW_TURNS = 700, 3000


def records(name):
    return [json.loads(line) for line in read_lines(f"{name}.jsonl.gz")]


def turns_of(name):
    return tuple(
        map(list, zip(*read_conversations(DATA / f"conversations/{name}.jsonl.gz"), strict=True))
    )


def first(name, count):
    return tuple(side[:count] for side in turns_of(name))


def last(contexts):
    return [turns[-1] for turns in contexts]


def both_fitted(contexts, replies, device):
    return {
        "kernel-pmi": KernelPMI(cached_encoder(), device=device).fit(last(contexts), replies),
        "reranker": Reranker(cached_encoder(), device).fit(contexts, replies),
    }


def recalls(test, models, device, draws=1):
    options = {"encoder": cached_encoder(), "models": models, "device": device}
    tables = [evaluate(None, test, seed=seed, **options)[1:] for seed in range(draws)]
    return {
        rows[0]["scorer"]: float(np.mean([row["recall_at_1"] for row in rows]))
        for rows in zip(*tables, strict=True)
    }


def reworded(text, generator):
    """In lower case, with no punctuation, one word replaced and, in a longer text, one dropped."""
    words = re.sub(r"[^\w\s]", "", text.lower()).split() or [text]
    words[generator.randrange(len(words))] = generator.choice(["really", "just", "so", "well"])
    if len(words) > 5:
        del words[generator.randrange(len(words))]
    return " ".join(words)


def asked_back(text):
    swapped = {"i": "you", "i'm": "you're", "my": "your", "me": "you", "am": "are", "we": "you"}
    words = [swapped.get(word.lower(), word) for word in text.rstrip(".!").split()]
    return f"So {' '.join(words)}?"


def rivals_of(contexts, replies):
    """Wrong replies made from each context or its true reply. None where a kind does not apply."""
    generator = random.Random(0)

    def spoilt(change):
        """Of replies that have four words, and that the change alters."""
        words = [reply.split() for reply in replies]
        changed = [change(one) if len(one) >= 4 else one for one in words]
        return [
            " ".join(new) if new != old else None for new, old in zip(changed, words, strict=True)
        ]

    def looped(words):
        at = generator.randint(3, len(words))
        return words[:at] + words[at - 3 : at] * 3 + words[at:]

    return {
        "echo": last(contexts),
        "any turn": [generator.choice(turns) for turns in contexts],
        "reworded echo": [reworded(text, generator) for text in last(contexts)],
        "asked back": [None if "?" in text else asked_back(text) for text in last(contexts)],
        "shuffled": spoilt(lambda words: generator.sample(words, len(words))),
        "looped": spoilt(looped),
        "cut in half": spoilt(lambda words: words[: len(words) // 2]),
    }


def share_won(model, contexts, true, rivals):
    rows = [row for row, rival in enumerate(rivals) if rival]
    scores = model.score([contexts[row] for row in rows], [rivals[row] for row in rows])
    return round(float((true[rows] > scores).float().mean()), 3)


def restated(model, others):
    """An answer in its question's words, against the echo and two random replies."""
    lines = (DATA / "conversations/restated-answers.tsv").read_text("utf-8").splitlines()[1:]
    generator, rows = random.Random(0), [line.split("\t") for line in lines] * DRAWS
    ranks = [model.rank(q, [q, *generator.sample(others, 2), answer]) for q, answer in rows]
    return float(np.mean([hits[0]["corpus_id"] == 3 for hits in ranks]))


def calibration_error(true, wrong, bins=10):
    scores = torch.cat([true, wrong]).cpu().numpy()
    gaps = np.r_[np.ones(len(true)), np.zeros(len(wrong))] - scores
    return float(
        np.abs(np.bincount(np.minimum(scores * bins, bins - 1).astype(int), gaps)).sum()
        / len(scores)
    )


def answered(true, wrong):
    """The shares of contexts that get an answer at 0.5 and at n / (n + 1), of n candidates."""
    count = wrong.shape[1]
    best = {"one right": true.maximum(wrong[:, 1:].amax(dim=1)), "none right": wrong.amax(dim=1)}
    return {
        kind: [round(float((scores > cut).float().mean()), 3) for cut in (0.5, count / (count + 1))]
        for kind, scores in best.items()
    }


def conversations(device):
    for name in ("selfdialogue", "sgd"):
        train, (contexts, replies) = turns_of(f"{name}.train"), turns_of(f"{name}.test")
        few = both_fitted(train[0][:300], train[1][:300], device)
        print_row(name, "Recall@1 from 300 pairs", recalls((contexts, replies), few, device, DRAWS))
        models = both_fitted(*train, device)
        print_row(name, "Recall@1", recalls((contexts, replies), models, device, DRAWS))
        for label, model in ("reranker", models["reranker"]), ("from 300 pairs", few["reranker"]):
            true = model.score(contexts, replies)
            wrong = model.score(contexts, random.Random(0).sample(replies, len(replies)))
            print_row(name, label, "calibration error", calibration_error(true, wrong))
        true = models["reranker"].score(contexts[:500], replies[:500])
        for count in (10, 50):
            others = random.Random(0).sample(replies[600:], count)
            wrong = models["reranker"].score_matrix(contexts[:500], others)
            print_row(name, f"answered, of {count} candidates", answered(true, wrong))
        for compact in (False, True):
            save(models["reranker"], path := SCRATCH / "reranker.phsic", compact=compact)
            scores = [
                m.score(contexts, replies)
                for m in (models["reranker"], load(path, device=device, cache=SCRATCH / "cache"))
            ]
            error = float((scores[0] - scores[1]).abs().max() / scores[0].std())
            print_row(name, f"compact={compact}", f"{path.stat().st_size / 1e6:.1f} MB", error)


def plain_use(device):
    """From 3,000 turns, with the first 500 test contexts."""
    for name in ("sgd", "selfdialogue"):
        train, (contexts, replies) = first(f"{name}.train", FEW_TURNS), first(f"{name}.test", 500)
        model = Reranker(cached_encoder(), device).fit(*train)
        true, rivals = model.score(contexts, replies), rivals_of(contexts, replies)
        print_row(
            name, "beats", {k: share_won(model, contexts, true, r) for k, r in rivals.items()}
        )
        print_row(name, "restated answers", restated(model, replies))
        short = [(x, y) for x, y in zip(contexts, replies, strict=True) if len(y.split()) <= 2]
        effects = [e["effect"] for p in short for e in model.explain(*p) if e["signal"] == "form"]
        print_row(name, f"form's effect on {len(short)} short replies", float(np.mean(effects)))
        thrice = Reranker(cached_encoder(), device).fit(*(side * 3 for side in train))
        shares = (float((s > 0.5).float().mean()) for s in (true, thrice.score(contexts, replies)))
        print_row(name, "true replies above 0.5: plain; every pair three times", *shares)
        for other in ("selfdialogue.test", "sgd.test", "casino"):
            found = recalls(first(other, 2000), {"reranker": model}, device, DRAWS)
            print_row(name, f"Recall@1 on {other}", found)


def shared_replies(device):
    """banking77, with each category as the reply: the right one among all 77."""
    rows = list(csv.reader(read_lines("retrieval/banking77.csv.gz")))[1:]
    pairs = [(text, category.replace("_", " ")) for text, category in rows]
    encoder, (questions, answers) = cached_encoder(), map(list, zip(*pairs[::4], strict=True))
    model = Reranker(encoder, device).fit([pair for at, pair in enumerate(pairs) if at % 4])
    categories = sorted(set(answers))
    right = torch.tensor([categories.index(answer) for answer in answers])
    scores = model.score_matrix(questions, categories).cpu()
    for name, matrix in (
        ("cosine", encoder(questions) @ encoder(categories).T),
        ("reranker", scores),
    ):
        print_row(name, float((matrix.argmax(dim=1) == right).float().mean()))
    wrong = model.score(questions, random.Random(0).sample(answers, len(answers)))
    true, is_right = model.score(questions, answers).cpu(), torch.eye(len(categories))[right] > 0
    print_row("calibration error", calibration_error(true, wrong.cpu()))
    print_row("answered", answered(true, scores[~is_right].view(len(questions), -1)))


def adversarial(device):
    """A context's right reply stands against its five wrong ones of a kind."""
    train, dev = turns_of("dailydialog-pp.train"), records("conversations/dailydialog-pp.dev")
    models = both_fitted(*train, device)
    taught = [
        (r["context"], y, r["adversarial_negatives"])
        for r in dev[:TAUGHT_CONTEXTS]
        for y in r["positives"]
    ]
    contexts, replies, negatives = map(list, zip(*taught, strict=True))
    negatives = [[]] * len(train[0]) + negatives
    pupil = Reranker(cached_encoder(), device).fit(
        train[0] + contexts, train[1] + replies, negatives
    )
    for part, compared in (dev, models), (dev[TAUGHT_CONTEXTS:], models | {"taught": pupil}):
        for kind in ("random", "adversarial"):
            for label, count in ("first right reply", 1), ("all five", 5):
                test = [
                    (r["context"], [y, *r[f"{kind}_negatives"]], 0)
                    for r in part
                    for y in r["positives"][:count]
                ]
                print_row(f"{len(part)} contexts", kind, label, recalls(test, compared, device))
    written(models)


def written(models):
    """Twenty model-written conversations, each with a good reply and four bad ones."""
    rows = Path(__file__).with_name("written_conversations.tsv").read_text("utf-8").splitlines()[1:]
    kinds = ("good", "stock", "on topic", "echo", "repeat")
    for name, model in models.items():
        picks = Counter()
        for cells in (row.split("\t") for row in rows):
            turns, replies = cells[:3], [*cells[3:], cells[2], cells[1]]
            best = model.rank(turns if name == "reranker" else turns[-1], replies)[0]
            picks[kinds[best["corpus_id"]]] += 1
            if name == "reranker":
                print_row(
                    turns[-1], replies[best["corpus_id"]], kinds[best["corpus_id"]], best["score"]
                )
        print_row(name, dict(picks))


def search(device):
    import bm25s

    filings = records("retrieval/filings")
    jobs = {
        "code-python": (
            records("retrieval/code-python.train"),
            records("retrieval/code-python.test")[:1500],
        ),
        "filings": (filings[: len(filings) // 2], filings[len(filings) // 2 :]),
    }
    print_row("hit rate at 5", "cosine", "bm25s", "KernelPMI", "Reranker")
    for name, (train, test) in jobs.items():
        pairs = [(row["query"], row["answer"]) for row in train]
        queries, answers = ([row[field] for row in test] for field in ("query", "answer"))
        documents, encoder = list(dict.fromkeys(answers)), cached_encoder()
        peer, tokens = bm25s.BM25(), functools.partial(bm25s.tokenize, show_progress=False)
        peer.index(tokens(documents), show_progress=False)
        found = [
            (encoder(queries) @ encoder(documents, "y").T).topk(5).indices.tolist(),
            peer.retrieve(tokens(queries), k=5, show_progress=False)[0].tolist(),
        ]
        for scorer in (KernelPMI, Reranker):
            results = scorer(encoder, device=device).fit(pairs).index(documents).search(queries, 5)
            found.append([[hit["corpus_id"] for hit in hits] for hits in results])
        right = list(map(documents.index, answers))
        print_row(
            name,
            *(float(np.mean([r in ids for r, ids in zip(right, f, strict=True)])) for f in found),
        )


def speed(device):
    """With every embedding in the cache, which the other parts fill."""
    print_row("set", "fit: KernelPMI s", "Reranker s", "rank 100: KernelPMI ms", "Reranker ms")
    cached_encoder()("loaded before the clock starts")
    Reranker("hashed", device).fit(*(side[:20] for side in turns_of("sgd.test")))
    for name in ("sgd", "selfdialogue"):
        (contexts, replies), (queries, candidates) = (
            turns_of(f"{name}.train"),
            turns_of(f"{name}.test"),
        )
        fits, ranks = [], []
        for scorer, read in (KernelPMI, last), (Reranker, list):
            model = scorer(cached_encoder(), device=device)
            fits.append(timed(functools.partial(model.fit, read(contexts), replies))[0])
            calls = [
                functools.partial(model.rank, query, candidates[-100:])
                for query in read(queries[:30])
            ]
            ranks.append(1000 * float(np.mean([timed(call, 3)[0] for call in calls])))
        print_row(name, *fits, *ranks)


if __name__ == "__main__":
    run_parts(conversations, plain_use, shared_replies, adversarial, search, speed)
