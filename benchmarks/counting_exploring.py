"""Phrases and word vectors, beside gensim's; and a concordance, beside counting."""

import functools
import re
import time

import torch
from gensim.models import KeyedVectors, Word2Vec, phrases
from scipy.stats import spearmanr

from benchmarks.common import SCRATCH, print_row, read_lines, run_parts, timed
from phsic_torch import Phrases, StreamingPMI, concordance

WANTED = ("secretary_of_state", "house_of_representatives", "united_states", "of_the")
DIM, WINDOW = 100, 5


def tokens_of(text):
    return re.findall(r"\w+(?:['-]\w+)*", text.lower())


def two_passes_of_gensim(sentences):
    find = functools.partial(phrases.Phrases, connector_words=phrases.ENGLISH_CONNECTOR_WORDS)
    first = find(sentences).freeze()
    return {*first.phrasegrams, *find(first[sentences]).freeze().phrasegrams}


def finding_phrases(device):
    """gensim is handed its sentences ready tokenised, outside its time."""
    texts = read_lines("streams/state-of-the-union.txt.gz")
    sentences = [tokens_of(part) for text in texts for part in re.split(r"[.?!]\s", text)]
    theirs, found = timed(lambda: two_passes_of_gensim(sentences))
    print_row("tool", "seconds", "gensim against it", "phrases", *WANTED)
    print_row("gensim", theirs, 1.0, len(found), *(phrase in found for phrase in WANTED))
    for name, documents in (("texts, first call", texts), ("texts", texts), ("tokens", sentences)):
        seconds, model = timed(lambda given=documents: Phrases(device=device).fit(given))
        found = set(model)
        print_row(name, seconds, theirs / seconds, len(found), *(p in found for p in WANTED))


def processor_time(work):
    start = time.process_time()
    result = work()
    return time.process_time() - start, result


def concordances(device):
    """The least processor time of three runs, from texts in memory."""
    texts = read_lines("streams/state-of-the-union.txt.gz")
    jobs = {
        "counting": lambda: StreamingPMI(device=device).update_documents(texts, WINDOW).lists(),
        "war": lambda: concordance(texts, "war", device=device),
        "the": lambda: concordance(texts, "the", device=device),
    }
    seconds = {name: min(processor_time(job)[0] for _ in range(3)) for name, job in jobs.items()}
    print_row("", "processor seconds", "times counting")
    for name, spent in seconds.items():
        print_row(name, spent, spent / seconds["counting"])


def skip_gram(texts):
    """It takes minutes, so its seconds and vectors are kept for the next run."""

    def train():
        documents = map(tokens_of, texts)  # gensim drops what follows 10,000 words
        parts = [words[at:][:10_000] for words in documents for at in range(0, len(words), 10_000)]
        return Word2Vec(parts, vector_size=DIM, window=WINDOW, sg=1, workers=1, seed=0).wv

    kept, seconds_kept = SCRATCH / "skip-gram.kv", SCRATCH / "skip-gram.seconds"
    if not seconds_kept.exists():
        seconds, trained = processor_time(train)
        trained.save(str(kept))
        seconds_kept.write_text(str(seconds))
    return float(seconds_kept.read_text()), KeyedVectors.load(str(kept))


def word_vectors(device):
    """From raw text to vectors on one thread, judged on the pairs that both know."""
    names = "movie-reviews", "state-of-the-union"
    texts = [text for name in names for text in read_lines(f"streams/{name}.txt.gz")]

    def ours():
        counts = StreamingPMI(lowercase=True, device=device)
        return counts.update_documents(texts, WINDOW, two_sided=True).word_vectors(DIM)

    torch.set_num_threads(1)
    (our_time, counted), (their_time, trained) = processor_time(ours), skip_gram(texts)
    print_row("", "word_vectors", "skip-gram", "pairs judged")
    print_row("processor seconds", our_time, their_time, "")
    print_row("words", len(counted), len(trained), "")
    for name in ("men", "ws353"):
        rows = [line.lower().split("\t") for line in read_lines(f"words/{name}.tsv.gz")[1:]]
        known = [row for row in rows if all(w in counted and w in trained for w in row[:2])]
        cosines = (
            [float(counted[x] @ counted[y]) for x, y, _ in known],
            [trained.similarity(x, y) for x, y, _ in known],
        )
        ratings = [float(row[2]) for row in known]
        correlations = (float(spearmanr(side, ratings).statistic) for side in cosines)
        print_row(name, *correlations, f"{len(known)} of {len(rows)}")


if __name__ == "__main__":
    run_parts(concordances, finding_phrases, word_vectors)
