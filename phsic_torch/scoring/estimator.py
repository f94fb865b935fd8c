"""What every model of pairs has: a fit that is replaced whole, and what other libraries expect."""

import functools
import inspect
import math
import sys
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, ClassVar, Generic, Self, TypeVar, cast

import numpy as np
import torch
from torch import Tensor

from phsic_kernels.checks import whole_number
from phsic_kernels.devices import DeviceLike, in_plain_mode, resolve_device
from phsic_kernels.subclasses import Pluggable
from phsic_torch.data.columns import Column
from phsic_torch.results import Hits, Summarised, as_hits

Score = TypeVar("Score", bound=Callable[..., Tensor])
Fit = TypeVar("Fit", bound=Any)  # it has `count`, `mismatched` and `to(device)`

_RIVALS = 100  # about as many held-out pairs are compared with each other
_SKLEARN_SCORERS = ("sklearn.metrics._scorer", "sklearn.pipeline")
# Those of CrossEncoder's keywords that cannot change the score of a model with one label.
_IDLE_KEYWORDS = {"batch_size", "show_progress_bar", "num_workers", "device", "pool", "chunk_size"}
_IDLE_KEYWORDS |= {"apply_softmax", "convert_to_numpy", "convert_to_tensor"}
_NAMED = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


class Estimator(Summarised, ABC, Generic[Fit]):
    """A model of pairs that remembers the arguments that it was made with."""

    kind: ClassVar[str]  # as saved files and the command line name it
    _arguments: dict[str, Any]
    _device: torch.device
    _lock: "threading.RLock"  # by which writers take turns
    # Replaced whole and never changed, so whoever reads it once has a snapshot.
    _fitted: Fit | None = None
    # What the evaluators of sentence-transformers ask of a CrossEncoder.
    num_labels = 1
    model_card_data = SimpleNamespace(set_evaluation_metrics=lambda *_, **__: None)

    def __new__(cls, *arguments: Any, **keywords: Any) -> Self:
        model, defaults = super().__new__(cls), _defaults(cls)
        model._arguments = defaults | dict(zip(defaults, arguments, strict=False)) | keywords
        model._lock = threading.RLock()
        return model

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).copy().items() if name != "_lock"}

    @abstractmethod
    def score(self, xs: Any, ys: Any = None, /) -> Tensor:
        """Score each x with the y in the same row."""

    @abstractmethod
    def score_matrix(self, xs: Any, ys: Any, /) -> Tensor:
        """Score every x with every y."""

    @abstractmethod
    def summary(self) -> dict[str, str | int | float]:
        """The facts that `phsic info` and Jupyter show."""

    @property
    def n_pairs(self) -> int:
        """The number of pairs fitted so far."""
        return self._fitted.count if self._fitted else 0

    @property
    def device(self) -> torch.device:
        """The torch device that holds the model and its scores."""
        return self._device

    def fitted(self, least: int = 2) -> Fit:
        """Give a snapshot of what has been learnt, for the library's other jobs.

        Args:
            least: With fewer pairs than this, the model counts as not fitted.
        """
        fitted = self._fitted
        if fitted is None or fitted.count < least:
            raise ValueError(
                f"this {type(self).__name__} is not fitted yet: call fit, or load a saved model"
            )
        return fitted

    @in_plain_mode
    def to(self, device: DeviceLike) -> Self:
        """Move the model to another device, in place. Indexes made earlier stay where they are.

        Args:
            device: "cpu", "cuda" or "cuda:N".

        Returns:
            This model.
        """
        resolved = resolve_device(device)
        with self._lock:
            if resolved != self._device:
                self._fitted, self._device = self._fitted and self._fitted.to(resolved), resolved
                if "device" in self._arguments:
                    self._arguments = self._arguments | {"device": device}
        return self

    @torch.no_grad()
    def predict(
        self,
        pairs: Any = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        **keywords: Any,
    ) -> Any:
        """Score pairs and give NumPy numbers, as `CrossEncoder.predict` does.

        Args:
            pairs: A list of pairs (x, y), a table of two columns, or one pair of texts.
            batch_size: Ignored, so that code written for a `CrossEncoder` runs.
            show_progress_bar: Likewise ignored.
            **keywords: Its other ones. `inputs` are the pairs, `convert_to_tensor` and
                `convert_to_numpy` choose the result's type, and `activation_fn` is applied to the
                scores, or to a Reranker's log-odds. A prompt is refused, and the rest are ignored.

        Returns:
            An array (n,), or one number for one bare pair.
        """
        pairs, activated = keywords.pop("inputs", pairs), self._activation(keywords)
        is_listed = isinstance(pairs, list | tuple)
        is_one = is_listed and len(pairs) == 2 and isinstance(pairs[1], str)
        sides = _sides([pairs] if is_one else pairs) if is_listed else (pairs,)
        scores: Any = activated(self.score(*sides))
        if not keywords.get("convert_to_tensor"):
            is_numpy = keywords.get("convert_to_numpy", True)
            scores = scores.numpy(force=True) if is_numpy else list(scores)
        return scores[0] if is_one else scores

    def _activation(self, keywords: dict[str, Any]) -> Callable[[Tensor], Tensor]:
        """What the keywords of `CrossEncoder` would do to the scores."""
        for name in keywords.keys() - _IDLE_KEYWORDS - {"activation_fn"}:
            if name not in ("prompt", "prompt_name"):
                raise TypeError(f"got an unexpected keyword argument {name!r}")
            if keywords[name]:
                raise ValueError(f"{name} must be None: give `prompt_x=` to the SentenceEncoder")
        if (function := keywords.get("activation_fn")) is None:
            return lambda scores: scores
        return lambda scores: function(scores.logit() if self.kind == "reranker" else scores)

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """Give the constructor's arguments, as scikit-learn asks for them.

        Args:
            deep: Whether to add the settings of a kernel or an encoder, as `kernel__rank`.

        Returns:
            The arguments by name.
        """
        return _flattened(self._arguments) if deep else dict(self._arguments)

    def set_params(self, **params: Any) -> Self:
        """Change the constructor's arguments. The model is then unfitted, unless none changed.

        Args:
            **params: New values, under the names that `get_params` gives.

        Returns:
            This model.
        """
        known = self._arguments
        arguments = _changed(type(self), known, params)
        if any(value is not known[name] for name, value in arguments.items()):
            with self._lock:
                self.__dict__ = vars(type(self)(**arguments)) | {"_lock": self._lock}
        return self

    def __sklearn_clone__(self) -> Self:
        # Fitting changes no kernel or encoder, so clones share them and one loaded sentence model.
        return type(self)(**self._arguments)

    def get_metadata_routing(self) -> Any:
        """Tell scikit-learn that it has no metadata to pass on, such as `sample_weight`."""
        from sklearn.utils.metadata_routing import MetadataRequest

        request = MetadataRequest(type(self).__name__)
        # A Pipeline offers it all the same, as None.
        request.score.add_request(param="sample_weight", alias=None)
        return request

    def __sklearn_is_fitted__(self) -> bool:
        return self.n_pairs > 0

    def __sklearn_tags__(self) -> Any:
        from sklearn.utils import InputTags, Tags, TargetTags

        inputs = InputTags(one_d_array=True, string=True)
        return Tags(None, TargetTags(required=False, multi_output=True), input_tags=inputs)


