"""The export list of `phsic_torch`. Every name here is a promise to users."""

from phsic_torch.errors import InputError

__all__ = [
    "InputError",
]
