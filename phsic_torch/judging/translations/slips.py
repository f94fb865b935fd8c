"""Slips that spoil a translation however well its words agree: changed numbers, garbled letters."""

import functools
import math
import re
import unicodedata

import numpy as np

from phsic_torch.judging.translations.wording import MOST_CHARACTERS, Flags, Wording

_NUMBER = re.compile(r"(\d{1,18}(?:[.,'’٬ ]\d{3}(?!\d)){0,5})(?:[.,٫](\d{1,18}))?")
_MOST_NUMBERS = 30
_SCALE = re.compile(r"illi[oóa]|\d ?(bn|k|m|cm|mm|km|kg)\b|lakh|crore|[万萬亿億兆만억조]", re.I)
_CLOCK = re.compile(r"\d ?[ap]\.? ?m\b|o.clock|noon|night|evening|下午|晚上|午後|오후", re.I)
_IMPERIAL = re.compile(r"mile|mph|inch|f[eo]+t|yard|pound|lb|acre|gallon|ounce|oz|degree|°", re.I)
_TO_METRIC, _ROUNDING = (1.609, 2.54, 30.48, 0.3048, 0.9144, 0.4536, 0.4047, 3.785, 28.35), 0.04
_MISREAD_AS = ("cp1252", "latin-1", "cp1250", "cp1251", "mac-roman")
_LOST_LETTER = re.compile(r"(?<!\S)[^\W\d]+\?+[a-z]+(?![^\s.,])")


def numbers_changed(xs: list[str], ys: list[str], x: Wording, y: Wording) -> Flags:
    """Whether each side has a number that the other lacks, however it might be written there."""
    changed = (x.numbers_lacking(y) > 0) & (y.numbers_lacking(x) > 0)
    for row in np.flatnonzero(changed):
        texts = [unicodedata.normalize("NFKC", side[row][:MOST_CHARACTERS]) for side in (xs, ys)]
        in_x, in_y, both = *map(_values, texts), " ".join(texts)
        cues = [bool(cue.search(both)) for cue in (_SCALE, _CLOCK, _IMPERIAL)]
        same = [[_gives(a, b, *cues) or _gives(b, a, *cues) for b in in_y] for a in in_x]
        changed[row] = not (all(map(any, same)) or all(map(any, zip(*same, strict=True))))
    return changed


def _values(text: str) -> list[float]:
    found = _NUMBER.findall(text)[:_MOST_NUMBERS]
    values = (float("".join(filter(str.isdecimal, whole)) + f".{rest}") for whole, rest in found)
    return [value for value in values if value]


def _gives(a: float, b: float, has_scale: bool, has_clock: bool, has_imperial: bool) -> bool:
    """Whether b is a way to write a: 1990s as 90s, 1.5 million as 150万, 3 pm as 15:00."""
    zeros = math.log10(a / b)
    if math.isclose(zeros, round(zeros), abs_tol=1e-9) and (has_scale or round(zeros) % 3 == 0):
        return True
    if (1800 < a < 2100 and a % 100 == b) or (has_clock and a < 12 and int(a) + 12 == int(b)):
        return True
    metric = [*(a * factor for factor in _TO_METRIC), (a - 32) / 1.8] if has_imperial else []
    return any(math.isclose(value, b, rel_tol=_ROUNDING) for value in metric)


def garbled(xs: list[str], ys: list[str]) -> Flags:
    """Whether a side was read in the wrong encoding: PrÃ¤sident, Pr\ufffdsident or Pr?sident."""
    search = _misread().search

    def is_garbled(text: str, other: str) -> bool:
        has_lost_one = "?" in text and "?" not in other and _LOST_LETTER.search(text)
        return bool(has_lost_one or (not text.isascii() and search(text)))

    pairs = zip(xs, ys, strict=True)
    return np.array([is_garbled(x, y) or is_garbled(y, x) for x, y in pairs], bool)


@functools.cache
def _misread() -> re.Pattern[str]:
    """UTF-8 in a code page: a Latin letter within a word, a dash or a quote, or a run of others."""
    forms = ["\ufffd"]
    for codec in _MISREAD_AS:

        def any_of(first: int, last: int, codec: str = codec) -> str:
            return f"[{re.escape(bytes(range(first, last + 1)).decode(codec, 'ignore'))}]"

        tail = any_of(0x80, 0xBF)
        latin, mark = any_of(0xC2, 0xC5) + tail, any_of(0xE2, 0xE2) + any_of(0x80, 0x80)
        other = f"{any_of(0xC2, 0xDF)}{tail}|{any_of(0xE0, 0xEF)}{tail}{tail}"
        forms += [f"[a-z]{latin}", f"{latin}[a-z]", f"(?:{other}){{3}}"]
        forms += [mark] * (codec != "mac-roman")
    return re.compile("|".join(forms))
