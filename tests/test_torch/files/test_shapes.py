"""Model-written records in the layouts of public data sets."""

import itertools
import json
import pickle

import numpy as np
import pytest

from phsic_torch import InputError, read_pairs, read_texts
from phsic_torch.io import (
    ConversationFile,
    conversations_of,
    read_conversations,
    read_test_file,
    spoken_turns,
    write_scored,
    write_selected,
)

from .samples import json_lines, parquet, records, spreadsheet

TURNS = ["Tea?", "Yes, please.", "Sugar?", "No."]
EVERY_TURN = [(TURNS[:end], TURNS[end]) for end in (1, 2, 3)]
ONE_PAIR = [("Tea?", "Yes.")]


def messages(texts, role="role", content="content", roles=("user", "assistant")):
    return [{role: roles[n % 2], content: text} for n, text in enumerate(texts)]


def share_gpt(texts):
    return messages(texts, "from", "value", ("human", "gpt"))


def transcript(texts, gap="\n\n"):
    return "".join(f"{gap}{('Human', 'Assistant')[n % 2]}: {t}" for n, t in enumerate(texts))


SYSTEM = {"role": "system", "content": "Be kind."}
WRONG = [*TURNS[:3], "Paris."]
PREFERENCES = {
    "hh": {"chosen": transcript(TURNS), "rejected": transcript(WRONG)},
    "ultrafeedback": {
        "prompt": "Tea?",
        "chosen": [SYSTEM, *messages(TURNS)],
        "rejected": [SYSTEM, *messages(WRONG)],
        "messages": messages(TURNS),
        "score_chosen": 8.0,
    },
    "implicit": {"chosen": messages(TURNS), "rejected": messages(WRONG)},
    "sharegpt-dpo": {
        "conversations": share_gpt(TURNS[:3]),
        "chosen": {"from": "gpt", "value": "No."},
        "rejected": {"from": "gpt", "value": "Paris."},
    },
}
CHATS = {
    "messages": {"id": "a", "messages": [SYSTEM, *messages(TURNS)]},
    "sharegpt": {"conversations": share_gpt(TURNS)},
    "turns": {"turns": TURNS},
    "ultrachat": {"id": "0", "data": TURNS},
    "sgd": {"turns": messages(TURNS, "speaker", "utterance", ("USER", "SYSTEM"))},
    "gemini": {"contents": messages([[{"text": t}] for t in TURNS], content="parts")},
    "guanaco": {"text": transcript(TURNS, "### ")},
    "lines": {"chat": transcript(TURNS, "\n")},
    "last-apart": {"messages": messages(TURNS[:3]), "response": "No."},
    **PREFERENCES,
}
ROWS = [("7", ("user", "agent")[n % 2], text) for n, text in enumerate(TURNS)]
FILES = {
    **{f"{name}.jsonl": json_lines([record]) for name, record in CHATS.items()},
    **{f"{name}.parquet": parquet([record]) for name, record in CHATS.items()},
    **{f"{name}.json": json.dumps([record], indent=1) for name, record in CHATS.items()},
    "bare.jsonl": json_lines([[SYSTEM, *messages(TURNS)], []]),
    "dailydialog.txt": " __eou__ ".join(TURNS) + " __eou__\n",
    "cells.csv": spreadsheet([("1", json.dumps(messages(TURNS)))], ("id", "messages")),
    "hh.csv": spreadsheet([PREFERENCES["hh"].values()], ("chosen", "rejected")),
}
TURN_ROWS = {
    "rows.csv": spreadsheet(ROWS, ("conversation_id", "speaker", "text")),
    "rows.tsv": spreadsheet(ROWS, ("Dialogue ID", "Side", "Said"), delimiter="\t"),
    "rows.jsonl": json_lines(records(ROWS, ("sessionId", "role", "content"))),
    "rows.parquet": parquet(records(ROWS, ("id", "from", "value"))),
    "script.csv": spreadsheet([row[1:] for row in ROWS], ("speaker", "text")),
    "unsigned.csv": spreadsheet([("c7", text) for text in TURNS], ("chat_id", "message")),
    "one-chat.json": json.dumps([SYSTEM, *messages(TURNS)], indent=1),
    "tree.jsonl": json_lines(
        {"message_id": f"m{n}", "parent_id": f"m{n - 1}" if n else None, "text": text}
        for n, text in enumerate(TURNS)
    ),
}


