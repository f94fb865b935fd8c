import struct
import zipfile

import fsspec
import numpy as np
import pytest

from phsic_torch import PHSIC, WordVectors, load, save


def vectors_from(tmp_path, content, name="vectors.txt", **settings):
    (tmp_path / name).write_bytes(content)
    return WordVectors(tmp_path / name, **settings)


@pytest.mark.parametrize("header", [b"", b"3 2\n", b"\xef\xbb\xbf3 2\r\n"])
def test_sum_and_mean_with_or_without_a_header(tmp_path, header):
    content = header + b"cat 1 2\ndog 3 6 \r\nCat 9 9\n"
    texts = ["cat dog", "DOG, unknown!", "Cat", "unknown"]
    assert vectors_from(tmp_path, content)(texts).tolist() == [[2, 4], [3, 6], [9, 9], [0, 0]]
    assert vectors_from(tmp_path, content, pooling="sum")("cat dog dog").tolist() == [[7, 14]]


def test_the_last_fields_are_the_vector(tmp_path):
    encoder = vectors_from(tmp_path, b"2 2\nnew york 1 2\nyork 3 4\n")
    assert encoder("york").tolist() == [[3, 4]]
    assert list(encoder._load()[0]) == ["york", "new york"]


BINARY = b"2 2\na " + struct.pack("<2f", 1, 1) + b"b " + struct.pack("<2f", 2, 2)


@pytest.mark.parametrize("content", [b"a 1 1\nb 2 2\n", BINARY], ids=["text", "binary"])
@pytest.mark.parametrize("suffix", ["gz", "BZ2", "xz", "zst", "lz4"])
def test_limit_and_compression(tmp_path, suffix, content):
    with fsspec.open(tmp_path / f"packed.{suffix}", "wb", compression="infer") as file:
        file.write(content)
    packed, name = (tmp_path / f"packed.{suffix}").read_bytes(), f"v[1].txt.{suffix}"
    assert packed != content
    with pytest.raises(ValueError, match="cannot be read"):
        vectors_from(tmp_path, packed[:-12], name)("a")
    encoder = vectors_from(tmp_path, packed, name, limit=1)
    assert encoder(["a", "b"]).tolist() == [[1, 1], [0, 0]]


def test_a_model_on_word_vectors_scores_alike_on_every_device(tmp_path, device):
    encoder, texts = vectors_from(tmp_path, b"a 1 2\nb 3 1\nc 0 4\n"), ["a", "b c", "c"]
    expected = PHSIC(encoder).fit(texts, texts).score(texts, texts)
    scores = PHSIC(encoder, device=device).fit(texts, texts).score(texts, texts)
    np.testing.assert_allclose(scores.cpu(), expected, atol=1e-6)


@pytest.mark.parametrize(
    ("content", "problem"),
    [
        (b"a 1 2\nb 1\n", "line 2"),
        (b"5 2\na 1 2\n", "1 of 5"),
        (b"just words\n", "line 1"),
        (b"a 1 nan\n", "NaN"),
        (b"", "line 1"),
    ],
)
def test_a_broken_file_is_named(tmp_path, content, problem):
    with pytest.raises(ValueError, match=f"vectors.txt.*{problem}"):
        vectors_from(tmp_path, content)("a")


def test_a_model_notices_that_its_vectors_changed_or_moved(tmp_path):
    model = PHSIC(vectors_from(tmp_path, b"a 1 2\nb 3 1\n")).fit(["a", "b"], ["b", "a"])
    save(model, tmp_path / "model")
    (tmp_path / "vectors.txt").rename(tmp_path / "moved.txt")
    with pytest.raises(FileNotFoundError, match=r"vectors\.txt"):
        load(tmp_path / "model").score("a", "b")
    vectors_from(tmp_path, b"a 1 2\nb 3 2\n")
    with pytest.raises(ValueError, match="changed"):
        load(tmp_path / "model").score("a", "b")
    moved = load(tmp_path / "model", encoder=tmp_path / "moved.txt")
    assert moved.score("a", "b") == model.score("a", "b")


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("euclidean_vectors.bin", {"binary": True}),
        ("lee_fasttext.vec", {}),
        ("test_glove.txt", {"no_header": True}),
        ("pang_lee_polarity_fasttext.vec", {"encoding": "cp1252", "unicode_errors": "replace"}),
    ],
)
def test_real_files_agree_with_gensim(data, name, options):
    from gensim.models import KeyedVectors

    peer = KeyedVectors.load_word2vec_format(data / "vectors" / name, **options)
    words = [word for word in peer.index_to_key if word.split() == [word]]
    np.testing.assert_allclose(WordVectors(data / "vectors" / name)(words), peer[words], atol=1e-6)


def test_fasttext_binary_agrees_with_its_text_twin(data):
    binary, text = (WordVectors(data / f"vectors/crime-and-punishment.{s}") for s in ("bin", "vec"))
    words = [word for word in text._load()[0] if word != "</s>"]  # which has no subwords
    np.testing.assert_allclose(binary(words), text(words), atol=1e-4)


def zipped(path, members):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return WordVectors(path)


@pytest.mark.parametrize("content", [b"a 1 2\n", b"1 2\na " + struct.pack("<2f", 1, 2)])
def test_a_zip_of_one_vector_file_is_read(tmp_path, content):
    members = {"v/": "", "v/words": content, "v/README.txt": "Hi", "__MACOSX/v/._words": "?"}
    assert zipped(tmp_path / "v.zip", members)("a").tolist() == [[1, 2]]
    with pytest.raises(ValueError, match=r"zip archive of 2 files \(50d.txt, 100d.txt\)"):
        zipped(tmp_path / "v.zip", {"50d.txt": content, "100d.txt": content})("a")
    with pytest.raises(ValueError, match=r"cut\.zip cannot be read"):
        vectors_from(tmp_path, (tmp_path / "v.zip").read_bytes()[:-30], "cut.zip")("a")


def test_a_supervised_fasttext_model_is_refused_as_such(tmp_path):
    settings = struct.pack("<14id", 793712314, 12, 2, 5, 5, 1, 5, 1, 3, 3, 0, 0, 0, 100, 1e-4)
    with pytest.raises(ValueError, match=r"supervised fastText model.*\.vec"):
        vectors_from(tmp_path, settings + struct.pack("<3i2q", 3, 1, 2, 9, -1), "v.bin")("a")
