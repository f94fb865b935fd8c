"""Reading and writing files. The rest of the library uses only the names exported here.

    bytes, text   ->  records             ->  one shape      ->  pairs, conversations or texts
    `sources`         `tables`, `delimited`   `shapes`, `names`  `pairing`, `turns`

`opening` puts these together, and `readers` is what users call. `writers` passes records on,
through `atomic`.
"""

from phsic_torch.io.atomic import all_or_none as all_or_none
from phsic_torch.io.atomic import atomic_write as atomic_write
from phsic_torch.io.atomic import atomic_writes as atomic_writes
from phsic_torch.io.atomic import check_outputs as check_outputs
from phsic_torch.io.atomic import is_stream as is_stream
from phsic_torch.io.columns import ColumnFile as ColumnFile
from phsic_torch.io.conllu import read_conllu as read_conllu
from phsic_torch.io.conversations import Conversations as Conversations
from phsic_torch.io.conversations import conversations_of as conversations_of
from phsic_torch.io.options import FileOptions as FileOptions
from phsic_torch.io.options import PathLike as PathLike
from phsic_torch.io.options import Paths as Paths
from phsic_torch.io.options import counted as counted
from phsic_torch.io.readers import CandidateFile as CandidateFile
from phsic_torch.io.readers import ConversationFile as ConversationFile
from phsic_torch.io.readers import LabelledBatch as LabelledBatch
from phsic_torch.io.readers import PairBatch as PairBatch
from phsic_torch.io.readers import PairFile as PairFile
from phsic_torch.io.readers import TextFile as TextFile
from phsic_torch.io.readers import read_baskets as read_baskets
from phsic_torch.io.readers import read_candidates as read_candidates
from phsic_torch.io.readers import read_conversations as read_conversations
from phsic_torch.io.readers import read_held as read_held
from phsic_torch.io.readers import read_json_lines as read_json_lines
from phsic_torch.io.readers import read_pairs as read_pairs
from phsic_torch.io.readers import read_test_file as read_test_file
from phsic_torch.io.readers import read_texts as read_texts
from phsic_torch.io.readers import with_any_history as with_any_history
from phsic_torch.io.sources import expand_globs as expand_globs
from phsic_torch.io.sources import format_suffix as format_suffix
from phsic_torch.io.turns import MAX_HISTORY as MAX_HISTORY
from phsic_torch.io.turns import spoken_turns as spoken_turns
from phsic_torch.io.writers import score_text as score_text
from phsic_torch.io.writers import write_lines as write_lines
from phsic_torch.io.writers import write_scored as write_scored
from phsic_torch.io.writers import write_selected as write_selected
from phsic_torch.io.writers import write_table as write_table
