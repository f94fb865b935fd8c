"""What a word is: how texts are cut into words, and which spellings are one word.

The rules have versions. A count keeps the version that it was started with, so a version is never
changed once it is released: a better rule goes into a new one.
"""

import itertools
import re
import unicodedata
from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

_NEVER = "(?!)"


class Tokenizer(NamedTuple):
    """Cuts the pieces of a text that lie between ASCII white space."""

    token: str  # a regular expression
    is_one_token: Callable[[pa.Array], pa.Array]  # a quick test that most pieces pass
    replacements: tuple[tuple[str, str], ...] = ()  # by regular expression, before cutting
    gap: str = _NEVER  # what is no word, but keeps its neighbours apart
    safe_cut: bytes = rb"\s"  # where a long text may be cut if it has no white space
    ignored_ending: str = ""  # characters that the quick test strips from the end of a piece

    def cleaned(self, text: str) -> str:
        """The text with the replacements made."""
        for old, new in self.replacements:
            text = re.sub(old, new, text)
        return text

    def cut(self, text: str) -> list[str]:
        """The tokens, with "" for each gap and a line feed for each line's end."""
        return self.pattern().findall(self.cleaned(text))  # type: ignore[no-any-return]

    def pattern(self) -> Any:
        """Finds each token and line feed of a cleaned text as its first group, and each gap."""
        import regex

        return regex.compile(rf"{self.gap}|(\n|{self.token})", regex.VERSION1)


class WordRules(NamedTuple):
    """One version of the rules. `spelling` takes a word, and whether to lower-case it."""

    tokenizers: dict[str, Tokenizer]
    spelling: Callable[[str, bool], str]


_WHITESPACE = Tokenizer(r"\S+", pc.ascii_is_printable)
_ENDING = ',.;:!?")'
_PUNCTUATION = "[;!|]|,(?!\\d)|。|，|、".encode()
# Chinese and Japanese put no spaces between words, so each of these characters stands alone.
_ALONE = r"[\p{Han}\p{Hiragana}]"
_UNPRINTED = r"\xad|\x1b\[[0-9;]*m"  # soft hyphens and terminal colours


def _first_words() -> Tokenizer:
    """Letters, digits and marks, joined across an apostrophe, a hyphen or a decimal point."""
    letter = rf"[[\p{{L}}\p{{N}}_]--{_ALONE}]"
    run = rf"{letter}[{letter}\p{{M}}\u200c\u200d]*"
    word = rf"{_ALONE}\p{{M}}*|{run}(?:(?:['-]|(?<=\d)[.,](?=\d)){run})*"
    replacements = ("’", "'"), (_UNPRINTED, "")
    return Tokenizer(word, pc.ascii_is_alnum, replacements, _NEVER, _PUNCTUATION, _ENDING)


def _composed(word: str) -> str:
    """NFC. Python sorts a run of marks in quadratic time, so those of a long word go in sorted."""
    if len(word) > 64 and not unicodedata.is_normalized("NFC", word):
        apart = "".join(unicodedata.normalize("NFD", letter) for letter in word)
        runs = itertools.groupby(apart, lambda letter: unicodedata.combining(letter) > 0)
        word = "".join("".join(sorted(run, key=unicodedata.combining)) for _, run in runs)
    return unicodedata.normalize("NFC", word)


def _first_spelling(word: str, lowercase: bool) -> str:
    return _composed(word.lower() if lowercase else word)


