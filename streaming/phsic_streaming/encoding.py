"""Batches of words, texts or ids as records of word ids on a device."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import torch
from torch import Tensor

from phsic_streaming.backends import uploaded
from phsic_streaming.keys import join
from phsic_streaming.pairing import Documents, GivenPairs, TokenRecords, Windows
from phsic_streaming.sentences import split_sentences
from phsic_streaming.words import Ints, Vocabulary, distinct_values, tokenize


def encode_pairs(
    xs: pa.Array, ys: pa.Array, weights: Ints | None, vocabulary: Vocabulary, device: torch.device
) -> GivenPairs:
    (x_words, x_places, x_firsts), (y_words, y_places, y_firsts) = map(distinct_values, (xs, ys))
    # Number new words in the order x, y, x, y, so that ids do not depend on the batch size.
    order = np.argsort(np.concatenate([2 * x_firsts, 2 * y_firsts + 1]), kind="stable")
    ids = np.empty(len(order), np.int64)
    if all(pa.types.is_signed_integer(w.type) and not w.null_count for w in (x_words, y_words)):
        integers = np.concatenate([x_words.to_numpy(), y_words.to_numpy()], dtype=np.int64)
        ids[order] = vocabulary.add_integers(integers[order])
    else:
        words = np.array(x_words.to_pylist() + y_words.to_pylist(), dtype=object)
        ids[order] = vocabulary.add(words[order].tolist())
    sides = ids.take(x_places), ids[len(x_words) :].take(y_places)
    keys = join(*(uploaded(side, device) for side in sides))
    return GivenPairs(keys, None if weights is None else uploaded(weights, device))


def encode_ids(
    xs: Tensor, ys: Tensor, weights: Ints | None, vocabulary: Vocabulary, device: torch.device
) -> GivenPairs:
    """As `encode_pairs` for tensors of integers, of which only the distinct ones go to the host."""
    given = torch.stack([side.to(device).long() for side in (xs, ys)], dim=1).view(-1)
    words, places = torch.unique(given, return_inverse=True)
    positions = torch.arange(len(given), device=device)
    firsts = torch.full_like(words, len(given)).scatter_reduce_(0, places, positions, "amin")
    order = firsts.argsort()
    numbers = uploaded(vocabulary.add_integers(words[order].numpy(force=True)), device)
    ids = torch.empty_like(words).index_copy_(0, order, numbers)[places]
    keys = join(ids[::2], ids[1::2])
    return GivenPairs(keys, None if weights is None else uploaded(weights, device))


def encode_documents(
    documents: pa.Array,
    window: int | None,
    two_sided: bool,
    tokenizer: str,
    vocabulary: Vocabulary,
    device: torch.device,
    units: str = "",
) -> TokenRecords:
    """`documents` holds texts, or lists of tokens, which are never cut further."""
    if pa.types.is_large_list(documents.type):
        words, places, _ = distinct_values(documents.flatten())
        sizes = pc.list_value_length(documents).fill_null(0).to_numpy().copy()
        arrays = vocabulary.add(words.to_pylist()).take(places), sizes
    else:
        texts = split_sentences(documents) if "sentences" in units else documents
        arrays = tokenize(texts, tokenizer, vocabulary)
    ids, lengths = (uploaded(array, device) for array in arrays)
    records: TokenRecords = Documents(ids, lengths, units=units)
    if window is not None:
        records = Windows(ids, lengths, window, two_sided, units=units)
    records.host_lengths = arrays[1]
    return records
