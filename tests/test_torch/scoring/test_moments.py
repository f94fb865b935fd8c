import numpy as np
import pytest
import torch

from phsic_torch.scoring.moments import Moments
from tests.oracles import assert_close


@pytest.mark.parametrize("names", [("xy", "x", "y"), ("xy", "xx", "yy")])
@pytest.mark.parametrize(("width", "mean"), [(300, 1000), (900, 1000), (300, 0.5)])
def test_covariances_are_numpys_in_one_block_or_several(names, width, mean, device):
    rows = np.random.default_rng(0).standard_normal((700, width + 500), np.float32) + mean
    rows[::7] += 5  # so that evenly spaced rows give a poor provisional mean
    columns = {"x": slice(width), "y": slice(width, None)}
    moments = Moments.empty({"x": width, "y": 500}, names, torch.device(device))
    for batch in torch.from_numpy(rows).to(device).split(450):
        moments.absorb({side: batch[:, part] for side, part in columns.items()}, torch.float32)
    expected = np.cov(rows.T, bias=True)
    for side, part in columns.items():
        assert_close(moments.variances(side), expected.diagonal()[part], 1e-3)
    for name in {*names} - {*columns}:
        assert_close(moments.covariance(name), expected[columns[name[0]], columns[name[1]]], 1e-3)