def _later_words(keeps_signs: bool) -> Tokenizer:
    """Also keeps abbreviations and emoji, drops outer underscores, and makes an address a gap.

    With `keeps_signs`, C++, C#, #tea, @ann and 10:30 stay whole.
    """
    letter = rf"[[\p{{L}}\p{{N}}]--{_ALONE}]"
    run = rf"{letter}[{letter}\p{{M}}\u200c\u200d]*+"
    initials = r"(?:Ph|\p{LC})\.(?:\p{LC}\.)*\p{LC}(?:\.|(?![\p{L}\p{N}]))"
    domain = r"\.(?:com|org|net|edu|gov|io)\b"
    joint = r"['-]|_++|(?<=\d)[.,](?=\d)|(?<=[lL])·(?=[lL])|(?<=\p{Lu})&(?=\p{Lu})|[׳״]"
    part = rf"(?:(?=.h?\.){initials}|{run}(?:{domain})?)"
    emoji = r"(?=[[\p{Extended_Pictographic}\p{Regional_Indicator}]--[©®™‼⁉]])\X"
    # In a run of flags, \X would count back to its start for each one.
    emoji = r"\p{Regional_Indicator}{2}(?=\p{Regional_Indicator})|" + emoji
    tag = ""
    if keeps_signs:
        tag = rf"(?:[#@](?<![{letter}#@&].))?"
        part += r"(?:(?:\+\+(?<=[A-Za-z]..)\d*+|#(?<=(?<![A-Za-z0-9])[A-Za-z].))(?![A-Za-z0-9+#]))?"
        joint += r"|:(?<=\d.)(?=\d)"
    word = rf"{tag}{part}(?:(?:{joint}){part})*+|{_ALONE}\p{{M}}*|{emoji}"

    rest = rf"[^\s<>\"\u3000-\u303f\uff00-\uffef{_ALONE}\p{{Extended_Pictographic}}]*+"
    host = r"[A-Za-z0-9-]{1,63}+(?:\.[A-Za-z0-9-]{1,63}+){1,8}+"
    link = rf"(?:[A-Za-z]{{2,9}}://|(?:www|WWW)\.(?=\w)|{host}(?<=[a-z]{{2}})/){rest}"
    # The look-ahead spares most words the search for each kind of address.
    address = rf"(?=[\w+-]{{1,64}}+[.:@]\S)(?:{link}|[A-Za-z0-9._+-]{{1,64}}+@{host})"
    replacements = (
        (_UNPRINTED, ""),
        ("[\u200e\u200f\u2060\ufeff\ufe0e\ufe0f]", ""),  # they change only how a text is shown
        ("[’‘´`ʼ＇]", "'"),
        ("[\u2010\u2011]", "-"),
        (r"\.[A-Z](?<=\b[A-Z]\.[A-Z])(?![\w.])", r"\g<0>."),  # U.S is U.S.
    )
    return Tokenizer(word, pc.ascii_is_alnum, replacements, address, _PUNCTUATION, _ENDING)


# Ligatures, and letters or digits in another width, shape or font. Plain NFKC would also make
# "x2" of "x²", and take Thai and Korean letters apart.
_VARIANT = re.compile(
    "[ĲĳĿŀſ\ufb00-\ufdf9\ufe80-\ufefc０-９Ａ-Ｚａ-ｚ\uff66-\uff9f\U0001d400-\U0001d7ff]"
)
_APOSTROPHE, _HYPHEN = re.compile("[’ʼ＇]"), re.compile("[\u2010\u2011]")
_DOTTED_I = re.compile("i\u0307+")


def _second_spelling(word: str, lowercase: bool) -> str:
    if word.isascii():
        return word.lower() if lowercase else word
    usual = _VARIANT.sub(lambda found: unicodedata.normalize("NFKC", found[0]), word)
    usual = _HYPHEN.sub("-", _APOSTROPHE.sub("'", usual))
    if lowercase:  # Python lowers İ to an i with a second dot
        usual = _DOTTED_I.sub("i", usual.lower())
    usual = _composed(usual)
    return word if usual == word else _second_spelling(usual, lowercase)


RULES = {
    1: WordRules({"words": _first_words(), "whitespace": _WHITESPACE}, _first_spelling),
    2: WordRules({"words": _later_words(False), "whitespace": _WHITESPACE}, _second_spelling),
    3: WordRules({"words": _later_words(True), "whitespace": _WHITESPACE}, _second_spelling),
}
LATEST_RULES = max(RULES)

# Thai, Lao, Myanmar, Khmer, kana and Han.
UNSPACED_SCRIPT = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u4e00-\u9fff]")
SEGMENTING_HINT = (
    "this script puts no spaces between its words: split the text with a word segmenter for its "
    'language, and count it with `tokenizer="whitespace"`'
)


def lacks_spaces(words: list[str | int]) -> bool:
    """Whether many of these words are long runs of a script that is written without spaces."""
    texts = (word for word in words if isinstance(word, str) and len(word) >= 16)
    return 4 * sum(bool(UNSPACED_SCRIPT.match(text)) for text in texts) > len(words)
