"""Pointwise HSIC (Yokoi, Kobayashi, Fukumizu, Suzuki and Inui, 2018)."""

from phsic_kernels.devices import DeviceLike
from phsic_kernels.encoders.base import Side
from phsic_kernels.kernels.base import Kernel
from phsic_kernels.kernels.linear import Cosine
from phsic_torch.data.pairs import Batch
from phsic_torch.scoring.scorer import KernelLike, Scorer
from phsic_torch.scoring.solver import PHSICSolver
from phsic_torch.scoring.space import Choice, Recipe


class PHSIC(Scorer):
    """Scores pairs by Pointwise HSIC: the quickest scorer to fit, and the paper's estimator.

    PHSIC(x, y) = (f(x) - mean f)^T C (g(y) - mean g), where C is the covariance of the features
    f and g over the training pairs.

    Args:
        kernel: A kernel, or an encoder to put under `Cosine`: an `Encoder`, a function, a
            sentence model's name or "hashed". None is a small English sentence model.
        kernel_y: The same for y. None uses the settings of x.
        device: "cpu" (the default) or "cuda".
        centred: False takes the means as zero.
        seed: For the sample from which bandwidths and landmarks are chosen.

    Example:
        >>> from phsic_torch import PHSIC, Linear
        >>> model = PHSIC(Linear()).fit([-1.0, 0.0, 1.0], [-3.0, 0.0, 3.0])
        >>> model.score([1.0, 1.0], [3.0, -3.0]).tolist()
        [6.0, -6.0]
    """

    kind = "phsic"

    def __init__(
        self,
        kernel: KernelLike = None,
        kernel_y: KernelLike = None,
        device: DeviceLike = None,
        *,
        centred: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(kernel, kernel_y, device, PHSICSolver(bool(centred), seed))

    def _recipes(self, choices: dict[Side, Choice], first: Batch) -> dict[Side, Recipe]:
        recipes = {}
        for (side, choice), column in zip(choices.items(), first, strict=True):
            kernel = choice if isinstance(choice, Kernel) else Cosine(choice)
            is_text = isinstance(column.values, list)
            recipes[side] = Recipe(kernel.for_text() if is_text else kernel)
        return recipes
