"""The README's picture: a Reranker fitted on real chat, and the filter on a real crawl."""

import matplotlib.pyplot as plt
import numpy as np
from torch.nn.functional import cosine_similarity

from benchmarks.common import DATA, ROOT, read_lines, run_parts
from benchmarks.dialogue import cached_encoder
from phsic_torch import Reranker, filter_pairs, read_conversations

TRAINING_TURNS = 10_000
BLUE, RED, GREY = "#2166ac", "#d6604d", "#aaaaaa"
# Model-written, and not among the training turns.
CONTEXT = ["I finally saw Titanic last night.", "Oh nice, what did you think of it?"]
REPLIES = [
    "I loved it, but the ending made me cry.",
    "So what did you think of it?",
    "I saw Titanic last night.",
    "The Patriots need a better defense.",
]


def draw_replies(ax, device):
    pairs = list(read_conversations(DATA / "conversations/selfdialogue.train.jsonl.gz"))
    encoder = cached_encoder()
    model = Reranker(encoder, device).fit(pairs[:TRAINING_TURNS])
    bars = [
        ("Reranker's probability", BLUE, model.score([CONTEXT], REPLIES)),
        (
            "cosine with the last turn",
            GREY,
            cosine_similarity(*map(encoder, (CONTEXT[1:], REPLIES))),
        ),
    ]
    rows = np.arange(len(REPLIES))
    for shift, (name, colour, scores) in zip((-0.19, 0.19), bars, strict=True):
        drawn = ax.barh(rows + shift, scores.tolist(), 0.36, color=colour, label=name)
        ax.bar_label(drawn, fmt="{:z.2f}", padding=3)
    ax.set_yticks(rows, REPLIES)
    ax.set(xlim=(-0.1, 1.1), ylim=(len(REPLIES) - 0.5, -0.5), xlabel="score")
    ax.set_title("\n".join(f"“{turn}”" for turn in CONTEXT), loc="left")
    ax.legend(loc="lower right", frameon=False)


def draw_crawl(ax):
    rows = [line.split("\t") for line in read_lines("parallel/paracrawl.en-de.tsv.gz")[1:]]
    xs, ys, labels, _ = map(list, zip(*rows, strict=True))
    scores = filter_pairs(xs, ys, translations=True).scores.nan_to_num().numpy()
    groups = [("good", ["V", "F"], BLUE), ("misaligned or wrong language", ["A", "L"], RED)]
    for name, marks, colour in groups:
        chosen = scores[np.isin(labels, marks)]
        shares = np.full(len(chosen), 100 / len(chosen))
        label = f"{name} ({len(chosen):,})"
        ax.hist(chosen, np.linspace(0, 1, 11), weights=shares, color=colour, alpha=0.6, label=label)
    ax.set(xlabel="the filter's score", ylabel="% of the group")
    ax.set_title("Crawled English-German pairs,\nby the label that people gave them", loc="left")
    ax.legend(loc="upper left", frameon=False)


def picture(device):
    figure, axes = plt.subplots(1, 2, figsize=(11, 3.6), layout="constrained")
    draw_replies(axes[0], device)
    draw_crawl(axes[1])
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "img" / "readme.png", dpi=110)


if __name__ == "__main__":
    run_parts(picture)
