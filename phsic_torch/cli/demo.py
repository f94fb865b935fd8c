"""`phsic demo`."""

import phsic_torch as phsic
from phsic_torch.cli.console import print_table, say

# None of these is in the sample.
_CONTEXTS = (
    ("I have to get home tonight.", "What time does the last train go?"),
    ("Hello, how can I help?", "My laptop shows an error when I turn it on."),
)
_CANDIDATES = (
    "Fry the onions in a little olive oil.",
    "Try restarting it, and send me the message.",
    "She is a very friendly dog.",
    "At half past eleven, from platform one.",
    "I hope that you feel better soon.",
)


def demo() -> None:
    """Rerank responses and find collocations, on a small sample that ships with the package."""

    pairs = list(phsic.read_pairs(phsic.sample_path(), header=True, x="context", y="response"))
    model = phsic.Reranker(_encoder()).fit(pairs)
    print(f"Reranking: a Reranker fitted on {model.n_pairs} model-written exchanges.")
    for turns in _CONTEXTS:
        print(f"\nResponses to: {' / '.join(turns)}")
        hits = model.rank(turns, [*_CANDIDATES, turns[-1]], return_documents=True)
        print_table(["score", "response"], ([f"{h['score']:.2f}", h["text"]] for h in hits))

    counts = phsic.StreamingPMI(min_count=3, counter="exact")
    counts.update_documents([text for pair in pairs for text in pair], window=1)
    print("\nStreaming PMI: the neighbouring words that go together most in the same sample.\n")
    best = counts.best_pairs(10)
    print_table(["pair", "pmi", "count"], ([f"{x} {y}", f"{pmi:.2f}", n] for x, y, pmi, n in best))
    print("\nNext, try your own conversations, or this sample:")
    print(f"  phsic fit {phsic.sample_path()} --measure reranker -o chat.phsic")


def _encoder() -> "phsic.Encoder":
    from phsic_kernels.encoders.sentence import default_encoder

    encoder = default_encoder()
    say(f"loading {encoder.name}, which is a download of 90 MB the first time")
    try:
        encoder("Ready?")
    except OSError:
        say("the model cannot be downloaded (no network?): using the hashed encoder instead")
        return phsic.HashedNgrams()
    return encoder
