"""Pair builders: a batch of records as word ids, and the pairs that it holds."""

from typing import Any


def describe_pairing(pairs: bool, window: int | None, two_sided: bool) -> str:
    if pairs or window is None:
        return "pairs" if pairs else "documents"
    return f"{'two-sided ' * two_sided}window {window}"


def pairing_keywords(pairing: str) -> dict[str, Any]:
    """The arguments that `describe_pairing` was given."""
    window = int(pairing.rpartition(" ")[2]) if "window" in pairing else None
    return {"pairs": pairing == "pairs", "window": window, "two_sided": "two-sided" in pairing}
