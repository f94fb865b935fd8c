"""Model-written records after the exports of chat tools, forums and public data sets."""

import datetime
import json
import random

import numpy as np
import pytest

from phsic_torch import InputError, read_candidates, read_conversations, read_pairs, read_texts
from phsic_torch.io import conversations_of, write_scored, write_selected

from .samples import json_lines, parquet, spreadsheet

ONE = [("Tea?", "Yes.")]
TWO = [("Tea?", "Yes."), ("Tea?", "No.")]
THREE = [("Tea?", "Yes."), ("Yes.", "Milk?")]
TREE = {
    "text": "Tea?",
    "role": "prompter",
    "replies": [{"text": "Yes.", "role": "assistant"}, {"text": "No.", "role": "assistant"}],
}


def node(role, text, parent):
    message = {"author": {"role": role}, "content": {"content_type": "text", "parts": [text]}}
    return {"message": message, "parent": parent}


def chat(*turns):
    return json_lines([{"messages": [{"role": role, "content": text} for role, text in turns]}])


MAPPING = {
    "c": node("assistant", "Yes.", "b"),
    "root": {"message": None, "parent": None},
    "a": node("system", "Be kind.", "root"),
    "b": node("user", "Tea?", "a"),
    "d": node("assistant", "No.", "b"),
}
QAS = [{"question": "Tea?", "id": "q1", "answers": [{"text": "Yes.", "answer_start": 0}] * 2}]
SQUAD = {"data": [{"title": "Tea", "paragraphs": [{"context": "Yes. Or not.", "qas": QAS}]}]}
TELEGRAM = [
    {"id": 1, "type": "message", "from": "Ann", "text": "Tea?"},
    {"id": 2, "type": "message", "from": "Cy", "text": "Cake?"},
    {"id": 3, "type": "message", "from": "Bo", "text": "Yes.", "reply_to_message_id": 1},
]
READ = {
    "tree": (json_lines([TREE]), TWO),
    "tree under a prompt": (json_lines([{"message_tree_id": "t", "prompt": TREE}]), TWO),
    "parents": ("user_message_id,parent_message_id,text\na,,Tea?\nb,a,Yes.\nc,a,No.\n", TWO),
    "replies": ("id,reply_to_message_id,text\n1,,Tea?\n2,,Cake?\n3,1.0,Yes.\n", ONE),
    "absent and late parents": ("id,parent_id,body\nb,t1_a,Yes.\na,t3_gone,Tea?\n", ONE),
    "telegram": (json.dumps({"name": "Us", "messages": TELEGRAM}, indent=1), ONE),
    "slack": ("user,text,ts\nU1,Tea?,1700000000.1\nU2,Yes.,1700000009.2\n", ONE),
    "discord": ("Author,Date,Content\nann,2031-01-05 10:02,Tea?\nbo,2031-01-05 10:03,Yes.\n", ONE),
    **{
        name: (f"{name},speaker,text\n1,user,Tea?\n2,user,Cake?\n1,agent,Yes.\n", ONE)
        for name in ("room_id", "case_id", "channel")
    },
    "named once": ("chat,role,text\n1,user,Tea?\n,agent,Yes.\n2,user,Cake?\n", ONE),
    "dates": ("speaker,text,date\nB,Yes.,01/05/2024 10:02\nA,Tea?,01/05/2024 10:01\n", ONE),
    "day first": ("speaker,text,date\nB,Yes.,01/06/2024\nA,Tea?,13/05/2024\n", ONE),
    "milliseconds": ("sender_name,content,timestamp_ms\nB,Yes.,1000\nA,Tea?,999\n", ONE),
    "equal times": ("speaker,text,time\nA,Milk?,10:02\nB,Yes.,10:01\nA,Tea?,10:01\n", THREE),
    "newest message first": (
        json_lines([{"messages": [{"content": t, "timestamp_ms": n} for t, n in "b2 a1".split()]}]),  # noqa: SIM905
        [("a", "b")],
    ),
    "harmless fields": (
        "speaker,text,words,lang\nA,Tea?,1,en\nB,Yes.,2,de\nA,Milk?,3,en\n",
        THREE,
    ),
    "speaker and text": ('{"turns": [["agent","Tea?"],["customer","Yes."]]}', ONE),
    "bare speakers": ('[["agent","Tea?"],["customer","Yes."]]\n' * 2, ONE * 2),
    "spans": (
        chat(("user", "Tea?"), ("bot", ["Yes ", {"type": "bold", "text": "please"}, "."])),
        [("Tea?", "Yes please.")],
    ),
    "a developer": ("speaker,text\nuser,Tea?\nDeveloper,Yes.\n", ONE),
    "a developer's message": (chat(("user", "Tea?"), ("Developer", "Yes.")), ONE),
    "instructions": (chat(("developer", "Be kind."), ("user", "Tea?"), ("assistant", "Yes.")), ONE),
    "a tag in words": (
        chat(("user", "Is the <tool_call> tag {ok}?"), ("assistant", "The <tool_call> tag is.")),
        [("Is the <tool_call> tag {ok}?", "The <tool_call> tag is.")],
    ),
    "positives": (
        '{"query":"Tea?","pos":["Yes.","No."],"neg":["Paris."],"pos_scores":[1,2],"neg_scores":[0]}',
        TWO,
    ),
    "mapping": (json.dumps([{"title": "Tea", "mapping": MAPPING}]), TWO),
    "squad": (json.dumps(SQUAD), ONE),
    "a letter": ('{"article": "Tea?", "options": ["Paris.", "Yes."], "answers": "B"}', ONE),
    "a date and a time": (
        "date,time,who,text\n2031-01-02,9:00,B,Yes.\n2031-01-02,8:00,A,Tea?",
        ONE,
    ),
    "threads in a list": (json_lines([{"messages": [TREE, {"text": "Cake?"}]}]), TWO),
    "a list beside others": ('{"dialog": ["Tea?", "Yes."], "act": [1, 2]}', ONE),
    "a quoted transcript": (
        "chat,who,message\n1,A,Tea?\n1,B,User: me\n",
        [("Tea?", "User: me")],
    ),
    "one output": ('{"input": "Tea?", "output": ["Yes."]}', ONE),
    "two texts and numbers": ("n,ask,tell\n4,Tea?,Yes.\n9,Tea?,No.\n", TWO),
}
REFUSED = {
    "whatsapp": ("03/04/24, 09:15 - Ann: Tea?\n03/04/24, 09:16 - Bo: Yes.\n", "exported as text"),
    "a time": ("when,what\n03/04/24,Any tea?\n04/04/24,Yes.\n", "looks like a time"),
    "a category": ("mood,what,n\n" + "sad,Any tea?,1\nglad,Yes.,2\n" * 3, "like a category"),
    "outputs": ('{"input": "Tea?", "output": ["Yes.", "Paris."]}', "a list of texts"),
    "unknown speakers": ('{"turns": [["Ann","Tea?"],["Bo","Yes."]]}', "a list of texts"),
    "a group": (
        "desk,speaker,text\n1,user,Tea?\n2,user,Cake?\n1,agent,Yes.\n",
        "`conversation='desk'`",
    ),
    "a user": (
        "user_id,role,text\n1,user,Tea?\n2,user,Cake?\n1,bot,Yes.\n",
        "conversation='user_id'",
    ),
    "falling ids": ("case,id,who,text\n1,9,B,Yes.\n1,8,A,Tea?\n", "`order='id'`"),
    "answers": ('{"question": "Tea?", "answers": ["Yes.", "Paris."]}', "a list of texts"),
    "lettered columns": ("question,A,B,answer\nTea?,Paris.,Yes.,B\n", "a field of its own"),
    "an order": ("chat,speaker,text,k\n1,B,Yes.,2\n1,A,Tea?,1\n", "`order='k'`"),
    "a parent": ("id,chat,re,text\n1,c,,Tea?\n2,c,,Cake?\n3,c,1,Yes.\n", "`parent='re'`"),
    "either date": (
        "speaker,text,date\nA,Tea?,01/05/2024\nB,Yes.,02/04/2024\n",
        "day or the month",
    ),
    "no time": (
        "speaker,text,date\nA,Tea?,Easter\nB,Yes.,later\n",
        "'Easter' is no number or time",
    ),
    "turns that restart": ("turn,speaker,text\n1,A,a\n2,B,b\n1,A,c\n2,B,d\n", "`conversation=`"),
    "a circle": ("id,parent,text\na,b,Tea?\nb,a,Yes.\n", "in a circle"),
    "one id twice": ("id,parent,text\na,,Tea?\na,,Cake?\nb,a,Yes.\n", "two turns have the id 'a'"),
    "three texts": ("p,q,r,n\nTea?,Yes.,No.,1\nMilk?,No.,Yes.,2\n", r"'q' \('Yes.'\).*`text=`"),
}


