"""The charts are run by Vega itself, with their controls set, and their text is read back."""

import json
import re
import shutil
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
import vl_convert

import phsic_torch as ph
from phsic_torch.plots.explorer import pairs, parts, words
from phsic_torch.tables.associations import Association
from tests.run_cli import run_cli

ODD = ["</script><b>", "(*[\\", "__proto__", "a.b['c']", '"+alert(1)+"', "战争"]
XS, YS = map(list, zip(*ph.read_pairs(ph.sample_path()), strict=True))


def drawn(spec, **controls):
    """Every text on the chart."""
    given = [
        p | {"value": controls[p["name"]]} if p["name"] in controls else p for p in spec["params"]
    ]
    svg = ElementTree.fromstring(vl_convert.vegalite_to_svg(spec | {"params": given}))
    return ["".join(node.itertext()) for node in svg.iterfind(".//{*}text")]


def rows_with(spec, field):
    tables = [json.loads(table) for table in spec["datasets"].values()]
    return next(rows for rows in tables if field in rows[0])


def notes(spec):
    return " ".join(spec["title"]["subtitle"])


def spec_of(*given):
    spec = ph.explore(*given).to_dict(validate=False)
    assert "</" not in json.dumps(spec)  # which is how Altair writes it into a script
    return spec


def counted(**settings):
    rng = np.random.default_rng(0)
    names = np.array([*ODD, "war", "War", "warm", *(f"w{n}" for n in range(25))], object)
    xs, ys = names[(rng.random((2, 6000)) ** 2 * len(names)).astype(int)].tolist()
    return ph.StreamingPMI(12, 2, **settings).update(xs, ys)


@pytest.fixture(scope="module")
def model():
    return ph.PHSIC(ph.HashedNgrams(64)).fit(XS, YS)


def test_each_word_holds_its_list_by_every_measure(device):
    counts = counted(measure="npmi", device=device)
    spec = spec_of(counts)
    measures = next(p for p in spec["params"] if p["name"] == "measure")["bind"]["labels"]
    assert measures[:3] == ["npmi", "pmi", "log-dice"]
    rows = rows_with(spec, "word")
    assert len(rows) == 34 and "Cut" not in notes(spec)
    for at, measure in enumerate(measures):
        counts.relist(measure=measure)
        for row in rows[::5]:
            held = dict(zip(row["ys"], zip(row[f"m{at}"], row["count"], strict=True), strict=True))
            for each in counts.top(row["word"]):
                signed = -each.count if each.avoids else each.count
                assert held[each.y] == pytest.approx((each.score, signed), rel=1e-3)


def test_a_search_takes_text_as_text_and_the_same_word_first():
    counts = counted()
    spec = spec_of(counts)
    for typed, word in [("(*[", ODD[1]), ("War", "War"), ("__proto__", "__proto__")]:
        texts = drawn(spec, pick=[{"word": typed}], measure=2)
        best = counts.relist(measure="t-score").top(word)
        assert word in texts
        assert sorted(t for t in texts if t.endswith("×")) == sorted(f"{b.count}×" for b in best)
    assert "No list for it" not in texts
    assert "No list for it" in drawn(spec, pick=[{"word": ".*"}])


def test_a_large_count_is_cut_to_its_frequent_words_and_says_so(monkeypatch):
    monkeypatch.setattr(words, "MOST_BYTES", 6000)
    counts = counted()
    spec = spec_of(counts)
    kept = {row["word"] for row in rows_with(spec, "word")}
    assert kept == {row.word for row in counts.frequencies()[: len(kept)]}
    assert len(json.dumps(spec["datasets"])) < 6100
    assert f"the {len(kept)} most frequent of 34 words" in notes(spec)


def test_a_sketch_offers_only_the_measure_that_chose_its_candidates():
    spec = spec_of(counted(counter="count-min", memory="1MB"))
    assert [p["bind"]["labels"] for p in spec["params"] if p["name"] == "measure"] == [["pmi"]]


