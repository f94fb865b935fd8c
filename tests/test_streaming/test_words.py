import random
import unicodedata

import numpy as np
import pyarrow as pa
import pytest

from phsic_streaming import words
from phsic_streaming.settings import format_size, parse_size
from phsic_streaming.word_rules import RULES
from phsic_streaming.words import Vocabulary, distinct_values, tokenize


def tokens(backend, texts, tokenizer="words", lowercase=False, stop_words=(), rules=3):
    vocabulary = Vocabulary(lowercase, stop_words, 0, rules)
    ids, lengths = tokenize(
        pa.array(texts, pa.string()), RULES[rules].tokenizers[tokenizer], vocabulary, backend
    )
    found = iter(None if number < 0 else vocabulary.words.at([number])[0] for number in ids)
    return [[next(found) for _ in range(length)] for length in lengths]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Well, it’s a well-known (odd) fact--no?", "Well it's a well-known odd fact no"),
        ("pay 1,250.50 by 3.Then 'stop'", "pay 1,250.50 by 3 Then stop"),
        ("Große cafe\u0301\u00a0café co\u00adop", "Große café café coop"),
        ("Привет, мир! नमस्ते दुनिया।", "Привет мир नमस्ते दुनिया"),
        ("猫がカメラ2台。", "猫 が カメラ2 台"),
        (" \t... \x1b[32ma_b\x1b[0m ", "a_b"),
        (
            "_very_ __good__ well\u2011known col·lecció coŀla",
            "very good well-known col·lecció col·la",
        ),
        ("ﬁne ｆｉｎｅ don´t ｶﾞ x² น้ำ", "fine fine don't ガ x² น้ำ"),
        (
            "the U.S., U.S non-U.S. U.S.-led e.g. Ph.D. AT&T",
            "the U.S. U.S. non-U.S. U.S.-led e.g. Ph.D. AT&T",
        ),
        ("I❤️you 👨‍👩‍👧👍🏽 🇫🇷 Tea®", "I ❤ you 👨‍👩‍👧 👍🏽 🇫🇷 Tea"),
        ("Amazon.com and/or 3.5/5 end.Next", "Amazon.com and or 3.5 5 end Next"),
    ],
)
def test_the_words_tokenizer(backend, text, expected):
    assert tokens(backend, [text, "", None, text]) == [expected.split(), [], [], expected.split()]


@pytest.mark.parametrize(
    ("text", "now", "before"),
    [
        ("C++, (C#) C/C++11 g++'s", "C++ C# C C++11 g++'s", "C C C C 11 g s"),
        ("#tea! @ann: 用C#写#茶", "#tea @ann 用 C# 写 茶", "tea ann 用 C 写 茶"),
        ("at 10:30, 9:00-17:30:15.", "at 10:30 9:00-17:30:15", "at 10 30 9 00-17 30 15"),
        ("a++b 1++ page#top ##x &#39; no# a:1 2: 3", *["a b 1 page top x 39 no a 1 2 3"] * 2),
        ("🇫🇷🇩🇪🇮🇹🇫 a", *["🇫🇷 🇩🇪 🇮🇹 🇫 a"] * 2),
    ],
)
def test_signs_stay_in_words_from_the_third_rules_on(backend, text, now, before):
    assert tokens(backend, [text]) == [now.split()]
    assert tokens(backend, [text], rules=2) == [before.split()]


@pytest.mark.parametrize("rules", RULES)
def test_long_runs_of_marks_are_composed_as_unicode_does(rules):
    draw, spelling = random.Random(0), RULES[rules].spelling
    for _ in range(50):
        word = "".join(draw.choices("aéᄀ\u1161" + "\u0301\u0323\u0344\u0f73\u0345" * 5, k=100))
        assert spelling(word, False) == unicodedata.normalize("NFC", word)
    assert RULES[3].spelling("İ" + "\u0307" * 2000, True) == "i"


