"""Raw text to word ids.

Texts are first split at ASCII white space. Only the distinct pieces go through the Unicode rules
and the vocabulary, so the work done in Python grows with the vocabulary and not with the text.
"""

import functools
import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from phsic_streaming.distinct import Ints, distinct_pieces
from phsic_streaming.vocabulary import Vocabulary

# Chinese and Japanese put no spaces between words, so each of these characters stands alone.
_ALONE = r"[\p{Han}\p{Hiragana}]"
_LETTER = rf"[[\p{{L}}\p{{N}}_]--{_ALONE}]"
_RUN = rf"{_LETTER}[{_LETTER}\p{{M}}\u200c\u200d]*"
_WORD = rf"{_ALONE}\p{{M}}*|{_RUN}(?:(?:['-]|(?<=\d)[.,](?=\d)){_RUN})*"
_UNPRINTED = r"\xad|\x1b\[[0-9;]*m"  # soft hyphens and terminal colours


class _Tokenizer(NamedTuple):
    token: str  # a regular expression
    is_one_token: Callable[[pa.Array], pa.Array]  # a quick test that most pieces pass
    replacements: dict[str, str]  # by regular expression


TOKENIZERS = {
    # Letters, digits and marks, joined across an apostrophe, a hyphen or a decimal point.
    "words": _Tokenizer(_WORD, pc.ascii_is_alnum, {"’": "'", _UNPRINTED: ""}),
    "whitespace": _Tokenizer(r"\S+", pc.ascii_is_printable, {}),
}


def tokenize(texts: pa.Array, tokenizer: str, vocabulary: Vocabulary) -> tuple[Ints, Ints]:
    """The ids of all tokens end to end, and the number of tokens in each text."""
    pieces, places, bounds = distinct_pieces(texts)
    tokens, sizes = _split_pieces(pieces, TOKENIZERS[tokenizer])
    ids = vocabulary.add(tokens)
    if (sizes == 1).all():
        return ids.take(places), np.diff(bounds)
    # Arrow's gather of lists expands each piece into its tokens.
    expanded = pa.LargeListArray.from_arrays(np.append(0, sizes.cumsum()), ids).take(places)
    return expanded.values.to_numpy().copy(), np.diff(expanded.offsets.to_numpy()[bounds])


def _split_pieces(pieces: pa.Array, tokenizer: _Tokenizer) -> tuple[list[str], Ints]:
    whole = pc.and_(tokenizer.is_one_token(pieces), pc.not_equal(pieces, ""))
    is_whole = whole.to_numpy(zero_copy_only=False)
    # One search serves all the other pieces, with a line end to close each.
    rest = "\n".join([*pieces.filter(pc.invert(whole)).to_pylist(), ""])
    for old, new in tokenizer.replacements.items():
        rest = re.sub(old, new, rest)
    found = np.array(_pattern(tokenizer.token).findall(rest), dtype=object)
    is_end = found == "\n"
    sizes = np.ones(len(pieces), np.int64)
    sizes[~is_whole] = np.diff(np.flatnonzero(is_end), prepend=-1) - 1
    tokens, from_whole = np.empty(sizes.sum(), object), is_whole.repeat(sizes)
    tokens[from_whole] = pieces.filter(whole).to_numpy(zero_copy_only=False)
    tokens[~from_whole] = found[~is_end]
    return tokens.tolist(), sizes


@functools.cache
def _pattern(token: str) -> Any:
    import regex

    return regex.compile(rf"\n|{token}", regex.VERSION1)
