"""`phsic rerank`."""

from typing import Annotated, Any

import typer

from phsic_torch.cli.console import print_table
from phsic_torch.cli.model_options import ModelFile, RunOptions
from phsic_torch.cli.read_options import ReadOptions
from phsic_torch.cli.requests import QUERY_NAMES, answer_requests, as_input, field_of

_CANDIDATE_NAMES = ("candidates", "documents", "responses", "texts")
_TEXT_NAMES = ("text", "response", "content")


def rerank(
    model: ModelFile,
    file: Annotated[
        str,
        typer.Argument(
            help='JSON Lines of {"query": ..., "candidates": [...]}; with --query, one candidate '
            "a line."
        ),
    ] = "-",
    *,
    query: Annotated[
        str | None, typer.Option(metavar="TEXT", help="Rank the file's lines for this text.")
    ] = None,
    top_k: Annotated[
        int | None, typer.Option("--top-k", "-k", metavar="K", min=0, help="Give only the best K.")
    ] = None,
    run: RunOptions,
    reading: ReadOptions,
) -> None:
    """Order candidate responses, best first."""
    scorer = run.scorer(model)
    if query is not None:
        hits = scorer.rank(query, reading.texts(file), top_k, return_documents=True)
        print_table(["corpus_id", "score", "text"], (list(hit.values()) for hit in hits))
        return

    def answer(request: dict[str, Any]) -> list[dict[str, Any]]:
        context = field_of(request, (reading.x,) if reading.x else QUERY_NAMES)
        candidates = field_of(request, (reading.y,) if reading.y else _CANDIDATE_NAMES)
        if not isinstance(candidates, list):
            raise TypeError("the candidates must be a list")
        records = [c if isinstance(c, dict) else {"text": c} for c in candidates]
        names = (reading.field,) if reading.field else _TEXT_NAMES
        texts = [as_input(field_of(record, names)) for record in records]
        hits = scorer.rank(as_input(context), texts, request.get("top_k", top_k))
        return [_with_fields(hit, records[hit["corpus_id"]]) for hit in hits]

    answer_requests(file, reading, answer, "for a plain list of candidates, pass --query")


def _with_fields(hit: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """A candidate's own `score`, as from a first-stage retriever, stays as `input_score`."""
    return hit | {f"input_{name}" if name in hit else name: value for name, value in record.items()}
