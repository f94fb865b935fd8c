"""JSON Lines requests, answered one by one."""

from collections.abc import Iterator
from typing import Any, Unpack

from phsic_torch.errors import InputError
from phsic_torch.io import json_values
from phsic_torch.io.formats import open_lines
from phsic_torch.io.json_files import parsed_lines
from phsic_torch.io.lines import START
from phsic_torch.io.reports import BadRows, Notices
from phsic_torch.io.settings import FileOptions, Paths, Settings
from phsic_torch.io.sources import Pipe, open_sources


def read_json_lines(path: Paths, **options: Unpack[FileOptions]) -> Iterator[tuple[int, Any]]:
    """Each line's number and JSON value, as soon as the line has arrived."""
    settings = Settings(**options)
    bad, notices = BadRows(settings.skip_bad_rows), Notices()
    for source in open_sources(path):
        if isinstance(source, Pipe):
            source.patience = 0
        lines = open_lines(source, settings, source.head())
        source.forget_as_read()
        for block in lines.blocks(bad):
            notices.say(source.name, lines.guesses)
            if block.position == START and block.data.partition(b"\n")[0].strip() in (b"[", b"{"):
                raise InputError(
                    f"{source.name} is indented JSON. Write one object a line, as jq -c does"
                )
            for record in parsed_lines(lines, block, bad, json_values.NATIVE):
                yield record.line, record.value
    bad.warn()
