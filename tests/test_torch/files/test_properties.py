import contextlib
import json
import math
import warnings

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from phsic_torch import InputError, read_candidates, read_conllu, read_pairs, read_texts
from phsic_torch.io import (
    conversations_of,
    read_conversations,
    read_json_lines,
    write_scored,
    write_selected,
)
from phsic_torch.io.delimited import Delimited

from .samples import COMPRESSORS, FORMATS, PAIRS, json_lines, parquet, tsv
from .test_shapes import FILES, LABELLED, TURN_ROWS
from .test_structured import CHATS, SENTENCE, npy

quick = settings(
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=60,
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
AWKWARD = st.sampled_from([*'",;|\t\n\r \\#=[{\0\x85\u2028\ufeff', '""', "sep=", "x", "NA"])
texts = st.lists(AWKWARD | st.text(max_size=4), max_size=6).map("".join)


def is_representable(kind, row):
    """A row of white space is a blank row. In TSV, each line of a cell must not pass for a row."""
    if kind not in ("csv", "tsv"):
        return True
    ambiguous = kind == "tsv" and any("\t" in cell and "\n" in cell for cell in row)
    return bool("".join(row).encode().strip()) and not ambiguous


@pytest.mark.parametrize("kind", FORMATS)
@quick
@given(rows=st.lists(st.tuples(texts, texts), max_size=6))
def test_any_text_survives_reading_and_selection(write, tmp_path, kind, rows):
    rows = [PAIRS[0], *(row for row in rows if is_representable(kind, row))]
    pairs = read_pairs(write(f"a.{kind}", FORMATS[kind](rows)))
    assert list(pairs) == rows
    write_selected(pairs, np.arange(len(rows)) % 2 == 0, [tmp_path / f"kept.{kind}"])
    assert list(read_pairs(tmp_path / f"kept.{kind}")) == rows[::2]


@quick
@given(rows=st.lists(st.tuples(texts, texts), max_size=6))
def test_any_line_survives_aligned_files_and_unquoted_tsv(write, rows):
    rows = [PAIRS[1], *((x.replace("\n", "") + ".", y.replace("\n", "") + ".") for x, y in rows)]
    x, y = ("".join(text + "\n" for text in side) for side in zip(*rows, strict=True))
    assert list(read_pairs(write("x", x), write("y", y))) == rows
    rows = [row for row in rows if "\t" not in "".join(row)]
    assert list(read_pairs(write("a.tsv", tsv(rows)))) == rows


SEEDS = [
    *(dump(PAIRS) for dump in FORMATS.values()),
    *(compress(tsv().encode()) for compress in COMPRESSORS.values()),
    tsv().encode("utf-16"),
    json_lines(CHATS).encode(),
    parquet(CHATS),
    json.dumps({"x": [[1, 2], [3, 4]], "y": [[5], [6]]}).encode(),
    json_lines([{"context": "a", "candidates": ["b", "c"], "label": 0}] * 2).encode(),
    npy(np.ones((3, 2, 2))),
    SENTENCE.encode(),
]


@st.composite
def damaged(draw, seeds):
    data = bytearray(draw(st.sampled_from(seeds)))
    for _ in range(draw(st.integers(1, 4))):
        at = draw(st.integers(0, len(data)))
        patch = draw(st.binary(max_size=3) | AWKWARD.map(str.encode))
        data[at : at + draw(st.sampled_from([0, 1, len(patch), 30, len(data)]))] = patch
    return bytes(data)


def use_every_way(path, output, **options):
    """Anything but a result or an InputError escapes."""
    readers = (read_conversations, read_texts, read_conllu, read_candidates, read_json_lines)
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        for read in readers:
            with contextlib.suppress(InputError):
                list(read(path, **options))
        with contextlib.suppress(InputError):
            list(read_pairs(path, path, **options))
        with contextlib.suppress(InputError):
            pairs = read_pairs(path, **options)
            count = sum(1 for _ in pairs)
            assert sum(1 for shard in pairs.shards(2) for _ in shard) == count
            write_scored(pairs, lambda batch: [math.pi] * len(batch.xs), output)
            count = chats.size if (chats := conversations_of(pairs)) else count
            write_selected(pairs, np.ones(count, dtype=bool), [output])


@settings(quick, max_examples=300)
@given(
    data=st.binary(max_size=60) | damaged(SEEDS),
    suffix=st.sampled_from(["", "", "", ".csv", ".tsv", ".json", ".jsonl", ".parquet", ".npy"]),
    skip=st.booleans(),
)
def test_any_bytes_give_a_result_or_an_input_error(write, data, suffix, skip):
    use_every_way(write("data" + suffix, data), "/dev/null", skip_bad_rows=skip)


SHAPED = [text for text in {**FILES, **TURN_ROWS, **LABELLED}.values() if isinstance(text, str)]
KEYS = st.sampled_from(
    """messages chosen rejected prompt response instruction input history label role content text
    type parts from value tool_calls speaker chat_id turn id parent_id negatives""".split()  # noqa: SIM905
)
LEAVES = st.sampled_from([None, True, 0, 1, "", "user", "system", "Tea?", "a __eou__ b", "User: a"])
VALUES = st.recursive(
    LEAVES,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(KEYS, inner, max_size=3),
    max_leaves=8,
)
ODD_RECORDS = st.lists(
    st.dictionaries(KEYS, VALUES, min_size=1, max_size=4), min_size=1, max_size=3
)


@settings(quick, max_examples=150)
@given(
    data=damaged([text.encode() for text in [*SHAPED, "a ||| b\nc ||| d\n"]])
    | ODD_RECORDS.map(lambda rows: json_lines(rows * 2).encode()),
    suffix=st.sampled_from(["", ".csv", ".jsonl", ".parquet"]),
    skip=st.booleans(),
)
def test_any_record_of_any_shape_gives_a_result_or_an_input_error(
    write, tmp_path, data, suffix, skip
):
    use_every_way(write("data", data), tmp_path / f"out{suffix}", skip_bad_rows=skip)


@pytest.mark.parametrize("separator", ",\t")
@settings(quick, max_examples=150)
@given(body=st.lists(st.sampled_from([*'",\t\n a', '""', "\r\n", '"b"', '"c,\td"']), max_size=30))
def test_bulk_cutting_agrees_with_reading_row_by_row(write, monkeypatch, separator, body):
    path = write("a", f'context{separator}response\n"a"{separator}b\n' + "".join(body))
    with warnings.catch_warnings(action="ignore"), monkeypatch.context() as patch:
        in_bulk = list(read_pairs(path, skip_bad_rows=True))
        patch.setattr(Delimited, "_in_bulk", lambda *_: None)
        assert list(read_pairs(path, skip_bad_rows=True)) == in_bulk