def test_a_dragged_cut_keeps_what_that_threshold_would(model):
    xs, ys = [*XS, "Are you there now?", ""], [*YS, "Are you there now?", "Blank."]
    with pytest.warns(UserWarning, match="blank"):
        result = ph.filter_pairs(xs, ys, model=model, keep=0.5)
    spec, scores = spec_of(result), result.scores.numpy()
    sound = np.array([reason in (None, "low score") for reason in result.reasons])
    steps = rows_with(spec, "step")
    assert [s["kept"] for s in steps] == [(scores[sound] >= s["cut"]).sum() for s in steps]
    assert any(f"keeps {int(result.kept.sum())} of 204 pairs" in text for text in drawn(spec))

    texts, step = drawn(spec, drag=[{"step": 20}]), steps[20]
    assert any(f"keeps {step['kept']} of 204" in text for text in texts)
    ranked = np.flatnonzero(sound)[np.argsort(-scores[sound])]
    assert set(texts) & set(YS) == {ys[row] for row in ranked[step["kept"] - 5 : step["kept"] + 5]}
    assert texts.count("kept") == texts.count("low score") == 5
    assert {"echo", "Are you there now?"} <= set(drawn(spec, group=1))


@pytest.mark.parametrize("keep", [0, 1])
def test_a_cut_that_keeps_all_or_none_is_shown_as_that(model, keep):
    spec = spec_of(ph.filter_pairs(XS, YS, model=model, keep=keep))
    assert any(f"keeps {202 * keep} of 202" in text for text in drawn(spec))


def test_related_columns_sit_together_and_the_insignificant_are_hidden():
    found = [
        Association(ODD[a], ODD[b], *((0.75, 0, 0.01) if a % 2 == b % 2 else (0.25, 0, 0.2)), 9)
        for a in range(6)
        for b in range(a)
    ]
    spec = spec_of(found)
    assert [ODD.index(row["name"]) % 2 for row in rows_with(spec, "name")] in (
        [0, 0, 0, 1, 1, 1],
        [1, 1, 1, 0, 0, 0],
    )
    texts = drawn(spec)
    assert set(ODD) <= set(texts) and (texts.count(".75"), texts.count(".25")) == (12, 0)
    assert drawn(spec, level=1).count(".25") == 18
    one_target = rows_with(spec_of([row for row in found if row.y == ODD[0]]), "down")
    assert [(cell["down"], cell["across"]) for cell in one_target] == [(n, 0) for n in range(5)]


def test_pairs_are_listed_worst_first_and_can_be_searched_and_read(model):
    ys = [f"{y} {ODD[1]}" if row % 50 == 0 else y for row, y in enumerate(YS)]
    spec, order = spec_of(model, XS, ys), model.score(XS, ys).argsort().tolist()
    assert [text for text in drawn(spec, skip=3) if text in ys] == [ys[r] for r in order[3:13]]
    texts = drawn(spec, search=ODD[1], pointed=[{"row": 7}])
    assert {ys[row] for row in range(0, 202, 50)} <= set(texts) and "5 of 5" in texts
    assert any(text.startswith("Row 7,") for text in texts)


def test_similar_pairs_lie_together(device):
    rng = np.random.default_rng(0)
    groups = np.arange(120) % 4
    xs, ys = np.eye(4)[groups] + rng.normal(0, 0.1, (2, 120, 4))
    points = rows_with(spec_of(ph.PHSIC(device=device).fit(xs, ys), xs, ys), "left")
    places = np.array([[point["left"], point["up"]] for point in points])
    nearest = np.linalg.norm(places[:, None] - places, axis=2).argsort(axis=1)[:, 1]
    of_points = groups[[point["row"] for point in points]]
    assert (of_points[nearest] == of_points).all()


@pytest.mark.parametrize("xs", [XS[:1], XS[:1] * 20, XS[:6]])
def test_few_or_equal_pairs_have_places_under_a_model_with_no_vectors(xs):
    class ByLength:
        def score(self, pairs):
            return torch.tensor([len(x) / 9 for x in xs])

    points = rows_with(spec_of(ByLength(), xs, xs), "left")
    assert sorted(point["row"] for point in points) == list(range(len(xs)))
    assert np.isfinite([[point["left"], point["up"]] for point in points]).all()


