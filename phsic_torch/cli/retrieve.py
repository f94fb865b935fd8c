"""`phsic index` and `phsic search`."""

import os
from typing import Annotated, Any, Literal

import typer

from phsic_torch.cli.console import print_table, say
from phsic_torch.cli.model_options import RunOptions
from phsic_torch.cli.read_options import ReadOptions
from phsic_torch.cli.requests import QUERY_NAMES, answer_requests, as_input, field_of


def index(
    model: Annotated[str, typer.Argument(help="A fitted model, or an index to add to.")],
    responses: Annotated[str, typer.Argument(help="One response a line, or a table's field.")],
    *,
    output: Annotated[str, typer.Option("--output", "-o", metavar="INDEX", help="The index file.")],
    method: Annotated[
        Literal["exact", "faiss", "ivf"] | None,
        typer.Option(help="exact (the default), faiss (exact too), or ivf (fast, approximate)."),
    ] = None,
    run: RunOptions,
    reading: ReadOptions,
) -> None:
    """Project responses once, to search them many times."""
    from phsic_torch.retrieval.index import Index
    from phsic_torch.saving import save
    from phsic_torch.writing import check_outputs

    texts = reading.texts(responses)
    check_outputs([output], [model, *texts.paths])
    loaded = run.load(model, "kernel-pmi", "phsic", "index")
    if not isinstance(loaded, Index):
        built = loaded.index(texts, method=method or "exact")
    elif method in (None, loaded.method):
        built = loaded.add(texts)
    else:
        raise ValueError(f"{model} is an index with the method {loaded.method}: leave out --method")
    save(built, output)
    say(f"saved an index of {len(built):,} responses to {output}")


def search(
    index: Annotated[str, typer.Argument(help="A file written by phsic index.")],
    queries: Annotated[
        list[str] | None,
        typer.Argument(help='With none, JSON Lines of {"query": ...} come from standard input.'),
    ] = None,
    *,
    top_k: Annotated[
        int, typer.Option("--top-k", "-k", metavar="K", min=0, help="Hits for each query.")
    ] = 10,
    effort: Annotated[
        float, typer.Option(metavar="FACTOR", help="ivf: look at this many times more responses.")
    ] = 1.0,
    run: RunOptions,
    reading: ReadOptions,
) -> None:
    """Find the best responses in an index."""
    loaded = run.index(index)
    if queries:
        for query in filter(os.path.isfile, queries):
            say(
                f"note: searching for the text {query!r}; a file of requests goes to standard input"
            )
        results = zip(queries, loaded.search(queries, top_k, effort=effort), strict=True)
        rows = (
            [query, hit["corpus_id"], hit["score"], hit.get("text", "")]
            for query, hits in results
            for hit in hits
        )
        print_table(["query", "corpus_id", "score", "text"], rows)
        return

    def answer(request: dict[str, Any]) -> list[dict[str, Any]]:
        query = as_input(field_of(request, (reading.x,) if reading.x else QUERY_NAMES))
        return loaded.search([query], request.get("top_k", top_k), effort=effort)[0]

    answer_requests("-", reading, answer, "give plain queries as arguments")
