"""The bytes under Arrow's arrays of strings. Arrow's own constructors would import pandas."""

from typing import Any

import numpy as np
import pyarrow as pa


def text_bytes(texts: pa.Array) -> tuple[memoryview, np.ndarray]:
    """The UTF-8 bytes under an array of strings, and the bounds of each string in them."""
    texts = (texts.fill_null("") if texts.null_count else texts).cast(pa.large_string())
    _, bounds, data = texts.buffers()
    offsets = np.frombuffer(bounds, np.int64, texts.offset + len(texts) + 1)[texts.offset :]
    return memoryview(data or b"").cast("B"), offsets


def as_texts(data: Any, offsets: np.ndarray) -> pa.Array:
    """The inverse of `text_bytes`."""
    buffers = pa.py_buffer(offsets), pa.py_buffer(data)
    return pa.LargeStringArray.from_buffers(len(offsets) - 1, *buffers)


def joined_bytes(texts: pa.Array) -> memoryview:
    """Those of all the strings, end to end."""
    data, offsets = text_bytes(texts)
    return data[offsets[0] : offsets[-1]]