@pytest.mark.parametrize("name", READ)
def test_an_export_is_read_rightly_and_can_be_written(write, tmp_path, name):
    content, expected = READ[name]
    pairs = read_pairs(write("export", content))
    assert list(pairs) == expected
    count = chats.size if (chats := conversations_of(pairs)) else len(expected)
    write_selected(pairs, np.ones(count, dtype=bool), [tmp_path / "kept"])
    assert list(read_pairs(tmp_path / "kept")) == expected
    write_scored(pairs, lambda batch: [0.125] * len(batch.xs), tmp_path / "scored")
    assert (tmp_path / "scored").read_text().count("0.125") == len(expected)


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_not_known_is_refused_with_its_cause(write, name):
    content, cause = REFUSED[name]
    with pytest.raises(InputError, match=cause):
        list(read_pairs(write("export", content)))


@pytest.mark.parametrize(
    ("name", "fields", "expected"),
    [
        ("a group", {"conversation": "desk"}, ONE),
        ("a group", {"conversation": "none"}, [("Tea?", "Cake?"), ("Cake?", "Yes.")]),
        ("an order", {"order": "k"}, ONE),
        ("a parent", {"parent": "re"}, ONE),
        ("either date", {"order": "none"}, ONE),
        ("three texts", {"text": "p"}, [("Tea?", "Milk?")]),
        ("three texts", {"x": "p", "y": "p"}, [("Tea?", "Milk?")]),
    ],
)
def test_naming_the_fields_settles_it(write, name, fields, expected):
    assert list(read_pairs(write("export", REFUSED[name][0]), **fields)) == expected


