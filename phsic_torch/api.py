"""The export list of `phsic_torch`. Every name here is a promise to users."""

from phsic_torch.counting.streaming_pmi import StreamingPMI
from phsic_torch.errors import InputError
from phsic_torch.reading import read_candidates, read_conllu, read_pairs, read_texts
from phsic_torch.saving import load, save

__all__ = [
    "InputError",
    "StreamingPMI",
    "load",
    "read_candidates",
    "read_conllu",
    "read_pairs",
    "read_texts",
    "save",
]
