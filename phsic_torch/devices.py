"""Where and how torch computes: the device asked for, and none of the caller's modes."""

from typing import Any

import torch

from phsic_kernels.modes import in_plain_mode as in_plain_mode

DeviceLike = str | torch.device | None


def resolve_device(device: DeviceLike) -> torch.device:
    """The device asked for, checked to exist. None is the CPU."""
    try:
        resolved = torch.device("cpu" if device is None else device)
    except RuntimeError:
        raise ValueError(f"device must be 'cpu', 'cuda' or 'cuda:N', got {device!r}") from None
    if resolved.type == "cpu":
        return torch.device("cpu")
    if resolved.type != "cuda":
        raise ValueError(f"device must be 'cpu' or 'cuda' (float64 is needed), got {device!r}")
    count = torch.cuda.device_count()
    if (resolved.index or 0) >= count:
        raise ValueError(
            f"device {str(resolved)!r} is not available: torch {torch.__version__} sees "
            f"{count} CUDA devices. Use device 'cpu', or install a CUDA build of torch"
        )
    return resolved


def on_device(state: Any, device: Any) -> Any:
    """A saved state with its tensors moved."""
    if isinstance(state, dict):
        return {key: on_device(value, device) for key, value in state.items()}
    if isinstance(state, list):
        return [on_device(value, device) for value in state]
    return state.to(device) if isinstance(state, torch.Tensor) else state
