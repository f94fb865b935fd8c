import io
import json

import numpy as np
import pandas as pd
import pytest

from phsic_torch import InputError, read_candidates, read_conllu, read_pairs, read_texts
from phsic_torch.io import CandidateFile, PairFile, read_json_lines, read_test_file

from .samples import FORMATS, NAMES, PAIRS, json_lines, parquet, records, spreadsheet, tsv


@pytest.mark.parametrize("kind", FORMATS)
@pytest.mark.parametrize("name", ["pairs.{}", "pairs", "-"])
def test_formats_are_told_with_or_without_a_name(write, stdin, kind, name):
    content = FORMATS[kind](PAIRS)
    path = stdin(content) if name == "-" else write(name.format(kind), content)
    assert list(read_pairs(path)) == PAIRS


@pytest.mark.parametrize("orient", ["records", "columns", "index", "split", "values", "table"])
@pytest.mark.parametrize("indent", [None, 2])
def test_json_as_pandas_writes_it(write, orient, indent):
    content = pd.DataFrame(PAIRS, columns=NAMES).to_json(orient=orient, indent=indent)
    assert list(read_pairs(write("a.json", content))) == PAIRS


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("lines.json", json_lines(records())),
        ("list.jsonl", json.dumps(records(), indent=2)),
        ("indented.jsonl", "\n".join(json.dumps(record, indent=2) for record in records())),
        ("wrapped.json", json.dumps({"version": 1, "data": records()})),
        ("columns.json", json.dumps(dict(zip(NAMES, zip(*PAIRS, strict=True), strict=True)))),
        ("lists.jsonl", json_lines(PAIRS)),
        ("nested.jsonl", json_lines({"translation": r} for r in records(names=("en", "de")))),
        (
            "others.jsonl",
            json_lines({"Answer": y, "source": "web", "QUESTION": x} for x, y in PAIRS),
        ),
        ("utf16.json", json.dumps(records(), ensure_ascii=False).encode("utf-16")),
        ("crlf.jsonl", json_lines(records()).replace("\n", "\r\n\r\n")),
    ],
    ids=lambda value: value if len(value) < 20 else "",
)
def test_other_shapes_of_json(write, small_blocks, name, content):
    assert list(read_pairs(write(name, content))) == PAIRS


def test_json_values_are_text_as_written(write):
    content = (
        '{"x": 1e5, "y": 1.50}\n{"x": true, "y": null}\n'
        '{"x": ["Hi", "Hello"], "y": "half \\ud83d"}\n{"x": ' + "9" * 5000 + ', "y": -0}\n'
    )
    expected = [("1e5", "1.50"), ("true", ""), ("Hi\nHello", "half \ufffd"), ("9" * 5000, "-0")]
    assert list(read_pairs(write("a.jsonl", content))) == expected


def test_parquet_numbers_and_nulls_are_text(write):
    content = parquet([{"x": 7, "y": None}, {"x": None, "y": "b"}])
    assert list(read_pairs(write("a.parquet", content))) == [("7", ""), ("", "b")]


def said(*turns):
    return [{"role": role, "content": content} for role, content in turns]


CHATS = [
    {"messages": said(("system", "Be kind"), ("user", "a"), ("assistant", "b"), ("user", "c"))},
    {"messages": said(("user", "alone"))},
    {"messages": said(("user", "d"), ("assistant", "e"))},
]


@pytest.mark.parametrize("dump", [json_lines, json.dumps, parquet])
def test_chat_logs_give_adjacent_turns(write, dump):
    path = write("chats", dump(CHATS))
    assert list(read_pairs(path)) == [("a", "b"), ("b", "c"), ("d", "e")]
    assert list(read_texts(path)) == ["a", "b", "c", "alone", "d", "e"]


def test_other_spellings_of_chat(write):
    parts = [{"type": "text", "text": "Look"}, {"type": "image_url", "image_url": {}}]
    path = write("a.jsonl", json_lines([{"messages": said(("user", parts), ("assistant", "Oh"))}]))
    assert list(read_pairs(path)) == [("Look", "Oh")]
    turns = [{"from": "human", "value": "a"}, {"from": "gpt", "value": "b"}]
    assert list(read_pairs(write("a.json", json.dumps({"conversations": turns})))) == [("a", "b")]


@pytest.mark.parametrize("dump", [json_lines, parquet])
def test_lists_of_numbers_are_vectors(write, dump):
    rows = [{"id": n, "a": [n, 0.5], "b": [1.0, 2.0, n]} for n in (1.0, 2.0)]
    (batch,) = read_pairs(write("vectors", dump(rows))).batches(9)
    assert batch.xs.tolist() == [[1, 0.5], [2, 0.5]]
    assert batch.ys.tolist() == [[1, 2, 1], [1, 2, 2]]
    rows[1]["a"] = [1.0]
    with pytest.raises(InputError, match=r"(line|row) 2: a list of 2 numbers"):
        list(read_pairs(write("ragged", dump(rows))))


def npy(array, **options):
    stream = io.BytesIO()
    np.save(stream, array, **options)
    return stream.getvalue()


