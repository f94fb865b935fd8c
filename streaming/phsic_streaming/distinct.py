"""Dictionary encoding of Arrow arrays, so that Python sees each distinct word once a batch."""

from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from phsic_streaming.compiled import host_loops

Ints = NDArray[np.int64]


class Distinct(NamedTuple):
    values: pa.Array  # in order of first appearance
    places: Ints  # for each item, its place among the values
    firsts: Ints  # for each value, the item at which it first appears


def distinct_values(array: pa.Array) -> Distinct:
    is_text = array.type in (pa.string(), pa.large_string())
    if is_text and not array.null_count and (loops := host_loops(len(array))):
        data, offsets = _text_buffers(array)
        places, firsts = _number_spans(loops, data, offsets[:-1], offsets[1:])
        return Distinct(array.take(firsts), places, firsts)
    encoded = array.dictionary_encode(null_encoding="encode")
    places = encoded.indices.to_numpy()
    highest = np.maximum.accumulate(places)
    firsts = np.flatnonzero(np.diff(highest, prepend=np.int32(-1)) != 0)
    return Distinct(encoded.dictionary, places, firsts)


def distinct_pieces(texts: pa.Array) -> tuple[pa.Array, Ints, Ints]:
    """Split at ASCII white space: the distinct pieces, each piece's place, each text's bounds."""
    texts = texts.fill_null("")
    if loops := host_loops(texts.nbytes // 4):
        data, offsets = _text_buffers(texts)
        edges, bounds = loops.find_pieces(data, offsets)
        places, firsts = _number_spans(loops, data, edges[::2], edges[1::2])
        buffers = pa.py_buffer(edges), pa.py_buffer(data)
        pieces_and_gaps = pa.LargeStringArray.from_buffers(max(len(edges) - 1, 0), *buffers)
        return pieces_and_gaps.take(2 * firsts), places, bounds
    pieces = pc.ascii_split_whitespace(texts)
    values, places, _ = distinct_values(pieces.flatten())
    return values, places, pieces.offsets.to_numpy().astype(np.int64)


def _text_buffers(array: pa.Array) -> tuple[NDArray[np.uint8], Ints]:
    """The UTF-8 bytes followed by 16 zeros, and the bounds of each string in them."""
    _, offset_buffer, data_buffer = array.buffers()
    dtype = np.int64 if array.type == pa.large_string() else np.int32
    offsets = np.frombuffer(offset_buffer, dtype, array.offset + len(array) + 1)[array.offset :]
    data = np.frombuffer(data_buffer or b"", np.uint8)[offsets[0] : offsets[-1]]
    return np.append(data, np.zeros(16, np.uint8)), np.subtract(offsets, offsets[0], dtype=np.int64)


def _number_spans(loops: Any, data: Any, starts: Ints, stops: Ints) -> tuple[Ints, Ints]:
    eights = np.ndarray(len(data) - 7, np.int64, data, strides=(1,))
    # Try a table that suits a vocabulary first, then one with room for every span.
    ample = len(starts).bit_length() + 1
    places, firsts = loops.number_spans(eights, starts, stops, min(ample, 18))
    if len(places) < len(starts):
        places, firsts = loops.number_spans(eights, starts, stops, ample)
    return places, firsts