def test_many_long_pairs_are_sampled_and_cut_and_say_so(model, monkeypatch):
    monkeypatch.setattr(parts, "MOST_BYTES", 40_000)
    monkeypatch.setattr(pairs, "_MOST_PAIRS", 50)
    monkeypatch.setattr(pairs, "_WORST", 20)
    ys = [y + "长" * 400 for y in YS]
    spec = spec_of(model, zip(XS, ys, strict=True))
    rows = [point["row"] for point in rows_with(spec, "left")]
    assert len(set(rows)) == 50 and rows[:20] == model.score(XS, ys).argsort()[:20].tolist()
    assert len(json.dumps(spec["datasets"])) < 40_200
    assert "A sample of 202 pairs" in notes(spec) and "Long texts are cut" in notes(spec)


def test_what_cannot_be_explored_is_refused(model):
    for given, error, message in [
        ([model], TypeError, "needs pairs"),
        ([{"a": [1]}], TypeError, "Got dict"),
        ([counted(), XS], TypeError, "go with a scorer"),
        ([ph.StreamingPMI().update("a", "b")], ValueError, "min_count"),
    ]:
        with pytest.raises(error, match=message):
            ph.explore(*given)


def test_the_command_writes_each_chart_as_one_file(model, tmp_path, write):
    page, counts, saved = tmp_path / "page.html", tmp_path / "counts", tmp_path / "model.phsic"
    ph.save(counted(), counts)
    ph.save(model, saved)
    table = write("table.csv", "a,b\n" + "".join(f"{n % 3},{n % 6}\n" for n in range(60)))
    for arguments, title in [
        ([counts], "Words and their associates"),
        ([table], "Which columns go together"),
        ([ph.sample_path(), "--model", saved], "A map of the pairs"),
        ([ph.sample_path(), "--model", saved, "--filter"], "Where to cut"),
    ]:
        assert run_cli("explore", *arguments, "-o", page).code == 0
        html = page.read_text(encoding="utf-8")
        assert title in html and html.count("</script>") == 2
        assert not re.search(r"<(script|link)[^>]* (src|href)=", html)
    for arguments, message in [
        ([ph.sample_path(), "-o", page], "need --model or --filter"),
        ([saved, "-o", page], "not a count"),
        ([table, "-o", table], "table.csv"),
    ]:
        result = run_cli("explore", *arguments)
        assert result.code == 1 and message in result.err
    assert page.read_text(encoding="utf-8") == html


def test_in_a_browser_words_are_clicked_and_the_cut_is_dragged(model, tmp_path):
    playwright = pytest.importorskip("playwright.sync_api", reason="playwright is not installed")
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not installed")
    counts = ph.StreamingPMI(min_count=1).update(ODD, [*ODD[1:], ODD[0]])
    ph.explore(counts).save(tmp_path / "words.html", inline=True)
    result = ph.filter_pairs(XS, YS, model=model, keep=0.5)
    ph.explore(result).save(tmp_path / "cut.html", inline=True)
    with playwright.sync_playwright() as driver:
        page = driver.chromium.launch(executable_path=chromium).new_page(offline=True)
        page.goto((tmp_path / "words.html").as_uri())
        page.get_by_role("searchbox").fill("战")
        for word in ODD[:2]:
            page.get_by_text(word, exact=True).first.click()
            playwright.expect(page.get_by_role("searchbox")).to_have_value(word)
        page.goto((tmp_path / "cut.html").as_uri())
        start = page.get_by_text("keeps 101 of 202").bounding_box()
        page.mouse.move(start["x"] + 200, start["y"] + 150)
        page.mouse.down()
        page.mouse.move(start["x"] + 1, start["y"] + 150, steps=3)
        playwright.expect(page.get_by_text("keeps 202 of 202")).to_be_visible()