def labelled(file):
    (batch,) = file.labelled_batches(99)
    return None if batch.is_true is None else batch.is_true.tolist(), batch.negatives


@pytest.mark.parametrize("name", [*FILES, *TURN_ROWS])
def test_every_layout_of_a_chat_gives_its_turns(write, name):
    path = write(name, {**FILES, **TURN_ROWS}[name])
    assert list(read_conversations(path)) == EVERY_TURN
    assert list(read_pairs(path)) == [(turns[-1], reply) for turns, reply in EVERY_TURN]
    negatives = [[], [], ["Paris."]] if name.partition(".")[0] in PREFERENCES else None
    assert labelled(read_pairs(path)) == labelled(read_conversations(path)) == (None, negatives)


@pytest.mark.parametrize("name", FILES)
def test_a_chat_is_scored_pair_by_pair_and_selected_whole(write, tmp_path, name):
    chats, output = read_conversations(write(name, FILES[name])), tmp_path / f"out-{name}"
    whole = np.ones(conversations_of(chats).size, dtype=bool)
    write_selected(chats, whole, [output])
    assert list(read_conversations(output)) == EVERY_TURN
    write_selected(chats, ~whole, [tmp_path / "kept"], [output])
    assert list(read_conversations(output)) == EVERY_TURN
    assert b"Tea?" not in (tmp_path / "kept").read_bytes()
    seen = []
    write_scored(chats, lambda batch: seen.extend(batch.xs) or [0.5] * len(batch.xs), output)
    assert seen == [turns for turns, _ in EVERY_TURN]
    if name not in ("bare.jsonl", "dailydialog.txt"):  # these have no place for a score
        assert list(read_pairs(output)) == list(itertools.pairwise(TURNS))


ASK, ANSWER = messages(["Tea?", "Yes."])
CALL = {"name": "stock", "arguments": "{}"}
TOOL_CALLS = {
    "sharegpt": [
        {"from": "human", "value": "Tea?"},
        {"from": "function_call", "value": json.dumps(CALL)},
        {"from": "observation", "value": "3 bags"},
        {"from": "gpt", "value": "Yes."},
    ],
    "openai": [
        ASK,
        {"role": "assistant", "content": None, "tool_calls": [{"function": CALL}]},
        {"role": "tool", "content": "3 bags"},
        ANSWER,
    ],
    "openai-old": [
        ASK,
        {"role": "assistant", "function_call": CALL},
        {"role": "function", "content": "3 bags"},
        ANSWER,
    ],
    "responses": [
        {"role": "user", "content": [{"type": "input_text", "text": "Tea?"}]},
        {"type": "reasoning", "summary": []},
        {"type": "function_call", **CALL},
        {"type": "function_call_output", "output": "3 bags"},
        {"type": "message", **ANSWER},
    ],
    "anthropic": messages(
        [
            "Tea?",
            [{"type": "text", "text": "Let me look."}, {"type": "tool_use", "input": {}}],
            [{"type": "tool_result", "content": [{"type": "text", "text": "3 bags"}]}],
            [{"type": "thinking", "thinking": "Enough."}, {"type": "text", "text": "Yes."}],
        ]
    ),
    "gemini": messages(
        [
            [{"text": "Tea?"}],
            [{"functionCall": CALL}],
            [{"functionResponse": {"response": {"content": "3 bags"}}}],
            [{"text": "Enough.", "thought": True}, {"text": "Yes."}],
        ],
        content="parts",
    ),
    "bedrock": messages(["Tea?", [{"toolUse": CALL}], [{"toolResult": {}}], [{"text": "Yes."}]]),
    "hermes": share_gpt(
        ["Tea?", "<tool_call>\n{}\n</tool_call>", "<tool_response>3</tool_response>", "Yes."]
    ),
    "blanks": [ASK, {"role": "assistant", "content": None}, {"role": "user"}, " ", ANSWER],
}


