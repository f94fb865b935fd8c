"""The `phsic` command run in this process, through the error handling of its entry point."""

import io
import sys
import warnings
from typing import NamedTuple
from unittest import mock

from phsic_torch.cli.app import main


class Result(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def out_bytes(self):
        return self.out.encode("utf-8", "surrogateescape")


def run_cli(*args, stdin=b""):
    data = stdin.encode() if isinstance(stdin, str) else stdin
    streams = {
        "stdin": io.TextIOWrapper(io.BytesIO(data), encoding="utf-8"),
        "stdout": io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True),
        "stderr": io.TextIOWrapper(io.BytesIO(), encoding="utf-8", write_through=True),
    }
    code = 0
    with (
        mock.patch.multiple(sys, argv=["phsic", *map(str, args)], **streams),
        warnings.catch_warnings(action="default", category=UserWarning),
    ):
        try:
            main()
        except SystemExit as end:
            code = end.code or 0
    out, err = (streams[name].buffer.getvalue() for name in ("stdout", "stderr"))
    return Result(code, out.decode("utf-8", "surrogateescape"), err.decode())
