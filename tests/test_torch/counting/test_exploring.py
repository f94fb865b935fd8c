import itertools
import math
import pickle
import random

import matplotlib.pyplot as plt
import pytest
from gensim.corpora import Dictionary
from gensim.models import CoherenceModel

from phsic_torch import StreamingPMI, plot_associates, plot_comparison, plot_network
from tests.run_cli import run_cli
from tests.test_streaming import oracle

DOCUMENTS = oracle.zipf_documents(150)
AVOIDING = ["a", "a", "b", "b"], ["p", "q", "p", "q"], [90, 10, 10, 90]


@pytest.fixture(autouse=True)
def close_figures():
    yield
    plt.close("all")


@pytest.mark.parametrize("window", [None, 2])
def test_frequencies_and_matrices_are_the_true_ones(device, window):
    model = StreamingPMI(device=device).update_documents(DOCUMENTS, window)
    counts = oracle.pair_counts(DOCUMENTS, window)
    (left, right), rows = oracle.marginals(counts), model.frequencies()
    assert set(rows) == {(word, left[word], right[word]) for word in itertools.chain(*DOCUMENTS)}
    assert all(one.count >= two.count for one, two in itertools.pairwise(rows))

    def cells(*arguments, **options):
        matrix, words = model.to_sparse(*arguments, **options)
        return {(words[x], words[y]): value for (x, y), value in matrix.todok().items()}

    pmi = oracle.pmi_table(counts)
    assert cells("count") == +counts
    assert cells() == pytest.approx({pair: bits for pair, bits in pmi.items() if bits})
    positive = {pair: bits for pair, bits in pmi.items() if bits > 0 and counts[pair] >= 3}
    assert cells("ppmi", min_count=3) == pytest.approx(positive)


def test_an_empty_count_has_an_empty_matrix():
    assert StreamingPMI().to_sparse()[0].shape == (0, 0) and StreamingPMI().frequencies() == []


@pytest.mark.parametrize("window", [None, 1])
def test_coherence_is_gensims_where_windows_and_pairs_are_as_many(window):
    """A text of two words is two ordered pairs, so one text of a lone word goes with each."""
    draw, topic = random.Random(0), ["a", "b", "c"]
    texts = [draw.sample(draw.choice(["abc", "abcdef", "def"]), 2) for _ in range(300)]
    texts += [["lone"]] * len(texts)
    theirs = CoherenceModel(
        topics=[topic], texts=texts, dictionary=Dictionary(texts), coherence="c_npmi", processes=1
    )
    model = StreamingPMI().update_documents(texts, window)
    assert model.coherence(topic) == pytest.approx(theirs.get_coherence(), abs=1e-6)
    assert model.coherence(topic) > 0 > model.coherence(["a", "d", "lone"])
    for words, message in ((["a", "z"], "not counted: 'z'"), (["a", "a"], "different words")):
        with pytest.raises(ValueError, match=message):
            model.coherence(words)


def test_a_comparison_runs_from_one_counts_words_to_the_others():
    first, second = StreamingPMI(2, 1), StreamingPMI(2, 1)
    first.update(["x"] * 3 + ["z"] * 2, ["old", "both", "late", "both", "late"], [2, 3, 1, 1, 8])
    second.update(["x"] * 3 + ["z"] * 2, ["late", "new", "both", "both", "q"], [4, 2, 1, 7, 3])
    rows = first.compare(second, "x")
    assert [(row.y, *row[3:]) for row in rows] == [
        ("old", 2, 0),
        ("both", 3, 1),
        ("late", 1, 4),
        ("new", 0, 2),
    ]
    assert rows[1][1:3] == (first.pmi("x", "both"), second.pmi("x", "both"))
    assert math.isnan(rows[0].other_score) and first.compare(second, "unknown") == []
    ax = plot_comparison(first, second, "x", names=("then", "$now$"))
    assert [text.get_text() for text in ax.get_legend().get_texts()] == ["then", "$now$"]
    assert ax.patches[1].get_width() == rows[1].score
    with pytest.raises(ValueError, match="different measures"):
        first.compare(second.relist(measure="npmi"), "x")


def test_words_are_looked_up_as_for_a_list():
    model = StreamingPMI(min_count=1).update_documents(["U.S. troops", "wet rain"])
    assert [row.y for row in model.compare(model, "U.S")] == ["troops"]
    assert model.coherence(["U.S", "troops"]) == 1


def test_lists_by_log_likelihood_show_avoidance(write):
    model = StreamingPMI(measure="log-likelihood").update(*AVOIDING)
    for rows in (model.lists(), pickle.loads(pickle.dumps(model.best_pairs()))):
        assert {row[:2] for row in rows if row.avoids} == {("a", "q"), ("b", "p")}
    shunned = next(row for row in model.top("a") if row.avoids)
    assert repr(shunned) == f"Associate(y='q', score={shunned.score}, count=10, avoids=True)"
    assert len(shunned) == 3 and len(plot_associates(model, "a").get_legend().get_texts()) == 2
    assert model.score("a", "q", "signed-log-likelihood") == -shunned.score < 0

    path = write("p.tsv", "x\ty\tn\n" + "".join(map("{}\t{}\t{}\n".format, *AVOIDING)))
    command = "pmi", path, "--pairs", "--weight", "n", "--measure", "log-likelihood"
    plain, marked = run_cli(*command), run_cli(*command, "--direction")
    assert plain.out.startswith("x\ty\tlog-likelihood\tcount\n") and "2 of these rows" in plain.err
    assert marked.out.count("\t10\tavoids\n") == marked.out.count("\t90\tattracts\n") == 2


def test_a_network_grows_outwards_from_the_given_words():
    model = StreamingPMI(min_count=1, lowercase=True).update_documents(["a b c d", "p q", "y z"], 1)

    def drawn(*arguments, **options):
        return "".join(
            sorted(t.get_text() for t in plot_network(model, *arguments, **options).texts)
        )

    assert [drawn(words="A", depth=depth) for depth in (1, 2, 3)] == ["ab", "abc", "abcd"]
    assert drawn(words=["a", "p"]) == "abcpq" and drawn(1, words="a") == "ab"
    ax = plot_network(model, words="a")
    assert ax.get_title() == "around a" and "given" in str(list(ax.get_legend().texts))
    with pytest.raises(ValueError, match="'nothing' has no associates"):
        plot_network(model, words=["a", "nothing"])
