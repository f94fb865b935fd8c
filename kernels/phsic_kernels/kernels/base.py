"""What every kernel does: features from landmarks, weighted sums, and a function as a kernel."""

import copy
import functools
import itertools
import os
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, Self, TypeVar

import torch
from torch import Tensor

from phsic_kernels.blending import are_embeddings, blended
from phsic_kernels.checks import MAX_WIDTH, one_of, positive_number, saved_floats, whole_number
from phsic_kernels.devices import precise_products
from phsic_kernels.encoders.base import Encoder, FunctionEncoder, hand_back, name_of
from phsic_kernels.encoders.hashed import HashedNgrams
from phsic_kernels.encoders.sentence import (
    SentenceEncoder,
    default_encoder,
    is_sentence_transformer,
)
from phsic_kernels.encoders.static import StaticEncoder, named_static
from phsic_kernels.features import FeatureMap, Inputs, Projection, StackedMap, VectorMap, by_dtype
from phsic_kernels.scaling import Scaling
from phsic_kernels.subclasses import Given, Pluggable, attributes_of, changed, is_ours

DEFAULT_RANK = 512
_ICD_ROWS = 100_000
_LEAST_SAMPLE = 2048
_DIAGONAL_BLOCK = 128
_BLOCK = 512  # features at a time, which skips most of a triangular whitening's zeros
# Below this share of the largest self-similarity, what is left of a direction is rounding noise.
_TOLERANCE = {torch.float32: 1e-5, torch.float64: 1e-11}
_ROUNDS = 8

# Given landmarks, the function from (n, d) vectors to their (n, landmarks) similarities.
SimilarityTo = Callable[[Tensor], Callable[[Tensor], Tensor]]
SomeKernel = TypeVar("SomeKernel", bound="Kernel")
EncoderLike = Encoder | Callable[[list[str]], Any] | str | os.PathLike[str]


def as_encoder(encoder: EncoderLike) -> Encoder:
    if isinstance(encoder, Encoder):
        return encoder
    name = encoder if isinstance(encoder, str) else ""
    if name == "hashed":
        return HashedNgrams()
    if static := named_static(name):
        return static
    if name in ("linear", "cosine", "gaussian", "laplacian", "delta"):
        raise ValueError(f"a string names a sentence model: for the kernel, pass {name.title()}()")
    if isinstance(encoder, str | os.PathLike) or is_sentence_transformer(encoder):
        return SentenceEncoder(encoder)
    if callable(encoder) and not isinstance(encoder, type):
        return FunctionEncoder(encoder)
    raise TypeError(
        "encoder must be an encoder such as HashedNgrams(), a model's name, or a function from "
        f"texts to vectors, got {encoder!r}"
    )


