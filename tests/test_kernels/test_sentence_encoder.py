import multiprocessing
import pickle
import shutil
import sqlite3
import stat
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from phsic_kernels.encoders.sentence import EmbeddingCache
from phsic_kernels.encoders.sentence_model import SentenceModel
from phsic_torch import PHSIC, InputError, KernelPMI, SentenceEncoder, filter_pairs, load, save
from tests.tiny_models import save_transformer, static_model

XS = ["a b", "c", "d e f g", "a b", "h i", "café j"]
YS = ["c", "d e f g", "k", "l m", "n", "o p q"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_transformer(tmp_path_factory.mktemp("tiny"))


@pytest.fixture(scope="module")
def peer(folder):
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(folder, device="cpu")


@pytest.fixture
def encoded(monkeypatch):
    """Every text that reaches a model."""
    texts, embed = [], SentenceModel.embed

    def noting(self, batch, *rest):
        texts.extend(batch)
        return embed(self, batch, *rest)

    monkeypatch.setattr(SentenceModel, "embed", noting)
    return texts


def test_embeddings_are_those_of_sentence_transformers(folder, peer):
    for model, source in [(peer, folder), (peer, peer), (static_model(), static_model())]:
        expected = model.encode(XS, convert_to_tensor=True)
        torch.testing.assert_close(SentenceEncoder(source)(XS), expected)
    assert SentenceEncoder(folder)([]).shape == (0, 16)


def test_the_inner_layer_is_the_mean_of_the_middle_hidden_state(folder, peer):
    tokens = peer.tokenizer(["d e f g"], return_tensors="pt")
    middle = peer[0].auto_model(**tokens, output_hidden_states=True).hidden_states[1].mean(dim=1)
    vectors = SentenceEncoder(folder, inner_layer=True)(["d e f g", "a b c d e f g"])
    torch.testing.assert_close(vectors[:1, 16:], middle / middle.norm())


def test_half_precision_is_close_and_leaves_a_given_model_alone(peer):
    fast = SentenceEncoder(peer, precision="bfloat16")(XS)
    assert 0 < (fast - peer.encode(XS, convert_to_tensor=True)).abs().max() < 0.05
    assert next(peer.parameters()).dtype == torch.float32


@pytest.mark.parametrize("scorer", [PHSIC, KernelPMI])
def test_each_distinct_text_is_encoded_once(folder, encoded, scorer):
    scorer(SentenceEncoder(folder)).fit(XS, YS).score([*XS, "cafe\u0301 j"], [*YS, "c"])
    assert sorted(encoded) == sorted({*XS, *YS})


def test_the_filter_encodes_each_text_once(folder, encoded):
    xs = [f"{a} {b}" for a in "abcdef" for b in "ghijk"]
    filter_pairs(xs, xs[::-1], keep=0.5, model=PHSIC(SentenceEncoder(folder)))
    assert sorted(encoded) == sorted(xs)


def test_texts_are_tokenised_once_and_cached_chunk_by_chunk(folder, peer, monkeypatch, encoded):
    texts = [f"{a} {b} " * n for a in "abc" for b in "de" for n in (1, 2, 3)]
    long = ["a b " * 20, "c " * 30]
    expected = peer.encode([*texts, *long], prompt="k ", convert_to_tensor=True)
    encoder, seen, tokenise = (
        SentenceEncoder(folder, prompt_x="k "),
        [],
        type(peer.tokenizer).__call__,
    )
    encoder("a")

    def noting(self, text, *rest, **options):
        seen.extend(text)
        return tokenise(self, text, *rest, **options)

    monkeypatch.setattr(type(peer.tokenizer), "__call__", noting)
    monkeypatch.setattr("phsic_kernels.encoders.sentence._CHUNK_TEXTS", 7)
    torch.testing.assert_close(encoder(texts[:3]), expected[:3])
    for _ in range(2):
        torch.testing.assert_close(encoder([*texts, *long]), expected)
    assert sorted(encoded) == sorted(["a", *texts, *long])
    assert [seen.count("k " + text) for text in texts] == [1] * len(texts)


def test_short_texts_are_not_padded_to_one_long_one(folder, peer, monkeypatch):
    texts = ["a b c d e f g h", *"abcdefghijklmnopqrstuvwxyz"]
    encoder, batches, batch = SentenceEncoder(folder), [], SentenceModel._padded
    encoder("warm")

    def noting(self, tokens, rows, device):
        batches.append(len(rows))
        return batch(self, tokens, rows, device)

    monkeypatch.setattr(SentenceModel, "_padded", noting)
    torch.testing.assert_close(encoder(texts), peer.encode(texts, convert_to_tensor=True))
    assert batches == [1, 26]


def test_batch_size_does_not_matter(folder):
    model = PHSIC(SentenceEncoder(folder)).fit(XS, YS)
    alone = SentenceEncoder(folder)
    singly = torch.cat([model.score(alone(x), alone(y)) for x, y in zip(XS, YS, strict=True)])
    assert (singly - model.score(XS, YS)).abs().max() < 1e-4 * singly.std()


def test_an_e5_model_gets_a_prompt_per_side_which_is_saved(folder, peer, tmp_path):
    e5 = shutil.copytree(folder, tmp_path / "e5-small-v2")
    encoder = SentenceEncoder(e5, cache=tmp_path / "cache")
    for side, prompt in [("x", "query: "), ("y", "passage: ")]:
        expected = peer.encode([prompt + "a"], convert_to_tensor=True)
        torch.testing.assert_close(encoder("a", side), expected)
    model = PHSIC(encoder).fit(XS, YS)
    save(model, tmp_path / "model")
    renamed = load(tmp_path / "model", encoder=folder)
    torch.testing.assert_close(renamed.score(XS, YS), model.score(XS, YS))


def test_a_prompt_stored_as_passage_is_used():
    model = static_model()
    model.prompts = {"query": "", "document": "", "passage": "passage: "}
    expected = model.encode(["passage: a"], convert_to_tensor=True)
    torch.testing.assert_close(SentenceEncoder(model)("a", "y"), expected)


def test_truncation_warns_once_and_can_keep_the_end(folder):
    long = ["a " * 1000 + last for last in "bc"]
    model = PHSIC(SentenceEncoder(folder)).fit(XS, YS)
    for _ in range(2):  # the second time from the cache
        with pytest.warns(UserWarning, match="2 texts are longer") as caught:
            assert len(model.score(long, ["a", "a"]).unique()) == 1
        assert len(caught) == 1
    ends = SentenceEncoder(folder, keep="end")(long)
    torch.testing.assert_close(ends, SentenceEncoder(folder)(["a " * 7 + last for last in "bc"]))


def test_the_cache_is_keyed_by_weights_and_settings_not_by_name(tmp_path, encoded):
    def encode(**settings):
        encoded.clear()
        vectors = SentenceEncoder(tmp_path / "model", cache=tmp_path / "cache", **settings)("a b")
        return vectors, len(encoded)

    save_transformer(tmp_path / "model")
    (first, runs), (again, reruns) = encode(), encode()
    assert (runs, reruns, encode(prompt_x="c ")[1]) == (1, 0, 1)
    assert torch.equal(first, again)
    save_transformer(tmp_path / "model", seed=1)
    assert not torch.allclose(encode()[0], first)


def test_a_broken_off_fit_reuses_its_embeddings(folder, tmp_path, encoded):
    def broken():
        yield XS, YS
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        PHSIC(SentenceEncoder(folder, cache=tmp_path)).fit(broken())
    PHSIC(SentenceEncoder(folder, cache=tmp_path)).fit(XS, YS)
    assert len(encoded) == len({*XS, *YS})


def test_a_damaged_cache_is_not_believed(folder, tmp_path, encoded):
    expected = SentenceEncoder(folder, cache=tmp_path)(XS)
    with sqlite3.connect(tmp_path / "embeddings.sqlite") as database:
        database.execute("UPDATE embeddings SET value = zeroblob(length(value))")
    assert torch.equal(SentenceEncoder(folder, cache=tmp_path)(XS), expected)
    (tmp_path / "embeddings.sqlite").write_bytes(damaged := b"not a database" * 500)
    encoder = SentenceEncoder(folder, cache=tmp_path)
    encoded.clear()
    with pytest.warns(UserWarning, match="embeddings.sqlite.*delete it") as caught:
        assert torch.equal(encoder(XS), expected) and torch.equal(encoder(XS), expected)
    assert len(caught) == 1 and len(encoded) == len(set(XS))
    assert (tmp_path / "embeddings.sqlite").read_bytes() == damaged


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no such modes")
def test_only_its_owner_can_read_a_cache(tmp_path):
    file = tmp_path / "new" / "embeddings.sqlite"
    EmbeddingCache(file.parent).put({b"key": b"value"})
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file.parent, file)] == [0o700, 0o600]
    file.chmod(0o644)
    assert EmbeddingCache(file.parent).get([b"key"]) == {b"key": b"value"}
    assert stat.S_IMODE(file.stat().st_mode) == 0o600


