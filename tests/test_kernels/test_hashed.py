import os
import random
import subprocess
import sys
import unicodedata

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from phsic_kernels.encoders import hashed
from phsic_kernels.encoders.base import composed
from phsic_torch import HashedNgrams


def trigrams(text):
    padded = f" {text.lower()} "
    return {padded[i : i + 3] for i in range(len(padded) - 2)}


def bigrams(text):
    return set(zip(text.lower().split(), text.lower().split()[1:], strict=False))


@pytest.mark.parametrize(
    ("settings", "ngrams"),
    [
        ({"words": (), "chars": (3,)}, trigrams),
        ({"words": (1,), "chars": ()}, lambda text: set(text.lower().split())),
        ({"words": (2,), "chars": ()}, bigrams),
    ],
)
def test_inner_products_are_the_overlaps_of_ngram_sets(settings, ngrams):
    texts = ["the cat sat down", "The Cat ran", "мир и труд", "труд и мир", "हिन्दी भाषा the"]
    vectors = HashedNgrams(16384, style=False, **settings)(texts)
    sets = [ngrams(text) for text in texts]
    expected = [[len(a & b) / (len(a) * len(b)) ** 0.5 for b in sets] for a in sets]
    torch.testing.assert_close(vectors @ vectors.T, torch.tensor(expected))


def test_chinese_characters_and_punctuation_are_words():
    encode = HashedNgrams(16384, chars=(), style=False)
    assert torch.equal(encode("你好, world!"), encode("你 好 , world !"))


def test_style_sees_case_and_the_first_word():
    plain, styled = HashedNgrams(chars=(), style=False), HashedNgrams(chars=())
    for first, second in [("oh no", "Oh no"), ("is it", "it is")]:
        assert torch.equal(plain(first), plain(second))
        assert not torch.equal(styled(first), styled(second))


def test_composed_and_decomposed_accents_are_one():
    assert torch.equal(*HashedNgrams()(["caf\u00e9", "cafe\u0301"]))


def test_marks_are_sorted_in_runs_of_thirty_at_most():
    run = "\u0301\u0316" * 15
    ordered = unicodedata.normalize("NFC", run)
    assert composed(["x" + run]) == ["x" + ordered]
    (long,) = composed(["x" + run * 2000])
    assert long == "x" + "\u034f".join([ordered] * 2000)
    assert composed([long]) == [long]


@settings(derandomize=True, max_examples=60, deadline=None)
@given(st.lists(st.text(st.characters(), max_size=12), max_size=6))
def test_a_vector_does_not_depend_on_its_neighbours(texts):
    encode = HashedNgrams(512, words=(1, 2), chars=(2, 5))
    together = encode(texts)
    assert together.shape == (len(texts), 512)
    for text, vector in zip(texts, together, strict=True):
        assert torch.equal(encode(text)[0], vector)
        assert float(vector.norm()) == pytest.approx(1 if text.strip() else 0, abs=1e-6)


def test_long_inputs_are_cut_into_chunks_without_a_trace():
    texts = ["word " * 40_000, "short one", *(f"text {i}" for i in range(3000))]
    assert torch.equal(HashedNgrams(256)(texts)[[1, -1]], HashedNgrams(256)([texts[1], texts[-1]]))


def test_another_process_gives_the_same_vector():
    code = "import phsic_torch as p; print(p.HashedNgrams(64)('Hi there, 世界').tolist())"
    environment = os.environ | {"PYTHONHASHSEED": "7"}
    printed = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert printed.strip() == str(HashedNgrams(64)("Hi there, 世界").tolist())


@pytest.mark.parametrize(
    "settings", [{"width": 0}, {"width": 10**6}, {"chars": (0,)}, {"words": (), "chars": ()}]
)
def test_bad_settings_are_named(settings):
    with pytest.raises(ValueError, match=next(iter(settings))):
        HashedNgrams(**settings)


@pytest.mark.parametrize(
    "settings", [{}, {"words": (1, 3), "chars": (1, 2, 9)}, {"words": (), "style": False}]
)
def test_a_text_read_in_pieces_gets_the_vector_of_the_whole(settings, monkeypatch):
    draw = random.Random(0)
    parts = ["a", "Bc", "7", " ", "  ", ",", "\n", "\0", "é", "東京", "x" * 25, "!!"]
    texts = ["".join(draw.choices(parts, k=draw.randrange(300))) for _ in range(30)]
    encoder = HashedNgrams(4096, **settings)
    whole = encoder(texts)
    symbols, sizes = hashed._symbols, []
    monkeypatch.setattr(hashed, "_CHUNK_CHARACTERS", 250)
    monkeypatch.setattr(hashed, "_OVERLAP", 200)
    monkeypatch.setattr(hashed, "_symbols", lambda t, d: sizes.append(len(t)) or symbols(t, d))
    assert torch.equal(encoder(texts), whole)
    assert max(sizes) <= 452 < max(map(len, texts)) / 2


def test_every_device_gives_the_same_vectors(device):
    texts = ["Oh, no! 7 cats", "", "東京 " * 50_000]
    encoded = HashedNgrams(64).encode_side(texts, "x", torch.device(device))
    assert encoded.vectors.device.type == device and encoded.usable.tolist() == [True, False, True]
    torch.testing.assert_close(encoded.vectors.cpu(), HashedNgrams(64)(texts))
