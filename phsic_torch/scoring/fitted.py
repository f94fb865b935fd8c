"""The state of a fitted scorer. It is replaced whole, so a failed call changes nothing."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from phsic_torch.scoring.form import Form
from phsic_torch.scoring.moments import Moments
from phsic_torch.scoring.significance import mismatched_scores
from phsic_torch.scoring.space import Space
from phsic_torch.scoring.training import Statistics


class Fitted:
    """Feature maps and statistics, and what follows from them, worked out on first use."""

    def __init__(self, space: Space, statistics: Statistics, form: Form | None = None) -> None:
        self.space, self.statistics = space, statistics
        self._form = form
        self._mismatched: Tensor | None = None

    @property
    def count(self) -> int:
        return self.statistics.moments.count

    def form(self, solve: Callable[[Space, Moments], Form]) -> Form:
        # Threads that race here do the same work twice, and come to the same result.
        if self._form is None:
            self._form = solve(self.space, self.statistics.moments)
        return self._form

    def mismatched(self, solve: Callable[[Space, Moments], Form]) -> Tensor:
        if self._mismatched is None:
            self._mismatched = mismatched_scores(self.space, self.statistics, solve)
        return self._mismatched

    def merged(self, space: Space, statistics: Statistics) -> "Fitted":
        union = self.space.union(space)
        mine = self.statistics.moved(self.space, union)
        return Fitted(union, mine + statistics.moved(space, union))


def on_device(state: Any, device: Any) -> Any:
    """A saved state with its tensors moved."""
    if isinstance(state, dict):
        return {key: on_device(value, device) for key, value in state.items()}
    if isinstance(state, list):
        return [on_device(value, device) for value in state]
    return state.to(device) if isinstance(state, Tensor) else state
