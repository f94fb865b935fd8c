import json
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch
from torch.nn.functional import normalize

from phsic_kernels.encoders import sentence, static
from phsic_torch import PHSIC, KernelPMI, Reranker, StaticEncoder, filter_pairs, load, save
from phsic_torch.scoring.space import Tally
from tests import tiny_models
from tests.run_cli import run_cli
from tests.tiny_models import WORDS

FIXTURE = Path(__file__).parents[1] / "fixtures" / "phsic-static.v1.phsic"
ROWS = torch.randn(len(WORDS), 6, generator=torch.Generator().manual_seed(0))
XS = [f"{a} {b}" for a in "abcdefghijkl" for b in "mnopqrstuv"]
YS = [f"{x[0]} z {x[2]} {'wxy'[at % 3]}" for at, x in enumerate(XS)]


def model2vec_folder(folder, **tensors):
    """As model2vec's `save_pretrained` writes one."""
    folder.mkdir(exist_ok=True)
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    tokenizer = tiny_models._tokenizer()
    tokenizer.enable_truncation(4)
    tokenizer.enable_padding(pad_id=1)
    tokenizer.save(str(folder / "tokenizer.json"))
    module = {"idx": 0, "name": "0", "path": "."}
    module["type"] = "sentence_transformers.models.StaticEmbedding"
    (folder / "modules.json").write_text(json.dumps([module]))
    (folder / "config.json").write_text(json.dumps({"model_type": "model2vec"}))
    return folder


def means(rows, texts):
    bags = [[WORDS.index(word) for word in text.split()] for text in texts]
    return normalize(torch.stack([rows[bag].float().mean(dim=0) for bag in bags]))


@pytest.fixture(scope="module")
def shared_folder(tmp_path_factory):
    return model2vec_folder(tmp_path_factory.mktemp("static") / "model", embeddings=ROWS)


@pytest.fixture(autouse=True)
def cache(shared_folder, monkeypatch):
    monkeypatch.setenv("PHSIC_CACHE", str(shared_folder.parent / "cache"))
    return shared_folder.parent / "cache"


def test_a_text_is_the_mean_of_all_its_known_tokens(shared_folder, device):
    texts = [
        "a b b",
        "unknown c",
        "cafe\u0301",
        "café " * 900 + "b " * 900,
        "d \ud800",
        "unknown",
        " ",
    ]
    found = StaticEncoder(shared_folder).encode_side(texts, "x", torch.device(device))
    expected = means(ROWS, ["a b b", "c", "café", "café b", "d"])
    torch.testing.assert_close(found.vectors[:5].cpu(), expected, atol=1e-4, rtol=0)
    assert found.usable.tolist() == [True] * 5 + [False] * 2
    assert StaticEncoder(shared_folder)([]).shape == (0, 6)


def test_a_quantised_model2vec_folder_is_read_with_its_mapping_and_weights(tmp_path):
    rows, mapping = (ROWS[:5] * 40).to(torch.int8), torch.arange(len(WORDS)) % 5
    weights = torch.linspace(0.1, 2, len(WORDS))
    model2vec_folder(tmp_path, embeddings=rows, mapping=mapping, weights=weights)
    expected = means(rows[mapping] * weights[:, None], YS)
    torch.testing.assert_close(StaticEncoder(tmp_path)(YS), expected)


@pytest.mark.parametrize("kind", ["bert", "t5"])
def test_a_transformer_gives_its_word_table_by_folder_or_as_an_object(kind, tmp_path):
    from sentence_transformers import SentenceTransformer

    model = SentenceTransformer(tiny_models.save_transformer(tmp_path, kind=kind), device="cpu")
    rows = model[0].auto_model.get_input_embeddings().weight.data
    expected, encoders = means(rows, ["a b", "[UNK]"]), [*map(StaticEncoder, (tmp_path, model))]
    rows.zero_()
    for encoder in [*encoders, *pickle.loads(pickle.dumps(encoders))]:
        torch.testing.assert_close(encoder(["a b", "unknown"]), expected)


def test_remembered_tokens_are_bounded_and_change_nothing(shared_folder, monkeypatch):
    monkeypatch.setattr(static, "_REMEMBERED_CHARACTERS", 500)
    encoder = StaticEncoder(shared_folder)
    for at in range(0, 100, 5):
        torch.testing.assert_close(encoder(YS[at : at + 9]), means(ROWS, YS[at : at + 9]))
        assert len(encoder._table._ids) < 25
    assert len(pickle.dumps(encoder)) < 600


