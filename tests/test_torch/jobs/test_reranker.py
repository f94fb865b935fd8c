import copy
import json
import math
import pickle
import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
import torch
from matplotlib.figure import Figure
from torch.nn.functional import normalize

from phsic_torch import (
    PHSIC,
    Cosine,
    HashedNgrams,
    Index,
    KernelPMI,
    Reranker,
    evaluate,
    load,
    plot_heatmap,
    read_conversations,
    read_pairs,
    save,
)
from phsic_torch.data.pairs import as_conversations
from phsic_torch.evaluation import drawn_questions
from phsic_torch.judging.replies import signals
from phsic_torch.judging.replies.guards import hashed_words
from tests.oracles import assert_close
from tests.run_cli import run_cli

ENCODER = HashedNgrams(192, chars=())
NARROW = HashedNgrams(32, chars=())
FIXTURES = Path(__file__).parents[2] / "fixtures"


def chats(count, seed):
    """Only a chat's first turn names its topic, and its later questions are all alike."""
    generator = random.Random(seed)

    def said(stem, topic):
        words = [f"{stem}{topic}{generator.choice('abc')}" for _ in range(3)]
        return " ".join([*words, *(f"w{generator.randrange(300)}" for _ in range(2))])

    topics = (generator.randrange(8) for _ in range(count))
    return [[said("ask", t), said("go", ""), said("answer", t)] for t in topics]


def exchanges(count, seed):
    return [turns[:2] for turns in chats(count, seed)], [turns[2] for turns in chats(count, seed)]


CONTEXTS, REPLIES = exchanges(150, seed=1)
SHIFTED = REPLIES[1:] + REPLIES[:1]


@pytest.fixture(scope="module")
def model():
    return Reranker(ENCODER).fit(*exchanges(400, seed=0))


@pytest.fixture
def few_words(monkeypatch):
    """Beside a function, a fit has a wide kernel of words, which takes most of its time."""
    monkeypatch.setattr("phsic_torch.scoring.space._LEXICAL_WIDTH", 128)


def share_won(model, rivals, contexts=CONTEXTS):
    return float((model.score(contexts, REPLIES) > model.score(contexts, rivals)).float().mean())


def test_the_history_decides_where_the_last_turn_cannot(model):
    assert share_won(model, SHIFTED) > 0.88  # one rival in eight has the same topic
    assert share_won(model, SHIFTED, [turns[-1] for turns in CONTEXTS]) < 0.65


def test_echoes_and_repeats_lose_even_when_reworded(model):
    for back in (1, 2):
        assert share_won(model, [turns[-back] for turns in CONTEXTS]) == 1
    assert share_won(model, [f"Well, {c[-1].rpartition(' ')[0].upper()}!" for c in CONTEXTS]) > 0.9


def test_jumbled_and_looped_replies_lose_and_a_terse_one_loses_nothing(model):
    assert share_won(model, [" ".join(reply.split()[::-1]) for reply in REPLIES]) > 0.95
    assert share_won(model, [f"{reply} {reply}" for reply in REPLIES]) == 1
    assert {row["signal"]: row["effect"] for row in model.explain("Tea?", "Yes.")}["form"] == 0


def test_an_answer_in_the_words_of_its_question_is_no_echo(model):
    def as_echo(reply):
        rows = model.explain("When is the last train?", reply)
        return {row["signal"]: row["effect"] for row in rows}["echo"]

    assert as_echo("The last train is at ten.") == 0
    assert as_echo("So when is the last train?") < -20


def test_repeated_rows_change_no_score():
    contexts, replies = exchanges(100, seed=0)
    once, thrice = (Reranker(NARROW).fit(contexts * n, replies * n) for n in (1, 3))
    assert thrice.n_pairs == 300
    assert_close(thrice.score(CONTEXTS, REPLIES), once.score(CONTEXTS, REPLIES), 0.01)