@pytest.mark.parametrize(
    "address",
    ["https://a.org/b?c=d-e#f", "(www.a.de)", "<a.b+c@d.co.uk>", "t.co/Ab1", "ftp://1.2.3.4/é."],
)
def test_an_address_is_a_gap(backend, address):
    assert tokens(backend, [f"see {address} now"]) == [["see", None, "now"]]


@pytest.mark.parametrize("lowercase", [False, True])
def test_a_usual_spelling_is_its_own(lowercase):
    draw, spelling = random.Random(0), RULES[2].spelling
    alphabet = "iIİa\u0307\u0323\u0345ΣſﬁĿŉʼ’ｶﾞＩ\ufb1f\u2011"
    for _ in range(3000):
        word = spelling("".join(draw.choices(alphabet, k=4)), lowercase)
        assert spelling(word, lowercase) == word


def test_the_vocabulary_agrees_with_a_dict(monkeypatch):
    monkeypatch.setattr(words, "_REMEMBERED_SPELLINGS", 20)
    draw, vocabulary, ids = random.Random(0), Vocabulary(True, (), 0, 2), {}
    for _ in range(150):
        numbers = draw.choices(range(5000), k=draw.choice([0, 1, 5, 200]))
        batch = [draw.choice([n, f"{n}", f"É{n}", f"é{n}"]) for n in numbers]
        usual = [word.lower() if isinstance(word, str) else word for word in batch]
        assert vocabulary.add(batch).tolist() == [ids.setdefault(w, len(ids)) for w in usual]
        integers = np.array([*numbers[:50], -3, 2**63 - 1])
        expected = [ids.setdefault(number, len(ids)) for number in integers.tolist()]
        assert vocabulary.add_integers(integers).tolist() == expected
        vocabulary.hashes("cpu")
        if draw.random() < 0.1:
            ids = dict(list(ids.items())[:-30])
            vocabulary.truncate(len(ids))
    assert vocabulary.words[:] == list(ids) and vocabulary.find("absent") == -1
    restored = Vocabulary(True, (), 0, 2)
    restored.restore(vocabulary.to_state())
    assert [restored.find(word) for word in ids] == list(ids.values())
    assert restored.hashes("cpu").equal(vocabulary.hashes("cpu"))


def test_the_whitespace_tokenizer_agrees_with_str_split(backend):
    draw = random.Random(0)
    alphabet = "aaaaaaaab.\0é字  \t\r\n\x0c\u00a0\u2028\u3000"
    texts = ["".join(draw.choices(alphabet, k=draw.randrange(40))) for _ in range(500)]
    assert tokens(backend, texts, "whitespace") == [text.split() for text in texts]
    assert tokens(backend, ["", " "], "whitespace") == [[], []]


def test_stop_words_hold_their_place_in_any_case(backend):
    assert tokens(backend, ["The Cat of ÉTÉ"], lowercase=True, stop_words=["the", "OF"]) == [
        [None, "cat", None, "été"]
    ]


@pytest.mark.parametrize("distinct", [1, 40, 150_000])
def test_distinct_values_are_numbered_by_first_appearance(backend, distinct):
    words = ["", *("\0" * (n % 3) + "x" * (n % 19) + str(n // 57) for n in range(distinct))]
    items = [*random.Random(0).choices(words, k=300), *words]
    values, places, firsts = distinct_values(pa.array(["sliced off", *items])[1:], backend)
    values = values.to_pylist()
    assert values == list(dict.fromkeys(items)) == [items[at] for at in firsts]
    assert [values[place] for place in places] == items


def test_sizes_are_binary():
    assert [parse_size(s) for s in ("32MB", "32 mib", "1.5G", 100)] == [2**25, 2**25, 3 << 29, 100]
    assert format_size(2**25) == "32MB" and parse_size(format_size(2**25 + 1)) > 2**25
    for size in ("lots", "256", "256 "):
        with pytest.raises(ValueError, match="with a unit, such as '32MB'"):
            parse_size(size)
