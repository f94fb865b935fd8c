import json

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from scipy import stats

from phsic_torch import associations
from tests.run_cli import run_cli


def by_pair(rows):
    return {(row.x, row.y): row for row in rows}


def assert_same(rows, expected):
    rows, expected = by_pair(rows), by_pair(expected)
    assert rows.keys() == expected.keys()
    for pair, row in rows.items():
        assert row[2:] == pytest.approx(expected[pair][2:], rel=1e-5, abs=1e-9)


@pytest.fixture(scope="module")
def frame():
    random = np.random.default_rng(0)
    angle, (wobble, spread, noise) = random.uniform(0, 7, 600), random.normal(size=(3, 600))
    x, side = np.cos(angle), np.where(np.sin(angle) + wobble > 0, "north", "south")
    ring = np.sin(angle) + wobble / 20
    columns = {"x": x, "ring": ring, "spread": spread * x**2, "side": side, "noise": noise}
    return pd.DataFrame(columns).round(4)


def test_any_shape_is_found_and_noise_is_not(frame, device):
    rows = associations(frame, device=device)
    assert len(rows) == 10 and rows[0][:2] == ("x", "ring") and rows[0].strength > 0.9
    assert [row.strength for row in rows] == sorted((row.strength for row in rows), reverse=True)
    found = {row[:2] for row in rows if row.q_value < 0.001}
    assert found >= {("x", "ring"), ("x", "spread"), ("ring", "side")}
    assert all(row.strength < 0.1 and row.q_value > 0.01 for row in rows if row.y == "noise")
    expected = stats.false_discovery_control([row.p_value for row in rows])
    assert [row.q_value for row in rows] == pytest.approx(expected)
    assert_same(rows, associations(frame))


def test_a_target_is_the_y_of_every_pair(frame):
    everything = {frozenset(row[:2]): row for row in associations(frame)}
    rows = associations(frame, "ring")
    assert {row[:2] for row in rows} == {(name, "ring") for name in frame if name != "ring"}
    for row in rows:
        assert row[2:4] == pytest.approx(everything[frozenset(row[:2])][2:4])


def test_categories_get_the_chi_squared_test_and_normals_their_correlation():
    a, b = np.random.default_rng(0).integers(4, size=(2, 20_000))  # more than a batch or the sample
    b[:400] = a[:400]
    x, noise = np.random.default_rng(1).normal(size=(2, 20_000))
    table = {"a": np.array(list("pqrs"))[a], "b": b, "x": np.exp(x), "y": 0.6 * x + 0.8 * noise}
    rows = by_pair(associations(pd.DataFrame(table).sort_values("x")))
    expected = stats.chi2_contingency(pd.crosstab(a, b)).pvalue
    assert rows["a", "b"].p_value == pytest.approx(expected, rel=0.05)
    assert rows["x", "y"].strength == pytest.approx(0.6, abs=0.03)
    assert rows["x", "y"].n == 20_000


@pytest.mark.parametrize("count", [40, 400])
def test_false_alarms_with_rare_categories_and_gaps(count):
    random, table = np.random.default_rng(0), {}
    for at in range(20):
        table[f"word {at}"] = [f"w{rank}" for rank in random.zipf(1.7, count)]
        table[f"number {at}"] = np.where(random.random(count) < 0.2, np.nan, random.random(count))
    p_values = np.array([row.p_value for row in associations(table)])
    assert 0.03 < (p_values < 0.05).mean() < 0.07 and (p_values < 0.001).mean() < 0.005


def test_a_pair_uses_the_rows_that_have_both():
    a, b = ["u", "v"] * 30 + ["u"] * 40, ["p", "q"] * 25 + ["p"] * 10
    table = {"a": a, "b": b + [None, "", "NA", float("nan")] * 10, "c": [None] * 60 + b[:40]}
    rows = by_pair(associations(table))
    assert rows["a", "b"][2:4] == pytest.approx(associations({"a": a[:60], "b": b})[0][2:4])
    assert rows["a", "b"].n == 60
    assert (rows["b", "c"][2:], rows["a", "c"][2:]) == ((0, 1, 1, 0), (0, 1, 1, 40))