def test_replies_that_many_rows_share_keep_the_scores_probabilities():
    def sorted_by_reply(count, seed):
        talks = sorted(chats(count, seed))
        return [turns[0] for turns in talks], [f"desk{turns[0][3]}" for turns in talks]

    model = Reranker(ENCODER).fit(*sorted_by_reply(200, seed=0))
    questions, desks = sorted_by_reply(80, seed=1)
    # The right one of eight desks is true eight times for each time that it is random.
    assert float(model.score(questions, desks).mean()) == pytest.approx(8 / 9, abs=0.12)
    assert float(model.score(questions, desks[40:] + desks[:40]).mean()) < 0.1


def test_on_unlike_text_it_goes_by_cosine_though_that_told_nothing_in_the_fit(model):
    generator = random.Random(0)
    words = [[f"z{generator.randrange(10**6)}" for _ in range(8)] for _ in range(100)]
    contexts, replies = [" ".join(w[:5]) for w in words], [" ".join(w[:2:-1]) for w in words]
    rows = evaluate(None, (contexts, replies), encoder=ENCODER, models={"mine": model})
    assert rows[-1]["recall_at_1"] > 0.75  # chance is 0.1, and cosine 0.95


def test_one_context_is_compared_once_for_all_its_replies(model, monkeypatch):
    shapes, whole = [], signals.overlap

    def overlap(turns, slots, *others):
        shapes.append(tuple(slots.shape))
        return whole(turns, slots, *others)

    monkeypatch.setattr(signals, "overlap", overlap)
    model.score([SHIFTED[:32]], REPLIES)
    assert shapes == [(1, 32)]


def test_it_keeps_no_texts_vector_and_no_word_that_few_texts_had():
    contexts, replies = exchanges(100, seed=0)
    for at in range(9):
        replies[at] += " pin 4821" if at < 4 else " usual words"
    signals = Reranker(ENCODER).fit(contexts, replies).fitted().signals
    texts = ENCODER([*replies, *(turn for turns in contexts for turn in turns)])
    assert (normalize(signals.anchors) @ normalize(texts).T).max() < 0.98
    assert signals.rarity.frequencies[signals.rarity.frequencies > 0].min() == 5
    words = hashed_words(["pin 4821 usual words"], torch.device("cpu"))[1]
    assert torch.isin(words, signals.fluency.counted[0].words).tolist() == [0, 0, 1, 1]


def test_a_score_is_the_probability_against_a_random_reply(model):
    true, wrong = model.score(CONTEXTS, REPLIES), model.score(CONTEXTS, SHIFTED)
    # A reply of the right topic is true eight times for each time that it is random.
    assert float(true.median()) == pytest.approx(8 / 9, abs=0.1)
    assert float(true.mean() + wrong.mean()) == pytest.approx(1, abs=0.1)
    assert float(wrong.median()) < 0.05
    # It outscores the other seven topics, and half of its own.
    assert float(model.percentile(CONTEXTS, REPLIES).median()) == pytest.approx(93.75, abs=5)


def test_every_way_of_asking_gives_the_same_scores(model, device):
    model = copy.deepcopy(model).to(device)
    contexts, replies = [CONTEXTS[0], CONTEXTS[1][1:], CONTEXTS[2]], REPLIES[:3]
    matrix = model.score_matrix(contexts, replies).cpu()
    assert_close(model.score(contexts, replies), matrix.diagonal(), 1e-4)
    assert_close(model.score(iter(zip(contexts, replies, strict=True))), matrix.diagonal(), 1e-4)
    assert_close(model.score(contexts[1][0], replies), matrix[1], 1e-4)
    assert float(model.score(contexts[0], replies[0])) == pytest.approx(
        float(matrix[0, 0]), abs=1e-5
    )
    messages = [{"role": "system", "content": "Be brief."}]
    messages += [
        {"role": r, "content": t} for r, t in zip(("user", "assistant"), contexts[0], strict=True)
    ]
    assert_close(model.score(messages, replies), matrix[0], 1e-4)
    hits = model.rank(messages, replies, return_documents=True)
    assert [hit["text"] for hit in hits] == [
        replies[at] for at in matrix[0].argsort(descending=True)
    ]
    assert_close([hit["score"] for hit in hits], matrix[0].sort(descending=True).values, 1e-4)


