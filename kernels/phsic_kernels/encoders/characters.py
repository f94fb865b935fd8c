"""What the hashed encoder needs to know of each Unicode character."""

import unicodedata

import numpy as np
from numpy.typing import NDArray

# A character's shape is one of these, or the character itself if it is a sign or punctuation.
SPACE, DIGIT, UPPER, LOWER, IDEOGRAPH = map(ord, " 0Aa一")

# Filled as characters are met, since filling all 1.1 million takes most of a second.
_lower = np.zeros(0x110000, dtype=np.int32)
_shape = np.zeros(0x110000, dtype=np.int32)


def lower_and_shape(codes: NDArray[np.uint32]) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
    """For each code point, its lower-case form and its shape."""
    for code in np.unique(codes[_shape[codes] == 0]).tolist():
        character = chr(code)
        _lower[code] = SPACE if character.isspace() else ord(character.lower()[0])
        _shape[code] = _shape_of(character)
    return _lower[codes], _shape[codes]


def _shape_of(character: str) -> int:
    category = unicodedata.category(character)
    if character.isspace() or category == "Cc":
        return SPACE
    if category[0] == "N":
        return DIGIT
    if category == "Lo" and unicodedata.name(character, "").startswith(("CJK", "HIRAGANA")):
        return IDEOGRAPH
    if category[0] in "LM":
        return UPPER if character.isupper() else LOWER
    return ord(character)
