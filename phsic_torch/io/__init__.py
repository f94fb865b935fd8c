"""Reading and writing files. The rest of the library uses only the names exported here.

    bytes, text   ->  records             ->  one shape      ->  pairs, conversations or texts
    `sources`         `tables`, `delimited`   `shapes`, `names`  `pairing`, `turns`

`opening` puts these together, and `readers` is what users call. `writers` passes records on,
through `atomic`.
"""

from phsic_torch.io.atomic import atomic_write, atomic_writes, check_outputs, is_stream
from phsic_torch.io.columns import ColumnFile
from phsic_torch.io.conllu import read_conllu
from phsic_torch.io.options import PathLike, Paths, counted
from phsic_torch.io.readers import (
    CandidateFile,
    ConversationFile,
    LabelledBatch,
    PairBatch,
    PairFile,
    TextFile,
    read_candidates,
    read_conversations,
    read_held,
    read_json_lines,
    read_pairs,
    read_test_file,
    read_texts,
)
from phsic_torch.io.sources import expand_globs, format_suffix
from phsic_torch.io.turns import MAX_HISTORY, spoken_turns
from phsic_torch.io.writers import csv_cell, score_text, tsv_cell, write_scored, write_selected

__all__ = [
    "MAX_HISTORY",
    "CandidateFile",
    "ColumnFile",
    "ConversationFile",
    "LabelledBatch",
    "PairBatch",
    "PairFile",
    "PathLike",
    "Paths",
    "TextFile",
    "atomic_write",
    "atomic_writes",
    "check_outputs",
    "counted",
    "csv_cell",
    "expand_globs",
    "format_suffix",
    "is_stream",
    "read_candidates",
    "read_conllu",
    "read_conversations",
    "read_held",
    "read_json_lines",
    "read_pairs",
    "read_test_file",
    "read_texts",
    "score_text",
    "spoken_turns",
    "tsv_cell",
    "write_scored",
    "write_selected",
]