@pytest.mark.parametrize("dtype", ["f2", "<f4", ">f8", "i8", "u1"])
@pytest.mark.parametrize("order", "CF")
def test_npy_sides(write, dtype, order):
    x = np.arange(12).reshape(4, 3).astype(dtype, order=order)
    (batch,) = read_pairs(write("x.npy", npy(x)), write("y.npy", npy(x[:, 0]))).batches(9)
    assert batch.xs.dtype in (np.float32, np.float64)
    assert batch.xs.flags.writeable
    assert (batch.xs.tolist(), batch.ys.tolist()) == (x.tolist(), x[:, :1].tolist())


def test_npy_with_both_sides_or_beside_text(write, stdin):
    both = np.arange(12.0).reshape(2, 2, 3)
    (batch,) = read_pairs(stdin(npy(both))).batches(9)
    assert batch.ys.tolist() == both[:, 1].tolist()
    (batch,) = read_pairs(write("x.txt", "a\nb\n"), write("y.npy", npy(both[:, 0]))).batches(9)
    assert (batch.xs, batch.ys.shape) == (["a", "b"], (2, 3))


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (npy(np.array([[1.0], [np.inf]])), "row 2: a vector holds NaN or infinity"),
        (npy(np.ones((2, 9)))[:-1], "cut off"),
        (npy(np.array([{}, {}]), allow_pickle=True), "holds object"),
        (b"1 2 3\n", "not a .npy file"),
    ],
    ids=["infinite", "cut", "pickled", "text"],
)
def test_unusable_npy_is_refused(write, content, message):
    with pytest.raises(InputError, match=rf"x\.npy.*{message}"):
        list(read_pairs(write("x.npy", content), write("y.txt", "a\nb\n")))


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json_lines([{"context": "Q", "candidates": ["no", "yes"], "label": 1}])),
        ("a.jsonl", json_lines([{"Query": "Q", "options": ["no", "yes"], "answer": "yes"}])),
        ("a.jsonl", json_lines([{"context": "Q", "response": "yes", "negatives": ["no"]}])),
        ("a.parquet", parquet([{"context": "Q", "candidates": ["no", "yes"], "label": 1}])),
        ("a.csv", "Context,Ground Truth Utterance,Distractor_0,Distractor_1\nQ,yes,no,\n"),
    ],
    ids=["index", "text", "negatives", "parquet", "ubuntu"],
)
def test_files_with_candidates(write, stdin, name, content):
    path = write(name, content)
    ((context, candidates, answer),) = read_candidates(path)
    assert (context, sorted(candidates), candidates[answer]) == ("Q", ["no", "yes"], "yes")
    piped = read_test_file(stdin(path.read_bytes()))
    assert isinstance(piped, CandidateFile)
    assert list(piped) == [(context, candidates, answer)]


def test_a_plain_test_file_is_pairs(write):
    for path in (write("a.tsv", tsv()), write("a.csv", spreadsheet())):
        assert isinstance(read_test_file(path), PairFile)


def test_a_numeric_answer_is_an_index_even_among_numeric_candidates(write):
    record = {"context": "Q", "candidates": ["1", "0"], "label": 1}
    assert next(iter(read_candidates(write("a.jsonl", json_lines([record]))))).answer == 1
    with pytest.raises(InputError, match=r"line 1: the answer '2' is neither"):
        list(read_candidates(write("a.jsonl", json_lines([{**record, "label": 2}]))))


def token(number, form, lemma, tag):
    return "\t".join([number, form, lemma, tag, *"______"]) + "\n"


SENTENCE = (
    "# text = She's run\n"
    + token("1-2", "She's", "_", "_")
    + token("1", "She", "she", "PRON")
    + token("2", "'s", "have", "AUX")
    + token("2.1", "gone", "go", "VERB")
    + token("3", "runs", "run", "VERB")
    + "\n"
)


def test_conllu_documents_tags_and_lemmas(write):
    path = write("a.conllu", "# newdoc id = 1\n" + SENTENCE * 2 + "# newdoc\n" + SENTENCE.strip())
    words = ["She", "'s", "runs"]
    assert list(read_conllu(path)) == [[words, words], [words]]
    assert list(read_conllu(path, pos="verb,AUX", lemmas=True))[1] == [[None, "have", "run"]]


def test_conllu_without_documents_or_with_a_bad_line(write):
    assert len(list(read_conllu(write("a.conllu", SENTENCE * 3)))) == 3
    with pytest.raises(InputError, match=r"a\.conllu, line 8: a CoNLL-U token has 10 cells"):
        list(read_conllu(write("a.conllu", SENTENCE + "1\tword\n")))


def test_real_conllu_has_its_published_size(data):
    documents = list(read_conllu(data / "streams/en_ewt-ud-dev.conllu"))
    assert (len(documents), sum(map(len, documents))) == (318, 2001)


def test_requests_keep_their_values_and_line_numbers(write):
    path = write("r.jsonl", '\ufeff{"id": 7}\n\n{"id": 1.5}\r\n{broken\n')
    requests = read_json_lines(path)
    assert [next(requests), next(requests)] == [(1, {"id": 7}), (3, {"id": 1.5})]
    with pytest.raises(InputError, match="line 4: the JSON is broken"):
        next(requests)
    with pytest.raises(InputError, match="one object a line"):
        next(read_json_lines(write("r.json", json.dumps([{"id": 7}], indent=1))))
