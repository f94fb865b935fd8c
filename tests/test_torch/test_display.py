"""Plots, notebook tables and pandas."""

import io
import sys

import matplotlib.pyplot as plt
import numpy as np
import pytest

import phsic_torch as p
from tests.oracles import assert_close, topic_texts

XS, YS = topic_texts(80)
HOSTILE = "<script>$\\frac{x^$\x1b[31m\n"


@pytest.fixture(autouse=True)
def no_window():
    plt.switch_backend("agg")
    yield
    plt.close("all")


@pytest.fixture(params=[p.PHSIC, p.KernelPMI])
def model(request):
    return request.param(p.HashedNgrams(64)).fit(XS, YS)


@pytest.fixture
def counts():
    pmi = p.StreamingPMI(min_count=1, counter="exact")
    return pmi.update(["a", "a", "a", "b", "b"], [HOSTILE, "c", "d", "c", "c"])


def drawn(ax):
    ax.figure.savefig(io.BytesIO(), format="png")  # broken TeX would fail here
    return ax


def test_the_heat_map_holds_the_scores_and_shows_text_as_text(model):
    ax = plt.subplots()[1]
    assert drawn(p.plot_heatmap(model, [HOSTILE, "long " * 99], YS[:3], ax=ax)) is ax
    assert_close(
        ax.images[0].get_array(), model.score_matrix([HOSTILE, "long " * 99], YS[:3]), 1e-6
    )
    first, second = (tick.get_text() for tick in ax.get_yticklabels())
    assert first == "<script>$\\frac{x^$\\x1b[31m\\n" and len(second) <= 40


def test_the_spectrum_is_that_of_the_covariance():
    encode = p.HashedNgrams(64)
    fx, fy = (side - side.mean(axis=0) for side in (encode(XS).numpy(), encode(YS).numpy()))
    left, values, right = np.linalg.svd(fx.T @ fy / 80)
    for side, texts, places in [("x", XS, fx @ left[:, 0]), ("y", YS, fy @ right[0])]:
        ax = drawn(p.plot_spectrum(p.PHSIC(encode).fit(XS, YS), texts, side=side, count=3))
        assert [bar.get_width() for bar in ax.patches] == pytest.approx(values[:3], rel=1e-4)
        ends = {line[2:] for line in ax.get_yticklabels()[0].get_text().split("\n")}
        assert ends == {texts[places.argmax()], texts[places.argmin()]}


def test_the_spectrum_falls(model):
    widths = [bar.get_width() for bar in drawn(p.plot_spectrum(model, [HOSTILE, *XS])).patches]
    assert widths == sorted(widths, reverse=True) and 0 < widths[-1] < widths[0] < 1


def test_the_separation_marks_the_cut():
    ax = drawn(p.plot_separation([1.0, 2.0, np.nan], [-1.0, 0.0, 0.5, 1.5], cut=1))
    assert list(ax.lines[0].get_xdata()) == [1, 1]
    assert "25% of shuffled pairs pass" in ax.get_legend().get_texts()[-1].get_text()


def test_associates_and_network(counts):
    ax = drawn(p.plot_associates(counts, "a"))
    assert [bar.get_width() for bar in ax.patches] == [row.score for row in counts.top("a")]
    assert min(bar.get_width() for bar in ax.patches) < 0
    network = drawn(p.plot_network(counts))
    assert (len(network.lines), len(network.texts)) == (4, 5)


def test_results_display_as_escaped_tables_and_convert_to_pandas(model, counts):
    xs = [HOSTILE, *XS[1:]]
    results = {
        "text": model.rank("hi", [HOSTILE], return_documents=True),
        "corpus_id": model.index([HOSTILE]).search("hi")[0],
        "count": counts.top("a"),
        "term": model.explain(HOSTILE, YS[0], xs, YS, top_k=80),
        "kept": p.filter_pairs(xs[:3], YS[:3], keep=0.5, model=model),
    }
    for column, result in results.items():
        assert column in result.to_pandas().columns
        assert "&lt;script&gt;" in result._repr_html_() and "<script>" not in result._repr_html_()
    assert ">80<" in model._repr_html_()


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[plot\]"'):
        p.plot_separation([1.0], [0.0])