@pytest.mark.parametrize("vendor", TOOL_CALLS)
def test_tool_traffic_is_not_dialogue(write, vendor):
    path = write("a.jsonl", json_lines([{"messages": TOOL_CALLS[vendor]}]))
    assert list(read_pairs(path)) == ONE_PAIR
    assert list(read_texts(path)) == spoken_turns(TOOL_CALLS[vendor]) == ["Tea?", "Yes."]


def test_a_message_of_no_known_form_is_refused():
    with pytest.raises(ValueError, match="without 'content'"):
        spoken_turns([{"role": "user", "said": "Tea?"}])


@pytest.mark.parametrize(
    "record",
    [
        {"conversations": share_gpt(["Tea?"]), "chosen": {"from": "gpt", "value": "Yes."}},
        {"prompt": "Tea?", "chosen": [ASK, ANSWER]},
        {"prompt": "Tea?", "chosen": {"from": "gpt", "value": "Yes."}},
        {"prompt": [SYSTEM, ASK], "chosen": [ANSWER]},
        {"prompt": [SYSTEM, ASK], "completion": [ANSWER]},
        {"system": "Be kind.", "question": "Tea?", "chosen": "Yes."},
        {"instruction": "Tea?", "input": "", "chosen": "Yes."},
    ],
)
def test_a_rejected_reply_is_a_negative(write, record):
    pairs = read_pairs(write("a.jsonl", json_lines([{**record, "rejected": "Paris."}])))
    assert list(pairs) == ONE_PAIR
    assert labelled(pairs) == (None, [["Paris."]])


def test_a_context_may_be_a_list_of_turns(write):
    record = {"context": TURNS[:3], "response": "No.", "random_negatives": ["a", "b"]}
    path = write("a.jsonl", json_lines([{**record, "adversarial_negatives": ["c"]}]))
    assert list(read_pairs(path)) == [("\n".join(TURNS[:3]), "No.")]
    assert list(read_conversations(path)) == EVERY_TURN[2:]
    assert labelled(read_conversations(path)) == (None, [["a", "b", "c"]])


def test_plain_pairs_are_contexts_of_one_turn(write):
    assert list(read_conversations(write("a.tsv", "Tea?\tYes.\n"))) == [(["Tea?"], "Yes.")]
    assert list(read_conversations(write("x", "Tea?"), write("y", "Yes."))) == [(["Tea?"], "Yes.")]
    assert type(read_test_file(write("b.tsv", "a\tb\n"), conversations=True)) is ConversationFile


def test_the_marks_of_the_ubuntu_corpus_divide_turns(write):
    context = "Hi __eou__ Tea? __eou__ __eot__ Yes __eou__ __eot__ "
    path = write("a.csv", f"Context,Utterance,Label\n{context},Good __eou__,1.0\n")
    assert list(read_conversations(path)) == [(["Hi Tea?", "Yes"], "Good")]
    path = write("b.csv", f"Context,Ground Truth Utterance,Distractor_0\n{context},a __eou__,b\n")
    assert list(read_test_file(path).with_turns()) == [(["Hi Tea?", "Yes"], ["a", "b"], 0)]


def test_a_long_chat_keeps_its_newest_turns(write, tmp_path):
    turns = [f"turn {n}" for n in range(9000)]
    chats = read_conversations(write("a.jsonl", json_lines([{"turns": turns}])))
    expected = [(turns[max(n - 64, 0) : n], turns[n]) for n in range(1, 9000)]
    assert [pair for shard in chats.shards(2) for pair in shard] == expected
    write_selected(chats, np.array([True]), [tmp_path / "out"])
    assert (tmp_path / "out").stat().st_size < 40 * 9000


