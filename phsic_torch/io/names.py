"""Which names play which role. To read one more export, add its names here.

A name is a regular expression for a field's name in lower case, without punctuation. A plural
matches too, and earlier names win.
"""

import functools
import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import Any

USUAL_PAIRS = [
    pair.split("/")
    for pair in """instruction/response context/response prompt/completion prompt/response
    question/answer question/answerstext
    instruction/output source/target src/tgt src/trg input/output query/document
    query/passage context/reply context/utterance context/groundtruthutterance prompt/chosen
    anchor/positive premise/hypothesis sentence1/sentence2 text1/text2 word1/word2 x/y
    user/assistant""".split()  # noqa: SIM905
]
_X = " ".join(dict.fromkeys(x for x, _ in USUAL_PAIRS[:-1]))
_Y = " ".join(dict.fromkeys(y for _, y in USUAL_PAIRS[:-1]))
_KEY = "(id|idx|index|no|num|number|key|uuid|name)?"
_CHAT = "message conversation dialog dialogue turn"
_POSITIVES = "pos positive(passage|ctx|response|document)? answers(text)?"

NAMES = {
    # Pairs
    "x": _X,
    "y": f"{_Y} {_POSITIVES}",
    "positives": _POSITIVES,  # each item of such a list is a right reply
    "instruction": "instruction",
    "input": "input context",
    "output": f"response output {_Y}",
    "history": "history chathistory",
    "wrong": r"rejected(response|reply|answer)? neg "
    r"[a-z]*(negative|distractor)(response|repl(y|ie)|passage|ctx)?\d*",
    "distractor": r"(distractor|negative)(response)?\d*",  # wrong replies that make a test
    "label": "label ktotag iscorrect istrue",
    "context": f"{_X} history {_CHAT} article",
    "candidates": "candidate option choice",
    "answer": "label index answer(index|idx|key) correct(index|answer)? gold "
    f"groundtruth(utterance)? trueresponse {_Y}",
    "option": "[ab] (option|choice|answer|ending)[ab012]",  # a candidate in a field of its own
    "nested": "paragraphs qas",  # lists whose items are records, and inherit the other fields
    # Conversations in one record
    "chat": f"{_CHAT} chatmessage utterances",
    "other chat": "chat data log",  # only where nothing else holds text
    "chosen": "chosen(response|answer)?",
    "prompt": f"prompt instruction question query context input history {_X}",
    "reply": "response reply completion",
    "children": "replies children comments responses",
    "mapping": "mapping",
    # A turn in each row
    "text": "text utterance content message body value part line message(text|body|content) msg "
    "dialogue dialog sentence transcript selftext comment said",
    "speaker": "(speaker|sender|participant)(id|idx|name|role|type)? role from who",
    "author": "(author|user|character|actor)(name|id|role|type)? name",
    "conversation": f"(conv|convo|conversation|dialog|dialogue|messagetree){_KEY} chat{_KEY}",
    "place": f"(session|thread|ticket|call|season|episode|scene|room|case|channel){_KEY} threadts",
    "id": r"(message|msg|utterance|comment|tweet|post)id id uuid (user|chat)messageid",
    "parent": "parent(message|msg|comment)?(id|uuid)? (in)?(reply|response)to"
    "(message|msg|status|tweet)?(id)? referencemessageid",
    "order": "(turn|utterance)(id|idx|index|no|num|number)? (message|msg)(idx|index|no|number) "
    "order seq(uence)? position timestamp(ms)? ts (created?|sent)(at|date|time|utc)? "
    "datetime date time",
    "clock": "time",  # of the day, beside a date
    "class": "label category class intent sentiment topic tag type genre",
    # Fields that neither group nor order turns
    "aside": "(sub|message)?type lang(uage)? label score rating sentiment emotion intent "
    r"(dialog|dialogue)?act reaction attachment like (updated|edited)\w*",
    "document": f"text sentence content body candidate {_Y}",  # where single texts are read
    # Names that play no role, but show that a row is a header
    "heading": """id index label score weight count word title translation original left right first
    second user assistant human bot message summary article english german french spanish italian
    portuguese russian chinese japanese korean arabic dutch frage antwort kontext contexte réponse
    pregunta respuesta pergunta resposta вопрос ответ 问题 回答 speaker role sender author turn
    rejected timestamp en de fr es it pt ru zh ja ko ar nl cs pl tr sv fi eng deu fra spa""",
    "number": "label score count weight",
    # Values, not names
    "voice": r"(user|usr|human|customer|client|caller|visitor|prompter|patient|student|agent)\d? "
    r"(assistant|bot|chatbot|ai|gpt|model|system|sys|operator|support|doctor|teacher|tool)\d? "
    r"(speaker[ab]?|person)\d?",
}

