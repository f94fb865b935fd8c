"""Our vectors against the library's, for each kind of model, and what becomes of a given one."""

import copy
import json
import pickle
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer import modules
from tokenizers import normalizers

from phsic_kernels.encoders import sentence, sentence_model
from phsic_torch import PHSIC, SentenceEncoder, load, save
from tests.tiny_models import ARCHITECTURES, WORDS, save_transformer, static_model

TEXTS = ["a b", "c", "D e F g", "h i j k l m n o p q r", "café j", "k l m"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_transformer(tmp_path_factory.mktemp("tiny"))


def stacked(*parts, **options):
    return SentenceTransformer(modules=list(parts), device="cpu", **options)


def pooled(folder, mode="mean", **options):
    return [modules.Transformer(folder, **options), modules.Pooling(16, mode)]


def routed(folder):
    routes = {"long": pooled(folder, "cls"), "short": [static_model()[0], modules.Dense(6, 16)]}
    mappings = {("query", None): "short", ("document", None): "long"}
    return stacked(modules.Router(routes, route_mappings=mappings))


def with_pooler(folder):
    output = {"text": {"method": "forward", "method_output_name": "pooler_output"}}
    options = {"modality_config": output, "module_output_name": "sentence_embedding"}
    return stacked(modules.Transformer(folder, **options))


def words():
    from sentence_transformers.sentence_transformer.modules.tokenizer import WhitespaceTokenizer

    return modules.WordEmbeddings(WhitespaceTokenizer(WORDS, []), torch.randn(len(WORDS), 16))


MODELS = {
    "dense": lambda f: stacked(*pooled(f, "max"), modules.Dense(16, 8), modules.Normalize()),
    "truncated": lambda f: stacked(*pooled(f, "lasttoken"), modules.Dropout(0.5), truncate_dim=4),
    "prompts": lambda f: stacked(
        modules.Transformer(f),
        modules.Pooling(16, include_prompt=False),
        prompts={"query": "query: ", "document": "passage: "},
    ),
    "default prompt": lambda f: stacked(*pooled(f), prompts={"z": "z "}, default_prompt_name="z"),
    "lengths": lambda f: stacked(*pooled(f, query_length=3, document_length=5)),
    "router": routed,
    "pooler": with_pooler,
    "static": lambda f: static_model(),
    "lstm": lambda f: stacked(words(), modules.LSTM(16, 4), modules.Pooling(8)),
    "bag": lambda f: stacked(modules.BoW(WORDS)),
}


def assert_as_the_library(encoder, model):
    for side, method in [("x", model.encode_query), ("y", model.encode_document)]:
        torch.testing.assert_close(encoder(TEXTS, side), method(TEXTS, convert_to_tensor=True))


@pytest.mark.parametrize("kind", [*ARCHITECTURES, *MODELS])
def test_vectors_are_those_of_encode_query_and_encode_document(kind, folder, tmp_path):
    if kind in MODELS:
        model = MODELS[kind](folder)
    else:
        model = SentenceTransformer(save_transformer(tmp_path, kind=kind), device="cpu")
    assert_as_the_library(SentenceEncoder(model), model)
    together, apart = (SentenceEncoder(model, inner_layer=True) for _ in range(2))
    torch.testing.assert_close(together(TEXTS), torch.cat([apart(text) for text in TEXTS]))


def test_a_router_that_knows_neither_task_takes_its_default_route(folder):
    model = stacked(modules.Router({"a": pooled(folder), "b": pooled(folder, "cls")}, "b"))
    with pytest.warns(UserWarning, match="default route"):
        vectors = SentenceEncoder(model)(TEXTS)
    torch.testing.assert_close(vectors, model.encode(TEXTS, convert_to_tensor=True))


@pytest.mark.parametrize(("length", "kept"), [(None, "m n o p q r"), (4, "q r")])
def test_keeping_the_end_keeps_the_prompt(folder, length, kept):
    model = stacked(*pooled(folder, query_length=length), prompts={"query": "query: "})
    expected = model.encode_query([kept, "a"], convert_to_tensor=True)
    torch.testing.assert_close(SentenceEncoder(model, keep="end")([TEXTS[3], "a"]), expected)


def test_keeping_the_end_keeps_a_chat_template(folder, tmp_path):
    chat = shutil.copytree(folder, tmp_path / "chat")
    (chat / "chat_template.jinja").write_text("y {{ messages[-1]['content'] }} z")
    model = stacked(*pooled(str(chat)))
    assert model.preprocess(["a"])["input_ids"].shape == (1, 3)
    expected = model.encode_query(["m n o p q r"], convert_to_tensor=True)
    torch.testing.assert_close(SentenceEncoder(model, keep="end")(TEXTS[3]), expected)


def test_a_half_checkpoint_runs_in_float32(tmp_path):
    folder = save_transformer(tmp_path, dtype=torch.bfloat16)
    peer = SentenceTransformer(folder, device="cpu", model_kwargs={"dtype": torch.float32})
    given = SentenceTransformer(folder, device="cpu")
    assert_as_the_library(SentenceEncoder(folder), peer)
    assert_as_the_library(SentenceEncoder(given), peer)
    assert given.dtype == torch.bfloat16


def test_auto_precision_follows_the_hardware(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
    monkeypatch.setattr(torch.backends.mkldnn, "is_available", lambda: True)
    auto = SentenceEncoder(folder, precision="auto", cache=tmp_path)
    assert torch.equal(auto(TEXTS), SentenceEncoder(folder, precision="bfloat16")(TEXTS))
    model = PHSIC(auto).fit(TEXTS[:3], TEXTS[:3])
    save(model, tmp_path / "saved")
    scores = model.score(TEXTS[:3], TEXTS[:3])

    monkeypatch.setattr(torch.cpu, "get_capabilities", dict)
    elsewhere = load(tmp_path / "saved").score(TEXTS[:3], TEXTS[:3])
    torch.testing.assert_close(elsewhere, scores, rtol=0.05, atol=0)
    full = SentenceEncoder(folder, cache=tmp_path)(TEXTS)
    monkeypatch.delattr(sentence.SentenceModel, "embed")
    assert torch.equal(auto(TEXTS), full)


def train(model):
    model(model.preprocess(TEXTS))["sentence_embedding"].square()[:, 0].sum().backward()
    torch.optim.SGD(model.parameters(), 0.1).step()


def lower_case(model):
    model.tokenizer.backend_tokenizer.normalizer = normalizers.Lowercase()


CHANGES = {
    "training": ("dense", train),
    "data": ("dense", lambda m: m[2].linear.weight.data[3].add_(1)),
    "pooler": ("pooler", lambda m: m[0].auto_model.pooler.dense.bias.data.add_(1)),
    "routed pooling": (
        "router",
        lambda m: m[0].sub_modules["long"].__setitem__(1, modules.Pooling(16)),
    ),
    "normaliser": ("dense", lower_case),
    "length": ("dense", lambda m: setattr(m, "max_seq_length", 3)),
    "prompt": ("dense", lambda m: m.prompts.update(query="query: ")),
}


@pytest.mark.filterwarnings("ignore:the sentence model of")
@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_object_gives_fresh_vectors_that_do_not_reach_its_base(change, folder, tmp_path):
    kind, alter = CHANGES[change]
    model = MODELS[kind](folder)
    base, encoder = copy.deepcopy(model), SentenceEncoder(model, cache=tmp_path)
    encoder(TEXTS[2:4]), encoder(TEXTS[2:4], "y")
    alter(model)
    assert_as_the_library(encoder, model)
    assert_as_the_library(SentenceEncoder(model, cache=tmp_path), model)
    assert_as_the_library(SentenceEncoder(base, cache=tmp_path), base)


def test_a_write_that_a_glance_misses_is_found_by_hashing(monkeypatch):
    monkeypatch.setattr(sentence_model, "_glance", lambda model: [])
    monkeypatch.setattr(sentence_model, "_HASHING_SHARE", float("inf"))
    model = static_model()
    encoder = SentenceEncoder(model)
    encoder(TEXTS)
    model[0].embedding.weight.data[WORDS.index("c")] += 1
    with pytest.warns(UserWarning, match="fit again"):
        assert_as_the_library(encoder, model)


def test_a_given_model_is_left_as_it_was(folder):
    model = stacked(*pooled(folder))
    model[0].auto_model.eval()  # as it is after loading, inside modules that are in training mode

    def state():
        parts = [(m.training, len(m._forward_hooks)) for m in model.modules()]
        grads = [p.requires_grad for p in model.parameters()]
        return parts, grads, model.tokenizer.backend_tokenizer.to_str()

    before = state()
    SentenceEncoder(model, keep="end", inner_layer=True)(TEXTS)
    assert state() == before


def test_other_threads_may_use_the_object_and_copy_the_encoder(folder):
    model = stacked(*pooled(folder))
    texts = [f"{a} {b} c d e f g h i {a}" for a in "abcdefgh" for b in "abcde"]
    expected = SentenceEncoder(folder, keep="end", inner_layer=True)(texts)
    theirs = model.encode(texts[:3], convert_to_tensor=True)
    encoder, done = SentenceEncoder(model, keep="end", inner_layer=True), threading.Event()

    def meddle():
        while not done.is_set():
            torch.testing.assert_close(model.encode(texts[:3], convert_to_tensor=True), theirs)
            for twin in (copy.deepcopy(encoder), pickle.loads(pickle.dumps(encoder))):
                torch.testing.assert_close(twin(texts[:2]), expected[:2])

    with ThreadPoolExecutor(1) as pool:
        meddling = pool.submit(meddle)
        try:
            torch.testing.assert_close(torch.cat([encoder(text) for text in texts]), expected)
        finally:
            done.set()
        meddling.result()


def test_a_worker_unpacks_a_given_model_once(folder):
    model = stacked(*pooled(folder))
    encoder = SentenceEncoder(model)
    message = pickle.dumps([encoder, encoder.with_inner_layer(True)])
    first, second = (pickle.loads(message)[0] for _ in range(2))
    assert first.load_model() is second.load_model()
    assert message.count(b"word_embeddings") == pickle.dumps(first).count(b"word_embeddings") > 0
    assert_as_the_library(second, model)


@pytest.fixture
def hub_cache(tmp_path, monkeypatch):
    """A function that puts a model's revision in an empty hub cache. The hub is unreachable."""

    def put(repository, revision, seed):
        root = tmp_path / f"models--{repository.replace('/', '--')}"
        plain = save_transformer(tmp_path / f"plain{seed}", seed)
        model = stacked(*pooled(plain), modules.Normalize())
        model.save(str(root / "snapshots" / revision), create_model_card=False)
        (root / "refs").mkdir(exist_ok=True)
        (root / "refs" / "main").write_text(revision)
        return root / "snapshots" / revision

    monkeypatch.setenv("SENTENCE_TRANSFORMERS_HOME", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return put


def test_a_saved_model_keeps_to_its_revision(hub_cache, tmp_path):
    hub_cache("someone/tiny", "a" * 40, seed=0)
    model = PHSIC("someone/tiny").fit(TEXTS[:3], TEXTS[:3])
    save(model, tmp_path / "saved")
    hub_cache("someone/tiny", "b" * 40, seed=1)
    pair = TEXTS[:3], TEXTS[:3]
    torch.testing.assert_close(load(tmp_path / "saved").score(*pair), model.score(*pair))
    assert not torch.allclose(PHSIC("someone/tiny").fit(*pair).score(*pair), model.score(*pair))


def test_a_revision_that_is_gone_gives_way_to_the_same_weights_only(hub_cache, tmp_path):
    first, pair = hub_cache("someone/tiny", "a" * 40, seed=0), (TEXTS[:3], TEXTS[:3])
    model = PHSIC("someone/tiny").fit(*pair)
    save(model, tmp_path / "saved")
    shutil.rmtree(first)
    hub_cache("someone/tiny", "b" * 40, seed=0)
    torch.testing.assert_close(load(tmp_path / "saved").score(*pair), model.score(*pair))
    hub_cache("someone/tiny", "c" * 40, seed=1)
    with pytest.raises(ValueError, match="has changed"):
        load(tmp_path / "saved").score(*pair)


def test_cached_weights_alone_are_not_taken_for_a_whole_model(hub_cache):
    snapshot = hub_cache("sentence-transformers/tiny", "a" * 40, seed=0)
    assert SentenceEncoder("tiny")("a").shape == (1, 16)
    (snapshot / "modules.json").unlink()
    with pytest.raises(OSError, match=r"'tiny'.*Check the name and the network"):
        SentenceEncoder("tiny")("a")


def test_a_model_with_its_own_code_is_refused_for_that(folder, tmp_path):
    path = shutil.copytree(folder, tmp_path / "own") / "config.json"
    own = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"}}
    path.write_text(json.dumps(json.loads(path.read_text()) | own))
    with pytest.raises(OSError, match=r"pass SentenceTransformer\(name, trust_remote_code=True\)"):
        SentenceEncoder(path.parent)("a")