class Kernel(Pluggable):
    """Says how alike two vectors are. Subclass it and write `similarity` to make your own.

    Kernels combine as `Gaussian() + 0.4 * Cosine(HashedNgrams())`. A subclass works wherever ours
    do. It may have any `__init__`. `save` stores its attributes, and `load` finds the class again
    by name in a program that has defined it.

    Args:
        encoder: What turns texts into vectors: an `Encoder`, a function, "hashed" or the name of
            a sentence model. By default a small English one. Given vectors bypass it.
        rank: The most features, from 1 to 16,384. More is closer to the exact kernel, and slower.
        method: How the rows that features are built on are chosen: "landmarks" (at random, as far
            as they are unexplained) or "icd" (greedily, as in the PHSIC paper).

    Example:
        >>> import torch
        >>> from phsic_torch import PHSIC, Kernel, read_pairs, sample_path
        >>> class Cauchy(Kernel):
        ...     def similarity(self, a, b):
        ...         return 1 / (1 + torch.cdist(a, b) ** 2)
        >>> model = PHSIC(Cauchy("hashed", rank=20)).fit(read_pairs(sample_path()))
        >>> model.score(["Is it raining?"], ["Yes, take an umbrella."]).shape
        torch.Size([1])
    """

    _role = "kernel"
    _kind = "kernel"
    _method_to_write = "similarity"
    _shortcuts = (
        *("has_exact_features", "takes_vectors", "features_grow", "rows_to_sample", "_methods"),
        *("fit_features", "restore_features", "_similarity_to", "_diagonal", "_refined"),
    )
    _methods: ClassVar[tuple[str, ...]] = ("landmarks", "icd")
    has_exact_features = False  # whether they are known outright, with no `rank` or `method`
    takes_vectors = True  # or else it reads texts as they are
    features_grow = False  # whether its map must first be shown every training value

    # For a subclass that does not call `__init__`.
    encoder: Encoder | None = None
    rank: int = DEFAULT_RANK
    method: str = "landmarks"

    def __init__(
        self,
        encoder: EncoderLike | None = None,
        *,
        rank: int = DEFAULT_RANK,
        method: str = "landmarks",
    ) -> None:
        self.encoder = None if encoder is None else as_encoder(encoder)
        self.rank, self.method = rank, method

    def __setattr__(self, name: str, value: Any) -> None:
        # Checked here, since a subclass may set these itself.
        if name == "encoder" and value is not None:
            value = as_encoder(value)
        elif name == "rank":
            value = whole_number("rank", value, most=MAX_WIDTH)
        elif name == "method":
            value = one_of("method", value, self._methods)
        super().__setattr__(name, value)

    @abstractmethod
    def similarity(self, a: Tensor, b: Tensor) -> Tensor:
        """Compare every row of `a` with every row of `b`: the one method that a subclass writes.

        It should be symmetric and positive definite; any negative part is dropped. While a model
        calls it, the kernel's own floating-point tensors have the dtype and device of `a`.

        Args:
            a: An (n, d) tensor, float32 or float64. Do not change it in place.
            b: An (m, d) tensor of the same dtype, on the same device.

        Returns:
            The (n, m) tensor of k(a[i], b[j]).
        """

    def __add__(self, other: "Kernel") -> "Kernel":
        if not isinstance(other, Kernel):
            return NotImplemented
        return WeightedSum([*self.weighted_terms(), *other.weighted_terms()])

    def __mul__(self, weight: float) -> "Kernel":
        factor = positive_number("a kernel's weight", weight)
        return WeightedSum([(factor * old, kernel) for old, kernel in self.weighted_terms()])

    __rmul__ = __mul__

    def __repr__(self) -> str:
        settings = [f"{name}={value!r}" for name, value in self._settings().items()]
        arguments = [repr(self.encoder), *settings] if self.encoder else settings
        return f"{type(self).__name__}({', '.join(arguments)})"

    def fit_features(self, sample: Inputs, seed: int) -> FeatureMap:
        """Fit the features that stand for this kernel. A model calls it.

        Args:
            sample: Training rows of one side, in random order.
            seed: It decides whatever is drawn at random.
        """
        vectors = self._usable_vectors(sample)
        bandwidth = self.bandwidth_for(vectors)
        similarity_to = functools.partial(self._similarity_to, bandwidth)
        diagonal = self._diagonal(similarity_to, vectors)
        if self.method == "icd":
            landmarks = _greedy_pivots(similarity_to, vectors, diagonal, self.rank)
        else:
            landmarks = _random_pivots(similarity_to, vectors, diagonal, self.rank, seed)
            landmarks = self._refined(similarity_to, landmarks, vectors)
        is_telling = are_embeddings(vectors, self.encoder)
        # Means would make worse features where the landmarks give the exact kernel.
        if is_telling and self.method != "icd" and len(landmarks) == self.rank < len(vectors):
            means = blended(landmarks, vectors)
            if stand_in_well(similarity_to, landmarks, means):
                landmarks, is_telling = means, False
        whitening = whitening_for(similarity_to, landmarks)
        return LandmarkMap(self.encoder, similarity_to, landmarks, whitening, bandwidth, is_telling)

    def restore_features(self, state: dict[str, Any]) -> FeatureMap:
        """Rebuild fitted features from a saved file.

        Args:
            state: What the features' `to_state` gave.
        """
        has_bandwidth = "bandwidth" in self._settings()
        bandwidth = positive_number("bandwidth", state["bandwidth"]) if has_bandwidth else None
        similarity_to = functools.partial(self._similarity_to, bandwidth)
        fitted = state["landmarks"], state["whitening"], bandwidth
        is_telling = bool(state.get("telling", are_embeddings(state["landmarks"], self.encoder)))
        restored = LandmarkMap(self.encoder, similarity_to, *fitted, is_telling)
        if (complaint := self._if_changed()) and not restored.is_whitened():
            raise ValueError(complaint)
        return restored

    def _if_changed(self) -> str | None:
        """What to say if `similarity` is not what was fitted. None if it cannot have changed."""
        return None if is_ours(type(self)) else changed(type(self).__name__)

    def rows_to_sample(self) -> int:
        """How many rows `fit_features` should see. With 0, any row will do, for its width."""
        if self.has_exact_features:
            return 0
        return _ICD_ROWS if self.method == "icd" else max(_LEAST_SAMPLE, 3 * self.rank)

    def _usable_vectors(self, sample: Inputs) -> Tensor:
        vectors = sample.vectors(self.encoder).detach()[sample.usable][: self.rows_to_sample()]
        if not len(vectors):
            raise ValueError(f"every {sample.side} is blank or has no known word: nothing to fit")
        return vectors

    def bandwidth_for(self, vectors: Tensor) -> float | None:
        """The bandwidth that a fit would use, if the kernel has one.

        Args:
            vectors: The (n, d) training rows.
        """
        return None

    def _similarity_to(self, bandwidth: Any, landmarks: Tensor) -> Callable[[Tensor], Tensor]:
        """The function from (n, d) vectors to k(vectors, landmarks)."""
        kernel = converted(self, landmarks)
        if bandwidth is not None:
            kernel = replaced(kernel, bandwidth=bandwidth, bandwidth_scale=1.0)
        return functools.partial(_checked_similarity, kernel, landmarks)

    def _diagonal(self, similarity_to: SimilarityTo, vectors: Tensor) -> Tensor:
        blocks = torch.split(vectors, _DIAGONAL_BLOCK)
        diagonal = torch.cat([similarity_to(block)(block).diagonal() for block in blocks])
        if diagonal.min() < 0 or diagonal.max() <= 0:
            raise ValueError(
                "the similarity of a vector to itself must be positive: "
                "for a distance, pass something like exp(-distance)"
            )
        return diagonal

    def _refined(self, similarity_to: SimilarityTo, landmarks: Tensor, vectors: Tensor) -> Tensor:
        return landmarks

    def _settings(self) -> dict[str, Any]:
        """The constructor's keyword arguments, as JSON values."""
        return {} if self.has_exact_features else {"rank": self.rank, "method": self.method}

    def weighted_terms(self) -> list[tuple[float, "Kernel"]]:
        """The kernels that this is the sum of, each with its weight."""
        return [(1.0, self)]

    def for_text(self, texts: Sequence[str] = ()) -> Self:
        """This kernel, with the default encoder for such `texts` wherever it lacks one.

        Args:
            texts: A sample of the training texts.
        """
        if not self.takes_vectors:
            return self
        encoder = default_encoder(texts=texts) if self.encoder is None else as_encoder(self.encoder)
        if type(encoder) is StaticEncoder:
            encoder = encoder.for_texts(texts)
        return replaced(self, encoder=encoder)

    def to_state(self) -> dict[str, Any]:
        encoder = None if self.encoder is None else self.encoder.to_state()
        return {"kind": self._kind, "encoder": encoder, "settings": self._settings()}

    @classmethod
    def _from_state(cls, state: dict[str, Any], given: Given) -> Self:
        return cls(given.part("encoder", state["encoder"]), **state["settings"])

    def same_as(self, other: "Kernel") -> bool:
        if type(self) is not type(other) or self._settings() != other._settings():
            return False
        if self.encoder is None or other.encoder is None:
            return self.encoder is other.encoder
        return self.encoder.same_as(other.encoder)


