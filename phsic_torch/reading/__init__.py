"""The one reader behind every command. docs/inputs.md describes what it accepts."""

from phsic_torch.reading.candidates import CandidateFile, read_candidates, read_test_file
from phsic_torch.reading.conllu import read_conllu
from phsic_torch.reading.files import PairBatch, PairFile, TextFile, read_pairs, read_texts
from phsic_torch.reading.requests import read_json_lines

__all__ = [
    "CandidateFile",
    "PairBatch",
    "PairFile",
    "TextFile",
    "read_candidates",
    "read_conllu",
    "read_json_lines",
    "read_pairs",
    "read_test_file",
    "read_texts",
]