def test_large_matrices_are_measured_in_pieces_to_the_same_result(model, monkeypatch):
    whole = model.score_matrix(CONTEXTS[:9], REPLIES[:20])
    monkeypatch.setattr("phsic_torch.judging.replies.signals._SIGNALS_AT_ONCE", 7)
    monkeypatch.setattr("phsic_torch.judging.replies.fitted._PAIRS_AT_ONCE", 50)
    assert_close(model.score_matrix(CONTEXTS[:9], REPLIES[:20]), whole, 1e-4)


def test_a_long_history_keeps_its_newest_turns(model):
    turns = [*REPLIES[:100], *CONTEXTS[0]]
    assert torch.equal(model.score([turns], REPLIES), model.score([turns[-32:]], REPLIES))


def test_blank_sides_have_no_score_and_blank_turns_are_skipped(model):
    with pytest.warns(UserWarning, match="2 of 3 rows"):
        scores = model.score([[], CONTEXTS[0], ["", *CONTEXTS[0], " "]], ["a", "", REPLIES[0]])
    assert scores[:2].isnan().all()
    assert float(scores[2]) == pytest.approx(float(model.score(CONTEXTS[0], REPLIES[0])), abs=1e-5)
    assert model.rank("a", []) == [] and len(model.score([], [])) == 0


def test_the_effects_add_up_to_the_log_odds(model):
    rows = model.explain(CONTEXTS[0], REPLIES[0])
    expected = float(model.score(CONTEXTS[0], REPLIES[0]).logit())
    assert sum(row["effect"] for row in rows) == pytest.approx(expected, abs=0.01)
    assert model.explain(CONTEXTS[0], CONTEXTS[0][-1])[0]["signal"] == "echo"


@pytest.mark.usefixtures("few_words")
def test_negatives_from_a_file_are_learnt_and_each_turn_is_encoded_once_a_call(model, write):
    def spoilt(reply):
        return reply.rpartition(" ")[0] + " whatever"

    rows = []
    for number, (context, reply) in enumerate(zip(*exchanges(300, seed=2), strict=True)):
        rows.append({"context": context, "response": reply, "label": 1})
        rows += [{"context": context, "response": spoilt(reply), "label": 0}] * (number % 3 == 0)
    calls = []

    def encode(texts):
        calls.append(texts)
        return ENCODER(texts)

    path = write("labelled.jsonl", "".join(json.dumps(row) + "\n" for row in rows))
    taught = Reranker(encode).fit(read_conversations(path))
    assert taught.n_pairs == 300
    rivals = list(map(spoilt, REPLIES))
    assert share_won(taught, rivals) > 0.95 > share_won(model, rivals)
    calls.clear()
    taught.score([["a"], ["a", "b"], ["a", "b", "c"]], ["d", "d", "e"])
    assert Counter(text for texts in calls for text in texts) == Counter("abcde")


@pytest.mark.parametrize("method", ["exact", "faiss", "ivf"])
def test_a_search_gives_the_models_own_best(model, method, tmp_path):
    index = model.index(REPLIES[:100], method=method)
    index.search(CONTEXTS[:1])
    save(index.add(REPLIES[100:]), tmp_path / "index")
    assert isinstance(index, Index)
    for searched in (index, load(tmp_path / "index"), pickle.loads(pickle.dumps(index))):
        for context, hits in zip(CONTEXTS[:5], searched.search(CONTEXTS[:5], 3), strict=True):
            expected = model.rank(context, REPLIES, 3)
            assert [hit["corpus_id"] for hit in hits] == [hit["corpus_id"] for hit in expected]
            assert hits[0]["score"] == pytest.approx(expected[0]["score"], abs=1e-4)