class WeightedSum(Kernel):
    """k = w1 k1 + w2 k2 + ..., as `+` and `*` make it."""

    _kind = "sum"
    has_exact_features = True
    takes_vectors = False  # that is for each term to say

    def __init__(self, terms: Sequence[tuple[float, Kernel]]) -> None:
        if not terms:
            raise ValueError("a sum needs at least one kernel")
        self.weights = [positive_number("a kernel's weight", weight) for weight, _ in terms]
        self.kernels = [kernel for _, kernel in terms]
        self.features_grow = any(kernel.features_grow for kernel in self.kernels)

    def __repr__(self) -> str:
        return " + ".join(repr(k) if w == 1 else f"{w:g} * {k!r}" for w, k in self.weighted_terms())

    def similarity(self, a: Tensor, b: Tensor) -> Tensor:
        first, *others = (weight * term.similarity(a, b) for weight, term in self.weighted_terms())
        return sum(others, first)

    def weighted_terms(self) -> list[tuple[float, Kernel]]:
        return list(zip(self.weights, self.kernels, strict=True))

    def fit_features(self, sample: Inputs, seed: int) -> StackedMap:
        parts = [kernel.fit_features(sample, seed + at) for at, kernel in enumerate(self.kernels)]
        return StackedMap(self.weights, parts)

    def restore_features(self, state: dict[str, Any]) -> StackedMap:
        parts = zip(self.kernels, state["parts"], strict=True)
        restored = [kernel.restore_features(part) for kernel, part in parts]
        for part, saved in zip(restored, state["parts"], strict=True):
            if isinstance(part, VectorMap) and "scaling" in saved:
                part.scaling = Scaling.from_state(saved["scaling"])
        return StackedMap(self.weights, restored)

    def rows_to_sample(self) -> int:
        return max(kernel.rows_to_sample() for kernel in self.kernels)

    def for_text(self, texts: Sequence[str] = ()) -> Self:
        return type(self)(
            [(weight, term.for_text(texts)) for weight, term in self.weighted_terms()]
        )

    def to_state(self) -> dict[str, Any]:
        return {"kind": self._kind, "terms": [[w, k.to_state()] for w, k in self.weighted_terms()]}

    @classmethod
    def _from_state(cls, state: dict[str, Any], given: Given) -> Self:
        return cls([(weight, given.part("kernel", term)) for weight, term in state["terms"]])

    def same_as(self, other: Kernel) -> bool:
        return (
            isinstance(other, WeightedSum)
            and self.weights == other.weights
            and all(a.same_as(b) for a, b in zip(self.kernels, other.kernels, strict=True))
        )


