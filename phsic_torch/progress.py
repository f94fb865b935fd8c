"""Progress bars, on terminals and in notebooks alone."""

import sys
from typing import Any


def progress_bar(description: str, total: int | None = None, unit: str = " rows") -> Any:
    """A tqdm bar that appears only once the work has lasted two seconds."""
    in_notebook = "ipykernel" in sys.modules
    if in_notebook:
        from tqdm.auto import tqdm
    else:
        from tqdm import tqdm
    # None leaves the choice to tqdm, which draws only where standard error is a terminal.
    shown = {} if in_notebook else {"disable": None}
    return tqdm(
        desc=description, total=total, unit=unit, unit_scale=True, delay=2, leave=False, **shown
    )
