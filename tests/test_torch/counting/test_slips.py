"""Calls that work, but not as their writers meant."""

import pytest

from phsic_torch import Phrases, StreamingPMI

TOKENS = [f"word{number}" for number in range(30)]


@pytest.mark.parametrize("names", ["speeches.txt", ["a.txt", "logs/b.jsonl.gz"]])
def test_the_name_of_a_file_is_pointed_out(names):
    with pytest.warns(UserWarning, match=r"looks like a file's name.*read_texts"):
        assert StreamingPMI().update_documents(names, 2).frequencies()
    with pytest.warns(UserWarning, match="looks like a file's name"):
        Phrases().fit(names)


def test_so_is_a_file_of_any_name_that_exists(write):
    with pytest.warns(UserWarning, match="looks like a file's name"):
        StreamingPMI().update_documents(str(write("my notes.log", "hot tea\n")))


def test_tokens_given_as_documents_are_pointed_out():
    with pytest.warns(UserWarning, match=r"one word.*pass \[tokens\]"):
        assert StreamingPMI().update_documents(TOKENS, 2).count("word0", "word1") == 0


@pytest.mark.filterwarnings("error")
def test_sound_calls_give_no_warning():
    for documents in ([TOKENS], " ".join(TOKENS), TOKENS[:3], "See a.txt", "a." * 1000 + "\0"):
        StreamingPMI().update_documents(documents, 2)
    assert StreamingPMI().update_documents(TOKENS, 1, paragraphs=True).count("word0", "word1") == 1


def test_an_unknown_word_is_told_from_a_rare_one(recwarn):
    counts = StreamingPMI().update("health", "care")
    assert counts.top("health") == [] and not recwarn
    with pytest.warns(UserWarning, match="has not been counted"):
        assert counts.top("helth") == []
