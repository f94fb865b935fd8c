"""KernelPMI: the PMI of a joint Gaussian over kernel features."""

from phsic_kernels.checks import positive_number, whole_number
from phsic_kernels.devices import DeviceLike
from phsic_kernels.encoders.base import Side
from phsic_torch.data.pairs import Batch
from phsic_torch.scoring.scorer import KernelLike, Scorer
from phsic_torch.scoring.solver import PMISolver
from phsic_torch.scoring.space import Choice, Recipe, pmi_recipes


class KernelPMI(Scorer):
    """Scores pairs by their pointwise mutual information in bits, from kernel features.

    It whitens each side's features, and so ranks better than `PHSIC`. The four settings that
    may be None then follow from the training pairs.

    Args:
        kernel: A kernel, which is used as it is. Or an encoder, which gets a Gaussian kernel and
            one on words: an `Encoder`, a function, a sentence model's name or "hashed". None is
            a small English sentence model.
        kernel_y: The same for y. None uses the settings of x.
        device: "cpu" (the default) or "cuda".
        ridge: Added to each side's covariance. More makes a smoother model.
        rank: The number of canonical directions to keep.
        lexical_weight: The weight of the kernel on words. 0 leaves it out.
        cosine_weight: The bits added for each standard deviation of the plain cosine of x and
            y. 0 leaves it out.
        seed: For the sample from which bandwidths and landmarks are chosen.

    Example:
        >>> from phsic_torch import HashedNgrams, KernelPMI, read_pairs, sample_path
        >>> model = KernelPMI(HashedNgrams(512)).fit(read_pairs(sample_path()))
        >>> model.rank("When is the train?", ["Add salt.", "The train is at ten."])[0]["corpus_id"]
        1
    """

    kind = "kernel-pmi"

    def __init__(
        self,
        kernel: KernelLike = None,
        kernel_y: KernelLike = None,
        device: DeviceLike = None,
        *,
        ridge: float | None = None,
        rank: int | None = None,
        lexical_weight: float | None = None,
        cosine_weight: float | None = None,
        seed: int = 0,
    ) -> None:
        ridge = _optional_weight("ridge", ridge)
        rank = None if rank is None else whole_number("rank", rank)
        lexical = _optional_weight("lexical_weight", lexical_weight)
        cosine = _optional_weight("cosine_weight", cosine_weight)
        super().__init__(kernel, kernel_y, device, PMISolver(ridge, rank, lexical, cosine, seed))

    def _recipes(self, choices: dict[Side, Choice], first: Batch) -> dict[Side, Recipe]:
        settings = self._settings()
        return pmi_recipes(choices, first, settings["lexical_weight"], settings["cosine_weight"])


def _optional_weight(name: str, value: float | None) -> float | None:
    return None if value is None else positive_number(name, value, or_zero=True)
