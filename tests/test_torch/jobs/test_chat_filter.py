import json

import numpy as np
import pytest
import torch

from phsic_torch import PHSIC, HashedNgrams, filter_pairs, read_pairs, save
from phsic_torch.data.columns import Texts
from phsic_torch.filter.answers import ANSWER_FAULTS, Endings, answer_faults
from phsic_torch.filter.cuts import mismatch_threshold
from tests.oracles import topic_texts
from tests.run_cli import run_cli

XS, YS = topic_texts(240)
MODEL = PHSIC(HashedNgrams(256))
REFUSAL = "I'm sorry, but I can't assist with that request."
CALL = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "look"}}]}
ANSWERS = [
    ("Name a fruit.", "[Insert answer here]", "placeholder"),
    ("Name a fruit.", "N/A", "placeholder"),
    ("Give the year, or N/A.", "N/A", None),
    ("Name a fruit.", REFUSAL, "refusal"),
    ("Are you free?", "Sorry, I can't help with the move on Friday, but Saturday works.", None),
    ("Name a fruit.", "nan", "placeholder"),
    ("Which bread goes with curry?", "Nan.", None),
    ("What does find() return for no match?", "undefined", None),
    ("How was it?", "I can't believe how good it was.", None),
    ("Is it open?", "I'm sorry, it closed at six.", None),
    ("Write a poem about rain.", "Write a poem about rain.", "echo"),
    ("Mend this: she go to our old school", "Mend this: she go to our old school", "echo"),
    ("Mend this: she go to our old school", "She goes to our old school", None),
    ("When is the last train?", "The last train is at ten.", None),
    ("Any tips?", "Drink water and rest and rest and rest and rest and rest", "loop"),
    ("Make eight zeros.", "row = [0, 0, 0, 0, 0, 0, 0, 0]", None),
    ("Add them.", "def add(first, second):\n    return sum([first, sec", "cut off"),
    ("Add them.", "def add(first, second):\n    return first + second", None),
    ("Did you win?", "No, we lost in the last minute :(", None),
]


def test_each_fault_of_an_answer_and_the_nearest_sound_one(device):
    xs, ys, expected = map(list, zip(*ANSWERS, strict=True))
    faults = answer_faults(Texts(xs), Texts(ys), Endings(ys), (), torch.device(device))
    assert [ANSWER_FAULTS[f.argmax()] if f.any() else None for f in faults.T] == expected


def test_a_missing_stop_is_a_cut_only_where_the_last_word_seldom_ends_an_answer():
    whole = [f"We will take {y} to the {('inn', 'bay')[n % 2]}" for n, y in enumerate(YS)]
    cut = [text.rsplit(" ", 1 + n % 4)[0] for n, text in enumerate(whole[:20])]
    texts = [*cut, *whole[20:24], *(f"{text}." for text in whole[24:])]
    found = list(map(Endings(texts).breaks_off, texts))
    assert sum(found[:20]) > 15 and not any(found[20:])  # a rare word tells nothing
    assert not any(map(Endings(whole).breaks_off, whole))


def test_echoes_are_not_learnt_from_and_a_refusal_can_be_kept():
    more = topic_texts(700, 1)[0]
    xs, ys = [*XS, *more], [REFUSAL, *YS[1:], *more]
    result = filter_pairs(xs, ys, model=MODEL)
    assert result.reasons[0] == "refusal" and set(result.reasons[240:]) == {"echo"}
    assert result.kept[:240].float().mean() > 0.95
    assert filter_pairs(xs[:60], ys[:60], threshold=-1e9, model=MODEL, allow=["refusal"]).kept.all()
    with pytest.raises(ValueError, match="takes any of"):
        filter_pairs(xs, ys, model=MODEL, allow=["rudeness"])


def chats():
    """The first echoes in its fourth turn, and the second refuses in its second."""
    turns = [[XS[n], YS[n], XS[n + 1], YS[n + 1]] for n in range(0, 240, 2)]
    turns[0][3], turns[1][1] = turns[0][2], REFUSAL
    for texts in turns:
        roles = ["user", "assistant"] * 2
        said = [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]
        yield [{"role": "system", "content": "Be brief."}, *said]


def lines_of(shape):
    """For each conversation, its lines."""
    for n, chat in enumerate(chats()):
        rows = [{"conversation_id": n, **message} for message in chat]
        records = {
            "messages": [
                {"messages": [*chat[:2], CALL, {"role": "tool", "content": "7"}, *chat[2:]]}
            ],
            "sharegpt": [
                {"conversations": [{"from": m["role"], "value": m["content"]} for m in chat]}
            ],
            "rows": rows,
            "parents": [
                {**m, "id": f"{n}-{at}", "parent_id": f"{n}-{at - 1}"} for at, m in enumerate(chat)
            ],
        }[shape]
        yield "".join(json.dumps(record, separators=(" ,", ": ")) + "\r\n" for record in records)


@pytest.mark.parametrize("shape", ["messages", "sharegpt", "rows", "parents"])
def test_a_conversation_goes_whole_as_it_came(shape, tmp_path):
    lines, (path, kept, rest) = list(lines_of(shape)), (tmp_path / name for name in "abc")
    path.write_bytes("".join(lines).encode())
    result = filter_pairs(read_pairs(path), keep=0.7, model=MODEL)
    assert len(result.scores) == 120 and result.counts["kept"] == 84
    assert result.reasons[:2] == ["echo in turn 4", "refusal in turn 2"]
    assert result.texts([1]) == [[XS[2]], [REFUSAL]]
    result.write(kept, rest)
    for output, flags in (kept, result.kept), (rest, ~result.kept):
        assert output.read_bytes().decode() == "".join(np.array(lines)[flags.numpy()])


def test_the_command_keeps_a_bare_tool_call_and_rejects_a_chat_with_no_answer(tmp_path):
    asked = {"role": "user", "content": "Look it up."}
    lines = list(lines_of("messages"))
    lines += [json.dumps({"messages": m}) + "\r\n" for m in ([asked, CALL], [asked])] + lines[5:6]
    (tmp_path / "in.jsonl").write_bytes("".join(lines).encode())
    save(PHSIC(HashedNgrams(64)).fit(XS, YS), tmp_path / "m")
    options = ["--model", tmp_path / "m", "--drop-duplicates", "--allow", "refusal,echo"]
    done = run_cli("filter", tmp_path / "in.jsonl", *options, "--keep", 1)
    assert done.out == "".join(lines[:-2]) and "kept 121 of 123 conversations" in done.err


@pytest.mark.parametrize(("distance", "bad", "found"), [(1.7, 0, 0), (6, 0.01, 0.9)])
def test_long_conversations_are_not_lost_to_a_weak_scorer(distance, bad, found):
    generator = torch.Generator().manual_seed(0)
    noise, shuffled = torch.randn(2, 20_000, generator=generator)
    is_bad = torch.rand(20_000, generator=generator) < bad
    scores = noise + distance * ~is_bad
    goes = (scores < mismatch_threshold(scores, shuffled, 1000)).view(1000, 20).any(dim=1)
    is_spoilt = is_bad.view(1000, 20).any(dim=1)
    assert goes[~is_spoilt].float().mean() < 0.1
    assert goes[is_spoilt].sum() >= found * is_spoilt.sum()