@pytest.mark.parametrize(
    "spelt",
    [
        lambda v: f"{v * 1.25:.2f}".replace(".", ","),
        lambda v: f"$ {v:,}",
        lambda v: f"{v:,}".replace(",", "."),
        lambda v: f"{v * 1.25:+e} %".replace("-", "−"),
        lambda v: np.datetime64("2020-01-01") + v,
        lambda v: f"{np.datetime64('2020-01-01T00:00:00') + 500 * v}Z",
    ],
)
def test_numbers_and_dates_count_by_their_order_however_written(frame, spelt):
    numbers = (frame.x * 3000).astype(int).tolist()
    cells = np.array([spelt(number) for number in numbers])
    expected = associations({"x": numbers, "ring": frame.ring})
    assert_same(associations({"x": cells, "ring": frame.ring}), expected)


def test_words_among_numbers_are_gaps_unless_the_numbers_are_few():
    table = {"age": [*range(18, 37), "?"] * 5, "kids": [0, 1, 2, "3+"] * 25}
    with pytest.warns(UserWarning, match=r"count as gaps: age \(5 cells\)$"):
        assert associations(table)[0].n == 95


def test_years_are_no_serial_numbers():
    years = np.arange(1900, 2020)
    assert associations({"year": years, "output": np.exp(years / 50)})[0].p_value < 0.01


def test_ids_and_constants_are_left_out_by_name_but_not_their_neighbours():
    order = np.random.default_rng(0).permutation(9000)
    ids = {"id": order, "name": [f"n{row}" for row in order], "list": [[1]] * 9000}
    constants = {"one": [1] * 9000, "empty": [None] * 9000}
    kept = {"price": order * 7, "share": order / 9000, "rare": order == 0}
    with pytest.warns(UserWarning) as warned:
        rows = associations(ids | constants | kept)
    assert [str(w.message).split(": ")[1] for w in warned] == ["id, name, list", "one, empty"]
    assert {name for row in rows for name in row[:2]} == kept.keys()


@pytest.mark.parametrize(
    ("table", "target", "message"),
    [
        ({"a": [1, 1, 2], "b": [1, 2, 2]}, "c", "target must be one of 'a', 'b', got 'c'"),
        ({"a": [1, 1, 2], "b": [1, 2, 2], "c": [0] * 3}, "c", "the target and another column"),
        ({"a": [1, 1, 2], "b": list("xyz")}, None, r"only \['a'\] can be used"),
        ({"a": [1, 1, 2], "b": [1]}, None, "of one length"),
        ({"a": [], "b": []}, None, "no records"),
    ],
)
def test_refusals(table, target, message):
    with pytest.raises(ValueError, match=message):
        associations(table, target)


def test_every_kind_of_table_gives_the_same(frame, tmp_path):
    frame.to_csv(tmp_path / "t.csv", sep=";", decimal=",", index=False)
    frame.to_parquet(tmp_path / "t.parquet")
    tensors = dict(frame) | {"x": torch.tensor(frame.x)}
    expected = associations(frame)
    for table in [*tmp_path.iterdir(), tensors, frame.to_dict("records"), pa.table(frame)]:
        assert_same(associations(table), expected)


def test_the_command(frame, tmp_path):
    text = frame.assign(row=range(600)).to_csv(index=False)
    result = run_cli("associations", "-", "--target", "x", stdin=text)
    assert result.out.startswith("x\ty\tstrength\tp_value\tq_value\tn\nring\tx\t0.9")
    assert "ids, free text or lists: row" in result.err
    assert run_cli("associations", "-", "-o", tmp_path / "a.json", stdin=text).code == 0
    assert_same(
        pd.DataFrame(json.loads((tmp_path / "a.json").read_text())).itertuples(index=False),
        associations(frame),
    )


def test_a_field_of_pairs_is_not_accepted_and_ignored():
    with pytest.raises(TypeError, match="weight="):
        associations({"a": [1, 2, 1], "b": [1, 2, 2], "n": [5, 1, 1]}, weight="n")


def test_other_spellings_of_a_cell_are_the_same_value():
    clean = {"drink": ["café noir", "tea"] * 20, "cups": ["12", "3"] * 20}
    typed = {name: list(cells) for name, cells in clean.items()}
    typed["drink"][0], typed["cups"][2] = "cafe\u0301\xa0noir", "１２"
    assert associations(typed) == associations(clean)
