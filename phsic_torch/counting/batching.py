"""Words, weights and documents as users give them, in checked batches of bounded size."""

import itertools
import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from phsic_kernels.checks import warn
from phsic_streaming.pairing import Pairing
from phsic_streaming.sentences import paragraphs_of
from phsic_streaming.word_rules import UNSPACED_SCRIPT
from phsic_streaming.word_table import Ints
from phsic_torch.data import memory

PAIRS_PER_BATCH = 2**19
_CHARACTERS_PER_BATCH = 2**22
_CHARACTERS_PER_TOKEN = 8
_FILE_NAME = re.compile(r"\S+\.(?:txt|text|[ct]sv|jsonl?|parquet|conllu|gz|bz2|xz|zst)")
_WORDS_THAT_TELL = 4

Columns = list[Any]  # of equal length, with one row a record


def pair_batches(sides: Any, weights: Any, tensor_rows: int) -> Iterator[Columns]:
    given = {"xs": sides[0], "ys": sides[1]} | ({} if weights is None else {"weights": weights})
    size = tensor_rows if isinstance(sides[0], torch.Tensor) else PAIRS_PER_BATCH
    columns = (_batches(column, name, size) for name, column in given.items())
    for number, parts in enumerate(itertools.zip_longest(*columns, fillvalue=())):
        if len(set(map(len, parts))) > 1:
            sizes = (f"{number * size + len(part):,}{'+' * (len(part) == size)}" for part in parts)
            raise ValueError(f"{' and '.join(given)} differ in length: {' and '.join(sizes)}")
        yield list(parts)


def _batches(column: Any, name: str, size: int) -> Iterator[Any]:
    """Arrow's own columns, and lists, go to Arrow without a look at each word."""
    if hasattr(column, "__arrow_c_stream__") and not hasattr(column, "columns"):
        column = _arrow(pa.chunked_array, column, name)
    if isinstance(column, list | pa.Array | pa.ChunkedArray):
        return (column[at : at + size] for at in range(0, len(column), size))
    return memory.batches(column if isinstance(column, Iterable) else [column], size)


def sides_of(pairs: Any) -> Any:
    """The xs and ys of an iterable of (x, y), or of a table, which is read as its CSV is."""
    if len(getattr(pairs, "shape", ())) > 1:
        return memory.sides_of(pairs)
    if not is_collection(pairs) or isinstance(pairs, Mapping):
        kind = type(pairs).__name__
        raise TypeError(f"give xs and ys, or pairs, or read_pairs(path), got one {kind}")
    left, right = itertools.tee(_rows(pairs))
    return (x for x, _ in left), (y for _, y in right)


def is_collection(value: Any) -> bool:
    is_scalar = isinstance(value, str | bytes) or getattr(value, "ndim", 1) == 0
    return not is_scalar and (isinstance(value, Iterable) or hasattr(value, "shape"))


def _rows(items: Iterable[Any]) -> Iterator[Any]:
    """Each item is one pair (x, y), or a batch of them as (xs, ys)."""
    for item in map(memory.sides_of_item, items):
        if isinstance(item[0], str | int) or not all(map(is_collection, item)):
            yield item
        elif len(xs := _plain(item[0])) != len(ys := _plain(item[1])):
            raise ValueError(f"a batch's xs and ys differ in length: {len(xs)} and {len(ys)}")
        else:
            yield from zip(xs, ys, strict=True)


def _arrow(convert: Any, values: Any, name: str, **options: Any) -> Any:
    try:
        return convert(values, **options)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        if isinstance(values, list) and "" in values:  # a missing id comes as an empty text
            return _arrow(convert, [None if v == "" else v for v in values], name, **options)
        raise TypeError(f"{name} must be one column of strings or of 64-bit ids: {error}") from None


def as_words(values: Any, name: str) -> pa.Array:
    if isinstance(values, pa.ChunkedArray):  # each chunk may have its own dictionary
        return pa.concat_arrays([as_words(chunk, name) for chunk in values.chunks])
    array = values.numpy(force=True) if isinstance(values, torch.Tensor) else values
    if not isinstance(array, pa.Array):
        array = _arrow(pa.array, array, name, from_pandas=True)
    if pa.types.is_dictionary(array.type):
        return as_words(array.dictionary, name).take(array.indices)
    if pa.types.is_integer(array.type) or array.type in (pa.string(), pa.large_string()):
        return array
    if array.null_count == len(array) or array.type == pa.string_view():
        return array.cast(pa.large_string())
    raise TypeError(f"{name} must be strings or integer ids, got {array.type}")


