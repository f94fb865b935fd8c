"""`phsic explore`."""

from typing import Any

import phsic_torch as phsic
from phsic_torch.cli.console import say
from phsic_torch.cli.filter import _scoring
from phsic_torch.cli.model_options import SCORER_KINDS, FitOptions, RunOptions
from phsic_torch.cli.options import YFile, argument, flag, option
from phsic_torch.cli.read_options import ReadOptions
from phsic_torch.cli.scoring import read_for

# Vega puts the controls under the chart, where a small screen would hide them.
_HEAD = """<head><title>phsic explore</title><style>
body { margin: 0 24px 24px; font: 14px sans-serif }
.chart-wrapper { display: flex; flex-direction: column-reverse; align-items: start }
.vega-bindings { display: flex; gap: 24px; padding: 12px 5px }
.vega-bind * { font: inherit; vertical-align: middle }
</style>"""


def explore(
    file: str = argument("A saved count, a table, or pairs."),
    y_file: YFile = None,
    *,
    output: str = option("PAGE", "The HTML file.", "--output", "-o", default=...),
    model: str | None = option("FILE", "Map the pairs by this model's scores, or filter by them."),
    filtered: bool = flag("--filter", "Filter the pairs, and show the cut."),
    translations: bool = flag("--translations", "Likewise, where each y should translate its x."),
    run: RunOptions,
    options: FitOptions,
    reading: ReadOptions,
) -> None:
    """Write a page to search, drag and point at, which opens with no network."""
    from phsic_torch.errors import import_extra
    from phsic_torch.io import atomic_write, check_outputs, expand_globs
    from phsic_torch.saving import is_saved

    for module in ("altair", "vl_convert"):
        import_extra(module, "explore")
    filtered = filtered or translations
    if options.given and (model or not filtered):
        raise ValueError("the options of fit apply only to --filter, with no --model")
    if y_file and not (model or filtered):
        raise ValueError("two files are pairs, which need --model or --filter")
    inputs = expand_globs([path for path in (file, y_file) if path])
    check_outputs([output], [*inputs, model, *options.input_files])
    if filtered:
        scoring = _scoring(
            model, translations, run, options, phsic.read_pairs(file, y_file, **reading.given)
        )
        pairs = read_for(scoring["model"].kind, reading, file, y_file)
        chart = phsic.explore(phsic.filter_pairs(pairs, translations=translations, **scoring))
    elif model:
        scorer = run.load(model, *SCORER_KINDS, "translations")
        chart = phsic.explore(scorer, read_for(scorer.kind, reading, file, y_file))
    elif is_saved(file):
        counts = phsic.load(file, device=run.device)
        if not isinstance(counts, phsic.StreamingPMI):
            raise ValueError(f"{file} is not a count. For a model, give PAIRS --model {file}")
        chart = phsic.explore(counts)
    else:
        chart = phsic.explore(_associations(file, run, reading))
    with atomic_write(output) as page:
        page.write(chart.to_html(inline=True).replace("<head>", _HEAD, 1).encode())
    say(f"wrote {output}")


def _associations(file: str, run: RunOptions, reading: ReadOptions) -> Any:
    try:
        return phsic.associations(file, device=run.device, **reading.given)
    except phsic.InputError:
        raise
    except ValueError as error:
        raise ValueError(f"{error}. Pairs need --model or --filter") from error
