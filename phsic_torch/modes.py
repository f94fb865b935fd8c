"""Keeping the caller's torch modes out of results and stored state."""

import functools
from collections.abc import Callable
from contextlib import ExitStack
from typing import ParamSpec, TypeVar

import torch

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")


def in_plain_mode(function: Callable[Arguments, Result]) -> Callable[Arguments, Result]:
    """Autocast would cost scores their accuracy, and inference tensors would spoil later calls."""

    @functools.wraps(function)
    def plain(*arguments: Arguments.args, **keywords: Arguments.kwargs) -> Result:
        with ExitStack() as stack:
            if torch.is_inference_mode_enabled():
                stack.enter_context(torch.inference_mode(False))
                stack.enter_context(torch.no_grad())
            for kind in ("cpu", "cuda"):
                if torch.is_autocast_enabled(kind):
                    stack.enter_context(torch.autocast(kind, enabled=False))
            return function(*arguments, **keywords)

    return plain
