"""Axes, and labels in which users' text stays readable text."""

import functools
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any
from unicodedata import east_asian_width

from phsic_torch.errors import import_extra
from phsic_torch.results import visible

if TYPE_CHECKING:
    from matplotlib.axes import Axes

POSITIVE, NEGATIVE, NEUTRAL = "#2166ac", "#d6604d", "#888888"


def axes_or_new(ax: "Axes | None", width: float, height: float) -> "Axes":
    if ax is not None:
        return ax
    pyplot = import_extra("matplotlib.pyplot", "plot")
    new: Axes = pyplot.subplots(figsize=(width, height), layout="constrained")[1]
    return new


def label(value: object, columns: int) -> str:
    """On one line, and cut to a width in which a Chinese character counts twice."""
    text, used = visible(str(value)), 0
    for place, character in enumerate(text):
        used += 2 if east_asian_width(character) in "WF" else 1
        if used > columns:
            return text[: place - 1] + "…"
    return text


def text_style(labels: Iterable[str]) -> dict[str, Any]:
    """Keywords that switch off TeX, and add installed fonts for any other scripts."""
    families = list(import_extra("matplotlib", "plot").rcParams["font.family"])
    fonts = import_extra("matplotlib.font_manager", "plot")
    usual = fonts.findfont(fonts.FontProperties(family=families))
    missing = {ord(character) for text in labels for character in text} - _characters(usual)
    for font in sorted(fonts.fontManager.ttflist, key=lambda f: ("Sans" not in f.name, f.name)):
        is_plain = font.style == "normal" and font.weight == 400 and "Last Resort" not in font.name
        if missing and is_plain and missing & _characters(font.fname):
            missing -= _characters(font.fname)
            families.append(font.name)
    return {"fontfamily": families, "parse_math": False, "usetex": False}


@functools.lru_cache(maxsize=16)
def _characters(path: str) -> frozenset[int]:
    from matplotlib.font_manager import get_font

    try:
        return frozenset(get_font(path).get_charmap())
    except (OSError, RuntimeError):  # a font that was removed, or that holds only bitmaps
        return frozenset()