def ranked(scores: Tensor, order: Tensor, top_k: int | None, documents: Column | None) -> Hits:
    """The first hits in this order, with their texts if the `documents` are given."""
    order = order[: None if top_k is None else whole_number("top_k", top_k, 0)]
    rows: Any = documents and (documents.listed() if documents.names else documents.values)
    text = rows.__getitem__ if documents else None
    return as_hits(order.tolist(), scores[order].tolist(), text)


def percentiles(scores: Tensor, mismatched: Tensor) -> Tensor:
    """From 0 to 100. Ties, within float32 rounding, count as half."""
    values = scores.detach().double()
    slack = 1e-5 * mismatched.std()
    below = torch.searchsorted(mismatched, values - slack)
    not_above = torch.searchsorted(mismatched, values + slack, right=True)
    shares = (below + not_above).to(scores.dtype) * (50 / len(mismatched))
    return shares.masked_fill(scores.isnan(), math.nan)


def one_number_for_sklearn(score: Score) -> Score:
    """The outermost decorator of `score`, from which scikit-learn demands a single number.

    It offers no other hook for its default scoring, so the caller decides what is returned.
    """

    @functools.wraps(score)
    def scoring(model: Estimator[Any], *arguments: Any, **keywords: Any) -> Any:
        if sys._getframe(1).f_globals.get("__name__") in _SKLEARN_SCORERS:
            return _share_outscored(model, *arguments)
        return score(model, *arguments, **keywords)

    return cast(Score, scoring)


