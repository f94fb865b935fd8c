"""`phsic info` and `phsic merge`, which take any saved file."""

import json
import math

import phsic_torch as phsic
from phsic_torch.cli.console import print_table, say
from phsic_torch.cli.options import argument, flag, option


def info(
    file: str = argument("A saved model, index or count."),
    as_json: bool = flag("--json", "Print one JSON object."),
) -> None:
    """Check a saved file, and show what it holds."""
    from phsic_torch.saving import kind_of

    model = phsic.load(file)
    facts = {"kind": kind_of(model), **model.summary()}
    if as_json:
        unknown = [k for k, v in facts.items() if isinstance(v, float) and not math.isfinite(v)]
        print(json.dumps({**facts, **dict.fromkeys(unknown)}))
    else:
        print_table(["property", "value"], facts.items())


def merge(
    files: list[str] = argument("Saved models or counts of one kind."),  # noqa: B008
    output: str = option("FILE", "The merged file.", "--output", "-o", default=...),
) -> None:
    """Combine models, or counts, that were made from separate parts of the data."""
    from phsic_torch.io import check_outputs, expand_globs
    from phsic_torch.saving import kind_of

    paths = expand_globs(files)
    if len(paths) < 2:
        raise ValueError(f"merging needs at least two files, got only {paths[0]}")
    check_outputs([output], paths)
    merged = phsic.load(paths[0])
    kind = kind_of(merged)
    if kind not in ("phsic", "kernel-pmi", "streaming-pmi"):
        raise ValueError(
            f"{paths[0]} is {'an' if kind == 'index' else 'of kind'} {kind}, which cannot be "
            "merged. Merge the models or the counts, or fit once on all the data"
        )
    for path in paths[1:]:
        other = phsic.load(path)
        if kind_of(other) != kind:
            raise ValueError(f"{paths[0]} is of kind {kind} but {path} is {kind_of(other)}")
        try:
            merged.merge(other)
        except ValueError as error:
            raise ValueError(f"{path} cannot be merged with {paths[0]}: {error}") from error
    phsic.save(merged, output)
    say(f"merged {len(paths)} files into {output}")