def test_the_fields_of_messages_can_be_named(write):
    path = write("a.jsonl", json_lines([{"messages": [{"wer": "A", "was": t} for t in ONE[0]]}]))
    assert list(read_pairs(path, text="was")) == ONE


def test_negatives_and_letters_make_questions(write):
    assert list(read_candidates(write("a", READ["a letter"][0]))) == [
        ("Tea?", ["Paris.", "Yes."], 1)
    ]
    assert [q.candidates for q in read_candidates(write("b", READ["positives"][0]))] == [
        ["Yes.", "Paris."],
        ["No.", "Paris."],
    ]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("1\n00:00:01,000 --> 00:00:02,000\nHot tea\n", "subtitles"),
        ("<s>\nHot\tJJ\thot\ntea\tNN\ttea\n.\t.\t.\n</s>\n", "a vertical corpus"),
    ],
)
def test_times_and_tags_are_not_counted_as_words(write, content, cause):
    with pytest.raises(InputError, match=cause):
        list(read_texts(write("a.txt", content)))
    assert list(read_texts(write("a.txt", content), format="text")) == content.splitlines()


@pytest.mark.parametrize(
    "content", ["1\nHot tea\n", "hot\ttea\tpot\n", "03/04/24, 09:15 - started up\n", "<b>Hi</b>\n"]
)
def test_text_that_looks_a_little_like_those_is_text(write, content):
    assert list(read_texts(write("a.txt", content))) == content.splitlines()


def test_the_account_is_logged_once(write, caplog):
    caplog.set_level("INFO")
    rows = "room_id,sent_at,user,text\n1,2,B,Yes.\n2,1,A,Cake?\n1,1,A,Tea?\n2,2,B,No.\n"
    pairs = read_pairs(path := write("a.csv", rows))
    assert list(pairs) == list(pairs)
    how = "2 conversations by room_id, in order of sent_at, a turn in each text; 2 pairs"
    assert caplog.messages == [pairs.account] == [f"{path}: CSV with a header; {how}"]


def test_a_score_goes_to_the_row_of_its_reply(write, capsys):
    pairs = read_pairs(write("a.csv", READ["equal times"][0]))
    write_scored(pairs, lambda batch: list(map(len, batch.ys)))
    assert capsys.readouterr().out == "speaker,text,time,score\nA,Milk?,10:02,5\nB,Yes.,10:01,4\n"


def rows_of(chats, rng, **columns):
    """A row for each turn, shuffled. Each column is made from a chat's and a turn's numbers."""
    rows = [
        {name: make(c, t) for name, make in columns.items()} | {"text": text}
        for c, turns in enumerate(chats)
        for t, text in enumerate(turns)
    ]
    rng.shuffle(rows)
    return rows


def tree_of(turns):
    return {"text": turns[0], "replies": [tree_of(turns[1:])] if turns[1:] else []}


def moment(_, turn):
    return datetime.datetime(2031, 1, 13) + datetime.timedelta(hours=7 * turn)


def role(_, turn):
    return ("user", "assistant")[turn % 2]


def as_messages(turns):
    return [{"role": role(0, at), "content": text} for at, text in enumerate(turns)]


def as_mapping(turns):
    return {str(at): node(role(0, at), text, str(at - 1)) for at, text in enumerate(turns)}


