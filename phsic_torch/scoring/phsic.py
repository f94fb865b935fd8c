"""Pointwise HSIC (Yokoi, Kobayashi, Fukumizu, Suzuki and Inui, 2018)."""

from typing import Any

from torch import Tensor

from phsic_kernels.devices import DeviceLike
from phsic_kernels.encoders.base import Side
from phsic_kernels.kernels.base import Kernel
from phsic_kernels.kernels.linear import Cosine
from phsic_torch.data.pairs import Batch
from phsic_torch.scoring.form import Form
from phsic_torch.scoring.learner import KernelLike
from phsic_torch.scoring.scorer import Scorer
from phsic_torch.scoring.space import SIDES, Recipe, Space
from phsic_torch.scoring.statistics import Moments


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

    _measure = "phsic"
    _comoments = ("xy",)

    def __init__(
        self,
        kernel: KernelLike = None,
        kernel_y: KernelLike = None,
        device: DeviceLike = None,
        *,
        centred: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__(kernel, kernel_y, device, seed)
        self._centred = bool(centred)

    def _hsic(self, space: Space, moments: Moments) -> float:
        return float(self._covariance(moments).square().sum())

    def _settings(self) -> dict[str, Any]:
        return {"centred": self._centred}

    def _recipes(self, first: Batch) -> dict[Side, Recipe]:
        recipes = {}
        for side, column in zip(SIDES, first, strict=True):
            choice = self._choice(side)
            kernel = choice if isinstance(choice, Kernel) else Cosine(choice)
            recipes[side] = Recipe(
                kernel._for_text() if isinstance(column.values, list) else kernel
            )
        return recipes

    def _covariance(self, moments: Moments) -> Tensor:
        covariance = moments.covariance("xy")
        if self._centred:
            return covariance
        return covariance.addr(moments.means["x"], moments.means["y"])

    def _solve(self, space: Space, moments: Moments) -> Form:
        covariance = self._covariance(moments)
        means = {side: moments.means[side] * self._centred for side in SIDES}
        # C goes to the wider side, so that the vectors to multiply have the smaller width.
        if covariance.shape[0] >= covariance.shape[1]:
            return Form(space, means, {"x": covariance, "y": None})
        return Form(space, means, {"x": None, "y": covariance.T})

    def _directions(self, form: Form, features: dict[str, Tensor]) -> dict[str, Tensor]:
        return {side: features[side][0].double() - mean for side, mean in form.means.items()}
