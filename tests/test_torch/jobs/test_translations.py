import gzip
import unicodedata
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

from phsic_torch import (
    PHSIC,
    HashedNgrams,
    InputError,
    KernelPMI,
    filter_pairs,
    load,
    read_pairs,
    sample_path,
    save,
)
from phsic_torch.judging.translations.languages import _evidence
from phsic_torch.judging.translations.lexicon import Lexicon, Origin
from phsic_torch.judging.translations.slips import garbled, numbers_changed
from phsic_torch.judging.translations.wording import Wording
from tests.oracles import assert_close
from tests.run_cli import run_cli

SAMPLE = sample_path().with_name("translations.tsv")
FIXTURE = Path(__file__).parents[2] / "fixtures" / "translations.v1.phsic"
NARROW = KernelPMI(HashedNgrams(32))
THAI_DIGITS = str.maketrans("0123456789", "๐๑๒๓๔๕๖๗๘๙")


def corpus(count, seed):
    """Latin words against Thai letters with no spaces and Thai digits, and a third language."""
    random = np.random.default_rng(0)
    alphabets = "abcdefghiklmnop", "กขคงจฉชซญดตถทนบปผพฟมยรลวสหอ", "αβγδεζηθικλμνξ"
    words = [["".join(random.choice(list(a), 5)) for _ in range(150)] for a in alphabets]
    random, rows = np.random.default_rng(seed), []
    for _ in range(count):
        ids, number = random.choice(150, random.integers(6, 13)), str(random.integers(1, 999))
        x, y, z = ([language[i] for i in ids] for language in words)
        y = "".join(y) + " " + number.translate(THAI_DIGITS)
        rows.append([" ".join([*x, number]), y, " ".join([*z, number])])
    return [list(column) for column in zip(*rows, strict=True)]


def noisy(count, seed):
    """Ten pairs of each fault come first."""
    xs, ys, others = corpus(count, seed)
    for row in range(10):
        ys[row] = xs[row]
        ys[row + 10] = others[row + 10]
        xs[row + 20] += "0"
        ys[row + 30] = ys[count - 1 - row].split()[0]
        ys[row + 40] = ys[row + 40][:12]
    return xs, ys


@pytest.fixture(scope="module")
def result():
    xs, ys = noisy(600, 1)
    return filter_pairs(iter([*xs, " "]), iter([*ys, "ก"]), translations=True, model=NARROW)


def test_each_fault_is_rejected_with_its_reason(result):
    reasons = ["copy", "other language", "numbers differ"]
    assert result.reasons[:30] == [reason for reason in reasons for _ in range(10)]
    assert set(result.reasons[30:40]) == {"low score", "length"}
    assert result.reasons[40:50] == ["length"] * 10
    assert result.reasons[-1] == "unscorable" and result.scores[-1].isnan()
    assert result.kept[50:600].float().mean() > 0.97
    assert result.bad_share == pytest.approx(50 / 600, abs=0.03)
    assert result.scores[:20].max() < 0.02 < 0.9 < result.scores[50:600].median() <= 1
    named = Counter((reason or "kept").replace(" ", "_") for reason in result.reasons)
    assert Counter(result.counts) == named
    assert result.to_pandas()["reason"][0] == "copy"
    assert (result.mismatched >= result.cut).float().mean() < 0.02


def test_a_saved_model_scores_alike_and_cleans_another_corpus(result, tmp_path):
    save(result.model, tmp_path / "model")
    model = load(tmp_path / "model")
    assert_close(model.score(*noisy(600, 1)), result.scores[:600], 1e-5)
    other = filter_pairs(*noisy(150, 2), model=model)
    assert not other.kept[:50].any() and other.kept[50:].float().mean() > 0.9


def test_a_score_does_not_depend_on_the_other_rows(result):
    xs, ys = noisy(60, 3)
    xs[:6], ys[:6] = ["", "1", "?", "a" * 9000, "\ud800", "٣ 一"], ["", "2", "!", "b", "\0", "3"]
    alone = torch.cat([result.model.score(x, y) for x, y in zip(xs[:20], ys[:20], strict=True)])
    assert alone[0].isnan() and len(result.model.score([], [])) == 0
    assert_close(result.model.score(xs, ys)[1:20], alone[1:], 1e-4)


def test_accents_saved_as_separate_characters_change_no_score():
    xs, ys = corpus(60, 4)[:2]
    xs = [x.replace("a", "ä").replace("e", "한") for x in xs]
    apart = [unicodedata.normalize("NFD", x) for x in xs]
    assert apart != xs
    usual, decomposed = (
        filter_pairs(side, ys, translations=True, model=NARROW) for side in (xs, apart)
    )
    assert_close(decomposed.scores, usual.scores, 1e-5)
    assert_close(usual.model.score(apart, ys), usual.scores, 1e-5)


def test_a_share_drops_faults_first_and_no_threshold_keeps_them(result):
    pairs, model = noisy(600, 1), result.model
    by_share = filter_pairs(*pairs, keep=0.95, model=model)
    assert by_share.kept.tolist() == [False] * 30 + [True] * 570 and by_share.bad_share is None
    by_score = filter_pairs(*pairs, threshold=0, model=model)
    assert torch.equal(by_score.kept, by_share.kept)


