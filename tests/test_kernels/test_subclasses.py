"""A user's own kernels and encoders, against the definition and through files and workers."""

import collections
import dataclasses
import functools
import pickle
import re
import sys
import threading
import types
from pathlib import Path

import numpy as np
import pytest
import torch

from phsic_kernels.restoring import Restorer
from phsic_torch import (
    PHSIC,
    Cosine,
    CustomKernel,
    Delta,
    Encoder,
    Gaussian,
    HashedNgrams,
    InputError,
    Kernel,
    KernelPMI,
    Laplacian,
    Linear,
    SentenceEncoder,
    WordVectors,
    filter_pairs,
    load,
    read_pairs,
    sample_path,
    save,
)
from tests import oracles
from tests.oracles import assert_close, related_vectors
from tests.tiny_models import static_model

XS, YS = map(list, zip(*list(read_pairs(sample_path()))[:60], strict=True))
TRAIN, TEST = related_vectors(40), related_vectors(7, seed=1)


def cauchy(a, b):
    return 1 / (1 + ((a[:, None] - b[None]) ** 2).sum(-1))


class Cauchy(Kernel):
    def similarity(self, a, b):
        return cauchy(a, b)


class Stretched(Kernel):
    """It never calls `super().__init__`, and multiplies by a float32 matrix."""

    def __init__(self, factor, encoder=None):
        self.encoder, self.matrices = encoder, [factor * torch.eye(4)]

    def similarity(self, a, b):
        matrix = self.matrices[0][: a.shape[1], : a.shape[1]]
        return cauchy(a @ matrix, b @ matrix)


@dataclasses.dataclass(frozen=True, slots=True)
class Product(Kernel):
    first: Kernel
    second: Kernel

    def similarity(self, a, b):
        return self.first.similarity(a, b) * self.second.similarity(a, b)


class Squared(Gaussian):
    def similarity(self, a, b):
        return super().similarity(a, b) ** 2


class Quadratic(Linear):
    def similarity(self, a, b):
        return (super().similarity(a, b) + 1) ** 2


class Wide(Gaussian):
    def __init__(self, width):
        super().__init__(bandwidth=width)


class Doubled(CustomKernel):
    def similarity(self, a, b):
        return 2 * super().similarity(a, b)


class Shape(Encoder):
    def encode(self, texts):
        return [self._encode(text) for text in texts]

    def _encode(self, text):
        return [len(text) / 20, "?" in text, text.count("e")]


@dataclasses.dataclass
class Letters(Encoder):
    letters: str

    def encode(self, texts):
        return np.array([[1 + text.count(letter) for letter in self.letters] for text in texts])


class Backwards(HashedNgrams):
    def encode(self, texts):
        return super().encode([text[::-1] for text in texts])


def reloaded(model, tmp_path, **given):
    save(model, tmp_path / "model")
    return load(tmp_path / "model", **given)


@pytest.mark.parametrize(
    ("kernel", "exact"),
    [
        (Cauchy(), cauchy),
        (Cauchy(method="icd"), cauchy),
        (Stretched(0.5), lambda a, b: cauchy(a / 2, b / 2)),
        (Product(Stretched(1), Linear()), lambda a, b: cauchy(a, b) * (a @ b.T)),
        (Squared(bandwidth=1, bandwidth_scale=2), oracles.gaussian(2**0.5)),
        (Quadratic(), lambda a, b: (a @ b.T + 1) ** 2),
        (Wide(3), oracles.gaussian(3)),
        (Doubled(cauchy), lambda a, b: 2 * cauchy(a, b)),
        (Cauchy() + 2 * Linear(), lambda a, b: cauchy(a, b) + 2 * a @ b.T),
    ],
    ids=lambda value: type(value).__name__,
)
def test_a_users_kernel_scores_by_the_definition_and_survives_a_file(kernel, exact, tmp_path):
    expected = oracles.phsic_terms(exact, exact, TRAIN, TEST).sum(axis=1)
    model = PHSIC(kernel).fit(*TRAIN)
    loaded = reloaded(model, tmp_path, similarity=cauchy)
    assert isinstance(kernel, Kernel)
    assert repr(loaded) == repr(model) and repr(kernel) in repr(loaded)
    for same in (model, loaded, pickle.loads(pickle.dumps(loaded)), loaded.merge(model)):
        assert_close(same.score(*TEST), expected, 1e-6)