ID_NAME = re.compile(
    r"(.*[\W_])?(id|idx|index|uid|uuid)|.*(?-i:[a-z](Id|ID))|unnamed: \d+|__index_level_\d+__"
    r"|(s[rl]?[. ]*)?(no|nr|num)\.|nr|#|№|",
    re.I,
)
_NUMBER = re.compile(r"\s*[-+]?(\d[\d,]*(\.\d*)?|\.\d+)([eE][-+]?\d+)?\s*")
_TIME = re.compile(
    r"\W?([a-z]{3,9},? ){0,2}(\d{1,4}[-/.]\w{1,3}[-/.]\d{1,4}|\d\d?:\d\d|\d\d?,? \d{4}"
    r"|\d\d? [a-z]{3,9},? \d{4}|\d\d? (?=\d\d:))[-+\d\s:.,/]*(t[-+\d:.]+)?([ap]m|z|utc|gmt)?\W?",
    re.I,
)
_SENTENCE = re.compile(r"[?!？！。]|\w{2}\.$|( \w+){3}")


def name_key(name: object) -> str:
    """A name without its case, spacing or punctuation."""
    return _name_key(str(name)[:200])  # any cell may be tried as a name


@functools.lru_cache(maxsize=4096)
def _name_key(name: str) -> str:
    return re.sub(r"[\W_]+", "", unicodedata.normalize("NFKC", name).casefold())


def same_name(one: object, other: object) -> bool:
    return name_key(one).removesuffix("s") == name_key(other).removesuffix("s")


def rank(role: str, name: object) -> int | None:
    """The place of a name among those of a role, from 1. None if it is not one of them."""
    found = _pattern(role).fullmatch(name_key(name))
    return int(str(found.lastgroup)[1:]) if found else None


def has_role(name: object, *roles: str) -> bool:
    return any(rank(role, name) for role in roles)


@functools.cache
def _pattern(role: str) -> re.Pattern[str]:
    return re.compile("|".join(f"(?P<n{i}>{n}s?)" for i, n in enumerate(NAMES[role].split(), 1)))


def usual_pair(names: Sequence[str]) -> tuple[int, int] | None:
    """The positions of x and y, where their names are usual ones."""
    keys = [name_key(name).removesuffix("s") for name in names]
    for x, y in USUAL_PAIRS:
        if keys.count(x) == keys.count(y := y.removesuffix("s")) == 1:
            return keys.index(x), keys.index(y)
    # Without its target, `source` says where the data came from.
    xs = [at for at, name in enumerate(names) if rank("x", name) and keys[at] != "source"]
    ys = [at for at, name in enumerate(names) if rank("y", name)]
    return (xs[0], ys[0]) if len(xs) == len(ys) == 1 else None


def is_number(text: str) -> bool:
    return len(text) < 100 and _NUMBER.fullmatch(text) is not None


def are_numbers(texts: Iterable[str]) -> bool:
    filled = [text for text in texts if text.strip()]
    return bool(filled) and all(map(is_number, filled))


def are_times(texts: Sequence[str]) -> bool:
    return bool(texts) and all(len(text) < 50 and _TIME.fullmatch(text) for text in texts)


def are_speakers(values: Iterable[Any]) -> bool:
    """Whether these are only words like `user` and `agent`, and more than one of them."""
    keys = {name_key(value) for value in values if value}
    return len(keys) > 1 and all(rank("voice", key) for key in keys)


def is_sentence(text: str) -> bool:
    return _SENTENCE.search(text[:200]) is not None and not are_times([text])
