"""One call of `update_files`: its inputs in turn, here or on a cluster, with checkpoints."""

import warnings
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

from phsic_torch.counting.bookmarks import is_regular_file, resume
from phsic_torch.counting.checkpoints import checkpoints
from phsic_torch.counting.cluster import check_distributable, count_on_cluster
from phsic_torch.counting.files import count_input
from phsic_torch.counting.inputs import Input, Reading
from phsic_torch.io import PathLike, Paths, check_outputs, expand_globs
from phsic_torch.results import progress_bar
from phsic_torch.saving import save

if TYPE_CHECKING:
    from phsic_torch.counting.streaming_pmi import StreamingPMI


def update_files(
    model: "StreamingPMI",
    paths: Paths,
    reading: Reading,
    checkpoint: PathLike | None,
    checkpoint_every: float,
    client: Any,
) -> None:
    names = expand_globs(paths)
    check_outputs([checkpoint], names)
    if client is not None:
        check_distributable(model._tally.settings)
        if not all(map(is_regular_file, names)):
            raise ValueError("a cluster counts files that its workers can read, not pipes")
        names = [str(Path(name).absolute()) for name in names]
    sources = [reading.open(name) for name in names]
    unused = list(model._bookmarks)
    distributed: list[Input] = []
    with (
        _checkpoints(model, checkpoint, checkpoint_every),
        progress_bar("Counting", unit=" records") as bar,
    ):
        for source in sources:
            cursor, passed = resume(source, unused)
            if passed:
                unused.remove(passed)
            if client is None or passed:
                _warn(count_input(model, cursor, passed, bar.update))
            else:
                distributed.append(reading.open(source.path))
        if distributed:
            result = count_on_cluster(model, distributed, client, bar.update)
            model.merge(result.model)
            _warn(result.warnings)


def _checkpoints(
    model: "StreamingPMI", path: PathLike | None, seconds: float
) -> AbstractContextManager[None]:
    if path is None:
        return nullcontext()

    def save_whole() -> None:
        with model._lock:  # the state shares its tensors with the counter
            save(model, path)

    return checkpoints(save_whole, lambda: sum(m.records for m in model._bookmarks), seconds)


def _warn(messages: list[str]) -> None:
    for message in messages:
        warnings.warn(message, stacklevel=4)