def test_once_the_table_is_cached_no_run_imports_transformers(shared_folder, cache, tmp_path):
    save(PHSIC(StaticEncoder(shared_folder)).fit(XS, YS), tmp_path / "model")
    program = (
        "import sys, phsic_torch; phsic_torch.load(sys.argv[1]).score(['a'], ['b']);"
        "sys.exit('transformers' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "model"], check=True)
    assert {path.stat().st_mode & 0o077 for path in cache.glob("word-tables/*")} == {0}


def test_a_saved_model_follows_a_moved_table_and_refuses_a_changed_one(shared_folder, tmp_path):
    folder = model2vec_folder(tmp_path / "first", embeddings=ROWS)
    model = KernelPMI(f"static:{folder}", lexical_weight=0).fit(XS, YS)
    save(model, tmp_path / "model")
    moved = shutil.move(folder, tmp_path / "moved")
    with pytest.raises(OSError, match="first does not exist"):
        load(tmp_path / "model").score(XS, YS)
    for given in (moved, StaticEncoder(moved)):
        found = load(tmp_path / "model", encoder=given).score(XS, YS)
        torch.testing.assert_close(found, model.score(XS, YS))
    assert StaticEncoder(moved).same_as(StaticEncoder(shared_folder))
    model2vec_folder(moved, embeddings=ROWS.flip(0))
    with pytest.raises(ValueError, match="has changed since this model was fitted"):
        load(tmp_path / "model", encoder=moved).score(XS, YS)
    assert not StaticEncoder(moved).same_as(StaticEncoder(shared_folder))


def test_it_searches_filters_and_is_known_to_the_commands(shared_folder, tmp_path, write):
    name = f"static:{shared_folder}"
    model = KernelPMI(name, lexical_weight=0).fit(XS, YS)
    save(model.index(YS), tmp_path / "index")
    best = load(tmp_path / "index").search(XS[7], 1)[0][0]["corpus_id"]
    assert best == model.score(XS[7], YS).argmax()
    wrong = [*YS[:-2], YS[0], YS[1]]
    scores = filter_pairs(list(zip(XS, wrong, strict=True)), model=PHSIC(name), keep=0.5).scores
    assert scores[-2:].mean() < scores[:-2].mean()
    pairs = write("pairs.tsv", "".join(f"{x}\t{y}\n" for x, y in zip(XS, YS, strict=True)))
    run_cli("fit", pairs, "--measure", "phsic", "--encoder", name, "-o", tmp_path / "model")
    assert "StaticEncoder" in repr(load(tmp_path / "model"))


def test_the_default_table_is_read_as_its_own_tokeniser_would(monkeypatch):
    monkeypatch.delenv("PHSIC_CACHE")
    encoder = StaticEncoder()
    texts = ["Don't  re-read\tit, Zoë!", "我不知道 👍 a\x1fb", "unbelievably " * 400]
    table = encoder._table
    bags = [table.tokenizer.encode(text, add_special_tokens=False).ids for text in texts]
    expected = torch.stack([torch.from_numpy(table.rows[bag]).mean(dim=0) for bag in bags])
    torch.testing.assert_close(encoder(texts), normalize(expected), atol=1e-4, rtol=0)


def test_with_no_model_named_a_fit_takes_a_table_that_reads_its_script(shared_folder, monkeypatch):
    monkeypatch.delenv("PHSIC_CACHE")
    monkeypatch.setattr(sentence, "MULTILINGUAL_MODEL", str(shared_folder))
    foreign = [f"{x} 你好吗" for x in XS]
    for kind, encoder, xs, name in [
        (KernelPMI, "static", foreign, str(shared_folder)),
        (PHSIC, "static", foreign, str(shared_folder)),
        (PHSIC, "static", XS, sentence.DEFAULT_MODEL),
        (PHSIC, f"static:{sentence.DEFAULT_MODEL}", foreign, sentence.DEFAULT_MODEL),
    ]:
        assert kind(encoder).fit(xs, YS).fitted().space.recipes["x"].main.encoder.name == name


def test_the_first_saved_files_still_give_their_scores(monkeypatch):
    monkeypatch.delenv("PHSIC_CACHE")
    scores = load(FIXTURE).score("Is it raining?", ["Take an umbrella.", "On platform one."])
    assert scores.tolist() == pytest.approx([0.002155, -0.005123], abs=1e-5)
    reranker = load(FIXTURE.with_name("reranker-static.v1.phsic"))
    scores = reranker.score("Is it raining?", ["Take an umbrella.", "On platform one."])
    assert scores.tolist() == pytest.approx([0.7781, 0.6316], abs=1e-3)


def test_a_reranker_compares_texts_without_what_they_all_share(tmp_path):
    encoder = StaticEncoder(model2vec_folder(tmp_path / "table", embeddings=ROWS + 5))
    found = Reranker(encoder).fit(XS, YS).fitted().signals.encode(XS, "x", Tally()).embedding
    assert (encoder(XS) @ encoder(XS).T).mean() > 0.9 > 0.05 > (found @ found.T).mean()