@pytest.mark.usefixtures("few_words")
def test_a_search_matches_a_name_that_training_never_saw():
    def pairs(names):
        return [
            (f"who is {name}", f"w{at % 7} {name} lives in w{at % 11}")
            for at, name in enumerate(names)
        ]

    def blind(texts):
        return [[1, len(text) % 5, text.count("w1")] for text in texts]

    model = Reranker(blind).fit(pairs(f"n{at}" for at in range(100)))
    queries, documents = zip(*pairs(f"m{at}" for at in range(600)), strict=True)
    found = model.index(documents).search(queries[::20], 1)
    assert [hits[0]["corpus_id"] for hits in found] == list(range(0, 600, 20))
    assert (
        model.rank(["w1 n1 lives in w1", "who is n1"], ["w1 n1 lives in w1", "n1 lives in w3"])[0][
            "corpus_id"
        ]
        == 1
    )


@pytest.mark.parametrize("compact", [False, True])
def test_it_survives_saving(model, tmp_path, compact):
    save(model, tmp_path / "model", compact=compact)
    expected = model.score(CONTEXTS, SHIFTED)
    assert_close(
        load(tmp_path / "model").score(CONTEXTS, SHIFTED), expected, 0.02 if compact else 1e-6
    )


def test_a_cluster_fits_the_same_model(model, cluster):
    shared = Reranker(ENCODER).fit(*exchanges(400, seed=0), client=cluster)
    assert_close(
        shared.score(CONTEXTS, REPLIES, client=cluster), model.score(CONTEXTS, REPLIES), 0.05
    )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["a"] * 3, ["b"] * 3), "at least 10"),
        ((CONTEXTS, ["same"] * 150), "all alike"),
        ((CONTEXTS, REPLIES[1:]), "150 rows"),
        ((CONTEXTS, REPLIES, [["x"]]), "each of the 150"),
        ((np.ones((20, 3)), np.ones((20, 3))), "take vectors"),
    ],
)
def test_a_failed_fit_says_why_and_changes_nothing(model, arguments, message):
    with pytest.raises((ValueError, TypeError), match=message):
        model.fit(*arguments)
    assert model.n_pairs == 400


def test_wrong_responses_come_from_other_conversations():
    talks = [[f"{talk} {turn}" for turn in range(5)] for talk in range(6)]
    pairs = [(turns[:at], turns[at]) for turns in talks for at in range(1, 5)]
    talk_of = drawn_questions(as_conversations(pairs), 10, seed=0).candidates // 4
    assert (talk_of[:, 1:] != talk_of[:, :1]).all()


def test_evaluate_sets_it_beside_bm25_and_counts_echoes(model):
    rows = evaluate(
        None, (CONTEXTS, REPLIES), encoder=ENCODER, models={"mine": model}, candidates=2
    )
    echoes = {row["scorer"]: row["beats_echo"] for row in rows}
    assert echoes == {"chance": 0.5, "cosine": 0, "bm25": 0, "mine": 1}
    assert rows[-1]["recall_at_1"] > 0.85


def test_the_commands_take_it(write, tmp_path, monkeypatch):
    def ok(*arguments, **options):
        result = run_cli(*arguments, **options)
        assert result.code == 0, result.err
        return result.out.splitlines()

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(HashedNgrams.__init__, "__defaults__", (128,))
    write("chats.jsonl", "".join(json.dumps({"turns": turns}) + "\n" for turns in chats(40, 0)))
    write("replies.txt", "\n".join(REPLIES))
    ok("fit", "chats.jsonl", "--encoder", "hashed", "-o", "m")
    model = load("m")
    scores = list(map(float, ok("score", "m", "chats.jsonl", "--score-only")))
    assert_close(scores, model.score(read_conversations("chats.jsonl")), 1e-4)
    ok("index", "m", "replies.txt", "-o", "i")
    best = model.rank(CONTEXTS[0], REPLIES)[0]
    messages = [{"role": "user", "content": turn} for turn in CONTEXTS[0]]
    for command, query in (("rerank", "m"), CONTEXTS[0]), (("search", "i"), messages):
        (reply,) = ok(*command, stdin=json.dumps({"query": query, "candidates": REPLIES}))
        assert json.loads(reply)["results"][0]["corpus_id"] == best["corpus_id"]
    table = ok("explain", "m", "--pair", "b c", "a d e", "--history", "a d e")
    assert table[1].startswith("echo\t")
    refused = run_cli("fit", "chats.jsonl", "--measure", "reranker", "--ridge", "1", "-o", "m")
    assert "--ridge applies only" in refused.err


