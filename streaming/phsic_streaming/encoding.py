"""Arrow columns of words, texts or token lists, as records of word ids."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch

from phsic_streaming.builders.base import TokenRecords
from phsic_streaming.builders.documents import Documents
from phsic_streaming.builders.pairs import Pairs
from phsic_streaming.builders.windows import Windows
from phsic_streaming.distinct import Ints, distinct_values
from phsic_streaming.keys import join
from phsic_streaming.tokenizer import tokenize
from phsic_streaming.vocabulary import Vocabulary


def encode_pairs(
    xs: pa.Array, ys: pa.Array, weights: Ints | None, vocabulary: Vocabulary, device: torch.device
) -> Pairs:
    (x_words, x_places, x_firsts), (y_words, y_places, y_firsts) = map(distinct_values, (xs, ys))
    # Number new words in the order x, y, x, y, so that ids do not depend on the batch size.
    order = np.argsort(np.concatenate([2 * x_firsts, 2 * y_firsts + 1]), kind="stable")
    words = np.array(x_words.to_pylist() + y_words.to_pylist(), dtype=object)
    ids = np.empty(len(words), np.int64)
    ids[order] = vocabulary.add(words[order].tolist())
    sides = ids.take(x_places), ids[len(x_words) :].take(y_places)
    keys = join(*(torch.from_numpy(side).to(device) for side in sides))
    return Pairs(keys, None if weights is None else torch.from_numpy(weights).to(device))


def encode_documents(
    documents: pa.Array,
    window: int | None,
    two_sided: bool,
    tokenizer: str,
    vocabulary: Vocabulary,
    device: torch.device,
) -> TokenRecords:
    """`documents` holds texts, or lists of tokens."""
    if pa.types.is_large_list(documents.type):
        words, places, _ = distinct_values(documents.flatten())
        sizes = pc.list_value_length(documents).fill_null(0).to_numpy().copy()
        arrays = vocabulary.add(words.to_pylist()).take(places), sizes
    else:
        arrays = tokenize(documents, tokenizer, vocabulary)
    ids, lengths = (torch.from_numpy(array).to(device) for array in arrays)
    return Documents(ids, lengths) if window is None else Windows(ids, lengths, window, two_sided)
