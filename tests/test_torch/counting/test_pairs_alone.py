import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from phsic_torch import StreamingPMI, read_pairs
from phsic_torch.counting import batching

XS, YS = [1, 2, 1, 3, 1], [2, 3, 2, 1, 3]
PAIRS = list(zip(XS, YS, strict=True))


@pytest.mark.parametrize(
    "make",
    [
        list,
        iter,
        np.array,
        torch.tensor,
        pd.DataFrame,
        lambda _: pa.table({"x": XS, "y": YS}),
        lambda _: [(XS[:2], YS[:2]), (torch.tensor(XS[2:]), np.array(YS[2:]))],
    ],
)
@pytest.mark.parametrize("weights", [None, [1, 2, 3, 4, 5]])
def test_pairs_count_as_their_columns(monkeypatch, make, weights):
    monkeypatch.setattr(batching, "PAIRS_PER_BATCH", 2)
    model = StreamingPMI(min_count=1).update(make(PAIRS), weights=weights)
    assert model.count(1, 2) == (4 if weights else 2)
    assert model.lists() == StreamingPMI(min_count=1).update(XS, YS, weights).lists()


def test_a_pair_file_with_its_weights(tmp_path):
    (tmp_path / "p.csv").write_text("x,y,n\nhot,tea,3\nwet,rain,1\nhot,tea,2\n")
    for weight, count in ((None, 2), ("n", 5)):
        pairs = read_pairs(tmp_path / "p.csv", x="x", y="y", weight=weight)
        assert StreamingPMI().update(pairs).count("hot", "tea") == count


@pytest.mark.parametrize(
    ("pairs", "message"),
    [
        ("pairs.tsv", "read_pairs"),
        ([("a", "b"), "cd"], "each item must be a pair"),
        (np.ones((2, 3), int), "two columns"),
        ([(["a"], ["b", "c"])], "differ in length"),
    ],
)
def test_what_is_not_pairs_is_refused(pairs, message):
    model = StreamingPMI()
    with pytest.raises((TypeError, ValueError), match=message):
        model.update(pairs)
    assert model.summary()["pairs"] == 0
