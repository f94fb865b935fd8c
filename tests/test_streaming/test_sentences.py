import random
import textwrap

import pyarrow as pa
import pytest

from phsic_streaming.sentences import looks_wrapped, paragraphs_of, split_sentences


@pytest.mark.parametrize(
    "marked",
    [
        "We won the war. |The peace came! |Did it?! |Yes",
        "we won the war . |the peace came ? |yes. |no",
        "Mr. Lee and Dr. J. A. Smith paid 3.50 for No. 5, e.g. Tea. |So did I. |Tom said no. |Why",
        "The U.S. Army left the U.S. |The rest, etc. stayed at example.com all day.",
        '"Why?" she asked. |"Because." |He left (at last.) |Well... maybe… |Not.',
        "猫だ。|「犬か？」|はい",
        "यह घर है। |वह А. С. Пушкин.\u00a0|Да",
        "A heading\r\n\r\n|One line\nand the next, Mr.\n\n|Lee. ",
    ],
)
def test_sentences_end_at_the_bars(marked):
    texts = pa.array(["sliced. Off", marked.replace("|", ""), None, "Last"])[1:]
    assert split_sentences(texts).to_pylist() == [*marked.split("|"), "", "Last"]


def test_sentences_spell_their_texts_again():
    draw = random.Random(0)
    texts = ["".join(draw.choices("aI.. \n?”。…é\u00a0\u2003\x1c", k=n % 30)) for n in range(3000)]
    sentences = split_sentences(pa.array(texts))
    sentences.validate(full=True)
    assert "".join(sentences.to_pylist()) == "".join(texts) and len(sentences) > len(texts)


def test_paragraphs_of_lines_and_of_whole_texts():
    batches = ["a\n", "b", " ", "", "c"], ["d", "e\nf\r\n\r\ng", "h"]
    assert list(paragraphs_of(batches)) == [["a\nb"], ["c\nd", "e\nf\r", "g"], ["h"]]
    assert list(paragraphs_of([["i", "j"]], are_lines=False)) == [["i", "j"], []]


def test_only_wrapped_prose_looks_wrapped():
    prose = "It was late, and the rain had not stopped. Nobody on the quay would say why. " * 20
    assert looks_wrapped(textwrap.wrap(prose, 70))
    assert not looks_wrapped(prose.split(". ")) and not looks_wrapped([prose] * 20)
    assert not looks_wrapped(
        [f"worker {n} took a job from the queue and ran it" for n in range(50)]
    )
