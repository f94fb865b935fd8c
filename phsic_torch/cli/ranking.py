"""`phsic rerank`, `index` and `search`, and the JSON Lines requests that they answer."""

import json
import math
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, Literal

import phsic_torch as phsic
from phsic_torch.cli.console import print_table, say
from phsic_torch.cli.model_options import INDEX_KINDS, SCORER_KINDS, LanguageOptions, RunOptions
from phsic_torch.cli.options import argument, option
from phsic_torch.cli.read_options import ReadOptions
from phsic_torch.errors import InputError

_CANDIDATE_NAMES = ("candidates", "documents", "responses", "texts")
_TEXT_NAMES = ("text", "response", "content")


def rerank(
    model: str | None = argument(
        "A file written by phsic fit. --language-model needs none.", default=None
    ),
    file: str = argument(
        'JSON Lines of {"query": ..., "candidates": [...]}; with --query, one candidate a line.',
        default="-",
    ),
    *,
    query: str | None = option("TEXT", "Rank the file's lines for this text."),
    top_k: int | None = option("K", "Give only the best K.", "--top-k", "-k", min=0),
    run: RunOptions,
    language: LanguageOptions,
    reading: ReadOptions,
) -> None:
    """Order candidate responses, best first."""
    from phsic_torch.saving import is_saved

    if language.choice and model and file == "-" and not is_saved(model):
        file, model = model, None
    scorer = language.model(run, model, *SCORER_KINDS)
    if query is not None:
        hits = scorer.rank(
            query, phsic.read_texts(file, **reading.given), top_k, return_documents=True
        )
        print_table(["corpus_id", "score", "text"], (list(hit.values()) for hit in hits))
        return

    def answer(request: dict[str, Any]) -> list[dict[str, Any]]:
        context = _query_of(request, reading, scorer.kind)
        candidates = field_of(request, (reading.y,) if reading.y else _CANDIDATE_NAMES)
        if not isinstance(candidates, list):
            raise TypeError("the candidates must be a list")
        records = [c if isinstance(c, dict) else {"text": c} for c in candidates]
        names = (reading.field,) if reading.field else _TEXT_NAMES
        texts = [as_input(field_of(record, names)) for record in records]
        hits = scorer.rank(context, texts, request.get("top_k", top_k))
        return [_with_fields(hit, records[hit["corpus_id"]]) for hit in hits]

    answer_requests(file, reading, answer, "for a plain list of candidates, pass --query")


def _with_fields(hit: dict[str, Any], record: dict[str, Any]) -> dict[str, Any]:
    """A candidate's own `score`, as from a first-stage retriever, stays as `input_score`."""
    return hit | {f"input_{name}" if name in hit else name: value for name, value in record.items()}


def index(
    model: str = argument("A fitted model, or an index to add to."),
    responses: str = argument("One response a line, or a table's field."),
    *,
    output: str = option("INDEX", "The index file.", "--output", "-o", default=...),
    method: Literal["exact", "faiss", "ivf"] | None = option(
        None, "exact (the default), faiss (exact too), or ivf (fast, approximate)."
    ),
    run: RunOptions,
    reading: ReadOptions,
) -> None:
    """Project responses once, to search them many times."""
    from phsic_torch.io import check_outputs

    texts = phsic.read_texts(responses, **reading.given)
    check_outputs([output], [model, *texts.paths])
    loaded = run.load(model, *SCORER_KINDS, *INDEX_KINDS)
    if not isinstance(loaded, phsic.Index):
        built = loaded.index(texts, method=method or "exact")
    elif method in (None, loaded.method):
        built = loaded.add(texts)
    else:
        raise ValueError(f"{model} is an index with the method {loaded.method}: leave out --method")
    phsic.save(built, output)
    say(f"saved an index of {len(built):,} responses to {output}")


def search(
    index: str = argument("A file written by phsic index."),
    queries: list[str] | None = argument(  # noqa: B008
        'With none, JSON Lines of {"query": ...} come from standard input.', default=None
    ),
    *,
    top_k: int = option("K", "Hits for each query.", "--top-k", "-k", default=10, min=0),
    effort: float = option("FACTOR", "ivf: look at this many times more responses.", default=1.0),
    run: RunOptions,
    reading: ReadOptions,
) -> None:
    """Find the best responses in an index."""
    loaded: phsic.Index = run.load(index, *INDEX_KINDS)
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
        query = _query_of(request, reading, loaded.kind)
        return loaded.search([query], request.get("top_k", top_k), effort=effort)[0]

    answer_requests("-", reading, answer, "give plain queries as arguments")


QUERY_NAMES = ("query", "context", "question", "prompt", "messages", "turns")


def answer_requests(
    path: str,
    reading: ReadOptions,
    answer: Callable[[dict[str, Any]], list[dict[str, Any]]],
    hint: str,
) -> None:
    """Write each request back with its `results`, as soon as it is answered."""
    name = "standard input" if path == "-" else path
    for number, value in _json_lines(path, reading, hint):
        request = value if isinstance(value, dict) else {"query": value}
        try:
            results = [_without_nan(hit) for hit in answer(request)]
        except (ValueError, TypeError) as error:
            problem = f"{name}, line {number}: {error}"
            if not reading.skip_bad_rows:
                raise ValueError(f"{problem} (--skip-bad-rows goes on past such lines)") from error
            say(f"warning: {problem}")
            _write(request | {"error": str(error)})
        else:
            _write(request | {"results": results})


def _json_lines(path: str, reading: ReadOptions, hint: str) -> Iterator[tuple[int, Any]]:
    from phsic_torch.io import read_json_lines

    try:
        yield from read_json_lines(path, **reading.given)
    except InputError as error:
        raise InputError(f"{error} (requests are JSON Lines; {hint})") from error


def field_of(record: dict[str, Any], names: tuple[str, ...]) -> Any:
    """The first of the named fields, in any case."""
    lowered = {name.lower(): value for name, value in record.items()}
    for name in names:
        if name.lower() in lowered:
            return lowered[name.lower()]
    raise ValueError(f"there is no field named {' or '.join(map(repr, names))}")


def as_input(value: Any) -> Any:
    """A text or a vector. A number or boolean in place of a text is read as it is spelt."""
    if isinstance(value, str) or (isinstance(value, list) and not _holds_text(value)):
        return value
    if isinstance(value, list | dict):
        raise TypeError(f"expected one text or one vector, got {json.dumps(value)[:40]}")
    return "" if value is None else json.dumps(value)


def _query_of(request: dict[str, Any], reading: ReadOptions, measure: str) -> Any:
    """A query may also be turns or messages, of which a kernel scorer reads the last."""
    from phsic_torch.data.columns import as_turns

    value = field_of(request, (reading.x,) if reading.x else QUERY_NAMES)
    if not (isinstance(value, list) and _holds_text(value)):
        return as_input(value)
    turns = as_turns(value)
    return list(turns) if measure == "reranker" else "".join(turns[-1:])


def _holds_text(values: list[Any]) -> bool:
    return any(isinstance(value, str | dict | list) for value in values)


def _without_nan(hit: dict[str, Any]) -> dict[str, Any]:
    return hit | {"score": float(f"{hit['score']:.7g}") if math.isfinite(hit["score"]) else None}


def _write(reply: dict[str, Any]) -> None:
    line = json.dumps(reply, ensure_ascii=False)
    sys.stdout.write((line if line.isprintable() else json.dumps(reply)) + "\n")
    sys.stdout.flush()
