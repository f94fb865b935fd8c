"""Whatever users hold words, weights or documents in, as Arrow arrays of bounded size."""

import itertools
import operator
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from phsic_kernels.checks import warn
from phsic_streaming.backends import sized
from phsic_streaming.sentences import Paragraphs
from phsic_streaming.word_rules import UNSPACED_SCRIPT
from phsic_streaming.words import Ints
from phsic_torch.io import PairFile

PAIRS_PER_BATCH = 2**19
_CHARACTERS_PER_BATCH = 2**22
_CHARACTERS_PER_TOKEN = 8
_FILE_NAME = re.compile(r"\S+\.(?:txt|text|[ct]sv|jsonl?|parquet|conllu|gz|bz2|xz|zst)")
_WORDS_THAT_TELL = 20

_ID_TYPES = (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)

PairArrays = tuple[pa.Array | torch.Tensor, pa.Array | torch.Tensor, Ints | None]


def pair_batches(xs: Any, ys: Any, weights: Any, for_gpu: bool) -> Iterator[PairArrays]:
    """For a GPU, tensors of ids stay tensors, in batches of its size."""
    if for_gpu and _are_ids(xs, ys) and (weights is None or _has_shape(weights, xs.shape)):
        return _id_batches(xs, ys, weights)
    return _word_batches(xs, ys, weights)


def _are_ids(xs: Any, ys: Any) -> bool:
    are_integers = all(isinstance(v, torch.Tensor) and v.dtype in _ID_TYPES for v in (xs, ys))
    return are_integers and xs.ndim == 1 and xs.shape == ys.shape


def _has_shape(weights: Any, shape: torch.Size) -> bool:
    return isinstance(weights, torch.Tensor | np.ndarray) and weights.shape == shape


def _id_batches(xs: torch.Tensor, ys: torch.Tensor, weights: Any) -> Iterator[PairArrays]:
    counts = None if weights is None else as_weights(_as_numpy(weights))
    size = sized(PAIRS_PER_BATCH, large=True)
    for start in range(0, len(xs), size):
        part = slice(start, start + size)
        yield xs[part], ys[part], None if counts is None else counts[part]


def _as_numpy(column: Any) -> Any:
    if isinstance(column, torch.Tensor):
        return (column.double() if column.is_floating_point() else column).numpy(force=True)
    return column


def _word_batches(xs: Any, ys: Any, weights: Any) -> Iterator[PairArrays]:
    given = {"xs": xs, "ys": ys} | ({} if weights is None else {"weights": weights})
    seen = 0
    for parts in itertools.zip_longest(*map(_batches, given.values(), given), fillvalue=()):
        if len(set(map(len, parts))) > 1:
            sizes = [
                f"{seen + len(part):,}{'+' * (len(part) == PAIRS_PER_BATCH)}" for part in parts
            ]
            raise ValueError(f"{' and '.join(given)} differ in length: {' and '.join(sizes)}")
        counts = None if weights is None else as_weights(parts[2], seen)
        yield as_words(parts[0], "xs"), as_words(parts[1], "ys"), counts
        seen += len(parts[0])


def batches_of_pairs(pairs: Any, weights: Any, for_gpu: bool) -> Iterator[PairArrays]:
    """For pairs that come as one thing: a pair file, a table, or an iterable of (x, y)."""
    if isinstance(pairs, PairFile):
        if weights is not None:
            raise ValueError("the weights of a pair file are one of its fields: give `weight=`")
        return _file_batches(pairs)
    shape = tuple(getattr(pairs, "shape", ()))
    if len(shape) > 1:
        if shape[1:] != (2,):
            raise ValueError(
                f"a table of pairs needs two columns, x then y, got shape {shape}: "
                "pass xs, ys and any weights apart"
            )
        names = getattr(pairs, "column_names", getattr(pairs, "columns", None))
        xs, ys = (pairs[:, 0], pairs[:, 1]) if names is None else (pairs[name] for name in names)
        return pair_batches(xs, ys, weights, for_gpu)
    if not is_collection(pairs) or isinstance(pairs, Mapping):
        raise TypeError(
            f"give xs and ys, or pairs alone, got one {type(pairs).__name__}. "
            "For a file, pass read_pairs(path)"
        )
    left, right = itertools.tee(_rows(pairs))
    xs, ys = map(operator.itemgetter(0), left), map(operator.itemgetter(1), right)
    return pair_batches(xs, ys, weights, for_gpu)