@pytest.mark.parametrize(
    ("record", "turns"),
    [
        ({"instruction": "Translate.", "input": "cat", "output": "chat"}, ["Translate.\ncat"]),
        ({"instruction": "Translate.", "context": "cat", "response": "chat"}, ["Translate.\ncat"]),
        ({"instruction": "Say chat.", "input": "<noinput>", "output": "chat"}, ["Say chat."]),
        ({"instruction": "c", "input": "", "output": "chat", "history": [["a", "b"]]}, [*"abc"]),
    ],
)
def test_an_instruction_keeps_its_input(write, record, turns):
    path = write("a.jsonl", json_lines([record]))
    assert list(read_pairs(path)) == [(turns[-1], "chat")]
    assert list(read_conversations(path)) == [(turns, "chat")]
    assert list(read_pairs(path, x="instruction")) == [(record["instruction"], "chat")]


BOTH = [("Tea?", "Yes."), ("Tea?", "Paris.")]
KTO = [{"prompt": x, "completion": y, "label": y == "Yes."} for x, y in BOTH]
LABELLED = {
    "ubuntu.csv": "Context,Utterance,Label\nTea?,Yes.,1\nTea?,Paris.,0\n",
    "excel.csv": "label;question;answer\nTRUE;Tea?;Yes.\nFALSE;Tea?;Paris.\n",
    "kto.jsonl": json_lines(KTO),
    "kto.parquet": parquet(KTO),
    "sparse.jsonl": json_lines([{"prompt": "Tea?", "completion": "Yes."}, KTO[1]]),
    "chats.jsonl": json_lines({"messages": messages(p), "label": p[1] == "Yes."} for p in BOTH),
}


@pytest.mark.parametrize("name", LABELLED)
def test_false_pairs_are_marked_and_iterating_says_so(write, caplog, name):
    path = write(name, LABELLED[name])
    assert labelled(read_pairs(path)) == ([True, False], None)
    assert labelled(read_pairs(path, label="none")) == (None, None)
    assert "labelled false" not in caplog.text
    assert list(read_pairs(path)) == BOTH
    assert "labelled false" in caplog.text


def test_a_label_that_is_not_about_the_pair_marks_nothing(write, caplog):
    path = write("a.csv", "premise,hypothesis,label\na,b,0\nc,d,1\ne,f,2\n")
    assert labelled(read_pairs(path)) == (None, None)
    assert "every pair counts as true" in caplog.text
    path = write("b.csv", LABELLED["ubuntu.csv"])
    assert labelled(read_pairs(path, x="Utterance", y="Label")) == (None, None)
    assert labelled(read_pairs(path, x=2, y=1)) == ([True, False], None)
    path = write("c.tsv", "1\tTea?\tYes.\n0\tTea?\tParis.\n1\tMilk?\tNo.\n")
    assert labelled(read_pairs(path)) == (None, None)
    assert "`label=1`" in caplog.text
    assert labelled(read_pairs(path, label=1)) == ([True, False, True], None)


def test_vectors_may_be_labelled(write):
    rows = [{"x": [0.5, n], "y": [1.5], "label": n} for n in (0, 1)]
    assert labelled(read_pairs(write("a.parquet", parquet(rows)))) == ([False, True], None)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"chosen": "Yes.", "rejected": "Paris."}\n', "a wrong reply"),
        ("id,response\n1,Yes.\n2,No.\n", "'id' looks like an id"),
        ('{"uuid": "a-1", "text": "Yes."}\n', "an id"),
        ("1\tYes, please.\n2\tNo thanks.\n", "an id"),
        ('{"chosen": "Yes.", "rejected": "Paris.", "source": "web"}\n', "cannot tell"),
        ('{"response": "Yes.", "rejected": "Paris."}\n', "a wrong reply"),
        ("chat_id,speaker,message,reply\n1,Ann,Tea?,Yes.\n1,Bo,Milk?,No.\n", "or a turn"),
        ("1,user,Tea?\n1,agent,Yes.\n", "a speaker"),
        ("author,text\nAnn,Good fun\nBo,Too long\n", "a speaker"),
        (json_lines([{"chat_a": [ASK, ANSWER], "chat_b": [ASK, ANSWER]}]), "'chat_a' and 'chat_b'"),
        ("conv_id,context,speaker,utterance\n1,sad,4,Tea?\n1,sad,5,Yes.\n", "or a turn in each"),
    ],
)
def test_a_file_of_no_shape_or_of_two_is_refused(write, content, cause):
    with pytest.raises(InputError, match=cause):
        list(read_pairs(write("a", content)))


