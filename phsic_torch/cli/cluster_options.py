"""The `--scheduler` option."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any

import typer

from phsic_torch.errors import import_extra

Scheduler = Annotated[
    str | None,
    typer.Option(
        metavar="ADDRESS",
        help="Run on this Dask cluster. Its workers must see the same files.",
        show_default=False,
    ),
]


@contextmanager
def connect(address: str | None) -> Iterator[Any]:
    """A `distributed.Client` for the address, or None where there is no address."""
    if address is None:
        yield None
        return
    distributed = import_extra("distributed", "dask")
    try:
        client = distributed.Client(address, timeout=10, set_as_default=False)
    except OSError as error:
        raise OSError(
            f"no Dask scheduler answers at {address}: start one with `dask scheduler`, "
            "or leave out --scheduler"
        ) from error
    with client:
        yield client