def is_collection(value: Any) -> bool:
    is_scalar = isinstance(value, str | bytes) or getattr(value, "ndim", 1) == 0
    return not is_scalar and (isinstance(value, Iterable) or hasattr(value, "shape"))


def _file_batches(file: PairFile) -> Iterator[PairArrays]:
    seen = 0
    for xs, ys, weights in file.batches(PAIRS_PER_BATCH, once=True, arrow=True):
        if not (isinstance(xs, pa.Array) and isinstance(ys, pa.Array)):
            raise TypeError(f"{file.paths[0]} holds vectors, which cannot be counted")
        yield xs, ys, None if weights is None else as_weights(weights, seen)
        seen += len(xs)


def _rows(items: Iterable[Any]) -> Iterator[Any]:
    """Each item is one pair (x, y), or a batch of them as (xs, ys)."""
    for item in items:
        if not isinstance(item, tuple | list) or len(item) != 2:
            raise TypeError(f"with no ys, each item must be a pair (x, y), got {str(item)[:40]!r}")
        x, y = item
        if isinstance(x, str | int) or not (is_collection(x) and is_collection(y)):
            yield item
        else:
            xs, ys = _plain(x), _plain(y)
            if len(xs) != len(ys):
                raise ValueError(f"a batch's xs and ys differ in length: {len(xs)} and {len(ys)}")
            yield from zip(xs, ys, strict=True)


def _batches(column: Any, name: str) -> Iterator[Any]:
    if isinstance(column, torch.Tensor):
        column = _as_numpy(column)
    elif hasattr(column, "__arrow_c_stream__") and getattr(column, "ndim", 1) == 1:
        column = _arrow(pa.chunked_array, column, name)
    if isinstance(column, np.ndarray) and column.ndim == 0:
        column = column.item()
    if isinstance(column, str | bytes) or not isinstance(column, Iterable):
        column = [column]
    if isinstance(column, Mapping) or getattr(column, "ndim", 1) != 1:
        raise TypeError(f"{name} must be one column, got a {type(column).__name__} of several")
    if isinstance(column, list | np.ndarray | pa.Array | pa.ChunkedArray):
        for start in range(0, len(column), PAIRS_PER_BATCH):
            yield column[start : start + PAIRS_PER_BATCH]
    else:
        items = iter(column)
        yield from iter(lambda: list(itertools.islice(items, PAIRS_PER_BATCH)), [])


def _arrow(convert: Any, values: Any, name: str, **options: Any) -> Any:
    try:
        return convert(values, **options)
    except (pa.ArrowException, OverflowError, UnicodeError) as error:
        raise TypeError(
            f"{name} must be all valid strings or all 64-bit integers: {error}"
        ) from None


def _array(values: Any, name: str) -> pa.Array:
    if not isinstance(values, pa.Array | pa.ChunkedArray):
        values = _arrow(pa.array, values, name, from_pandas=True)
    if not isinstance(values, pa.ChunkedArray):
        return values
    if pa.types.is_dictionary(values.type) and values.num_chunks > 1:
        chunks = [as_words(chunk, name) for chunk in values.chunks]  # each has its own dictionary
        return pa.concat_arrays(chunks)
    return values.combine_chunks()


def as_words(values: Any, name: str) -> pa.Array:
    array = _array(values, name)
    if pa.types.is_dictionary(array.type):
        values = array.dictionary  # Polars holds them as views, which Arrow cannot gather
        is_view = values.type == pa.string_view()
        array = (values.cast(pa.large_string()) if is_view else values).take(array.indices)
    if array.null_count == len(array) or array.type == pa.string_view():
        return array.cast(pa.large_string())
    if not (pa.types.is_integer(array.type) or _is_text(array)):
        raise TypeError(f"{name} must be strings or integer ids, got {array.type}")
    return array


def _is_text(array: pa.Array) -> bool:
    return array.type in (pa.string(), pa.large_string())