def test_named_fields_settle_the_shape(write):
    path = write("a", "conv_id,context,speaker,utterance\n1,sad,4,Tea?\n1,sad,5,Yes.\n")
    assert list(read_pairs(path, x="utterance", y="utterance")) == ONE_PAIR
    assert list(read_pairs(path, x="speaker", y="utterance")) == [("4", "Tea?"), ("5", "Yes.")]
    path = write("b", json_lines([{"chat_a": [ANSWER, ASK], "chat_b": [ASK, ANSWER]}]))
    assert list(read_pairs(path, x="chat_b", y="chat_b")) == ONE_PAIR


def test_pairs_of_ids_are_still_pairs(write):
    assert list(read_pairs(write("a.csv", "user_id,item_id\n1,7\n2,9\n"))) == [
        ("1", "7"),
        ("2", "9"),
    ]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("chat_id,user,assistant\n1,tea,yes\n1,milk,no\n", [("tea", "yes"), ("milk", "no")]),
        ("session_id,item_name\n1,tea\n1,milk\n", [("1", "tea"), ("1", "milk")]),
        ("ticket,text\nTea?,Yes.\nTea?,No.\n", [("Tea?", "Yes."), ("Tea?", "No.")]),
    ],
)
def test_pairs_that_look_a_little_like_turns_are_pairs(write, content, expected):
    assert list(read_pairs(write("a.csv", content), header=True)) == expected


def test_turns_beside_their_translations_fit_two_shapes(write):
    rows = [("A", "Any tea?", "Etwas Tee?"), ("B", "Yes, please.", "Ja, bitte.")]
    path = write("a.csv", spreadsheet(rows, ("speaker", "text", "german")))
    with pytest.raises(InputError, match="pairs of 'text' and 'german', or a turn in each row"):
        list(read_pairs(path))
    assert list(read_pairs(path, x="text", y="german")) == [row[1:] for row in rows]
    assert list(read_pairs(path, x="text", y="text")) == [("Any tea?", "Yes, please.")]


def test_labels_may_be_spelled_as_spreadsheets_do(write):
    labels = ["1,0", "0,0", "0.0E+00", "\uff11", "n/a", " No"]
    path = write("a.csv", spreadsheet([("a", "b", v) for v in labels], ("x", "y", "label")))
    assert labelled(read_pairs(path))[0] == [True, False, False, True, True, False]


def test_a_numbered_table_has_a_header(write):
    path = write("a.csv", "No.,English,German\n1,Go.,Geh.\n2,Run.,Lauf.\n")
    expected = [("Go.", "Geh."), ("Run.", "Lauf.")]
    assert list(read_pairs(path)) == list(read_pairs(path, x=2, y=3)) == expected


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
def test_interleaved_conversations_survive_blocks_and_shards(write, small_blocks, kind):
    names = ("chat", "speaker", "said")
    rows = [(f"c{n // 9}-{n % 3}", "ab"[n % 2], f"turn {n}") for n in range(270)]
    content = {
        "csv": spreadsheet(rows, names),
        "jsonl": json_lines(records(rows, names)),
        "parquet": parquet(records(rows, names), row_group_size=64),
    }
    chats = read_conversations(write(f"a.{kind}", content[kind]))
    expected = [
        ([text for other, _, text in rows[:n] if other == chat], said)
        for n, (chat, _, said) in enumerate(rows)
        if n % 9 > 2
    ]
    assert list(chats) == list(chats) == expected
    assert [p for shard in chats.shards(7) for p in pickle.loads(pickle.dumps(shard))] == expected