@in_plain_mode
@torch.no_grad()
def _share_outscored(model: Estimator[Any], xs: Any, ys: Any = None) -> float:
    """How often an x scores its own y above another's: 0.5 by chance, 1 at best. Ties are half."""
    from sklearn import utils

    rows_of = utils._safe_indexing  # documented, despite its name
    if ys is None:
        xs, ys = (rows_of(xs, at, axis=1) for at in (0, 1)) if hasattr(xs, "shape") else _sides(xs)
    order = np.random.default_rng(0).permutation(len(xs))
    wins = []
    for rows in np.array_split(order, max(1, len(order) // _RIVALS)):
        scores = model.score_matrix(rows_of(xs, rows), rows_of(ys, rows)).cpu()
        margins = (scores.diagonal()[:, None] - scores).fill_diagonal_(torch.nan)
        wins.append(margins[~margins.isnan()].sign())
    return float(torch.cat(wins).double().mean() + 1) / 2


def _sides(pairs: Any) -> tuple[list[Any], list[Any]]:
    for pair in pairs:
        if isinstance(pair, str | dict) or not hasattr(pair, "__len__") or len(pair) != 2:
            raise TypeError(f"each item must be a pair (x, y), got {str(pair)[:40]!r}")
    return [x for x, _ in pairs], [y for _, y in pairs]


def _defaults(cls: type[Any]) -> dict[str, Any]:
    _, *parameters = inspect.signature(cls.__init__).parameters.values()
    return {p.name: p.default for p in parameters if p.kind in _NAMED}


def _settings_of(value: Any) -> dict[str, Any]:
    """The arguments of a kernel or an encoder that keeps each under its own name, or tells them."""
    names = _defaults(type(value)) if isinstance(value, Pluggable) else {}
    told = value.get_params() if names and hasattr(value, "get_params") else {}
    if not all(name in told or hasattr(value, name) for name in names):
        return {}
    return {name: told[name] if name in told else getattr(value, name) for name in names}


def _flattened(arguments: dict[str, Any]) -> dict[str, Any]:
    """With the settings of each too, however deep, as `kernel__encoder__keep`."""
    return arguments | {
        f"{name}__{setting}": inner
        for name, value in arguments.items()
        for setting, inner in _flattened(_settings_of(value)).items()
    }


def _changed(owner: type, arguments: dict[str, Any], params: dict[str, Any]) -> dict[str, Any]:
    """Kernels and encoders may be shared, so one whose settings change is made anew."""
    arguments = arguments | {name: params[name] for name in params.keys() & arguments.keys()}
    inner: dict[str, dict[str, Any]] = {}
    for name in params.keys() - arguments.keys():
        if name not in (known := _flattened(arguments)):
            raise ValueError(
                f"{owner.__name__} has no parameter {name!r}: it has {', '.join(known)}"
            )
        outer, _, setting = name.partition("__")
        inner.setdefault(outer, {})[setting] = params[name]
    for name, settings in inner.items():
        kind = type(arguments[name])
        arguments[name] = kind(**_changed(kind, _settings_of(arguments[name]), settings))
    return arguments
