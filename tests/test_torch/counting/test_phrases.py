import collections
import gzip
import itertools
import math
import pickle
import random
from pathlib import Path

import pytest

from phsic_torch import Phrases, load, save
from phsic_torch.counting import batching
from tests.run_cli import run_cli

FIXTURE = Path(__file__).parents[2] / "fixtures" / "phrases.v1.phsic"
TEXTS = [
    f"The Secretary of State, {n} of the {n + 50}, is in New York. Peace, at last! {n}"
    for n in range(10, 16)
]


def by_definition(documents, connectors, min_count, threshold):
    counts = collections.Counter(
        tuple(run[at : at + size])
        for document in documents
        for run in (list(group) for _, group in itertools.groupby(document, ".".__eq__))
        for size in range(1, 6)
        for at in range(len(run) - size + 1)
        if run[0] != "."
    )
    n = sum(count for words, count in counts.items() if len(words) == 1)
    for words, count in counts.items():
        content = [at for at, word in enumerate(words) if word not in connectors]
        if count >= min_count and len(content) > 1 and content[-1] - content[0] + 1 == len(words):
            score = min(
                math.log(count * n / counts[words[: i + 1]] / counts[words[j:]])
                for i, j in itertools.pairwise(content)
            ) / math.log(n / count)
            if score >= threshold:
                yield "_".join(words), pytest.approx(score), count


@pytest.mark.parametrize("as_texts", [False, True])
def test_scores_and_counts_follow_the_definition(monkeypatch, device, as_texts):
    monkeypatch.setattr(batching, "_CHARACTERS_PER_BATCH", 2000)
    draw = random.Random(0)
    pieces = [*"abcdefg..", "of", "the", "a of b", "c d e", "f of the g a", "b c of d e f"]
    documents = [" ".join(draw.choices(pieces, k=draw.randrange(20))).split() for _ in range(200)]
    given = list(map(" ".join, documents)) if as_texts else documents
    model = Phrases(4, 0.1, connectors=["OF", "the"], device=device).fit(iter(given))
    expected = sorted(by_definition(documents, {"of", "the"}, 4, 0.1))
    assert sorted(model.lists()) == expected
    assert {phrase.count("_") for phrase in model} == {1, 2, 3, 4}


def test_no_phrase_spans_punctuation_a_blank_line_or_two_documents():
    assert set(Phrases().fit(TEXTS)) == {"secretary_of_state", "new_york"}
    for documents in (["war. Peace"], ["war\n\npeace"], ["war", "peace"], ['war!" peace']):
        assert not Phrases(1).fit(documents).lists()
    for tokens in (["war", "?", "peace"], ["war", None, "peace"], ["war.”", "peace"]):
        assert not Phrases(1).fit([tokens]).lists()
    assert list(Phrases(1).fit(["北京 大学", "don’t-care\nÉTÉ"])) == ["don't-care_été", "北京_大学"]


def test_merging_keeps_everything_but_the_gaps_inside_phrases():
    model = Phrases().fit(TEXTS)
    text = ' "NEW  York"; new. York, new\n\nyork\tsecretary of state of new'
    merged = ' "NEW_York"; new. York, new\n\nyork\tsecretary_of_state of new'
    assert model.merge(text) == merged
    tokens = ["Secretary", "of", "New", "York", None, "", "new", ".", "york", "new"]
    assert model.merge(iter(tokens)) == [*tokens[:2], "New_York", *tokens[4:]]
    assert model.merge([]) == [] and model.merge("") == ""
    assert Phrases(lowercase=True).fit(TEXTS).merge(["In", "New", "York"]) == ["in", "new_york"]


def test_the_longest_phrase_wins():
    model = Phrases(1).fit(["red hot tea"])
    assert model.merge("red hot tea, red hot sun, hot tea") == "red_hot_tea, red_hot sun, hot_tea"


def test_saved_phrases_are_the_same(tmp_path):
    model = Phrases().fit(TEXTS)
    save(model, tmp_path / "saved")
    for again in (load(tmp_path / "saved"), load(FIXTURE), pickle.loads(pickle.dumps(model))):
        assert [row[::2] for row in again.lists()] == [("new_york", 6), ("secretary_of_state", 6)]
        assert again.merge("In New York") == "In New_York"


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: Phrases(threshold=10), "from -1 to 1"),
        (lambda m: Phrases(max_words=6), "from 2 to 5"),
        (lambda m: Phrases(connectors="of"), "list of words"),
        (lambda m: Phrases().merge("a"), "not been fitted"),
        (lambda m: m.fit(["", "..."]), "no words"),
        (lambda m: m.fit([[1, 2]]), "got integers"),
        (lambda m: m.merge([["a"]]), "one document"),
    ],
)
def test_mistakes_are_named_and_change_nothing(call, message):
    model = Phrases().fit(TEXTS)
    with pytest.raises((ValueError, TypeError), match=message):
        call(model)
    assert len(model.lists()) == 2


def test_the_command_lists_merges_and_saves(write, tmp_path):
    text, saved = "\n".join([*TEXTS, "", "new york"]) + "\n", tmp_path / "saved"
    path = write("in.txt", text)
    result = run_cli("phrases", path, "-o", tmp_path / "out.txt", "--save", saved)
    assert [line.split("\t")[::2] for line in result.out.splitlines()] == [
        ["phrase", "count"],
        ["new_york", "7"],
        ["secretary_of_state", "6"],
    ]
    merged = (tmp_path / "out.txt").read_text()
    assert merged.replace("_", " ") == text and merged.count("_") == 19
    assert run_cli("phrases", "-", stdin=text).out == result.out
    assert run_cli("phrases", "-", "-o", "-", "--lowercase", stdin=text).out == merged.lower()
    assert (
        run_cli("phrases", "-", "--model", saved, "-o", "-", stdin="New York").out == "New_York\n"
    )
    assert "both an input and an output" in run_cli("phrases", path, "-o", path).err
    assert (
        "--max-words must be a whole number from 2 to 5"
        in run_cli("phrases", path, "--max-words", 9).err
    )


def test_the_command_reads_the_words_of_conllu(write):
    sentence = "".join(
        f"{n}\t{w}\t_\tPROPN\t_\t_\t0\troot\t_\t_\n" for n, w in enumerate(["New", "York", "!"], 1)
    )
    assert (
        run_cli("phrases", write("a.conllu", f"{sentence}\n" * 5), "-o", "-").out
        == "New_York !\n" * 5
    )
    piped = run_cli("phrases", "-", "--format", "conllu", stdin=f"{sentence}\n" * 5)
    assert "new_york" in piped.out


def test_the_state_of_the_union(data):
    with gzip.open(data / "streams" / "state-of-the-union.txt.gz", "rt", encoding="utf-8") as texts:
        found = set(Phrases().fit(texts))
    assert {"secretary_of_state", "house_of_representatives", "united_states"} <= found
    assert not {"of_the", "has_been", "war_the"} & found
