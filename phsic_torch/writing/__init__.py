"""Writing results without ever spoiling an earlier file."""

from phsic_torch.writing.atomic import atomic_write, atomic_writes, check_outputs
from phsic_torch.writing.scored import score_text, write_scored
from phsic_torch.writing.selected import write_selected
from phsic_torch.writing.text import tsv_cell

__all__ = [
    "atomic_write",
    "atomic_writes",
    "check_outputs",
    "score_text",
    "tsv_cell",
    "write_scored",
    "write_selected",
]