@pytest.mark.parametrize(
    ("one", "other", "same"),
    [
        ("1,200 or 06", "6 oder 1200", True),
        ("12 000.50", "12.000,50", True),
        ("in 2024", "٢٠٢٤", True),
        ("２０ at 9.00", "9 २०", True),
        ("9.9", "19.9", False),
        ("1, 200", "1200", False),
    ],
)
def test_numbers_are_the_same_however_they_are_written(one, other, same):
    assert np.array_equal(Wording([one]).numbers.keys, Wording([other]).numbers.keys) == same


@pytest.mark.parametrize(
    ("x", "y", "changed"),
    [
        ("14 people", "41 Menschen", True),
        ("It costs 750 euros", "Es kostet 75 Euro", True),
        ("in 1994, at 3", "1995 um 3", True),
        ("14 people", "vierzehn Menschen", False),
        ("at 3 pm", "um 15:00 Uhr", False),
        ("1.5 million", "150万", False),
        ("in the 1990s", "in den 90ern", False),
        ("60 miles", "97 Kilometer", False),
        ("60 metres", "97 Meter", True),
    ],
)
def test_a_number_is_changed_unless_it_is_only_written_another_way(x, y, changed):
    assert numbers_changed([x], [y], Wording([x]), Wording([y])).tolist() == [changed]


def test_misread_encodings_are_garbled_and_accents_are_not():
    sound = [
        "Der Präsident",
        "NÃO É",
        "à Âge",
        "Привет, мир",
        "Příliš žluťoučký",
        "Wer? ich",
        "«É»",
    ]
    misread = [
        text.encode().decode(codec, "ignore")
        for text in ("Der Präsident", "Привет, мир")
        for codec in ("cp1252", "latin-1", "cp1251")
    ]
    texts = [*sound, *misread, "Pr\ufffdsident", "Der Pr?sident kam"]
    assert garbled(["x"] * len(texts), texts).tolist() == [text not in sound for text in texts]


def test_the_batched_identifier_agrees_with_py3langid():
    from py3langid.langid import MODEL_FILE, LanguageIdentifier

    peer = LanguageIdentifier.from_model_file(MODEL_FILE)
    texts = [
        "the train is late today",
        "der zug ist spät",
        "поезд сегодня опаздывает",
        "火车晚点了",
    ]
    found = [peer.nb_classes[at] for at in _evidence(texts, [""] * 4)[0].argmax(axis=1)]
    assert found == [peer.classify(text)[0] for text in texts] == ["en", "de", "ru", "zh"]


def test_swapped_columns_and_copies_go_at_any_share():
    pairs = list(read_pairs(SAMPLE))
    swapped, copies = (
        [(y, x) for x, y in pairs],
        [(f"{x} {n}",) * 2 for x, _ in pairs for n in "123"],
    )
    result = filter_pairs(pairs + swapped[:45] + copies, translations=True, model=NARROW)
    assert result.model.languages == ("en", "de") and result.kept[:110].float().mean() > 0.85
    assert result.reasons[110:] == ["other language"] * 45 + ["copy"] * 330
    named = filter_pairs(pairs + swapped[:45], languages=("de", "en"), keep=0.25, model=NARROW)
    assert named.kept[110:].sum() == 39
    with pytest.raises(InputError, match=r"no pair is in en and ja\. Most look like en and de"):
        filter_pairs(pairs, languages="en,ja")


def test_templates_stay_unless_near_duplicates_are_to_go():
    pages = [(f"Show page {n} of 9", f"Seite {n} von 9 anzeigen") for n in range(1, 9)]
    pairs = [*read_pairs(SAMPLE), *pages]
    result = filter_pairs(pairs, translations=True, model=NARROW, drop_duplicates=True)
    assert result.kept[110:].all()
    near = filter_pairs(pairs, model=result.model, drop_duplicates="near")
    assert Counter(near.reasons[110:]) == {None: 1, "duplicate": 7}
    assert near.reasons[:110] == result.reasons[:110]


def test_rows_that_are_off_by_one_are_refused():
    xs, ys, _ = corpus(100, 5)
    with pytest.raises(InputError, match="the y 1 row up"):
        filter_pairs(xs[:-1], ys[1:], translations=True, model=NARROW)


def test_partners_are_dice_coefficients_without_the_pair_itself():
    random = np.random.default_rng(0)
    xs, ys = ([set(random.choice(list(s), 3)) for _ in range(40)] for s in ("abcdefg", "stuvwxyz"))
    sides = Wording([" ".join(x) for x in xs]), Wording([" ".join(y) for y in ys])
    source = Origin(sides, np.arange(40) < 30)
    strengths = Lexicon.fit([source]).partners(sides, [source])[0][1]

    def dice(a, b, row):
        if sum(a in x and b in y for x, y in zip(xs[:30], ys[:30], strict=True)) < 2:
            return 0
        others = [(a in xs[i], b in ys[i]) for i in range(30) if i != row]
        return 2 * sum(map(all, others)) / (np.sum(others) + 2)

    for row in range(40):
        expected = sorted(max(dice(a, b, row) for b in ys[row]) for a in xs[row])
        assert sorted(strengths[sides[0].stems.rows == row]) == pytest.approx(expected)


