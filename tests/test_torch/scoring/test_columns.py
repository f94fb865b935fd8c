import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from phsic_torch import InputError, read_conversations, read_pairs
from phsic_torch.data.memory import batches
from phsic_torch.data.pairs import as_conversations, as_pairs


def from_polars(values):
    return pytest.importorskip("polars").Series(values)


def polars_categories(values, is_enum):
    polars = pytest.importorskip("polars")
    kind = polars.Enum(sorted(filter(None, values))) if is_enum else polars.Categorical
    return polars.Series(values, dtype=kind)


def from_dataset(values):
    return pytest.importorskip("datasets").Dataset.from_dict({"column": values})["column"]


CONTAINERS = {
    "list": list,
    "tuple": tuple,
    "generator": lambda values: (value for value in values),
    "pandas": lambda values: pd.Series(values, index=range(len(values), 0, -1)),
    "arrow": pa.array,
    "chunked": lambda values: pa.chunked_array([values[:1], values[1:]]),
    "polars": from_polars,
    "dataset": from_dataset,
}
TEXT_CONTAINERS = {
    **CONTAINERS,
    "objects": lambda values: np.array(values, dtype=object),
    "nullable": lambda values: pd.Series(values, dtype="string"),
    "categories": lambda values: pd.Series(values, dtype="category"),
    "polars-categorical": lambda values: polars_categories(values, is_enum=False),
    "polars-enum": lambda values: polars_categories(values, is_enum=True),
    "string-view": lambda values: pa.array(values, pa.string_view()),
    "dictionary": lambda values: pa.array(values).dictionary_encode(),
}


@pytest.mark.parametrize("name", TEXT_CONTAINERS)
def test_texts_come_as_lists_with_missing_ones_empty(name):
    column = TEXT_CONTAINERS[name](["NA", None, "c"])
    assert list(batches(column, 2)) == [["NA", ""], ["c"]]


@pytest.mark.parametrize("name", CONTAINERS)
def test_ids_stay_integers(name):
    ids = [2**60 + 1, 2, 3]
    found = [np.asarray(batch) for batch in batches(CONTAINERS[name](ids), 2)]
    assert [batch.tolist() for batch in found] == [ids[:2], ids[2:]]


@pytest.mark.parametrize("name", CONTAINERS)
def test_rows_of_numbers_become_arrays(name):
    rows = [[1.0, 2.0], [3.0, 4.0], [5.0, 6.0]]
    assert [batch.tolist() for batch in batches(CONTAINERS[name](rows), 2)] == [rows[:2], rows[2:]]


def test_arrays_and_tensors_are_not_copied():
    array, tensor = np.ones((3, 2)), torch.ones(3, 2, requires_grad=True)
    assert np.shares_memory(next(batches(array, 2)), array)
    batch = next(batches(tensor, 2))
    assert batch.data_ptr() == tensor.data_ptr()
    assert batch.requires_grad
    assert next(batches(list(tensor), 2)).requires_grad


def test_a_frame_of_numbers_is_vectors():
    assert next(batches(pd.DataFrame({"a": [1.0, 2.0], "b": [3.0, 4.0]}), 1)).tolist() == [[1, 3]]


def test_a_bare_string_is_one_row():
    assert list(batches("hi", 1)) == [["hi"]]
    assert list(batches(np.array(["hi"]), 1)) == [["hi"]]


@pytest.mark.parametrize("column", [None, 3, b"hi", {"a"}, {"a": 1}])
def test_what_is_no_column_is_refused(column):
    with pytest.raises(TypeError, match="such as a list"):
        batches(column, 2)


def test_ragged_vectors_are_refused():
    with pytest.raises(ValueError, match="one width"):
        list(batches([[1.0], [1.0, 2.0]], 2))


HOLDERS = {
    "dicts": list,
    "generator": iter,
    "pandas": pd.DataFrame,
    "arrow": pa.Table.from_pylist,
    "polars": lambda rows: pytest.importorskip("polars").DataFrame(rows),
    "dataset": lambda rows: pytest.importorskip("datasets").Dataset.from_list(rows),
}
TABLES = {
    "backwards": [{"answer": "Yes.", "question": "Tea?"}],
    "instruction": [{"instruction": "Tea?", "input": None, "output": "Yes."}],
    "turns": [
        {"room_id": 1, "speaker": "user", "text": "Tea?"},
        {"room_id": 2, "speaker": "user", "text": "Cake?"},
        {"room_id": 1, "speaker": "agent", "text": "Yes."},
    ],
    "chat": [{"messages": [{"role": "a", "content": "Tea?"}, {"role": "b", "content": "Yes."}]}],
}


def listed(pairs):
    both = (zip(xs.listed(), ys.listed(), strict=True) for xs, ys in pairs.batches(9))
    return [pair for some in both for pair in some]


@pytest.mark.parametrize("name", TABLES)
@pytest.mark.parametrize("holder", HOLDERS)
def test_a_table_is_read_as_its_csv_would_be(holder, name):
    assert listed(as_pairs(HOLDERS[holder](TABLES[name]))) == [("Tea?", "Yes.")]
    chats = as_conversations(HOLDERS[holder](TABLES[name]))
    assert listed(chats) == listed(*chats.shards(1)) == [(["Tea?"], "Yes.")]


def test_two_columns_of_numbers_or_labels_stay_what_they_are():
    frame = pd.DataFrame({"user_id": [7, 7, 9], "height": [1.5, 2.5, 0.5]})
    assert listed(as_pairs(frame)) == [(7, 1.5), (7, 2.5), (9, 0.5)]
    assert listed(as_pairs(pd.DataFrame({"x": [0.5, 0.7], "time": [0, 1]}))) == [(0.5, 0), (0.7, 1)]
    frame = pd.DataFrame({"text": ["Good fun.", "Too long.", "Fine."], "label": [1, 0, 1]})
    assert listed(as_pairs(frame)) == [("Good fun.", 1), ("Too long.", 0), ("Fine.", 1)]


def test_a_frame_of_no_shape_is_refused_and_can_be_named():
    frame = pd.DataFrame({"a": ["Tea?", "Yes."], "b": ["Tee?", "Ja."], "c": ["Thé ?", "Oui."]})
    with pytest.raises(InputError, match=r"'a' \('Tea\?'\).*`x=` and `y=`"):
        as_pairs(frame)
    assert list(read_pairs(frame, x="a", y="c")) == [("Tea?", "Thé ?"), ("Yes.", "Oui.")]
    assert list(read_conversations(frame, text="b")) == [(["Tee?"], "Ja.")]
