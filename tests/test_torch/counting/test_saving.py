import copy
import math
import random
from pathlib import Path

import pytest
import torch

from phsic_streaming.counters import COUNTERS
from phsic_torch import InputError, StreamingPMI, load, save
from tests.test_streaming import oracle
from tests.test_torch.counting.test_files import conllu
from tests.test_torch.counting.test_inputs import counts_of

FIXTURES = Path(__file__).parents[2] / "fixtures"
TEXT = "strong tea is hot\nstrong tea\nheavy rain is cold\nheavy rain\nhot tea\n"
DOCUMENTS = oracle.zipf_documents(120)
pytestmark = pytest.mark.filterwarnings("ignore:the lists")


@pytest.mark.parametrize("counter", COUNTERS)
def test_version_1_files_open_and_go_on_counting(tmp_path, device, counter):
    """Each holds TEXT as tea.txt, with a window of 2 and its last line still in the buffer."""
    name = "streaming-pmi" if counter == "compact" else f"streaming-pmi-{counter}"
    model = load(FIXTURES / f"{name}.v1.phsic", device=device)
    (tmp_path / "tea.txt").write_text(TEXT + "cold rain\n")
    model.update_files(tmp_path / "tea.txt", 2)
    counts = oracle.pair_counts(map(str.split, (TEXT + "cold rain").splitlines()), 2)
    assert model.summary()["counter"] == counter and model.summary()["pairs"] == counts.total()
    found = {(x, y): count for x, y, _, count in model.lists()}
    assert found == pytest.approx(dict(counts), abs=int(counter == "tomb"))
    assert model.pmi("is", "hot") == pytest.approx(oracle.pmi_table(counts)["is", "hot"])


@pytest.mark.parametrize("counter", COUNTERS)
@pytest.mark.parametrize("window", [None, 3])
def test_a_count_saved_at_any_point_ends_as_an_unbroken_one(tmp_path, device, counter, window):
    options = {"memory": "600B", "counter": counter, "buffer": 25, "device": device}
    save(StreamingPMI(**options).update_documents(DOCUMENTS, window), tmp_path / "whole")
    model = StreamingPMI(**options)
    for start, stop in ((0, 0), (0, 37), (37, 75), (75, 120)):
        save(model.update_documents(DOCUMENTS[start:stop], window), tmp_path / "resumed")
        model = load(tmp_path / "resumed", device=device)
    assert (tmp_path / "resumed").read_bytes() == (tmp_path / "whole").read_bytes()


def test_odd_words_and_ids_survive(tmp_path):
    words = ["1", "\0", "a\tb\n", "ÿ1", "😀"]
    model = StreamingPMI(min_count=1).update(words, [1, -5, 2**63 - 1, 0, 1], [1, 2, 3, 4, 5])
    save(model, tmp_path / "saved")
    assert load(tmp_path / "saved").lists() == model.lists() == copy.deepcopy(model).lists()


def test_a_small_file_cannot_claim_a_huge_budget():
    state = StreamingPMI(memory="1KB", counter="count-min").to_state()
    state["settings"]["memory"] = 2**50
    with pytest.raises(ValueError, match="cells"):
        StreamingPMI.from_state(state, torch.device("cpu"))


def leaves(state):
    for key, value in state.items() if isinstance(state, dict) else enumerate(state):
        yield state, key
        if isinstance(value, dict | list):
            yield from leaves(value)


def damage(state, draw):
    holder, key = draw.choice(list(leaves(state)))
    value = holder[key]
    if isinstance(value, torch.Tensor) and len(value) and draw.random() < 0.8:
        value[draw.randrange(len(value))] ^= 1 << draw.randrange(8 * value.itemsize - 1)
    elif isinstance(value, torch.Tensor):
        holder[key] = draw.choice([value[1:], value[:0], value.float(), value[None], ~value])
    else:
        holder[key] = draw.choice([None, -1, 0, 1, 2**40, 2**70, "window", [], {}, True])


@pytest.mark.parametrize("counter", COUNTERS)
def test_a_damaged_state_is_refused_or_still_a_count(tmp_path, counter):
    """What is let through, such as another seed, must keep the laws that any count keeps."""
    model = StreamingPMI(3, 2, "600B", counter=counter, buffer=25)
    state, refused = model.update_documents(DOCUMENTS[:60], 2).to_state(), 0
    for seed in range(50):
        damage(damaged := copy.deepcopy(state), random.Random(seed))
        holder = type("Holder", (StreamingPMI,), {"to_state": lambda _, held=damaged: held})
        save(holder(), tmp_path / "saved")
        try:
            loaded = load(tmp_path / "saved")
        except InputError:
            refused += 1
            continue
        words = {word: sides for word, *sides in loaded.frequencies()}
        assert sorted(words.values()) == sorted(sides for _, *sides in model.frequencies())
        for x, y, score, count in [*loaded.lists(), *loaded.best_pairs()]:
            left, right = words[x][0], words[y][1]
            assert 0 < count <= min(left, right)
            assert score == pytest.approx(
                math.log2(count * loaded.summary()["pairs"] / left / right)
            )
        assert not loaded.health().exact or counter == "exact"
        assert math.isfinite(loaded.mutual_information().bits)
    assert refused > 20


def test_a_released_count_goes_on_with_its_pairings_and_bookmarks(write):
    """It holds these two files, the second still in its buffer, with pairings as descriptions."""
    model = load(Path(__file__).with_name("pairings.2275d32.phsic"))
    tags = write("tags.conllu", "".join(conllu("ran/run/VERB dogs/dog/NOUN")))
    book = write("book.txt", "We won the\nwar. The end.\n\nHot tea.\n\nWet\nrain. So\n")
    with pytest.raises(ValueError, match="counted as documents of NOUN,VERB as lemmas, not"):
        model.update_files(tags, pos="VERB", sentences=False, paragraphs=False)
    model.update_files(book, 2, two_sided=True)
    model.update_files(tags, pos="VERB,NOUN", lemmas=True, sentences=False, paragraphs=False)
    sentences = map(str.split, ["run dog", "We won the war", "The end", "Hot tea", "Wet rain"])
    assert counts_of(model) == oracle.pair_counts(sentences, 2, two_sided=True)
    described = "documents, two-sided window 2 in sentences of paragraphs"
    assert model.summary()["pairing"] == described