@pytest.mark.usefixtures("few_words")
def test_a_score_does_not_depend_on_the_other_rows():
    def signed(texts):
        return [[math.sin(len(text)), math.cos(3 * len(text))] for text in texts]

    model = Reranker(signed).fit(*exchanges(100, seed=0))
    short = [turns[-1:] for turns in CONTEXTS[:40]]
    together = model.score([*short, REPLIES[:5]], REPLIES[:41])[:40]
    assert_close(together, model.score(short, REPLIES[:40]), 1e-4)


def test_conversations_in_memory_are_read_as_a_file_of_them_is(write):
    talks = chats(4, seed=0)
    messages = [[{"role": "user", "content": turn} for turn in turns] for turns in talks]
    path = write("chats.jsonl", "".join(json.dumps({"turns": turns}) + "\n" for turns in talks))
    for source in (talks, messages, [{"messages": row} for row in messages]):
        ((contexts, replies),) = as_conversations(source).batches(100)
        assert list(zip(contexts.listed(), replies.listed(), strict=True)) == list(
            read_conversations(path)
        )


def test_rows_of_a_data_set_are_understood_and_swapped_arguments_refused(model):
    row = {"messages": [{"role": "system", "content": "Be brief."}, *CONTEXTS[0]]}
    replies = [{"role": "assistant", "content": REPLIES[0]}, {"text": REPLIES[1]}]
    assert model.rank(row, replies) == model.rank(CONTEXTS[0], REPLIES[:2])
    assert len(model.score([row, row], replies)) == 2
    with pytest.raises(TypeError, match="context first"):
        model.rank(REPLIES, "Tea?")


def test_version_1_files_open_whole():
    """They are never regenerated. The model has a history and was given negatives."""
    context = ["I must get home.", "When is the last train?"]
    replies = [
        "The last train is at ten.",
        "Add some salt.",
        "I cannot say.",
        "When is the last train?",
        "火车十点开。",
    ]
    expected = [-9.535, -1.745, -1.436, -11.62, -1.372]
    for kind in ("reranker", "compact-reranker"):
        scores = load(FIXTURES / f"{kind}.v1.phsic").score([context], replies)
        assert scores.logit().tolist() == pytest.approx(expected, abs=0.02)
    (hits,) = load(FIXTURES / "reranker-index.v1.phsic").search([context])
    found = {hit["text"]: math.log(hit["score"] / (1 - hit["score"])) for hit in hits}
    assert [found[reply] for reply in replies] == pytest.approx(expected, abs=0.02)


def test_a_heatmap_shows_its_probabilities_under_the_last_turns(model):
    ax = plot_heatmap(model, CONTEXTS[:2], REPLIES[:3], ax=Figure().subplots())
    assert_close(ax.images[0].get_array().data, model.score_matrix(CONTEXTS[:2], REPLIES[:3]), 1e-6)
    assert ax.get_yticklabels()[0].get_text() == CONTEXTS[0][-1]


@pytest.mark.parametrize("scorer", [PHSIC, KernelPMI])
def test_a_kernel_scorer_reads_a_conversation_as_its_last_turns(scorer, write, monkeypatch):
    def encode(texts):
        return ENCODER(texts)[:, :32] + 1

    default = Cosine(encode).encoder
    for module in ("phsic_kernels.kernels.base", "phsic_torch.scoring.space"):
        monkeypatch.setattr(f"{module}.default_encoder", lambda **_: default)
    path = write("chats.jsonl", "".join(json.dumps({"turns": t}) + "\n" for t in chats(20, 0)))
    actual, expected = (scorer().fit(read(path)) for read in (read_conversations, read_pairs))
    assert_close(actual.score(read_conversations(path)), expected.score(read_pairs(path)), 1e-5)


def test_the_spelling_of_an_accent_and_outer_spaces_change_no_score(model):
    scores = model.score(["Caf\u00e9?", " Cafe\u0301? "], ["Th\u00e9.", "The\u0301. "])
    assert float(scores[0]) == pytest.approx(float(scores[1]), rel=1e-4)