def test_an_encoder_adds_what_only_it_knows(tmp_path):
    xs, ys = map(list, zip(*read_pairs(SAMPLE), strict=True))
    rows = {text: row for side in (xs, ys) for row, text in enumerate(side)}

    def meaning(texts):
        return np.eye(111)[[rows.get(text, 110) for text in texts]]

    ys[:20] = ys[1:20] + ys[:1]
    result = filter_pairs(xs, ys, translations=True, model=NARROW, encoder=meaning)
    assert roc_auc_score(np.arange(110) >= 20, result.scores) > 0.99
    save(result.model, tmp_path / "model")
    assert torch.equal(load(tmp_path / "model", encoder=meaning).score(xs, ys), result.scores)


def test_the_command_writes_reasons_and_a_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    xs, ys = noisy(200, 4)
    lines = [f"{x}\t{y}\n" for x, y in zip([*xs, xs[99]], [*ys, ys[99]], strict=True)]
    Path("in.tsv").write_text("".join(lines), encoding="utf-8")
    options = ["in.tsv", "--no-header", "--drop-duplicates"]
    first = run_cli("filter", *options, "--translations", "--reasons", "why", "--save", "model")
    reasons = Path("why").read_text().splitlines()
    assert reasons[0] == "copy" and reasons[-1] == "duplicate"
    assert first.out == "".join(a for a, b in zip(lines, reasons, strict=True) if b == "kept")
    assert "an estimated" in first.err and "rejected 10 as copy" in first.err
    assert run_cli("filter", *options, "--model", "model").out == first.out
    assert "translations" in run_cli("info", "model").out
    with mock.patch("phsic_torch.io.writers._write_places", side_effect=OSError("disk full")):
        failed = run_cli("filter", *options, "--model", "model", "--scores", "why", "-o", "kept")
    assert failed.code == 1 and Path("why").read_text().splitlines() == reasons
    assert sorted(path.name for path in Path().iterdir()) == ["in.tsv", "model", "why"]
    for misuse in (["--save", "m"], ["--translations", "--ridge", "1"]):
        refused = run_cli("filter", "in.tsv", *misuse)
        assert refused.code == 1 and "--translations" in refused.err


def test_workers_give_the_same_findings():
    distributed = pytest.importorskip("distributed")
    settings = {"n_workers": 2, "processes": False, "protocol": "tcp", "dashboard_address": None}
    with distributed.Client(**settings, set_as_default=False, host="127.0.0.1") as client:
        options = {"translations": True, "model": NARROW, "drop_duplicates": "near"}
        spread = filter_pairs(*noisy(100, 1), **options, client=client)
    alone = filter_pairs(*noisy(100, 1), **options)
    assert spread.reasons == alone.reasons
    assert_close(spread.scores, alone.scores, 1e-4)


def test_misuse():
    xs, ys, _ = corpus(30, 0)
    with pytest.raises(ValueError, match="1 distinct pairs are too few"):
        filter_pairs(["a"] * 50, ["b"] * 50, translations=True)
    with pytest.raises(TypeError, match="only texts"):
        filter_pairs(np.ones((30, 2)), ys, translations=True)
    with pytest.raises(ValueError, match="knows no translations"):
        filter_pairs(xs, ys, translations=True, model=PHSIC(HashedNgrams(8)).fit(xs, ys))
    with pytest.raises(ValueError, match="applies only"):
        filter_pairs(xs, ys, encoder="hashed")


def test_a_version_1_file_opens_whole():
    """Learnt from the packaged sample, with HashedNgrams(8). It is never regenerated."""
    xs = ["The train is late.", "The train is late.", "It costs 750 euros.", "Is this seat free?"]
    ys = ["Der Zug ist spät.", "Wir backen Brot", "Es kostet 75 Euro.", "Ist dieser Platz frei?"]
    assert_close(load(FIXTURE).score(xs, ys).logit(), [8.8555, -8.4048, 4.3192, 8.4179], 1e-3)


def test_a_file_with_languages_opens_whole():
    """Learnt from the packaged sample, with HashedNgrams(8). It is never regenerated."""
    model = load(FIXTURE.with_name("translations-languages.v1.phsic"))
    ys = ["Der Zug ist spät.", "Le train est en retard."]
    assert model.languages == ("en", "de")
    assert_close(model.score(["The train is late."] * 2, ys).logit(), [8.3392, 1.481], 1e-3)


def test_a_real_crawl(data):
    with gzip.open(data / "parallel/paracrawl.en-fi.tsv.gz", "rt", encoding="utf-8") as lines:
        xs, ys, labels, _ = zip(*(line.split("\t") for line in list(lines)[1:]), strict=True)
    scores = filter_pairs(xs, ys, translations=True).scores.numpy()
    good, bad = np.isin(labels, ["V", "F"]), np.isin(labels, ["A", "L"])
    assert roc_auc_score(good[good | bad], scores[good | bad]) > 0.88
