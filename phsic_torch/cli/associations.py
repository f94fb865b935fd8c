"""`phsic associations`."""

import phsic_torch as phsic
from phsic_torch.cli.console import print_table
from phsic_torch.cli.options import TableOutput, argument, option
from phsic_torch.cli.read_options import FileReadOptions


def associations(
    table: str = argument("A table of numbers, dates and categories."),
    *,
    target: str | None = option("COLUMN", "Pair every other column with just this one."),
    output: TableOutput = None,
    device: str | None = option("NAME", "cpu (default) or cuda."),
    reading: FileReadOptions,
) -> None:
    """Rank the pairs of a table's columns by any kind of dependence."""
    from phsic_torch.io import check_outputs
    from phsic_torch.tables.associations import Association

    check_outputs([output], [table])
    rows = phsic.associations(table, target, device=device, **reading.given)
    print_table(Association._fields, rows, output)