def _checked_similarity(kernel: Kernel, landmarks: Tensor, vectors: Tensor) -> Tensor:
    result = kernel.similarity(vectors, landmarks)
    name = f"the similarity function of {type(kernel).__name__}"
    if result is None:
        raise ValueError(f"{name} returned None, not a tensor")
    values = torch.as_tensor(result, dtype=vectors.dtype, device=vectors.device)
    shape = (len(vectors), len(landmarks))
    if values.shape != shape:
        raise ValueError(
            f"{name} must compare every row with every row: expected shape {shape}, "
            f"got {tuple(values.shape)}"
        )
    # Unscorable texts arrive as zeros, on which the function need not be defined.
    values = values.masked_fill(~vectors.any(dim=1, keepdim=True) & ~values.isfinite(), 0)
    if not values.isfinite().all():
        raise ValueError(f"{name} returned a NaN or an infinite value")
    return values


def replaced(kernel: SomeKernel, /, **attributes: Any) -> SomeKernel:
    """A copy of the kernel with these attributes."""
    twin = copy.copy(kernel)
    for name, value in attributes.items():
        object.__setattr__(twin, name, value)  # past the guard of a frozen dataclass
    return twin


def converted(value: Any, like: Tensor) -> Any:
    """`value` with its tensors converted, or itself if none needs it.

    Fitting calls `similarity` in float64 as well, which a float32 matrix could not multiply.
    """
    if isinstance(value, Tensor):
        return value.detach().to(like.device, like.dtype if value.is_floating_point() else None)
    if isinstance(value, Kernel):
        held = attributes_of(value)
        return value if (new := converted(held, like)) is held else replaced(value, **new)
    if type(value) not in (list, tuple, dict):
        return value
    old = list(value.values()) if isinstance(value, dict) else value
    items = [converted(item, like) for item in old]
    if all(item is before for item, before in zip(items, old, strict=True)):
        return value
    return dict(zip(value, items, strict=True)) if isinstance(value, dict) else type(value)(items)


