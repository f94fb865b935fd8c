"""The rules on echoes and loops, each from both sides."""

import random

import pytest
import torch

from phsic_torch.data.columns import Contexts
from phsic_torch.judging.replies.guards import Words, echoes, loops
from phsic_torch.judging.replies.signals import newest_turns

TRAIN = ["I must get home tonight.", "When is the last train?"]
PARIS = ["I went to Paris with my sister."]
ECHOES = [
    (TRAIN, "When is the last train?"),
    (TRAIN, "so, WHEN is the last train."),
    (TRAIN, "when is last train"),
    (TRAIN, "When is the final train?"),
    (TRAIN, "I must get home tonight!"),
    ([" ".join(TRAIN)], "When is the last train?"),
    (PARIS, "I went to Paris with my sister?"),
    (PARIS, "Oh, you went to Paris with your sister?"),
    (["My favourite film is Alien."], "Is your favourite film Alien?"),
    (["Yes."], "Yes."),
    (["Hi.", "Seen any films?"], "Hi."),
    (["Hi.", "Hello."], "Hello."),
    (["Really?"], "Really?"),
    (["The checking or savings account?"], "the checking or savings account"),
    (["See you at the station."], "See you at the station."),
    (["末班车是几点？"], "末班车是几点"),
]
REPLIES = [
    (TRAIN, "The last train is at ten."),
    (TRAIN, "When is the last train? At ten."),
    (PARIS, "Why did you go to Paris with your sister?"),
    (PARIS, "I went to Paris with my brother."),
    (["Who directed the film Jaws?"], "Spielberg directed the film Jaws."),
    (["Do trains run on Sunday?"], "Trains run on Sunday."),
    (["is the shop open"], "the shop is open"),
    (["The film was great."], "No, the film was not great."),
    (["The red one or the blue one?"], "The blue one."),
    (["Hi, how are you?"], "Great, how are you?"),
    (["The checking or savings account?"], "The checking account."),
    (["Good morning!"], "Good morning."),
    *(([text], text) for text in ("Merry Christmas!", "See you tomorrow!", "こんにちは")),
    (["Tea?", "Yes, please.", "With milk?"], "Yes, please."),
    (["末班车是几点？"], "末班车是十点。"),
    ([""], ""),
]


def flagged(pairs, device):
    device = torch.device(device)
    turns, slots = newest_turns(Contexts.of(context for context, _ in pairs), 32, device)
    replies = Words.of([reply for _, reply in pairs], device)
    rows = torch.arange(len(pairs), device=device)[:, None]
    return echoes(Words.of(turns, device), slots, replies, rows)[:, 0].tolist()


def test_an_echo_adds_nothing_and_an_answer_in_the_same_words_is_none(device):
    pairs = ECHOES + REPLIES
    found = flagged(pairs, device)
    assert [pair for pair, is_echo in zip(pairs, found, strict=True) if is_echo] == ECHOES
    assert [flagged([pair], device)[0] for pair in pairs] == found


def test_words_of_one_turn_are_an_echo_if_they_are_most_of_it_and_in_order(monkeypatch):
    monkeypatch.setattr("phsic_torch.judging.replies.guards._WORDS_AT_ONCE", 50)
    generator, pairs, expected = random.Random(0), [], []
    for _ in range(200):
        turn = generator.sample(range(100), 8)
        picks = generator.sample(range(8), generator.randint(1, 8))
        picks = sorted(picks) if generator.random() < 0.6 else picks
        pairs.append(([" ".join(map(str, turn)), "next"], " ".join(str(turn[at]) for at in picks)))
        expected.append(picks == sorted(picks) and len(picks) >= 5)
    assert flagged(pairs, "cpu") == expected


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["Yes. " * 5, "It is at ten. " * 2, "It goes at ten at ten at ten.", "好的" * 4], True),
        (
            ["No, no, no!", "I know, I know.", "Bus 1 is red, bus 2 is red, bus 3 is red.", ""],
            False,
        ),
        (["It is at ten.", "It is at ten.", "It is 0 0 0 0 0 7."], False),
    ],
)
def test_a_loop_says_a_phrase_again_at_once(texts, expected, device):
    assert loops(Words.of(texts, torch.device(device))).tolist() == [expected] * len(texts)