@pytest.mark.parametrize(
    ("kernel", "exact"),
    [
        (Linear(), oracles.linear),
        (Cosine(), oracles.cosine),
        (Gaussian(bandwidth=2), oracles.gaussian(2)),
        (Laplacian(bandwidth=2), oracles.laplacian(2)),
        (Delta() + 3 * CustomKernel(cauchy), lambda a, b: oracles.delta(a, b) + 3 * cauchy(a, b)),
    ],
)
def test_our_kernels_have_a_similarity(kernel, exact):
    a, b = TRAIN[0][:9], TRAIN[0][5:]
    assert_close(kernel.similarity(torch.tensor(a), torch.tensor(b)), exact(a, b))


def test_an_override_sees_the_fitted_bandwidth():
    from scipy.spatial.distance import pdist

    train = related_vectors(42)  # an odd number of distances
    x, y = (oracles.gaussian(np.median(pdist(side)) / 2**0.5) for side in train)
    expected = oracles.phsic_terms(x, y, train, TEST).sum(axis=1)
    assert_close(PHSIC(Squared()).fit(*train).score(*TEST), expected, 1e-6)
    with pytest.raises(ValueError, match="method"):
        Squared(method="fourier")


@pytest.mark.parametrize("scorer", [PHSIC, KernelPMI])
@pytest.mark.parametrize(
    ("encoder", "function"),
    [
        (Shape(), Shape().encode),
        (Letters("aet"), Letters("aet").encode),
        (Backwards(16), lambda texts: HashedNgrams(16)([text[::-1] for text in texts])),
    ],
    ids=["Shape", "Letters", "Backwards"],
)
def test_classes_do_what_functions_do(scorer, encoder, function, tmp_path):
    peer = scorer(CustomKernel(cauchy, function, rank=9), Cosine(function)).fit(XS, YS)
    model = scorer(Cauchy(encoder, rank=9), Cosine(encoder)).fit(XS, YS)
    loaded = pickle.loads(pickle.dumps(reloaded(model, tmp_path)))
    assert_close(loaded.score(XS, YS), peer.score(XS, YS), 1e-5)
    index = reloaded(model.index(YS), tmp_path)
    assert index.search(XS[:2], 3) == model.index(YS).search(XS[:2], 3)
    loaded.merge(model.empty_copy().partial_fit(XS[:9], YS[:9]))
    assert_close(loaded.score(XS, YS), peer.partial_fit(XS[:9], YS[:9]).score(XS, YS), 1e-4)
    with pytest.warns(UserWarning, match="blank"):
        assert loaded.score([" "], ["Yes"]).isnan().all()


def test_filtering_and_workers(cluster):
    class Local(Stretched):  # which travels by value, as from a notebook
        def similarity(self, a, b):
            return super().similarity(a, b) ** 2

    class Length(HashedNgrams):
        def encode(self, texts):
            return super().encode([str(len(text)) for text in texts])

    kernel = Local(0.5, Letters("ae")) + Cosine(Length(8)) + Delta()
    here, there = PHSIC(kernel).fit(XS, YS), PHSIC(kernel).fit(XS, YS, client=cluster)
    assert_close(there.score(XS, YS, client=cluster), here.score(XS, YS), 1e-4)
    ours, peer = (
        filter_pairs(XS, YS, keep=0.5, model=PHSIC(kernel)).scores
        for kernel in (Cauchy(Shape()), CustomKernel(cauchy, Shape().encode))
    )
    assert_close(ours, peer)


def test_subclasses_of_encoders_with_weights(tmp_path):
    class Lowered(SentenceEncoder):
        def encode(self, texts):
            return super().encode([text.lower() for text in texts])

    class Negated(WordVectors):
        def encode(self, texts):
            return -super().encode(texts)

    class Renamed(SentenceEncoder):
        pass

    cloudpickle = pytest.importorskip("cloudpickle")
    weights, xs, ys = static_model(), ["A b", "c", "B D", "a"], ["c D", "A", "b", "d d"]
    (tmp_path / "v.txt").write_text("a 1 2\nb 3 1\nc 0 4\nd 2 2\n")
    lowered, negated = Lowered(weights, prompt_y="query "), Negated(tmp_path / "v.txt")
    assert torch.equal(lowered("A b", "y"), SentenceEncoder(weights)("query a b"))
    assert negated("a b").tolist() == [[-2, -1.5]]
    for encoder in (lowered, negated, Renamed(weights)):
        model = KernelPMI(encoder).fit(xs, ys)
        loaded = cloudpickle.loads(cloudpickle.dumps(reloaded(model, tmp_path, encoder=weights)))
        assert f"{type(encoder).__name__}(" in repr(loaded)
        assert_close(loaded.score(xs, ys), model.score(xs, ys), 1e-5)
        assert loaded.merge(model).n_pairs == 8