WRITTEN = {
    "messages": lambda chats, _: [{"messages": as_messages(turns)} for turns in chats],
    "turns": lambda chats, _: [{"turns": turns} for turns in chats],
    "preferences": lambda chats, _: [
        {"chosen": as_messages(turns), "rejected": as_messages([*turns[:-1], "No."])}
        for turns in chats
    ],
    "contexts": lambda chats, _: [
        {"context": turns[:at], "response": turns[at]}
        for turns in chats
        for at in range(1, len(turns))
    ],
    "trees": lambda chats, _: list(map(tree_of, chats)),
    "mappings": lambda chats, _: [{"mapping": as_mapping(turns)} for turns in chats],
    "numbered rows": lambda chats, rng: rows_of(
        chats, rng, room_id=lambda c, _: c, turn=lambda _, t: t, speaker=role
    ),
    "dated rows": lambda chats, rng: rows_of(
        chats, rng, case_id=lambda c, _: f"c{c}", sent_at=lambda *a: f"{moment(*a):%d/%m/%Y %H:%M}"
    ),
    "linked rows": lambda chats, rng: rows_of(
        chats, rng, id=lambda c, t: f"{c}-{t}", parent_id=lambda c, t: f"t1_{c}-{t - 1}"
    ),
}
DUMPS = {
    "jsonl": json_lines,
    "json": lambda rows: json.dumps(rows, indent=1),
    "parquet": parquet,
    "csv": lambda rows: spreadsheet(
        [[json.dumps(v) if isinstance(v, list) else v for v in row.values()] for row in rows],
        list(rows[0]),
    ),
}
PIECES = ["tea", "é", " ", ",", '"', "\n", "\t", "?", "007", "<b>", "[", "茶", ";"]


@pytest.mark.parametrize(
    ("shape", "kind"),
    [
        (shape, kind)
        for shape in WRITTEN
        for kind in DUMPS
        if kind.startswith("json") or shape not in ("trees", "mappings")
    ],
)
def test_any_conversations_in_any_shape_are_read_back(write, small_blocks, shape, kind):
    rng = random.Random(shape + kind)

    def turn():
        return "a" + "".join(rng.choices(PIECES, k=rng.randrange(6)))

    for _ in range(10):
        chats = [[turn() for _ in range(rng.randint(2, 7))] for _ in range(rng.randint(1, 9))]
        path = write(f"a.{kind}", DUMPS[kind](WRITTEN[shape](chats, rng)))
        expected = [(turns[:at], turns[at]) for turns in chats for at in range(1, len(turns))]
        assert sorted(read_conversations(path)) == sorted(expected)


def ordered_by(write, values):
    rows = (f"1,{'AB'[at % 2]},t{at},{value}\n" for at, value in enumerate(values))
    return read_pairs(write("chat.csv", "chat,speaker,text,at\n" + "".join(rows)), order="at")


@pytest.mark.parametrize(
    ("values", "order"),
    [
        (["turn-1", "turn-2", "turn-10"], [0, 1, 2]),
        (["u-002", "u-001", "u-003"], [1, 0, 2]),
        (["-1", "-2", "0"], [1, 0, 2]),
        (["08:00", "15:00", "23:00"], [0, 1, 2]),
        (["09:02", "09:01", "09:03"], [1, 0, 2]),
        (["2024-01-02 23:59", "2024-01-02 00:01", "2024-01-03 00:01"], [1, 0, 2]),
    ],
)
def test_turns_take_the_order_of_their_numbers_and_times(write, values, order):
    first, second, third = (f"t{at}" for at in order)
    assert list(ordered_by(write, values)) == [(first, second), (second, third)]


@pytest.mark.parametrize(
    "values",
    [["23:58", "23:59", "00:01"], ["12:59", "1:01"], ["Dec 31", "Jan 1"], ["user2", "bot1"]],
)
def test_an_order_that_may_start_again_is_refused(write, values):
    with pytest.raises(InputError, match="order='none'"):
        list(ordered_by(write, values))


@pytest.mark.parametrize("last", [2, -1])
def test_sorted_classes_are_not_taken_for_false_pairs(write, last):
    rows = (f"Why {n}?,So {n}.,{label}\n" for label in (0, 1, last) for n in range(300))
    path = write("sorted.csv", "question,answer,label\n" + "".join(rows))
    with pytest.raises(InputError, match="label='none'"):
        list(read_pairs(path))
    for label, count in ("none", 900), ("label", 600 if last == 2 else 300):
        batches = read_pairs(path, label=label).labelled_batches(1000)
        assert sum(len(b.xs) if b.is_true is None else b.is_true.sum() for b in batches) == count