class LandmarkMap(VectorMap):
    """f(u) = whitening @ k(landmarks, u), where whitening^T whitening inverts their Gram matrix."""

    def __init__(
        self,
        encoder: Encoder | None,
        similarity_to: SimilarityTo,
        landmarks: Tensor,
        whitening: Tensor,
        bandwidth: float | None,
        is_telling: bool,
    ) -> None:
        self.is_telling = is_telling  # whether a landmark may be one training text's vector
        self.landmarks = saved_floats("landmarks", landmarks, None, None)
        self.whitening = saved_floats("whitening", whitening, None, len(landmarks))
        super().__init__(encoder, landmarks.shape[1])
        self.similarity_to, self.bandwidth, self.width = similarity_to, bandwidth, len(whitening)
        self._is_triangular = not self.whitening.triu(1).any()
        self._prepared: dict[torch.dtype, Callable[[Tensor], Tensor]] = {}

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_prepared": {}}

    def __call__(self, inputs: Inputs) -> Tensor:
        similarities, whitening = self._similarities(inputs), self.whitening.to(inputs.dtype)
        if not self._is_triangular or self.width < 2 * _BLOCK:
            return precise_products(similarities, whitening)
        blocks = [
            precise_products(similarities[:, : at + _BLOCK], rows[:, : at + _BLOCK])
            for at, rows in zip(itertools.count(0, _BLOCK), torch.split(whitening, _BLOCK))
        ]
        return torch.cat(blocks, dim=1)

    def projection(self, mean: Tensor, matrix: Tensor | None) -> Projection:
        # The whitening folds into the matrix, which saves scoring its largest product.
        whitening = self.whitening.double()
        rows = by_dtype(whitening if matrix is None else matrix.T @ whitening)
        bias = by_dtype(-mean if matrix is None else -mean @ matrix)
        return lambda inputs: precise_products(
            self._similarities(inputs), rows(inputs.dtype), bias(inputs.dtype)
        )

    def is_whitened(self) -> bool:
        """Whether the whitening still turns the landmarks' Gram matrix into the identity."""
        landmarks, whitening = self.landmarks.double(), self.whitening[-4:].double()
        lengths = (whitening @ self.similarity_to(landmarks)(landmarks) * whitening).sum(1)
        return bool((lengths - 1).abs().max() <= 0.01)

    def _similarities(self, inputs: Inputs) -> Tensor:
        if inputs.dtype not in self._prepared:
            self._prepared[inputs.dtype] = self.similarity_to(self.landmarks.to(inputs.dtype))
        return self._prepared[inputs.dtype](self.vectors(inputs))

    def to_state(self) -> dict[str, Any]:
        fitted = {"landmarks": self.landmarks, "whitening": self.whitening}
        settings = {"bandwidth": self.bandwidth, "telling": self.is_telling}
        return super().to_state() | fitted | settings


def _greedy_pivots(
    similarity_to: SimilarityTo, sample: Tensor, diagonal: Tensor, rank: int
) -> Tensor:
    """The paper's incomplete Cholesky decomposition: always the row explained worst so far."""
    to_sample = similarity_to(sample)
    residual = diagonal.clone()
    floor = _TOLERANCE[sample.dtype] * diagonal.max()
    factor = sample.new_zeros(min(rank, len(sample)), len(sample))
    pivots: list[int] = []
    for step in range(len(factor)):
        pivot = int(residual.argmax())
        if pivots and residual[pivot] <= floor:
            break
        column = to_sample(sample[pivot, None])[0] - factor[:step, pivot] @ factor[:step]
        factor[step] = column / residual[pivot].sqrt()
        residual -= factor[step].square()
        residual[pivot] = 0
        pivots.append(pivot)
    return sample[pivots]


def _random_pivots(
    similarity_to: SimilarityTo, sample: Tensor, diagonal: Tensor, rank: int, seed: int
) -> Tensor:
    """Randomly pivoted Cholesky in blocks: rows are drawn as far as they are still unexplained."""
    sample, rows = torch.unique(sample, dim=0, return_inverse=True)
    if len(sample) <= rank:
        return sample
    copies = torch.bincount(rows)
    residual = diagonal.new_zeros(len(sample)).scatter_reduce(0, rows, diagonal, "amax")
    floor = _TOLERANCE[sample.dtype] * float(diagonal.max())
    generator = torch.Generator().manual_seed(seed)  # on the CPU, so every device draws alike
    to_sample = similarity_to(sample)
    factor = sample.new_zeros(len(sample), 0)
    chosen: list[Tensor] = []
    for size in map(len, torch.arange(rank, device="cpu").tensor_split(min(_ROUNDS, rank))):
        weights = (residual * copies * (residual > floor)).cpu()
        size = min(size, int(weights.count_nonzero()))
        if not size:
            break
        pivots = torch.multinomial(weights, size, generator=generator).to(sample.device)
        columns = to_sample(sample[pivots]).T - precise_products(factor, factor[pivots])
        new = precise_products(columns, _inverse_root(columns[pivots], floor))
        factor = torch.cat([factor, new], dim=1)
        residual = (residual - new.square().sum(dim=1)).index_fill(0, pivots, 0)
        chosen.append(pivots)
    return sample[torch.cat(chosen)]