def test_settings_come_back_as_they_were(tmp_path):
    seen = []

    class Holder(Shape):
        def encode(self, texts):
            seen.append(self)
            return super().encode(texts)

        @functools.cached_property
        def lock(self):
            return threading.Lock()

    settings = {
        "plain": [None, True, 2**70, float("inf"), "é", ("list", [1]), {3: {"$tensor": {4}}}],
        "arrays": [np.arange(6, dtype=np.int32).reshape(2, 3).T, np.float32(2), np.array(["a"])],
        "_others": [torch.tensor(2.5), torch.zeros(0), Path("a"), re.compile("b+", re.I)],
        "counts": collections.Counter("aab"),
        "inner": HashedNgrams(8),
    }
    holder = Holder()
    vars(holder).update(settings)
    with holder.lock:
        model = PHSIC(holder).fit(XS, YS)
        assert reloaded(model, tmp_path).merge(model).n_pairs == 120
    restored = next(encoder for encoder in seen if encoder is not holder)
    assert repr({name: getattr(restored, name) for name in settings}) == repr(settings)


@pytest.mark.parametrize("value", [len, [{"a": threading.Lock()}], torch.eye(2).to_sparse()])
def test_a_setting_that_no_file_can_hold_is_named(value, tmp_path):
    kernel = Cauchy()
    kernel.helper = value
    model = PHSIC(kernel).fit(*TRAIN)
    with pytest.raises(TypeError, match=r"Cauchy\.helper cannot be saved"):
        save(model, tmp_path / "model")
    assert not list(tmp_path.iterdir())
    assert model.merge(model.empty_copy().partial_fit(*TEST)).n_pairs == 47


def test_different_settings_do_not_merge():
    first, second = (PHSIC(Letters(letters)).fit(XS, YS) for letters in ("ae", "ea"))
    with pytest.raises(ValueError, match="differ"):
        first.merge(second)


CELL = """
class Notebook(Kernel):
    def similarity(self, a, b):
        return cauchy(a, b) ** {power}
class Marks(Encoder):
    def encode(self, texts):
        return [[len(text) / 9, {mark!r} in text] for text in texts]
"""


def test_a_class_is_found_where_it_is_defined_and_must_not_have_changed(tmp_path, monkeypatch):
    def run_cell(module, power=1, mark="?"):
        monkeypatch.setitem(sys.modules, module, cell := types.ModuleType(module))
        vars(cell).update(Kernel=Kernel, Encoder=Encoder, cauchy=cauchy)
        exec(CELL.format(power=power, mark=mark), vars(cell))
        return cell

    cell = run_cell("notebook")
    model = PHSIC(cell.Notebook(cell.Marks())).fit(XS, YS)
    save(model, path := tmp_path / "model")
    for name, change in [("Notebook", {"power": 1.1}), ("Marks", {"mark": "!"})]:
        run_cell("notebook", **change)
        with pytest.raises(InputError, match=f"{name} does not behave like"):
            load(path)
    run_cell("notebook")
    assert_close(load(path).merge(model).score(XS, YS), model.score(XS, YS), 1e-5)

    # A file from elsewhere, which names a module that could be imported.
    (tmp_path / "elsewhere.py").write_text("raise SystemExit")
    monkeypatch.syspath_prepend(tmp_path)
    state = Shape().to_state() | {"module": "elsewhere"}
    assert type(Restorer().encoder(state, "x")) is Shape
    monkeypatch.setattr(Shape, "to_state", lambda self: state | {"name": "Absent"})
    save(PHSIC(Shape()).fit(XS, YS), path)
    with pytest.raises(InputError, match=r"encoder class Absent \(from elsewhere\)"):
        load(path)


def test_a_file_of_version_1_opens():
    model = load(Path(__file__).parents[1] / "fixtures" / "users-classes.v1.phsic")
    train, test = (XS[:12], YS[:12]), (XS[12:20], YS[12:20])
    peer = PHSIC(CustomKernel(lambda a, b: cauchy(a / 2, b / 2), Letters("aet").encode))
    assert_close(model.score(*test), peer.fit(*train).score(*test), 1e-4)