def as_weights(values: Any, first_row: int = 0) -> Ints:
    weights = np.asarray(values)
    if weights.dtype.kind not in "biuf" or weights.ndim != 1:
        raise TypeError("weights must be whole numbers from 0 to 2^60")
    bad = ~((weights >= 0) & (weights.astype(float) <= 2**60) & (weights == np.floor(weights)))
    if bad.any():
        row = int(bad.argmax())
        raise ValueError(
            "weights are counts, so they must be whole numbers from 0 to 2^60: "
            f"pair {first_row + row + 1:,} has {weights[row]}"
        )
    return weights.astype(np.int64)


def document_batches(documents: Any, paragraphs: bool = False) -> Iterator[pa.Array]:
    """Arrays of texts, or of token lists."""
    if isinstance(documents, Mapping) or hasattr(documents, "columns"):
        raise TypeError(f"documents must be one column, got a {type(documents).__name__}")
    _warn_of_mistaken_documents(documents, paragraphs)
    batch: list[Any] = []
    size = 0
    given = [documents] if isinstance(documents, str | bytes) else documents
    for document in _paragraphs(given) if paragraphs else given:
        if not isinstance(document, str | list):
            document = _plain(document)
        batch.append(document)
        unit = 1 if isinstance(document, str) else _CHARACTERS_PER_TOKEN
        size += 16 + unit * len(document or ())
        if size >= _CHARACTERS_PER_BATCH:
            yield as_documents(batch)
            batch, size = [], 0
    if batch:
        yield as_documents(batch)


def _warn_of_mistaken_documents(documents: Any, paragraphs: bool) -> None:
    """Two slips that count without an error: the names of files, and the tokens of one text."""
    given = [documents] if isinstance(documents, str) else documents
    if not isinstance(given, list | tuple) or not given:
        return
    sample = given[:: len(given) // 200 + 1]
    if not all(isinstance(text, str) and len(text) < 4096 for text in sample):
        return
    if all(map(_names_a_file, sample)):
        warn(
            f"{sample[0]!r} looks like a file's name, but is taken as a text. "
            "For a file, pass read_texts(path)"
        )
    elif len(sample) >= _WORDS_THAT_TELL and not paragraphs:
        single = sum(len(t.split()) == 1 and not UNSPACED_SCRIPT.search(t) for t in sample)
        if single > 0.95 * len(sample):
            warn(
                "nearly every document is one word, and words of different documents never meet. "
                "If these are the tokens of one document, pass [tokens]"
            )


def _names_a_file(text: str) -> bool:
    # Unlike pathlib's, this test is false for a text that is too long to be a name.
    return bool(_FILE_NAME.fullmatch(text)) or ("." in text and os.path.isfile(text))  # noqa: PTH113


def _paragraphs(texts: Iterable[Any]) -> Iterator[str]:
    joiner = Paragraphs()
    for text in map(_plain, texts):
        if isinstance(text, list):
            raise TypeError("`paragraphs=True` joins lines of text, not lists of tokens")
        yield from joiner.add([text])
    yield from joiner.finish()


def _plain(document: Any) -> Any:
    """A text, a list of tokens, or None for a missing value."""
    for method in ("as_py", "tolist", "to_list"):
        if hasattr(document, method):
            document = getattr(document, method)()
            break
    if document is None or isinstance(document, str | list):
        return document
    if str(document) in ("nan", "<NA>"):
        return None
    if isinstance(document, bytes | Mapping) or not isinstance(document, Iterable):
        kind = type(document).__name__
        raise TypeError(f"a document must be a text or a list of tokens, got {kind}")
    return list(document)


def as_documents(documents: Any) -> pa.Array:
    if isinstance(documents, list) and any(isinstance(item, list) for item in documents):
        if any(isinstance(item, str) for item in documents):
            raise TypeError("documents must be all texts or all lists of tokens")
        tokens = as_words([token for item in documents for token in item or ()], "tokens")
        offsets = np.cumsum([0, *(len(item or ()) for item in documents)])
        return pa.LargeListArray.from_arrays(offsets, tokens)
    return as_words(documents, "documents")