def stand_in_well(similarity_to: SimilarityTo, landmarks: Tensor, means: Tensor) -> bool:
    """Whether the kernel finds the means at least half as like the landmarks as those are."""
    landmarks, means = landmarks[:_DIAGONAL_BLOCK], means[:_DIAGONAL_BLOCK]
    similarity = similarity_to(landmarks)
    return bool(2 * similarity(means).trace() >= similarity(landmarks).trace())


def whitening_for(similarity_to: SimilarityTo, landmarks: Tensor) -> Tensor:
    """W with W K W^T = I for the landmarks' Gram matrix K. It has as many rows as K has rank."""
    exact = landmarks.double()
    gram = similarity_to(exact)(exact)
    floor = _TOLERANCE[landmarks.dtype] * float(gram.diagonal().max())
    factor, failed = torch.linalg.cholesky_ex(gram)
    if not failed:
        identity = torch.eye(len(gram), dtype=gram.dtype, device=gram.device)
        inverse: Tensor = torch.linalg.solve_triangular(factor, identity, upper=False)
        # Several times faster than eigenvalues, and as good while no landmark is redundant.
        if inverse.square().sum(dim=0).max() * floor * 100 < 1:
            return inverse.to(landmarks.dtype).contiguous()
    return _inverse_root(gram, floor).to(landmarks.dtype).contiguous()


def _inverse_root(gram: Tensor, floor: float) -> Tensor:
    values, vectors = torch.linalg.eigh(gram.double())
    kept = values > floor
    root: Tensor = (vectors[:, kept] / values[kept].sqrt()).T
    return root.to(gram.dtype)


class CustomKernel(Kernel):
    """Makes a kernel of a function of your own.

        k(u, v) = similarity(u, v)

    A file cannot hold the function, so hand it back as `load(..., similarity=)`. A subclass of
    `Kernel` needs no such step.

    Args:
        similarity: A function from (n, d) and (m, d) tensors to their (n, m) similarities. It
            should be symmetric and positive definite; any negative part is dropped.
        encoder: What turns texts into vectors: an `Encoder`, a function, "hashed" or the name of
            a sentence model. By default a small English one. Given vectors bypass it.
        rank: The most features, from 1 to 16,384. More is closer to the exact kernel, and slower.
        method: How the rows that features are built on are chosen: "landmarks" (at random, as far
            as they are unexplained) or "icd" (greedily, as in the PHSIC paper).

    Example:
        >>> from phsic_torch import PHSIC, CustomKernel, load, read_pairs, sample_path, save
        >>> def quadratic(a, b):
        ...     return (a @ b.T + 1) ** 2
        >>> kernel = CustomKernel(quadratic, "hashed", rank=20)
        >>> model = PHSIC(kernel).fit(read_pairs(sample_path()))
        >>> save(model, "quadratic.phsic")
        >>> load("quadratic.phsic", similarity=quadratic).n_pairs == model.n_pairs
        True
    """

    _kind = "custom"
    _resources = ("_function",)

    def __init__(
        self,
        similarity: Callable[[Tensor, Tensor], Any],
        encoder: EncoderLike | None = None,
        *,
        rank: int = DEFAULT_RANK,
        method: str = "landmarks",
    ) -> None:
        if not callable(similarity):
            raise TypeError(f"similarity must be a function of two tensors, got {similarity!r}")
        super().__init__(encoder, rank=rank, method=method)
        self._function = similarity

    def similarity(self, a: Tensor, b: Tensor) -> Tensor:
        """Call the function that the kernel was given.

        Args:
            a: An (n, d) tensor.
            b: An (m, d) tensor.

        Returns:
            The (n, m) tensor of k(a[i], b[j]).
        """
        values: Tensor = self._function(a, b)
        return values

    def _if_changed(self) -> str:
        return "the similarity function given is not the one that was fitted"

    def to_state(self) -> dict[str, Any]:
        return super().to_state() | {"similarity": name_of(self._function)}

    @classmethod
    def _from_state(cls, state: dict[str, Any], given: Given) -> Self:
        encoder = given.part("encoder", state["encoder"])
        if given.similarity is None:
            raise ValueError(hand_back("similarity", state["similarity"]))
        return cls(given.similarity, encoder, **state["settings"])

    def same_as(self, other: Kernel) -> bool:
        return (
            isinstance(other, CustomKernel)
            and super().same_as(other)
            and name_of(self._function) == name_of(other._function)
        )