def test_with_no_folder_only_what_outgrows_memory_is_written(monkeypatch):
    monkeypatch.setattr("phsic_kernels.encoders.sentence._MEMORY_BYTES", 25)
    monkeypatch.setattr("phsic_kernels.encoders.sentence._TEMPORARY_BYTES", 70)
    cache, rows = EmbeddingCache(None), {bytes([n]): bytes([n]) * 10 for n in range(9)}
    keys = list(rows)
    for count, key in enumerate(keys[:8], 1):
        cache.put({key: rows[key]})
        assert cache.get(keys) == {key: rows[key] for key in keys[:count]}
        assert len(cache._held) <= 2 and (cache._connection is None) == (count <= 2)
    with pytest.warns(UserWarning, match="starts afresh"):
        cache.put({keys[8]: rows[keys[8]]})
    assert cache.get(keys) == {key: rows[key] for key in keys[6:]}


def test_every_device_gives_the_same_embeddings(folder, device):
    texts = [*XS, " ", "a b " * 20]
    encoder = SentenceEncoder(folder, inner_layer=True)
    encoded = encoder.encode_side(texts, "x", torch.device(device))
    assert encoded.vectors.device.type == device and encoded.truncated == 1
    expected = SentenceEncoder(folder).encode_side(texts, "x", torch.device("cpu")).vectors
    torch.testing.assert_close(encoded.vectors.cpu(), expected, atol=1e-4, rtol=1e-4)


