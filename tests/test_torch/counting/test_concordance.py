import json
import random

import pandas as pd
import pytest

from phsic_torch import StreamingPMI, concordance
from phsic_torch.counting import batching
from tests.run_cli import run_cli
from tests.test_streaming import oracle
from tests.test_torch.counting.test_files import conllu

DOCUMENTS = oracle.zipf_documents(80, words=12)


@pytest.mark.parametrize("near", [None, "w0", "w3", "w0 w1"])
@pytest.mark.parametrize("word", ["w0", "w1 w0"])
def test_rows_are_those_of_the_definition(monkeypatch, device, word, near):
    monkeypatch.setattr(batching, "_CHARACTERS_PER_BATCH", 1500)
    expected, size = [], len(word.split())
    for number, words in enumerate(DOCUMENTS):
        for at in range(len(words)):
            parts = words[max(at - 3, 0) : at], words[at : at + size], words[at + size :][:3]
            left, middle, right = map(" ".join, parts)
            if middle == word and (not near or f" {near} " in f" {left} | {right} "):
                expected.append((number, left, word, right))
    for given in (DOCUMENTS, map(" ".join, DOCUMENTS)):
        assert concordance(given, word, near, 3, device=device) == expected != []


@pytest.mark.parametrize("options", [{}, {"lowercase": True}, {"tokenizer": "whitespace"}])
def test_words_are_split_as_the_counter_splits_them(options):
    draw = random.Random(0)
    parts = [*"aA1猫😀,.:#-’ \n\u00a0\u00ad", " ", " ", "C++", "e\u0301", "oﬁt", "U.S", "a@b.org"]
    texts = ["".join(draw.choices(parts, k=draw.randrange(25))) for _ in range(60)]
    for row in StreamingPMI(**options).update_documents(texts, 1).frequencies()[:25]:
        assert len(concordance(texts, row.word, **options)) == row.count, row


def test_contexts_keep_their_punctuation_and_case():
    texts = pd.Series([None, "", "No. (Strong)\n  TEA, sir—yes! Tea.", "我爱绿茶，你呢"])
    assert concordance(texts, "tea") == [] == concordance([], "tea") == concordance([None], "tea")
    rows = concordance(texts, "tea", window=2, lowercase=True)
    assert rows == [(2, "No. (Strong)", "TEA", ", sir—yes"), (2, "sir—yes!", "Tea", "")]
    rows = concordance(texts, "tea", "yes", lowercase=True, sentences=True)
    assert rows == [(2, "Strong)", "TEA", ", sir—yes")]
    assert concordance(texts, "绿茶", window=1) == [(3, "爱", "绿茶", "，你")]


def test_tokens_are_not_cut():
    assert concordance([["oat milk", None, "tea"]], "oat milk", "tea", 2)[0].right == "tea"
    assert concordance([["oat milk", None, "tea"]], "oat milk", "tea", 1) == []
    assert concordance([["oat milk"]], "milk") == [] and concordance([[7, 8]], 8)[0].left == "7"


@pytest.mark.parametrize("word", ["", None, ["a"], "...", "www.a.org"])
def test_what_is_no_word_is_refused(word):
    with pytest.raises(ValueError, match=r"one word or phrase|is no word"):
        concordance(["a ..."], word)


def test_the_command(write, tmp_path):
    text, tags = write("a.txt", "no\nhot tea\x07!\n"), write("a.conllu", "".join(conllu("tea/t/X")))
    result = run_cli("concordance", "-", "--word", "hot", stdin="no\nhot\x07 tea")
    assert result.out == "document\tleft\tword\tright\n2\t\thot\t\\x07 tea\n"
    run_cli("concordance", text, tags, "--word", "tea", "-o", tmp_path / "out.json")
    rows = [list(row.values()) for row in json.loads((tmp_path / "out.json").read_text())]
    assert rows == [[str(text), 2, "hot", "tea", ""], [str(tags), 1, "", "tea", ""]]
    assert run_cli("concordance", text, "--word", "!")[:2] == (1, "")
    assert "both an input" in run_cli("concordance", text, "--word", "tea", "-o", text).err
