"""These names now live in `columns`."""

from phsic_torch.data.columns import Contexts, Turns, as_contexts, as_replies, as_turns

__all__ = ["Contexts", "Turns", "as_contexts", "as_replies", "as_turns"]
