"""Reading and writing files. The rest of the library uses only the names exported here."""

from phsic_torch.io.atomic import atomic_write, atomic_writes, check_outputs
from phsic_torch.io.candidates import CandidateFile, read_candidates, read_test_file
from phsic_torch.io.chunks import joined, strings
from phsic_torch.io.conllu import read_conllu
from phsic_torch.io.files import PairBatch, PairFile, TextFile, read_pairs, read_texts
from phsic_torch.io.reports import counted
from phsic_torch.io.requests import read_json_lines
from phsic_torch.io.scored import score_text, write_scored
from phsic_torch.io.selected import write_selected
from phsic_torch.io.settings import FileOptions, PathLike, Paths
from phsic_torch.io.sources import expand_globs, format_suffix
from phsic_torch.io.text import tsv_cell

__all__ = [
    "CandidateFile",
    "FileOptions",
    "PairBatch",
    "PairFile",
    "PathLike",
    "Paths",
    "TextFile",
    "atomic_write",
    "atomic_writes",
    "check_outputs",
    "counted",
    "expand_globs",
    "format_suffix",
    "joined",
    "read_candidates",
    "read_conllu",
    "read_json_lines",
    "read_pairs",
    "read_test_file",
    "read_texts",
    "score_text",
    "strings",
    "tsv_cell",
    "write_scored",
    "write_selected",
]
