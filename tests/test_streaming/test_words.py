import random

import pyarrow as pa
import pytest

from phsic_streaming.settings import format_size, parse_size
from phsic_streaming.words import Vocabulary, distinct_values, tokenize


def tokens(texts, tokenizer="words", lowercase=False, stop_words=()):
    vocabulary = Vocabulary(lowercase, stop_words, 0)
    ids, lengths = tokenize(pa.array(texts, pa.string()), tokenizer, vocabulary)
    words = iter(None if number < 0 else vocabulary.words[number] for number in ids)
    return [[next(words) for _ in range(length)] for length in lengths]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Well, it’s a well-known (odd) fact--no?", "Well it's a well-known odd fact no"),
        ("pay 1,250.50 by 3.Then 'stop'", "pay 1,250.50 by 3 Then stop"),
        ("Große cafe\u0301\u00a0café co\u00adop", "Große café café coop"),
        ("Привет, мир! नमस्ते दुनिया।", "Привет мир नमस्ते दुनिया"),
        ("猫がカメラ2台。", "猫 が カメラ2 台"),
        (" \t... \x1b[32ma_b\x1b[0m ", "a_b"),
    ],
)
def test_the_words_tokenizer(path, text, expected):
    assert tokens([text, "", None, text]) == [expected.split(), [], [], expected.split()]


def test_the_whitespace_tokenizer_agrees_with_str_split(path):
    draw = random.Random(0)
    alphabet = "aaaaaaaab.\0é字  \t\r\n\x0c\u00a0\u2028\u3000"
    texts = ["".join(draw.choices(alphabet, k=draw.randrange(40))) for _ in range(500)]
    assert tokens(texts, "whitespace") == [text.split() for text in texts]
    assert tokens(["", " "], "whitespace") == [[], []]


def test_stop_words_hold_their_place_in_any_case(path):
    assert tokens(["The Cat of ÉTÉ"], lowercase=True, stop_words=["the", "OF"]) == [
        [None, "cat", None, "été"]
    ]


@pytest.mark.parametrize("distinct", [1, 40, 150_000])
def test_distinct_values_are_numbered_by_first_appearance(path, distinct):
    words = ["", *("\0" * (n % 3) + "x" * (n % 19) + str(n // 57) for n in range(distinct))]
    items = [*random.Random(0).choices(words, k=300), *words]
    values, places, firsts = distinct_values(pa.array(["sliced off", *items])[1:])
    values = values.to_pylist()
    assert values == list(dict.fromkeys(items)) == [items[at] for at in firsts]
    assert [values[place] for place in places] == items


def test_sizes_are_binary():
    assert [parse_size(s) for s in ("32MB", "32 mib", "1.5G", 100)] == [2**25, 2**25, 3 << 29, 100]
    assert format_size(2**25) == "32MB" and parse_size(format_size(2**25 + 1)) > 2**25
    with pytest.raises(ValueError, match="such as '32MB'"):
        parse_size("lots")