def write_rows(folder, name):
    warnings.simplefilter("error")
    cache = EmbeddingCache(folder)
    for i in range(60):
        cache.put({f"{name}{i}".encode(): bytes([i]) * 999})


def test_two_processes_share_a_cache(tmp_path):
    writers = [multiprocessing.Process(target=write_rows, args=(tmp_path, name)) for name in "ab"]
    for writer in writers:
        writer.start()
    for writer in writers:
        writer.join()
    assert [writer.exitcode for writer in writers] == [0, 0]
    expected = {f"{name}{i}".encode(): bytes([i]) * 999 for name in "ab" for i in range(60)}
    assert EmbeddingCache(tmp_path).get(list(expected)) == expected


def test_a_changed_or_missing_model_is_reported(tmp_path):
    folder = save_transformer(tmp_path / "model")
    model = KernelPMI(SentenceEncoder(folder)).fit(XS, YS)
    save(model, tmp_path / "saved")
    torch.testing.assert_close(load(tmp_path / "saved").score(XS, YS), model.score(XS, YS))
    save_transformer(tmp_path / "model", seed=1)
    with pytest.raises(ValueError, match="has changed"):
        load(tmp_path / "saved").score(XS, YS)
    shutil.rmtree(folder)
    with pytest.raises(OSError, match="does not exist"):
        load(tmp_path / "saved").score(XS, YS)


def test_a_nameless_model_is_handed_back_at_load(tmp_path):
    model = PHSIC(static_model()).fit(XS, YS)
    save(model, tmp_path / "saved")
    with pytest.raises(InputError, match="encoder="):
        load(tmp_path / "saved")
    restored = load(tmp_path / "saved", encoder=static_model())
    assert torch.equal(restored.score(XS, YS), model.score(XS, YS))


def test_threads_score_alike(folder, device):
    texts = [[f"{a} {b} {c}" for b in "abcdefgh" for c in "xyz"] for a in "abcdefgh"]
    shared, apart = (KernelPMI(folder, device=device).fit(XS, YS) for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda column: shared.score(column, column[::-1]), texts))
    for column, scores in zip(texts, results, strict=True):
        torch.testing.assert_close(scores, apart.score(column, column[::-1]), atol=1e-4, rtol=1e-4)


def test_a_worker_loads_the_model_once_for_all_its_tasks(folder, encoded):
    model = KernelPMI(SentenceEncoder(folder)).fit(XS, YS)
    first, second = (pickle.loads(pickle.dumps(model)) for _ in range(2))
    encoded.clear()
    for received in (first, second):
        torch.testing.assert_close(received.score(["a"], ["z"]), model.score(["a"], ["z"]))
    assert sorted(encoded) == ["a", "a", "z", "z"]  # once here, and once for both tasks
