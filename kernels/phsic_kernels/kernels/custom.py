"""A user's own similarity function as a kernel."""

from collections.abc import Callable
from typing import Any, Self

from torch import Tensor

from phsic_kernels.encoders.base import hand_back, name_of
from phsic_kernels.kernels.base import DEFAULT_RANK, EncoderLike, Kernel
from phsic_kernels.subclasses import Given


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
