"""Users' text in the cells that we compose, where it must stay text."""

import re

from phsic_torch.results import visible

_PLAIN_NUMBER = re.compile(r"[-+]?(\d+(\.\d*)?|\.\d+)([eE][-+]?\d+)?")
_STEERING = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f]|\r(?!\n)")


def tsv_cell(text: str) -> str:
    """Tabs, line breaks and terminal escapes spelled out, as `\\t`, `\\n` and `\\x1b`."""
    return text if text.isprintable() else visible(text)


def csv_cell(text: str, separator: str = ",") -> str:
    """Quoted where needed, with an apostrophe before what a spreadsheet would run as a formula."""
    if text.lstrip().startswith(("=", "+", "-", "@")) and not _PLAIN_NUMBER.fullmatch(text):
        text = "'" + text
    # A spreadsheet may split at any of these, whichever one the file uses.
    if any(character in text for character in f'{separator},;\t"\r\n'):
        return '"' + text.replace('"', '""') + '"'
    return text


def for_terminal(text: str) -> str:
    """Lines of text that cannot steer a terminal."""
    return _STEERING.sub(lambda found: visible(found[0]), text)