def as_weights(values: Any, first_row: int = 0) -> Ints:
    if isinstance(values, torch.Tensor):
        values = (values.double() if values.is_floating_point() else values).numpy(force=True)
    weights = np.asarray(values)
    if weights.dtype.kind not in "biuf" or weights.ndim != 1:
        raise TypeError("weights must be whole numbers from 0 to 2^60")
    bad = ~((weights >= 0) & (weights.astype(float) <= 2**60) & (weights == np.floor(weights)))
    if bad.any():
        found = f"pair {first_row + bad.argmax() + 1:,} has {weights[bad.argmax()]}"
        raise ValueError(f"weights are counts, so must be whole numbers from 0 to 2^60: {found}")
    return weights.astype(np.int64)


def document_batches(documents: Any, pairing: Pairing) -> Iterator[Columns]:
    """Arrays of texts, or of token lists."""
    if isinstance(documents, Mapping) or hasattr(documents, "columns"):
        raise TypeError(f"documents must be one column, got a {type(documents).__name__}")
    given = [documents] if isinstance(documents, str | bytes) else documents
    if isinstance(given, list | tuple) and given:
        _warn_of_slips(given[:: len(given) // 200 + 1], pairing)
    given = (d if isinstance(d, str) else _plain(d, pairing) for d in given)
    if pairing.paragraphs:
        given = itertools.chain.from_iterable(paragraphs_of([text] for text in given))
    batch, size = [], 0
    for document in given:
        batch.append(document)
        unit = 1 if isinstance(document, str) else _CHARACTERS_PER_TOKEN
        if (size := size + 16 + unit * len(document or ())) >= _CHARACTERS_PER_BATCH:
            yield [as_documents(batch)]
            batch, size = [], 0
    if batch:
        yield [as_documents(batch)]


def _warn_of_slips(sample: Sequence[Any], pairing: Pairing) -> None:
    """Two slips that count without an error: the names of files, and the tokens of one text."""
    if not all(isinstance(text, str) and len(text) < 4096 for text in sample):
        return
    single = sum(len(text.split()) == 1 and not UNSPACED_SCRIPT.search(text) for text in sample)
    # Unlike pathlib's, this test is false for a text that is too long to be a name.
    if all(_FILE_NAME.fullmatch(t) or ("." in t and os.path.isfile(t)) for t in sample):  # noqa: PTH113
        warn(f"{sample[0]!r} looks like a file's name, but is taken as text: use read_texts(path)")
    elif len(sample) >= _WORDS_THAT_TELL and single > 0.95 * len(sample) and not pairing.paragraphs:
        warn(
            "nearly every document is one word, and words of different documents never meet. "
            "If these are the tokens of one document, pass [tokens]"
        )


def _plain(values: Any, pairing: Pairing | None = None) -> Any:
    """A text, a list, or None for a missing value."""
    if not isinstance(values, list):
        methods = (name for name in ("as_py", "tolist", "to_list") if hasattr(values, name))
        values = getattr(values, method)() if (method := next(methods, None)) else values
        if isinstance(values, str) or values is None:
            return values
        if isinstance(values, bytes | Mapping) or not isinstance(values, Iterable):
            if str(values) in ("nan", "<NA>"):
                return None
            raise TypeError(f"a document must be a text or a list of tokens, got {values!r:.40}")
    if pairing and (pairing.sentences or pairing.paragraphs):
        raise TypeError("`sentences=True` and `paragraphs=True` are for texts, not lists of tokens")
    return list(values)


def as_documents(documents: list[Any]) -> pa.Array:
    if any(isinstance(item, list) for item in documents):
        if any(isinstance(item, str) for item in documents):
            raise TypeError("documents must be all texts or all lists of tokens")
        tokens = as_words([token for item in documents for token in item or ()], "tokens")
        offsets = np.cumsum([0, *(len(item or ()) for item in documents)])
        return pa.LargeListArray.from_arrays(offsets, tokens)
    return as_words(documents, "documents")
