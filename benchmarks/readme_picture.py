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
    ax.set(xlim=(-0.2, 1.15), ylim=(len(REPLIES) - 0.5, -0.5), xlabel="score")
    ax.set_title("\n".join(f"“{turn}”" for turn in CONTEXT), loc="left")
    ax.legend(loc="lower right", frameon=False)


def draw_crawl(ax):
    rows = [line.split("\t") for line in read_lines("parallel/paracrawl.en-de.tsv.gz")[1:]]
    xs, ys, labels, _ = map(list, zip(*rows, strict=True))
    scores = filter_pairs(xs, ys, translations=True).scores.nan_to_num().numpy()
    good, bad = np.isin(labels, ["V", "F"]), np.isin(labels, ["A", "L"])
    order = np.argsort(scores, kind="stable")
    tenths = np.array_split(order[(good | bad)[order]], 10)
    drawn = ax.bar(range(1, 11), [100 * bad[tenth].mean() for tenth in tenths], color=RED)
    ax.bar_label(drawn, fmt="{:.0f}", padding=2)
    ax.set(xticks=range(1, 11), ylim=(0, 100), ylabel="% bad, by people's labels")
    ax.set_xlabel("tenths of the pairs, from lowest score to highest")
    title = f"{(good | bad).sum():,} crawled English-German pairs,\nsorted by the filter"
    ax.set_title(title, loc="left")


def picture(device):
    figure, axes = plt.subplots(1, 2, figsize=(11, 3.6), layout="constrained")
    draw_replies(axes[0], device)
    draw_crawl(axes[1])
    for ax in axes:
        ax.spines[["top", "right"]].set_visible(False)
    figure.savefig(ROOT / "docs" / "img" / "readme.png", dpi=110)


if __name__ == "__main__":
    run_parts(picture)
