import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch

from phsic_torch.data.memory import batches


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
